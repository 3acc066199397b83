// Reads entry points, kernels and the model's own names from the IR.

#include "kiln/Dialect/EntryPoint.h"

#include "mlir/IR/Iterators.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "llvm/ADT/SetVector.h"

namespace kiln {

SmallVector<func::FuncOp> getEntryPoints(ModuleOp module) {
  return llvm::filter_to_vector(
      module.getOps<func::FuncOp>(),
      [](func::FuncOp function) { return function.isPublic(); });
}

SmallVector<func::FuncOp> getKernels(ModuleOp module) {
  if (auto kernels = module.lookupSymbol<ModuleOp>(kKernelsModule))
    return llvm::to_vector(kernels.getOps<func::FuncOp>());
  return {};
}

void eraseDeadOps(func::FuncOp function) {
  function.walk<WalkOrder::PostOrder, ReverseIterator>([](Operation *op) {
    if (isOpTriviallyDead(op))
      op->erase();
  });
}

StringRef getDimName(Value tensor, int64_t axis) {
  auto argument = dyn_cast<BlockArgument>(tensor);
  if (!argument || !argument.getOwner()->isEntryBlock())
    return {};
  auto function =
      dyn_cast_if_present<func::FuncOp>(argument.getOwner()->getParentOp());
  if (!function)
    return {};
  auto names =
      function.getArgAttrOfType<ArrayAttr>(argument.getArgNumber(), kDimsAttr);
  return names ? cast<StringAttr>(names[axis]).getValue() : StringRef();
}

SmallVector<StringRef> getNodeNames(Location loc) {
  llvm::SetVector<StringRef> names;
  loc->walk([&](Location part) {
    if (auto named = dyn_cast<NameLoc>(part))
      names.insert(named.getName());
    return WalkResult::advance();
  });
  return llvm::to_vector(names);
}

} // namespace kiln
