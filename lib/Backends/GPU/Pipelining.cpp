// Overlaps the copies of a loop's later steps with the products of this one.
// Each buffer becomes a ring of `stages` slots, which either all threads fill
// with `cp.async`, or one thread with TMA. That may be in a warp of its own.

#include "Boxes.h"
#include "Hoisting.h"
#include "Tiles.h"

#include "kiln/Backends/GPU/GpuTarget.h"
#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Tile/LoopBuilder.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"

namespace kiln {
#define GEN_PASS_DEF_GPUPIPELINELOOPSPASS
#define GEN_PASS_DEF_GPUSPECIALIZEWARPSPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using namespace gpu;

static void setSlots(block::AllocOp buffer, int64_t slots) {
  SmallVector<int64_t> shape(buffer.getType().getShape());
  shape.front() = slots;
  buffer.getBuffer().setType(cast<MemRefType>(buffer.getType().clone(shape)));
}

namespace {
/// A loop whose steps each start copies, wait for them once, and then use them.
/// Where products take a single step there is no loop, and the ring has one
/// slot.
class CopyLoop {
public:
  static std::optional<CopyLoop> match(scf::ForOp loop,
                                       const GpuTarget &target) {
    CopyLoop found(loop, *loop.getBody());
    if (!found.findProducts(loop) || !isZeroInteger(loop.getLowerBound()) ||
        !isOneInteger(loop.getStep()) || found.wait->getParentOp() != loop ||
        !llvm::all_of(found.copies, [&](block::CopyOp copy) {
          return found.servesOneStep(copy);
        }))
      return std::nullopt;
    found.stages = std::min(found.getWantedStages(), found.countRoom(target));
    return found.stages > 1 ? std::optional(found) : std::nullopt;
  }

  /// The only group of copies in `kernel`, if it is in no loop.
  static std::optional<CopyLoop> matchSingleStep(func::FuncOp kernel) {
    block::WaitOp wait;
    kernel.walk([&](block::WaitOp op) { wait = op; });
    if (!wait || wait->getParentOfType<LoopLikeOpInterface>())
      return std::nullopt;
    CopyLoop found(wait, *wait->getBlock());
    return found.findProducts(kernel) ? std::optional(found) : std::nullopt;
  }

  /// One barrier for each step says both that its tiles have arrived and that
  /// the slot to be filled next is free. Every step commits a group of copies,
  /// empty or not, so that the wait can count them.
  void pipeline() {
    if (!collectCopies(loop))
      return;
    // Copies just before the loop join its first group.
    if (auto last = dyn_cast_if_present<block::WaitOp>(loop->getPrevNode());
        last && isa_and_present<block::CommitOp>(last->getPrevNode())) {
      last->getPrevNode()->erase();
      last.erase();
    }
    b.setInsertionPointAfter(loop);
    block::WaitOp::create(b, 0);
    signalBoxes();
    // A product that runs on still reads its slot. Either that slot is left
    // alone for one more step, or a second barrier says that it is free.
    bool overlaps = overlapDots(), hasSpare = overlaps && stages > 3;
    int64_t ahead = stages - (hasSpare ? 2 : 1);
    makeRings();

    b.setInsertionPoint(loop);
    auto prologue =
        scf::ForOp::create(b, getIndex(0), getIndex(ahead), loop.getStep());
    b.setInsertionPointToStart(prologue.getBody());
    fill(prologue.getInductionVar());

    b.setInsertionPointToStart(loop.getBody());
    block::WaitOp::create(b, ahead - 1);
    if (barriers)
      block::ReceiveOp::create(b, barriers, loop.getInductionVar());
    if (overlaps)
      b.setInsertionPoint(loop.getBody()->getTerminator());
    if (overlaps && !hasSpare) {
      block::WaitDotsOp::create(b, 1);
      block::BarrierOp::create(b);
    }
    fill(arith::AddIOp::create(b, loop.getInductionVar(), getIndex(ahead)));
    if (hasSpare)
      block::WaitDotsOp::create(b, 1);
    eraseGroup();
  }

  /// Whether the schedule asks for TMA, and a producer could run this loop on
  /// its own: once, with boxes that the host can describe.
  bool suitsProducer(func::FuncOp kernel) {
    ShapeAnalysis shapes;
    auto hasTensorMap = [&](block::CopyOp copy) {
      auto load = copy.getTile().getDefiningOp<tile::LoadOp>();
      if (!load)
        return false;
      Slice slice = Slice::of(load, shapes);
      return makeWholeTile(slice) && GlobalTile(slice).hasTensorMap();
    };
    for (Operation *op = anchor->getParentOp(); op != kernel;
         op = op->getParentOp())
      if (!isa<scf::IfOp>(op) || !collect(op->getOperand(0), kernel))
        return false;
    return wantsTma() && !kernel->hasAttr(kWarpsAttr) &&
           llvm::all_of(copies, hasTensorMap) && collectCopies(kernel) &&
           llvm::all_of(anchor->getOperands().take_front(3),
                        [&](Value bound) { return collect(bound, kernel); });
  }

