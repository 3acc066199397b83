// A folder of finished artifacts that any number of processes may share.
//
// The key is taken after the `schedule` stage. Getting there is a few per cent
// of a compile, and the module then holds the effect of the graph, weights,
// options and tuning records, so none of them can be left out of the key.

#pragma once

#include "kiln/Compiler/ArtifactWriter.h"
#include "kiln/Target/Registry.h"

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

#include <cstdint>
#include <optional>
#include <string>

namespace kiln {

/// What one variant of an artifact is made from.
struct CacheInput {
  mlir::ModuleOp scheduled;
  /// The `TargetInfo::fingerprint`.
  std::string target;
};

/// The place of one artifact. Trouble with the folder only ever causes a miss.
class CacheEntry {
public:
  CacheEntry(std::string path, uint64_t capacity)
      : path(std::move(path)), capacity(capacity) {}

  /// Writes the artifact to `os`. If it is missing or damaged, writes nothing
  /// and returns false.
  bool copyTo(llvm::raw_ostream &os) const;
  /// Evicts the least recently used entries to make room.
  void store(const ArtifactContents &artifact) const;

private:
  std::string path;
  uint64_t capacity;
};

class Cache {
public:
  /// A cache that is turned off.
  Cache() = default;
  /// The user's cache. Fails only if `KILN_CACHE_SIZE` is not a size.
  static llvm::Expected<Cache> open(const TargetRegistry &targets);

  /// There is none if the cache is off.
  std::optional<CacheEntry> getEntry(llvm::ArrayRef<CacheInput> variants) const;

private:
  std::string folder;
  /// Tells this build of the compiler and its plug-ins from every other.
  std::string compiler;
  uint64_t capacity = 0;
};

} // namespace kiln
