// Turns planned modules and their compiled kernels into a `.kiln` file.

#pragma once

#include "kiln/Runtime/Format.h"
#include "kiln/Target/CpuTarget.h"

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace kiln {

/// On the outermost module: the seed with which the artifact is loaded.
constexpr llvm::StringLiteral kSeedAttr = "kiln.seed";

/// The kernels of a model, compiled for one GPU.
struct GpuCode {
  /// "sm_" and a compute capability, as in "sm_80" or "sm_90a".
  std::string target;
  /// One module, whose entries are named "kiln_" + their kernel's name.
  std::string ptx;
  /// In any order, with a row for every kernel that is launched.
  std::vector<runtime::KernelInfo> kernels;
};

/// A model, compiled for one CPU or GPU.
struct CompiledCode {
  /// It has been through the `host` stage. Its kernels are not looked at.
  mlir::ModuleOp planned;
  /// The CPU that `sharedObject` is for.
  CpuTarget target;
  /// An ELF shared object that exports each kernel as "kiln_" + its name. May
  /// be empty if nothing is launched.
  std::string sharedObject;
  /// With this, `sharedObject` is the emulator's code.
  std::optional<GpuCode> gpu = std::nullopt;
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
