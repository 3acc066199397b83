// How the linalg ops of a kernel read their operands.

#pragma once

#include "kiln/Dialect/Ops.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace kiln::codegen {

using Indices = SmallVector<AffineExpr>;

/// The element of a tensor that belongs to each point of a loop nest.
struct Access {
  Value tensor;
  Indices indices;
  bool operator==(const Access &) const = default;
};

/// An access to a kernel's argument, at `offset + sum(loop * stride)`.
struct StridedAccess {
  Value buffer;
  Dim offset;
  Shape strides;
};

/// (d0, d1, ...)
Indices getLoopIndices(MLIRContext *context, unsigned count);
Indices apply(AffineMap map, ArrayRef<AffineExpr> loops);
/// The values of an op's loops at which `map` gives `indices`. A loop that the
/// map leaves open is `open`.
Indices solve(AffineMap map, ArrayRef<AffineExpr> indices, AffineExpr open);
bool dependsOn(ArrayRef<AffineExpr> indices, unsigned loop);

/// Looks through transposes, slices and broadcasts to the tensor they copy.
Access skipViews(Access access);
/// Adds `index * scale` to an address; fails unless `index` is linear.
bool accumulate(AffineExpr index, const Dim &scale, StridedAccess &address);

/// `value` without the casts between unsigned and signless around it.
Value skipSignCasts(Value value);

/// The op that combines the one accumulator of `op` with a term, if there is
/// one and terms may be combined in any order.
Operation *getCombiner(linalg::GenericOp op);

} // namespace kiln::codegen