  void specialize(func::FuncOp kernel) {
    Block &body = kernel.front();
    b.setInsertionPoint(body.getTerminator());
    allocateBarriers();
    boxes = copies;
    if (loop)
      makeRings();
    auto op = block::SpecializeOp::create(b, barriers);
    IRMapping mapping;
    b.createBlock(&op.getProducer());
    produce(body, mapping);
    Block *consumer = b.createBlock(&op.getConsumer());
    for (Operation &each :
         llvm::make_early_inc_range(body.without_terminator()))
      if (!isa<block::AllocOp, block::SpecializeOp>(each))
        each.moveBefore(consumer, consumer->end());

    if (!loop) {
      b.setInsertionPointAfter(anchor);
      block::ReceiveOp::create(b, barriers, getIndex(0));
      return eraseGroup();
    }
    bool overlaps = overlapDots();
    Value step = loop.getInductionVar();
    b.setInsertionPointToStart(loop.getBody());
    block::ReceiveOp::create(b, barriers, step);
    b.setInsertionPoint(loop.getBody()->getTerminator());
    // A product that runs on still reads its slot.
    if (overlaps) {
      block::WaitDotsOp::create(b, 1);
      enterIfLess(getIndex(0), step);
      step = arith::SubIOp::create(b, step, getIndex(1));
    }
    block::ReleaseOp::create(b, barriers, step);
    eraseGroup();
  }

private:
  CopyLoop(Operation *anchor, Block &body)
      : anchor(anchor), loop(dyn_cast<scf::ForOp>(anchor)),
        b(anchor->getLoc(), anchor), copies(body.getOps<block::CopyOp>()) {}

  /// Returns false unless `scope` has one wait, for all the copies in it.
  bool findProducts(Operation *scope) {
    size_t waits = 0, allCopies = 0;
    scope->walk([&](Operation *op) {
      allCopies += isa<block::CopyOp>(op);
      if (auto dot = dyn_cast<block::DotOp>(op))
        dots.push_back(dot);
      if (auto found = dyn_cast<block::WaitOp>(op); found && ++waits)
        wait = found;
    });
    return waits == 1 && wait.getPending() == 0 && !copies.empty() &&
           allCopies == copies.size();
  }

  /// Whether all that reads the buffer of `copy` comes after the step's wait.
  bool servesOneStep(block::CopyOp copy) {
    auto readsAfterWait = [&](Operation *user) {
      Operation *within = loop.getBody()->findAncestorOpInBlock(*user);
      return user == copy || (isa<block::LoadOp>(user) && within &&
                              wait->isBeforeInBlock(within));
    };
    return copy.getBuffer().getType().getDimSize(0) == 1 &&
           copy->isBeforeInBlock(wait) &&
           llvm::all_of(copy.getBuffer().getUsers(), readsAfterWait);
  }

  int64_t getWantedStages() {
    std::optional<int64_t> own = findCount(loop, tile::kStagesAttr);
    if (!own && !dots.empty())
      return dots.front().getSchedule().stages;
    if (!own)
      own = findCount(loop->getParentOfType<func::FuncOp>(), tile::kStagesAttr);
    return std::min(own.value_or(1), Schedule::kMaxStages);
  }

  /// The slots that fit in shared memory, beside the other buffers that are in
  /// use. A kernel with a schedule has been checked.
  int64_t countRoom(const GpuTarget &target) {
    // For the reductions that layouts have yet to add.
    constexpr int64_t kSpareBytes = 2048;
    auto kernel = loop->getParentOfType<func::FuncOp>();
    if (getSchedule(kernel))
      return INT64_MAX;
    int64_t slotBytes = 0, left = target.sharedBytes - kSpareBytes;
    // Sums whose rows span warps are exchanged on their way to another product.
    for (block::DotOp dot : ArrayRef(dots).drop_back(!dots.empty()))
      if (dot.getSchedule().tile.columns < dot.getType().getDimSize(1))
        left -= getMatrixShape(dot).getBytes();
    DominanceInfo dominance;
    auto isEarlier = [&](Operation *user) {
      return !loop->isAncestor(user) &&
             !dominance.properlyDominates(loop, user);
    };
    auto isLater = [&](Operation *user) {
      return !loop->isAncestor(user) && !isEarlier(user);
    };
    for (block::AllocOp buffer : kernel.getOps<block::AllocOp>()) {
      if (isInRing(buffer))
        slotBytes += getSlotBytes(buffer);
      else if (!llvm::all_of(buffer->getUsers(), isEarlier) &&
               !llvm::all_of(buffer->getUsers(), isLater))
        left -= buffer.getType().getDimSize(0) * getSlotBytes(buffer);
    }
    return left / slotBytes;
  }

