// Keeps the results of 16-bit arithmetic in f32 on their way to more
// arithmetic, so that no step overflows or cancels what the next one needs:
//
//   mul(matmul(a, b), s)  ->  cast(mul(cast(matmul(a, b)), cast(s)))
//
// This is decided before fusion, so it does not depend on where kernels end. A
// tensor is wide for all of its users or for none: they must agree on its
// values, or `x - max(x)` could be positive.

#include "GraphRewriter.h"
#include "kiln/Dialect/Rounding.h"
#include "kiln/Graph/Passes.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln {
#define GEN_PASS_DEF_WIDENARITHMETICPASS
#include "kiln/Graph/Passes.h.inc"

/// The most updates that a scatter may combine in f32.
constexpr int64_t kMaxShortScatter = 256;

/// Only picks elements or changes their sign, in whichever type it is given.
static bool passesOn(Operation *op) {
  if (isa<ReduceOp>(op))
    return !makesNumbers(op);
  return isView(op) || isa<PadOp, ConcatOp, GatherOp, SelectOp, MaxOp, MinOp,
                           ReluOp, NegOp, AbsOp>(op);
}

/// Makes numbers, and is worth running on f32 operands. A scan would gain only
/// two more kernels.
static bool computes(Operation *op) {
  return makesNumbers(op) && !accumulatesInF32(op) && !isa<ScanOp>(op);
}

/// As activations do. Any other comparison, such as a test for overflow, must
/// see the 16-bit value.
static bool testsSign(Operation *op) {
  return isa<CompareOp>(op) &&
         llvm::any_of(op->getOperands(), [](Value operand) {
           return getSplatValue(operand) == 0;
         });
}

namespace {
class Widener {
public:
  explicit Widener(ModuleOp module) : rewriter(module) {}

  void run(func::FuncOp function);

private:
  bool takesWide(OpOperand &use) const;
  void computeAs(Operation *op, Type type);
  void castResult(Operation *op, Type type);
  void widen(Operation *op);
  void widenLongScatter(ScatterOp op);

  GraphRewriter rewriter;
  /// The 16-bit results whose users all take f32 instead.
  DenseSet<Operation *> mayBeWide;
  /// The ops that have been given f32 in the place of a 16-bit operand.
  DenseSet<Operation *> readsWide;
};
} // namespace

/// Expects to have seen the users of the user.
bool Widener::takesWide(OpOperand &use) const {
  Operation *user = use.getOwner();
  // A view before a cast lies between two operators, and is cheaper in 16 bits.
  if (isWidening(user))
    return !isView(use.get().getDefiningOp());
  return computes(user) || testsSign(user) || isa<tensor::DimOp>(user) ||
         (passesOn(user) && mayBeWide.contains(user));
}

/// Makes `op` take and give floats of `type`. It gets casts of its own, which
/// can join its kernel.
void Widener::computeAs(Operation *op, Type type) {
  auto needsCast = [&](Value value) {
    Type own = getElementTypeOrSelf(value);
    return isa<FloatType>(own) && own != type;
  };
  rewriter.setInsertionPoint(op);
  for (OpOperand &use : op->getOpOperands())
    if (Value operand = use.get(); needsCast(operand))
      op->replaceUsesOfWith(operand,
                            rewriter.emit<CastOp>(op->getLoc(), operand, type));
  if (auto pad = dyn_cast<PadOp>(op))
    pad.setValueAttr(getScalarAttr(
        type, cast<FloatAttr>(pad.getValue()).getValueAsDouble()));
  if (Value result = op->getResult(0); needsCast(result))
    result.setType(getTensorType(result).clone(type));
}

void Widener::castResult(Operation *op, Type type) {
  rewriter.setInsertionPointAfter(op);
  auto cast = CastOp::create(rewriter, op->getLoc(), op->getResult(0), type);
  op->getResult(0).replaceAllUsesExcept(cast, cast);
}

void Widener::widen(Operation *op) {
  Value result = op->getResult(0);
  Type f32 = rewriter.getF32Type(), type = getElementTypeOrSelf(result);
  bool staysWide = mayBeWide.contains(op), isFed = readsWide.contains(op);

  if (isa<CastOp>(op)) {
    bool isDropped = staysWide && op->hasAttr(kOptionalAttr);
    if (isDropped)
      readsWide.insert_range(result.getUsers());
    if (isDropped || isFed)
      rewriter.replaceOp(op, op->getOperand(0));
  } else if (staysWide && accumulatesInF32(op)) {
    // With nothing between the two, fusion gives them one kernel.
    readsWide.insert_range(result.getUsers());
    castResult(op, f32);
  } else if (isFed || (staysWide && computes(op))) {
    computeAs(op, f32);
    if (staysWide)
      readsWide.insert_range(result.getUsers());
    else if (!isa<CompareOp>(op))
      castResult(op, type);
  }
}

/// Any number of updates may fall on one element, whose total would then drift.
void Widener::widenLongScatter(ScatterOp op) {
  auto type = dyn_cast<FloatType>(op.getType().getElementType());
  if (!type || type.isF64() || !makesNumbers(op))
    return;
  Dim count = Dim::product(rewriter.shapes.getShape(op.getIndices()));
  bool isShort = count.isAtMost(kMaxShortScatter);
  if (isShort && type.isF32())
    return;
  computeAs(op, isShort ? rewriter.getF32Type() : rewriter.getF64Type());
  castResult(op, type);
}

void Widener::run(func::FuncOp function) {
  SmallVector<Operation *> ops;
  function.walk([&](ShapedOpInterface op) { ops.push_back(op); });
  for (Operation *op : llvm::reverse(ops))
    if (has16BitFloats(op->getResult(0)) && !op->use_empty() &&
        llvm::all_of(op->getUses(),
                     [&](OpOperand &use) { return takesWide(use); }))
      mayBeWide.insert(op);
  for (Operation *op : ops)
    widen(op);
  function.walk([&](ScatterOp op) { widenLongScatter(op); });
}

namespace {
struct WidenArithmeticPass
    : impl::WidenArithmeticPassBase<WidenArithmeticPass> {
  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      Widener(getOperation()).run(function);
  }
};
} // namespace

} // namespace kiln
