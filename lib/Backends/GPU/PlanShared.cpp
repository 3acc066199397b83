// Lays a kernel's buffers out in shared memory, and adds the barriers that keep
// one thread from overwriting what another has yet to read.

#include "KernelAttributes.h"
#include "Tiles.h"
#include "WarpBuilder.h"

#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Linalg/Launches.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace kiln {
#define GEN_PASS_DEF_GPUPLACEBARRIERSPASS
#define GEN_PASS_DEF_GPUPLANSHAREDPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using namespace gpu;

namespace {
/// The buffers, shared or global, that some ops touch.
struct Accesses {
  /// Those of `op` as one step of its kernel. A tile is read by its sink.
  static Accesses of(const TilePlan &plan, Operation *op) {
    Accesses found;
    if (plan.isLazy(op))
      return found;
    found.reads = Inputs(plan, getTileUses(plan, op), op).buffers;
    llvm::TypeSwitch<Operation *>(op)
        .Case<block::StoreOp, block::CopyOp, tile::ScatterOp, tile::AtomicOp>(
            [&](auto write) { found.writes.insert(write.getBuffer()); })
        .Case([&](tile::StoreOp last) {
          for (tile::StoreOp store : plan.getGroup(last))
            found.writes.insert(getAccessedBuffer(store));
        });
    return found;
  }

  void add(const Accesses &other) {
    reads.insert_range(other.reads);
    writes.insert_range(other.writes);
  }

  llvm::SmallSetVector<Value, 4> reads, writes;
};

/// Some bytes, or some steps of a kernel.
struct Interval {
  bool overlaps(const Interval &other) const {
    return begin < other.end && other.begin < end;
  }
  bool holds(const Interval &other) const {
    return begin <= other.begin && other.end <= end;
  }
  void include(const Interval &other) {
    *this = begin == end ? other
                         : Interval{std::min(begin, other.begin),
                                    std::max(end, other.end)};
  }

  int64_t begin = 0, end = 0;
};
} // namespace

static int64_t getAllBytes(block::AllocOp buffer) {
  return buffer.getType().getDimSize(0) * getSlotBytes(buffer);
}

static bool isDeclared(Value buffer) {
  auto alloc = buffer.getDefiningOp<block::AllocOp>();
  return alloc && alloc.getDeclared();
}

static Interval getPlace(block::AllocOp buffer) {
  auto begin = static_cast<int64_t>(buffer.getOffset().value_or(0));
  return {begin, begin + getAllBytes(buffer)};
}

//===----------------------------------------------------------------------===//
// Places
//===----------------------------------------------------------------------===//

/// The steps from the first access to each buffer to the last, and all of each
/// loop that they reach into. A declared buffer lasts through those around it.
static DenseMap<Value, Interval> findLifetimes(func::FuncOp kernel) {
  KernelAnalysis analysis(kernel);
  TilePlan plan(analysis, kPlanOptions);
  DenseMap<Value, Interval> lifetimes;
  SmallVector<Interval> loops;
  int64_t now = 0;
  auto visit = [&](auto &self, Operation *op) -> void {
    int64_t begin = now++;
    Accesses accesses = Accesses::of(plan, op);
    for (Value buffer :
         llvm::concat<const Value>(accesses.reads, accesses.writes))
      lifetimes[buffer].include({begin, now});
    if (isElementwiseTile(op))
      return;
    for (Region &region : op->getRegions())
      for (Operation &nested : region.getOps())
        self(self, &nested);
    if (isa<LoopLikeOpInterface>(op))
      loops.push_back({begin, now});
  };
  visit(visit, kernel);
  for (auto &[buffer, lifetime] : lifetimes)
    for (const Interval &loop : loops)
      if (loop.overlaps(lifetime) &&
          (!loop.holds(lifetime) || isDeclared(buffer)))
        lifetime.include(loop);
  return lifetimes;
}

