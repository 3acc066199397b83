// Error reporting and page-aligned memory, for the runtime's own use.

#pragma once

#include "kiln/Runtime/kiln.h"

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace kiln::runtime {

inline void append(std::string &text, std::string_view part) { text += part; }

inline void append(std::string &text, std::integral auto part) {
  text += std::to_string(part);
}

template <typename... Parts>
std::string concat(const Parts &...parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

void setLastError(std::string message);

/// Records the message for kiln_last_error and returns `status`.
template <typename... Parts>
[[gnu::cold, gnu::noinline]] kiln_status fail(kiln_status status,
                                              const Parts &...parts) {
  setLastError(concat(parts...));
  return status;
}

/// Fails with "`action`: " and the system's words for the errno value `error`.
kiln_status failSystemCall(std::string_view action, int error);

/// The monotonic clock, in nanoseconds.
int64_t readClock();

struct OwnedFd {
  explicit OwnedFd(int fd) : fd(fd) {}
  OwnedFd(const OwnedFd &) = delete;
  OwnedFd &operator=(const OwnedFd &) = delete;
  ~OwnedFd();

  int fd;
};

constexpr size_t hugePageBytes = size_t{2} << 20;

constexpr size_t alignUp(size_t value, size_t alignment) {
  return (value + alignment - 1) / alignment * alignment;
}

/// Owns a range of pages. A large one is aligned for huge pages, and asks for
/// them.
class Memory {
public:
  Memory() = default;
  Memory(const Memory &) = delete;
  Memory &operator=(const Memory &) = delete;
  ~Memory() { release(); }

  /// Makes room for `bytes`. Growing replaces the contents with zeros.
  /// `purpose` names the memory in an error.
  kiln_status reserve(size_t bytes, const char *purpose) {
    return bytes <= capacity ? KILN_OK : grow(bytes, purpose);
  }

  /// Replaces the contents with a read-only view of a file's first `bytes`.
  kiln_status mapFile(int fd, size_t bytes);
  /// Replaces the first `bytes`, which are whole pages, with writable zeros.
  kiln_status clearFront(size_t bytes);

  char *data() const { return start; }

private:
  kiln_status grow(size_t bytes, const char *purpose);
  bool mapAnonymous(size_t bytes, int protection);
  void adviseHugePages();
  void release();

  char *start = nullptr;
  size_t capacity = 0;
};

} // namespace kiln::runtime
