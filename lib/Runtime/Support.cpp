// Error messages, element types and page-aligned memory.

#include "kiln/Runtime/Support.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <system_error>
#include <utility>

using namespace kiln::runtime;

namespace {
struct ElementType {
  const char *name;
  size_t bytes;
};
} // namespace

/// Indexed by kiln_dtype.
static constexpr auto elementTypes = std::to_array<ElementType>(
    {{"f64", 8},        {"f32", 4},      {"f16", 2},        {"bf16", 2},
     {"bool", 1},       {"i8", 1},       {"i16", 2},        {"i32", 4},
     {"i64", 8},        {"u8", 1},       {"u16", 2},        {"u32", 4},
     {"u64", 8},        {"f8e4m3fn", 1}, {"f8e4m3fnuz", 1}, {"f8e5m2", 1},
     {"f8e5m2fnuz", 1}, {"f8e8m0", 1},   {"f6e2m3", 1},     {"f6e3m2", 1},
     {"f4e2m1", 1},     {"i4", 1},       {"i2", 1},         {"u4", 1},
     {"u2", 1}});

const char *kiln_dtype_name(kiln_dtype dtype) {
  auto index = static_cast<size_t>(dtype);
  return index < elementTypes.size() ? elementTypes[index].name : nullptr;
}

size_t kiln_dtype_size(kiln_dtype dtype) {
  auto index = static_cast<size_t>(dtype);
  return index < elementTypes.size() ? elementTypes[index].bytes : 0;
}

static std::string &getLastError() {
  thread_local std::string message;
  return message;
}

const char *kiln_last_error() { return getLastError().c_str(); }

void kiln::runtime::setLastError(std::string message) {
  getLastError() = std::move(message);
}

kiln_status kiln::runtime::failSystemCall(std::string_view action, int error) {
  return fail(error == ENOMEM ? KILN_OUT_OF_MEMORY : KILN_SYSTEM_ERROR, action,
              ": ", std::generic_category().message(error));
}

int64_t kiln::runtime::readClock() {
  std::chrono::nanoseconds time =
      std::chrono::steady_clock::now().time_since_epoch();
  return time.count();
}

OwnedFd::~OwnedFd() {
  if (fd >= 0)
    close(fd);
}

bool Memory::mapAnonymous(size_t bytes, int protection) {
  release();
  if (bytes > SIZE_MAX / 2) {
    errno = ENOMEM;
    return false;
  }
  bool huge = bytes >= hugePageBytes;
  size_t size = alignUp(bytes, huge ? hugePageBytes : sysconf(_SC_PAGESIZE));
  size_t slack = huge ? hugePageBytes : 0;
  void *mapping = mmap(nullptr, size + slack, protection,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED)
    return false;

  start = static_cast<char *>(mapping);
  capacity = size;
  if (huge) {
    auto address = reinterpret_cast<uintptr_t>(mapping);
    size_t before = alignUp(address, hugePageBytes) - address;
    if (before != 0)
      munmap(mapping, before);
    start += before;
    munmap(start + size, slack - before);
  }
  return true;
}

void Memory::adviseHugePages() {
  // Only advice: a system without huge pages refuses, and nothing is lost.
  if (capacity >= hugePageBytes)
    madvise(start, capacity, MADV_HUGEPAGE);
}

kiln_status Memory::grow(size_t bytes, const char *purpose) {
  if (!mapAnonymous(bytes, PROT_READ | PROT_WRITE))
    return fail(KILN_OUT_OF_MEMORY, "out of memory: cannot allocate ", bytes,
                " bytes for ", purpose);
  adviseHugePages();
  return KILN_OK;
}

kiln_status Memory::mapFile(int fd, size_t bytes) {
  if (!mapAnonymous(bytes, PROT_NONE) ||
      mmap(start, bytes, PROT_READ, MAP_PRIVATE | MAP_FIXED, fd, 0) ==
          MAP_FAILED)
    return failSystemCall("cannot map the file", errno);
  adviseHugePages();
  return KILN_OK;
}

kiln_status Memory::clearFront(size_t bytes) {
  if (mmap(start, bytes, PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED)
    return failSystemCall("cannot map the file", errno);
  return KILN_OK;
}

void Memory::release() {
  if (start)
    munmap(start, capacity);
  start = nullptr;
  capacity = 0;
}
