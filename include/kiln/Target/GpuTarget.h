// An NVIDIA GPU as data: what LLVM needs to write PTX for it, and what a
// schedule needs to fit its multiprocessors.

#pragma once

#include "mlir/IR/Operation.h"
#include "llvm/Support/Error.h"

#include <cstdint>

namespace kiln {

/// On the module: present if f32 contractions may round their operands to TF32.
constexpr llvm::StringLiteral kTF32Attr = "kiln.tf32";

struct GpuTarget {
  static constexpr int64_t kMaxBlockThreads = 1024;
  /// The most that a thread loads or stores at once. Every buffer is aligned to
  /// it.
  static constexpr int64_t kAccessBytes = 16;

  /// As LLVM and ptxas spell it.
  llvm::StringRef name;
  /// 80 for `sm_80`.
  int computeCapability;
  /// Those of a typical GPU of this kind. Only the cost model reads it.
  int64_t multiprocessors;
  /// The most that one block may ask for.
  int64_t sharedBytes;
  /// Whether it has `wgmma`, and TMA to feed it.
  bool hasWgmma;
  /// Whether its tensor cores multiply 8-bit floats.
  bool hasFP8;
};

/// Whether `name` is meant for a GPU, known or not.
inline bool isGpuName(llvm::StringRef name) { return name.starts_with("sm_"); }

llvm::Expected<GpuTarget> lookupGpuTarget(llvm::StringRef name);

/// Whether the modules around `op` name a GPU, known or not.
bool targetsGpu(mlir::Operation *op);

/// The GPU that the modules around `op` name. Emits an error if they name none.
mlir::FailureOr<GpuTarget> getGpuTarget(mlir::Operation *op);

} // namespace kiln
