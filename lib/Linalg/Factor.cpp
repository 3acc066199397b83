// Follows a factor of a product back to the inputs of its linalg op.

#include "kiln/Linalg/Factor.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln::codegen {

Type Reading::getNumberType() const {
  Type stored = getElementTypeOrSelf(source.tensor);
  ArrayRef<Operation *> steps =
      ArrayRef(decode).drop_while(llvm::IsaPred<UnrealizedConversionCastOp>);
  if (steps.empty() || (steps.size() == 1 && isa<arith::ExtFOp>(steps[0])))
    return stored;
  bool isUnsigned = isa<arith::ExtUIOp, arith::UIToFPOp>(steps[0]);
  if (steps.size() > 1 ||
      !(isUnsigned || isa<arith::ExtSIOp, arith::SIToFPOp>(steps[0])))
    return {};
  return IntegerType::get(stored.getContext(), stored.getIntOrFloatBitWidth(),
                          isUnsigned ? IntegerType::Unsigned
                                     : IntegerType::Signless);
}

static OpOperand *matchReading(linalg::GenericOp op, Value value,
                               Reading &reading) {
  while (Operation *step = value.getDefiningOp()) {
    if (step->getNumOperands() != 1 || step->getParentOp() != op)
      return nullptr;
    reading.decode.insert(reading.decode.begin(), step);
    value = step->getOperand(0);
  }
  if (!llvm::is_contained(op.getRegionInputArgs(), value))
    return nullptr;
  OpOperand *input = op.getMatchingOpOperand(cast<BlockArgument>(value));
  if (!isa<ShapedType>(input->get().getType()))
    return nullptr;
  reading.source = skipViews(
      {input->get(), Indices(op.getMatchingIndexingMap(input).getResults())});
  return isa<BlockArgument>(reading.source.tensor) ? input : nullptr;
}

static bool isInteger(Value value, int64_t expected) {
  APInt constant;
  return matchPattern(value, m_ConstantInt(&constant)) &&
         constant.trySExtValue() == expected;
}

OpOperand *matchFactor(linalg::GenericOp op, Value value, Factor &factor) {
  if (auto product = value.getDefiningOp<arith::MulFOp>()) {
    if (!matchReading(op, product.getRhs(), factor.scale.emplace()))
      return nullptr;
    value = product.getLhs();
  }
  if (auto difference = value.getDefiningOp<arith::SubFOp>()) {
    if (!matchReading(op, difference.getRhs(), factor.zero.emplace()))
      return nullptr;
    value = difference.getLhs();
  }
  if (auto select = value.getDefiningOp<arith::SelectOp>();
      select && isInteger(select.getTrueValue(), 1) &&
      isInteger(select.getFalseValue(), -1)) {
    factor.isSign = true;
    value = select.getCondition();
  }
  OpOperand *input = matchReading(op, value, factor);
  return factor.isSign && !factor.decode.empty() ? nullptr : input;
}

} // namespace kiln::codegen