  Value getIndex(int64_t value) {
    return arith::ConstantIndexOp::create(b, value);
  }
  void enterIfLess(Value lhs, Value rhs) {
    Value holds = arith::CmpIOp::create(b, arith::CmpIPredicate::slt, lhs, rhs);
    b.setInsertionPointToStart(scf::IfOp::create(b, holds).thenBlock());
  }

  /// Notes the ops within `scope` that compute `value`. Returns false unless
  /// they give the same at any time, for a given step of the loop.
  bool collect(Value value, Operation *scope) {
    auto isKnown = [&](Value part) {
      Operation *owner = part.getParentBlock()->getParentOp();
      return !scope->isAncestor(owner) ||
             (loop && part == loop.getInductionVar()) ||
             (isa<BlockArgument>(part) && isa<func::FuncOp>(owner));
    };
    return collectRepeatable(value, isKnown, needed);
  }

  bool collectCopies(Operation *scope) {
    return llvm::all_of(copies, [&](block::CopyOp copy) {
      return collect(copy.getTile(), scope);
    });
  }

  bool wantsTma() const {
    return !dots.empty() && llvm::all_of(dots, [](block::DotOp dot) {
      return dot.getSchedule().tma;
    });
  }

  void allocateBarriers() {
    barriers = allocateShared(b, b.getI64Type(), {1, 2, Axis::Column, 8},
                              getExchangeLayout(1, 2), kChunkBytes);
    setSlots(barriers, stages);
  }

  /// Leaves the copies that may be boxes to TMA. `b` is after the loop.
  void signalBoxes() {
    if (!wantsTma() || getSchedule(loop->getParentOfType<func::FuncOp>()))
      return;
    boxes = llvm::filter_to_vector(copies, [](block::CopyOp copy) {
      auto buffer = copy.getBuffer().getDefiningOp<block::AllocOp>();
      return mayBeBox(copy.getTile(), getMatrixShape(buffer).inner);
    });
    if (boxes.empty())
      return;
    allocateBarriers();
    if (loop->getParentOfType<LoopLikeOpInterface>())
      block::RewindOp::create(b, barriers, loop.getUpperBound(), boxes.size());
    b.setInsertionPointAfter(barriers);
    block::OpenOp::create(b, barriers, boxes.size());
  }

  void makeRings() {
    for (block::CopyOp copy : copies) {
      auto buffer = copy.getBuffer().getDefiningOp<block::AllocOp>();
      setSlots(buffer, stages);
      buffer.setDeclared(false);
      for (Operation *user : copy.getBuffer().getUsers())
        if (auto load = dyn_cast<block::LoadOp>(user))
          load.getStepMutable().assign(loop.getInductionVar());
    }
  }

  /// Lets each step's `wgmma` run on into the next, if nothing else needs it.
  bool overlapDots() {
    if (dots.size() != 1)
      return false;
    block::DotOp dot = dots.front();
    auto readsRing = [&](Value operand) {
      block::LoadOp load = findSharedLoad(operand);
      return load && isInRing(load.getBuffer());
    };
    OpResult result = getAccumulatedResult(dot, dot.getAccumulator());
    if (!result || result.getOwner() != loop ||
        dot.getSchedule().instruction != Instruction::Wgmma || stages < 3 ||
        !readsRing(dot.getLhs()) || !readsRing(dot.getRhs()))
      return false;
    dot.setAsync(true);
    OpOperand *init = loop.getTiedLoopInit(result);
    b.setInsertionPoint(loop);
    init->set(block::AwaitOp::create(b, init->get()));
    b.setInsertionPointAfter(loop);
    auto finished = block::AwaitOp::create(b, result);
    result.replaceAllUsesExcept(finished, finished);
    return true;
  }

  bool isInRing(Value buffer) const {
    return llvm::any_of(
        copies, [&](block::CopyOp copy) { return copy.getBuffer() == buffer; });
  }

  void cloneCopies(Value step, IRMapping &mapping) {
    if (loop) {
      mapping.map(loop.getInductionVar(), step);
      for (Operation &op : *loop.getBody())
        if (needed.contains(&op))
          b.clone(op, mapping);
    }
    for (block::CopyOp copy : copies)
      block::CopyOp::create(
          b, mapping.lookupOrDefault(copy.getTile()), copy.getBuffer(), step,
          llvm::is_contained(boxes, copy) ? barriers.getBuffer() : nullptr);
  }

