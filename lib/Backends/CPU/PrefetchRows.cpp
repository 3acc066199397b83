// A task that has one row takes turns at waiting for its loads, computing, and
// waiting for its stores. So while it writes a row, it fetches those that the
// next task, or the next step of its loop, will read and write.

#include "Lowering.h"

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Dialect/EntryPoint.h"

#include "mlir/IR/IRMapping.h"

namespace kiln {
#define GEN_PASS_DEF_CPUPREFETCHROWSPASS
#include "kiln/Backends/CPU/Passes.h.inc"

using namespace codegen;

/// The view of `access`, if that is all of one long, dense row of an argument.
static tile::ViewOp matchRow(Operation *access, ShapeAnalysis &shapes) {
  if (!isa<tile::LoadOp, tile::StoreOp>(access) ||
      !isa<BlockArgument>(getAccessedBuffer(access)))
    return nullptr;
  Slice slice = Slice::of(access, shapes);
  int64_t size = slice.shape.back();
  if (size <= cpu::kMaxLanes || llvm::product_of(slice.shape) != size ||
      slice.view.axes.back() != Modes{{size, 1}} ||
      llvm::any_of(slice.origin, [](const Dim &index) { return index != 0; }) ||
      dependsOnlyOnSizes(slice.view.offset))
    return nullptr;
  return access->getOperand(isa<tile::StoreOp>(access) ? 1 : 0)
      .getDefiningOp<tile::ViewOp>();
}

/// The loop or the kernel in each of whose rounds `store` gets another row.
/// After a reduction, a loop around the store alone goes along one row.
static Operation *findRound(tile::StoreOp store) {
  bool hasReduced = false;
  Operation *innermost = nullptr;
  for (Operation *op = store; !isa<func::FuncOp>(op); op = op->getParentOp()) {
    for (Operation &earlier :
         llvm::make_range(op->getBlock()->begin(), op->getIterator()))
      earlier.walk([&](tile::ReduceOp) { hasReduced = true; });
    if (!isa<scf::ForOp, func::FuncOp>(op->getParentOp()))
      continue;
    if (hasReduced)
      return op->getParentOp();
    innermost = innermost ? innermost : op->getParentOp();
  }
  return innermost;
}

namespace {
/// Computes scalars as the next round will.
class NextRound {
public:
  NextRound(ImplicitLocOpBuilder &b, Operation *round) : b(b) {
    auto loop = dyn_cast<scf::ForOp>(round);
    Value counter = loop ? loop.getInductionVar()
                         : cast<func::FuncOp>(round).getArguments().back();
    Value step = loop ? loop.getStep() : arith::ConstantIndexOp::create(b, 1);
    next.map(counter, arith::AddIOp::create(b, counter, step));
  }

  /// What is loaded or carried is taken to stay the same.
  Value get(Value scalar) {
    Operation *op = scalar.getDefiningOp();
    if (next.contains(scalar) || !op ||
        !isa<arith::ArithDialect>(op->getDialect()))
      return next.lookupOrDefault(scalar);
    bool changes = false;
    for (Value operand : op->getOperands())
      changes |= get(operand) != operand;
    if (changes)
      b.clone(*op, next);
    else
      next.map(scalar, scalar);
    return next.lookup(scalar);
  }

private:
  ImplicitLocOpBuilder &b;
  IRMapping next;
};
} // namespace

static void prefetchRows(func::FuncOp kernel) {
  ShapeAnalysis shapes;
  SmallVector<std::pair<Operation *, tile::ViewOp>> accesses;
  kernel.walk([&](Operation *access) {
    if (tile::ViewOp row = matchRow(access, shapes))
      accesses.emplace_back(access, row);
  });

  DominanceInfo dominance;
  DenseSet<std::pair<Value, Value>> fetched;
  for (auto [index, access] : llvm::enumerate(accesses)) {
    auto store = dyn_cast<tile::StoreOp>(access.first);
    if (!store)
      continue;
    ImplicitLocOpBuilder b(store.getLoc(), store);
    NextRound next(b, findRound(store));
    for (auto [earlier, row] : ArrayRef(accesses).take_front(index + 1)) {
      Value offset = row.getDynamicNumbers().front();
      if (!dominance.dominates(earlier, store) ||
          !fetched.insert({row.getBuffer(), offset}).second)
        continue;
      if (Value first = next.get(offset); first != offset)
        tile::PrefetchOp::create(b, row.getBuffer(), first,
                                 tile::getShape(store.getTile()).back());
    }
  }
  if (!fetched.empty())
    eraseDeadOps(kernel);
}

namespace {
struct CpuPrefetchRowsPass
    : impl::CpuPrefetchRowsPassBase<CpuPrefetchRowsPass> {
  void runOnOperation() override {
    llvm::for_each(getTileKernels(getOperation()), prefetchRows);
  }
};
} // namespace

} // namespace kiln
