// Finds the cache folder, and replaces files in one step.

#include "kiln/Compiler/Files.h"

#include "llvm/ADT/SmallString.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/Path.h"

#include <cstdlib>

namespace kiln {

namespace fs = llvm::sys::fs;

using llvm::StringRef;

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

llvm::Error writeAndFlush(llvm::raw_fd_ostream &os, StringRef name,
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
  return error ? checkWrite(name, error) : writeAndFlush(os, name, write);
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

} // namespace kiln
