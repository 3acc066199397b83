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

/// Beside this number a float has no room for a fraction, so their sum is
/// rounded, and its low bits are the integer.
static Value getRounder(LinalgBuilder &b, Type real) {
  return b.createConstant(real, real.isF32() ? 0x1.8p23 : 0x1.8p52);
}

/// x / scale, of the elements (x, scale) or (x, scale, zero), within what is
/// left of the range of `to` beside the zero point.
static Value divideAndClamp(LinalgBuilder &b, ValueRange elements, Type to) {
  Value dividend = b.widen(elements[0]);
  Value x = b.make<arith::DivFOp>(dividend, b.widen(elements[1]));
  x = b.widen(b.toElement(x, elements[0].getType()));
  if (to.isInteger(32) && x.getType().isF32())
    x = b.make<arith::ExtFOp>(b.getF64Type(), x);
  Type real = x.getType();
  if (auto narrow = dyn_cast<FloatType>(to)) {
    double largest =
        APFloat::getLargest(narrow.getFloatSemantics()).convertToDouble();
    x = limit(b, x, UGT, b.createConstant(real, -largest));
    return limit(b, x, ULT, b.createConstant(real, largest));
  }
  auto getBound = [&](ReduceKind kind) {
    Value bound = convert(b, b.createConstant(getIdentity(kind, to)), to, real);
    return elements.size() > 2
               ? b.make<arith::SubFOp>(bound, convert(b, elements[2], to, real))
               : bound;
  };
  x = limit(b, x, OGT, getBound(ReduceKind::Max));
  return limit(b, x, OLT, getBound(ReduceKind::Min));
}

static Value lower(LinalgBuilder &b, QuantizeOp op) {
  Type to = op.getTo();
  return b.createElementwise(
      b.getSizes(op), to, op.getOperands(), [&](ValueRange elements) {
        Value x = divideAndClamp(b, elements, to);
        if (isa<FloatType>(to))
          return x;
        Type real = x.getType();
        Value bits = b.make<arith::BitcastOp>(
            b.getIntegerType(real.getIntOrFloatBitWidth()),
            b.make<arith::AddFOp>(x, getRounder(b, real)));
        Value rounded = b.make<arith::TruncIOp>(
            b.getIntegerType(to.getIntOrFloatBitWidth()), bits);
        return op.getZero() ? b.make<arith::AddIOp>(rounded, elements[2])
                            : rounded;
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

/// dequantize(quantize(x)), without narrowing the lanes and widening them
/// again.
static Value lowerRoundTrip(LinalgBuilder &b, QuantizeOp first,
                            DequantizeOp second) {
  SmallVector<Value> operands(first.getOperands());
  llvm::append_range(operands, second.getOperands().drop_front());
  Type real = b.getF32Type(), integer = first.getTo();
  return b.createElementwise(
      b.getSizes(second), real, operands, [&](ValueRange elements) {
        ValueRange down = elements.take_front(first.getNumOperands());
        ValueRange up = elements.drop_front(down.size());
        Value x = divideAndClamp(b, down, integer);
        Value offset = getRounder(b, real);
        x = b.make<arith::AddFOp>(x, offset);
        if (first.getZero())
          offset =
              b.make<arith::SubFOp>(offset, convert(b, down[2], integer, real));
        if (second.getZero())
          offset =
              b.make<arith::AddFOp>(offset, convert(b, up[1], integer, real));
        return b.make<arith::MulFOp>(b.make<arith::SubFOp>(x, offset), up[0]);
      });
}

static Value lower(LinalgBuilder &b, DequantizeOp op) {
  Type to = op.getType().getElementType();
  if (auto first = op.getInput().getDefiningOp<QuantizeOp>();
      first && isInKernel(op) && to.isF32() && first.getTo().isInteger(8) &&
      first.getInput().getType().getElementType() == to)
    return lowerRoundTrip(b, first, op);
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
