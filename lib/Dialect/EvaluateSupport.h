// What the evaluators share. Every op is a loop nest over strided views, handed
// out as short runs. Arithmetic widens each run to double, int64_t or uint64_t,
// so that it is written for three types and not for fourteen; rounding a double
// sum, product, quotient or root gives the very bits that a narrower float
// would.

#pragma once

#include "kiln/Dialect/Constants.h"

#include <cmath>
#include <type_traits>

namespace kiln::detail {

/// Where a tensor's elements lie along each loop of a nest, in elements.
struct View {
  SmallVector<int64_t> strides;
  int64_t offset = 0;
};

/// A row-major tensor, broadcast to `rank` loops.
View getView(ArrayRef<int64_t> shape, size_t rank);
inline View getView(ArrayRef<int64_t> shape) {
  return getView(shape, shape.size());
}

/// Evenly spaced elements of one tensor.
struct Run {
  int64_t offset, stride;
  int64_t operator[](int64_t i) const { return offset + i * stride; }
};

/// Short enough for a strided run's cache lines to last until the next one.
constexpr int64_t kMaxRunLength = 512;

/// Covers the loop nest `sizes`, giving `visit` one run for each view.
void forEachRun(ArrayRef<int64_t> sizes, ArrayRef<View> views,
                function_ref<void(ArrayRef<Run> runs, int64_t length)> visit);

/// Reads a run of `data` into `values`.
template <typename Wide>
void widen(const ConstantData &data, Run run, MutableArrayRef<Wide> values);

/// Writes `values` as consecutive elements, converting as `kiln.cast` does.
template <typename Wide>
void narrow(ArrayRef<Wide> values, Type elementType, char *bytes);

/// A constant that repeats the bytes of `element`.
ElementsAttr getSplatAttr(RankedTensorType type, ArrayRef<char> element);

/// The type in which sums and products of `Wide` overflow harmlessly.
template <typename Wide>
using Wrapping = std::conditional_t<std::is_integral_v<Wide>, uint64_t, Wide>;

/// These propagate NaN, and order -0 before 0.
template <typename Wide>
Wide maximum(Wide a, Wide b) {
  return std::isnan(b) || a < b || (a == b && std::signbit(a)) ? b : a;
}
template <typename Wide>
Wide minimum(Wide a, Wide b) {
  return std::isnan(b) || b < a || (a == b && std::signbit(b)) ? b : a;
}

ElementsAttr evaluatePointwise(Operation *op, ArrayRef<ConstantData> operands);
FailureOr<ElementsAttr> evaluateLayer(Operation *op,
                                      ArrayRef<ConstantData> operands);

} // namespace kiln::detail
