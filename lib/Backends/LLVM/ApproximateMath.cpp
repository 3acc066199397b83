// Polynomials for f32 exp, log, erf, tanh and sin, and their kin. Unless it
// says otherwise, each set of coefficients minimises the greatest relative
// error over its interval, with the constant term held exact. docs/numerics.md
// states the errors that result.

#include "Arithmetic.h"

#include "kiln/Backends/LLVM/Lowering.h"
#include "kiln/Backends/LLVM/Passes.h"
#include "kiln/Target/Properties.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"

#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>

namespace kiln {
#define GEN_PASS_DEF_APPROXIMATEMATHPASS
#include "kiln/Backends/LLVM/Passes.h.inc"

// Polynomials list their coefficients from the constant term up.

/// 2 * exp(r), for |r| <= ln(2) / 2.
constexpr float kTwiceExp[] = {2.0F,        1.9999994F,  0.999983F,
                               0.33335274F, 0.08379595F, 0.016580614F};

/// Adding this rounds to an integer n, and leaves the biased n - 1 in the low
/// bits.
constexpr float kPowerShifter = 0x1.8p23F + 126;

/// 2 atanh(s) / s in powers of s^2: Taylor's series, exact enough to |s| =
/// 0.18.
constexpr float kTwiceAtanh[] = {2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9};

/// erf(x) / x as a quotient of polynomials in x^2. Beyond the limit erf is 1 to
/// within f32's precision.
constexpr float kErfLimit = 3.875F;
constexpr float kErfNumerator[] = {1.1283792F, 0.17243353F, 0.049223397F,
                                   0.0028635657F, 0.00021596998F};
constexpr float kErfDenominator[] = {
    1.0F,          0.48614973F,    0.10566885F,    0.012960864F,
    0.0008865363F, 2.3421982e-05F, -1.2465233e-07F};

/// The fourth root of erfc(x) is (limit - x) times a quotient of polynomials in
/// x >= 0, fitted for the least error of GELU. The power keeps the tail close.
constexpr float kErfcLimit = 5.5F;
constexpr float kErfcNumerator[] = {1.0F, 0.04249429F, -0.11793763F,
                                    0.015272533F};
constexpr float kErfcDenominator[] = {5.5F,        0.7852526F,   0.18668811F,
                                      0.26434124F, -0.03590898F, 0.015149738F};

/// tanh(x) / x, as for erf.
constexpr float kTanhLimit = 8.75F;
constexpr float kTanhNumerator[] = {1.0F, 0.13400027F, 0.0035181297F,
                                    2.0979858e-05F, 1.3870437e-08F};
constexpr float kTanhDenominator[] = {1.0F, 0.46733353F, 0.025962798F,
                                      0.00033224793F, 7.9870904e-07F};

/// sin(r) / r in powers of r^2, for |r| <= 1.58.
constexpr float kSine[] = {1.0F, -0.1666666F, 0.0083330665F, -0.0001980944F,
                           2.6051405e-06F};
/// Pi as a sum, whose precision serves angles up to the limit.
constexpr float kPiParts[] = {0x1.921fb6p1F, -0x1.777a5cp-24F,
                              -0x1.ee59dap-49F};
constexpr float kAngleLimit = 0x1p17F;

namespace {
class Approximator : LaneBuilder {
public:
  Approximator(Operation *op, bool hasFma) : LaneBuilder(op), hasFma(hasFma) {}

  /// exp(x) = 2^(n - 1) * 2 exp(r), where x = n ln(2) + r. Over the clamped
  /// range the first factor is 0 or normal, so no result is ever subnormal, and
  /// the product overflows just when exp does.
  Value exp(Value x) {
    x = clamp(x, -87.3F, 89.0F);
    Value shifter = real(kPowerShifter);
    Value shifted = multiplyAdd(x, real(std::numbers::log2e_v<float>), shifter);
    Value n = make<arith::SubFOp>(shifted, shifter);
    return scaleExp(subtractLn2(x, n), shifted);
  }

  /// As `exp`, and exact for an integer.
  Value exp2(Value x) {
    x = clamp(x, -126.0F, 128.25F);
    Value shifter = real(kPowerShifter);
    Value shifted = make<arith::AddFOp>(x, shifter);
    Value rest = make<arith::SubFOp>(x, make<arith::SubFOp>(shifted, shifter));
    return scaleExp(make<arith::MulFOp>(rest, real(std::numbers::ln2_v<float>)),
                    shifted);
  }

  Value log(Value x) { return unlessOutOfRange(x, logOfPositive(x)); }

  /// Adds back what rounding 1 + x loses.
  Value log1p(Value x) {
    Value sum = make<arith::AddFOp>(x, real(1));
    Value lost = make<arith::SubFOp>(x, make<arith::SubFOp>(sum, real(1)));
    Value result =
        make<arith::AddFOp>(logOfPositive(sum), make<arith::DivFOp>(lost, sum));
    return select(OEQ, sum, 1, x, unlessOutOfRange(sum, result));
  }

