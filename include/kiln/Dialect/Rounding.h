// Where a 16-bit float must be rounded, and where it may keep the range and the
// digits of the f32 in which it was computed.

#pragma once

#include "kiln/Dialect/Ops.h"

#include "mlir/IR/TypeUtilities.h"

namespace kiln {

/// On a matmul, and later on its kernel: it is neither quantised nor rounded to
/// 16 bits or TF32, whatever the options ask of the model's layers.
constexpr llvm::StringLiteral kFullPrecisionAttr = "kiln.full_precision";

/// Marks a cast from f32 that the model did not ask for. It only gives the
/// result of an operator its 16-bit type, so it need not round.
constexpr llvm::StringLiteral kOptionalAttr = "optional";

/// Marks the op of `result` so, if that is a cast from f32 to 16 bits.
Value makeOptional(Value result);

inline bool has16BitFloats(Value tensor) {
  return isa<Float16Type, BFloat16Type>(getElementTypeOrSelf(tensor));
}

/// Whether `op` casts 16-bit floats to f32.
inline bool isWidening(Operation *op) {
  auto cast = dyn_cast<CastOp>(op);
  return cast && cast.getTo().isF32() && has16BitFloats(cast.getInput());
}

/// Whether `op` reads 16-bit operands as they are stored, and accumulates in
/// f32. If only widening casts use its result, they get the totals unrounded.
bool accumulatesInF32(Operation *op);

/// Whether `op` makes new numbers, which a float type may be too narrow for, as
/// opposed to picking or converting those of its operands.
bool makesNumbers(Operation *op);

} // namespace kiln
