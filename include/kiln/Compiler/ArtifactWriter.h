// Turns planned modules and their compiled kernels into a `.kiln` file.

#pragma once

#include "kiln/Target/Target.h"

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

#include <functional>
#include <string>

namespace kiln {

/// On the outermost module: the seed with which the artifact is loaded.
constexpr llvm::StringLiteral kSeedAttr = "kiln.seed";

/// A model, compiled for one target.
struct CompiledCode {
  /// It has been through the `host` stage. Its kernels are not looked at.
  mlir::ModuleOp planned;
  std::string target;
  TargetCode code;
};

struct ArtifactContents {
  uint64_t bytes = 0;
  /// May be called many times, from any thread, while the modules live. Weights
  /// go straight from their blobs to the stream, which need not be seekable.
  std::function<void(llvm::raw_ostream &)> write;
};

/// `variants` are in order of preference. They share their equal weights.
llvm::Expected<ArtifactContents>
layOutArtifact(llvm::ArrayRef<CompiledCode> variants);

} // namespace kiln
