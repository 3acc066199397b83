// Each function reduces its argument to a short interval, and sums a series
// there. The coefficients come from closed forms, so f32 and f64 differ only in
// the number of terms.

#include "Functions.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

#include <cmath>
#include <numbers>

namespace kiln::elementary {

// SelectOp and BitcastOp need their prefix: the kiln dialect has both too.
using namespace arith;
using std::numbers::pi;

/// A constant that is the sum of two doubles, in the precision of `x`.
static Pair split(Real x, double head, double tail) {
  double rounded = x.isDouble() ? head : static_cast<float>(head);
  return {x.of(rounded), x.of(head - rounded + tail)};
}

static Pair getLn2(Real x) {
  return split(x, std::numbers::ln2, 2.3190468138462996e-17);
}

//===----------------------------------------------------------------------===//
// Exponentials and logarithms
//===----------------------------------------------------------------------===//

static Type getBitsType(Real x) {
  return x.getLanesOf(x.b->getIntegerType(x.isDouble() ? 64 : 32));
}

/// 2^n, for a whole `n` that is a normal number's exponent. Adding the shifter
/// leaves the biased exponent in the low bits.
static Real getPower(Real n) {
  ImplicitLocOpBuilder &b = *n.b;
  Real shifted = n + (std::ldexp(1.5, getFractionBits(n)) + getBias(n));
  Value bits = ShLIOp::create(
      b, arith::BitcastOp::create(b, getBitsType(n), shifted.value),
      integer(b, getBitsType(n), getFractionBits(n)));
  return {&b, arith::BitcastOp::create(b, n.value.getType(), bits)};
}

namespace {
/// exp(x) = 2^power * (1 + excess)
struct Exponential {
  explicit Exponential(Pair x) : power(x.head), excess(x.head) {
    double limit = x.head.isDouble() ? 750 : 110;
    Real head = clamp(x.head, -limit, limit);
    Pair ln2 = getLn2(head);
    power = rint(head * std::numbers::log2e);
    Real r = fma(-power, ln2.head, head) +
             fma(-power, ln2.tail, unless(x.tail, abs(x.head) > limit, 0));
    excess =
        fma(r * r,
            sumSeries(r, 6, 12, [](int k) { return 1 / factorial(k + 2); }), r);
  }

  /// Scaling in two steps reaches the subnormals and the largest numbers.
  Real get() const {
    Real half = rint(power * 0.5);
    return (excess + 1) * getPower(half) * getPower(power - half);
  }

