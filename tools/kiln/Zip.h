// As much of the zip format as .npz files use: stored and deflated members, and
// the 64-bit extensions.

#pragma once

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

#include <cstdint>
#include <string>

namespace kiln::cli {

/// Visits each member of `archive`, once its checksum is found to be right.
llvm::Error readZip(llvm::StringRef archive,
                    llvm::function_ref<llvm::Error(llvm::StringRef name,
                                                   llvm::StringRef contents)>
                        visit);

/// Stores members without compression, always with 64-bit sizes.
class ZipWriter {
public:
  explicit ZipWriter(llvm::raw_ostream &os) : os(os) {}

  void add(llvm::StringRef name, llvm::StringRef contents);
  void finish();

private:
  llvm::raw_ostream &os;
  std::string directory;
  uint64_t memberCount = 0;
};

} // namespace kiln::cli
