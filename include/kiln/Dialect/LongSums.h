// Keeps the compile time of a wide graph linear in its operands.
//
// The `n` offsets within a sum of `n` sizes would have `n^2` terms in all, and
// LLVM takes quadratic time over a kernel that reads `n` tensors. So between
// kernels, `ShapeAnalysis` knows an index that is a long sum by a symbol of its
// own, and a wide concatenation becomes a tree of kernels.

#pragma once

#include "kiln/Dialect/Ops.h"

namespace kiln {

/// A concatenation of this many tensors is never fused into its reader.
constexpr size_t kMaxConcatInputs = 128;

/// Whether `size` has over 32 distinct symbols.
bool isLongSum(const Dim &size);

/// concat(a, b, ..., z)  ->  concat(concat(a, b, ...), ..., concat(..., z))
///
/// Gives the root, or null unless `op` has too many inputs or a size that is a
/// long sum. Parts that are alike will share a kernel.
Value createConcatTree(OpBuilder &builder, ConcatOp op,
                       function_ref<Shape(Value)> getShape);

} // namespace kiln
