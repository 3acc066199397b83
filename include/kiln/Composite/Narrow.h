// Exact conversions between the narrow types and ordinary numbers.

#pragma once

#include "kiln/Composite/NarrowTypes.h"
#include "kiln/Composite/Tensor.h"

namespace kiln::composite {

/// How a number becomes a narrow float. It rounds once, from its own type.
struct Encoding {
  enum class Rounding : uint8_t { Up, Down, Nearest };

  /// Otherwise a number beyond the range gives infinity, or failing that NaN.
  /// A type that has neither always saturates.
  bool saturates = true;
  /// Only for f8E8M0FNU. The other types take the nearest, and ties to even.
  Rounding rounding = Rounding::Up;
};

/// `x` as the narrow `type`. For an integer type, integers wrap, and a float is
/// truncated, or gives 0 if it does not fit.
Tensor encode(Tensor x, Type type, const Encoding &encoding = {});
/// The numbers that `codes` of `type` stand for: f32 for narrow floats, and
/// otherwise `codes` themselves.
Tensor decode(Tensor codes, Type type);

/// The element of `type` whose code is the lowest bits of each byte.
Tensor fromBits(Tensor bytes, Type type);
/// The code of each element, in a byte whose other bits are 0.
Tensor toBits(Tensor codes, Type type);

/// `table[codes]`, for unsigned bytes that all lie within the table.
Tensor lookUp(ArrayRef<int8_t> table, Tensor codes);
/// Keeps the step that made `wide` from being folded into a large constant. It
/// is then computed when the model runs, as is all that follows.
Tensor atRunTime(Tensor wide);

} // namespace kiln::composite
