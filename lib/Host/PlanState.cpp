// Plans the tensors that a context keeps between runs.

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
  auto initial = function.getArgAttrOfType<ElementsAttr>(
      argument.getArgNumber(), kStateAttr);
  OpBuilder builder = program.atPrepare();
  auto state =
      StateOp::create(builder, argument.getLoc(), builder.getType<BufferType>(),
                      type.hasStaticShape() ? Type() : builder.getIndexType(),
                      name, type, initial);
  buffers[argument] = {state.getBuffer(),
                       getAllSizes(argument, state->getResults().drop_front())};
  states[name] = argument;
  for (unsigned i : llvm::seq(function.getNumResults()))
    if (function.getResultAttr(i, kStateAttr) &&
        function.getResultAttr(i, kNameAttr) == builder.getStringAttr(name))
      changeable.insert(argument);
  return success();
}

FailureOr<Planner::StateCopy> Planner::prepareStore(OpOperand &returned) {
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
  StateCopy copy{tensor.getLoc(), next.address, state.address,
                 getBytes(argument)};
  // Another state might have its own next value by the time of this copy.
  if (copy.from != copy.to && copy.from.getDefiningOp<StateOp>()) {
    copy.from = reserve(copy.loc, addAllocation(), copy.bytes);
    OpBuilder builder = program.atRun();
    CopyOp::create(builder, copy.loc, next.address, copy.from, copy.bytes);
  }
  return copy;
}

/// States change last of all, once nothing can fail or need their old values.
LogicalResult Planner::convert(func::ReturnOp op) {
  SmallVector<StateCopy> copies;
  unsigned outputs = 0;
  for (OpOperand &returned : op->getOpOperands()) {
    if (!function.getResultAttr(returned.getOperandNumber(), kStateAttr)) {
      addOutput(returned, outputs++);
      continue;
    }
    FailureOr<StateCopy> copy = prepareStore(returned);
    if (failed(copy))
      return failure();
    copies.push_back(*copy);
  }
  OpBuilder builder = program.atRun();
  for (auto [loc, from, to, bytes] : copies)
    if (from != to)
      CopyOp::create(builder, loc, from, to, bytes);
  return success();
}

} // namespace kiln::host
