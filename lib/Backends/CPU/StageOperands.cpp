// Copies operands of products to scratch, in the order in which the register
// tile reads them. The copy is made before the loops around the product, and a
// thread's next task finds it there if it needs the same.

#include "Encoding.h"
#include "Schedules.h"

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Tile/TileBuilder.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"

namespace kiln {
#define GEN_PASS_DEF_CPUSTAGEOPERANDSPASS
#include "kiln/Backends/CPU/Passes.h.inc"

using namespace cpu;

namespace {
/// An operand that is a function of one load from an argument, and constants.
struct Loaded {
  static std::optional<Loaded> match(Value operand, ShapeAnalysis &shapes) {
    Loaded found;
    Operation *op = operand.getDefiningOp();
    auto isConstant = [](Value value) {
      return matchPattern(value, m_Constant());
    };
    for (; op && (isa<tile::TransposeOp>(op) ||
                  (OpTrait::hasElementwiseMappableTraits(op) &&
                   op->getNumOperands() > 0 &&
                   llvm::all_of(op->getOperands().drop_front(), isConstant)));
         op = op->getOperand(0).getDefiningOp()) {
      found.steps.insert(found.steps.begin(), op);
      found.isTransposed ^= isa<tile::TransposeOp>(op);
    }
    auto load = dyn_cast_if_present<tile::LoadOp>(op);
    if (!load || load.getMask() || tile::getShape(load).size() != 2 ||
        !isa<BlockArgument>(getAccessedBuffer(load)))
      return std::nullopt;
    found.slice = Slice::of(load, shapes);
    return found;
  }

  /// Puts a pair along the operand's axes in the order of the load's, or back.
  template <typename T>
  SmallVector<T, 3> orient(ArrayRef<T> pair) const {
    return isTransposed ? SmallVector<T, 3>{pair[1], pair[0]}
                        : SmallVector<T, 3>(pair);
  }
  Shape getOrigin() const {
    return Shape(ArrayRef(orient(slice.getTileOrigin())));
  }
  Shape getExtents() const {
    return Shape(ArrayRef(orient<Dim>(slice.extents)));
  }
  TileShape getShape() const { return orient<int64_t>(slice.shape); }
  Dim getSize(size_t axis) const {
    return codegen::getSize(orient(slice.getTileAxes())[axis]);
  }

  /// The operand's tile at another origin.
  Value read(TileBuilder &b, ArrayRef<Dim> origin,
             ArrayRef<Dim> extents) const {
    Slice moved = slice;
    llvm::copy(orient(origin), moved.origin.end() - 2);
    moved.extents = Shape(ArrayRef(orient(extents)));
    Value value = b.load(moved);
    for (Operation *step : steps) {
      IRMapping operands;
      operands.map(step->getOperand(0), value);
      for (Value constant : step->getOperands().drop_front())
        b.clone(*constant.getDefiningOp(), operands);
      value = b.clone(*step, operands)->getResult(0);
    }
    return value;
  }

  Slice slice;
  SmallVector<Operation *> steps;
  bool isTransposed = false;
};

class Stager {
public:
  Stager(func::FuncOp kernel, const CpuTarget &target)
      : analysis(kernel), b(analysis, kernel), target(target) {}

  void run() {
    SmallVector<tile::DotOp> dots;
    analysis.kernel.walk([&](tile::DotOp dot) { dots.push_back(dot); });
    for (tile::DotOp dot : dots) {
      if (!dot->hasAttr(ScheduleAttr::kName))
        for (OpOperand *operand : {&dot.getLhsMutable(), &dot.getRhsMutable()})
          widen(*operand);
      // kiln-cpu-lower-tiles reports a schedule that cannot be read.
      std::optional<Schedule> schedule =
          llvm::expectedToOptional(getDotSchedule(dot, target));
      if (!schedule || isEncoded(*schedule))
        continue;
      if (schedule->stage)
        stageRows(dot, *schedule);
      if (schedule->pack)
        stagePanels(dot, schedule->tile.columns);
    }
    eraseDeadOps(analysis.kernel);
  }

private:
  /// Right where an operand is made, which may be before the loop.
  void widen(OpOperand &operand) {
    b.setInsertionPointAfterValue(operand.get());
    operand.set(b.convert<arith::ExtFOp>(
        operand.get(), getElementTypeOrSelf(operand.getOwner()->getResult(0))));
  }

