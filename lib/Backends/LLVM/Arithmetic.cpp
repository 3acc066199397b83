// Spells out the arithmetic on narrow floats, and cheapens maxima and integer
// divisions.

#include "Arithmetic.h"
#include "kiln/Backends/LLVM/Lowering.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"

#include <cmath>

namespace kiln {

// SelectOp and BitcastOp need their prefix: the kiln dialect has both too.
using namespace arith;
using enum CmpIPredicate;

constexpr uint32_t kInfinity = 0x7f800000;

namespace {
/// A float with fewer exponents than f32 has.
struct NarrowFloat {
  unsigned bits, fractionBits, bias;
  /// The least magnitude that is not finite, that of an overflow, and a NaN.
  uint32_t special, overflow, nan;

  /// What separates its exponent bias from that of f32, as f32 bits.
  uint32_t getRebias() const { return (127 - bias) << 23; }
  /// How far apart its subnormals lie.
  float getStep() const {
    return std::ldexp(1.0F, 1 - static_cast<int>(bias + fractionBits));
  }
};
} // namespace

constexpr NarrowFloat kF16{16, 10, 15, 0x7c00, 0x7c00, 0x7e00};
/// With no infinity, it saturates.
constexpr NarrowFloat kE4M3{8, 3, 7, 0x7f, 0x7e, 0x7f};

static bool is16BitFloat(Type type) {
  return isa<Float16Type, BFloat16Type>(getElementTypeOrSelf(type));
}

/// `bits >> count`, rounded to the nearest and ties to even.
static Value shiftAndRound(LaneBuilder &b, Value bits, unsigned count) {
  Value isOdd = b.make<AndIOp>(b.make<ShRUIOp>(bits, b.word(count)), b.word(1));
  Value bias = b.make<AddIOp>(isOdd, b.word((1U << (count - 1)) - 1));
  return b.make<ShRUIOp>(b.make<AddIOp>(bits, bias), b.word(count));
}

static Value decode(LaneBuilder &b, Value bits, const NarrowFloat &format) {
  Value magnitude = b.make<AndIOp>(bits, b.word((1U << (format.bits - 1)) - 1));
  Value moved = b.make<ShLIOp>(magnitude, b.word(23 - format.fractionBits));
  Value subnormal = b.make<MulFOp>(
      b.convert<SIToFPOp>(magnitude, b.getF32Type()), b.real(format.getStep()));
  Value result = b.make<arith::SelectOp>(
      b.make<CmpIOp>(slt, magnitude, b.word(1U << format.fractionBits)),
      b.toWord(subnormal), b.make<AddIOp>(moved, b.word(format.getRebias())));
  result = b.make<arith::SelectOp>(
      b.make<CmpIOp>(sge, magnitude, b.word(format.special)),
      b.make<OrIOp>(moved, b.word(kInfinity)), result);
  Value sign =
      b.make<ShLIOp>(b.make<XOrIOp>(bits, magnitude), b.word(32 - format.bits));
  return b.make<OrIOp>(result, sign);
}

static Value encode(LaneBuilder &b, Value bits, const NarrowFloat &format) {
  uint32_t rebias = format.getRebias();
  Value magnitude = b.make<AndIOp>(bits, b.word(0x7fffffff));
  Value normal = b.make<MinSIOp>(
      shiftAndRound(b, b.make<SubIOp>(magnitude, b.word(rebias)),
                    23 - format.fractionBits),
      b.word(format.overflow));
  // The floats just above this one lie as far apart as the subnormals do.
  Value base = b.real(format.getStep() * 0x1p23F);
  Value subnormal = b.make<SubIOp>(
      b.toWord(b.make<AddFOp>(b.toReal(magnitude), base)), b.toWord(base));
  Value result = b.make<arith::SelectOp>(
      b.make<CmpIOp>(slt, magnitude, b.word(rebias + (1 << 23))), subnormal,
      normal);
  result =
      b.make<arith::SelectOp>(b.make<CmpIOp>(sgt, magnitude, b.word(kInfinity)),
                              b.word(format.nan), result);
  Value sign = b.make<ShRUIOp>(b.make<XOrIOp>(bits, magnitude),
                               b.word(32 - format.bits));
  return b.make<OrIOp>(result, sign);
}

static Value extendToF32(LaneBuilder &b, Value x, bool hasF16) {
  bool isF16 = getElementTypeOrSelf(x).isF16();
  if (isF16 && hasF16)
    return b.convert<ExtFOp>(x, b.getF32Type());
  Value bits = b.convert<ExtUIOp>(
      b.convert<arith::BitcastOp>(x, b.getI16Type()), b.getI32Type());
  return b.toReal(isF16 ? decode(b, bits, kF16)
                        : b.make<ShLIOp>(bits, b.word(16)));
}

static Value truncateF32(LaneBuilder &b, Value x, Type type, bool hasF16) {
  if (type.isF16() && hasF16)
    return b.convert<TruncFOp>(x, type);
  Value bits = type.isF16()
                   ? encode(b, b.toWord(x), kF16)
                   : b.make<arith::SelectOp>(
                         b.make<CmpFOp>(CmpFPredicate::UNO, x, x),
                         b.word(0x7fc0), shiftAndRound(b, b.toWord(x), 16));
  return b.convert<arith::BitcastOp>(b.convert<TruncIOp>(bits, b.getI16Type()),
                                     type);
}

/// Truncates an f64 towards zero and sets the last bit if that lost anything,
/// after which rounding again to fewer bits is as good as rounding once.
static Value roundToOddF32(LaneBuilder &b, Value x) {
  Value nearest = b.convert<TruncFOp>(x, b.getF32Type());
  Value exact = b.make<math::AbsFOp>(x);
  Value rounded =
      b.make<math::AbsFOp>(b.convert<ExtFOp>(nearest, b.getF64Type()));
  auto oneIf = [&](CmpFPredicate predicate) {
    return b.convert<ExtUIOp>(b.make<CmpFOp>(predicate, rounded, exact),
                              b.getI32Type());
  };
  Value truncated =
      b.make<SubIOp>(b.toWord(nearest), oneIf(CmpFPredicate::OGT));
  return b.toReal(b.make<OrIOp>(truncated, oneIf(CmpFPredicate::ONE)));
}

/// The replacement for a conversion to or from a 16-bit float, or null.
static Value expandConversion(Operation *op, bool hasF16) {
  Value x = op->getOperand(0);
  Type from = getElementTypeOrSelf(x);
  Type to = getElementTypeOrSelf(op->getResult(0));
  LaneBuilder b(op);
  if (is16BitFloat(to))
    return truncateF32(b, from.isF64() ? roundToOddF32(b, x) : x, to, hasF16);
  if (!is16BitFloat(from))
    return {};
  x = extendToF32(b, x, hasF16);
  return to.isF64() ? b.convert<ExtFOp>(x, to) : x;
}

/// The replacement for a conversion to or from an 8-bit float, or null.
static Value expand8BitConversion(Operation *op) {
  Value x = op->getOperand(0);
  Type from = getElementTypeOrSelf(x);
  Type to = getElementTypeOrSelf(op->getResult(0));
  LaneBuilder b(op);
  if (isa<Float8E4M3FNType>(to)) {
    if (!from.isF32())
      x = from.isF64() ? roundToOddF32(b, x)
                       : b.convert<ExtFOp>(x, b.getF32Type());
    return b.convert<arith::BitcastOp>(
        b.convert<TruncIOp>(encode(b, b.toWord(x), kE4M3), b.getI8Type()), to);
  }
  if (!isa<Float8E4M3FNType>(from))
    return {};
  x = b.convert<ExtUIOp>(b.convert<arith::BitcastOp>(x, b.getI8Type()),
                         b.getI32Type());
  x = b.toReal(decode(b, x, kE4M3));
  if (to.isF32())
    return x;
  return to.isF64() ? b.convert<ExtFOp>(x, to) : b.convert<TruncFOp>(x, to);
}

/// Makes `op` compute in f32 whatever it computes on 16-bit floats.
static void computeInF32(Operation *op) {
  OpBuilder builder(op);
  auto widen = [&](Type type) -> Type {
    auto vector = dyn_cast<VectorType>(type);
    return vector ? vector.clone(builder.getF32Type())
                  : Type(builder.getF32Type());
  };
  for (OpOperand &operand : op->getOpOperands())
    if (Type type = operand.get().getType(); is16BitFloat(type))
      operand.set(
          ExtFOp::create(builder, op->getLoc(), widen(type), operand.get()));
  builder.setInsertionPointAfter(op);
  for (Value result : op->getResults()) {
    Type type = result.getType();
    if (!is16BitFloat(type))
      continue;
    result.setType(widen(type));
    auto rounded = TruncFOp::create(builder, op->getLoc(), type, result);
    result.replaceAllUsesExcept(rounded, rounded);
  }
}

static bool isNumberConstant(Value value) {
  if (auto broadcast = value.getDefiningOp<vector::BroadcastOp>())
    value = broadcast.getSource();
  APFloat constant(0.0);
  return matchPattern(value, m_ConstantFloat(&constant)) && !constant.isNaN();
}

/// maximumf(x, y)  ->  y > x ? y : x, which is what x86's max instruction
/// computes. It keeps a NaN in `x`, and one in `y` sets all the bits. Only the
/// sign of a zero may differ.
static Value expandMaximum(Operation *op) {
  Value x = op->getOperand(0), y = op->getOperand(1);
  if (isNumberConstant(x))
    std::swap(x, y);
  LaneBuilder b(op);
  auto beats = isa<MaximumFOp>(op) ? CmpFPredicate::OGT : CmpFPredicate::OLT;
  Value winner = b.make<arith::SelectOp>(b.make<CmpFOp>(beats, y, x), y, x);
  if (isNumberConstant(y))
    return winner;
  Type type = getElementTypeOrSelf(x);
  Type bits = b.getIntegerType(type.getIntOrFloatBitWidth());
  Value nan =
      b.convert<ExtSIOp>(b.make<CmpFOp>(CmpFPredicate::UNO, y, y), bits);
  return b.convert<arith::BitcastOp>(
      b.make<OrIOp>(b.convert<arith::BitcastOp>(winner, bits), nan), type);
}

/// For integers of up to 32 bits. A quotient that is not whole lies too far
/// from the next integer to be rounded to it.
static Value divideAsFloats(LaneBuilder &b, Value x, Value y, bool isSigned) {
  Type type = getElementTypeOrSelf(x);
  Type real = type.isInteger(32) ? b.getF64Type() : b.getF32Type();
  auto toReal = [&](Value number) {
    return isSigned ? b.convert<SIToFPOp>(number, real)
                    : b.convert<UIToFPOp>(number, real);
  };
  Value dividend = toReal(x);
  Value quotient = b.make<DivFOp>(dividend, toReal(y));
  return isSigned ? b.convert<FPToSIOp>(quotient, type)
                  : b.convert<FPToUIOp>(quotient, type);
}

/// No CPU divides vectors of integers, and LLVM would take a lane at a time.
/// 64-bit ones still go that way unless all are small, as positions are.
static Value expandDivision(Operation *op) {
  Value x = op->getOperand(0), y = op->getOperand(1);
  auto broadcast = y.getDefiningOp<vector::BroadcastOp>();
  if (!isa<VectorType>(x.getType()) ||
      matchPattern(broadcast ? broadcast.getSource() : y, m_Constant()))
    return {};
  LaneBuilder b(op);
  auto divide = [&](Value lhs, Value rhs, bool isSigned) {
    Value quotient = divideAsFloats(b, lhs, rhs, isSigned);
    return isa<DivSIOp, DivUIOp>(op)
               ? quotient
               : b.make<SubIOp>(lhs, b.make<MulIOp>(quotient, rhs));
  };
  Type type = getElementTypeOrSelf(x);
  if (type.isInteger() && type.getIntOrFloatBitWidth() <= 32)
    return divide(x, y, isa<DivSIOp, RemSIOp>(op));

  auto resize = [&](Value value, Type to) {
    return type.isIndex()     ? b.convert<IndexCastOp>(value, to)
           : to.isInteger(32) ? b.convert<TruncIOp>(value, to)
                              : b.convert<ExtSIOp>(value, to);
  };
  Value limit = b.make<vector::BroadcastOp>(
      x.getType(),
      b.make<arith::ConstantOp>(b.getIntegerAttr(type, INT32_MAX)));
  Value areSmall = b.make<vector::ReductionOp>(
      vector::CombiningKind::AND,
      b.make<CmpIOp>(ule, b.make<OrIOp>(x, y), limit));
  auto divideSmall = [&](OpBuilder &, Location loc) {
    Value lhs = resize(x, b.getI32Type()), rhs = resize(y, b.getI32Type());
    scf::YieldOp::create(b, loc, resize(divide(lhs, rhs, true), type));
  };
  auto divideLarge = [&](OpBuilder &, Location loc) {
    scf::YieldOp::create(b, loc, b.clone(*op)->getResults());
  };
  return scf::IfOp::create(b, op->getLoc(), areSmall, divideSmall, divideLarge)
      .getResult(0);
}

static bool computes(Operation *op) {
  return isa<vector::FMAOp, vector::ReductionOp>(op) ||
         (isa<ArithDialect, math::MathDialect>(op->getDialect()) &&
          !isa<arith::ConstantOp, arith::SelectOp, arith::BitcastOp, ExtFOp,
               TruncFOp>(op));
}

void widenNarrowFloats(Operation *kernel) {
  IRRewriter rewriter(kernel->getContext());
  kernel->walk([&](Operation *op) {
    if (computes(op))
      computeInF32(op);
    else if (isa<ExtFOp, TruncFOp>(op))
      if (Value replacement = expand8BitConversion(op))
        rewriter.replaceOp(op, replacement);
  });
}

void legalizeArithmetic(Operation *kernel, const TargetProperties &target) {
  widenNarrowFloats(kernel);
  IRRewriter rewriter(kernel->getContext());
  kernel->walk([&](Operation *op) {
    Value replacement;
    if (isa<ExtFOp, TruncFOp>(op))
      replacement = expandConversion(op, target.convertsF16);
    else if (!target.hasNanMaximum && isa<MaximumFOp, MinimumFOp>(op))
      replacement = expandMaximum(op);
    else if (isa<DivSIOp, DivUIOp, RemSIOp, RemUIOp>(op))
      replacement = expandDivision(op);
    if (replacement)
      rewriter.replaceOp(op, replacement);
  });
}

} // namespace kiln
