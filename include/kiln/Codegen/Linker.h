// Runs lld in this process, so that a user needs no linker.

#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallString.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

#include <string>

namespace kiln {

/// A temporary folder of inputs and outputs, which lasts as long as this does.
/// After a step has failed the others do nothing, and `read` gives the error.
class Linker {
public:
  Linker();
  Linker(const Linker &) = delete;
  Linker &operator=(const Linker &) = delete;
  ~Linker();

  std::string getPath(const llvm::Twine &name) const;

  /// Each of these makes the file `name`, and returns its path.
  std::string write(const llvm::Twine &name, llvm::StringRef contents);
  std::string linkShared(const llvm::Twine &name, llvm::StringRef soname,
                         llvm::ArrayRef<std::string> arguments);

  /// Copies out a file that was made.
  llvm::Error read(llvm::StringRef path, llvm::raw_ostream &os) const;

private:
  llvm::SmallString<128> folder;
  std::string failure;
};

} // namespace kiln
