// Lowers the conversions between real numbers and quantised ones.

#include "LinalgBuilder.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln {

using enum arith::CmpFPredicate;

/// Where `holds` of `x` and `bound`, `x`; otherwise `bound`.
static Value limit(LinalgBuilder &b, Value x, arith::CmpFPredicate holds,
                   Value bound) {
  return b.make<arith::SelectOp>(b.make<arith::CmpFOp>(holds, x, bound), x,
                                 bound);
}

/// round(x) + zero, saturated to `to`.
static Value roundToInteger(LinalgBuilder &b, Value x, Value zero, Type to) {
  unsigned width = to.getIntOrFloatBitWidth();
  if (width == 32 && x.getType().isF32())
    x = b.make<arith::ExtFOp>(b.getF64Type(), x);
  Type real = x.getType();
  auto getBound = [&](ReduceKind kind) {
    Value bound = convert(b, b.createConstant(getIdentity(kind, to)), to, real);
    return zero ? b.make<arith::SubFOp>(bound, convert(b, zero, to, real))
                : bound;
  };
  x = limit(b, x, OGT, getBound(ReduceKind::Max));
  x = limit(b, x, OLT, getBound(ReduceKind::Min));
  // Beside this number a float has no room for a fraction, so the sum is
  // rounded, and its low bits are the integer.
  Value shift = b.createConstant(real, real.isF32() ? 0x1.8p23 : 0x1.8p52);
  Value bits =
      b.make<arith::BitcastOp>(b.getIntegerType(real.getIntOrFloatBitWidth()),
                               b.make<arith::AddFOp>(x, shift));
  Value rounded = b.make<arith::TruncIOp>(b.getIntegerType(width), bits);
  return zero ? b.make<arith::AddIOp>(rounded, zero) : rounded;
}

static Value lower(LinalgBuilder &b, QuantizeOp op) {
  Type to = op.getTo();
  return b.createElementwise(
      b.getSizes(op), to, op.getOperands(), [&](ValueRange x) {
        Value dividend = b.widen(x[0]);
        Value quotient = b.make<arith::DivFOp>(dividend, b.widen(x[1]));
        quotient = b.widen(b.toElement(quotient, x[0].getType()));
        auto narrow = dyn_cast<FloatType>(to);
        if (!narrow)
          return roundToInteger(b, quotient, op.getZero() ? x[2] : Value(), to);
        double largest =
            APFloat::getLargest(narrow.getFloatSemantics()).convertToDouble();
        Type real = quotient.getType();
        quotient = limit(b, quotient, UGT, b.createConstant(real, -largest));
        return limit(b, quotient, ULT, b.createConstant(real, largest));
      });
}

/// (x - zero) * scale, of the elements (x, scale) or (x, scale, zero).
static Value dequantize(LinalgBuilder &b, ValueRange elements, Type from,
                        Type to) {
  Type wide = from.isInteger() ? b.getI32Type() : getComputeType(to);
  Value centred = convert(b, elements[0], from, wide);
  if (elements.size() > 2)
    centred =
        b.make<arith::SubIOp>(centred, convert(b, elements[2], from, wide));
  Value factor = convert(b, centred, wide, getComputeType(to));
  return combine(b, ReduceKind::Prod, getComputeType(to), factor,
                 b.widen(elements[1]));
}

static Value lower(LinalgBuilder &b, DequantizeOp op) {
  Type to = op.getType().getElementType();
  return b.createElementwise(
      b.getSizes(op), to, op.getOperands(), [&](ValueRange x) {
        return dequantize(b, x, getElementTypeOrSelf(op.getInput()), to);
      });
}

static Value lower(LinalgBuilder &b, DequantizeGroupsOp op) {
  Type to = op.getType().getElementType();
  Indices loops = b.getLoops(op.getType().getRank()), group = loops;
  group[op.getAxis()] = loops[op.getAxis()].floorDiv(op.getSize());
  SmallVector<Access, 0> inputs{{op.getInput(), loops}};
  for (Value parameter : op.getOperands().drop_front())
    inputs.push_back({parameter, group});
  return b.createMap(b.getSizes(op), to, inputs, [&](ValueRange x) {
    return dequantize(b, x, getElementTypeOrSelf(op.getInput()), to);
  });
}

Value lowerConversionOp(LinalgBuilder &b, Operation *op) {
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case<QuantizeOp, DequantizeOp, DequantizeGroupsOp>(
          [&](auto conversion) { return lower(b, conversion); })
      .Default(Value());
}

} // namespace kiln
