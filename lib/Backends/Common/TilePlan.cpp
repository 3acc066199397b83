// Finds the sinks of each tile, and which tiles are kept.

#include "kiln/Backends/Common/TilePlan.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Iterators.h"

namespace kiln::codegen {

/// A loop of its own carries its tiles whole; only one in a branch is lazy.
static bool canBeLazy(Operation *op) {
  return op->getNumResults() > 0 && tile::isTile(op->getResult(0)) &&
         !isa<scf::ForOp>(op) && tile::isElementwise(op);
}

TilePlan::TilePlan(KernelAnalysis &analysis, Options options)
    : analysis(analysis), options(options) {
  func::FuncOp kernel = analysis.kernel;
  kernel.walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (hasEffect<MemoryEffects::Write>(op))
      writtenBuffers.insert(getAccessedBuffer(op));
    Operation *parent = op->getParentOp();
    if (Operation *owner = owners.lookup(parent))
      owners[op] = owner;
    if (op->getNumRegions() > 0 && !owners.contains(op) && canBeLazy(op))
      owners[op] = op;
  });
  findDemands();
  kernel.walk([&](Block *block) { groupStores(*block); });
  kernel.walk<WalkOrder::PostOrder, ReverseIterator>(
      [&](Operation *op) { decide(op); });
}

const Slice &TilePlan::getSlice(Operation *access) {
  auto found = slices.find(access);
  if (found != slices.end())
    return found->second;
  Slice slice = Slice::of(access, analysis);
  for (Modes &modes : slice.view.axes)
    modes = coalesce(modes);
  return slices[access] = std::move(slice);
}

void TilePlan::walk(Value tile, function_ref<void(Operation *)> visit) const {
  llvm::SetVector<Operation *> found;
  if (Operation *op = tile.getDefiningOp(); op && canBeLazy(op))
    found.insert(op);
  for (size_t i = 0; i < found.size(); ++i)
    found[i]->walk([&](Operation *op) {
      visit(op);
      for (Value operand : op->getOperands())
        if (Operation *source = operand.getDefiningOp();
            source && isLazy(source) && !isa<tile::DotOp>(source))
          found.insert(source);
    });
}

//===----------------------------------------------------------------------===//
// Stores
//===----------------------------------------------------------------------===//

static bool mayWrite(Operation *op) {
  return op
      ->walk([](Operation *nested) {
        return hasEffect<MemoryEffects::Write>(nested) ? WalkResult::interrupt()
                                                       : WalkResult::advance();
      })
      .wasInterrupted();
}

bool TilePlan::canJoin(ArrayRef<tile::StoreOp> group, tile::StoreOp store) {
  const Slice &last = getSlice(group.back()), &next = getSlice(store);
  if (last.shape != next.shape || last.extents != next.extents)
    return false;
  bool isInTheWay = false;
  for (Operation *op = group.back()->getNextNode(); !isInTheWay;
       op = op->getNextNode()) {
    op->walk([&](Operation *nested) {
      Value buffer = getAccessedBuffer(nested);
      isInTheWay |= llvm::any_of(group, [&](tile::StoreOp member) {
        return getAccessedBuffer(member) == buffer;
      });
    });
    if (op == store)
      break;
    // What the earlier stores read would be held through a loop.
    isInTheWay |= mayWrite(op) || isa<scf::ForOp>(op);
  }
  return !isInTheWay;
}

void TilePlan::groupStores(Block &block) {
  SmallVector<SmallVector<tile::StoreOp, 1>> found;
  for (tile::StoreOp store : block.getOps<tile::StoreOp>()) {
    if (found.empty() || !canJoin(found.back(), store))
      found.emplace_back();
    found.back().push_back(store);
  }
  for (ArrayRef<tile::StoreOp> group : found) {
    groups[group.back()].assign(group.begin(), group.end());
    for (tile::StoreOp store : group)
      lastStores[store] = group.back();
  }
}

ArrayRef<tile::StoreOp> TilePlan::getGroup(tile::StoreOp store) const {
  auto found = groups.find(store);
  return found == groups.end() ? ArrayRef<tile::StoreOp>() : found->second;
}

//===----------------------------------------------------------------------===//
// Lazy or kept
//===----------------------------------------------------------------------===//

/// Whether `user`, which is or holds the owner of `use`, takes elements to
/// other positions.
static bool movesElements(OpOperand &use, Operation *user) {
  if (auto dot = dyn_cast<tile::DotOp>(user))
    return &use != &dot.getAccumulatorMutable();
  return tile::getShape(use.get()) != tile::getShape(user->getResult(0)) ||
         user->walk([](tile::TransposeOp) { return WalkResult::interrupt(); })
             .wasInterrupted();
}

void TilePlan::addUse(OpOperand &use, Uses &uses) const {
  uses.isBroadcast |= isa<tile::BroadcastOp>(use.getOwner());
  Operation *user = owners.lookup_or(use.getOwner(), use.getOwner());
  if (canBeLazy(user) || isa<tile::DotOp>(user))
    uses.isMoved |= movesElements(use, user);
  auto further = lazy.find(user);
  if (further == lazy.end()) {
    uses.sinks.insert(lastStores.lookup_or(user, user));
    return;
  }
  uses.sinks.insert_range(further->second.sinks);
  uses.isMoved |= further->second.isMoved;
}

