// The zip archives that .npz files are, read and written by libarchive.

#pragma once

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

#include <string>

namespace kiln::tools {

/// Visits each member of `archive`, once its checksum is found to be right.
llvm::Error readZip(llvm::StringRef archive,
                    llvm::function_ref<llvm::Error(llvm::StringRef name,
                                                   llvm::StringRef contents)>
                        visit);

struct ZipMember {
  std::string name, contents;
};

/// Stores `count` members without compression, and holds one at a time.
llvm::Error writeZip(llvm::raw_ostream &os, size_t count,
                     llvm::function_ref<ZipMember(size_t)> getMember);

} // namespace kiln::tools
