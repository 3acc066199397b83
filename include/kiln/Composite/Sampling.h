// Reads an image between its pixels. Each decomposition computes small tables
// of positions and weights, and looks the pixels up with them.

#pragma once

#include "kiln/Composite/Tensor.h"

namespace kiln::composite {

/// Mirrors `positions` at both ends of a dimension until they lie within it.
Tensor reflect(Tensor positions, const Dim &size, bool repeatsEdge);

/// An interpolation filter.
struct Filter {
  enum Kind : uint8_t { Nearest, Linear, Cubic, Lanczos };
  Kind kind;
  /// The slope of a cubic filter at a distance of 1.
  double sharpness = -0.75;

  /// From a mode such as "nearest" or "bicubic".
  static Filter parse(StringRef mode);

  int64_t getRadius() const { return kind; }
  /// The weight of a pixel at `offset` from the point that is sampled.
  Tensor weigh(Tensor offset) const;
};

/// The pixels that each element blends when one axis is resized, as tables of
/// `[elements, taps]`.
struct Blend {
  Tensor sources, weights;
  /// False where the tables are only filled up. Null if they never are.
  Tensor isRead;

  /// Samples an axis of `size` at `points`. Against aliasing, the filter widens
  /// by 1 / `zoom`, unless that is null. A tap outside the axis reads the edge,
  /// or with `excludesOutside` gives its weight to the others.
  static Blend around(Tensor points, const Dim &size, const Filter &filter,
                      Tensor zoom, bool excludesOutside);

  Tensor apply(Tensor x, int64_t axis) const;
};

/// The attributes of `composite.resize`.
struct Resizing {
  StringRef mode;
  bool alignsCorners, isAntialiased, isChannelsLast;

  Tensor apply(Tensor x, ValueRange sizes, ValueRange scales) const;
};

/// The attributes of `composite.grid_sample`.
struct GridSampling {
  Filter filter;
  /// "zeros", "border" or "reflection".
  StringRef padding;
  bool alignsCorners;
  /// See `composite.grid_sample`.
  bool isLikePyTorch = false;

  Tensor apply(Tensor x, Tensor grid) const;
};

/// The grid, `[N, sizes..., rank]`, that applies each matrix of `theta`. A
/// dimension of size 1 has no two corners to align, and lies at `lone`.
Tensor makeAffineGrid(Tensor theta, ArrayRef<Dim> sizes, bool alignsCorners,
                      int64_t lone = 0);

/// The sizes that an op's `index` operands hold.
Shape getIndexSizes(GraphBuilder &b, ValueRange indices);

} // namespace kiln::composite
