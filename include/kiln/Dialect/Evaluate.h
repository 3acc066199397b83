// Computes kiln ops on constants at compile time, directly on their bytes.

#pragma once

#include "kiln/Dialect/Constants.h"

namespace kiln {

/// The value of a kiln tensor op whose operands are all `kiln.constant`s.
/// Fails, without a diagnostic, for any other op, for scatters, scans,
/// quantised ops and `kiln.append`, for a gather whose indices are out of
/// range, for 16-bit arithmetic that overflows, and for a layer that would take
/// far more time or memory than its tensors suggest. The caller decides whether
/// the result is worth its memory: only splats and reshapes take none.
FailureOr<ElementsAttr> evaluate(Operation *op);

/// The greatest absolute value in a constant; infinity if it holds a NaN.
double getMagnitude(const ConstantData &data);

} // namespace kiln
