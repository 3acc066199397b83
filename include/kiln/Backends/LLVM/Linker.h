// Runs lld in this process, so that a user needs no linker.

#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

#include <string>
#include <vector>

namespace kiln {

/// Keeps lld's files in memory, so that a process that is killed leaves none.
class Linker {
public:
  Linker() = default;
  Linker(const Linker &) = delete;
  Linker &operator=(const Linker &) = delete;
  ~Linker();

  /// Returns the path of a file that holds `contents` while this object lives.
  /// Any failure is reported by `linkShared`.
  std::string addFile(llvm::StringRef contents);

  llvm::Error linkShared(llvm::StringRef soname,
                         llvm::ArrayRef<std::string> arguments,
                         llvm::raw_ostream &os);

private:
  std::vector<int> files;
  std::error_code failure;
};

} // namespace kiln
