// What the passes that all targets share may ask about one. A new difference
// between targets becomes a field here, whose default suits a simple device.

#pragma once

#include "kiln/Target/Attributes.h"

#include <cstdint>

namespace kiln {

struct TargetProperties {
  /// One instruction sums products of bytes, so 8-bit weights gain from
  /// activations that are rounded to bytes.
  bool dotsBytes = false;
  bool multipliesFp8 = false;
  /// Kernels decode narrow weights to the activations' own float type, in
  /// registers and for any number of rows, so rounding those gains nothing.
  bool decodesWeightsToFloats = false;
  /// A product reads its left operand where it lies, but copies a right one
  /// that is no constant.
  bool packsRightOperands = false;
  /// The pairs of a token and a head that keep the device busy in attention.
  /// With fewer, a long context is split among tasks.
  int64_t attentionParallelism = 1;

  /// The vector registers of a thread and their size, if it has any.
  int64_t vectorRegisters = 0, vectorBytes = 0;
  /// Without it, a fused multiply-add is a slow call.
  bool hasFma = false;
  /// Whether kernels may call libm.
  bool hasLibm = false;
  /// Whether instructions convert between f16 and f32.
  bool convertsF16 = false;
  /// Whether a float maximum that keeps a NaN is one instruction.
  bool hasNanMaximum = true;
};

/// Those of the target that the modules around `op` name. Emits an error if it
/// is unknown.
mlir::FailureOr<TargetProperties> getTargetProperties(mlir::Operation *op);

} // namespace kiln
