// Recognises GELU, layer norm, RMS norm and softmax. Their arithmetic is
// compared as polynomials and products, so no spelling needs its own pattern.

#include "Recognize.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/IR/TypeUtilities.h"

#include <cmath>
#include <map>
#include <numbers>

namespace kiln {

/// Deeper than any of the formulas, and it bounds the search.
constexpr int kMaxFormulaDepth = 6;

/// Whether `actual` is `exact` after so many roundings to the type of `tensor`.
static bool isRounded(double actual, double exact, int roundings,
                      Value tensor) {
  auto type = cast<FloatType>(getElementTypeOrSelf(tensor));
  auto precision = static_cast<int>(type.getFPMantissaWidth());
  return std::abs(actual - exact) <=
         roundings * std::ldexp(std::abs(exact), -precision);
}

//===----------------------------------------------------------------------===//
// GELU
//===----------------------------------------------------------------------===//

/// The coefficient of `x^i * t^j`, for each `{i, j}`.
using Polynomial = std::map<std::pair<int, int>, double>;

/// Fails if two terms would merge: no spelling of GELU needs that, and a
/// cancellation does not happen exactly in floating point.
static std::optional<Polynomial> add(Polynomial lhs, const Polynomial &rhs) {
  for (const auto &term : rhs)
    if (!lhs.insert(term).second)
      return std::nullopt;
  return lhs;
}

/// Fails unless one side is a single term.
static std::optional<Polynomial> multiply(const Polynomial &lhs,
                                          const Polynomial &rhs) {
  if (lhs.size() > 1 && rhs.size() > 1)
    return std::nullopt;
  Polynomial product;
  for (auto [a, p] : lhs)
    for (auto [b, q] : rhs)
      product[{a.first + b.first, a.second + b.second}] = p * q;
  return product;
}

static bool isArithmetic(Operation *op) {
  return isa_and_present<AddOp, MulOp, DivOp, PowOp>(op);
}

/// `value` as a polynomial in `x` and `t`.
static std::optional<Polynomial> expand(Value value, Value x, Value t,
                                        Matched &ops,
                                        int depth = kMaxFormulaDepth) {
  if (value == x || value == t)
    return Polynomial{{{value == x, value == t}, 1}};
  if (std::optional<double> constant = getSplatValue(value))
    return Polynomial{{{0, 0}, *constant}};
  Operation *op = value.getDefiningOp();
  if (depth == 0 || !isArithmetic(op))
    return std::nullopt;
  ops.push_back(op);
  std::optional<double> constant = getSplatValue(op->getOperand(1));
  if (isa<PowOp>(op)) {
    if (op->getOperand(0) != x || (constant != 2 && constant != 3))
      return std::nullopt;
    return Polynomial{{{static_cast<int>(*constant), 0}, 1}};
  }
  auto lhs = expand(op->getOperand(0), x, t, ops, depth - 1);
  if (lhs && constant && isa<DivOp>(op))
    return multiply(*lhs, {{{0, 0}, 1 / *constant}});
  if (!lhs || isa<DivOp>(op))
    return std::nullopt;
  auto rhs = expand(op->getOperand(1), x, t, ops, depth - 1);
  if (!rhs)
    return std::nullopt;
  return isa<AddOp>(op) ? add(*lhs, *rhs) : multiply(*lhs, *rhs);
}

/// Whether `function` is applied to what GELU of `x` applies it to.
static bool hasGeluArgument(Operation *function, Value x, Matched &ops) {
  auto argument = expand(function->getOperand(0), x, {}, ops);
  // A constant is rounded as a literal, and again if it was inverted.
  auto hasTerm = [&](int power, double exact, int roundings) {
    auto term = argument->find({power, 0});
    return term != argument->end() &&
           isRounded(term->second, exact, roundings, x);
  };
  if (!argument)
    return false;
  if (isa<ErfOp>(function))
    return argument->size() == 1 && hasTerm(1, 1 / std::numbers::sqrt2, 2);
  double slope = std::sqrt(2 / std::numbers::pi);
  return argument->size() == 2 && hasTerm(1, slope, 2) &&
         hasTerm(3, slope * 0.044715, 4);
}

/// The `x` of a GELU, which may itself be the result of arithmetic.
static Value findGeluInput(Operation *function, Matched &ops) {
  Value x = function->getOperand(0);
  // Every term holds `x`, so any path that avoids constants leads to it.
  for (int depth = 0; depth < kMaxFormulaDepth; ++depth) {
    Operation *op = x.getDefiningOp();
    if (!isArithmetic(op))
      break;
    x = op->getOperand(getSplatValue(op->getOperand(0)) ? 1 : 0);
    ops.assign({function});
    if (hasGeluArgument(function, x, ops))
      return x;
  }
  return {};
}

/// x / 2 * (1 + erf(x / sqrt(2)))  ->  gelu(x), and likewise for the tanh form.
FailureOr<GeluOp> recognizeGelu(RewriterBase &rewriter, Operation *erfOrTanh) {
  Matched ops;
  Value x = findGeluInput(erfOrTanh, ops), t = erfOrTanh->getResult(0);
  if (!x)
    return rewriter.notifyMatchFailure(erfOrTanh, "not GELU's argument");
  const Polynomial halfOfSum = {{{1, 0}, 0.5}, {{1, 1}, 0.5}};
  Value result = t;
  while (expand(result, x, t, ops) != halfOfSum) {
    Operation *user = getOnlyUser(result);
    if (!isArithmetic(user))
      return rewriter.notifyMatchFailure(erfOrTanh,
                                         "not used only in x / 2 * (1 + t)");
    result = user->getResult(0);
  }
  if (result.getType() != x.getType())
    return rewriter.notifyMatchFailure(erfOrTanh, "a constant broadcasts x");

  rewriter.setInsertionPoint(result.getDefiningOp());
  auto gelu = GeluOp::create(rewriter, fuseLocations(ops), x,
                             /*approximate=*/isa<TanhOp>(erfOrTanh));
  rewriter.replaceOp(result.getDefiningOp(), gelu);
  return gelu;
}

//===----------------------------------------------------------------------===//
// Norms and softmax
//===----------------------------------------------------------------------===//

namespace {
struct Factor {
  Value value;
  bool divides = false;
  bool operator==(const Factor &) const = default;
};

/// The op that computes a known quotient, times `others`.
struct Quotient {
  Operation *result;
  SmallVector<Factor> others;
};
} // namespace

/// Appends the factors of `factor`, taking apart products with one use.
static void factorize(Factor factor, Value whole, SmallVector<Factor> &factors,
                      Matched &ops, int depth = kMaxFormulaDepth) {
  Operation *op = factor.value.getDefiningOp();
  bool isTop = depth == kMaxFormulaDepth;
  if (depth == 0 || factor.value == whole ||
      !isa_and_present<MulOp, DivOp, PowOp>(op) ||
      (!isTop && !op->hasOneUse()) ||
      (isa<PowOp>(op) && getScalarOperand(op, 1) != -1)) {
    factors.push_back(factor);
    return;
  }
  ops.push_back(op);
  if (isa<PowOp>(op)) {
    factors.push_back({op->getOperand(0), !factor.divides});
    return;
  }
  for (unsigned i : {0, 1})
    if (getScalarOperand(op, i) != 1)
      factorize({op->getOperand(i), factor.divides != (i && isa<DivOp>(op))},
                whole, factors, ops, depth - 1);
}

/// Follows the only use of `statistic` to its product with `x`.
static std::optional<Quotient> findQuotient(Value x, Factor statistic,
                                            Matched &ops) {
  for (Operation *op = getOnlyUser(statistic.value);
       isa_and_present<MulOp, DivOp, PowOp>(op);
       op = getOnlyUser(op->getResult(0))) {
    SmallVector<Factor> factors;
    factorize({op->getResult(0)}, x, factors, ops);
    auto take = [&](Factor factor) {
      Factor *found = llvm::find(factors, factor);
      return found != factors.end() && factors.erase(found);
    };
    if (take({x}) && take(statistic))
      return Quotient{op, factors};
  }
  return std::nullopt;
}

static void replaceQuotient(RewriterBase &rewriter, const Quotient &quotient,
                            Value value) {
  Location loc = quotient.result->getLoc();
  for (auto [factor, divides] : quotient.others)
    value = divides ? Value(DivOp::create(rewriter, loc, value, factor))
                    : Value(MulOp::create(rewriter, loc, value, factor));
  rewriter.replaceOp(quotient.result, value);
}

/// The reduction behind `sign * mean(...)`, which may be a scaled sum.
static ReduceOp matchMean(Value value, double sign, Matched &ops) {
  std::optional<Scaled> scaled = matchScaled(value);
  auto [reduced, factor] = scaled.value_or(Scaled{value});
  auto reduce = reduced.getDefiningOp<ReduceOp>();
  if (!reduce)
    return {};
  ops.append({value.getDefiningOp(), reduce});
  if (reduce.getKind() == ReduceKind::Mean)
    return factor == sign ? reduce : ReduceOp();
  double count = 1;
  for (int64_t axis : reduce.getAxes()) {
    int64_t size = getTensorType(reduce.getInput()).getDimSize(axis);
    if (size < 1)
      return {};
    count *= static_cast<double>(size);
  }
  bool isMean = reduce.getKind() == ReduceKind::Sum &&
                isRounded(factor, sign / count, 1, value);
  return isMean ? reduce : ReduceOp();
}

/// The `x` of `x * x` or `x^2`.
static Value matchSquare(Value value) {
  if (auto mul = value.getDefiningOp<MulOp>())
    return mul.getLhs() == mul.getRhs() ? mul.getLhs() : Value();
  auto pow = value.getDefiningOp<PowOp>();
  return pow && getScalarOperand(pow, 1) == 2 ? pow.getLhs() : Value();
}

/// The `x` of `x - mean(x)` along `axes`.
static Value matchCentered(Value value, ArrayRef<int64_t> axes, Matched &ops) {
  Operation *op = value.getDefiningOp();
  if (!isa_and_present<SubOp, AddOp>(op))
    return {};
  for (unsigned i : llvm::seq(isa<AddOp>(op) ? 2 : 1)) {
    Matched found = {op};
    ReduceOp mean =
        matchMean(op->getOperand(1 - i), isa<SubOp>(op) ? 1 : -1, found);
    if (mean && mean.getInput() == op->getOperand(i) &&
        mean.getAxes() == axes) {
      ops.append(found);
      return mean.getInput();
    }
  }
  return {};
}

/// Splits `value + epsilon`, where the constant may be absent.
static std::pair<Value, double> splitEpsilon(Value value, Matched &ops) {
  if (auto sum = value.getDefiningOp<AddOp>())
    for (unsigned i : {0, 1})
      if (std::optional<double> epsilon = getScalarOperand(sum, i)) {
        ops.push_back(sum);
        return {sum->getOperand(1 - i), *epsilon};
      }
  return {value, 0};
}

/// x / sqrt(mean(x^2) + epsilon)  ->  rms_norm(x), or layer_norm(y) where `x`
/// is `y - mean(y)`. A variance spelled `mean(y^2) - mean(y)^2` is left alone:
/// it cancels, so it gives other numbers than `layer_norm` does.
FailureOr<Operation *> recognizeNorm(RewriterBase &rewriter,
                                     Operation *sqrtOrPow) {
  double exponent =
      isa<PowOp>(sqrtOrPow) ? getScalarOperand(sqrtOrPow, 1).value_or(0) : 0.5;
  if (std::abs(exponent) != 0.5)
    return rewriter.notifyMatchFailure(sqrtOrPow, "not a square root");
  Matched ops = {sqrtOrPow};
  auto [meanSquare, epsilon] = splitEpsilon(sqrtOrPow->getOperand(0), ops);
  ReduceOp mean = matchMean(meanSquare, 1, ops);
  Value x = mean ? matchSquare(mean.getInput()) : Value();
  if (!x)
    return rewriter.notifyMatchFailure(sqrtOrPow, "not of a mean of squares");
  if (!llvm::all_of(ops, [](Operation *op) { return op->hasOneUse(); }))
    return rewriter.notifyMatchFailure(sqrtOrPow, "a statistic has other uses");
  ops.push_back(mean.getInput().getDefiningOp());
  std::optional<Quotient> quotient =
      findQuotient(x, {sqrtOrPow->getResult(0), exponent > 0}, ops);
  if (!quotient)
    return rewriter.notifyMatchFailure(sqrtOrPow,
                                       "does not divide what was squared");

  rewriter.setInsertionPoint(quotient->result);
  Value uncentered = matchCentered(x, mean.getAxes(), ops);
  Location loc = fuseLocations(ops);
  Operation *norm = uncentered
                        ? LayerNormOp::create(rewriter, loc, uncentered,
                                              mean.getAxes(), APFloat(epsilon))
                              .getOperation()
                        : RmsNormOp::create(rewriter, loc, x, mean.getAxes(),
                                            APFloat(epsilon));
  replaceQuotient(rewriter, *quotient, norm->getResult(0));
  return norm;
}

/// exp(x - max(x)) / sum(exp(x - max(x)))  ->  softmax(x).
FailureOr<SoftmaxOp> recognizeSoftmax(RewriterBase &rewriter, ExpOp exp) {
  // Without the maximum the source overflows where `softmax` does not.
  auto shifted = exp.getInput().getDefiningOp<SubOp>();
  auto max = shifted ? shifted.getRhs().getDefiningOp<ReduceOp>() : ReduceOp();
  if (!max || max.getKind() != ReduceKind::Max ||
      max.getInput() != shifted.getLhs() || max.getAxes().size() != 1)
    return rewriter.notifyMatchFailure(exp, "not of x - max(x) along one axis");
  if (!exp.getResult().hasNUses(2))
    return rewriter.notifyMatchFailure(exp, "not used exactly twice");
  auto users = exp->getUsers();
  auto sum = llvm::find_if(users, [&](Operation *user) {
    auto reduce = dyn_cast<ReduceOp>(user);
    return reduce && reduce.getKind() == ReduceKind::Sum &&
           reduce.getAxes() == max.getAxes();
  });
  if (sum == users.end())
    return rewriter.notifyMatchFailure(exp, "not summed along the same axis");
  Matched ops = {max, shifted, exp, *sum};
  std::optional<Quotient> quotient =
      findQuotient(exp, {sum->getResult(0), /*divides=*/true}, ops);
  if (!quotient)
    return rewriter.notifyMatchFailure(exp, "not divided by its sum");

  rewriter.setInsertionPoint(quotient->result);
  auto softmax = SoftmaxOp::create(rewriter, fuseLocations(ops), max.getInput(),
                                   max.getAxes().front());
  replaceQuotient(rewriter, *quotient, softmax);
  return softmax;
}

} // namespace kiln
