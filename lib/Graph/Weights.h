// Arithmetic on whole weights, for the quantisation passes: loops over their
// bytes that are too hot for constant folding.

#pragma once

#include "kiln/Dialect/Constants.h"
#include "kiln/Graph/Quantization.h"

namespace kiln {

/// A constant seen as `depth` weights for each output channel.
struct WeightMatrix {
  ConstantData data;
  int64_t depth, channels;
  /// Stored as `[channels, depth]` and not as `[depth, channels]`.
  bool isByChannel;
  /// If there are any, rounding first multiplies each channel by these.
  ArrayRef<float> gains;

  WeightMatrix(ConstantData data, bool isByChannel);
};

struct RoundedWeight {
  /// Integers in `i8`, or 8-bit floats.
  ElementsAttr levels;
  /// `[groups, channels]`, in `f32`.
  ElementsAttr scales;
  /// The norm of the change over that of the weight; NaN unless it is finite.
  double error;
};

/// Rounds a weight of floats to `scheme`, on all cores, with the scale of least
/// squared error for each `groupSize` weights of a channel. The levels are
/// stored as the weight is if `keepsLayout`, and else as `[depth, channels]`.
RoundedWeight roundWeight(const WeightMatrix &weight, Scheme scheme,
                          int64_t groupSize, bool keepsLayout);

/// Whether the first channels each hold only zeros and one magnitude.
bool looksTernary(const WeightMatrix &weight);

struct CentredWeight {
  /// In `i8` if that holds them all, and else in `i16`. Null if the weight is
  /// that already.
  ElementsAttr levels;
  /// For each channel.
  SmallVector<int32_t> sums;
  /// The greatest sum of one channel's magnitudes.
  int64_t gain;
};

/// Subtracts from a weight of bytes its zero points: none, one, or one for each
/// channel.
CentredWeight centreWeight(const WeightMatrix &weight,
                           const std::optional<ConstantData> &zero);

} // namespace kiln
