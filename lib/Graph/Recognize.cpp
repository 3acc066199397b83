// The pass that finds layers spelled out in primitives, and the small matchers
// that its transforms share.

#include "Recognize.h"

#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/InternalErrors.h"
#include "kiln/Graph/Passes.h"

#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace kiln {
#define GEN_PASS_DEF_RECOGNIZEPASS
#include "kiln/Graph/Passes.h.inc"

Location fuseLocations(Matched ops) {
  // In the model's order, so that the first name is where the layer starts.
  Block *block = ops.front()->getBlock();
  llvm::erase_if(ops, [&](Operation *op) { return op->getBlock() != block; });
  llvm::sort(ops,
             [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  return FusedLoc::get(
      ops.front()->getContext(),
      llvm::map_to_vector(ops, [](Operation *op) { return op->getLoc(); }));
}

Operation *getOnlyUser(Value value) {
  return value.hasOneUse() ? *value.user_begin() : nullptr;
}

std::optional<double> getScalarOperand(Operation *op, unsigned index) {
  if (op->getOperand(1 - index).getType() != op->getResult(0).getType())
    return std::nullopt;
  return getSplatValue(op->getOperand(index));
}

std::optional<Scaled> matchScaled(Value value) {
  Operation *op = value.getDefiningOp();
  if (!isa_and_present<MulOp, DivOp>(op))
    return std::nullopt;
  if (std::optional<double> rhs = getScalarOperand(op, 1))
    return Scaled{op->getOperand(0), isa<MulOp>(op) ? *rhs : 1 / *rhs};
  if (std::optional<double> lhs = getScalarOperand(op, 0);
      lhs && isa<MulOp>(op))
    return Scaled{op->getOperand(1), *lhs};
  return std::nullopt;
}

bool keepsMatrices(ReshapeOp reshape, ShapeAnalysis &shapes) {
  Shape from = shapes.getShape(reshape.getInput());
  Shape to = shapes.getShape(reshape);
  return from.size() >= 2 && to.size() >= 2 &&
         ArrayRef(from).take_back(2) == ArrayRef(to).take_back(2);
}

Value reshapeTo(OpBuilder &builder, Location loc, Value tensor,
                ArrayRef<Dim> shape, ShapeAnalysis &shapes) {
  while (ArrayRef<Dim>(shapes.getShape(tensor)) != shape) {
    auto reshape = tensor.getDefiningOp<ReshapeOp>();
    if (!reshape)
      return ReshapeOp::create(builder, loc, tensor,
                               materialize(builder, loc, shape));
    tensor = reshape.getInput();
  }
  return tensor;
}

Value regroup(OpBuilder &builder, Location loc, Value tensor, Shape batch,
              ShapeAnalysis &shapes) {
  Shape shape = shapes.getShape(tensor);
  batch.append(shape.end() - 2, shape.end());
  return reshapeTo(builder, loc, tensor, batch, shapes);
}

namespace {
/// Applies `Transform` to each `Op`, with the shapes if it takes them.
template <typename Op, auto Transform>
struct Recognizer : OpRewritePattern<Op> {
  Recognizer(MLIRContext *context, ShapeAnalysis &shapes)
      : OpRewritePattern<Op>(context), shapes(shapes) {}

  LogicalResult matchAndRewrite(Op op,
                                PatternRewriter &rewriter) const override {
    if constexpr (requires { Transform(rewriter, op); })
      return Transform(rewriter, op);
    else
      return Transform(rewriter, op, shapes);
  }

  ShapeAnalysis &shapes;
};

struct RecognizePass : impl::RecognizePassBase<RecognizePass> {
  void runOnOperation() override {
    ShapeAnalysis shapes;
    RewritePatternSet patterns(&getContext());
    patterns.add<
        Recognizer<ErfOp, recognizeGelu>, Recognizer<TanhOp, recognizeGelu>,
        Recognizer<SqrtOp, recognizeNorm>, Recognizer<PowOp, recognizeNorm>,
        Recognizer<ExpOp, recognizeSoftmax>,
        Recognizer<SoftmaxOp, recognizeAttention>,
        Recognizer<AttentionOp, simplifyMask>,
        Recognizer<AttentionOp, groupHeads>>(&getContext(), shapes);
    auto config =
        GreedyRewriteConfig().setUseTopDownTraversal().setListener(&shapes);
    if (failed(applyPatternsGreedily(getOperation(), std::move(patterns),
                                     config))) {
      emitInternalError(getOperation().getLoc()) << "recognition never ends";
      signalPassFailure();
    }
  }
};
} // namespace

} // namespace kiln
