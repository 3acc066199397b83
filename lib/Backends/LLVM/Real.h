// Lets a formula on floats be written as one, and builds its ops.

#pragma once

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/ImplicitLocOpBuilder.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln::elementary {
using namespace mlir;

/// An f32 or f64, or a vector of them, whose operators build ops.
struct Real {
  /// A constant of the same type.
  Real of(double constant) const;
  bool isDouble() const { return getElementTypeOrSelf(value).isF64(); }
  /// As many lanes of `elementType` as this has.
  Type getLanesOf(Type elementType) const {
    auto vector = dyn_cast<VectorType>(value.getType());
    return vector ? vector.clone(elementType) : elementType;
  }

  ImplicitLocOpBuilder *b;
  Value value;
};

inline Value splat(ImplicitLocOpBuilder &b, Type type, TypedAttr element) {
  if (auto vector = dyn_cast<VectorType>(type))
    element = DenseElementsAttr::get(vector, Attribute(element));
  return arith::ConstantOp::create(b, element);
}

inline Value integer(ImplicitLocOpBuilder &b, Type type, uint64_t value) {
  return splat(b, type, b.getIntegerAttr(getElementTypeOrSelf(type), value));
}

inline Real Real::of(double constant) const {
  return {b, splat(*b, value.getType(),
                   b->getFloatAttr(getElementTypeOrSelf(value), constant))};
}

/// The second operand of an operator.
struct Operand {
  Operand(Real real) : value(real.value) {}
  Operand(double constant) : constant(constant) {}
  Value like(Real other) const {
    return value ? value : other.of(constant).value;
  }

  Value value;
  double constant = 0;
};

/// A number with more bits than its type: the sum of a head and a small tail.
struct Pair {
  Real head, tail;
};

template <typename Op, typename... Rest>
Real apply(Real x, Rest... rest) {
  return {x.b, Op::create(*x.b, x.value, Operand(rest).like(x)...)};
}

inline Real operator-(Real x) { return apply<arith::NegFOp>(x); }
inline Real operator+(Real x, Operand y) { return apply<arith::AddFOp>(x, y); }
inline Real operator-(Real x, Operand y) { return apply<arith::SubFOp>(x, y); }
inline Real operator*(Real x, Operand y) { return apply<arith::MulFOp>(x, y); }
inline Real operator/(Real x, Operand y) { return apply<arith::DivFOp>(x, y); }
inline Real abs(Real x) { return apply<math::AbsFOp>(x); }
inline Real sqrt(Real x) { return apply<math::SqrtOp>(x); }
inline Real rint(Real x) { return apply<math::RoundEvenOp>(x); }
inline Real fma(Real x, Operand y, Operand z) {
  return apply<math::FmaOp>(x, y, z);
}
inline Real copysign(Real x, Real y) { return apply<math::CopySignOp>(x, y); }

inline Value compare(arith::CmpFPredicate predicate, Real x, Operand y) {
  return arith::CmpFOp::create(*x.b, predicate, x.value, y.like(x));
}
inline Value operator<(Real x, Operand y) {
  return compare(arith::CmpFPredicate::OLT, x, y);
}
inline Value operator>(Real x, Operand y) {
  return compare(arith::CmpFPredicate::OGT, x, y);
}
inline Value operator>=(Real x, Operand y) {
  return compare(arith::CmpFPredicate::OGE, x, y);
}
inline Value equals(Real x, Operand y) {
  return compare(arith::CmpFPredicate::OEQ, x, y);
}

/// `x`, but `instead` where `condition` holds.
inline Real unless(Real x, Value condition, Operand instead) {
  return {x.b,
          arith::SelectOp::create(*x.b, condition, instead.like(x), x.value)};
}

/// Keeps a NaN.
inline Real clamp(Real x, double low, double high) {
  return unless(unless(x, x < low, low), x > high, high);
}

inline Value isNegative(Real x) { return copysign(x.of(1), x) < 0; }

inline Real convert(Real x, Type elementType) {
  Type type = x.getLanesOf(elementType);
  if (x.value.getType() == type)
    return x;
  return {x.b, x.isDouble()
                   ? Value(arith::TruncFOp::create(*x.b, type, x.value))
                   : arith::ExtFOp::create(*x.b, type, x.value)};
}

inline int getFractionBits(Real x) { return x.isDouble() ? 52 : 23; }
inline int getBias(Real x) { return x.isDouble() ? 1023 : 127; }

inline double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

/// The sum of `coefficient(k) * x^k`, with as many terms as the type needs.
Real sumSeries(Real x, int termsOfF32, int termsOfF64,
               function_ref<double(int)> coefficient);

/// The same for an `x` from 0 to `limit`, where far fewer terms can stand for
/// the whole series.
Real sumEconomised(Real x, double limit, int termsOfF32, int termsOfF64,
                   function_ref<double(int)> coefficient);

/// `usual`, but `rare(operands)` where `isRare(operands)` holds. That takes one
/// lane at a time, so it may loop, and its code exists only once.
Pair mend(Pair usual, Pair operands, function_ref<Value(Pair)> isRare,
          function_ref<Pair(Pair)> rare);

} // namespace kiln::elementary
