// Hands files to lld, and links kernels into the shared object of an artifact.

#include "kiln/Codegen/Linker.h"
#include "Backend.h"

#include "lld/Common/Driver.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Signals.h"

#include <array>
#include <csignal>
#include <mutex>
#include <tuple>

LLD_HAS_DRIVER(elf)

namespace kiln {

using llvm::ArrayRef;
using llvm::StringRef;
using llvm::Twine;

/// lld's first temporary file would give LLVM the process's signals, and the
/// program's own handlers would miss some. LLVM takes them only once, so let it
/// do so now, and take them back.
static void keepSignalHandlers() {
  std::array<struct sigaction, SIGSYS + 1> actions = {};
  stack_t stack;
  for (int number = 1; number <= SIGSYS; ++number)
    sigaction(number, nullptr, &actions[number]);
  sigaltstack(nullptr, &stack);
  llvm::sys::AddSignalHandler([](void *) {}, nullptr);
  sigaltstack(&stack, nullptr);
  for (int number = 1; number <= SIGSYS; ++number)
    sigaction(number, &actions[number], nullptr);
}

Linker::Linker() {
  static std::once_flag once;
  std::call_once(once, keepSignalHandlers);
  if (std::error_code error =
          llvm::sys::fs::createUniqueDirectory("kiln", folder)) {
    failure = "no temporary folder: " + error.message();
    folder.clear();
  }
}

Linker::~Linker() {
  if (!folder.empty())
    std::ignore = llvm::sys::fs::remove_directories(folder);
}

std::string Linker::getPath(const Twine &name) const {
  return (folder + "/" + name).str();
}

std::string Linker::write(const Twine &name, StringRef contents) {
  std::string path = getPath(name);
  if (!failure.empty())
    return path;
  std::error_code error;
  llvm::raw_fd_ostream os(path, error);
  if (!error) {
    os << contents;
    os.close();
    error = os.error();
    os.clear_error();
  }
  if (error)
    failure = error.message();
  return path;
}

std::string Linker::linkShared(const Twine &name, StringRef soname,
                               ArrayRef<std::string> arguments) {
  std::string path = getPath(name), naming = ("--soname=" + soname).str();
  if (!failure.empty())
    return path;
  // A mapped output would turn a full disk into SIGBUS.
  llvm::SmallVector<const char *> words{
      "ld.lld",       "--shared", "--threads=1", "--no-mmap-output-file",
      naming.c_str(), "-o",       path.c_str()};
  for (const std::string &argument : arguments)
    words.push_back(argument.c_str());

  // lld keeps its state in globals.
  static std::mutex mutex;
  std::scoped_lock lock(mutex);
  std::string messages;
  llvm::raw_string_ostream os(messages);
  if (lld::lldMain(words, os, os, {{lld::Gnu, &lld::elf::link}}).retCode)
    failure = messages.empty() ? "lld failed" : StringRef(messages).trim();
  return path;
}

llvm::Error Linker::read(StringRef path, llvm::raw_ostream &os) const {
  if (!failure.empty())
    return llvm::createStringError(failure);
  auto file = llvm::MemoryBuffer::getFile(path);
  if (!file)
    return llvm::errorCodeToError(file.getError());
  os << (*file)->getBuffer();
  return llvm::Error::success();
}

llvm::Expected<std::string> linkSharedObject(ArrayRef<std::string> objects) {
  Linker linker;
  llvm::SmallVector<std::string> inputs;
  for (auto [index, object] : llvm::enumerate(objects))
    inputs.push_back(linker.write(Twine(index) + ".o", object));
  inputs.back() = linker.linkShared("libm.so", "libm.so.6", inputs.back());
  std::string linked;
  llvm::raw_string_ostream os(linked);
  if (llvm::Error error =
          linker.read(linker.linkShared("kernels.so", "", inputs), os))
    return error;
  return linked;
}

} // namespace kiln
