// Reads layouts and the inputs of sinks from a tile kernel, and builds the ops
// that pass a tile through shared memory.

#include "Tiles.h"
#include "Hoisting.h"
#include "WarpBuilder.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Transforms/RegionUtils.h"

namespace kiln::gpu {

using enum Axis;

SmallVector<Layout, 1> getLayouts(Operation *op) {
  Attribute given = op->getAttr(kLayoutAttr);
  auto list = dyn_cast_if_present<ArrayAttr>(given);
  SmallVector<Layout, 1> layouts;
  for (Attribute entry : list ? list.getValue() : ArrayRef(given))
    if (auto layout = dyn_cast_if_present<block::LayoutAttr>(entry))
      layouts.push_back(layout.getValue());
  return layouts;
}

void setLayouts(Operation *op, ArrayRef<Layout> layouts) {
  auto list = llvm::map_to_vector(layouts, [&](const Layout &layout) {
    return Attribute(block::LayoutAttr::get(op->getContext(), layout));
  });
  if (!list.empty())
    op->setAttr(kLayoutAttr, list.size() == 1
                                 ? list.front()
                                 : ArrayAttr::get(op->getContext(), list));
}

Layout getFoldedLayout(block::FoldOp op, const Layout &source) {
  return source.fold(getSide(op, op.getAxis()), op.getBits());
}

static int64_t getElementBytes(Value value) {
  Type type = getElementTypeOrSelf(value);
  return type.isIndex() ? sizeof(int64_t) : getByteWidth(type);
}

MatrixShape getMatrixShape(Value tile, Axis inner) {
  ArrayRef<int64_t> shape = tile::getShape(tile);
  return {shape.size() > 1 ? shape.front() : 1, shape.back(), inner,
          getElementBytes(tile)};
}

MatrixShape getMatrixShape(block::AllocOp buffer) {
  ArrayRef<int64_t> shape = buffer.getType().getShape();
  bool runsDown = buffer.getLayout().getValue().getRun(Row, Offset) > 1;
  return {shape[1], shape[2], runsDown ? Row : Column, getElementBytes(buffer)};
}

int64_t getSlotBytes(block::AllocOp buffer) {
  return static_cast<int64_t>(
      llvm::alignTo(getMatrixShape(buffer).getBytes(), buffer.getAlignment()));
}

std::pair<Value, bool> skipTranspositions(Value tile) {
  bool swaps = false;
  for (; auto op = tile.getDefiningOp<tile::TransposeOp>(); swaps = !swaps)
    tile = op.getSource();
  return {tile, swaps};
}

block::LoadOp findSharedLoad(Value tile) {
  return skipTranspositions(tile).first.getDefiningOp<block::LoadOp>();
}

MatrixShape getSharedShape(Value tile) {
  MatrixShape shape = getMatrixShape(
      findSharedLoad(tile).getBuffer().getDefiningOp<block::AllocOp>());
  return skipTranspositions(tile).second ? shape.transpose() : shape;
}

Value getYielded(Value tile, Region &side) {
  return side.front().getTerminator()->getOperand(
      cast<OpResult>(tile).getResultNumber());
}

static bool isEverWritten(Value memory) {
  return llvm::any_of(memory.getUsers(), [](Operation *user) {
    return isa<tile::StoreOp, tile::ScatterOp, tile::AtomicOp>(user) ||
           (isa<tile::ViewOp, tile::ReinterpretOp>(user) &&
            isEverWritten(user->getResult(0)));
  });
}

bool isReadOnly(Value buffer) {
  return isa<BlockArgument>(buffer) && !isEverWritten(buffer);
}

bool hasDots(func::FuncOp kernel) {
  return kernel.walk([](block::DotOp) { return WalkResult::interrupt(); })
      .wasInterrupted();
}

std::optional<int64_t> findCount(Operation *op, StringRef name) {
  if (!op->hasAttr(name))
    return std::nullopt;
  auto count = op->getAttrOfType<IntegerAttr>(name);
  return count ? count.getValue().getSExtValue() : 0;
}

OpResult getAccumulatedResult(Operation *dot, Value accumulator) {
  auto before = dyn_cast<BlockArgument>(accumulator);
  if (!before || !before.hasOneUse() || !dot->hasOneUse() ||
      before.getOwner() != dot->getBlock())
    return nullptr;
  auto loop = cast<scf::ForOp>(dot->getParentOp());
  return loop.getTiedLoopYieldedValue(before)->get() == dot->getResult(0)
             ? loop.getTiedLoopResult(before)
             : nullptr;
}

//===----------------------------------------------------------------------===//
// Copies
//===----------------------------------------------------------------------===//

/// By how much the integers of `tile` grow from one to the next along `axis`,
/// if that is plain to see. It only guides a choice, so they may wrap.
static std::optional<int64_t> findGrowth(Value tile, size_t axis) {
  if (!tile::isTile(tile) || tile::getShape(tile)[axis] == 1)
    return 0;
  Operation *op = tile.getDefiningOp();
  if (auto iota = dyn_cast_if_present<tile::IotaOp>(op))
    return iota.getAxis() == axis ? 1 : 0;
  if (isa_and_present<tile::TransposeOp>(op))
    return findGrowth(op->getOperand(0), 1 - axis);
  if (isa_and_present<tile::BroadcastOp, arith::IndexCastOp, arith::ExtSIOp,
                      arith::RemSIOp>(op))
    return findGrowth(op->getOperand(0), axis);
  if (!op || !(OpTrait::hasElementwiseMappableTraits(op) ||
               isa<arith::ConstantOp>(op)))
    return std::nullopt;
  int64_t sum = 0;
  for (Value operand : op->getOperands()) {
    std::optional<int64_t> growth = findGrowth(operand, axis);
    if (!growth)
      return std::nullopt;
    sum += *growth;
  }
  if (sum == 0 || isa<arith::AddIOp>(op) ||
      (isa<arith::MulIOp>(op) &&
       llvm::any_of(op->getOperands(), [](Value factor) {
         return matchPattern(factor, m_One());
       })))
    return sum;
  return std::nullopt;
}

static std::optional<Axis> findContiguousSide(Value tile) {
  auto [source, swaps] = skipTranspositions(tile);
  std::optional<Axis> side;
  if (auto branch = source.getDefiningOp<scf::IfOp>()) {
    if (findContiguousSide(getYielded(source, branch.getElseRegion())))
      side = findContiguousSide(getYielded(source, branch.getThenRegion()));
  } else if (auto gather = source.getDefiningOp<tile::GatherOp>()) {
    Value indices = gather.getIndices();
    side = findGrowth(indices, 0) == 1 && findGrowth(indices, 1) != 1 ? Row
                                                                      : Column;
  } else if (auto load = source.getDefiningOp<tile::LoadOp>()) {
    ShapeAnalysis shapes;
    side = GlobalTile(Slice::of(load, shapes)).shape.inner;
  }
  return side && swaps ? getOther(*side) : side;
}

std::optional<Axis> findCopiedSide(Value tile, Operation *op) {
  Type type = getElementTypeOrSelf(tile);
  if (tile::getShape(tile).size() != 2 || type.isInteger(1) ||
      !canRepeatBefore(tile, op))
    return std::nullopt;
  std::optional<Axis> side = findContiguousSide(tile);
  return side && getMatrixShape(tile, *side).hasChunks() ? side : std::nullopt;
}

//===----------------------------------------------------------------------===//
// Inputs
//===----------------------------------------------------------------------===//

bool isElementwiseTile(Operation *op) {
  return op->getNumResults() > 0 && tile::isTile(op->getResult(0)) &&
         !isa<scf::ForOp>(op) && tile::isElementwise(op);
}

SmallVector<OpOperand *> getTileUses(const TilePlan &plan, Operation *op) {
  SmallVector<OpOperand *> uses;
  auto add = [&](OpOperand *use) {
    if (tile::isTile(use->get()))
      uses.push_back(use);
  };
  auto addOperands = [&](Operation *user) {
    for (OpOperand &use : user->getOpOperands())
      add(&use);
  };
  if (auto store = dyn_cast<tile::StoreOp>(op))
    llvm::for_each(plan.getGroup(store), addOperands);
  else
    addOperands(op);
  if (op->getNumRegions() > 0 && isElementwiseTile(op))
    visitUsedValuesDefinedAbove(op->getRegions(), add);
  return uses;
}

Inputs::Inputs(const TilePlan &plan, ArrayRef<OpOperand *> uses,
               Operation *sink) {
  bool isMoved = sink && isElementwiseTile(sink) && visit(sink);
  follow(plan, llvm::map_to_vector(uses, [&](OpOperand *use) {
           return std::pair(use->get(), isMoved);
         }));
}

Inputs::Inputs(const TilePlan &plan, Value tile) {
  follow(plan, {{tile, false}});
}

bool Inputs::visit(Operation *op) {
  bool transposes = false;
  op->walk([&](Operation *nested) {
    transposes |= isa<tile::TransposeOp>(nested);
    if (Value buffer = getAccessedBuffer(nested))
      buffers.insert(buffer);
  });
  return transposes;
}

void Inputs::follow(const TilePlan &plan,
                    SmallVector<std::pair<Value, bool>> tiles) {
  std::array<DenseSet<Value>, 2> seen;
  while (!tiles.empty()) {
    auto [tile, isMoved] = tiles.pop_back_val();
    if (!seen[isMoved].insert(tile).second)
      continue;
    Operation *op = tile.getDefiningOp();
    if (auto load = dyn_cast_if_present<block::LoadOp>(op)) {
      buffers.insert(load.getBuffer());
    } else if (!op || !plan.isLazy(op)) {
      registers[tile] |= isMoved;
    } else {
      isMoved |= visit(op);
      for (OpOperand *use : getTileUses(plan, op))
        tiles.emplace_back(use->get(), isMoved);
    }
  }
}

//===----------------------------------------------------------------------===//
// Building
//===----------------------------------------------------------------------===//

void moveAfter(OpBuilder &b, Value tile) {
  b.setInsertionPointAfterValue(tile);
  for (Block::iterator next = b.getInsertionPoint();
       next != b.getBlock()->end() &&
       isa<block::WaitOp, block::AwaitOp, block::RewindOp>(*next) &&
       !llvm::is_contained(next->getOperands(), tile);)
    b.setInsertionPoint(b.getBlock(), ++next);
}

block::AllocOp allocateShared(ImplicitLocOpBuilder &b, Type elementType,
                              const MatrixShape &shape, const Layout &layout,
                              int64_t alignment) {
  OpBuilder::InsertionGuard guard(b);
  Block &entry =
      b.getBlock()->getParent()->getParentOfType<func::FuncOp>().front();
  b.setInsertionPoint(
      &*llvm::find_if_not(entry, llvm::IsaPred<block::AllocOp>));
  return block::AllocOp::create(
      b, MemRefType::get({1, shape.rows, shape.columns}, elementType),
      block::LayoutAttr::get(b.getContext(), layout), alignment, IntegerAttr());
}

Value loadShared(ImplicitLocOpBuilder &b, block::AllocOp buffer, Type type,
                 Point origin) {
  return block::LoadOp::create(b, type, buffer,
                               arith::ConstantIndexOp::create(b, 0),
                               ArrayRef<int64_t>{origin[Row], origin[Column]});
}

static block::AllocOp storeShared(ImplicitLocOpBuilder &b, Value tile,
                                  const Layout &offsets, int64_t alignment,
                                  ArrayRef<Layout> threads) {
  block::AllocOp buffer = allocateShared(
      b, getElementTypeOrSelf(tile), getMatrixShape(tile), offsets, alignment);
  setLayouts(block::StoreOp::create(b, tile, buffer, Value()), threads);
  block::BarrierOp::create(b);
  return buffer;
}

Value passThroughShared(ImplicitLocOpBuilder &b, Value tile,
                        const Layout &offsets, ArrayRef<Layout> threads) {
  return loadShared(b, storeShared(b, tile, offsets, kTileAlignment, threads),
                    tile.getType());
}

Value combineInShared(ImplicitLocOpBuilder &b, vector::CombiningKind kind,
                      Value parts, size_t axis, RankedTensorType type) {
  MatrixShape shape = getMatrixShape(parts);
  block::AllocOp buffer = storeShared(
      b, parts, getExchangeLayout(shape.rows, shape.columns), kChunkBytes, {});
  Axis side = getSide(parts, axis);
  Value total;
  for (int64_t first = 0; first < shape.getSize(side);
       first += type.getDimSize(axis)) {
    Value part = loadShared(b, buffer, type, {side, first});
    total = total ? vector::makeArithReduction(b, b.getLoc(), kind, total, part)
                  : part;
  }
  return total;
}

Value createSplat(ImplicitLocOpBuilder &b, Type tile, TypedAttr number) {
  return arith::ConstantOp::create(
      b, DenseElementsAttr::get(cast<ShapedType>(tile), Attribute(number)));
}

Value keepFirst(ImplicitLocOpBuilder &b, Value tile, size_t axis, Value count,
                TypedAttr rest) {
  Type indices = cast<ShapedType>(tile.getType()).clone(b.getIndexType());
  Value index = tile::IotaOp::create(b, indices, axis);
  Value counts =
      arith::CmpIOp::create(b, arith::CmpIPredicate::slt, index,
                            tile::BroadcastOp::create(b, indices, count));
  return arith::SelectOp::create(b, counts, tile,
                                 createSplat(b, tile.getType(), rest));
}

} // namespace kiln::gpu