  Real power, excess;
};
} // namespace

Real exp(Real x) { return Exponential({x, x.of(0)}).get(); }

Real expm1(Real x) {
  constexpr double kFar = 50;
  Exponential e({unless(x, x < -kFar, -kFar), x.of(0)});
  Real scale = getPower(e.power);
  Real near = fma(scale, e.excess, scale - 1);
  return unless(unless(near, x > kFar, e.get()), equals(x, 0), x);
}

/// The e and m of a positive, finite x = 2^e * m, where m is within a factor
/// sqrt(2) of 1.
static Pair splitExponent(Real x) {
  ImplicitLocOpBuilder &b = *x.b;
  Type bitsType = getBitsType(x), type = x.value.getType();
  int fraction = getFractionBits(x);
  Value isTiny = x < std::ldexp(1.0, 1 - getBias(x));
  Value bits = arith::BitcastOp::create(
      b, bitsType, unless(x, isTiny, x * std::ldexp(1.0, fraction)).value);
  Value least = arith::BitcastOp::create(b, bitsType,
                                         x.of(std::numbers::sqrt2 / 2).value);
  Value shift = integer(b, bitsType, fraction);
  Value exponent = ShRSIOp::create(b, SubIOp::create(b, bits, least), shift);
  bits = SubIOp::create(b, bits, ShLIOp::create(b, exponent, shift));
  // AVX2 converts no vector of 64-bit integers.
  if (x.isDouble())
    exponent = TruncIOp::create(b, x.getLanesOf(b.getI32Type()), exponent);
  Real e{&b, SIToFPOp::create(b, type, exponent)};
  return {unless(e, isTiny, e - fraction),
          {&b, arith::BitcastOp::create(b, type, bits)}};
}

/// For a positive, finite x = 2^e * m: e ln(2) + 2 atanh(s), where
/// s = (m - 1) / (m + 1).
static Pair getLogarithm(Real x) {
  auto [e, m] = splitExponent(x);
  Real divisor = m + 1, s = (m - 1) / divisor, square = s * s;
  Real lost = fma(-s, m - (divisor - 1), fma(-s, divisor, m - 1)) / divisor;
  Real cube = s * square;
  Pair ln2 = getLn2(x), twoThirds = split(x, 2.0 / 3, 3.700743415417188e-17);
  Pair sum{e * ln2.head, lost * fma(square, 2, 2)};
  sum.tail = sum.tail + fma(e, ln2.tail, fma(e, ln2.head, -sum.head));
  auto add = [&](Real smaller) {
    Real head = sum.head + smaller;
    sum = {head, sum.tail + (smaller - (head - sum.head))};
  };
  add(s * 2);
  Real cubic = cube * twoThirds.head;
  add(cubic);
  if (x.isDouble()) {
    // `pow` magnifies even the rounding of this term beyond its last bit.
    Real error = fma(fma(s, s, -square), s, fma(s, square, -cube));
    sum.tail = sum.tail + fma(cube, twoThirds.head, -cubic) +
               fma(error, twoThirds.head, cube * twoThirds.tail);
  }
  Real series =
      sumSeries(square, 3, 11, [](int k) { return 2.0 / (2 * k + 5); });
  add(fma(cube * square, series, std::exchange(sum.tail, x.of(0))));
  return sum;
}

/// `result`, for the arguments that `getLogarithm` does not cover as well.
static Real finishLogarithm(Real result, Real x) {
  result = unless(result, compare(CmpFPredicate::UEQ, x, INFINITY), x);
  return unless(unless(result, x < 0, NAN), equals(x, 0), -INFINITY);
}

Real log(Real x) { return finishLogarithm(getLogarithm(x).head, x); }

/// The remainder of the division keeps the powers of the base exact.
static Real logTo(Pair base, Real x) {
  Pair natural = getLogarithm(x);
  Real quotient = natural.head / base.head;
  Real rest = fma(-quotient, base.head, natural.head) +
              fma(-quotient, base.tail, natural.tail);
  return finishLogarithm(quotient + rest / base.head, x);
}

Real log2(Real x) { return logTo(getLn2(x), x); }

Real log10(Real x) {
  return logTo(split(x, std::numbers::ln10, -2.1707562233822494e-16), x);
}

Real log1p(Real x) {
  Real sum = x + 1;
  Pair rounded = getLogarithm(sum);
  Real result = rounded.head + (rounded.tail + (x - (sum - 1)) / sum);
  return unless(finishLogarithm(result, sum), equals(x, 0), x);
}

/// The exponent magnifies the logarithm's error, so an f32 computes in f64. A
/// dozen more bits are enough, and make every exact power come out exact.
static Real raiseInF64(Real size, Real y) {
  Type f64 = size.b->getF64Type();
  auto [e, fraction] = splitExponent(size);
  Real m = convert(fraction, f64), s = (m - 1) / (m + 1);
  Real series = sumSeries(
      s * s, 0, 7, [](int k) { return 2 * std::numbers::log2e / (2 * k + 1); });
  Real logarithm = fma(series, s, convert(finishLogarithm(e, size), f64));
  Real product = clamp(logarithm * convert(y, f64), -200, 200);
  Real power = rint(product);
  Real rest = sumSeries(product - power, 0, 9, [](int k) {
    return std::pow(std::numbers::ln2, k) / factorial(k);
  });
  Real result = convert(rest * getPower(power), size.b->getF32Type());
  return unless(result, equals(y, 0), 1);
}

static Real raiseInPairs(Real size, Real y) {
  ImplicitLocOpBuilder &b = *size.b;
  Pair logarithm = getLogarithm(size);
  Real head = finishLogarithm(logarithm.head, size), product = head * y;
  Real result =
      Exponential({product, fma(logarithm.tail, y, fma(head, y, -product))})
          .get();

  // Squares, and whole powers of integers, are products so that they are exact.
  constexpr int kBits = 6;
  Real exact = y.of(1), rest = y;
  for (int bit = kBits - 1; bit >= 0; --bit) {
    Value isSet = rest >= (1 << bit);
    exact = exact * exact * unless(y.of(1), isSet, size);
    rest = unless(rest, isSet, rest - (1 << bit));
  }
  Value isProduct = OrIOp::create(
      b, y < 3, AndIOp::create(b, equals(rint(size), size), exact < 0x1p53));
  return unless(result, AndIOp::create(b, equals(rest, 0), isProduct), exact);
}

Real pow(Real x, Real y) {
  ImplicitLocOpBuilder &b = *x.b;
  Real size = abs(x);
  Real result = x.isDouble() ? raiseInPairs(size, y) : raiseInF64(size, y);
  result = unless(result, equals(size, 1), 1);
  Value isOdd = equals(abs(y - rint(y * 0.5) * 2), 1);
  result = unless(result, isOdd, copysign(result, x));
  Value isComplex = AndIOp::create(b, AndIOp::create(b, x < 0, size < INFINITY),
                                   compare(CmpFPredicate::UNE, rint(y), y));
  return unless(result, isComplex, NAN);
}

/// One step of Newton's method makes up for the rounding of 1/3.
Real cbrt(Real x) {
  Real root = copysign(pow(abs(x), x.of(1.0 / 3)), x);
  Real step = (x / (root * root) - root) / 3;
  return unless(root, abs(step) > 0, root + step);
}

/// Repeats `step` on two numbers while `holds`.
static Pair repeat(Pair start, function_ref<Value(Pair)> holds,
                   function_ref<Pair(Pair)> step) {
  ImplicitLocOpBuilder &b = *start.head.b;
  auto read = [&](ValueRange values) {
    return Pair{{&b, values[0]}, {&b, values[1]}};
  };
  SmallVector<Value> values{start.head.value, start.tail.value};
  auto loop = scf::WhileOp::create(
      b, ValueRange(values).getTypes(), values,
      [&](OpBuilder &, Location, ValueRange state) {
        scf::ConditionOp::create(b, holds(read(state)), state);
      },
      [&](OpBuilder &, Location, ValueRange state) {
        Pair next = step(read(state));
        scf::YieldOp::create(b, ValueRange{next.head.value, next.tail.value});
      });
  return read(loop.getResults());
}

/// Long division, in which every subtraction is exact.
static Pair divideSlowly(Pair sizes) {
  auto [x, y] = sizes;
  Value isDefined = AndIOp::create(*x.b, x < INFINITY, y > 0);
  Real divisor = unless(x.of(1), isDefined, y);
  Pair state = repeat(
      {unless(x.of(NAN), isDefined, x), divisor},
      [](Pair at) { return at.head >= at.tail * 2; },
      [](Pair at) { return Pair{at.head, at.tail * 2}; });
  return repeat(
      state, [&](Pair at) { return at.head >= divisor; },
      [](Pair at) {
        return Pair{unless(at.head, at.head >= at.tail, at.head - at.tail),
                    at.tail * 0.5};
      });
}

/// While the quotient's whole part fits the type, rounding can only make it one
/// too great, and the fused multiply-add is exact.
Real fmod(Real x, Real y) {
  Real size = abs(x), divisor = abs(y);
  Real rest = fma(-apply<math::FloorOp>(size / divisor), divisor, size);
  rest = unless(unless(rest, rest < 0, rest + divisor), size < divisor, size);
  auto isLong = [](Pair at) {
    return at.head >= at.tail * std::ldexp(1.0, getFractionBits(at.head));
  };
  return copysign(
      mend({rest, divisor}, {size, divisor}, isLong, divideSlowly).head, x);
}

//===----------------------------------------------------------------------===//
// Hyperbolic functions and the error function
//===----------------------------------------------------------------------===//

/// Beyond the first, exp(-x) is lost beside exp(x); beyond the second, 1 is
/// lost beside x^2.
constexpr double kOneSided = 20, kHuge = 1e8;

/// exp(|x|) / 2, which is finite for a little longer than exp is.
static Real getHalfExp(Real x) {
  Exponential e({abs(x), x.of(0)});
  e.power = e.power - 1;
  return e.get();
}

Real sinh(Real x) {
  Real t = expm1(abs(x));
  return copysign(
      unless((t + t / (t + 1)) * 0.5, abs(x) > kOneSided, getHalfExp(x)), x);
}

Real cosh(Real x) {
  Real half = getHalfExp(x);
  return half + x.of(0.25) / half;
}

Real tanh(Real x) {
  Real t = expm1(clamp(abs(x), 0, kOneSided) * 2);
  return copysign(t / (t + 2), x);
}

/// log(1 + excess), or log(2x) for a huge x.
static Real getArea(Real x, Real excess) {
  Value isHuge = x > kHuge;
  return log1p(unless(excess, isHuge, x - 1)) +
         unless(x.of(0), isHuge, std::numbers::ln2);
}

Real asinh(Real x) {
  Real size = abs(x);
  return copysign(getArea(size, size + x * x / (sqrt(fma(x, x, 1)) + 1)), x);
}

Real acosh(Real x) {
  Real t = x - 1;
  return unless(getArea(x, t + sqrt(t * (t + 2))), x < 1, NAN);
}

Real atanh(Real x) {
  return copysign(log1p(abs(x) * 2 / (-abs(x) + 1)) * 0.5, x);
}

/// Below this, erf is its Taylor series; above, erfc is an integral.
constexpr double kErfSeam = 0.5;

static Real sumErf(Real x) {
  return x * sumSeries(-(x * x), 6, 12, [](int k) {
           return 2 * std::numbers::inv_sqrtpi / (factorial(k) * (2 * k + 1));
         });
}

/// erfc(|x|) is |x| exp(-x^2) / pi times the integral of exp(-t^2) / (t^2 +
/// x^2). But for a term from the pole, the trapezoid rule with steps of h is
/// within exp(-(pi / h)^2) of it.
static Real integrateErfc(Real x) {
  double h = x.isDouble() ? 0.5 : 0.6875;
  x = clamp(abs(x), kErfSeam, 30);
  Real square = x * x, sum = x.of(0);
  for (int k = x.isDouble() ? 13 : 6; k >= 0; --k) {
    double node = k * h * k * h;
    sum = sum + x.of((k ? 2 : 1) * h / pi * std::exp(-node)) / (square + node);
  }
  Real bell = Exponential({-square, fma(-x, x, square)}).get();
  Real pole = unless(x.of(2) / expm1(x * (2 * pi / h)), x > pi / h, 0);
  return x * sum * bell - pole;
}

Real erf(Real x) {
  return unless(copysign(-integrateErfc(x) + 1, x), abs(x) < kErfSeam,
                sumErf(x));
}

Real erfc(Real x) {
  Real tail = integrateErfc(x);
  return unless(unless(tail, x < 0, -tail + 2), abs(x) < kErfSeam,
                -sumErf(x) + 1);
}

} // namespace kiln::elementary
