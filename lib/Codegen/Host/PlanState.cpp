// Plans the tensors that a context keeps between runs, and the launches that
// update them.

#include "Planner.h"
#include "kiln/Dialect/EntryPoint.h"

#include "mlir/IR/TypeUtilities.h"

namespace kiln::host {

LogicalResult Planner::addState(BlockArgument argument, StringRef name) {
  RankedTensorType type = getTensorType(argument);
  if (type.getRank() > 0 &&
      ShapedType::isDynamicShape(type.getShape().drop_front()))
    return emitError(function.getLoc(), "only the first dimension of state '")
           << name << "' may be dynamic";
  OpBuilder builder = program.atPrepare();
  auto state = StateOp::create(
      builder, argument.getLoc(), builder.getType<BufferType>(),
      type.hasStaticShape() ? Type() : builder.getIndexType(), name, type);
  buffers[argument] = {state.getBuffer(),
                       getAllSizes(argument, state->getResults().drop_front())};
  states[name] = argument;
  for (unsigned i : llvm::seq(function.getNumResults()))
    if (function.getResultAttr(i, kStateAttr) &&
        function.getResultAttr(i, kNameAttr) == builder.getStringAttr(name))
      changeable.insert(argument);
  return success();
}

bool Planner::canUpdateInPlace(kiln::LaunchOp op) const {
  Value old = op.getArguments().front();
  auto isDoneByThen = [&](OpOperand &use) {
    Operation *user = use.getOwner();
    if (user == op)
      return use.getOperandNumber() == 0;
    return isa<tensor::DimOp>(user) ||
           (isa<kiln::LaunchOp>(user) && user->getBlock() == op->getBlock() &&
            user->isBeforeInBlock(op));
  };
  return changeable.contains(old) && old.getParentBlock() == op->getBlock() &&
         llvm::all_of(old.getUses(), isDoneByThen);
}

LogicalResult Planner::storeState(OpOperand &returned) {
  Value tensor = returned.get();
  auto name = function.getResultAttrOfType<StringAttr>(
      returned.getOperandNumber(), kNameAttr);
  Value argument = name ? states.lookup(name) : Value();
  if (!argument ||
      failed(verifyCompatibleShape(argument.getType(), tensor.getType())) ||
      getElementTypeOrSelf(argument) != getElementTypeOrSelf(tensor))
    return emitError(function.getLoc(), "result ")
           << returned.getOperandNumber()
           << " is a state, but no state of its name and type is an argument";

  Buffer next = use(tensor), state = buffers.at(argument);
  for (auto [size, kept] : llvm::zip_equal(next.sizes, state.sizes))
    require(tensor.getLoc(), arith::CmpIPredicate::eq, size, kept,
            "a state would get the size {0} in place of {1}");
  if (next.address == state.address)
    return success();
  // The other might already have its own next value.
  if (next.address.getDefiningOp<StateOp>())
    return emitError(function.getLoc(), "state '")
           << name.getValue() << "' cannot take the value of another state";
  Value bytes = getBytes(argument);
  OpBuilder builder = program.atRun();
  CopyOp::create(builder, tensor.getLoc(), next.address, state.address, bytes);
  return success();
}

/// Outputs come first, since one may be the old value of a state.
LogicalResult Planner::convert(func::ReturnOp op) {
  SmallVector<OpOperand *> kept;
  unsigned outputs = 0;
  for (OpOperand &returned : op->getOpOperands()) {
    if (function.getResultAttr(returned.getOperandNumber(), kStateAttr))
      kept.push_back(&returned);
    else
      addOutput(returned, outputs++);
  }
  return success(llvm::all_of(kept, [&](OpOperand *returned) {
    return succeeded(storeState(*returned));
  }));
}

} // namespace kiln::host
