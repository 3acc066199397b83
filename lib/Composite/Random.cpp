// Turns random bits into the numbers of a distribution.

#include "kiln/Composite/Random.h"
#include "kiln/Composite/Searches.h"

#include <cmath>
#include <numbers>

namespace kiln::composite {

using enum ShapeConstraint::Relation;

Shape getDrawShape(GraphBuilder &b, ShapedType type, ValueRange sizes) {
  if (!b.require(type.getNumDynamicDims() == sizes.size(),
                 "each dynamic size of the result needs one operand"))
    return {};
  auto next = sizes.begin();
  return llvm::map_to_vector<4>(type.getShape(), [&](int64_t size) {
    return ShapedType::isDynamic(size) ? b.getIndex(*next++) : Dim(size);
  });
}

static bool requireFloat(GraphBuilder &b, Type type) {
  return b.require(
      isa<Float16Type, BFloat16Type, Float32Type, Float64Type>(type),
      "the type must be a float of 16 bits or more");
}

/// The type in which numbers of `type` are computed.
static Type getWide(Type type) {
  return type.isF64() ? type : Float32Type::get(type.getContext());
}

/// The first `count` of 64 bits, as a fraction in [0, 1).
static Tensor toFraction(Tensor bits, int count, Type type) {
  // AVX2 converts only signed 32-bit integers in vectors.
  Type integer = IntegerType::get(type.getContext(), count < 32 ? 32 : 64);
  return bitwise(BitwiseKind::Shr, bits, 64 - count).cast(integer).cast(type) *
         std::ldexp(1, -count);
}

/// The same in (0, 1], which has a logarithm.
static Tensor toPositiveFraction(Tensor bits, Type type) {
  int count = type.isF64() ? 63 : 31;
  return toFraction(bits, count, type) + std::ldexp(1, -count - 1);
}

/// The greatest number of `type` that is below `high`.
static double findBelow(double high, FloatType type) {
  APFloat below(high);
  bool isRounded = false;
  below.convert(type.getFloatSemantics(), APFloat::rmTowardNegative,
                &isRounded);
  if (!isRounded)
    below.next(/*nextDown=*/true);
  return below.convertToDouble();
}

Tensor randomUniform(Tensor key, ArrayRef<Dim> shape, Type type, double low,
                     double high) {
  GraphBuilder &b = key.getBuilder();
  if (!requireFloat(b, type) ||
      !b.require(low <= high && std::isfinite(high - low),
                 "the bounds must be finite, and the lower one come first"))
    return {b};
  auto floats = cast<FloatType>(type);
  Tensor bits = randomBits(key, shape);
  if (low == 0 && high == 1)
    return toFraction(bits, floats.getFPMantissaWidth(), getWide(type))
        .cast(type);
  Tensor u = toFraction(bits, type.isF64() ? 53 : 24, getWide(type));
  // The width of the range may overflow where its bounds do not.
  Tensor scaled = u * (high / 2 - low / 2);
  return minimum(scaled + low + scaled, std::max(low, findBelow(high, floats)))
      .cast(type);
}

/// Box and Muller's transform, with one half of the bits for the radius and the
/// other for the angle. Those of an f64 take a counter each.
Tensor randomNormal(Tensor key, ArrayRef<Dim> shape, Type type) {
  if (!requireFloat(key.getBuilder(), type))
    return {key.getBuilder()};
  Type wide = getWide(type);
  Tensor bits = randomBits(key, shape);
  Tensor others = type.isF64() ? randomBits(key, shape, /*first=*/0x1p62)
                               : bitwise(BitwiseKind::Shl, bits, 32);
  Tensor radius =
      (toPositiveFraction(bits, wide).apply<LogOp>() * -2).apply<SqrtOp>();
  Tensor turns = toFraction(others, type.isF64() ? 53 : 24, wide) - 0.5;
  return (radius * math(MathKind::Cos, turns * (2 * std::numbers::pi)))
      .cast(type);
}

Tensor bernoulli(Tensor key, Tensor p) {
  Tensor wide = p.widen();
  return isLess(randomUniform(key, p.getShape(), wide.getElementType()), wide);
}

static void checkWeights(Tensor weights) {
  GraphBuilder &b = weights.getBuilder();
  int64_t last = weights.getRank() - 1;
  Tensor isUsable = isAtMost(0, weights) & isLess(weights, INFINITY);
  Tensor totals = where(isUsable, weights, NAN).reduce(ReduceKind::Sum, last);
  Tensor one = b.getScalar(b.ops.getI64Type(), 1);
  Tensor faults = where(isLess(0, totals), 0, one).reduce(ReduceKind::Sum);
  b.check(b.readSize(faults, "the probabilities"), Equal, 0,
          "{0} of the distributions have a probability that is negative or not "
          "finite, or have none above zero");
}

Tensor multinomial(Tensor key, Tensor weights, const Dim &count,
                   bool replaces) {
  GraphBuilder &b = key.getBuilder();
  if (!b.require(weights.getRank() == 2, "the weights must be a matrix"))
    return {b};
  Type f64 = b.ops.getF64Type();
  Dim rows = weights.getDim(0), length = weights.getDim(1);
  checkWeights(weights.widen());
  weights = weights.cast(f64);
  if (replaces) {
    Tensor sums = b.create<ScanOp>(ReduceKind::Sum, weights, 1);
    Tensor totals = sums.slice(1, length - 1, 1);
    return searchSorted(sums, randomUniform(key, {rows, count}, f64) * totals,
                        /*countsEqual=*/true);
  }
  b.check(count, AtMost, length,
          "cannot draw {0} of {1} positions without replacement");
  // Of independent exponential waits, the shortest is at each position in
  // proportion to its rate.
  Tensor waits =
      -toPositiveFraction(randomBits(key, {rows, length}), f64).apply<LogOp>();
  return argsort(waits / weights.apply<AbsOp>(), 1, count);
}

} // namespace kiln::composite