/// Gives each buffer in turn the first place that is free while it lives.
/// Returns the one that ends last.
static block::AllocOp placeInTurn(ArrayRef<block::AllocOp> buffers,
                                  const DenseMap<Value, Interval> &lifetimes) {
  SmallVector<block::AllocOp> placed;
  for (block::AllocOp buffer : buffers) {
    buffer.setOffset(0);
    for (block::AllocOp other : placed)
      if (lifetimes.lookup(other).overlaps(lifetimes.lookup(buffer)) &&
          getPlace(other).overlaps(getPlace(buffer)))
        buffer.setOffset(
            llvm::alignTo(getPlace(other).end, buffer.getAlignment()));
    placed.insert(llvm::partition_point(placed,
                                        [&](block::AllocOp other) {
                                          return getPlace(other).begin <=
                                                 getPlace(buffer).begin;
                                        }),
                  buffer);
  }
  return *llvm::max_element(placed, [](block::AllocOp lhs, block::AllocOp rhs) {
    return getPlace(lhs).end < getPlace(rhs).end;
  });
}

/// Buffers go in the order of their first use, or if that leaves too many gaps,
/// with those that live longest first. Those that are not aligned as tiles are
/// small, and keep their places: sharing one would cost a barrier.
static LogicalResult planShared(func::FuncOp kernel, ArrayRef<LaunchOp>,
                                const GpuTarget &target) {
  auto buffers = llvm::to_vector(kernel.getOps<block::AllocOp>());
  if (buffers.empty())
    return success();
  DenseMap<Value, Interval> lifetimes = findLifetimes(kernel);
  for (block::AllocOp buffer : buffers)
    if (buffer.getAlignment() < kTileAlignment)
      lifetimes[buffer] = {0, INT64_MAX};
  auto placeBy = [&](function_ref<int64_t(Interval)> rank) {
    llvm::sort(buffers, [&](block::AllocOp lhs, block::AllocOp rhs) {
      int64_t first = rank(lifetimes.lookup(lhs));
      int64_t second = rank(lifetimes.lookup(rhs));
      return first != second ? first < second : lhs->isBeforeInBlock(rhs);
    });
    return placeInTurn(buffers, lifetimes);
  };
  block::AllocOp last = placeBy([](Interval life) { return life.begin; });
  if (getPlace(last).end > target.sharedBytes)
    last = placeBy([](Interval life) { return life.begin - life.end; });

  int64_t bytes = getPlace(last).end;
  if (bytes > target.sharedBytes)
    return emitError(last.getLoc(), "with the tiles of this line, a block ")
           << "needs " << bytes << " bytes of shared memory, but "
           << target.name << " has " << target.sharedBytes
           << "; use smaller tiles or fewer stages";
  kernel->setAttr(kSharedBytesAttr, Builder(kernel).getI64IntegerAttr(bytes));
  return success();
}

//===----------------------------------------------------------------------===//
// Barriers
//===----------------------------------------------------------------------===//

namespace {
/// Whoever writes shared memory has put a barrier between that and the reads,
/// and a ring looks after its own slots. Every other hazard is found here.
class BarrierPlacer {
public:
  explicit BarrierPlacer(func::FuncOp kernel)
      : analysis(kernel), plan(analysis, kPlanOptions),
        writesOnce(getSchedule(kernel) != nullptr) {}

