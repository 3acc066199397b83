// The shape functions of the layers, and of their quantised forms.

#include "ShapeChecks.h"

namespace kiln {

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

} // namespace kiln
