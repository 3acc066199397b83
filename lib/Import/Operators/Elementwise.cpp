// Imports the operators that compute each element on its own.

#include "Operators.h"
#include "kiln/Composite/Narrow.h"
#include "kiln/Dialect/Constants.h"

#include <limits>

namespace kiln::onnx {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <typename Op>
static void importUnary(Node &node, GraphBuilder &) {
  node.setOutput(node.getInput(0).apply<Op>());
}

template <typename Op>
static void importFloatUnary(Node &node, GraphBuilder &) {
  node.setOutput(node.getFloatInput(0).apply<Op>());
}

template <MathKind Kind>
static void importMath(Node &node, GraphBuilder &) {
  node.setOutput(math(Kind, node.getFloatInput(0)));
}

using Binary = Tensor (*)(const Operand &, const Operand &);

template <Binary Combine>
static void importBinary(Node &node, GraphBuilder &) {
  node.setOutput(Combine(node.getInput(0), node.getInput(1)));
}

template <Binary Combine>
static Tensor combineInputs(Node &node) {
  SmallVector<Tensor> inputs = node.getInputs();
  return llvm::accumulate(llvm::drop_begin(inputs), inputs.front(), Combine);
}

template <Binary Combine>
static void importVariadic(Node &node, GraphBuilder &) {
  node.setOutput(combineInputs<Combine>(node));
}

template <CompareKind Kind>
static void importCompare(Node &node, GraphBuilder &) {
  node.setOutput(compare(Kind, node.getInput(0), node.getInput(1)));
}

template <BitwiseKind Kind>
static void importBitwise(Node &node, GraphBuilder &) {
  node.setOutput(bitwise(Kind, node.getInput(0), node.getInput(1)));
}

static void importMean(Node &node, GraphBuilder &) {
  Tensor sum = combineInputs<(operator+)>(node);
  node.setOutput(
      (sum.widen() / node.getNumInputs()).cast(sum.getElementType()));
}

static void importNot(Node &node, GraphBuilder &) {
  node.setOutput(bitwise(BitwiseKind::Xor, node.getInput(0), -1));
}

static void importBitShift(Node &node, GraphBuilder &b) {
  b.require(node.has("direction"), "attribute 'direction' is missing");
  bool isLeft = node.getChoice("direction", {"LEFT", "RIGHT"}) == "LEFT";
  node.setOutput(bitwise(isLeft ? BitwiseKind::Shl : BitwiseKind::Shr,
                         node.getInput(0), node.getInput(1)));
}

static bool hasNoZero(Tensor integers) {
  std::optional<ConstantData> data = getConstantData(integers.getValue());
  return data &&
         llvm::all_of(llvm::seq(data->type.getNumElements()),
                      [&](int64_t i) { return data->getInteger(i) != 0; });
}

/// Input 1, which is an error if it divides some integer by zero.
static Tensor getDivisor(Node &node, GraphBuilder &b) {
  Tensor divisor = node.getInput(1);
  if (!divisor || divisor.isFloat() || hasNoZero(divisor))
    return divisor;
  Tensor hasZero =
      isEqual(divisor, 0).cast(b.ops.getI32Type()).reduce(ReduceKind::Max);
  Dim quotients = Dim::product(
      b.broadcastShapes(node.getInput(0).getShape(), divisor.getShape()));
  b.checkIfReached(Dim::min(b.readSize(hasZero, "the divisor"), quotients),
                   ShapeConstraint::AtMost, 0, "integer division by zero");
  return divisor;
}

static void importDiv(Node &node, GraphBuilder &b) {
  node.setOutput(node.getInput(0) / getDivisor(node, b));
}

static void importMod(Node &node, GraphBuilder &b) {
  Tensor divisor = getDivisor(node, b), rest = node.getInput(0) % divisor;
  if (node.getFlag("fmod") || rest.getElementType().isUnsignedInteger())
    return node.setOutput(rest);
  // The result takes the divisor's sign, even when it is a float's zero.
  Tensor isNegative = isLess(divisor, 0);
  Tensor differs = where(isNegative, isLess(0, rest), isLess(rest, 0));
  Tensor result = where(differs, rest + divisor, rest);
  if (result.isFloat())
    result = where(isEqual(rest, 0),
                   where(isNegative, -0.0, rest.apply<AbsOp>()), result);
  node.setOutput(result);
}

static void importPow(Node &node, GraphBuilder &b) {
  Tensor base = node.getInput(0), exponent = node.getInput(1);
  Type type = base.getElementType();
  if (base.isFloat() && exponent.getElementType() == type)
    return node.setOutput(pow(base, exponent));
  Type wide = base.isFloat() && !exponent.getElementType().isF64()
                  ? base.widen().getElementType()
                  : b.ops.getF64Type();
  Tensor power = pow(base.cast(wide), exponent.cast(wide));
  // A power of integers must not fall just short of its exact value.
  if (!base.isFloat() && !exponent.isFloat())
    power = math(MathKind::Round, power);
  node.setOutput(power.cast(type));
}

static void importErf(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Tensor real = x.isFloat() ? x : x.cast(b.ops.getF64Type());
  node.setOutput(real.apply<ErfOp>().cast(x.getElementType()));
}

static void importReciprocal(Node &node, GraphBuilder &) {
  node.setOutput(1 / node.getFloatInput(0));
}

static void importSign(Node &node, GraphBuilder &) {
  Tensor x = node.getInput(0);
  node.setOutput(where(isLess(0, x), 1, where(isLess(x, 0), -1, x)));
}

static Tensor readAnyFloats(Node &node) {
  return node.getType(0).isFloat() ? node.getNumbers(0) : node.getFloatInput(0);
}

static void importIsNaN(Node &node, GraphBuilder &) {
  Tensor x = readAnyFloats(node);
  node.setOutput(compare(CompareKind::Ne, x, x));
}

static void importIsInf(Node &node, GraphBuilder &) {
  // Nothing equals NaN.
  constexpr double kNever = std::numeric_limits<double>::quiet_NaN();
  Tensor x = readAnyFloats(node);
  double high = node.getFlag("detect_positive", true) ? kInfinity : kNever;
  double low = node.getFlag("detect_negative", true) ? -kInfinity : kNever;
  node.setOutput(isEqual(x, high) | isEqual(x, low));
}

static void importBinarizer(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Tensor real = x.isFloat() ? x.widen() : x.cast(b.ops.getF64Type());
  node.setOutput(
      isLess(node.getFloat("threshold", 0), real).cast(x.getElementType()));
}

static void importWhere(Node &node, GraphBuilder &) {
  node.setOutput(where(node.getInput(0), node.getInput(1), node.getInput(2)));
}

static void importClip(Node &node, GraphBuilder &) {
  Tensor x = node.getInput(0);
  if (node.getOpset() < 11) {
    constexpr float kLargest = std::numeric_limits<float>::max();
    return node.setOutput(clamp(x, node.getFloat("min", -kLargest),
                                node.getFloat("max", kLargest)));
  }
  if (Tensor low = node.getOptional(1))
    x = maximum(x, low.reshape({}));
  if (Tensor high = node.getOptional(2))
    x = minimum(x, high.reshape({}));
  node.setOutput(x);
}

static void importCast(Node &node, GraphBuilder &) {
  using enum Encoding::Rounding;
  StringRef mode = node.getChoice("round_mode", {"up", "down", "nearest"});
  Encoding encoding{node.getFlag("saturate", true), mode == "up"     ? Up
                                                    : mode == "down" ? Down
                                                                     : Nearest};
  bool isLike = node.getOpType() == "CastLike" && node.getInput(1);
  Type type = isLike ? node.getType(1) : node.getAnyType("to");
  Tensor x = node.getNumbers(0);
  if (isNarrow(type))
    return node.setOutputAs(encode(x, type, encoding), type);
  // A cast to 16 bits rounds, even what has that type only in name.
  node.setOutput(isa<Float16Type, BFloat16Type>(type) ? x.apply<CastOp>(type)
                                                      : x.cast(type));
}

static unsigned getBitWidth(Type type) {
  return type.isInteger(1) ? 8 : type.getIntOrFloatBitWidth();
}

static void importBitCast(Node &node, GraphBuilder &b) {
  Type from = node.getType(0), to = node.getAnyType("to");
  if ((isNarrow(from) || isNarrow(to)) &&
      !b.require(getBitWidth(from) == getBitWidth(to),
                 "the types differ in width"))
    return;
  Tensor x = toBits(node.getInput(0), from);
  // A boolean is a byte that holds 0 or 1.
  x = x.isBool() ? x.cast(b.ops.getI8Type()) : x;
  if (isNarrow(to))
    return node.setOutputAs(fromBits(x, to), to);
  node.setOutput(x.bitcast(to.isInteger(1) ? b.ops.getI8Type() : to).cast(to));
}

static void importIdentity(Node &node, GraphBuilder &) {
  Datum input = node.getDatum(0);
  node.setOutput(input ? input : node.getInput(0));
}

//===----------------------------------------------------------------------===//
// Activations
//===----------------------------------------------------------------------===//

/// Imports a function of several steps, which 16-bit floats take in f32.
template <Tensor (*Function)(Tensor, Node &)>
static void importActivation(Node &node, GraphBuilder &) {
  Tensor x = node.getFloatInput(0);
  node.setOutput(Function(x.widen(), node).cast(x.getElementType()));
}

static Tensor leakyRelu(Tensor x, Node &node) {
  return where(isLess(x, 0), x * node.getFloat("alpha", 0.01F), x);
}

static Tensor thresholdedRelu(Tensor x, Node &node) {
  return where(isLess(node.getFloat("alpha", 1), x), x, 0);
}

static Tensor elu(Tensor x, Node &node) {
  double alpha = node.getFloat("alpha", 1);
  return where(isLess(x, 0), alpha * math(MathKind::Expm1, x), x);
}

static Tensor selu(Tensor x, Node &node) {
  double alpha = node.getFloat("alpha", 1.67326319217681884765625F);
  double gamma = node.getFloat("gamma", 1.05070102214813232421875F);
  return gamma * where(isLess(x, 0), alpha * math(MathKind::Expm1, x), x);
}

static Tensor celu(Tensor x, Node &node) {
  double alpha = node.getFloat("alpha", 1);
  return where(isLess(x, 0), alpha * math(MathKind::Expm1, x / alpha), x);
}

static Tensor hardSigmoid(Tensor x, Node &node) {
  return clamp(x * node.getFloat("alpha", 0.2F) + node.getFloat("beta", 0.5F),
               0, 1);
}

static Tensor hardSwish(Tensor x, Node &) {
  return x * clamp(x * (1.0 / 6) + 0.5, 0, 1);
}

static Tensor swish(Tensor x, Node &node) {
  double alpha = node.getFloat("alpha", 1);
  return x * (alpha == 1 ? x : x * alpha).apply<SigmoidOp>();
}

/// log(1 + exp(x)), in a form that cannot overflow.
static Tensor softplus(Tensor x, Node &) {
  return x.apply<ReluOp>() +
         math(MathKind::Log1p, (-x.apply<AbsOp>()).apply<ExpOp>());
}

static Tensor softsign(Tensor x, Node &) { return x / (1 + x.apply<AbsOp>()); }

static Tensor mish(Tensor x, Node &node) {
  return x * softplus(x, node).apply<TanhOp>();
}

static Tensor gelu(Tensor x, Node &node) {
  return x.apply<GeluOp>(node.getChoice("approximate", {"none", "tanh"}) ==
                         "tanh");
}

/// Imports an activation that a second input multiplies.
template <Tensor (*Function)(Tensor, Node &)>
static void importGated(Node &node, GraphBuilder &) {
  Tensor x = node.getFloatInput(0);
  Tensor product = Function(x.widen(), node) * node.getInput(1).widen();
  node.setOutput(product.cast(x.getElementType()));
}

static void importPRelu(Node &node, GraphBuilder &) {
  Tensor x = node.getInput(0);
  node.setOutput(where(isLess(x, 0), x * node.getInput(1), x));
}

static void importShrink(Node &node, GraphBuilder &b) {
  Tensor input = node.getInput(0);
  Tensor x = input.isFloat() ? input.widen() : input.cast(b.ops.getF64Type());
  double bias = node.getFloat("bias", 0), limit = node.getFloat("lambd", 0.5F);
  Tensor shrunk =
      where(isLess(x, -limit), x + bias, where(isLess(limit, x), x - bias, 0));
  node.setOutput(shrunk.cast(input.getElementType()));
}

Family getElementwiseOperators() {
  static constexpr Operator operators[] = {
      {"Abs", 7, importUnary<AbsOp>},
      {"Acos", 7, importMath<MathKind::Acos>},
      {"Acosh", 9, importMath<MathKind::Acosh>},
      {"Add", 7, importBinary<(operator+)>},
      {"And", 7, importBitwise<BitwiseKind::And>},
      {"Asin", 7, importMath<MathKind::Asin>},
      {"Asinh", 9, importMath<MathKind::Asinh>},
      {"Atan", 7, importMath<MathKind::Atan>},
      {"Atanh", 9, importMath<MathKind::Atanh>},
      {"BitCast", 26, importBitCast},
      {"BitShift", 11, importBitShift},
      {"BitwiseAnd", 18, importBitwise<BitwiseKind::And>},
      {"BitwiseNot", 18, importNot},
      {"BitwiseOr", 18, importBitwise<BitwiseKind::Or>},
      {"BitwiseXor", 18, importBitwise<BitwiseKind::Xor>},
      {"Cast", 7, importCast},
      {"CastLike", 15, importCast},
      {"Ceil", 7, importMath<MathKind::Ceil>},
      {"Celu", 12, importActivation<celu>},
      {"Clip", 7, importClip},
      {"Cos", 7, importMath<MathKind::Cos>},
      {"Cosh", 9, importMath<MathKind::Cosh>},
      {"Div", 7, importDiv},
      {"Elu", 7, importActivation<elu>},
      {"Equal", 7, importCompare<CompareKind::Eq>},
      {"Erf", 9, importErf},
      {"Exp", 7, importFloatUnary<ExpOp>},
      {"Expm1", 29, importMath<MathKind::Expm1>},
      {"Floor", 7, importMath<MathKind::Floor>},
      {"GeGLU", 29, importGated<gelu>},
      {"Gelu", 20, importActivation<gelu>},
      {"Greater", 7, importCompare<CompareKind::Gt>},
      {"GreaterOrEqual", 12, importCompare<CompareKind::Ge>},
      {"HardSigmoid", 7, importActivation<hardSigmoid>},
      {"HardSwish", 14, importActivation<hardSwish>},
      {"Identity", 7, importIdentity},
      {"IsInf", 10, importIsInf},
      {"IsNaN", 9, importIsNaN},
      {"LeakyRelu", 7, importActivation<leakyRelu>},
      {"Less", 7, importCompare<CompareKind::Lt>},
      {"LessOrEqual", 12, importCompare<CompareKind::Le>},
      {"Log", 7, importFloatUnary<LogOp>},
      {"Log1p", 29, importMath<MathKind::Log1p>},
      {"Max", 7, importVariadic<maximum>},
      {"Mean", 7, importMean},
      {"Min", 7, importVariadic<minimum>},
      {"Mish", 18, importActivation<mish>},
      {"Mod", 10, importMod},
      {"Mul", 7, importBinary<(operator*)>},
      {"Neg", 7, importUnary<NegOp>},
      {"Not", 1, importNot},
      {"Or", 7, importBitwise<BitwiseKind::Or>},
      {"PRelu", 7, importPRelu},
      {"Pow", 7, importPow},
      {"Reciprocal", 7, importReciprocal},
      {"Relu", 7, importUnary<ReluOp>},
      {"Round", 11, importMath<MathKind::Round>},
      {"Selu", 7, importActivation<selu>},
      {"Shrink", 9, importShrink},
      {"Sigmoid", 7, importFloatUnary<SigmoidOp>},
      {"Sign", 9, importSign},
      {"Sin", 7, importMath<MathKind::Sin>},
      {"Sinh", 9, importMath<MathKind::Sinh>},
      {"Softplus", 7, importActivation<softplus>},
      {"Softsign", 7, importActivation<softsign>},
      {"Sqrt", 7, importFloatUnary<SqrtOp>},
      {"Sub", 7, importBinary<(operator-)>},
      {"Sum", 7, importVariadic<(operator+)>},
      {"SwiGLU", 28, importGated<swish>},
      {"Swish", 24, importActivation<swish>},
      {"Tan", 7, importMath<MathKind::Tan>},
      {"Tanh", 7, importFloatUnary<TanhOp>},
      {"ThresholdedRelu", 10, importActivation<thresholdedRelu>},
      {"Where", 9, importWhere},
      {"Xor", 7, importBitwise<BitwiseKind::Xor>},
      {"ai.onnx.ml.Binarizer", 1, importBinarizer},
  };
  return {"Elementwise", operators};
}

} // namespace kiln::onnx
