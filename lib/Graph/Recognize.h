// The transforms of `kiln-recognize`, and the matching that they share. Each
// starts from the one op that gives its layer away (the softmax, the erf, the
// square root) and returns the op that replaces the layer.

#pragma once

#include "kiln/Dialect/Ops.h"

#include "mlir/IR/PatternMatch.h"

#include <optional>

namespace kiln {

/// The ops that a rewrite replaces.
using Matched = SmallVector<Operation *>;

/// A location that keeps the node name of each op.
Location fuseLocations(Matched ops);

/// The op that uses `value`, if it has exactly one use.
Operation *getOnlyUser(Value value);

/// Operand `index` of a binary op as a number, if it is a splat constant that
/// does not broadcast the other operand.
std::optional<double> getScalarOperand(Operation *op, unsigned index);

/// `value * factor`.
struct Scaled {
  Value value;
  double factor = 1;
};

/// Reads the result of a product with, or a quotient by, a constant.
std::optional<Scaled> matchScaled(Value value);

/// A tensor that equals one number where `column <= row` and another
/// where `column > row`, in its last two dimensions. Booleans are 0 and 1.
struct Triangle {
  double lower, upper;
  bool operator==(const Triangle &) const = default;
};

/// Evaluates `mask` as it is broadcast to `[..., rows, columns]`.
std::optional<Triangle> matchTriangle(Value mask, const Dim &rows,
                                      const Dim &columns,
                                      ShapeAnalysis &shapes);

/// A key with a score this low gets no weight beside an unmasked one. In f32,
/// real scores of this size are 64 apart, too coarse for any softmax.
constexpr double kHiddenScore = -1e9;

/// Whether `reshape` only regroups the dimensions before the last two.
bool keepsMatrices(ReshapeOp reshape, ShapeAnalysis &shapes);

/// `tensor` in `shape`, made from its source if it is a reshape itself.
Value reshapeTo(OpBuilder &builder, Location loc, Value tensor,
                ArrayRef<Dim> shape, ShapeAnalysis &shapes);
/// `tensor` with `batch` as the dimensions before its last two.
Value regroup(OpBuilder &builder, Location loc, Value tensor, Shape batch,
              ShapeAnalysis &shapes);

FailureOr<GeluOp> recognizeGelu(RewriterBase &rewriter, Operation *erfOrTanh);
FailureOr<Operation *> recognizeNorm(RewriterBase &rewriter,
                                     Operation *sqrtOrPow);
FailureOr<SoftmaxOp> recognizeSoftmax(RewriterBase &rewriter, ExpOp exp);
FailureOr<AttentionOp> recognizeAttention(RewriterBase &rewriter,
                                          SoftmaxOp softmax,
                                          ShapeAnalysis &shapes);
LogicalResult simplifyMask(RewriterBase &rewriter, AttentionOp attention,
                           ShapeAnalysis &shapes);
LogicalResult groupHeads(RewriterBase &rewriter, AttentionOp attention,
                         ShapeAnalysis &shapes);

} // namespace kiln
