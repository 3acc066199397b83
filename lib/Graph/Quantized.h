// What the passes over quantised graphs share.

#pragma once

#include "GraphRewriter.h"

namespace kiln {

/// The dequantised constant that a matmul or convolution multiplies by. Its
/// parameters are constants, and vary only with the output channel and group.
struct NarrowWeight {
  /// A `kiln.dequantize` or `kiln.dequantize_groups`.
  Operation *op;
  /// `zero` may be null.
  Value levels, scale, zero;
  /// 0 if all of a channel has one scale.
  int64_t groupSize = 0;
};

std::optional<NarrowWeight> matchNarrowWeight(Operation *product);

/// Whether a scale or zero point is absent, or one value for the whole tensor.
inline bool isUniform(Value parameter) {
  return !parameter || llvm::all_of(getTensorType(parameter).getShape(),
                                    [](int64_t size) { return size == 1; });
}

/// Whether `constant` varies along no axis of `result` but `axis`.
bool variesOnlyAlong(Value constant, RankedTensorType result, int64_t axis);

/// Whether `conv` multiplies each pixel's channels, which are last, by a
/// matrix.
bool isPixelwise(ConvOp conv);

/// Whether `op` is a convolution in which each filter sees one channel.
inline bool filtersOneChannel(Operation *op) {
  auto conv = dyn_cast<ConvOp>(op);
  return conv && conv.getGroups() > 1 &&
         getTensorType(conv.getWeight()).getDimSize(1) == 1;
}

/// window(pad(x))  ->  window(x) with greater pads, for the value it pads with.
template <typename WindowOp>
LogicalResult absorbPad(GraphRewriter &rewriter, WindowOp op);

/// (a - x) @ (b - y)  ->  a @ b - x * sum(b) - sum(a - x) * y, for bytes `a`
/// and `b` that are widened to integers, with zero points for rows and columns.
LogicalResult narrowIntegerMatmul(GraphRewriter &rewriter, MatmulOp product);

/// Replaces a conversion of constants, to or from integers, by its value.
LogicalResult foldConversion(GraphRewriter &rewriter, Operation *op);

/// quantize(sums * a + b, s)  ->  quantize(sums * (a / s) + b / s, 1), for any
/// sum of integer results and dequantised tensors, clamped or not.
LogicalResult foldRequantization(GraphRewriter &rewriter, QuantizeOp op);

} // namespace kiln
