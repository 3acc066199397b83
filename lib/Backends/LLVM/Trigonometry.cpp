// The sine and its kin, and their inverses.

#include "Functions.h"

#include <array>
#include <cmath>
#include <numbers>

namespace kiln::elementary {

// SelectOp and BitcastOp need their prefix: the kiln dialect has both too.
using namespace arith;
using std::numbers::pi;

/// The first `bits` bits of the fraction 1 / (2 pi), by Machin's formula.
static APInt getTurnsPerRadian(unsigned bits) {
  unsigned precision = bits + 64, width = 2 * precision;
  auto getArccotangent = [&](uint64_t n) {
    APInt sum(width, 0), power = APInt::getOneBitSet(width, precision).udiv(n);
    for (uint64_t k = 1; !power.isZero(); k += 2, power = power.udiv(n * n))
      sum += k % 4 == 1 ? power.udiv(k) : -power.udiv(k);
    return sum;
  };
  APInt twoPi = getArccotangent(5) * 32 - getArccotangent(239) * 8;
  return APInt::getOneBitSet(width, precision + bits).udiv(twoPi).trunc(bits);
}

/// An angle of at least 1 as quarter turns and a rest in radians. Only the 192
/// bits of 1 / (2 pi) that start at its exponent bear on its part of a turn.
static Pair reduceLargeAngle(Real angle) {
  ImplicitLocOpBuilder &b = *angle.b;
  Type i64 = b.getI64Type(), f64 = b.getF64Type();
  auto word = [&](uint64_t value) { return integer(b, i64, value); };
  auto shiftRight = [&](Value value, uint64_t count) -> Value {
    return ShRUIOp::create(b, value, word(count));
  };
  Value bits = arith::BitcastOp::create(b, i64, convert(angle, f64).value);
  Value digits = OrIOp::create(
      b, AndIOp::create(b, bits, word((1ULL << 52) - 1)), word(1ULL << 52));
  // The table starts with a word of zeros, for negative exponents.
  Value position = SubIOp::create(b, shiftRight(bits, 52), word(1075 - 64));
  Value shift = AndIOp::create(b, position, word(63));
  unsigned starts = (getBias(angle) + 12) / 64 + 1, words = starts + 3;
  APInt table = getTurnsPerRadian(64 * (words - 1)).zext(64 * words);
  SmallVector<Value, 4> window(4, word(0));
  for (unsigned start : llvm::seq(starts)) {
    Value isHere = CmpIOp::create(b, CmpIPredicate::eq, shiftRight(position, 6),
                                  word(start));
    for (auto [i, value] : llvm::enumerate(window))
      value = arith::SelectOp::create(
          b, isHere,
          word(table.extractBitsAsZExtValue(64, 64 * (words - 1 - start - i))),
          value);
  }
  auto multiply = [&](unsigned i) {
    Value rest = ShRUIOp::create(b, shiftRight(window[i + 1], 1),
                                 SubIOp::create(b, word(63), shift));
    return MulUIExtendedOp::create(
        b, digits, OrIOp::create(b, ShLIOp::create(b, window[i], shift), rest));
  };
  MulUIExtendedOp middle = multiply(1);
  Value low = AddIOp::create(b, middle.getLow(), multiply(2).getHigh());
  Value carry = ExtUIOp::create(
      b, i64, CmpIOp::create(b, CmpIPredicate::ult, low, middle.getLow()));
  // Both halves count as signed, so that a small rest does not cancel.
  Value high = multiply(0).getLow();
  for (Value term : {Value(middle.getHigh()), carry, shiftRight(low, 63)})
    high = AddIOp::create(b, high, term);
  Value quarters = shiftRight(AddIOp::create(b, high, word(1ULL << 61)), 62);
  high = SubIOp::create(b, high, ShLIOp::create(b, quarters, word(62)));

  auto toReal = [&](Value value) {
    return Real{&b, SIToFPOp::create(b, f64, value)};
  };
  Real rest = fma(toReal(low), 0x1p-64, toReal(high)) * (0x1p-63 * pi);
  Type type = angle.value.getType();
  return {convert(toReal(quarters), type), convert(rest, type)};
}

static Pair reduceSmallAngle(Real angle) {
  Real quarters = rint(angle * (2 / pi)), rest = angle;
  std::array<double, 3> parts{pi / 2, 6.123233995736766e-17,
                              -1.4973849048591698e-33};
  if (!angle.isDouble()) {
    parts[0] = static_cast<float>(pi / 2);
    double tail = pi / 2 - parts[0] + parts[1];
    parts[1] = static_cast<float>(tail);
    parts[2] = tail - parts[1];
  }
  for (double part : parts)
    rest = fma(quarters, -part, rest);
  return {quarters, rest};
}

/// The sine and the cosine.
static std::pair<Real, Real> rotate(Real x) {
  auto isLarge = [](Pair at) -> Value {
    Real angle = at.head;
    return AndIOp::create(*angle.b,
                          angle > (angle.isDouble() ? 0x1p30 : 0x1p15),
                          angle < INFINITY);
  };
  Real angle = abs(x);
  auto [quarters, r] = mend(reduceSmallAngle(angle), {angle, angle}, isLarge,
                            [](Pair at) { return reduceLargeAngle(at.head); });

  Real square = -(r * r);
  Real sine = fma(
      r * square,
      sumSeries(square, 4, 8, [](int k) { return 1 / factorial(2 * k + 3); }),
      r);
  Real cosine =
      sumSeries(square, 6, 10, [](int k) { return 1 / factorial(2 * k); });
  quarters = quarters - apply<math::FloorOp>(quarters * 0.25) * 4;
  Value isHalfTurn = quarters >= 2;
  Value isOdd = equals(abs(quarters - 2), 1);
  Real sign = unless(x.of(1), isHalfTurn, -1);
  return {unless(sine, isOdd, cosine) * sign * copysign(x.of(1), x),
          unless(cosine, isOdd, -sine) * sign};
}

Real sin(Real x) { return rotate(x).first; }
Real cos(Real x) { return rotate(x).second; }

Real tan(Real x) {
  auto [sine, cosine] = rotate(x);
  return sine / cosine;
}

/// Mirrors and turns the point to within pi / 8 of the x axis.
Real atan2(Real y, Real x) {
  Real across = abs(x), up = abs(y);
  Value isSteep = up > across;
  Real slope = unless(up, isSteep, across) / unless(across, isSteep, up);
  slope = unless(slope, equals(up, across), unless(x.of(1), equals(up, 0), 0));
  Value turns = slope > std::numbers::sqrt2 - 1;
  Real t = unless(slope, turns, (slope - 1) / (slope + 1)), square = t * t;
  Real series = sumEconomised(square, 0.172, 5, 11, [](int k) {
    return (k % 2 ? 1.0 : -1.0) / (2 * k + 3);
  });
  Real angle = fma(t * square, series, t);
  angle = unless(angle, turns, angle + pi / 4);
  angle = unless(angle, isSteep, -angle + pi / 2);
  return copysign(unless(angle, isNegative(x), -angle + pi), y);
}

/// asin(|x|) up to |x| = 1/2, and beyond that acos(|x|), which is twice the
/// arcsine of sqrt((1 - |x|) / 2).
static Real getNearerAngle(Real x, Value isFar) {
  Real size = abs(x), square = unless(x * x, isFar, fma(size, -0.5, 0.5));
  Real root = unless(size, isFar, sqrt(square) * 2);
  Real series = sumEconomised(square, 0.25, 5, 13, [](int k) {
    double central = factorial(2 * k + 2) / std::pow(factorial(k + 1), 2);
    return std::ldexp(central, -2 * k - 2) / (2 * k + 3);
  });
  return fma(root * square, series, root);
}

Real asin(Real x) {
  Value isFar = abs(x) > 0.5;
  Real angle = getNearerAngle(x, isFar);
  return copysign(unless(angle, isFar, x.of(pi / 2) - angle), x);
}

Real acos(Real x) {
  Value isFar = abs(x) > 0.5;
  Real angle = copysign(getNearerAngle(x, isFar), x);
  return unless(x.of(pi / 2) - angle, isFar, unless(angle, x < 0, angle + pi));
}

} // namespace kiln::elementary
