// Says which thread computes each element of every tile that is not lazy.
//
// Products dictate their layouts, and these spread to the tiles that they meet.
// What is left gets a layout in which neighbouring threads touch neighbouring
// memory, largest tile first, and that spreads too. Where a thread would then
// need an element that another holds, the tile goes through shared memory.

#include "Nests.h"
#include "Tiles.h"

#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Linalg/Launches.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln {
#define GEN_PASS_DEF_GPUASSIGNLAYOUTSPASS
#include "kiln/Backends/GPU/Passes.h.inc"
} // namespace kiln

namespace kiln::gpu {

using enum Axis;

static int64_t countElements(Value tile) {
  return cast<ShapedType>(tile.getType()).getNumElements();
}

/// The layout of a `tile` that is broadcast to one in `layout`.
static Layout narrow(Layout layout, Value tile) {
  for (Axis side : {Row, Column})
    if (getMatrixShape(tile).getSize(side) == 1)
      layout = layout.fold(side, -1);
  return layout;
}

/// Whether each bit of an index into `tile` comes from just one register, lane
/// or warp.
static bool covers(const Layout &layout, Value tile, int64_t lanes,
                   int64_t warps) {
  Point found;
  for (Axis from : kAxes)
    for (const Point &image : layout.getImages(from)) {
      int bits = 0;
      for (Axis to : kAxes) {
        bits += llvm::popcount<uint64_t>(image[to]) + !!(found[to] & image[to]);
        found[to] |= image[to];
      }
      if (from == Lane || from == Warp ? bits > 1
                                       : from != Register || bits != 1)
        return false;
    }
  MatrixShape shape = getMatrixShape(tile);
  return found ==
             (Point(Row, shape.rows - 1) ^ Point(Column, shape.columns - 1)) &&
         layout.getInputSize(Lane) == lanes &&
         layout.getInputSize(Warp) == warps;
}

namespace {
/// Somewhere that threads visit all the elements of a tile.
struct Site {
  Operation *op;
  /// It has the shape that is visited.
  Value tile;
  SmallVector<OpOperand *> uses;
  Inputs inputs;
  std::optional<Layout> layout;
};

/// One round: settles the layouts, and then changes what they do not fit.
class LayoutAssigner {
public:
  LayoutAssigner(func::FuncOp kernel, int64_t lanes, int64_t warps)
      : kernel(kernel), analysis(kernel), plan(analysis, kPlanOptions),
        lanes(lanes), warps(warps), multiplies(hasDots(kernel)) {
    kernel.getBody().walk<WalkOrder::PreOrder>([&](Operation *op) {
      if (!plan.isLazy(op))
        addSites(op);
      else
        op->removeAttr(kLayoutAttr);
      return isElementwiseTile(op) ? WalkResult::skip() : WalkResult::advance();
    });
  }

  LogicalResult assign() {
    constexpr int64_t kMaxRegisters = 1024;
    for (const Site &site : sites) {
      if (countElements(site.tile) > kMaxRegisters * warps * lanes)
        return emitError(site.op->getLoc(), "on a GPU, ")
               << site.tile.getType() << " is too large for a block of "
               << warps * lanes << " threads";
      if (site.layout && !covers(*site.layout, site.tile, lanes, warps))
        return emitError(site.op->getLoc(), "the layout does not share ")
               << site.tile.getType() << " out among " << warps << " warps";
    }
    propagate(/*reachesResults=*/!multiplies);
    auto bySize = llvm::to_vector(llvm::make_pointer_range(sites));
    llvm::sort(bySize, [](Site *lhs, Site *rhs) {
      return std::pair(-countElements(lhs->tile), lhs) <
             std::pair(-countElements(rhs->tile), rhs);
    });
    for (Site *site : bySize)
      if (!site->layout) {
        site->layout = getDefaultLayout(*site);
        propagate(/*reachesResults=*/!multiplies);
      }

    llvm::MapVector<Operation *, SmallVector<Layout, 1>> layouts;
    for (const Site &site : sites)
      if (!isa<tensor::ExtractOp>(site.op))
        layouts[site.op].push_back(*site.layout);
    for (const auto &[op, list] : layouts)
      setLayouts(op, list);
    return success();
  }

