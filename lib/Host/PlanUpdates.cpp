// Finds where a launch that updates an operand needs no copy of it.

#include "Planner.h"

namespace kiln::host {

static bool sharesBuffer(Operation *op) {
  return isa_and_present<ReshapeOp, tensor::CastOp>(op);
}

/// Whether the launch that updates `old` is the last to need `tensor`, in any
/// shape. Its earlier results have their copies by then.
static bool isLastUse(OpOperand &old, Value tensor) {
  Operation *launch = old.getOwner();
  return llvm::all_of(tensor.getUses(), [&](OpOperand &use) {
    Operation *user = use.getOwner();
    if (user == launch)
      return use.getOperandNumber() <= old.getOperandNumber();
    if (sharesBuffer(user))
      return isLastUse(old, user->getResult(0));
    return isa<tensor::DimOp>(user) ||
           (isa<kiln::LaunchOp, tensor::ExtractOp>(user) &&
            user->getBlock() == launch->getBlock() &&
            user->isBeforeInBlock(launch));
  });
}

/// Whether the kernel has no use for the buffer of `result`. So it is with the
/// status of a kernel in Python, on a target that drops its checks.
static bool isUntouched(OpResult result) {
  auto launch = cast<kiln::LaunchOp>(result.getOwner());
  auto kernel = SymbolTable::lookupNearestSymbolFrom<func::FuncOp>(
      launch, launch.getKernel());
  size_t index = launch.getArguments().size() + result.getResultNumber();
  return kernel && !kernel.isExternal() && index < kernel.getNumArguments() &&
         kernel.getArgument(index).use_empty();
}

LogicalResult Planner::convert(tensor::EmptyOp op) {
  for (OpOperand &use : op->getUses())
    if (auto launch = dyn_cast<kiln::LaunchOp>(use.getOwner());
        !launch || !launch.getUpdates() ||
        use.getOperandNumber() >= launch.getNumResults())
      return emitError(op.getLoc(), "between kernels, a 'tensor.empty' can "
                                    "only be what a launch updates");
  buffers[op] = {nullptr, getAllSizes(op, lookup(op.getDynamicSizes()))};
  return success();
}

Value Planner::takeOver(OpOperand &old, OpResult result) {
  Buffer buffer = use(old.get());
  Value owner = old.get();
  while (sharesBuffer(owner.getDefiningOp()))
    owner = owner.getDefiningOp()->getOperand(0);
  if (owner.getDefiningOp<ConstantOp>())
    return isUntouched(result) ? buffer.address : nullptr;

  bool isTemporary =
      buffer.allocation &&
      isa_and_present<kiln::LaunchOp, arith::SelectOp>(owner.getDefiningOp());
  if (!(isTemporary || changeable.contains(owner)) ||
      owner.getParentBlock() != result.getParentBlock() ||
      !isLastUse(old, owner))
    return nullptr;
  if (!isTemporary)
    changeable.insert(result);
  buffers[result].allocation = buffer.allocation;
  return buffer.address;
}

} // namespace kiln::host
