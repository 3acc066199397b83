// Folds, shares and places the scalar computations of a host program.

#include "ProgramBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Iterators.h"
#include "mlir/IR/OwningOpRef.h"
#include "llvm/Support/SaveAndRestore.h"

namespace kiln::host {

unsigned ProgramBuilder::SameComputation::getHashValue(Operation *op) {
  return OperationEquivalence::computeHash(
      op, OperationEquivalence::directHashValue,
      OperationEquivalence::ignoreHashValue,
      OperationEquivalence::IgnoreLocations);
}

bool ProgramBuilder::SameComputation::isEqual(Operation *a, Operation *b) {
  for (Operation *marker : {getEmptyKey(), getTombstoneKey()})
    if (a == marker || b == marker)
      return a == b;
  return a == b || OperationEquivalence::isEquivalentTo(
                       a, b, OperationEquivalence::IgnoreLocations);
}

ProgramBuilder::ProgramBuilder(EntryOp entry)
    : current(&entry.getBodyRegion().emplaceBlock()) {
  OpBuilder builder = atRun();
  IntegerAttr zero = builder.getIndexAttr(0);
  Value bytes = arith::ConstantOp::create(builder, entry.getLoc(), zero);
  constants[zero] = bytes;
  typicalValues[bytes] = zero;
  arena = ArenaOp::create(builder, entry.getLoc(), bytes);
}

LogicalResult ProgramBuilder::buildNested(Block *block,
                                          function_ref<LogicalResult()> build) {
  llvm::SaveAndRestore outer(current, block);
  LogicalResult result = build();
  for (Operation &op : *block)
    if (op.getNumRegions() == 0)
      computations.erase(&op);
  return result;
}

bool ProgramBuilder::dependsOnData(ValueRange values) const {
  return llvm::any_of(values,
                      [&](Value value) { return fromData.contains(value); });
}

Value ProgramBuilder::getConstant(IntegerAttr value) {
  Value &constant = constants[value];
  if (!constant) {
    OpBuilder builder = atPrepare();
    constant = arith::ConstantOp::create(builder, arena.getLoc(), value);
    typicalValues[constant] = value;
  }
  return constant;
}

Value ProgramBuilder::getIndex(int64_t value) {
  return getConstant(Builder(arena).getIndexAttr(value));
}

Value ProgramBuilder::add(Operation *op) {
  OwningOpRef<Operation *> owner(op);
  SmallVector<OpFoldResult, 1> folded;
  // Success with no result means that the op changed, and may now fold further.
  while (succeeded(op->fold(folded)) && folded.empty())
    continue;
  if (!folded.empty()) {
    if (auto value = dyn_cast<Value>(folded[0]))
      return value;
    if (auto value = dyn_cast<IntegerAttr>(cast<Attribute>(folded[0])))
      return getConstant(value);
  }
  if (auto [equal, isNew] = computations.insert(op); !isNew)
    return (*equal)->getResult(0);

  after(op->getOperands()).insert(owner.release());
  if (mustWait(op->getOperands()))
    markDependsOnData(op->getResult(0));
  else
    inferTypicalValue(op);
  return op->getResult(0);
}

void ProgramBuilder::inferTypicalValue(Operation *op) {
  SmallVector<Attribute> operands;
  for (Value operand : op->getOperands())
    operands.push_back(typicalValues.lookup(operand));
  // A folder may rewrite its op, trusting values that are only typical.
  OwningOpRef<Operation *> copy(op->clone());
  SmallVector<OpFoldResult, 1> folded;
  if (failed(copy.get()->fold(operands, folded)) || folded.empty())
    return;
  IntegerAttr value = isa<Value>(folded[0])
                          ? typicalValues.lookup(cast<Value>(folded[0]))
                          : dyn_cast<IntegerAttr>(cast<Attribute>(folded[0]));
  typicalValues[op->getResult(0)] = value;
}

std::optional<int64_t> ProgramBuilder::getTypicalValue(Value size) const {
  if (IntegerAttr value = typicalValues.lookup(size))
    return value.getInt();
  return std::nullopt;
}

void ProgramBuilder::setTypicalValue(Value size, int64_t value) {
  typicalValues[size] = Builder(arena).getIndexAttr(value);
}

void ProgramBuilder::finish() {
  current->walk<WalkOrder::PostOrder, ReverseIterator>([](Operation *op) {
    if (isOpTriviallyDead(op))
      op->erase();
  });
}

} // namespace kiln::host
