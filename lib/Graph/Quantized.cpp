// Recognises narrow operands, and the kinds of product that are quantised in
// their own way.

#include "Quantized.h"

#include "mlir/IR/TypeUtilities.h"

namespace kiln {

bool variesOnlyAlong(Value constant, RankedTensorType result, int64_t axis) {
  RankedTensorType type = getTensorType(constant);
  axis -= result.getRank() - type.getRank();
  return type.getNumElements() == (axis < 0 ? 1 : type.getDimSize(axis));
}

std::optional<NarrowWeight> matchNarrowWeight(Operation *product) {
  Value weight = product->getOperand(1);
  if (auto cast = weight.getDefiningOp<CastOp>();
      cast && isa<FloatType>(cast.getTo()) &&
      isa<FloatType>(getElementTypeOrSelf(cast.getInput())))
    weight = cast.getInput();
  Operation *op = weight.getDefiningOp();
  if (!isa_and_present<DequantizeOp, DequantizeGroupsOp>(op) ||
      !llvm::all_of(op->getOperands(), isConstantTensor))
    return std::nullopt;
  NarrowWeight match{op, op->getOperand(0), op->getOperand(1),
                     op->getNumOperands() > 2 ? op->getOperand(2) : Value()};
  RankedTensorType type = getTensorType(match.levels);
  bool isConv = isa<ConvOp>(product);
  if (getByteWidth(type) != 1 || type.getNumElements() == 0 ||
      type.getShape() != getTensorType(weight).getShape() ||
      (!isConv && type.getRank() != 2))
    return std::nullopt;
  if (auto groups = dyn_cast<DequantizeGroupsOp>(op)) {
    match.groupSize = static_cast<int64_t>(groups.getSize());
    if (isConv || groups.getAxis() != 0 || !type.getElementType().isInteger())
      return std::nullopt;
    return match;
  }
  for (Value parameter : op->getOperands().drop_front())
    if (!variesOnlyAlong(parameter, type, isConv ? 0 : 1))
      return std::nullopt;
  return match;
}

bool isPixelwise(ConvOp conv) {
  ArrayRef<int64_t> window =
      getTensorType(conv.getWeight()).getShape().drop_front(2);
  auto isOne = [](int64_t value) { return value == 1; };
  return conv.getChannelsLast() && conv.getGroups() == 1 &&
         llvm::all_of(window, isOne) &&
         llvm::all_of(conv.getStrides(), isOne) &&
         llvm::count(conv.getPads(), 0) == std::ssize(conv.getPads());
}

/// The conversion of bytes that `operand` is, if it only subtracts a zero point
/// that is the same along `axis`, which counts from the end.
static DequantizeOp matchWidenedBytes(Value operand, int64_t axis) {
  auto op = operand.getDefiningOp<DequantizeOp>();
  if (!op || !op.getType().getElementType().isInteger() ||
      op.getType().getRank() < 2 || getSplatValue(op.getScale()) != 1 ||
      !getElementTypeOrSelf(op.getInput()).isInteger(8) ||
      op.getInput().getType().getShape() != op.getType().getShape())
    return {};
  if (!op.getZero())
    return op;
  RankedTensorType zero = getTensorType(op.getZero());
  axis += zero.getRank();
  return axis < 0 || zero.getDimSize(axis) == 1 ? op : nullptr;
}

LogicalResult narrowIntegerMatmul(GraphRewriter &rewriter, MatmulOp product) {
  DequantizeOp a = matchWidenedBytes(product.getLhs(), -1),
               b = matchWidenedBytes(product.getRhs(), -2);
  if (!a || !b)
    return rewriter.notifyMatchFailure(product, "not a product of bytes");
  Location loc = product.getLoc();
  auto widen = [&](Value x) -> Value {
    return rewriter.emit<CastOp>(loc, x, rewriter.getI32Type());
  };
  Value sums =
      rewriter.emit<QuantizedMatmulOp>(loc, a.getInput(), b.getInput());
  sums.getDefiningOp()->setDiscardableAttrs(
      product->getDiscardableAttrDictionary());
  auto correct = [&](Value zero, Value terms, int64_t axis) {
    axis += getTensorType(terms).getRank();
    Value total = rewriter.emit<ReduceOp>(loc, ReduceKind::Sum, terms, axis);
    sums = rewriter.emit<SubOp>(loc, sums,
                                rewriter.emit<MulOp>(loc, widen(zero), total));
  };
  if (a.getZero())
    correct(a.getZero(), widen(b.getInput()), -2);
  if (b.getZero())
    correct(b.getZero(), a, -1);
  return rewriter.replace(product, sums);
}

} // namespace kiln
