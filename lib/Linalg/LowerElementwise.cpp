// The scalar meaning of each elementwise op, for every element type. No operand
// makes any of it undefined.

#include "LinalgBuilder.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>
#include <numbers>

namespace kiln {

using IntPredicate = arith::CmpIPredicate;
using FloatPredicate = arith::CmpFPredicate;

/// False is less than true, so booleans are unsigned.
static bool isUnsigned(Type type) {
  return type.isUnsignedInteger() || type.isInteger(1);
}

/// Builds whichever of the three ops suits `type`.
template <typename Float, typename Signed, typename Unsigned = Signed>
static Value makeFor(LinalgBuilder &b, Type type, Value lhs, Value rhs) {
  if (isa<FloatType>(type))
    return b.make<Float>(lhs, rhs);
  return isUnsigned(type) ? b.make<Unsigned>(lhs, rhs)
                          : b.make<Signed>(lhs, rhs);
}

Value combine(LinalgBuilder &b, ReduceKind kind, Type elementType, Value lhs,
              Value rhs) {
  using namespace arith;
  switch (kind) {
  case ReduceKind::Sum:
  case ReduceKind::Mean:
    return makeFor<AddFOp, AddIOp>(b, elementType, lhs, rhs);
  case ReduceKind::Prod:
    return makeFor<MulFOp, MulIOp>(b, elementType, lhs, rhs);
  case ReduceKind::Max:
    return makeFor<MaximumFOp, MaxSIOp, MaxUIOp>(b, elementType, lhs, rhs);
  case ReduceKind::Min:
    return makeFor<MinimumFOp, MinSIOp, MinUIOp>(b, elementType, lhs, rhs);
  }
  llvm_unreachable("unknown reduction");
}

static Value equals(LinalgBuilder &b, Value integer, int64_t constant) {
  return b.make<arith::CmpIOp>(IntPredicate::eq, integer,
                               b.createConstant(integer.getType(), constant));
}

/// `divisor`, or 1 where dividing by it could trap.
static Value getSafeDivisor(LinalgBuilder &b, Type type, Value divisor) {
  if (isa<FloatType>(type))
    return divisor;
  Value traps = equals(b, divisor, 0);
  if (!isUnsigned(type))
    traps = b.make<arith::OrIOp>(traps, equals(b, divisor, -1));
  return b.make<arith::SelectOp>(traps, b.createConstant(type, 1), divisor);
}

static Value divide(LinalgBuilder &b, Type type, Value lhs, Value rhs) {
  Value divisor = getSafeDivisor(b, type, rhs);
  Value quotient = makeFor<arith::DivFOp, arith::DivSIOp, arith::DivUIOp>(
      b, type, lhs, divisor);
  if (isa<FloatType>(type))
    return quotient;
  // The divisors that were replaced, 0 and -1, give the product instead.
  Value wasKept = b.make<arith::CmpIOp>(IntPredicate::eq, divisor, rhs);
  return b.make<arith::SelectOp>(wasKept, quotient,
                                 b.make<arith::MulIOp>(lhs, rhs));
}

static Value shift(LinalgBuilder &b, BitwiseKind kind, Type type, Value bits,
                   Value amount) {
  Value limit = b.createConstant(type, type.getIntOrFloatBitWidth() - 1);
  Value bounded = b.make<arith::MinUIOp>(amount, limit);
  if (kind == BitwiseKind::Shr && !isUnsigned(type))
    return b.make<arith::ShRSIOp>(bits, bounded);
  Value shifted = kind == BitwiseKind::Shl
                      ? b.make<arith::ShLIOp>(bits, bounded)
                      : b.make<arith::ShRUIOp>(bits, bounded);
  return b.make<arith::SelectOp>(
      b.make<arith::CmpIOp>(IntPredicate::ule, amount, limit), shifted,
      b.createConstant(type, 0));
}

static Value computeBitwise(LinalgBuilder &b, BitwiseKind kind, Type type,
                            Value lhs, Value rhs) {
  switch (kind) {
  case BitwiseKind::And:
    return b.make<arith::AndIOp>(lhs, rhs);
  case BitwiseKind::Or:
    return b.make<arith::OrIOp>(lhs, rhs);
  case BitwiseKind::Xor:
    return b.make<arith::XOrIOp>(lhs, rhs);
  case BitwiseKind::Shl:
  case BitwiseKind::Shr:
    return shift(b, kind, type, lhs, rhs);
  }
  llvm_unreachable("unknown bit operation");
}

static Value compare(LinalgBuilder &b, CompareKind kind, Type type, Value lhs,
                     Value rhs) {
  using enum IntPredicate;
  using enum FloatPredicate;
  auto make = [&](FloatPredicate onFloats, IntPredicate onSigned,
                  IntPredicate onUnsigned) {
    if (isa<FloatType>(type))
      return b.make<arith::CmpFOp>(onFloats, lhs, rhs);
    return b.make<arith::CmpIOp>(isUnsigned(type) ? onUnsigned : onSigned, lhs,
                                 rhs);
  };
  switch (kind) {
  case CompareKind::Eq:
    return make(OEQ, eq, eq);
  case CompareKind::Ne:
    return make(UNE, ne, ne);
  case CompareKind::Lt:
    return make(OLT, slt, ult);
  case CompareKind::Le:
    return make(OLE, sle, ule);
  case CompareKind::Gt:
    return make(OGT, sgt, ugt);
  case CompareKind::Ge:
    return make(OGE, sge, uge);
  }
  llvm_unreachable("unknown comparison");
}

static Value computeMath(LinalgBuilder &b, MathKind kind, Value x) {
  // Every kind but this one is named as in the math dialect.
  StringRef name =
      kind == MathKind::Round ? "roundeven" : stringifyMathKind(kind);
  return static_cast<OpBuilder &>(b)
      .create(b.getLoc(), b.getStringAttr("math." + name), x, x.getType())
      ->getResult(0);
}

static Value computeGelu(LinalgBuilder &b, Value x, bool approximate) {
  auto scale = [&](Value value, double factor) {
    return b.make<arith::MulFOp>(value, b.createConstant(x.getType(), factor));
  };
  auto offset = [&](Value value, double term) {
    return b.make<arith::AddFOp>(value, b.createConstant(x.getType(), term));
  };
  // 1 + erf(u) and 1 + tanh(u) would cancel below 0. The second is
  // 2 / (1 + exp(-2 u)).
  if (approximate) {
    constexpr double slope =
        -2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    Value square = b.make<arith::MulFOp>(x, x);
    Value factor = offset(scale(square, 0.044715 * slope), slope);
    Value decay = b.make<math::ExpOp>(b.make<arith::MulFOp>(x, factor));
    return b.make<arith::DivFOp>(x, offset(decay, 1));
  }
  Value step = b.make<math::ErfcOp>(scale(x, -std::numbers::sqrt2 / 2),
                                    arith::FastMathFlags::afn);
  return b.make<arith::MulFOp>(scale(x, 0.5), step);
}

static Value computeSigmoid(LinalgBuilder &b, Value x) {
  Value one = b.createConstant(x.getType(), 1);
  Value decay = b.make<math::ExpOp>(b.make<arith::NegFOp>(x));
  return b.make<arith::DivFOp>(one, b.make<arith::AddFOp>(decay, one));
}

/// The conversion is poison out of range, where the selects pass it over.
static Value saturateToInteger(LinalgBuilder &b, Value x, Type to) {
  int width = static_cast<int>(to.getIntOrFloatBitWidth());
  Type bits = b.getIntegerType(width);
  double above = std::ldexp(1.0, isUnsigned(to) ? width : width - 1);
  Value least = b.createConstant(x.getType(), isUnsigned(to) ? 0 : -above);
  Value raised = b.make<arith::SelectOp>(
      b.make<arith::CmpFOp>(FloatPredicate::OGT, x, least), x, least);
  Value result = isUnsigned(to) ? b.make<arith::FPToUIOp>(bits, raised)
                                : b.make<arith::FPToSIOp>(bits, raised);
  auto replaceIf = [&](FloatPredicate predicate, double bound, TypedAttr by) {
    Value holds = b.make<arith::CmpFOp>(predicate, x,
                                        b.createConstant(x.getType(), bound));
    result = b.make<arith::SelectOp>(holds, b.createConstant(by), result);
  };
  replaceIf(FloatPredicate::OGE, above, getIdentity(ReduceKind::Min, to));
  if (!isUnsigned(to))
    replaceIf(FloatPredicate::UNO, 0, b.getZeroAttr(bits));
  return result;
}

Value convert(LinalgBuilder &b, Value x, Type from, Type to) {
  if (to.isInteger(1))
    return compare(b, CompareKind::Ne, from, x,
                   b.createConstant(x.getType(), 0));
  unsigned fromWidth = x.getType().getIntOrFloatBitWidth();
  unsigned toWidth = to.getIntOrFloatBitWidth();
  if (isa<FloatType>(from)) {
    if (!isa<FloatType>(to))
      return saturateToInteger(b, x, to);
    return toWidth > fromWidth ? b.make<arith::ExtFOp>(to, x) : x;
  }
  if (isa<FloatType>(to))
    return isUnsigned(from) ? b.make<arith::UIToFPOp>(getComputeType(to), x)
                            : b.make<arith::SIToFPOp>(getComputeType(to), x);
  Type bits = b.getIntegerType(toWidth);
  if (toWidth <= fromWidth)
    return toWidth == fromWidth ? x : b.make<arith::TruncIOp>(bits, x);
  return isUnsigned(from) ? b.make<arith::ExtUIOp>(bits, x)
                          : b.make<arith::ExtSIOp>(bits, x);
}

static Value reinterpret(LinalgBuilder &b, Value x, Type to) {
  Type held =
      isa<FloatType>(to) ? to : b.getIntegerType(to.getIntOrFloatBitWidth());
  return held == x.getType() ? x : b.make<arith::BitcastOp>(held, x);
}

static Value computeUnary(LinalgBuilder &b, Operation *op, Type type, Value x) {
  bool isFloat = isa<FloatType>(type);
  auto zero = [&] { return b.createConstant(x.getType(), 0); };
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case([&](NegOp) {
        return isFloat ? b.make<arith::NegFOp>(x)
                       : b.make<arith::SubIOp>(zero(), x);
      })
      .Case([&](AbsOp) {
        if (isFloat)
          return b.make<math::AbsFOp>(x);
        return isUnsigned(type) ? x : b.make<math::AbsIOp>(x);
      })
      .Case(
          [&](ReluOp) { return combine(b, ReduceKind::Max, type, x, zero()); })
      .Case([&](ExpOp) { return b.make<math::ExpOp>(x); })
      .Case([&](LogOp) { return b.make<math::LogOp>(x); })
      .Case([&](SqrtOp) { return b.make<math::SqrtOp>(x); })
      .Case([&](ErfOp) { return b.make<math::ErfOp>(x); })
      .Case([&](TanhOp) { return b.make<math::TanhOp>(x); })
      .Case([&](SigmoidOp) { return computeSigmoid(b, x); })
      .Case(
          [&](GeluOp gelu) { return computeGelu(b, x, gelu.getApproximate()); })
      .Case([&](MathOp math) { return computeMath(b, math.getKind(), x); })
      .Case([&](CastOp cast) { return convert(b, x, type, cast.getTo()); });
}

static Value computeBinary(LinalgBuilder &b, Operation *op, Type type, Value x,
                           Value y) {
  using enum ReduceKind;
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case([&](AddOp) { return combine(b, Sum, type, x, y); })
      .Case([&](MulOp) { return combine(b, Prod, type, x, y); })
      .Case([&](MaxOp) { return combine(b, Max, type, x, y); })
      .Case([&](MinOp) { return combine(b, Min, type, x, y); })
      .Case([&](SubOp) {
        return makeFor<arith::SubFOp, arith::SubIOp>(b, type, x, y);
      })
      .Case([&](DivOp) { return divide(b, type, x, y); })
      .Case([&](RemOp) {
        return makeFor<arith::RemFOp, arith::RemSIOp, arith::RemUIOp>(
            b, type, x, getSafeDivisor(b, type, y));
      })
      .Case([&](PowOp) { return b.make<math::PowFOp>(x, y); })
      .Case([&](BitwiseOp bitwise) {
        return computeBitwise(b, bitwise.getKind(), type, x, y);
      })
      .Case([&](CompareOp comparison) {
        return compare(b, comparison.getKind(), type, x, y);
      });
}

Value lowerElementwiseOp(LinalgBuilder &b, Operation *op) {
  if (!op->hasTrait<Pointwise>())
    return {};
  Value result = op->getResult(0);
  Type type = getElementTypeOrSelf(op->getOperand(0));
  return b.createElementwise(
      b.getSizes(result), getElementTypeOrSelf(result), op->getOperands(),
      [&](ValueRange elements) {
        if (isa<SelectOp>(op))
          return b.make<arith::SelectOp>(elements[0], elements[1], elements[2]);
        if (auto bitcast = dyn_cast<BitcastOp>(op))
          return reinterpret(b, elements[0], bitcast.getTo());
        Value x = b.widen(elements[0]);
        if (elements.size() == 1)
          return computeUnary(b, op, type, x);
        return computeBinary(b, op, type, x, b.widen(elements[1]));
      });
}

} // namespace kiln
