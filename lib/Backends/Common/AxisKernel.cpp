// Reads and combines the elements of a scatter, a scan or a sort.

#include "kiln/Backends/Common/AxisKernel.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "llvm/Support/MathExtras.h"

namespace kiln::codegen {

using enum arith::CmpIPredicate;

static vector::CombiningKind getCombiningKind(ReduceKind kind, Type type) {
  using enum vector::CombiningKind;
  if (kind != ReduceKind::Max && kind != ReduceKind::Min)
    return kind == ReduceKind::Prod ? MUL : ADD;
  bool isMax = kind == ReduceKind::Max;
  if (isa<FloatType>(type))
    return isMax ? MAXIMUMF : MINIMUMF;
  if (type.isUnsignedInteger())
    return isMax ? MAXUI : MINUI;
  return isMax ? MAXSI : MINSI;
}

static Value createInteger(KernelBuilder &b, int64_t value) {
  return b.make<arith::ConstantOp>(b.getI64IntegerAttr(value));
}

static Value createSortKey(KernelBuilder &b, Value element, Type type) {
  Type i64 = b.getI64Type();
  unsigned width = type.getIntOrFloatBitWidth();
  if (type.isUnsignedInteger(64))
    return b.make<arith::XOrIOp>(element, createInteger(b, INT64_MIN));
  if (type.isUnsignedInteger() || width == 1)
    return b.make<arith::ExtUIOp>(i64, element);
  auto floatType = dyn_cast<FloatType>(type);
  if (floatType)
    element = b.make<arith::BitcastOp>(b.getIntegerType(width), element);
  Value bits = width == 64 ? element : b.make<arith::ExtSIOp>(i64, element);
  if (!floatType)
    return bits;

  const llvm::fltSemantics &format = floatType.getFloatSemantics();
  APFloat greatest = APFloat::semanticsHasInf(format)
                         ? APFloat::getInf(format)
                         : APFloat::getLargest(format);
  Value zero = createInteger(b, 0);
  Value nan = createInteger(b, greatest.bitcastToAPInt().getSExtValue() + 1);
  Value magnitude =
      b.make<arith::AndIOp>(bits, createInteger(b, llvm::maxIntN(width)));
  Value number = b.make<arith::SelectOp>(b.make<arith::CmpIOp>(slt, bits, zero),
                                         b.make<arith::SubIOp>(zero, magnitude),
                                         magnitude);
  return b.make<arith::SelectOp>(b.make<arith::CmpIOp>(sge, magnitude, nan),
                                 nan, number);
}

AxisKernel::AxisKernel(KernelBuilder &b, Value tensor, int64_t axis)
    : b(b), input(b.getArgument(tensor)), result(b.getResult(0)) {
  Shape shape = b.analysis.getShape(tensor);
  outer = Dim::product(ArrayRef(shape).take_front(axis));
  length = shape[axis];
  inner = Dim::product(ArrayRef(shape).drop_front(axis + 1));
}

Dim AxisKernel::loadIndex(Buffer indices, const Dim &at) {
  Dim index = b.loadIndex(indices, at);
  index = b.select(b.isLess(index, 0), index + length, index);
  return Dim::max(Dim::min(index, length - 1), 0);
}

Value AxisKernel::loadSortKey(const Dim &at, bool descending) {
  Value key = createSortKey(b, b.load(input, at, {}), input.elementType);
  return descending ? b.make<arith::XOrIOp>(key, createInteger(b, -1)) : key;
}

void AxisKernel::scanColumn(ReduceKind kind, const Dim &part,
                            const Lanes &column, LaneSet lanes) {
  auto locate = [&](const Dim &i) {
    return b.add((part * length + i) * inner, column, lanes);
  };
  Value first = b.load(input, locate(0), lanes);
  b.store(first, result, locate(0), lanes);
  b.loop(1, length, 1, widen(first), [&](const Dim &i, ValueRange before) {
    Value total =
        combine(kind, before[0], widen(b.load(input, locate(i), lanes)));
    b.store(narrow(total), result, locate(i), lanes);
    return Values{total};
  });
}

void AxisKernel::applyUpdate(ScatterOp op, const Lanes &from, const Lanes &at,
                             LaneSet lanes) {
  Value value = b.load(b.getArgument(op.getUpdates()), from, lanes);
  if (std::optional<ReduceKind> kind = op.getCombine())
    value = combine(*kind, b.load(result, at, lanes), value);
  b.store(value, result, at, lanes);
}

Value AxisKernel::combine(ReduceKind kind, Value lhs, Value rhs) {
  return vector::makeArithReduction(
      b, b.getLoc(), getCombiningKind(kind, input.elementType), lhs, rhs);
}

Value AxisKernel::widen(Value elements) {
  if (!isa<FloatType>(input.elementType))
    return elements;
  return b.convert<arith::ExtFOp>(elements, b.getF64Type());
}

Value AxisKernel::narrow(Value totals) {
  return b.convert<arith::TruncFOp>(totals, getStorageType(input.elementType));
}

} // namespace kiln::codegen
