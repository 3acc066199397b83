// Turns planned modules and their compiled kernels into a `.kiln` file.

#pragma once

#include "kiln/Target/CpuTarget.h"

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

#include <functional>
#include <string>

namespace kiln {

/// A model, compiled for one CPU.
struct CompiledCode {
  /// It has been through the `host` stage. Its kernels are not looked at.
  mlir::ModuleOp planned;
  CpuTarget target;
  /// An ELF shared object that exports each kernel as "kiln_" + its name. May
  /// be empty if nothing is launched.
  std::string sharedObject;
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