  /// A -> [step][tile][run][row][term], for the task's rows and every step.
  /// Each register tile then reads one ascending stream.
  void stageRows(tile::DotOp dot, const Schedule &schedule) {
    OpOperand &rows = dot.getLhsMutable();
    widen(rows);
    std::optional<Loaded> lhs = Loaded::match(rows.get(), analysis);
    if (!lhs)
      return;
    int64_t height = schedule.tile.rows, run = schedule.unroll;
    int64_t tiles = llvm::divideCeilSigned(lhs->getShape()[0], height);
    int64_t terms = lhs->getShape()[1], stepSize = tiles * height * terms;
    Dim steps = Dim::ceilDiv(lhs->getSize(1), terms);
    if (terms % run == 0)
      stage(rows, *lhs, /*keepsRows=*/true, steps * stepSize,
            {{{tiles, height * terms}, {height, run}},
             {{steps, stepSize}, {terms / run, height * run}, {run, 1}}});
  }

  /// B -> [panel][term][column], for all of one matrix of its batch.
  void stagePanels(tile::DotOp dot, int64_t width) {
    std::optional<Loaded> rhs = Loaded::match(dot.getRhs(), analysis);
    // Weights may be in panels already.
    if (!rhs || rhs->slice.view.axes.back().size() > 1)
      return;
    Dim terms = rhs->getSize(0), panels = Dim::ceilDiv(rhs->getSize(1), width);
    stage(dot.getRhsMutable(), *rhs, /*keepsRows=*/false,
          panels * terms * width,
          {{{terms, width}}, {{panels, terms * width}, {width, 1}}});
  }

  /// The outermost op around `dot` before which all of `indices` are known.
  Operation *findAnchor(Operation *dot, ArrayRef<Dim> indices) {
    DominanceInfo dominance;
    Operation *anchor = dot;
    for (Operation *op = dot->getParentOp(); op != analysis.kernel;
         op = op->getParentOp())
      if (isa<scf::ForOp>(op) && llvm::all_of(indices, [&](const Dim &index) {
            return isKnownAt(index, op, dominance);
          }))
        anchor = op;
    return anchor;
  }

  void stage(OpOperand &operand, const Loaded &source, bool keepsRows,
             const Dim &count, ArrayRef<Modes> layout) {
    const Slice &slice = source.slice;
    Shape origin = source.getOrigin(), extents = source.getExtents();
    TileShape shape = source.getShape();
    Shape fixed(ArrayRef(slice.origin).drop_back(2));
    Dim key = 0;
    for (auto [modes, index] : llvm::zip(slice.view.axes, fixed))
      key = key * getSize(modes) + index;
    if (keepsRows) {
      key = key * source.getSize(0) + origin[0];
      fixed.append({origin[0], extents[0]});
    }
    if (!dependsOnlyOnSizes(count) || !dependsOnlyOnSizes(slice.view.offset))
      return;

    // A thread remembers one key, so operands with the same key share it.
    Operation *anchor = findAnchor(operand.getOwner(), fixed);
    if (!last || lastKey != key || !DominanceInfo().dominates(last, anchor)) {
      b.setInsertionPoint(anchor);
      b.cached(key, [] {});
      last = cast<tile::CachedOp>(anchor->getPrevNode());
      lastKey = key;
    }
    b.setInsertionPoint(last);
    View copy = b.allocate(getElementTypeOrSelf(operand.get()), count);
    copy.axes.assign(layout.begin(), layout.end());

    b.setInsertionPointToEnd(last.getBody());
    auto countTiles = [&](size_t axis) {
      return Dim::ceilDiv(source.getSize(axis), shape[axis]);
    };
    b.loop(0, keepsRows ? 1 : countTiles(0), [&](const Dim &row) {
      b.loop(0, countTiles(1), [&](const Dim &column) {
        Slice to{copy, {row * shape[0], column * shape[1]}, shape};
        Shape from = to.origin, bounds;
        for (size_t axis : {0, 1})
          bounds.push_back(
              getExtent(source.getSize(axis), from[axis], shape[axis]));
        if (keepsRows) {
          from[0] = origin[0];
          bounds[0] = extents[0];
          to.extents = bounds;
        }
        b.store(source.read(b, from, bounds), to);
      });
    });

    b.setInsertionPoint(operand.getOwner());
    if (keepsRows)
      origin[0] = 0;
    operand.set(b.load({copy, origin, shape, extents}));
  }

  KernelAnalysis analysis;
  TileBuilder b;
  const CpuTarget &target;
  tile::CachedOp last;
  Dim lastKey;
};

struct CpuStageOperandsPass
    : impl::CpuStageOperandsPassBase<CpuStageOperandsPass> {
  void runOnOperation() override {
    FailureOr<CpuTarget> target = getCpuTarget(getOperation());
    if (failed(target))
      return signalPassFailure();
    for (func::FuncOp kernel : getTileKernels(getOperation()))
      Stager(kernel, *target).run();
  }
};
} // namespace

} // namespace kiln
