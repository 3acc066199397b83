// The rewrites of kiln-simplify, by family, and the pattern that wraps each.

#pragma once

#include "GraphRewriter.h"

namespace kiln {

/// Collects transforms: functions that replace an op and succeed, or say why
/// they cannot. The insertion point is before the op.
class TransformSet {
public:
  explicit TransformSet(GraphRewriter &rewriter)
      : patterns(rewriter.getContext()), rewriter(rewriter) {}

  /// A transform that takes an `Operation *` sees every op.
  template <typename... Ops>
  void add(LogicalResult (*...transforms)(GraphRewriter &, Ops)) {
    (addOne(transforms), ...);
  }

  RewritePatternSet patterns;

private:
  using Transform = std::function<LogicalResult(GraphRewriter &, Operation *)>;

  template <typename Op>
  void addOne(LogicalResult (*transform)(GraphRewriter &, Op)) {
    if constexpr (std::is_pointer_v<Op>)
      addPattern(transform, /*opName=*/"");
    else
      addPattern([=](GraphRewriter &graph,
                     Operation *op) { return transform(graph, cast<Op>(op)); },
                 Op::getOperationName());
  }
  void addPattern(Transform transform, StringRef opName);

  GraphRewriter &rewriter;
};

/// Reshapes, transposes, slices and broadcasts that cancel or combine.
void addShapeTransforms(TransformSet &set);
/// Ops whose integer operand is a linear function of its position.
void addIndexingTransforms(TransformSet &set);
/// What a convolution, pooling or matrix product can take over from its
/// neighbours.
void addLayerTransforms(TransformSet &set);
/// Keeps quantised tensors narrow, and folds the conversions of constants.
void addQuantizedTransforms(TransformSet &set);
/// Moves reshapes out of the way of fusion.
void addFusionTransforms(TransformSet &set);
/// Saves the copies that slices and transposes cost before a reshape.
void addViewTransforms(TransformSet &set);

/// Whether `tensor` has a buffer, whatever is fused.
inline bool isInMemory(Value tensor) {
  return !tensor.getDefiningOp() || tensor.getDefiningOp<ReshapeOp>();
}

/// A transpose of a tensor in memory, and a reshape that merges its axes. That
/// is one copy, in whichever order the result has its axes.
struct Shuffle {
  TransposeOp transpose;
  /// For each axis of the result, the axes of the transpose's input in it.
  SmallVector<SmallVector<int64_t, 2>> sources;

  /// Whether the copy has rows worth a vector if `axis` of the result is last.
  bool hasLongRows(int64_t axis);
};
std::optional<Shuffle> matchShuffle(Value tensor, ShapeAnalysis &shapes);

/// The shape in which `operand`, which broadcasts to `to`, does the same to
/// `from`. It must span each group of axes wholly or not at all.
std::optional<Shape> getShapeBefore(ArrayRef<Dim> operand, ArrayRef<Dim> from,
                                    ArrayRef<Dim> to);

/// transpose(transpose(x))  ->  transpose(x), or x
LogicalResult composeTransposes(GraphRewriter &rewriter, TransposeOp op);

} // namespace kiln
