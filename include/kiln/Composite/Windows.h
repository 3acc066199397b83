// Convolutions, their transposes and pooling, on `[N, C, spatial...]`.

#pragma once

#include "kiln/Composite/Tensor.h"

namespace kiln::composite {

/// A window's geometry, with one entry for each spatial dimension.
struct Window {
  Ints sizes, strides, dilations;
  /// The padding at each end.
  Shape low, high;

  /// Checks an op's attributes against its input `x`. `pads` lists `low` and
  /// then `high`.
  static Window read(Tensor x, ArrayRef<int64_t> sizes,
                     ArrayRef<int64_t> strides, ArrayRef<int64_t> dilations,
                     ArrayRef<int64_t> pads);

  int64_t getRank() const { return std::ssize(strides); }
  int64_t getSpan(int64_t i) const { return (sizes[i] - 1) * dilations[i] + 1; }
  /// The `pads` of an op on `x`. Dynamic amounts are applied to `x` instead.
  Ints applyPadding(Tensor &x, TypedAttr fill = {}) const;
};

/// Pads one axis with zeros. A negative amount crops.
Tensor padAxis(Tensor x, int64_t axis, const Dim &before, const Dim &after);
/// Puts `step - 1` zeros between the elements along `axis`.
Tensor spreadOut(Tensor x, int64_t axis, int64_t step);

/// `weight` is `[F, C / groups, window...]`, and gives the window's sizes.
Tensor convolve(Tensor x, Tensor weight, const Window &window, int64_t groups);

/// `weight` is `[C, F / groups, window...]`, and gives the window's sizes. The
/// result has `extra` more elements at each end, and then loses the padding.
Tensor convolveTransposed(Tensor x, Tensor weight, const Window &window,
                          ArrayRef<int64_t> extra, int64_t groups);

/// Pads the end for a last window that overhangs it, unless that window would
/// start beyond `x`.
Window allowOverhang(Tensor x, Window window);

Tensor pool(ReduceKind kind, Tensor x, const Window &window);

struct Averaging {
  bool allowsOverhang = false;
  /// Whether padding counts as zeros. An overhang never does.
  bool countsPadding = false;
  /// Takes the place of each window's count, unless it is 0.
  int64_t divisor = 0;
};
Tensor poolAverage(Tensor x, const Window &window, const Averaging &options);

/// The row-major position in its plane of each window's maximum, which `maxima`
/// holds: that of the last NaN, or else of the first greatest element.
Tensor findMaxima(Tensor x, Tensor maxima, const Window &window);

/// The maxima of `counts` windows that cover each spatial dimension evenly, and
/// their positions, as `findMaxima` gives them.
SmallVector<Tensor> poolAdaptiveMaxima(Tensor x, ArrayRef<int64_t> counts);

} // namespace kiln::composite