Value TilePlan::findReplaced(Value tile) const {
  Operation *op = tile.getDefiningOp();
  auto loop = dyn_cast<scf::ForOp>(op->getParentOp());
  if (!loop || !llvm::is_contained(loop.getYieldedValues(), tile))
    return nullptr;
  size_t index = llvm::find(loop.getYieldedValues(), tile) -
                 loop.getYieldedValues().begin();
  for (OpOperand &use : loop.getRegionIterArg(index).getUses()) {
    Uses uses;
    addUse(use, uses);
    for (Operation *sink : uses.sinks)
      if (sink == op
              ? uses.isMoved
              : !op->getBlock()->findAncestorOpInBlock(*sink)->isBeforeInBlock(
                    op))
        return nullptr;
  }
  return loop.getResult(index);
}

bool TilePlan::canFuse(tile::DotOp dot, const Uses &uses) const {
  if (!options.fusesDots || uses.sinks.size() != 1 || uses.isMoved)
    return false;
  Operation *sink = uses.sinks.front();
  if (sink->getBlock() != dot->getBlock() || dots.contains(sink))
    return false;
  auto store = dyn_cast<tile::StoreOp>(sink);
  if (!store && !(canBeLazy(sink) && sink->getNumResults() == 1))
    return false;
  return getDemand(dot) ==
         (store ? getExtents(store, analysis) : getDemand(sink->getResult(0)));
}

static bool isCheap(Operation *op) {
  auto isIndices = [](Value value) {
    return getElementTypeOrSelf(value).isIndex();
  };
  return isa<arith::ConstantOp, tile::BroadcastOp, tile::IotaOp, tile::LoadOp,
             tile::TransposeOp>(op) ||
         (OpTrait::hasElementwiseMappableTraits(op) &&
          llvm::all_of(op->getOperands(), isIndices));
}

/// Whether `op` is a load with a few quick `steps` on it, such as `x - mean`
/// under a mask. Storing that and loading it back takes no less.
static bool isNearlyALoad(Operation *op, ShapeAnalysis &shapes, int steps = 3) {
  if (isa_and_present<tile::LoadOp>(op))
    return true;
  if (steps == 0 ||
      !isa_and_present<arith::AddFOp, arith::SubFOp, arith::MulFOp,
                       arith::ExtFOp, arith::SelectOp>(op))
    return false;
  auto varying = llvm::filter_to_vector(op->getOperands(), [&](Value operand) {
    return !getSplat(operand) && !operand.getDefiningOp<arith::ConstantOp>() &&
           !matchPrefix(operand, shapes);
  });
  return varying.size() == 1 &&
         isNearlyALoad(varying[0].getDefiningOp(), shapes, steps - 1);
}

bool TilePlan::isWorthKeeping(Operation *op, const Uses &uses) const {
  auto type = cast<ShapedType>(op->getResult(0).getType());
  bool isLongRow = type.getShape().back() > options.longestKeptRow &&
                   type.getShape().back() == type.getNumElements();
  if (uses.sinks.empty() || (isLongRow && isNearlyALoad(op, analysis)) ||
      (isCheap(op) && !(options.keepsLoads && isa<tile::LoadOp>(op))))
    return false;
  if (uses.sinks.size() > 1 || (uses.isBroadcast && options.keepsBroadcasts))
    return true;
  auto loop = uses.sinks.front()->getParentOfType<LoopLikeOpInterface>();
  return loop && !loop->isAncestor(op);
}

/// A sink may write what it reads, if each element stays in its place.
bool TilePlan::readsWhatChanges(Operation *op, const Uses &uses) {
  auto isSpoilt = [&](Operation *read, Operation *sink, Operation *write) {
    // It may be the end of a lock.
    if (isa<tile::AtomicOp>(write))
      return true;
    return hasEffect<MemoryEffects::Write>(write) &&
           getAccessedBuffer(write) == getAccessedBuffer(read) &&
           !(lastStores.lookup(write) == sink && !uses.isMoved && read == op &&
             sink->getBlock() == op->getBlock() && isa<tile::LoadOp>(read) &&
             getSlice(read).isAt(getSlice(write)));
  };
  bool changes = false;
  op->walk([&](Operation *read) {
    Value buffer = getAccessedBuffer(read);
    if (!buffer || !writtenBuffers.contains(buffer))
      return;
    for (Operation *sink : uses.sinks) {
      Operation *last = op->getBlock()->findAncestorOpInBlock(*sink);
      for (Operation &later : llvm::make_range(std::next(op->getIterator()),
                                               std::next(last->getIterator())))
        later.walk(
            [&](Operation *write) { changes |= isSpoilt(read, sink, write); });
    }
  });
  return changes;
}

void TilePlan::decide(Operation *op) {
  auto dot = dyn_cast<tile::DotOp>(op);
  if (owners.lookup_or(op, op) != op || !(dot || canBeLazy(op)))
    return;
  Uses uses;
  for (OpOperand &use : op->getUses())
    addUse(use, uses);
  if (dot ? !canFuse(dot, uses)
          : isWorthKeeping(op, uses) || readsWhatChanges(op, uses))
    return;
  if (dot)
    dots[uses.sinks.front()] = dot;
  lazy[op] = std::move(uses);
}

} // namespace kiln::codegen
