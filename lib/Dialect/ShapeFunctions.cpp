// The shape function of each op: what it demands of its operands, in words a
// user can act on, and the type of its result.

#include "kiln/Dialect/Ops.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln {

using llvm::formatv;
using Inferred = FailureOr<SymbolicType>;
using enum ShapeConstraint::Relation;

static int64_t getRank(Value tensor) { return getTensorType(tensor).getRank(); }

static LogicalResult checkSameElements(ValueRange tensors,
                                       ShapeContext &context) {
  Type first = getElementTypeOrSelf(tensors.front());
  for (Value tensor : tensors)
    if (Type type = getElementTypeOrSelf(tensor); type != first)
      return context.fail(formatv(
          "operands have element types {0} and {1}; cast one", first, type));
  return success();
}

static LogicalResult checkAxes(ArrayRef<int64_t> axes, Value tensor,
                               ShapeContext &context) {
  for (int64_t axis : axes)
    if (axis < 0 || axis >= getRank(tensor))
      return context.fail(formatv("axis {0} is out of range for rank {1}", axis,
                                  getRank(tensor)));
  if (llvm::adjacent_find(axes, std::greater_equal<>()) != axes.end())
    return context.fail("axes must be ascending and distinct");
  return success();
}

static LogicalResult checkLength(StringRef list, size_t length,
                                 int64_t expected, ShapeContext &context) {
  if (std::cmp_equal(length, expected))
    return success();
  return context.fail(
      formatv("{0} must have {1} entries, not {2}", list, expected, length));
}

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

static Inferred withElementsOf(Value tensor, const FailureOr<Shape> &shape) {
  if (failed(shape))
    return failure();
  return SymbolicType{*shape, getElementTypeOrSelf(tensor)};
}

