// What the shape functions of all ops share.

#pragma once

#include "kiln/Dialect/Ops.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln {

using llvm::formatv;
using Inferred = FailureOr<SymbolicType>;
using enum ShapeConstraint::Relation;

inline int64_t getRank(Value tensor) { return getTensorType(tensor).getRank(); }

inline LogicalResult checkSameElements(ValueRange tensors,
                                       ShapeContext &context) {
  Type first = getElementTypeOrSelf(tensors.front());
  for (Value tensor : tensors)
    if (Type type = getElementTypeOrSelf(tensor); type != first)
      return context.fail(formatv(
          "operands have element types {0} and {1}; cast one", first, type));
  return success();
}

inline LogicalResult checkAxes(ArrayRef<int64_t> axes, Value tensor,
                               ShapeContext &context) {
  for (int64_t axis : axes)
    if (axis < 0 || axis >= getRank(tensor))
      return context.fail(formatv("axis {0} is out of range for rank {1}", axis,
                                  getRank(tensor)));
  if (llvm::adjacent_find(axes, std::greater_equal<>()) != axes.end())
    return context.fail("axes must be ascending and distinct");
  return success();
}

inline LogicalResult checkLength(StringRef list, size_t length,
                                 int64_t expected, ShapeContext &context) {
  if (std::cmp_equal(length, expected))
    return success();
  return context.fail(
      formatv("{0} must have {1} entries, not {2}", list, expected, length));
}

inline Inferred withElementsOf(Value tensor, const FailureOr<Shape> &shape) {
  if (failed(shape))
    return failure();
  return SymbolicType{*shape, getElementTypeOrSelf(tensor)};
}

/// The type of an op that works along `axes` and keeps its input's shape.
inline Inferred inferAlongAxes(Value input, ArrayRef<int64_t> axes,
                               ShapeContext &context) {
  if (failed(checkAxes(axes, input, context)))
    return failure();
  return withElementsOf(input, context.getShape(input));
}

} // namespace kiln