  /// Returns whether anything has changed.
  bool rewrite() {
    for (const Site &site : sites)
      findConversions(site);
    for (auto &[tile, conversion] : conversions) {
      ImplicitLocOpBuilder b(tile.getLoc(), tile.getContext());
      moveAfter(b, tile);
      MatrixShape shape = getMatrixShape(tile);
      Value shared =
          passThroughShared(b, tile,
                            multiplies && shape.elementBytes == 2
                                ? getSharedLayout(shape)
                                : getExchangeLayout(shape.rows, shape.columns),
                            conversion.layout);
      for (OpOperand *use : conversion.uses)
        use->set(shared);
    }
    bool hasChanged = !conversions.empty();
    for (const Site &site : sites)
      if (auto atomic = dyn_cast<tile::AtomicOp>(site.op))
        hasChanged |= shareOldValues(atomic, *site.layout);
    for (const Site &site : sites)
      if (auto reduction = dyn_cast<tile::ReduceOp>(site.op)) {
        splitReduction(reduction, *site.layout);
        hasChanged = true;
      }
    return hasChanged;
  }

private:
  struct Conversion {
    /// In which the tile is written.
    Layout layout;
    SmallVector<OpOperand *> uses;
  };

  void addSites(Operation *op) {
    SmallVector<Layout, 1> given = getLayouts(op);
    size_t count = 0;
    auto add = [&](Value tile, ArrayRef<OpOperand *> uses, ValueRange made) {
      for (Value value : made)
        makers[value] = sites.size();
      std::optional<Layout> layout;
      // Warps that a small product leaves over repeat the others.
      if (count < given.size())
        layout =
            given[count] *
            Layout::broadcast(
                Warp,
                std::max<int64_t>(warps / given[count].getInputSize(Warp), 1));
      ++count;
      sites.push_back(
          {op, tile, llvm::to_vector(uses), Inputs(plan, uses, op), layout});
    };

    SmallVector<OpOperand *> uses = getTileUses(plan, op);
    if (auto dot = dyn_cast<block::DotOp>(op)) {
      add(dot, &dot.getAccumulatorMutable(), dot.getTile());
      if (given.size() > 1)
        add(dot.getLhs(), &dot.getLhsMutable(), {});
    } else if (isa<tile::StoreOp, tile::ScatterOp, tile::AtomicOp,
                   tile::ReduceOp, tile::ScanOp, block::StoreOp, block::FoldOp,
                   block::AwaitOp, block::KeepOp, tensor::ExtractOp>(op)) {
      if (!uses.empty())
        add(uses.front()->get(), uses, op->getResults());
    } else if (isElementwiseTile(op)) {
      for (Value result : op->getResults())
        add(result, uses, result);
    } else if (isa<scf::ForOp, scf::IfOp>(op)) {
      for (OpResult result : op->getResults()) {
        if (!tile::isTile(result))
          continue;
        Values made{result};
        uses.clear();
        for (Region &region : op->getRegions())
          uses.push_back(&region.front().getTerminator()->getOpOperand(
              result.getResultNumber()));
        if (auto loop = dyn_cast<scf::ForOp>(op)) {
          uses.push_back(loop.getTiedLoopInit(result));
          made.push_back(loop.getTiedLoopRegionIterArg(result));
        }
        add(result, uses, made);
      }
    }
  }

  //===--------------------------------------------------------------------===//
  // Choosing
  //===--------------------------------------------------------------------===//

  std::optional<Layout> getLayout(Value tile) const {
    const Site &maker = sites[makers.at(tile)];
    if (!maker.layout)
      return std::nullopt;
    auto fold = dyn_cast<block::FoldOp>(maker.op);
    return fold ? getFoldedLayout(fold, *maker.layout)
                : narrow(*maker.layout, tile);
  }

  static bool storesResult(const Site &site) {
    return isa<tile::StoreOp>(site.op) &&
           isa<BlockArgument>(getAccessedBuffer(site.op));
  }

  /// Whether the kernel's author has given `site` its layout.
  static bool isChosen(const Site &site) {
    return isa<block::KeepOp>(site.op) && site.op->hasAttr(kLayoutAttr);
  }

  /// The layouts of products are no good for writing results.
  void propagate(bool reachesResults) {
    for (bool hasChanged = true; std::exchange(hasChanged, false);)
      for (Site &site : sites)
        for (auto [input, isMoved] : site.inputs.registers) {
          Site &maker = sites[makers.at(input)];
          if (isMoved || isa<tensor::ExtractOp>(site.op) ||
              site.layout.has_value() == maker.layout.has_value())
            continue;
          ArrayRef<int64_t> shape = tile::getShape(input);
          if (isa<tile::ScanOp>(site.layout ? maker.op : site.op))
            continue;
          if (site.layout && tile::getShape(maker.tile) == shape)
            maker.layout = narrow(*site.layout, input);
          else if (!site.layout && tile::getShape(site.tile) == shape &&
                   (reachesResults || !storesResult(site) || isChosen(maker)))
            site.layout = getLayout(input);
          else
            continue;
          hasChanged = true;
        }
  }

