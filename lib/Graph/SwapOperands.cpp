// Has a product with few rows copy those, and read its weights where they lie.

#include "GraphRewriter.h"
#include "kiln/Dialect/Schedule.h"
#include "kiln/Dialect/TypicalSizes.h"
#include "kiln/Graph/Passes.h"
#include "kiln/Target/Properties.h"

namespace kiln {
#define GEN_PASS_DEF_SWAPOPERANDSPASS
#include "kiln/Graph/Passes.h.inc"

/// x @ transpose(w)  ->  transpose(w @ transpose(x))
static LogicalResult swapOperands(GraphRewriter &rewriter, MatmulOp op) {
  auto transpose = op.getRhs().getDefiningOp<TransposeOp>();
  if (!transpose || transpose.getType().getRank() != 2 ||
      transpose.getPermutation()[0] != 1 ||
      !isa<BlockArgument>(transpose.getInput()))
    return rewriter.notifyMatchFailure(op, "the weight is no transposed input");
  // A narrow left operand would be converted an element at a time.
  if (!isa<Float32Type, Float64Type>(op.getType().getElementType()) ||
      op->hasAttr(ScheduleAttr::kName))
    return rewriter.notifyMatchFailure(op, "is narrow, or has a schedule");

  Shape result = rewriter.shapes.getShape(op);
  Dim rows = Dim::product(ArrayRef(result).drop_back());
  Dim k = rewriter.shapes.getShape(op.getLhs()).back();
  // One row reads the weights in place as it is. Otherwise each row is packed
  // and its results are transposed, at about the cost of as many weights.
  int64_t m = getTypicalSize(rows), n = getTypicalSize(result.back());
  if (!hasTypicalSize(rows) || m == 1 ||
      2 * m * (getTypicalSize(k) + n) > getTypicalSize(k) * n)
    return rewriter.notifyMatchFailure(op, "has one row, or many");

  Location loc = op.getLoc();
  rewriter.setInsertionPoint(op);
  Value x = rewriter.reshape(loc, op.getLhs(), {rows, k});
  Value product = rewriter.emit<MatmulOp>(loc, transpose.getInput(),
                                          rewriter.transpose(loc, x, {1, 0}));
  product = rewriter.transpose(loc, product, {1, 0});
  return rewriter.replace(op, rewriter.reshape(loc, product, result));
}

namespace {
struct SwapOperandsPass : impl::SwapOperandsPassBase<SwapOperandsPass> {
  void runOnOperation() override {
    FailureOr<TargetProperties> target = getTargetProperties(getOperation());
    if (failed(target))
      return signalPassFailure();
    if (!target->packsRightOperands)
      return;
    SmallVector<MatmulOp> products;
    getOperation().walk([&](MatmulOp op) {
      if (!op->use_empty())
        products.push_back(op);
    });
    GraphRewriter rewriter(getOperation());
    for (MatmulOp op : products)
      (void)swapOperands(rewriter, op);
  }
};
} // namespace

} // namespace kiln
