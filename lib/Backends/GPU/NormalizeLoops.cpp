// Rewrites loops so that any step can be started ahead of its time, and so that
// the origins of its tiles show what they are multiples of:
//
//   for k in 8..n by 32:        for i in 0..ceil((n - 8) / 32):
//     load(A[at], k)        ->    load(A[first + i * stride], 8 + i * 32)
//     at += stride

#include "Hoisting.h"
#include "Tiles.h"

#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Tile/LoopBuilder.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"

namespace kiln {
#define GEN_PASS_DEF_GPUNORMALIZELOOPSPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using namespace gpu;

static void countFromZero(scf::ForOp loop) {
  Dim first = toDim(loop.getLowerBound()), step = toDim(loop.getStep());
  if (first == 0 && step == 1)
    return;
  OpBuilder b(loop);
  auto build = [&](const Dim &index) {
    return index.materializeValue(b, loop.getLoc());
  };
  loop.setUpperBound(
      build(Dim::ceilDiv(toDim(loop.getUpperBound()) - first, step)));
  loop.setLowerBound(build(0));
  loop.setStep(build(1));
  b.setInsertionPointToStart(loop.getBody());
  Value counter = loop.getInductionVar();
  auto uses = llvm::to_vector(llvm::make_pointer_range(counter.getUses()));
  Value index = build(first + toDim(counter) * step);
  for (OpOperand *use : uses)
    use->set(index);
}

/// Whether `value` is `carried` plus or minus terms that every step has alike.
/// `ops` gains all that compute it.
static bool collectIncrement(scf::ForOp loop, Value value, Value carried,
                             llvm::SetVector<Operation *> &ops) {
  if (value == carried)
    return true;
  Operation *op = value.getDefiningOp();
  if (!isa_and_present<arith::AddIOp, arith::SubIOp>(op))
    return false;
  auto isOutside = [&](Value term) {
    return loop.isDefinedOutsideOfLoop(term);
  };
  for (unsigned side : llvm::seq(isa<arith::AddIOp>(op) ? 2 : 1))
    if (collectRepeatable(op->getOperand(1 - side), isOutside, ops))
      return collectIncrement(loop, op->getOperand(side), carried, ops) &&
             ops.insert(op);
  return false;
}

/// Has the loop's body compute `carried` from the number of its step, if it
/// can. Both ways wrap alike.
static void computeFromCounter(scf::ForOp loop, BlockArgument carried) {
  Value next = loop.getTiedLoopYieldedValue(carried)->get();
  llvm::SetVector<Operation *> ops;
  if (next == carried || !collectIncrement(loop, next, carried, ops))
    return;
  auto b = ImplicitLocOpBuilder::atBlockBegin(next.getLoc(), loop.getBody());
  Type type = carried.getType(), element = getElementTypeOrSelf(type);
  IRMapping mapping;
  mapping.map(carried, arith::ConstantOp::create(b, b.getZeroAttr(type)));
  for (Operation *op : ops)
    b.clone(*op, mapping);
  Value steps = loop.getInductionVar();
  if (!element.isIndex())
    steps = arith::IndexCastOp::create(b, element, steps);
  if (type != element)
    steps = tile::BroadcastOp::create(b, type, steps);
  carried.replaceAllUsesWith(arith::AddIOp::create(
      b, loop.getTiedLoopInit(carried)->get(),
      arith::MulIOp::create(b, steps, mapping.lookup(next))));
}

/// Stops carrying what neither the steps nor the ops after them need.
static void eraseUnusedResults(scf::ForOp loop) {
  BitVector unused(loop.getNumResults());
  for (OpResult result : llvm::reverse(loop->getResults())) {
    BlockArgument carried = loop.getTiedLoopRegionIterArg(result);
    if (!result.use_empty() || !carried.use_empty())
      continue;
    unsigned number = result.getResultNumber();
    unused.set(number);
    loop.getBody()->getTerminator()->eraseOperand(number);
    loop.getBody()->eraseArgument(carried.getArgNumber());
    loop.getInitArgsMutable().erase(number);
  }
  if (unused.any())
    IRRewriter(loop).eraseOpResults(loop, unused);
}

static void normalizeLoops(func::FuncOp kernel) {
  // From the innermost.
  SmallVector<scf::ForOp> loops;
  DenseSet<Operation *> isAround;
  kernel.walk([&](Operation *op) {
    if (!isa<tile::DotOp>(op) && !isAsyncStore(op) && !isAround.contains(op))
      return;
    isAround.insert(op->getParentOp());
    if (auto loop = dyn_cast<scf::ForOp>(op))
      loops.push_back(loop);
  });
  for (scf::ForOp loop : loops) {
    countFromZero(loop);
    for (BlockArgument carried : loop.getRegionIterArgs())
      computeFromCounter(loop, carried);
    eraseUnusedResults(loop);
  }
  if (!loops.empty())
    eraseDeadOps(kernel);
}

namespace {
struct GpuNormalizeLoopsPass
    : impl::GpuNormalizeLoopsPassBase<GpuNormalizeLoopsPass> {
  void runOnOperation() override {
    llvm::for_each(getTileKernels(getOperation()), normalizeLoops);
  }
};
} // namespace

} // namespace kiln