  Layout getDefaultLayout(const Site &site) {
    constexpr int64_t kMaxWidth = 8;
    MatrixShape shape = getMatrixShape(site.tile);
    if (auto store = dyn_cast<block::StoreOp>(site.op))
      shape = getMatrixShape(store.getBuffer().getDefiningOp<block::AllocOp>());
    int64_t span = shape.getSize(shape.inner);
    int64_t share =
        std::max<int64_t>(countElements(site.tile) / (warps * lanes), 1);
    // The tiles of a map have one vector for each thread.
    int64_t width = std::min({span, share, kChunkBytes});
    if (!findMapSchedule(kernel)) {
      width =
          std::min({multiplies ? span : width, shape.getChunk(), kMaxWidth});
      // The extents of a product that no schedule has seen are seldom known.
      if (isa<tile::StoreOp>(site.op) && (!multiplies || getSchedule(kernel)))
        while (!isWholeRuns(plan.getSlice(site.op).extents.back(), width))
          width /= 2;
    }
    if (!isa<tile::ScanOp>(site.op))
      return getCoalescedLayout(shape, width, span, lanes, warps);
    // Each row of a scan stays within a warp.
    int64_t down = std::min(warps, shape.rows);
    shape.rows /= down;
    return getCoalescedLayout(shape, width, span, lanes, 1) *
           Layout::identity(Warp, down, Row) *
           Layout::broadcast(Warp, warps / down);
  }

  //===--------------------------------------------------------------------===//
  // Rewriting
  //===--------------------------------------------------------------------===//

  /// Whether some thread of `site` needs an element that it does not hold.
  bool isOutOfReach(const Site &site, Value input, bool isMoved) const {
    if (countElements(input) == 1)
      return false;
    return isMoved || isa<tensor::ExtractOp>(site.op) ||
           narrow(*site.layout, input).with(Register, {}) !=
               getLayout(input)->with(Register, {});
  }

  /// Whether `tile` only rounds what is in registers. A schedule has left room
  /// for the sums as they are.
  bool isRoundedSums(Value tile) const {
    return multiplies && !getSchedule(kernel) &&
           tile.getDefiningOp<arith::TruncFOp>() &&
           getMatrixShape(tile).elementBytes == 2 &&
           Inputs(plan, tile).buffers.empty();
  }

  /// Converts each input that is out of reach. But where several meet on their
  /// way to a result, as attention's output and sums do, it converts only the
  /// tile that they make. It does the same where that tile is narrower.
  void findConversions(const Site &site) {
    DenseSet<Value> distant;
    for (auto [input, isMoved] : site.inputs.registers)
      if (isOutOfReach(site, input, isMoved))
        distant.insert(input);
    if (distant.empty())
      return;
    auto getDistant = [&](Value tile) {
      return llvm::filter_to_vector(
          Inputs(plan, tile).registers,
          [&](const auto &input) { return distant.contains(input.first); });
    };
    auto findLayout = [&](Value tile) -> std::optional<Layout> {
      auto inputs = getDistant(tile);
      if (distant.contains(tile))
        return getLayout(tile);
      auto hasFewer = [&](OpOperand *use) {
        size_t count = getDistant(use->get()).size();
        return count != 0 && count < inputs.size();
      };
      if (storesResult(site) &&
          (isRoundedSums(tile) ||
           llvm::any_of(getTileUses(plan, tile.getDefiningOp()), hasFewer)))
        for (auto [input, isMoved] : inputs)
          if (!isMoved && tile::getShape(input) == tile::getShape(tile))
            return getLayout(input);
      return std::nullopt;
    };

    llvm::SetVector<OpOperand *> uses(llvm::from_range, site.uses);
    for (size_t i = 0; i < uses.size(); ++i) {
      Value tile = uses[i]->get();
      if (getDistant(tile).empty())
        continue;
      if (std::optional<Layout> layout = findLayout(tile)) {
        conversions[tile].layout = *layout;
        conversions[tile].uses.push_back(uses[i]);
      } else {
        uses.insert_range(getTileUses(plan, tile.getDefiningOp()));
      }
    }
  }

