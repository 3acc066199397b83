// The operators of object detectors.

#pragma once

#include "kiln/Composite/Tensor.h"

namespace kiln::composite {

/// Greedy non-maximum suppression, in each class of each image. `boxes` is
/// [images, count, 4], the low corner and then the high one, and `scores` is
/// [images, classes, count]. Gives rows of image, class and box, by falling
/// score within a class. The last two scalars may be null.
Tensor suppressOverlaps(Tensor boxes, Tensor scores, Tensor iouThreshold,
                        Tensor scoreThreshold, Tensor limit);

/// The same for [count, 4] boxes that each have one score and one label. Gives
/// the numbers of those that stay, by falling score.
Tensor suppressByLabel(Tensor boxes, Tensor scores, Tensor labels,
                       Tensor iouThreshold);

/// Rectangles of the images [N, C, H, W], each to be cut into bins.
struct Regions {
  /// [R, 4], as x1, y1, x2, y2.
  Tensor corners;
  /// [R], the image that each lies in.
  Tensor images;
  /// Turns the corners into pixels.
  double scale;
  /// How many bins there are down and across.
  Dim rows, columns;
};

struct RoiSampling {
  /// Samples along each side of a bin; if not positive, one for each pixel.
  int64_t ratio;
  /// Whether a pixel's centre lies at a half. If not, regions are at least 1x1.
  bool isAligned;
  /// ONNX's `max` mode: the greatest weighted pixel, in place of the mean.
  bool takesMax = false;
};

/// The mean of bilinear samples in each bin, as [R, C, rows, columns].
Tensor alignRegions(Tensor x, const Regions &regions, RoiSampling sampling);

/// The greatest pixel that each bin touches, as [R, C, rows, columns].
Tensor poolRegions(Tensor x, const Regions &regions);

struct Deformation {
  /// [N, groups * window * spatial rank, positions...].
  Tensor offsets;
  /// [N, groups * window, positions...], or null.
  Tensor mask;
  /// How many runs of channels have offsets of their own.
  int64_t groups;
};

/// A convolution whose windows read `x` at shifted positions, interpolating
/// linearly. The other operands are those of `kiln.conv`.
Tensor convolveDeformed(Tensor x, Tensor weight, const Deformation &deformation,
                        ArrayRef<int64_t> strides, ArrayRef<int64_t> dilations,
                        ArrayRef<int64_t> pads, int64_t groups);

} // namespace kiln::composite
