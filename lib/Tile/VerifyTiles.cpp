// Refuses a tile kernel that no target could lower, or that its launches do not
// fit. Those that Kiln writes always pass; one written by hand may not.

#include "kiln/Linalg/KernelSignature.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Tile/Passes.h"
#include "kiln/Tile/Slices.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln {
#define GEN_PASS_DEF_VERIFYTILESPASS
#include "kiln/Tile/Passes.h.inc"

using namespace codegen;

static LogicalResult verifyLaunch(func::FuncOp kernel, LaunchOp launch) {
  SmallVector<Type> types;
  for (Value value :
       llvm::concat<Value>(launch.getArguments(), launch.getResults())) {
    auto tensor = dyn_cast<RankedTensorType>(value.getType());
    types.push_back(tensor ? getBufferType(tensor) : value.getType());
  }
  types.push_back(IndexType::get(kernel.getContext()));
  auto wanted = FunctionType::get(kernel.getContext(), types, {});
  if (kernel.getFunctionType() != wanted || kernel.isExternal())
    return emitError(launch.getLoc(), "for this launch, tile kernel '")
           << kernel.getName() << "' must have a body and the type " << wanted;

  ArrayRef<BlockArgument> operands =
      kernel.getArguments()
          .take_front(launch.getArguments().size())
          .drop_front(countUpdated(launch));
  WalkResult walk = kernel.walk([&](Operation *store) -> WalkResult {
    if (isa<tile::StoreOp, tile::ScatterOp, tile::AtomicOp>(store) &&
        llvm::is_contained(operands, getAccessedBuffer(store)))
      return emitError(store->getLoc(),
                       "a kernel cannot write to its operands");
    return success();
  });
  return failure(walk.wasInterrupted());
}

static bool isScalarOrTile(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  if (tensor && (!tensor.hasStaticShape() || tensor.getRank() == 0 ||
                 tensor.getNumElements() == 0))
    return false;
  return (tensor ? tensor.getElementType() : type)
      .isSignlessIntOrIndexOrFloat();
}

static bool isInside(tensor::ExtractOp extract) {
  return llvm::all_of_zip(
      extract.getIndices(), tile::getShape(extract.getTensor()),
      [](Value index, int64_t size) {
        int64_t known = getConstantIntValue(index).value_or(0);
        return known >= 0 && known < size;
      });
}

/// Why `op` cannot be in a tile kernel; empty if it can.
static StringRef findFault(Operation *op, ShapeAnalysis &shapes) {
  if (auto alloc = dyn_cast<tile::AllocOp>(op))
    return dependsOnlyOnSizes(shapes.getIndex(alloc.getCount()))
               ? ""
               : "must have a size that follows from those of the arguments";
  if (isa<tile::ViewOp, tile::ReinterpretOp>(op))
    return "";
  if (!llvm::all_of(op->getResultTypes(), isScalarOrTile))
    return "must give scalars, or tiles of a static shape";
  if (auto loop = dyn_cast<scf::ForOp>(op))
    return loop.getStep().getType().isIndex() &&
                   getConstantIntValue(loop.getStep()).value_or(0) > 0
               ? ""
               : "must count an index, in positive constant steps";
  if (isa<scf::WhileOp>(op))
    return llvm::none_of(op->getOperands(), tile::isTile) &&
                   llvm::none_of(op->getResults(), tile::isTile)
               ? ""
               : "can only carry scalars";
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return tile::isTile(constant) &&
                   !isa<SplatElementsAttr>(constant.getValue())
               ? "must repeat one value"
               : "";
  if (auto extract = dyn_cast<tensor::ExtractOp>(op))
    return isInside(extract) ? "" : "must stay within its tile";
  if (auto dim = dyn_cast<memref::DimOp>(op))
    return isa<BlockArgument>(dim.getSource()) && dim.getConstantIndex()
               ? ""
               : "must name a constant axis of an argument";
  if (isa<tile::TileDialect>(op->getDialect()) ||
      OpTrait::hasElementwiseMappableTraits(op) ||
      isa<func::ReturnOp, scf::ConditionOp, scf::IfOp, scf::YieldOp>(op))
    return "";
  return "cannot be in a tile kernel";
}

static LogicalResult verifyBody(func::FuncOp kernel) {
  ShapeAnalysis shapes;
  WalkResult walk = kernel.getBody().walk<WalkOrder::PreOrder>(
      [&](Operation *op) -> WalkResult {
        if (StringRef fault = findFault(op, shapes); !fault.empty())
          return emitError(op->getLoc()) << op->getName() << " " << fault;
        return success();
      });
  return failure(walk.wasInterrupted());
}

namespace {
struct VerifyTilesPass : impl::VerifyTilesPassBase<VerifyTilesPass> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    auto launches = findLaunches(getOperation());
    for (func::FuncOp kernel : getTileKernels(getOperation())) {
      ArrayRef<LaunchOp> callers = launches[kernel.getNameAttr()];
      if (callers.empty()) {
        emitError(kernel.getLoc(), "nothing launches tile kernel '")
            << kernel.getName() << "'";
        signalPassFailure();
      } else if (llvm::any_of(callers,
                              [&](LaunchOp launch) {
                                return failed(verifyLaunch(kernel, launch));
                              }) ||
                 failed(verifyBody(kernel))) {
        signalPassFailure();
      }
    }
  }
};
} // namespace

} // namespace kiln
