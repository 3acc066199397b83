// Private copies of the files and arrays that a model is made from.
//
// A compile reads its source once for each target and each calibration trial,
// hashes the weights for the cache, and packs them later still. All of these
// must see the same bytes, whatever happens to the originals meanwhile.

#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"

#include <cstdint>
#include <map>
#include <memory>
#include <string>

namespace kiln {

/// Copies each thing when it is first asked for. What it returns may outlive
/// it. An error gives only the cause, for the caller to add the file's name.
class Snapshot {
public:
  using Buffer = std::unique_ptr<llvm::MemoryBuffer>;
  using Arrays =
      std::map<std::string, std::shared_ptr<const llvm::MemoryBuffer>>;

  /// A part of a file, which is shorter than `length` if the file ends first.
  /// A null character follows the end of the file.
  llvm::Expected<Buffer> read(llvm::StringRef path, uint64_t offset = 0,
                              uint64_t length = UINT64_MAX);
  /// Fails unless the files that have been read all had those contents at one
  /// time. An exporter may have replaced a graph and its weights between reads.
  llvm::Error checkFilesAgree();

  /// An array for which there is no memory is null.
  const Arrays &copy(const std::map<std::string, llvm::ArrayRef<char>> &given);
  /// Lets each array be freed as soon as its last user is done with it.
  void releaseArrays() { arrays.clear(); }

private:
  class File;

  llvm::StringMap<std::shared_ptr<File>> files;
  size_t agreeingFiles = 1;
  Arrays arrays;
};

/// A private copy of a whole file, which nobody wrote to while it was read.
inline llvm::Expected<Snapshot::Buffer> readFile(llvm::StringRef path) {
  return Snapshot().read(path);
}

} // namespace kiln
