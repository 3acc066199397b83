// Finds the cache folder, replaces files in one step, and makes anonymous ones.

#include "kiln/Compiler/Files.h"
#include "kiln/Compiler/Errors.h"
#include "kiln/Runtime/Support.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/SmallString.h"
#include "llvm/Support/Alignment.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/Path.h"

#include <csignal>
#include <cstdlib>
#include <fstream>

#include <fcntl.h>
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

std::string readStart(StringRef path, size_t bytes) {
  if (!fs::is_regular_file(path))
    return "";
  std::string start(bytes, '\0');
  start.resize(std::ifstream(path.str()).read(start.data(), bytes).gcount());
  return start;
}

bool isStream(StringRef path) {
  // These are links, which lead to a regular file if a shell redirects to one.
  for (StringRef link : {"/dev/std", "/dev/fd/", "/proc/self/fd/"})
    if (path.starts_with(link))
      return true;
  return path == "-" || (fs::exists(path) && !fs::is_regular_file(path));
}

llvm::Error checkIsNoInput(StringRef output,
                           llvm::ArrayRef<std::string> inputs) {
  for (const std::string &input : inputs)
    if (output != "-" && fs::is_regular_file(input) &&
        fs::equivalent(input, output))
      return errorIn(output, "the output would replace the input '" + input +
                                 "'; give it another name");
  return llvm::Error::success();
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

/// Gives `path` to the file that `create` makes under the name that it is told.
static std::error_code
replace(StringRef path,
        llvm::function_ref<std::error_code(const llvm::Twine &)> create) {
  // A signal must not end the process while the temporary name exists.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  llvm::scope_exit unblock(
      [&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });

  llvm::SmallString<128> suffix, temporary;
  fs::createUniquePath(".%%%%%%%%%%%%.tmp", suffix, /*MakeAbsolute=*/false);
  (path + suffix).toVector(temporary);
  llvm::FileRemover remover(temporary);
  if (std::error_code error = create(temporary))
    return error;
  if (llvm::ErrorOr<fs::perms> mode = fs::getPermissions(path))
    if (std::error_code error = fs::setPermissions(temporary, *mode))
      return error;
  return fs::rename(temporary, path);
}

static std::string getPathOf(int fd) {
  return "/proc/self/fd/" + std::to_string(fd);
}

static std::error_code link(int fd, const llvm::Twine &path) {
  if (linkat(AT_FDCWD, getPathOf(fd).c_str(), AT_FDCWD, path.str().c_str(),
             AT_SYMLINK_FOLLOW) != 0)
    return llvm::errnoAsErrorCode();
  return {};
}

/// For a file system that has no nameless files, such as NFS.
static llvm::Error writeThroughMemory(StringRef path, FileWriter write) {
  llvm::Expected<int> fd = writeMemoryFile(path, write);
  if (!fd)
    return fd.takeError();
  runtime::OwnedFd file(*fd);
  return checkWrite(path, replace(path, [&](const llvm::Twine &temporary) {
                      return fs::copy_file(getPathOf(file.fd), temporary);
                    }));
}

llvm::Error writeFileAtomically(StringRef path, FileWriter write) {
  if (isStream(path)) {
    std::error_code error;
    llvm::raw_fd_ostream os(path, error, fs::OF_Append);
    return error ? checkWrite(path, error) : writeAndFlush(os, path, write);
  }
  // The file has no name until it is whole, so even a kill leaves nothing.
  std::string folder = llvm::sys::path::parent_path(path).str();
  runtime::OwnedFd file(open(folder.empty() ? "." : folder.c_str(),
                             O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
  if (file.fd < 0)
    return errno == EOPNOTSUPP ? writeThroughMemory(path, write)
                               : checkWrite(path, llvm::errnoAsErrorCode());
  llvm::raw_fd_ostream os(file.fd, /*shouldClose=*/false);
  // The page cache takes a huge page only for a write that covers one.
  os.SetBufferSize(kHugePageBytes);
  if (llvm::Error error = writeAndFlush(os, path, write))
    return error;
  if (!link(file.fd, path))
    return llvm::Error::success();
  return checkWrite(path, replace(path, [&](const llvm::Twine &temporary) {
                      return link(file.fd, temporary);
                    }));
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
  int fd = memfd_create("kiln", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (fd < 0)
    return checkWrite(name, llvm::errnoAsErrorCode());
  MemoryFileStream os(fd);
  if (llvm::Error error = writeAndFlush(os, name, write)) {
    close(fd);
    return error;
  }
  // The runtime shares a sealed file, and would copy any other.
  fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW);
  return fd;
}

} // namespace kiln