  Value erfc(Value x) {
    Value limit = real(kErfcLimit);
    Value size = make<arith::MinimumFOp>(make<math::AbsFOp>(x), limit);
    Value dividend = make<arith::MulFOp>(evaluate(kErfcNumerator, size),
                                         make<arith::SubFOp>(limit, size));
    Value root =
        make<arith::DivFOp>(dividend, evaluate(kErfcDenominator, size));
    Value square = make<arith::MulFOp>(root, root);
    Value tail = make<arith::MulFOp>(square, square);
    return select(OLT, x, 0, make<arith::SubFOp>(real(2), tail), tail);
  }

  /// An odd function that rises to 1. The quotient stops changing at `limit`,
  /// so that the product grows on and the clamp gives exactly 1.
  Value sigmoidal(Value x, float limit, ArrayRef<float> numerator,
                  ArrayRef<float> denominator) {
    Value square =
        make<arith::MinimumFOp>(make<arith::MulFOp>(x, x), real(limit * limit));
    Value dividend = make<arith::MulFOp>(evaluate(numerator, square), x);
    Value divisor = evaluate(denominator, square);
    return clamp(make<arith::DivFOp>(dividend, divisor), -1, 1);
  }

  /// sin(x) = (-1)^n sin(x - n pi) and cos(x) = (-1)^n sin(x - (n - 1/2) pi),
  /// where `n` is the integer that makes the new angle least. Needs FMA.
  Value sinusoid(Value x, bool isCosine) {
    // Adding this rounds to an integer, and leaves its parity in the last bit.
    Value shifter = real(0x1.8p23F),
          perPi = real(std::numbers::inv_pi_v<float>);
    Value shifted =
        isCosine
            ? make<arith::AddFOp>(multiplyAdd(x, perPi, real(0.5F)), shifter)
            : multiplyAdd(x, perPi, shifter);
    Value n = make<arith::SubFOp>(shifted, shifter), r = x;
    if (isCosine)
      n = make<arith::SubFOp>(n, real(0.5F));
    for (float part : kPiParts)
      r = multiplyAdd(n, real(-part), r);
    Value sine =
        make<arith::MulFOp>(evaluate(kSine, make<arith::MulFOp>(r, r)), r);
    Value sign = make<arith::ShLIOp>(toWord(shifted), word(31));
    sine = clamp(toReal(make<arith::XOrIOp>(toWord(sine), sign)), -1, 1);
    return isCosine ? sine : select(OEQ, x, 0, x, sine);
  }

  /// `near`, but the result of `op` itself in any lane whose angle is too
  /// large.
  Value unlessFar(Operation *op, Value near) {
    Value isFar = make<arith::CmpFOp>(
        OGT, make<math::AbsFOp>(op->getOperand(0)), real(kAngleLimit));
    Value isAnyFar =
        isa<VectorType>(isFar.getType())
            ? make<vector::ReductionOp>(vector::CombiningKind::OR, isFar)
            : isFar;
    auto mend = [&](OpBuilder &, Location loc) {
      Value exact = clone(*op)->getResult(0);
      scf::YieldOp::create(*this, loc,
                           make<arith::SelectOp>(isFar, exact, near));
    };
    auto keep = [&](OpBuilder &, Location loc) {
      scf::YieldOp::create(*this, loc, near);
    };
    return scf::IfOp::create(*this, op->getLoc(), isAnyFar, mend, keep)
        .getResult(0);
  }

private:
  using enum arith::CmpFPredicate;

  Value select(arith::CmpFPredicate predicate, Value x, float bound,
               Value onTrue, Value onFalse) {
    return make<arith::SelectOp>(make<arith::CmpFOp>(predicate, x, real(bound)),
                                 onTrue, onFalse);
  }

  /// log(x) = n ln(2) + 2 atanh((m - 1) / (m + 1)), where x = 2^n m and m is
  /// within a factor of sqrt(2) of 1.
  Value logOfPositive(Value x) {
    Value scaled = make<arith::MulFOp>(x, real(0x1p23F));
    Value bits = toWord(select(OLT, x, FLT_MIN, scaled, x));
    Value least =
        word(std::bit_cast<uint32_t>(std::numbers::sqrt2_v<float> / 2));
    Value power =
        make<arith::ShRSIOp>(make<arith::SubIOp>(bits, least), word(23));
    Value m =
        toReal(make<arith::SubIOp>(bits, make<arith::ShLIOp>(power, word(23))));
    Value n = make<arith::SubFOp>(convert<arith::SIToFPOp>(power, getF32Type()),
                                  select(OLT, x, FLT_MIN, real(23), real(0)));
    Value s = make<arith::DivFOp>(make<arith::SubFOp>(m, real(1)),
                                  make<arith::AddFOp>(m, real(1)));
    Value rest = make<arith::MulFOp>(
        evaluate(kTwiceAtanh, make<arith::MulFOp>(s, s)), s);
    return multiplyAdd(n, real(std::numbers::ln2_v<float>), rest);
  }

