// Finds the cache folder, replaces files in one step, and makes anonymous ones.

#include "kiln/Compiler/Files.h"

#include "llvm/ADT/SmallString.h"
#include "llvm/Support/Alignment.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/Path.h"

#include <cstdlib>

#include <sys/mman.h>
#include <unistd.h>

namespace kiln {

namespace fs = llvm::sys::fs;

using llvm::StringRef;

constexpr uint64_t kHugePageBytes = 2 << 20;
/// MADV_COLLAPSE, of Linux 6.1, which older C libraries do not name.
constexpr int kCollapse = 25;

std::optional<std::string> getCacheFolder(StringRef name) {
  llvm::SmallString<128> folder(StringRef(std::getenv("KILN_CACHE_DIR")));
  if (folder.empty()) {
    folder = StringRef(std::getenv("XDG_CACHE_HOME"));
    // The XDG specification has an empty or relative path ignored.
    if (!llvm::sys::path::is_absolute(folder)) {
      if (!llvm::sys::path::home_directory(folder) || folder.empty())
        return std::nullopt;
      llvm::sys::path::append(folder, ".cache");
    }
    llvm::sys::path::append(folder, "kiln");
  }
  llvm::sys::path::append(folder, name);
  return std::string(folder);
}

static llvm::Error checkWrite(StringRef name, std::error_code error) {
  if (!error)
    return llvm::Error::success();
  return llvm::createStringError(
      name + ": error: cannot write the output: " + error.message());
}

static llvm::Error writeAndFlush(llvm::raw_fd_ostream &os, StringRef name,
                                 FileWriter write) {
  llvm::Error result = write(os);
  os.flush();
  std::error_code error = os.error();
  os.clear_error();
  return result ? std::move(result) : checkWrite(name, error);
}

static llvm::Error writeInto(StringRef file, StringRef name, FileWriter write) {
  std::error_code error;
  llvm::raw_fd_ostream os(file, error);
  if (error)
    return checkWrite(name, error);
  // The page cache takes a huge page only for a write that covers one.
  os.SetBufferSize(kHugePageBytes);
  return writeAndFlush(os, name, write);
}

llvm::Error writeFileAtomically(StringRef path, FileWriter write) {
  if (path == "-" || (fs::exists(path) && !fs::is_regular_file(path)))
    return writeInto(path, path, write);

  llvm::SmallString<128> suffix, temporary;
  fs::createUniquePath(".%%%%%%%%%%%%.tmp", suffix, /*MakeAbsolute=*/false);
  (path + suffix).toVector(temporary);
  llvm::FileRemover remover(temporary);
  if (llvm::Error error = writeInto(temporary, path, write))
    return error;
  return checkWrite(path, fs::rename(temporary, path));
}

namespace {
/// Most systems give a memory file small pages, whatever it is advised. But a
/// range that has one page can be collapsed into a huge one, which is then both
/// quicker to fill and quicker to read weights from.
class MemoryFileStream : public llvm::raw_fd_ostream {
public:
  explicit MemoryFileStream(int fd)
      : raw_fd_ostream(fd, /*shouldClose=*/false) {}

  /// Whatever step fails, the file just keeps its small pages.
  void reserveExtraSpace(uint64_t bytes) override {
    uint64_t size = llvm::alignDown(bytes, kHugePageBytes);
    if (size == 0 || tell() != 0)
      return;
    for (uint64_t end = kHugePageBytes; end <= size; end += kHugePageBytes)
      if (::pwrite(get_fd(), "", 1, end - 1) != 1)
        return;
    void *room = mmap(nullptr, size + kHugePageBytes, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
      return;
    auto *start = reinterpret_cast<void *>(
        llvm::alignAddr(room, llvm::Align(kHugePageBytes)));
    if (mmap(start, size, PROT_READ, MAP_SHARED | MAP_FIXED, get_fd(), 0) ==
        start)
      madvise(start, size, kCollapse);
    munmap(room, size + kHugePageBytes);
  }
};
} // namespace

llvm::Expected<int> writeMemoryFile(StringRef name, FileWriter write) {
  int fd = memfd_create("kiln", MFD_CLOEXEC);
  if (fd < 0)
    return checkWrite(name, llvm::errnoAsErrorCode());
  MemoryFileStream os(fd);
  if (llvm::Error error = writeAndFlush(os, name, write)) {
    close(fd);
    return error;
  }
  return fd;
}

} // namespace kiln
