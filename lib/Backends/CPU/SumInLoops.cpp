// A GPU adds up long rows in a tile, since its threads would have to meet for
// each reduction. On a CPU that tile is a trip through memory in every step:
//
//   %all = for (%before = 0)               %sum = for (%before = 0)
//     yield %before + %terms       ->        yield %before + reduce %terms
//   %sum = reduce %all

#include "Lowering.h"

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Tile/TileBuilder.h"

namespace kiln {
#define GEN_PASS_DEF_CPUSUMINLOOPSPASS
#include "kiln/Backends/CPU/Passes.h.inc"

using namespace codegen;

/// The `terms` of `next = before + terms`, or of `next = mask ? before + terms
/// : before`, where that is all that a step does with `before`.
static Value matchTerms(TileBuilder &b, Value before, Value next) {
  auto choice = next.getDefiningOp<arith::SelectOp>();
  if (choice && choice.getFalseValue() != before)
    return nullptr;
  Operation *sum = (choice ? choice.getTrueValue() : next).getDefiningOp();
  if (!isa_and_present<arith::AddFOp, arith::AddIOp>(sum) ||
      !llvm::is_contained(sum->getOperands(), before) || !sum->hasOneUse() ||
      !next.hasOneUse() || !before.hasNUses(choice ? 2 : 1))
    return nullptr;
  Value terms = sum->getOperand(sum->getOperand(0) == before ? 1 : 0);
  if (!choice)
    return terms;
  return b.map<arith::SelectOp>(choice.getCondition(), terms,
                                b.getScalar(getElementTypeOrSelf(terms), 0));
}

static void sumInLoop(TileBuilder &b, tile::ReduceOp op) {
  auto all = dyn_cast<OpResult>(op.getSource());
  auto loop = op.getSource().getDefiningOp<scf::ForOp>();
  if (!loop || !all.hasOneUse() || op.getLength() ||
      op.getKind() != vector::CombiningKind::ADD ||
      op.getAxis() + 1 != tile::getShape(all).size() ||
      tile::getShape(all).back() <= cpu::kMaxLanes)
    return;
  OpOperand *first = loop.getTiedLoopInit(all);
  BlockArgument before = loop.getTiedLoopRegionIterArg(first);
  OpOperand *next = loop.getTiedLoopYieldedValue(before);
  b.setInsertionPoint(next->getOwner());
  b.setLoc(op.getLoc());
  Value terms = matchTerms(b, before, next->get());
  if (!terms || !isZero(first->get()))
    return;

  before.setType(op.getType());
  all.setType(op.getType());
  next->set(b.combine(op.getKind(), before,
                      b.reduce(op.getKind(), terms, op.getAxis())));
  b.setInsertionPoint(loop);
  first->set(b.make<arith::ConstantOp>(b.getZeroAttr(op.getType())));
  op.replaceAllUsesWith(all);
}

namespace {
struct CpuSumInLoopsPass : impl::CpuSumInLoopsPassBase<CpuSumInLoopsPass> {
  void runOnOperation() override {
    for (func::FuncOp kernel : getTileKernels(getOperation())) {
      SmallVector<tile::ReduceOp> reductions;
      kernel.walk([&](tile::ReduceOp op) {
        if (op.getSource().getDefiningOp<scf::ForOp>())
          reductions.push_back(op);
      });
      if (reductions.empty())
        continue;
      KernelAnalysis analysis(kernel);
      TileBuilder b(analysis, kernel);
      for (tile::ReduceOp op : reductions)
        sumInLoop(b, op);
      eraseDeadOps(kernel);
    }
  }
};
} // namespace

} // namespace kiln