  /// `logarithm`, if `x` is positive and finite.
  Value unlessOutOfRange(Value x, Value logarithm) {
    Value special = select(OEQ, x, 0, real(-INFINITY), real(NAN));
    return select(OGT, x, 0, select(OLT, x, INFINITY, logarithm, x), special);
  }

  Value multiplyAdd(Value lhs, Value rhs, Value addend) {
    if (hasFma)
      return make<math::FmaOp>(lhs, rhs, addend);
    return make<arith::AddFOp>(make<arith::MulFOp>(lhs, rhs), addend);
  }

  /// 2^n exp(r), where `shifted` is n + `kPowerShifter`.
  Value scaleExp(Value r, Value shifted) {
    Value power = toReal(make<arith::ShLIOp>(toWord(shifted), word(23)));
    return make<arith::MulFOp>(evaluate(kTwiceExp, r), power);
  }

  /// x - n ln(2)
  Value subtractLn2(Value x, Value n) {
    if (hasFma)
      return multiplyAdd(n, real(-std::numbers::ln2_v<float>), x);
    // Short enough for its product with n to be exact.
    constexpr float head = 0x1.63p-1F;
    constexpr auto tail = static_cast<float>(std::numbers::ln2 - head);
    Value rest = multiplyAdd(n, real(-head), x);
    return multiplyAdd(n, real(-tail), rest);
  }

  Value clamp(Value x, float low, float high) {
    Value raised = make<arith::MaximumFOp>(x, real(low));
    return make<arith::MinimumFOp>(raised, real(high));
  }

  Value evaluate(ArrayRef<float> polynomial, Value x) {
    Value sum = real(polynomial.back());
    for (float coefficient : llvm::reverse(polynomial.drop_back()))
      sum = multiplyAdd(sum, x, real(coefficient));
    return sum;
  }

  bool hasFma;
};

struct ApproximateMathPass
    : impl::ApproximateMathPassBase<ApproximateMathPass> {
  static Value approximate(Operation *op, bool hasFma) {
    Approximator approximator(op, hasFma);
    Value x = op->getOperand(0);
    if (isa<math::ExpOp>(op))
      return approximator.exp(x);
    if (isa<math::Exp2Op>(op))
      return approximator.exp2(x);
    if (isa<math::LogOp>(op))
      return approximator.log(x);
    if (isa<math::Log1pOp>(op))
      return approximator.log1p(x);
    if (isa<math::ErfcOp>(op))
      return approximator.erfc(x);
    if (isa<math::SinOp, math::CosOp>(op))
      return approximator.unlessFar(
          op, approximator.sinusoid(x, isa<math::CosOp>(op)));
    if (isa<math::ErfOp>(op))
      return approximator.sigmoidal(x, kErfLimit, kErfNumerator,
                                    kErfDenominator);
    return approximator.sigmoidal(x, kTanhLimit, kTanhNumerator,
                                  kTanhDenominator);
  }

  void runOnOperation() override {
    FailureOr<TargetProperties> target = getTargetProperties(getOperation());
    if (failed(target))
      return signalPassFailure();
    // A target without libm spells out the other functions in a pass of its
    // own.
    bool takesAll = target->hasFma && target->hasLibm;
    IRRewriter rewriter(&getContext());
    getOperation()->walk([&](Operation *op) {
      // The tail of erfc is accurate enough for GELU, but not for every use.
      auto erfc = dyn_cast<math::ErfcOp>(op);
      bool isLoose = erfc && bitEnumContainsAll(erfc.getFastmath(),
                                                arith::FastMathFlags::afn);
      // Far angles go to libm.
      bool isSinusoid = takesAll && isa<math::SinOp, math::CosOp>(op);
      // A target without libm has an instruction for this.
      bool isPower = target->hasLibm && isa<math::Exp2Op>(op);
      if ((isLoose || isSinusoid || isPower ||
           isa<math::ExpOp, math::LogOp, math::Log1pOp, math::ErfOp,
               math::TanhOp>(op)) &&
          getElementTypeOrSelf(op->getResult(0)).isF32()) {
        rewriter.replaceOp(op, approximate(op, target->hasFma));
      } else if (takesAll && isElementaryFunction(op) &&
                 isa<Float32Type, Float64Type>(
                     getElementTypeOrSelf(op->getResult(0)))) {
        ImplicitLocOpBuilder b(op->getLoc(), op);
        rewriter.replaceOp(op, expandFunction(b, op, op->getOperands()));
      }
    });
  }
};
} // namespace

} // namespace kiln