  /// Where threads repeat each other, only one runs an atomic. Returns whether
  /// the others must now read its result from shared memory.
  static bool shareOldValues(tile::AtomicOp op, const Layout &layout) {
    if ((layout.getBroadcastMask(Lane) | layout.getBroadcastMask(Warp)) == 0 ||
        llvm::all_of(op->getUsers(), llvm::IsaPred<block::StoreOp>))
      return false;
    auto uses = llvm::to_vector(llvm::make_pointer_range(op->getUses()));
    ImplicitLocOpBuilder b(op.getLoc(), op->getNextNode());
    MatrixShape shape = getMatrixShape(op);
    Value shared = passThroughShared(
        b, op, getExchangeLayout(shape.rows, shape.columns), layout);
    for (OpOperand *use : uses)
      use->set(shared);
    return true;
  }

  func::FuncOp kernel;
  KernelAnalysis analysis;
  TilePlan plan;
  int64_t lanes, warps;
  bool multiplies;
  SmallVector<Site, 0> sites;
  /// The site that puts each tile in registers.
  DenseMap<Value, size_t> makers;
  llvm::MapVector<Value, Conversion> conversions;
};
} // namespace

/// The most that the kernel asks for or that its layouts take, or else those of
/// a map's schedule.
static int64_t countWarps(func::FuncOp kernel, int64_t lanes) {
  constexpr int64_t kUsualWarps = 4;
  int64_t warps = 0;
  kernel.walk([&](Operation *op) {
    if (isa<block::DotOp, block::KeepOp>(op))
      for (const Layout &layout : getLayouts(op))
        warps = std::max(warps, layout.getInputSize(Warp));
  });
  if (auto map = findMapSchedule(kernel); map && warps == 0)
    return map->task.rows * map->task.columns / lanes;
  if (std::optional<int64_t> given = findCount(kernel, kWarpsAttr))
    return std::max(warps, *given);
  return warps != 0 ? warps : kUsualWarps;
}

static LogicalResult verifyShapes(func::FuncOp kernel) {
  WalkResult walk = kernel.walk([](Operation *op) -> WalkResult {
    if (isa<tile::DotOp>(op))
      return emitError(op->getLoc(), "kiln-gpu-stage-operands must run first");
    for (Value result : op->getResults())
      if (ArrayRef<int64_t> shape = tile::getShape(result);
          shape.size() > 2 || !llvm::all_of(shape, llvm::isPowerOf2_64))
        return emitError(op->getLoc(), "on a GPU, a tile has one or two axes, "
                                       "whose sizes are powers of two, unlike ")
               << result.getType();
    return success();
  });
  return failure(walk.wasInterrupted());
}

static LogicalResult assignLayouts(func::FuncOp kernel, ArrayRef<LaunchOp>,
                                   const GpuTarget &target) {
  if (failed(verifyShapes(kernel)) ||
      (getSchedule(kernel) && failed(Schedule::read(kernel))) ||
      failed(verifyMapSchedule(kernel, target)))
    return failure();
  int64_t lanes = target.warpLanes, warps = countWarps(kernel, lanes);
  if (!llvm::isPowerOf2_64(warps) ||
      warps > GpuTarget::kMaxBlockThreads / lanes)
    return emitError(kernel.getLoc())
           << kWarpsAttr << " must be a power of two, for at most "
           << GpuTarget::kMaxBlockThreads << " threads";
  kernel->setAttr(kWarpsAttr, Builder(kernel).getI64IntegerAttr(warps));
  // A rewrite changes which tiles are lazy.
  for (bool hasChanged = true; hasChanged;) {
    eraseDeadOps(kernel);
    LayoutAssigner assigner(kernel, lanes, warps);
    if (failed(assigner.assign()))
      return failure();
    hasChanged = assigner.rewrite();
  }
  return success();
}

} // namespace kiln::gpu

namespace kiln {
namespace {
struct GpuAssignLayoutsPass
    : impl::GpuAssignLayoutsPassBase<GpuAssignLayoutsPass> {
  void runOnOperation() override {
    if (failed(codegen::forEachKernel<gpu::getTileKernels>(
            getOperation(), getGpuTarget(getOperation()), gpu::assignLayouts)))
      signalPassFailure();
  }
};
} // namespace
} // namespace kiln