  void fill(Value step) {
    {
      OpBuilder::InsertionGuard guard(b);
      enterIfLess(step, loop.getUpperBound());
      IRMapping mapping;
      cloneCopies(step, mapping);
    }
    block::CommitOp::create(b);
  }

  /// Repeats the branches from `block` down to the loop, and its copies.
  void produce(Block &block, IRMapping &mapping) {
    Operation *next = block.findAncestorOpInBlock(*anchor);
    for (Operation &op : llvm::make_range(block.begin(), next->getIterator()))
      if (needed.contains(&op))
        b.clone(op, mapping);
    if (auto branch = dyn_cast<scf::IfOp>(next)) {
      unsigned side =
          branch.getThenRegion().findAncestorOpInRegion(*anchor) ? 0 : 1;
      auto copy =
          scf::IfOp::create(b, mapping.lookupOrDefault(branch.getCondition()),
                            /*withElseRegion=*/side == 1);
      b.setInsertionPointToStart(&copy->getRegion(side).front());
      return produce(branch->getRegion(side).front(), mapping);
    }
    Value step = getIndex(0);
    if (loop) {
      auto steps =
          scf::ForOp::create(b, mapping.lookupOrDefault(loop.getLowerBound()),
                             mapping.lookupOrDefault(loop.getUpperBound()),
                             mapping.lookupOrDefault(loop.getStep()));
      b.setInsertionPointToStart(steps.getBody());
      step = steps.getInductionVar();
    }
    int64_t bytes = 0;
    for (block::CopyOp copy : copies)
      bytes += getMatrixShape(copy.getTile()).getBytes();
    block::AcquireOp::create(b, barriers, step, bytes);
    cloneCopies(step, mapping);
  }

  /// Erases the first copies, with their commits and their wait.
  void eraseGroup() {
    for (Operation &op : llvm::make_early_inc_range(llvm::make_range(
             copies.front()->getIterator(), std::next(wait->getIterator()))))
      if (isa<block::CopyOp, block::CommitOp, block::WaitOp>(op))
        op.erase();
  }

  /// The loop, or else the wait of the single step.
  Operation *anchor;
  scf::ForOp loop;
  ImplicitLocOpBuilder b;
  SmallVector<block::CopyOp> copies;
  /// Those of them that signal `barriers`.
  SmallVector<block::CopyOp> boxes;
  SmallVector<block::DotOp> dots;
  block::WaitOp wait;
  int64_t stages = 1;
  llvm::SetVector<Operation *> needed;
  block::AllocOp barriers;
};

SmallVector<scf::ForOp> listLoops(func::FuncOp kernel) {
  SmallVector<scf::ForOp> loops;
  kernel.walk([&](scf::ForOp loop) { loops.push_back(loop); });
  return loops;
}

/// A kernel has one producer, for the first of its loops that suits it.
LogicalResult specializeWarps(func::FuncOp kernel, ArrayRef<LaunchOp>,
                              const GpuTarget &target) {
  auto specialize = [&](std::optional<CopyLoop> found) {
    if (!found || !found->suitsProducer(kernel))
      return false;
    found->specialize(kernel);
    return true;
  };
  if (llvm::none_of(listLoops(kernel), [&](scf::ForOp loop) {
        return specialize(CopyLoop::match(loop, target));
      }))
    specialize(CopyLoop::matchSingleStep(kernel));
  eraseDeadOps(kernel);
  return success();
}

LogicalResult pipelineLoops(func::FuncOp kernel, ArrayRef<LaunchOp>,
                            const GpuTarget &target) {
  for (scf::ForOp loop : listLoops(kernel))
    if (std::optional<CopyLoop> found = CopyLoop::match(loop, target))
      found->pipeline();
  eraseDeadOps(kernel);
  return success();
}

struct GpuSpecializeWarpsPass
    : impl::GpuSpecializeWarpsPassBase<GpuSpecializeWarpsPass> {
  void runOnOperation() override {
    if (failed(forEachKernel<getTileKernels>(
            getOperation(), getGpuTarget(getOperation()), specializeWarps)))
      signalPassFailure();
  }
};

struct GpuPipelineLoopsPass
    : impl::GpuPipelineLoopsPassBase<GpuPipelineLoopsPass> {
  void runOnOperation() override {
    if (failed(forEachKernel<getTileKernels>(
            getOperation(), getGpuTarget(getOperation()), pipelineLoops)))
      signalPassFailure();
  }
};
} // namespace

} // namespace kiln
