// Spells what a kernel's author has asked for in the ops of the block dialect:
//
//   tile.alloc shared     ->  block.alloc declared
//   tile.store async      ->  block.copy; block.commit
//   tile.wait             ->  block.wait
//   tile.arrange          ->  block.keep, with a layout

#include "Hoisting.h"
#include "Tiles.h"
#include "WarpBuilder.h"

#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Linalg/Launches.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"

namespace kiln {
#define GEN_PASS_DEF_GPULOWERCONTROLSPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using namespace gpu;

//===----------------------------------------------------------------------===//
// Shared buffers
//===----------------------------------------------------------------------===//

static Value getAccessedTile(Operation *access) {
  return isa<tile::LoadOp>(access) ? access->getResult(0)
                                   : access->getOperand(0);
}

/// The `[slots, rows, columns]` of a buffer, if `access` is to a whole slot.
static MemRefType findSlots(Operation *access, ShapeAnalysis &shapes) {
  if (!isa<tile::LoadOp, tile::StoreOp>(access))
    return nullptr;
  Slice slice = Slice::of(access, shapes);
  if (slice.shape.size() != 2 || slice.origin.size() != 3 || slice.mask ||
      !llvm::all_of(slice.shape, llvm::isPowerOf2_64))
    return nullptr;
  int64_t rows = slice.shape[0], columns = slice.shape[1];
  int64_t slots = getSize(slice.view.axes[0]).getConstant().value_or(0);
  SmallVector<Modes, 3> dense{
      {{slots, rows * columns}}, {{rows, columns}}, {{columns, 1}}};
  if (slots < 1 || slice.view.axes != dense || slice.view.offset != 0 ||
      slice.origin[1] != 0 || slice.origin[2] != 0 ||
      slice.extents != Shape{rows, columns})
    return nullptr;
  return MemRefType::get({slots, rows, columns}, slice.view.elementType);
}

static bool isWrittenBefore(Operation *user, tile::LoadOp load) {
  Operation *last = load->getBlock()->findAncestorOpInBlock(*user);
  bool isWritten = false;
  for (Operation &op :
       llvm::make_range(load->getIterator(), std::next(last->getIterator())))
    op.walk([&](tile::StoreOp store) {
      isWritten |= getAccessedBuffer(store) == getAccessedBuffer(load);
    });
  return isWritten;
}

/// Shared memory is read where its tile is used, by when it may have changed.
/// So `tile`, which is `load` or a form of it, goes to registers at once.
static void keepForUsers(Value tile, tile::LoadOp load) {
  Value kept;
  for (OpOperand *use :
       llvm::to_vector(llvm::make_pointer_range(tile.getUses()))) {
    Operation *user = use->getOwner();
    if (isa<tile::TransposeOp, arith::ExtFOp, arith::ExtSIOp, arith::ExtUIOp>(
            user)) {
      user->moveAfter(tile.getDefiningOp());
      keepForUsers(user->getResult(0), load);
    } else if (!isa<tile::DotOp>(user) || isWrittenBefore(user, load)) {
      ImplicitLocOpBuilder b(load.getLoc(),
                             tile.getDefiningOp()->getNextNode());
      kept = kept ? kept : block::KeepOp::create(b, tile);
      use->set(kept);
    }
  }
}

static void lowerAccess(Operation *access, block::AllocOp buffer) {
  ImplicitLocOpBuilder b(access->getLoc(), access);
  Value tile = getAccessedTile(access);
  Value slot =
      getValueOrCreateConstantIndexOp(b, b.getLoc(), getOrigin(access).front());
  if (auto store = dyn_cast<tile::StoreOp>(access)) {
    if (store.getAsync() && getMatrixShape(buffer).hasChunks() &&
        findCopiedSide(tile, store)) {
      block::CopyOp::create(b, repeat(b, tile), buffer, slot, Value());
    } else {
      block::StoreOp::create(b, tile, buffer, slot);
      block::BarrierOp::create(b);
    }
    if (store.getAsync())
      block::CommitOp::create(b);
  } else {
    tile.replaceAllUsesWith(block::LoadOp::create(
        b, tile.getType(), buffer, slot, ArrayRef<int64_t>{0, 0}));
  }
  access->erase();
}

static LogicalResult lowerBuffer(tile::AllocOp alloc, func::FuncOp kernel) {
  // In the order of the kernel.
  SmallVector<Operation *> accesses;
  kernel.walk([&](Operation *op) {
    if (getAccessedBuffer(op) == alloc.getBuffer() ||
        (!isa<tile::ViewOp>(op) &&
         llvm::is_contained(op->getOperands(), alloc.getBuffer())))
      accesses.push_back(op);
  });
  if (accesses.empty())
    return success();
  ShapeAnalysis shapes;
  MemRefType type = findSlots(accesses.front(), shapes);
  for (Operation *access : accesses)
    if (!type || findSlots(access, shapes) != type)
      return emitError(access->getLoc(),
                       "on a GPU, every access to a shared buffer must be to a "
                       "whole matrix, of one dense [slots, rows, columns]");

  ImplicitLocOpBuilder b(alloc.getLoc(), alloc);
  MatrixShape shape = getMatrixShape(getAccessedTile(accesses.front()));
  block::AllocOp buffer = allocateShared(
      b, type.getElementType(), shape, getSharedLayout(shape), kTileAlignment);
  buffer.getBuffer().setType(type);
  buffer.setDeclared(true);
  // A copy that nothing waits for must end before its memory is used again.
  if (llvm::any_of(accesses, isAsyncStore)) {
    b.setInsertionPointAfter(
        kernel.front().findAncestorOpInBlock(*accesses.back()));
    block::WaitOp::create(b, 0);
  }
  for (Operation *access : accesses)
    if (auto load = dyn_cast<tile::LoadOp>(access))
      keepForUsers(load, load);
  for (Operation *access : accesses)
    lowerAccess(access, buffer);
  return success();
}

//===----------------------------------------------------------------------===//
// Layouts
//===----------------------------------------------------------------------===//

/// Threads beyond the tile repeat the others.
static Layout getArrangedLayout(tile::ArrangeOp op) {
  SmallVector<int64_t, 2> left(tile::getShape(op));
  Layout layout;
  auto deal = [&](Axis from, SmallVector<int64_t, 2> counts) {
    for (size_t axis : {1, 0}) {
      int64_t taken = std::min(counts[axis], left[axis]);
      left[axis] /= taken;
      layout = layout * Layout::identity(from, taken, getSide(op, axis));
      if (from != Axis::Register)
        layout = layout * Layout::broadcast(from, counts[axis] / taken);
    }
  };
  deal(Axis::Register, llvm::to_vector<2>(op.getElements()));
  deal(Axis::Lane, llvm::to_vector<2>(op.getLanes()));
  deal(Axis::Warp, llvm::to_vector<2>(op.getWarps()));
  deal(Axis::Register, left);
  return layout;
}

static LogicalResult lowerArrange(tile::ArrangeOp op, int64_t lanes,
                                  std::optional<int64_t> warps) {
  auto refuse = [&] { return emitError(op.getLoc(), "on a GPU, "); };
  if (!llvm::all_of(tile::getShape(op), llvm::isPowerOf2_64))
    return refuse() << "the sizes of a tile are powers of two";
  if (int64_t count = llvm::product_of(op.getLanes()); count != lanes)
    return refuse() << "a warp has " << lanes << " lanes, but this layout has "
                    << count;
  if (int64_t count = llvm::product_of(op.getWarps()); warps && count != warps)
    return refuse() << "this kernel has " << *warps
                    << " warps, but this layout has " << count;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  auto kept = block::KeepOp::create(b, op.getSource());
  setLayouts(kept, getArrangedLayout(op));
  op->replaceAllUsesWith(kept);
  op.erase();
  return success();
}

static LogicalResult lowerControls(func::FuncOp kernel, ArrayRef<LaunchOp>,
                                   const GpuTarget &target) {
  SmallVector<tile::AllocOp> buffers;
  WalkResult walk = kernel.walk([&](Operation *op) -> WalkResult {
    if (auto arrange = dyn_cast<tile::ArrangeOp>(op))
      return lowerArrange(arrange, target.warpLanes,
                          findCount(kernel, kWarpsAttr));
    if (auto alloc = dyn_cast<tile::AllocOp>(op); alloc && alloc.getShared())
      buffers.push_back(alloc);
    return success();
  });
  if (walk.wasInterrupted())
    return failure();
  for (tile::AllocOp alloc : buffers)
    if (failed(lowerBuffer(alloc, kernel)))
      return failure();

  // Any other store ends at once, but counts among those that are waited for.
  kernel.walk([&](Operation *op) {
    ImplicitLocOpBuilder b(op->getLoc(), op);
    if (isAsyncStore(op)) {
      cast<tile::StoreOp>(op).setAsync(false);
      block::CommitOp::create(b);
    } else if (auto wait = dyn_cast<tile::WaitOp>(op)) {
      block::WaitOp::create(b, wait.getPending());
      wait.erase();
    }
  });
  if (!buffers.empty())
    eraseDeadOps(kernel);
  return success();
}

namespace {
struct GpuLowerControlsPass
    : impl::GpuLowerControlsPassBase<GpuLowerControlsPass> {
  void runOnOperation() override {
    if (failed(forEachKernel<getTileKernels>(
            getOperation(), getGpuTarget(getOperation()), lowerControls)))
      signalPassFailure();
  }
};
} // namespace

} // namespace kiln
