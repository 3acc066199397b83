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

bool matchFactor(Value value, Factor &factor, MatchReading matchReading) {
  if (auto product = value.getDefiningOp<arith::MulFOp>()) {
    if (!matchReading(product.getRhs(), factor.scale.emplace()))
      return false;
    value = product.getLhs();
  }
  if (auto difference = value.getDefiningOp<arith::SubFOp>()) {
    if (!matchReading(difference.getRhs(), factor.zero.emplace()))
      return false;
    value = difference.getLhs();
  }
  if (auto select = value.getDefiningOp<arith::SelectOp>();
      select && isInteger(select.getTrueValue(), 1) &&
      isInteger(select.getFalseValue(), -1)) {
    factor.isSign = true;
    value = select.getCondition();
  }
  return matchReading(value, factor) &&
         (!factor.isSign || factor.decode.empty());
}

OpOperand *matchFactor(linalg::GenericOp op, Value value, Factor &factor) {
  OpOperand *input = nullptr;
  auto matchInput = [&](Value read, Reading &reading) {
    input = matchReading(op, read, reading);
    return input != nullptr;
  };
  return matchFactor(value, factor, matchInput) ? input : nullptr;
}

} // namespace kiln::codegen
