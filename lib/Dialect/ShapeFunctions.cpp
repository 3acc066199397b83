// The shape function of each op but the layers: what it demands of its
// operands, in words a user can act on, and the type of its result.

#include "ShapeChecks.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

namespace kiln {

/// Reads a list that mixes constants and index operands.
static FailureOr<Shape> getList(ArrayRef<int64_t> constants,
                                ValueRange operands, ShapeContext &context) {
  if (failed(checkLength("the list of index operands", operands.size(),
                         llvm::count(constants, ShapedType::kDynamic),
                         context)))
    return failure();
  return context.getSizes(constants, operands);
}

static FailureOr<Shape> getSizeList(ArrayRef<int64_t> constants,
                                    ValueRange operands,
                                    ShapeContext &context) {
  FailureOr<Shape> sizes = getList(constants, operands, context);
  if (failed(sizes))
    return failure();
  for (const Dim &size : *sizes)
    if (failed(context.require(0, AtMost, size, "size {1} is negative")))
      return failure();
  return sizes;
}

//===----------------------------------------------------------------------===//
// Elementwise ops
//===----------------------------------------------------------------------===//

Inferred detail::inferArithmetic(ValueRange operands, ShapeContext &context) {
  if (failed(checkSameElements(operands, context)))
    return failure();
  return withElementsOf(operands.front(), context.broadcast(operands));
}

Inferred CompareOp::inferType(Adaptor op, ShapeContext &context) {
  Inferred type = detail::inferArithmetic(op.getOperands(), context);
  if (succeeded(type))
    type->elementType = IntegerType::get(op.getLhs().getContext(), 1);
  return type;
}

Inferred SelectOp::inferType(Adaptor op, ShapeContext &context) {
  if (failed(checkSameElements({op.getOnTrue(), op.getOnFalse()}, context)))
    return failure();
  return withElementsOf(op.getOnTrue(), context.broadcast(op.getOperands()));
}

Inferred CastOp::inferType(Adaptor op, ShapeContext &context) {
  if (!op.getTo().isIntOrFloat())
    return context.fail(formatv("cannot cast to {0}", op.getTo()));
  return SymbolicType{context.getShape(op.getInput()), op.getTo()};
}

Inferred BitcastOp::inferType(Adaptor op, ShapeContext &context) {
  RankedTensorType from = getTensorType(op.getInput());
  if (!op.getTo().isIntOrFloat() ||
      op.getTo().getIntOrFloatBitWidth() != from.getElementTypeBitWidth())
    return context.fail(formatv("{0} and {1} differ in width",
                                from.getElementType(), op.getTo()));
  return SymbolicType{context.getShape(op.getInput()), op.getTo()};
}

//===----------------------------------------------------------------------===//
// Shape ops
//===----------------------------------------------------------------------===//

Inferred IotaOp::inferType(Adaptor op, ShapeContext &context) {
  FailureOr<Shape> shape =
      getSizeList(op.getStaticSizes(), op.getSizes(), context);
  if (failed(shape))
    return failure();
  return SymbolicType{
      *shape, IntegerType::get(op.getStaticSizesAttr().getContext(), 64)};
}

Inferred SizesOp::inferType(Adaptor op, ShapeContext &context) {
  if (failed(getList(op.getStaticSizes(), op.getSizes(), context)))
    return failure();
  return SymbolicType{
      {std::ssize(op.getStaticSizes())},
      IntegerType::get(op.getStaticSizesAttr().getContext(), 64)};
}

Inferred ReshapeOp::inferType(Adaptor op, ShapeContext &context) {
  FailureOr<Shape> shape =
      getSizeList(op.getStaticSizes(), op.getSizes(), context);
  if (failed(shape) ||
      failed(context.require(Dim::product(context.getShape(op.getInput())),
                             Equal, Dim::product(*shape),
                             "cannot reshape {0} elements into {1}")))
    return failure();
  return withElementsOf(op.getInput(), shape);
}

Inferred BroadcastOp::inferType(Adaptor op, ShapeContext &context) {
  Shape input = context.getShape(op.getInput());
  FailureOr<Shape> shape =
      getSizeList(op.getStaticSizes(), op.getSizes(), context);
  if (failed(shape))
    return failure();
  if (shape->size() < input.size())
    return context.fail(formatv("cannot broadcast {0} to the lower rank of {1}",
                                toString(input), toString(*shape)));
  for (auto [from, to] :
       llvm::zip_equal(input, ArrayRef(*shape).take_back(input.size())))
    if (failed(context.require(from, EqualOrOne, to,
                               "cannot broadcast size {0} to {1}")))
      return failure();
  return withElementsOf(op.getInput(), shape);
}

Inferred TransposeOp::inferType(Adaptor op, ShapeContext &context) {
  Shape input = context.getShape(op.getInput());
  ArrayRef<int64_t> permutation = op.getPermutation();
  auto axes = llvm::seq<int64_t>(input.size());
  if (!std::is_permutation(axes.begin(), axes.end(), permutation.begin(),
                           permutation.end()))
    return context.fail(formatv(
        "permutation must name each of the {0} axes once", input.size()));
  return withElementsOf(op.getInput(),
                        Shape(applyPermutation(ArrayRef(input), permutation)));
}

Inferred SliceOp::inferType(Adaptor op, ShapeContext &context) {
  Shape input = context.getShape(op.getInput());
  int64_t rank = std::ssize(input);
  FailureOr<Shape> offsets =
      getList(op.getStaticOffsets(), op.getOffsets(), context);
  FailureOr<Shape> sizes =
      getSizeList(op.getStaticSizes(), op.getSizes(), context);
  if (failed(offsets) || failed(sizes) ||
      failed(checkLength("offsets", offsets->size(), rank, context)) ||
      failed(checkLength("sizes", sizes->size(), rank, context)) ||
      failed(checkLength("strides", op.getStrides().size(), rank, context)))
    return failure();
  for (auto [extent, offset, size, stride] :
       llvm::zip_equal(input, *offsets, *sizes, op.getStrides())) {
    if (stride == 0)
      return context.fail("a stride is zero");
    Dim last = offset + (size - 1) * stride;
    Dim lowest = stride > 0 ? offset : last;
    Dim highest = stride > 0 ? last : offset;
    if (failed(context.require(0, AtMost, lowest,
                               "the slice reads element {1}")) ||
        failed(context.require(highest + 1, AtMost, extent,
                               "the slice needs {0} elements but has {1}")))
      return failure();
  }
  return withElementsOf(op.getInput(), sizes);
}

Inferred PadOp::inferType(Adaptor op, ShapeContext &context) {
  Shape shape = context.getShape(op.getInput());
  int64_t rank = std::ssize(shape);
  FailureOr<Shape> low = getSizeList(op.getStaticLow(), op.getLow(), context);
  FailureOr<Shape> high =
      getSizeList(op.getStaticHigh(), op.getHigh(), context);
  if (failed(low) || failed(high) ||
      failed(checkLength("low", low->size(), rank, context)) ||
      failed(checkLength("high", high->size(), rank, context)))
    return failure();
  if (Type type = getElementTypeOrSelf(op.getInput());
      op.getValue().getType() != type)
    return context.fail(formatv("value must have the type {0}", type));
  for (auto [size, before, after] : llvm::zip_equal(shape, *low, *high))
    size = size + before + after;
  return withElementsOf(op.getInput(), shape);
}

Inferred ConcatOp::inferType(Adaptor op, ShapeContext &context) {
  ValueRange inputs = op.getInputs();
  if (inputs.empty())
    return context.fail("needs at least one input");
  auto axis = static_cast<int64_t>(op.getAxis());
  Inferred type = inferAlongAxes(inputs.front(), axis, context);
  if (failed(type) || failed(checkSameElements(inputs, context)))
    return failure();
  for (Value input : inputs.drop_front()) {
    Shape shape = context.getShape(input);
    if (shape.size() != type->shape.size())
      return context.fail("inputs differ in rank");
    for (int64_t i : llvm::seq(std::ssize(shape))) {
      FailureOr<Dim> size =
          i == axis ? type->shape[i] + shape[i]
                    : context.unify(type->shape[i], shape[i],
                                    "inputs have sizes {0} and {1} on axis " +
                                        Twine(i));
      if (failed(size))
        return failure();
      type->shape[i] = *size;
    }
  }
  return type;
}

static Inferred inferGathered(Value input, Value indices, int64_t axis,
                              ShapeContext &context) {
  Inferred type = inferAlongAxes(input, axis, context);
  if (failed(type))
    return failure();
  Shape sizes = context.getShape(indices);
  type->shape.insert(type->shape.erase(type->shape.begin() + axis),
                     sizes.begin(), sizes.end());
  return type;
}

Inferred GatherOp::inferType(Adaptor op, ShapeContext &context) {
  return inferGathered(op.getInput(), op.getIndices(),
                       static_cast<int64_t>(op.getAxis()), context);
}

//===----------------------------------------------------------------------===//
// Sequential ops
//===----------------------------------------------------------------------===//

static LogicalResult checkCombiner(ReduceKind kind, ShapeContext &context) {
  if (kind == ReduceKind::Mean)
    return context.fail("combines by sum, prod, max or min, not by mean");
  return success();
}

Inferred ScatterOp::inferType(Adaptor op, ShapeContext &context) {
  Inferred expected =
      inferGathered(op.getInput(), op.getIndices(),
                    static_cast<int64_t>(op.getAxis()), context);
  Shape updates = context.getShape(op.getUpdates());
  if (failed(expected) ||
      failed(checkSameElements({op.getInput(), op.getUpdates()}, context)) ||
      failed(checkLength("the shape of the updates", updates.size(),
                         std::ssize(expected->shape), context)))
    return failure();
  if (op.getCombine() && expected->elementType.isInteger(1))
    return context.fail("cannot combine booleans; cast them");
  if (op.getCombine() && failed(checkCombiner(*op.getCombine(), context)))
    return failure();
  for (auto [size, needed] : llvm::zip_equal(updates, expected->shape))
    if (failed(context.require(size, Equal, needed,
                               "updates have size {0} where {1} is needed")))
      return failure();
  return withElementsOf(op.getInput(), context.getShape(op.getInput()));
}

Inferred ScanOp::inferType(Adaptor op, ShapeContext &context) {
  if (failed(checkCombiner(op.getKind(), context)))
    return failure();
  return inferAlongAxes(op.getInput(), static_cast<int64_t>(op.getAxis()),
                        context);
}

Inferred ArgsortOp::inferType(Adaptor op, ShapeContext &context) {
  auto axis = static_cast<int64_t>(op.getAxis());
  Inferred type = inferAlongAxes(op.getInput(), axis, context);
  FailureOr<Shape> first =
      getSizeList(op.getStaticFirst(), op.getFirst(), context);
  if (failed(type) || failed(first) ||
      failed(checkLength("first", first->size(), 1, context)) ||
      failed(context.require(first->front(), AtMost, type->shape[axis],
                             "cannot take the first {0} of {1} elements")))
    return failure();
  type->shape[axis] = first->front();
  type->elementType = IntegerType::get(op.getInput().getContext(), 64);
  return type;
}

Inferred AppendOp::inferType(Adaptor op, ShapeContext &context) {
  Shape stack = context.getShape(op.getStack());
  Shape shape = context.getShape(op.getItem());
  // An item of the stack's own rank is several items.
  Dim count = 1;
  if (!shape.empty() && shape.size() == stack.size()) {
    count = shape.front();
    shape.erase(shape.begin());
  }
  if (failed(checkSameElements(op.getOperands(), context)) ||
      failed(checkLength("the shape of the stack", stack.size(),
                         std::ssize(shape) + 1, context)))
    return failure();
  for (auto [held, size] : llvm::zip_equal(llvm::drop_begin(stack), shape))
    if (failed(context.require(stack[0] * held, Equal, stack[0] * size,
                               "the tensors of a stack differ in shape")))
      return failure();
  shape.insert(shape.begin(), stack[0] + count);
  return withElementsOf(op.getItem(), shape);
}

} // namespace kiln