  /// `pending` is what has happened since the last barrier.
  void visit(Region &region, Accesses &pending) {
    for (Operation &op : region.getOps()) {
      std::optional<Accesses> whole = findDisjoint(&op);
      Accesses own = whole ? *whole : Accesses::of(plan, &op);
      bool isSafe =
          !conflicts(pending, own) &&
          !(isLock(&op) && !(pending.reads.empty() && pending.writes.empty()));
      if (!isSafe) {
        OpBuilder b(&op);
        block::BarrierOp::create(b, op.getLoc());
      }
      if (!isSafe || isa<block::BarrierOp, block::WaitOp>(op))
        pending = {};
      own.writes.remove_if(isShared);
      pending.add(own);
      if (whole || isElementwiseTile(&op))
        continue;

      // Any region may be skipped, and that of a loop may follow itself.
      Accesses before = pending;
      bool isLoop = isa<LoopLikeOpInterface>(op);
      for (int round = isLoop ? 2 : 1; round > 0; --round)
        for (Region &nested : op.getRegions()) {
          Accesses inside = isLoop ? pending : before;
          visit(nested, inside);
          pending.add(inside);
        }
    }
  }

private:
  /// All the accesses of a disjoint loop, if each position of its tiles belongs
  /// to one thread throughout. It then needs no barrier inside.
  std::optional<Accesses> findDisjoint(Operation *loop) const {
    if (!loop->hasAttr(tile::kDisjointAttr))
      return std::nullopt;
    Accesses all;
    loop->walk([&](Operation *op) { all.add(Accesses::of(plan, op)); });
    SmallVector<SmallVector<Layout, 1>> layouts;
    loop->walk([&](Operation *op) {
      Accesses own = Accesses::of(plan, op);
      if (llvm::any_of(
              llvm::concat<const Value>(own.reads, own.writes),
              [&](Value buffer) { return all.writes.contains(buffer); }))
        layouts.push_back(getLayouts(op));
    });
    if (layouts.empty() || !llvm::all_equal(layouts) ||
        layouts[0].size() != 1 ||
        layouts[0][0].getBroadcastMask(Axis::Lane) != 0 ||
        layouts[0][0].getBroadcastMask(Axis::Warp) != 0 ||
        llvm::any_of(all.writes, isShared))
      return std::nullopt;
    return all;
  }

  /// One thread runs it, for all that the others have done.
  static bool isLock(Operation *op) {
    auto atomic = dyn_cast<tile::AtomicOp>(op);
    return atomic && atomic.getType().getNumElements() == 1;
  }

  static bool isShared(Value buffer) {
    return buffer.getDefiningOp<block::AllocOp>() != nullptr;
  }

  static bool aliases(Value read, Value written) {
    if (!isShared(read) || !isShared(written))
      return read == written;
    if (read == written)
      return cast<MemRefType>(read.getType()).getDimSize(0) == 1 ||
             isDeclared(read);
    return getPlace(read.getDefiningOp<block::AllocOp>())
        .overlaps(getPlace(written.getDefiningOp<block::AllocOp>()));
  }

  bool conflicts(const Accesses &earlier, const Accesses &later) const {
    auto isWritten = [&](Value buffer) {
      return earlier.writes.contains(buffer);
    };
    auto isRead = [&](Value written) {
      return llvm::any_of(earlier.reads,
                          [&](Value read) { return aliases(read, written); });
    };
    return llvm::any_of(later.reads, isWritten) ||
           llvm::any_of(later.writes, isRead) ||
           (!writesOnce && llvm::any_of(later.writes, isWritten));
  }

  KernelAnalysis analysis;
  TilePlan plan;
  /// A kernel with a schedule is one of Kiln's, whose stores never overlap.
  bool writesOnce;
};

struct GpuPlanSharedPass : impl::GpuPlanSharedPassBase<GpuPlanSharedPass> {
  void runOnOperation() override {
    if (failed(forEachKernel<getTileKernels>(
            getOperation(), getGpuTarget(getOperation()), planShared)))
      signalPassFailure();
  }
};

struct GpuPlaceBarriersPass
    : impl::GpuPlaceBarriersPassBase<GpuPlaceBarriersPass> {
  void runOnOperation() override {
    for (func::FuncOp kernel : getTileKernels(getOperation())) {
      Accesses pending;
      BarrierPlacer(kernel).visit(kernel.getBody(), pending);
    }
  }
};
} // namespace

} // namespace kiln
