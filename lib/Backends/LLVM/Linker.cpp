// Hands files to lld, and links kernels into the shared object of an artifact.

#include "kiln/Backends/LLVM/Linker.h"
#include "kiln/Backends/LLVM/Backend.h"

#include "lld/Common/Driver.h"
#include "llvm/ADT/STLExtras.h"

#include <array>
#include <atomic>
#include <mutex>
#include <optional>

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

LLD_HAS_DRIVER(elf)

namespace kiln {

using llvm::ArrayRef;
using llvm::StringRef;

static std::string getPathOf(int fd) {
  return "/proc/self/fd/" + std::to_string(fd);
}

namespace {
/// A pipe that a thread empties into a stream. For a regular file, even one in
/// memory, lld would make a temporary file beside it.
class Output {
public:
  explicit Output(llvm::raw_ostream &os) : os(os) {}
  Output(const Output &) = delete;
  Output &operator=(const Output &) = delete;

  /// Waits until the stream has everything.
  ~Output() {
    isDone = true;
    close(ends[1]);
    if (thread)
      pthread_join(*thread, nullptr);
    close(ends[0]);
  }

  std::error_code open() {
    if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0)
      return llvm::errnoAsErrorCode();
    int error = pthread_create(&thread.emplace(), nullptr, drain, this);
    if (error)
      thread.reset();
    return {error, std::generic_category()};
  }

  std::string getPath() const { return getPathOf(ends[1]); }

private:
  /// The pipe may never report its end, as a forked child can hold it open.
  static void *drain(void *argument) {
    Output &self = *static_cast<Output *>(argument);
    std::array<char, 1 << 16> chunk;
    for (bool isLast = false; !isLast;) {
      pollfd wanted{self.ends[0], POLLIN, 0};
      poll(&wanted, 1, /*timeout=*/100);
      isLast = self.isDone;
      for (ssize_t size = 0;
           (size = read(self.ends[0], chunk.data(), chunk.size())) > 0;)
        self.os.write(chunk.data(), size);
    }
    return nullptr;
  }

  llvm::raw_ostream &os;
  std::array<int, 2> ends = {-1, -1};
  std::optional<pthread_t> thread;
  std::atomic<bool> isDone = false;
};
} // namespace

Linker::~Linker() { llvm::for_each(files, close); }

std::string Linker::addFile(StringRef contents) {
  int fd = memfd_create("kiln-link", MFD_CLOEXEC);
  if (fd < 0) {
    failure = llvm::errnoAsErrorCode();
    return "";
  }
  files.push_back(fd);
  llvm::raw_fd_ostream os(fd, /*shouldClose=*/false, /*unbuffered=*/true);
  os << contents;
  if (os.has_error())
    failure = os.error();
  os.clear_error();
  return getPathOf(fd);
}

llvm::Error Linker::linkShared(StringRef soname,
                               ArrayRef<std::string> arguments,
                               llvm::raw_ostream &os) {
  Output output(os);
  if (std::error_code error = failure ? failure : output.open())
    return llvm::errorCodeToError(error);
  std::string path = output.getPath(), naming = ("--soname=" + soname).str();
  llvm::SmallVector<const char *> words{
      "ld.lld", "--shared", "--threads=1", naming.c_str(), "-o", path.c_str()};
  for (const std::string &argument : arguments)
    words.push_back(argument.c_str());

  // lld keeps its state in globals.
  static std::mutex mutex;
  std::scoped_lock lock(mutex);
  std::string messages;
  llvm::raw_string_ostream log(messages);
  if (lld::lldMain(words, log, log, {{lld::Gnu, &lld::elf::link}}).retCode)
    return llvm::createStringError(
        messages.empty() ? "lld failed" : StringRef(messages).trim());
  return llvm::Error::success();
}

llvm::Expected<std::string> linkSharedObject(ArrayRef<std::string> objects) {
  Linker linker;
  llvm::SmallVector<std::string> inputs;
  for (const std::string &object : objects)
    inputs.push_back(linker.addFile(object));
  std::string libm, linked;
  llvm::raw_string_ostream libmStream(libm), os(linked);
  if (llvm::Error error =
          linker.linkShared("libm.so.6", inputs.back(), libmStream))
    return error;
  inputs.back() = linker.addFile(libm);
  if (llvm::Error error = linker.linkShared("", inputs, os))
    return error;
  return linked;
}

} // namespace kiln
