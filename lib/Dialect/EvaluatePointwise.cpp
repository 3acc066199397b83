// Evaluates the pointwise ops, a short run of widened elements at a time.

#include "EvaluateSupport.h"
#include "kiln/Dialect/Ops.h"

#include "llvm/ADT/TypeSwitch.h"

#include <array>
#include <cmath>
#include <numbers>

namespace kiln {
using namespace detail;

namespace {
/// A run of each operand. The result overwrites the first.
template <typename T>
struct Operands {
  std::array<std::array<T, kMaxRunLength>, 3> values;
  int64_t length;

  template <typename Function>
  void map(Function function) {
    auto &[a, b, c] = values;
    for (int64_t i = 0; i < length; ++i) {
      if constexpr (std::is_invocable_v<Function, T>)
        a[i] = function(a[i]);
      else if constexpr (std::is_invocable_v<Function, T, T>)
        a[i] = function(a[i], b[i]);
      else
        a[i] = function(a[i], b[i], c[i]);
    }
  }
};
} // namespace

using UnaryFunction = double (*)(double);

static UnaryFunction getMathFunction(MathKind kind) {
  switch (kind) {
  case MathKind::Floor:
    return std::floor;
  case MathKind::Ceil:
    return std::ceil;
  case MathKind::Round:
    return std::nearbyint;
  case MathKind::Sin:
    return std::sin;
  case MathKind::Cos:
    return std::cos;
  case MathKind::Tan:
    return std::tan;
  case MathKind::Asin:
    return std::asin;
  case MathKind::Acos:
    return std::acos;
  case MathKind::Atan:
    return std::atan;
  case MathKind::Sinh:
    return std::sinh;
  case MathKind::Cosh:
    return std::cosh;
  case MathKind::Asinh:
    return std::asinh;
  case MathKind::Acosh:
    return std::acosh;
  case MathKind::Atanh:
    return std::atanh;
  case MathKind::Expm1:
    return std::expm1;
  case MathKind::Log1p:
    return std::log1p;
  }
  llvm_unreachable("unknown function");
}

static double gelu(double x) {
  return x / 2 * std::erfc(-x / std::numbers::sqrt2);
}

static double approximateGelu(double x) {
  double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  return x / (1 + std::exp(-2 * inner));
}

static UnaryFunction getUnaryFunction(Operation *op) {
  return llvm::TypeSwitch<Operation *, UnaryFunction>(op)
      .Case([](ExpOp) -> UnaryFunction { return std::exp; })
      .Case([](LogOp) -> UnaryFunction { return std::log; })
      .Case([](SqrtOp) -> UnaryFunction { return std::sqrt; })
      .Case([](ErfOp) -> UnaryFunction { return std::erf; })
      .Case([](TanhOp) -> UnaryFunction { return std::tanh; })
      .Case([](SigmoidOp) {
        return +[](double x) { return 1 / (1 + std::exp(-x)); };
      })
      .Case([](GeluOp op) {
        return op.getApproximate() ? approximateGelu : gelu;
      })
      .Case([](MathOp math) { return getMathFunction(math.getKind()); })
      .DefaultUnreachable("not a function of one float");
}

static void applyToFloats(Operation *op, Operands<double> &x) {
  if (isa<DivOp>(op))
    return x.map(std::divides<double>());
  if (isa<RemOp>(op))
    return x.map([](double a, double b) { return std::fmod(a, b); });
  if (isa<PowOp>(op))
    return x.map([](double a, double b) { return std::pow(a, b); });
  if (isa<AbsOp>(op))
    return x.map([](double a) { return std::abs(a); });
  x.map(getUnaryFunction(op));
}

template <typename T>
static void applyBitwise(BitwiseOp op, Operands<T> &x) {
  uint64_t width = op.getType().getElementTypeBitWidth();
  switch (op.getKind()) {
  case BitwiseKind::And:
    return x.map(std::bit_and<T>());
  case BitwiseKind::Or:
    return x.map(std::bit_or<T>());
  case BitwiseKind::Xor:
    return x.map(std::bit_xor<T>());
  case BitwiseKind::Shl:
    return x.map(
        [&](uint64_t a, uint64_t b) { return b < width ? a << b : 0; });
  case BitwiseKind::Shr:
    return x.map(
        [&](T a, uint64_t b) { return b < width ? a >> b : a >> 63 >> 1; });
  }
}

template <typename T>
static void applyToIntegers(Operation *op, Operands<T> &x) {
  auto negate = [](T a) -> T { return -Wrapping<T>(a); };
  // The least int64_t divided by -1 would trap.
  auto isMinusOne = [](T b) { return std::cmp_equal(b, -1); };
  if (isa<DivOp>(op))
    return x.map([&](T a, T b) {
      return b == 0 ? 0 : isMinusOne(b) ? negate(a) : a / b;
    });
  if (isa<RemOp>(op))
    return x.map([&](T a, T b) { return b == 0 || isMinusOne(b) ? 0 : a % b; });
  if (isa<AbsOp>(op))
    return x.map([&](T a) { return std::cmp_less(a, 0) ? negate(a) : a; });
  applyBitwise(cast<BitwiseOp>(op), x);
}

template <typename T>
static void compare(CompareKind kind, Operands<T> &x) {
  switch (kind) {
  case CompareKind::Eq:
    return x.map(std::equal_to<T>());
  case CompareKind::Ne:
    return x.map(std::not_equal_to<T>());
  case CompareKind::Lt:
    return x.map(std::less<T>());
  case CompareKind::Le:
    return x.map(std::less_equal<T>());
  case CompareKind::Gt:
    return x.map(std::greater<T>());
  case CompareKind::Ge:
    return x.map(std::greater_equal<T>());
  }
}

template <typename T>
static void apply(Operation *op, Operands<T> &x) {
  llvm::TypeSwitch<Operation *>(op)
      .Case([](CastOp) { /* Narrowing the result converts it. */ })
      .Case([&](AddOp) { x.map(std::plus<Wrapping<T>>()); })
      .Case([&](SubOp) { x.map(std::minus<Wrapping<T>>()); })
      .Case([&](MulOp) { x.map(std::multiplies<Wrapping<T>>()); })
      .Case([&](NegOp) { x.map(std::negate<Wrapping<T>>()); })
      .Case([&](MaxOp) { x.map(maximum<T>); })
      .Case([&](MinOp) { x.map(minimum<T>); })
      .Case([&](ReluOp) { x.map([](T a) { return maximum<T>(a, 0); }); })
      .Case([&](CompareOp comparison) { compare(comparison.getKind(), x); })
      .Case([&](SelectOp) { x.map([](T a, T b, T c) { return a ? b : c; }); })
      .Default([&](Operation *) {
        if constexpr (std::is_integral_v<T>)
          applyToIntegers(op, x);
        else
          applyToFloats(op, x);
      });
}

template <typename T>
static void computeElements(Operation *op, ArrayRef<ConstantData> operands,
                            ArrayRef<int64_t> shape,
                            MutableArrayRef<char> bytes) {
  SmallVector<View, 4> views;
  for (const ConstantData &operand : operands)
    views.push_back(
        getView(operand.isSplat ? ArrayRef<int64_t>() : operand.type.getShape(),
                shape.size()));
  views.push_back(getView(shape));

  Type elementType = getTensorType(op->getResult(0)).getElementType();
  int64_t width = getByteWidth(elementType);
  Operands<T> x;
  forEachRun(shape, views, [&](ArrayRef<Run> runs, int64_t length) {
    x.length = length;
    for (auto [i, operand] : llvm::enumerate(operands))
      widen(operand, runs[i], MutableArrayRef(x.values[i].data(), length));
    apply(op, x);
    narrow(ArrayRef(x.values[0].data(), length), elementType,
           bytes.data() + runs.back().offset * width);
  });
}

ElementsAttr detail::evaluatePointwise(Operation *op,
                                       ArrayRef<ConstantData> operands) {
  Type input = operands.back().type.getElementType();
  auto *function = isa<FloatType>(input)       ? computeElements<double>
                   : input.isUnsignedInteger() ? computeElements<uint64_t>
                                               : computeElements<int64_t>;
  RankedTensorType type = getTensorType(op->getResult(0));
  if (llvm::all_of(operands, std::mem_fn(&ConstantData::isSplat))) {
    SmallVector<char> element(getByteWidth(type));
    function(op, operands, {}, element);
    return getSplatAttr(type, element);
  }
  return getConstantAttr(type, [&](MutableArrayRef<char> bytes) {
    function(op, operands, type.getShape(), bytes);
  });
}

} // namespace kiln