/// The type of an op that works along `axes` and keeps its input's shape.
static Inferred inferAlongAxes(Value input, ArrayRef<int64_t> axes,
                               ShapeContext &context) {
  if (failed(checkAxes(axes, input, context)))
    return failure();
  return withElementsOf(input, context.getShape(input));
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

//===----------------------------------------------------------------------===//
// Layers
//===----------------------------------------------------------------------===//

template <typename Adaptor>
static FailureOr<Shape> multiplyShapes(Adaptor op, ShapeContext &context) {
  Shape lhs = context.getShape(op.getLhs());
  Shape rhs = context.getShape(op.getRhs());
  if (lhs.size() < 2 || rhs.size() < 2)
    return context.fail(formatv("operands need rank 2 or more, but are {0} and "
                                "{1}",
                                toString(lhs), toString(rhs)));
  if (failed(context.require(
          lhs.back(), Equal, rhs.end()[-2],
          "the left operand has {0} columns but the right one has {1} rows")))
    return failure();
  FailureOr<Shape> shape = context.broadcast(op.getOperands(), /*ignored=*/2);
  if (succeeded(shape))
    shape->append({lhs.end()[-2], rhs.back()});
  return shape;
}

Inferred MatmulOp::inferType(Adaptor op, ShapeContext &context) {
  if (failed(checkSameElements(op.getOperands(), context)))
    return failure();
  return withElementsOf(op.getLhs(), multiplyShapes(op, context));
}

/// The input's shape, with each spatial size replaced by its number of windows.
template <typename Adaptor>
static FailureOr<Shape> slideWindow(Adaptor op, ArrayRef<Dim> window,
                                    ShapeContext &context) {
  Shape shape = context.getShape(op.getInput());
  int64_t rank = std::ssize(shape) - 2;
  if (rank < 1)
    return context.fail("input needs batch, channel and spatial dimensions, "
                        "but is " +
                        toString(shape));
  ArrayRef<int64_t> strides = op.getStrides(), dilations = op.getDilations(),
                    pads = op.getPads();
  if (failed(checkLength("the window", window.size(), rank, context)) ||
      failed(checkLength("strides", strides.size(), rank, context)) ||
      failed(checkLength("dilations", dilations.size(), rank, context)) ||
      failed(checkLength("pads", pads.size(), 2 * rank, context)))
    return failure();
  for (int64_t i : llvm::seq(rank)) {
    if (strides[i] < 1 || dilations[i] < 1 || pads[i] < 0 || pads[rank + i] < 0)
      return context.fail("strides and dilations must be positive, and pads "
                          "must not be negative");
    Dim &size = shape[i + (op.getChannelsLast() ? 1 : 2)];
    Dim padded = size + pads[i] + pads[rank + i];
    Dim span = (window[i] - 1) * dilations[i] + 1;
    if (failed(context.require(1, AtMost, window[i], "the window is empty")) ||
        failed(context.require(
            span, AtMost, padded,
            "the window spans {0} but the padded input only {1}")))
      return failure();
    size = Dim::floorDiv(padded - span, strides[i]) + 1;
  }
  return shape;
}

template <typename Adaptor>
static FailureOr<Shape> convolveShapes(Adaptor op, ShapeContext &context) {
  Shape weight = context.getShape(op.getWeight());
  if (failed(checkLength("the weight's shape", weight.size(),
                         getRank(op.getInput()), context)))
    return failure();
  FailureOr<Shape> shape = slideWindow(
      op, ArrayRef(weight).drop_front(std::min<size_t>(2, weight.size())),
      context);
  if (failed(shape))
    return failure();

  auto groups = static_cast<int64_t>(op.getGroups());
  if (groups < 1)
    return context.fail("groups must be positive");
  if (groups > 1 && !getTensorType(op.getWeight()).hasStaticShape())
    return context.fail("a grouped weight needs a static shape");
  if (Dim::floorDiv(weight[0], groups) * groups != weight[0])
    return context.fail(formatv("{0} filters do not divide into {1} groups",
                                weight[0].str(), groups));
  Dim &channels = op.getChannelsLast() ? shape->back() : (*shape)[1];
  if (failed(context.require(
          channels, Equal, weight[1] * groups,
          "the input has {0} channels but the weight expects {1}")))
    return failure();
  channels = weight[0];
  return shape;
}

Inferred ConvOp::inferType(Adaptor op, ShapeContext &context) {
  if (failed(checkSameElements(op.getOperands(), context)))
    return failure();
  return withElementsOf(op.getInput(), convolveShapes(op, context));
}

static LogicalResult checkKind(ReduceKind kind, Value input,
                               ShapeContext &context) {
  if (kind == ReduceKind::Mean && !isa<FloatType>(getElementTypeOrSelf(input)))
    return context.fail("mean needs floats; cast the input");
  return success();
}

Inferred PoolOp::inferType(Adaptor op, ShapeContext &context) {
  if (failed(checkKind(op.getKind(), op.getInput(), context)))
    return failure();
  return withElementsOf(op.getInput(),
                        slideWindow(op, Shape(op.getWindow()), context));
}

static LogicalResult checkMask(Value mask, Type elementType,
                               ArrayRef<Dim> scores, ShapeContext &context) {
  RankedTensorType type = getTensorType(mask);
  if (type.getElementType() != elementType &&
      !type.getElementType().isInteger(1))
    return context.fail(formatv("mask must hold {0} or i1", elementType));
  if (type.getRank() > 4)
    return context.fail("mask has more than 4 dimensions");
  for (auto [stated, size, expected] :
       llvm::zip_equal(type.getShape(), context.getShape(mask),
                       scores.take_back(type.getRank())))
    if (stated != 1 &&
        failed(context.require(size, Equal, expected,
                               "mask has size {0} where the scores have {1}")))
      return failure();
  return success();
}

Inferred AttentionOp::inferType(Adaptor op, ShapeContext &context) {
  Shape q = context.getShape(op.getQuery()), k = context.getShape(op.getKey()),
        v = context.getShape(op.getValue());
  if (q.size() != 4 || k.size() != 4 || v.size() != 4)
    return context.fail(
        "query, key and value must be [batch, heads, length, features]");
  auto requireEqual = [&](const Dim &lhs, const Dim &rhs, StringRef message) {
    return succeeded(context.require(lhs, Equal, rhs, message));
  };
  // Heads are grouped only when the types say by how much.
  int64_t heads = getTensorType(op.getQuery()).getDimSize(1);
  int64_t groups = getTensorType(op.getKey()).getDimSize(1);
  bool grouped = heads > 0 && groups > 0 && heads % groups == 0;
  if (failed(checkSameElements(op.getOperands().take_front(3), context)) ||
      !requireEqual(q[0], k[0], "query has batch {0} but key has {1}") ||
      !requireEqual(k[0], v[0], "key has batch {0} but value has {1}") ||
      !(grouped ||
        requireEqual(q[1], k[1],
                     "{0} query heads cannot share {1} key heads")) ||
      !requireEqual(k[1], v[1], "key has {0} heads but value has {1}") ||
      !requireEqual(k[2], v[2], "key has length {0} but value has {1}") ||
      !requireEqual(q[3], k[3], "query has {0} features but key has {1}"))
    return failure();
  if (op.getMask() &&
      failed(checkMask(op.getMask(), getElementTypeOrSelf(op.getQuery()),
                       {q[0], q[1], q[2], k[2]}, context)))
    return failure();
  return withElementsOf(op.getQuery(), Shape{q[0], q[1], q[2], v[3]});
}

Inferred ReduceOp::inferType(Adaptor op, ShapeContext &context) {
  if (failed(checkKind(op.getKind(), op.getInput(), context)))
    return failure();
  Inferred type = inferAlongAxes(op.getInput(), op.getAxes(), context);
  if (succeeded(type))
    for (int64_t axis : op.getAxes())
      type->shape[axis] = 1;
  return type;
}

Inferred SoftmaxOp::inferType(Adaptor op, ShapeContext &context) {
  return inferAlongAxes(op.getInput(), static_cast<int64_t>(op.getAxis()),
                        context);
}

Inferred LayerNormOp::inferType(Adaptor op, ShapeContext &context) {
  return inferAlongAxes(op.getInput(), op.getAxes(), context);
}

Inferred RmsNormOp::inferType(Adaptor op, ShapeContext &context) {
  return inferAlongAxes(op.getInput(), op.getAxes(), context);
}

Inferred BatchNormOp::inferType(Adaptor op, ShapeContext &context) {
  Inferred type = inferAlongAxes(op.getInput(), /*axes=*/1, context);
  if (failed(type) || failed(checkSameElements(op.getOperands(), context)))
    return failure();
  for (Value parameter : op.getOperands().drop_front()) {
    Shape shape = context.getShape(parameter);
    if (shape.size() != 1)
      return context.fail("parameters must have rank 1, but one is " +
                          toString(shape));
    if (failed(context.require(
            shape[0], Equal, type->shape[1],
            "a parameter has {0} values but the input has {1} channels")))
      return failure();
  }
  return type;
}

//===----------------------------------------------------------------------===//
// Quantised ops
//===----------------------------------------------------------------------===//

static LogicalResult checkZero(Value zero, Type type, ShapeContext &context) {
  if (zero && isa<FloatType>(type))
    return context.fail(formatv("{0} takes no zero point", type));
  if (zero && getElementTypeOrSelf(zero) != type)
    return context.fail(formatv("the zero point must hold {0}", type));
  return success();
}

/// Checks that each of `parameters`, unless it is absent, has `shape`.
static LogicalResult checkParameters(ArrayRef<Value> parameters,
                                     ArrayRef<Dim> shape,
                                     ShapeContext &context) {
  for (Value parameter : parameters) {
    if (!parameter)
      continue;
    if (failed(checkLength("the shape of a scale or zero point",
                           getRank(parameter), std::ssize(shape), context)))
      return failure();
    for (auto [size, wanted] : llvm::zip(context.getShape(parameter), shape))
      if (failed(context.require(
              size, Equal, wanted,
              "a scale or zero point has size {0} where {1} is needed")))
        return failure();
  }
  return success();
}

Inferred QuantizeOp::inferType(Adaptor op, ShapeContext &context) {
  Type to = op.getTo();
  if (!to.isInteger(8) && !to.isInteger(16) && !to.isSignlessInteger(32) &&
      !isa<Float8E4M3FNType>(to))
    return context.fail(formatv("cannot quantise to {0}", to));
  FailureOr<Shape> shape = context.broadcast(op.getOperands());
  if (failed(shape) ||
      failed(checkSameElements({op.getInput(), op.getScale()}, context)) ||
      failed(checkZero(op.getZero(), to, context)))
    return failure();
  return SymbolicType{*shape, to};
}

Inferred DequantizeOp::inferType(Adaptor op, ShapeContext &context) {
  Type from = getElementTypeOrSelf(op.getInput());
  Type to = getElementTypeOrSelf(op.getScale());
  if (!isa<FloatType>(to) && !(to.isSignlessInteger(32) && from.isInteger()))
    return context.fail(formatv("cannot dequantise {0} to {1}", from, to));
  if (failed(checkZero(op.getZero(), from, context)))
    return failure();
  return withElementsOf(op.getScale(), context.broadcast(op.getOperands()));
}

Inferred DequantizeGroupsOp::inferType(Adaptor op, ShapeContext &context) {
  auto axis = static_cast<int64_t>(op.getAxis());
  auto size = static_cast<int64_t>(op.getSize());
  if (size < 1)
    return context.fail("the size of a group must be positive");
  if (failed(checkAxes(axis, op.getInput(), context)))
    return failure();
  Shape shape = context.getShape(op.getInput()), groups = shape;
  groups[axis] = Dim::ceilDiv(shape[axis], size);
  if (failed(checkZero(op.getZero(), getElementTypeOrSelf(op.getInput()),
                       context)) ||
      failed(checkParameters({op.getScale(), op.getZero()}, groups, context)))
    return failure();
  return withElementsOf(op.getScale(), shape);
}

static Inferred withSumsOf(ValueRange factors, const FailureOr<Shape> &shape) {
  if (failed(shape))
    return failure();
  Builder builder(factors[0].getContext());
  if (llvm::all_of(factors, [](Value factor) {
        return getElementTypeOrSelf(factor).isInteger();
      }))
    return SymbolicType{*shape, builder.getI32Type()};
  return SymbolicType{*shape, builder.getF32Type()};
}

Inferred QuantizedMatmulOp::inferType(Adaptor op, ShapeContext &context) {
  return withSumsOf(op.getOperands(), multiplyShapes(op, context));
}

Inferred QuantizedConvOp::inferType(Adaptor op, ShapeContext &context) {
  Type type = getElementTypeOrSelf(op.getInput());
  auto border = static_cast<int64_t>(op.getBorder());
  if (type.isInteger(1) &&
      llvm::any_of(op.getPads(), [](int64_t pad) { return pad != 0; }))
    return context.fail("booleans have no zero to pad with");
  unsigned width = type.getIntOrFloatBitWidth();
  if (isa<FloatType>(type)       ? border != 0
      : type.isUnsignedInteger() ? !llvm::isUIntN(width, border)
                                 : !llvm::isIntN(width, border))
    return context.fail(formatv("{0} cannot be padded with {1}", type, border));
  return withSumsOf(op.getOperands(), convolveShapes(op, context));
}

Inferred GroupedMatmulOp::inferType(Adaptor op, ShapeContext &context) {
  Shape lhs = context.getShape(op.getLhs());
  Shape rhs = context.getShape(op.getRhs());
  if (lhs.size() < 2 || rhs.size() != 3)
    return context.fail(formatv("operands must be [..., G, K] and [G, K, N], "
                                "but are {0} and {1}",
                                toString(lhs), toString(rhs)));
  if (failed(context.require(lhs.end()[-2], Equal, rhs[0],
                             "the operands have {0} and {1} groups")) ||
      failed(context.require(lhs.back(), Equal, rhs[1],
                             "the operands have groups of {0} and {1}")))
    return failure();
  lhs.back() = rhs[1] = 1;
  if (failed(checkParameters(op.getLhsScale(), lhs, context)) ||
      failed(
          checkParameters({op.getRhsScale(), op.getRhsZero()}, rhs, context)) ||
      failed(checkZero(op.getRhsZero(), getElementTypeOrSelf(op.getRhs()),
                       context)))
    return failure();
  lhs.pop_back();
  lhs.back() = rhs.back();
  return SymbolicType{lhs, Float32Type::get(op.getLhs().getContext())};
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
  if (failed(checkSameElements(op.getOperands(), context)) ||
      failed(checkLength("the shape of the stack", stack.size(),
                         std::ssize(shape) + 1, context)))
    return failure();
  for (auto [held, size] : llvm::zip_equal(llvm::drop_begin(stack), shape))
    if (failed(context.require(stack[0] * held, Equal, stack[0] * size,
                               "the tensors of a stack differ in shape")))
      return failure();
  shape.insert(shape.begin(), stack[0] + 1);
  return withElementsOf(op.getItem(), shape);
}

} // namespace kiln
