// Traces elements back to the kernel's arguments.

#include "kiln/Linalg/Footprint.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln::codegen {

void Footprint::markLoops(ArrayRef<AffineExpr> indices,
                          llvm::SmallBitVector &loops) const {
  for (unsigned loop : llvm::seq(numLoops))
    if (dependsOn(indices, loop))
      loops.set(loop);
}

void Footprint::trace(const Access &viewed) {
  Access access = skipViews(viewed);
  if (access.tensor == given || llvm::is_contained(computed, access))
    return;
  if (isa<BlockArgument>(access.tensor))
    if (auto strided = analysis.getStrided(access, numLoops + 2))
      return memory.push_back(*strided);
  auto op = access.tensor.getDefiningOp<linalg::GenericOp>();
  if (!op) {
    if (!isa_and_present<tensor::EmptyOp, linalg::FillOp>(
            access.tensor.getDefiningOp()))
      markLoops(access.indices, indexed);
    return;
  }

  MLIRContext *context = op.getContext();
  AffineExpr open = getAffineDimExpr(numLoops + 1, context);
  Indices loops =
      solve(op.getIndexingMapMatchingResult(cast<OpResult>(access.tensor)),
            access.indices, open);
  if (op.getNumReductionLoops() > 0) {
    markLoops(access.indices, feedsReduction);
    Shape sizes = analysis.getLoopSizes(op);
    for (size_t i : llvm::reverse(llvm::seq(loops.size())))
      if (loops[i] == open && sizes[i] != 1) {
        loops[i] = getAffineDimExpr(numLoops, context);
        break;
      }
  }
  op.walk([&](linalg::IndexOp index) {
    markLoops(loops[index.getDim()], indexed);
  });
  for (OpOperand &operand : op->getOpOperands())
    if (isa<ShapedType>(operand.get().getType()))
      trace({operand.get(), apply(op.getMatchingIndexingMap(&operand), loops)});
  computed.push_back(access);
}

void Footprint::traceResult(const Access &result, unsigned index) {
  trace(result);
  Value stored = analysis.kernel.front().getTerminator()->getOperand(index);
  Indices indices = result.indices;
  if (auto pad = stored.getDefiningOp<tensor::PadOp>())
    for (auto [at, low] : llvm::zip_equal(indices, pad.getStaticLow()))
      at = at + low;
  memory.push_back(*analysis.getStrided({stored, indices}, numLoops + 2));
}

Loops Footprint::merge(ArrayRef<Loop> loops) const {
  Loops merged;
  for (Loop loop : loops) {
    if (loop.size == 1)
      continue;
    unsigned outer = merged.empty() ? 0 : merged.back().position;
    if (!merged.empty() && !indexed[outer] && !indexed[loop.position] &&
        feedsReduction[outer] == feedsReduction[loop.position] &&
        llvm::all_of(memory, [&](const StridedAccess &access) {
          return access.strides[outer] ==
                 access.strides[loop.position] * loop.size;
        }))
      loop.size = loop.size * merged.pop_back_val().size;
    merged.push_back(loop);
  }
  return merged;
}

} // namespace kiln::codegen
