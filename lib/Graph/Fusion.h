// The three steps of kiln-fuse: make padding explicit, decide which ops share a
// kernel, and move each group into a function of its own.

#pragma once

#include "kiln/Dialect/Ops.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kiln {

/// Marks a `kiln.pad` whose producer writes straight into the padded buffer.
constexpr llvm::StringLiteral kInPlaceAttr = "in_place";

/// What becomes one kernel.
struct FusionGroup {
  /// In program order. The last is the root, in whose place the kernel runs. A
  /// cheap op may belong to several groups.
  SmallVector<Operation *> ops;
  /// Those of the root, and then the other values that are used outside.
  SmallVector<Value, 1> results;
};

/// Whether `op` combines many elements, and so decides its kernel's loops.
bool isAnchor(Operation *op);
bool isPointwise(Operation *op);

/// Whether `use` is what a result of a launch starts as.
bool isUpdatedByLaunch(OpOperand &use);

/// conv(x) with pads  ->  conv(pad(x)), and likewise for pooling, so that no
/// kernel tests for the border of an image in its inner loop.
void extractPadding(func::FuncOp function);

/// Puts every op of `block` that computes a tensor into a group, and orders the
/// groups by their roots. Without `fuse`, a group is one op and its inits.
SmallVector<FusionGroup> findFusionGroups(Block &block, bool fuse);

} // namespace kiln
