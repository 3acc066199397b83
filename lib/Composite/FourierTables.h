// Fourier transforms of a length that is known when compiling, as a few matmuls
// with constant tables.

#pragma once

#include "kiln/Composite/Signals.h"

namespace kiln::composite {

/// Up to this length, a transform is one matmul.
constexpr int64_t kMaxDirectLength = 64;
/// Tables grow with the length, so a longer transform computes its own.
constexpr int64_t kMaxTabulatedLength = 1 << 22;

/// Whether the positive `length` has no prime factor above `maxRadix`.
bool isProductOf(int64_t length, int64_t maxRadix);

/// Whether `length` is static, not too long, and has only small prime factors.
bool hasTables(const Dim &length);

/// The first `bins` sums of the transform, as `[..., 2 * bins]` with each real
/// part before its imaginary part.
Tensor transformByTables(Complex x, Direction direction, int64_t bins);

/// The sums of the inverse transform of a one-sided spectrum, as one matmul.
Tensor synthesizeByTable(Complex spectrum, int64_t length);

/// A matmul that no option rounds or quantises.
Tensor multiplyInFull(Tensor lhs, Tensor rhs);

/// `z * factors`, for a `z` of `[..., 2, n]` whose rows are its two parts.
Tensor rotate(Tensor z, Complex factors);

} // namespace kiln::composite
