// The kiln-simplify pass, and its identities of pointwise ops. They keep every
// NaN and infinity, which rules out such rewrites as x * 0 -> 0.

#include "Simplify.h"
#include "kiln/Dialect/Rounding.h"
#include "kiln/Graph/Passes.h"

#include "mlir/IR/TypeUtilities.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>

namespace kiln {
#define GEN_PASS_DEF_SIMPLIFYPASS
#include "kiln/Graph/Passes.h.inc"

static LogicalResult foldConstantOp(GraphRewriter &rewriter, Operation *op) {
  Value constant =
      isWorthFolding(op) ? rewriter.evaluateToConstant(op) : Value();
  if (!constant)
    return rewriter.notifyMatchFailure(op, "not a constant worth storing");
  return rewriter.replace(op, constant);
}

/// The right operand with which `op` returns its left one.
static std::optional<double> getNeutralOperand(Operation *op) {
  return llvm::TypeSwitch<Operation *, std::optional<double>>(op)
      .Case<AddOp, SubOp>([](auto) { return 0; })
      .Case<MulOp, DivOp, PowOp>([](auto) { return 1; })
      .Case([](MaxOp) { return -INFINITY; })
      .Case([](MinOp) { return INFINITY; })
      .Default(std::nullopt);
}

/// x + 0, x - 0, x * 1, x / 1, pow(x, 1), max(x, -inf), min(x, inf)  ->  x
static LogicalResult dropNeutralOperand(GraphRewriter &rewriter,
                                        Operation *op) {
  std::optional<double> neutral = getNeutralOperand(op);
  if (!neutral)
    return rewriter.notifyMatchFailure(op, "has no neutral operand");
  Value lhs = op->getOperand(0), rhs = op->getOperand(1);
  if (getSplatValue(rhs) == neutral)
    return rewriter.replace(op, lhs);
  if (op->hasTrait<OpTrait::IsCommutative>() && getSplatValue(lhs) == neutral)
    return rewriter.replace(op, rhs);
  return rewriter.notifyMatchFailure(op, "no operand is neutral");
}

/// x and true, x or false, x xor false, x << 0  ->  x;  x and false  ->  false;
/// x or true  ->  true
static LogicalResult simplifyBitwise(GraphRewriter &rewriter, BitwiseOp op) {
  BitwiseKind kind = op.getKind();
  Value other = op.getLhs(), constant = op.getRhs();
  if (kind != BitwiseKind::Shl && kind != BitwiseKind::Shr &&
      getSplatValue(other))
    std::swap(other, constant);
  std::optional<double> value = getSplatValue(constant);
  if (value == 0)
    return rewriter.replace(op, kind == BitwiseKind::And ? constant : other);
  if (value && op.getType().getElementType().isInteger(1) &&
      (kind == BitwiseKind::And || kind == BitwiseKind::Or))
    return rewriter.replace(op, kind == BitwiseKind::And ? other : constant);
  return rewriter.notifyMatchFailure(op, "no operand decides the result");
}

/// select(true, a, b), select(c, a, a)  ->  a
static LogicalResult simplifySelect(GraphRewriter &rewriter, SelectOp op) {
  std::optional<double> condition = getSplatValue(op.getCondition());
  if (!condition && op.getOnTrue() != op.getOnFalse())
    return rewriter.notifyMatchFailure(op, "both operands may be chosen");
  return rewriter.replace(op,
                          condition == 0 ? op.getOnFalse() : op.getOnTrue());
}

/// Whether `to` holds every value of `from`.
static bool isLossless(Type from, Type to) {
  if (from.isInteger(1))
    return true;
  bool isWider = to.getIntOrFloatBitWidth() > from.getIntOrFloatBitWidth();
  if (isa<FloatType>(from))
    return isWider && isa<FloatType>(to);
  return isWider && to.isInteger() &&
         (from.isUnsignedInteger() || !to.isUnsignedInteger());
}

/// Whether `op` is all that makes a 16-bit result round, which
/// kiln-widen-arithmetic might otherwise keep in f32.
static bool forcesRounding(CastOp op) {
  Operation *producer = op.getInput().getDefiningOp();
  return has16BitFloats(op) && producer &&
         (makesNumbers(producer) || producer->hasAttr(kOptionalAttr) ||
          isa<ReluOp, NegOp, AbsOp, MaxOp, MinOp>(producer));
}

/// cast(x) to its own type  ->  x;  cast(lossless cast(x))  ->  cast(x)
static LogicalResult simplifyCast(GraphRewriter &rewriter, CastOp op) {
  if (op.getInput().getType() == op.getType() && !forcesRounding(op))
    return rewriter.replace(op, op.getInput());
  auto inner = op.getInput().getDefiningOp<CastOp>();
  if (!inner ||
      !isLossless(getElementTypeOrSelf(inner.getInput()), inner.getTo()))
    return rewriter.notifyMatchFailure(op, "does not follow a lossless cast");
  if (op->hasAttr(kOptionalAttr) && inner.getInput().getType() == op.getType())
    return rewriter.replace(op, inner.getInput());
  return rewriter.replace(op,
                          rewriter.emit<CastOp>(fuseLocations(inner, op),
                                                inner.getInput(), op.getTo()));
}

/// x / c  ->  x * (1 / c), for a power of two, whose reciprocal is exact.
static LogicalResult multiplyByReciprocal(GraphRewriter &rewriter, DivOp op) {
  Type type = op.getType().getElementType();
  std::optional<double> divisor = getSplatValue(op.getRhs());
  if (!divisor || !isa<FloatType>(type) ||
      !FloatAttr::get(type, *divisor).getValue().getExactInverse(nullptr))
    return rewriter.notifyMatchFailure(op, "divisor has no exact reciprocal");
  Value factor = createScalar(rewriter, op.getLoc(), type, 1 / *divisor);
  return rewriter.replace(
      op, rewriter.emit<MulOp>(op.getLoc(), op.getLhs(), factor));
}

/// Whether every element is provably NaN or has no minus sign.
static bool isNeverNegative(Value tensor, int depth = 6) {
  if (std::optional<double> value = getSplatValue(tensor))
    return !std::signbit(*value);
  Operation *op = tensor.getDefiningOp();
  if (!op || depth == 0)
    return false;
  if (isa<AbsOp, ExpOp, SigmoidOp>(op) ||
      (isa<MulOp>(op) && op->getOperand(0) == op->getOperand(1)) ||
      (isa<PowOp>(op) && getSplatValue(op->getOperand(1)) == 2))
    return true;
  auto holds = [&](Value operand) {
    return isNeverNegative(operand, depth - 1);
  };
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return reduce.getKind() != ReduceKind::Max && holds(reduce.getInput());
  if (isa<ReshapeOp>(op))
    return holds(op->getOperand(0));
  return isa<AddOp, MulOp, DivOp>(op) && llvm::all_of(op->getOperands(), holds);
}

/// pow(x, 0.5), which unlike sqrt(x) is positive for -0 and -infinity.
static Value emitRoot(GraphRewriter &rewriter, Location loc, Value x) {
  Value root = rewriter.emit<SqrtOp>(loc, x);
  if (isNeverNegative(x))
    return root;
  Value lowest =
      createScalar(rewriter, loc, getElementTypeOrSelf(x), -INFINITY);
  Value isLowest = rewriter.emit<CompareOp>(loc, CompareKind::Eq, x, lowest);
  return rewriter.emit<AbsOp>(loc,
                              rewriter.emit<SelectOp>(loc, isLowest, x, root));
}

/// pow(x, c)  ->  products, a root or a reciprocal, for c in 2, 3, 4, ±0.5, -1.
static LogicalResult expandPower(GraphRewriter &rewriter, PowOp op) {
  double exponent = getSplatValue(op.getRhs()).value_or(0);
  if (!llvm::is_contained({2.0, 3.0, 4.0, 0.5, -0.5, -1.0}, exponent))
    return rewriter.notifyMatchFailure(op, "exponent is not a simple constant");
  Location loc = op.getLoc();
  Value x = op.getLhs(), power = x;
  if (std::abs(exponent) == 0.5)
    power = emitRoot(rewriter, loc, x);
  if (exponent >= 2)
    power = rewriter.emit<MulOp>(loc, x, x);
  if (exponent > 2)
    power = rewriter.emit<MulOp>(loc, power, exponent == 3 ? x : power);
  if (exponent < 0)
    power = rewriter.emit<DivOp>(
        loc, createScalar(rewriter, loc, getElementTypeOrSelf(x), 1), power);
  return rewriter.replace(op, power);
}

static void addArithmeticTransforms(TransformSet &set) {
  set.add(foldConstantOp, dropNeutralOperand, simplifyBitwise, simplifySelect,
          simplifyCast, multiplyByReciprocal, expandPower);
}

void TransformSet::addPattern(Transform transform, StringRef opName) {
  struct Wrapper : RewritePattern {
    Wrapper(GraphRewriter &graph, Transform transform, StringRef root)
        : RewritePattern(root, /*benefit=*/1, graph.getContext()), graph(graph),
          transform(std::move(transform)) {}
    // The general rewrites go first, as they fold constants.
    Wrapper(GraphRewriter &graph, Transform transform)
        : RewritePattern(MatchAnyOpTypeTag(), /*benefit=*/2,
                         graph.getContext()),
          graph(graph), transform(std::move(transform)) {}

    LogicalResult matchAndRewrite(Operation *op,
                                  PatternRewriter &driver) const override {
      graph.setListener(driver.getListener());
      graph.setInsertionPoint(op);
      return transform(graph, op);
    }

    GraphRewriter &graph;
    Transform transform;
  };
  if (opName.empty())
    patterns.add<Wrapper>(rewriter, std::move(transform));
  else
    patterns.add<Wrapper>(rewriter, std::move(transform), opName);
}

namespace {
struct SimplifyPass : impl::SimplifyPassBase<SimplifyPass> {
  using Base::Base;

  void runOnOperation() override {
    for (func::FuncOp function : getOperation().getOps<func::FuncOp>())
      simplify(function);
    releaseDeadBlobs(getOperation());
  }

  void simplify(func::FuncOp function) {
    GraphRewriter rewriter(getOperation());
    TransformSet set(rewriter);
    addArithmeticTransforms(set);
    addShapeTransforms(set);
    addIndexingTransforms(set);
    addLayerTransforms(set);
    addQuantizedTransforms(set);
    if (forFusion) {
      addFusionTransforms(set);
      addViewTransforms(set);
    }

    // The driver's own folding would reach into the user's linalg ops. Should
    // it stop short of a fixed point, the graph is still right.
    (void)applyPatternsGreedily(
        function, std::move(set.patterns),
        GreedyRewriteConfig()
            .setUseTopDownTraversal()
            .enableFolding(false)
            .enableConstantCSE(false)
            .setRegionSimplificationLevel(GreedySimplifyRegionLevel::Disabled)
            .setListener(&rewriter.shapes));
    cleanUp(function);
  }
};
} // namespace

} // namespace kiln
