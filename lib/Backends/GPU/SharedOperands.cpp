// Places the copies and stores of operands, and gathers copies into groups.

#include "SharedOperands.h"
#include "Hoisting.h"
#include "WarpBuilder.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace kiln::gpu {

bool isWithinBuffer(const View &view, ShapeAnalysis &shapes) {
  Dim last = view.offset;
  for (const Modes &modes : view.axes)
    for (const Mode &mode : modes) {
      if (!Dim(0).isAtMost(mode.stride))
        return false;
      last = last + (mode.size - 1) * mode.stride;
    }
  return (last + 1).isAtMost(Dim::product(shapes.getShape(view.buffer)));
}

static bool hasLoopBetween(Operation *first, Operation *last) {
  return llvm::any_of(
      llvm::make_range(first->getIterator(), last->getIterator()),
      llvm::IsaPred<LoopLikeOpInterface>);
}

/// The copy joins an earlier group, if it can and if that stays within
/// `groupBytes`. It does not pass a loop, whose ring needs the room.
/// A loop whose copies are one group can be pipelined.
block::CopyOp SharedOperands::copyBefore(Operation *anchor, Value tile,
                                         Axis inner, int64_t groupBytes) {
  OpBuilder::InsertionGuard guard(b);
  MatrixShape shape = getMatrixShape(tile, inner);
  block::AllocOp buffer =
      allocateShared(b, getElementTypeOrSelf(tile), shape,
                     getSharedLayout(shape), kTileAlignment);
  Group &group = groups[anchor->getBlock()];
  if (!group.commit || hasLoopBetween(group.commit, anchor) ||
      !canRepeatBefore(tile, group.commit) ||
      group.bytes + shape.getBytes() > groupBytes) {
    b.setInsertionPoint(anchor);
    group = {block::CommitOp::create(b)};
    block::WaitOp::create(b, 0);
  }
  group.bytes += shape.getBytes();
  b.setInsertionPoint(group.commit);
  Value source = repeat(b, tile);
  return block::CopyOp::create(b, source, buffer, b.materialize(0), Value());
}

static Value loadCopied(ImplicitLocOpBuilder &b, block::CopyOp copy) {
  return loadShared(b, copy.getBuffer().getDefiningOp<block::AllocOp>(),
                    copy.getTile().getType());
}

Value SharedOperands::copy(const Slice &slice, tile::DotOp dot) {
  Value tile = b.load(slice);
  Operation *anchor = dot;
  while (isa<scf::ForOp>(anchor->getParentOp()) &&
         canRepeatBefore(tile, anchor->getParentOp()))
    anchor = anchor->getParentOp();
  return loadCopied(b, copyBefore(anchor, tile, GlobalTile(slice).shape.inner,
                                  target.sharedBytes));
}

/// Whether `tile` can be read just before `op`, though `op` might not.
static bool canReadBefore(Value tile, Operation *op, ShapeAnalysis &shapes) {
  if (isa<func::FuncOp>(op) || !canRepeatBefore(tile, op))
    return false;
  if (!op->isAncestor(tile.getDefiningOp()))
    return true;
  auto load = tile.getDefiningOp<tile::LoadOp>();
  return load && isa<scf::ForOp>(op) && !load.getMask() &&
         load.getStaticExtents().empty() &&
         isWithinBuffer(View::of(load.getView(), shapes), shapes);
}

Value SharedOperands::findOrCopy(Value tile, tile::DotOp dot) {
  if (findSharedLoad(tile))
    return tile;
  auto [source, swaps] = skipTranspositions(tile);
  block::CopyOp &copy = copies[source];
  if (!copy || !DominanceInfo().properlyDominates(copy, dot)) {
    std::optional<Axis> inner = findCopiedSide(source, dot);
    if (!inner)
      return nullptr;
    Operation *anchor = dot;
    while (canReadBefore(source, anchor->getParentOp(), b.analysis))
      anchor = anchor->getParentOp();
    copy = copyBefore(anchor, source, *inner, target.sharedBytes / 2);
  }
  Value loaded = loadCopied(b, copy);
  return swaps ? b.transpose(loaded) : loaded;
}

Value SharedOperands::store(Value tile, Axis inner) {
  MatrixShape shape = getMatrixShape(tile, inner);
  // The left operand may well be the accumulator of another product.
  bool isExchanged =
      inner == Axis::Column && shape.elementBytes == sizeof(float);
  block::AllocOp buffer =
      allocateShared(b, getElementTypeOrSelf(tile), shape,
                     isExchanged ? getExchangeLayout(shape.rows, shape.columns)
                                 : getSharedLayout(shape),
                     kTileAlignment);
  {
    OpBuilder::InsertionGuard guard(b);
    Value hoisted = hoist(b, tile);
    block::StoreOp::create(b, hoisted, buffer, Value());
    block::BarrierOp::create(b);
  }
  return loadShared(b, buffer, tile.getType());
}

} // namespace kiln::gpu
