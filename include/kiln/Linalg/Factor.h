// How the body of a contraction turns stored elements into the numbers that it
// multiplies.

#pragma once

#include "kiln/Linalg/Access.h"

namespace kiln::codegen {

/// A kernel's argument, as a contraction reads it.
struct Reading {
  Access source;
  StridedAccess memory;
  /// The conversions between loading an element and using it.
  SmallVector<Operation *, 1> decode;

  /// The element type with the sign that `decode` gives it; null if `decode`
  /// does more than widen a number.
  Type getNumberType() const;
};

/// One side of a contraction's product: `(element - zero) * scale`.
struct Factor : Reading {
  std::optional<Reading> zero, scale;
  /// Whether the element is a boolean that stands for 1 or -1.
  bool isSign = false;
};

using MatchReading = function_ref<bool(Value, Reading &)>;

/// Takes `value` apart as a factor. Its elements are the last to be matched.
bool matchFactor(Value value, Factor &factor, MatchReading matchReading);

/// Fills in all of `factor` but its `memory`, from a `value` in the body of
/// `op`. Returns the input that holds the elements, or null.
OpOperand *matchFactor(linalg::GenericOp op, Value value, Factor &factor);

} // namespace kiln::codegen
