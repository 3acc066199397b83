// Fourier transforms, and the frames, windows and filters around them. A signal
// lies along the last axis of its tensor.

#pragma once

#include "kiln/Composite/Tensor.h"

namespace kiln::composite {

/// Complex numbers, or real ones if `imaginary` is null.
struct Complex {
  Tensor real, imaginary;

  /// Applies `step` to each part that there is.
  Complex map(function_ref<Tensor(Tensor)> step) const {
    return {step(real), imaginary ? step(imaginary) : imaginary};
  }
};

/// The sign of the exponent in a transform's sums.
enum class Direction : int8_t { Forward = -1, Inverse = 1 };

/// The discrete Fourier transform of `x`, once that is cut or padded with zeros
/// to `length`, divided by `length` to the power of `norm`. The result is
/// `[..., bins, 2]`, with all `length` bins or, if one-sided, `length / 2 + 1`.
Tensor dft(Complex x, const Dim &length, Direction direction, bool isOneSided,
           double norm);

/// The real signal of `length` whose one-sided spectrum is `x`, with `norm` as
/// in `dft`. The imaginary parts that such a spectrum cannot have are ignored.
Tensor inverseRealDft(Complex x, const Dim &length, double norm);

/// `[..., frames, length]`: each run of `length` samples that starts at a
/// multiple of `step`, times `window` unless that is null.
Tensor cutFrames(Tensor x, const Dim &length, const Dim &step, Tensor window);

/// The sum of `[..., frames, length]`, where frame `i` starts at `i * step`.
Tensor overlapAdd(Tensor frames, const Dim &step);

/// Element `i` is the sum over `k` of `coefficients[k] * cos(2π k i / period)`,
/// in f64. The period is `size`, or one less for a symmetric window.
Tensor cosineWindow(GraphBuilder &b, const Dim &size, bool isPeriodic,
                    ArrayRef<double> coefficients);

/// `[bins, bands]` in f64: triangles of height 1, evenly spaced on the mel
/// scale from `low` hertz towards `high`, with their corners on whole bins.
Tensor melFilters(const Dim &bands, const Dim &dftLength, const Dim &sampleRate,
                  Tensor low, Tensor high);

} // namespace kiln::composite
