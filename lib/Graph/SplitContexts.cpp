// Shares the keys of a long context out among tasks when there are too few
// tokens to keep every thread busy, as while a language model decodes.

#include "GraphRewriter.h"
#include "kiln/Graph/Passes.h"
#include "kiln/Target/Properties.h"

namespace kiln {
#define GEN_PASS_DEF_SPLITCONTEXTSPASS
#include "kiln/Graph/Passes.h.inc"

/// A part with fewer keys costs more to hand out and merge than it saves.
constexpr int64_t kKeysPerPart = 128;

/// paged_attention(...)  ->  merge_attention(paged_attention(...) parts n)
static void split(GraphRewriter &rewriter, PagedAttentionOp op,
                  int64_t wanted) {
  Shape cache = rewriter.shapes.getShape(op.getCache());
  Dim keys = rewriter.shapes.getDim(op.getTable(), 1) * cache[3];
  if (std::optional<int64_t> window = op.getWindow())
    keys = Dim::min(keys, *window);
  Dim pairs = Dim::max(rewriter.shapes.getDim(op.getQuery(), 0), 1) * cache[1];
  Dim parts = Dim::max(
      Dim::min(Dim::floorDiv(keys, kKeysPerPart), Dim::ceilDiv(wanted, pairs)),
      1);
  if (parts == 1)
    return;
  rewriter.setInsertionPoint(op);
  SmallVector<Value> operands(op->getOperands());
  operands.push_back(parts.materializeValue(rewriter, op.getLoc()));
  (void)rewriter.replace(op, rewriter.emit<MergeAttentionOp>(
                                 op.getLoc(), rewriter.rebuild(op, operands)));
}

namespace {
struct SplitContextsPass : impl::SplitContextsPassBase<SplitContextsPass> {
  void runOnOperation() override {
    FailureOr<TargetProperties> target = getTargetProperties(getOperation());
    if (failed(target))
      return signalPassFailure();
    SmallVector<PagedAttentionOp> whole;
    getOperation().walk([&](PagedAttentionOp op) {
      if (!op.getParts() && !op->use_empty())
        whole.push_back(op);
    });
    GraphRewriter rewriter(getOperation());
    for (PagedAttentionOp op : whole)
      split(rewriter, op, target->attentionParallelism);
  }
};
} // namespace

} // namespace kiln
