// Lets a formula on floats be written as one, and builds its ops.

#pragma once

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/ImplicitLocOpBuilder.h"

namespace kiln::gpu {
using namespace mlir;

/// A scalar f32 or f64, whose operators build ops.
struct Real {
  /// A constant of the same type.
  Real of(double constant) const;
  bool isDouble() const { return value.getType().isF64(); }

  ImplicitLocOpBuilder *b;
  Value value;
};

inline Real Real::of(double constant) const {
  return {b, arith::ConstantOp::create(
                 *b, b->getFloatAttr(value.getType(), constant))};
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

inline Real convert(Real x, Type type) {
  if (x.value.getType() == type)
    return x;
  return {x.b, type.isF64() ? Value(arith::ExtFOp::create(*x.b, type, x.value))
                            : arith::TruncFOp::create(*x.b, type, x.value)};
}

inline Value integer(ImplicitLocOpBuilder &b, Type type, uint64_t value) {
  return arith::ConstantOp::create(b, b.getIntegerAttr(type, value));
}

} // namespace kiln::gpu
