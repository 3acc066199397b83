// Tells an attention kernel where it may not skip the keys that are hidden: a
// weight of 0 times a value that is not finite is NaN, and so is the sum of a
// mask and a score that is.

#include "Algorithms.h"

#include "kiln/Dialect/CausalMask.h"
#include "kiln/Linalg/FirstKernels.h"
#include "kiln/Linalg/Packing.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"

namespace kiln::codegen {

/// For each head of `x`, 0 if its elements are finite, and otherwise NaN.
static Value sumZeroTimes(ImplicitLocOpBuilder &b, Value x, Value empty) {
  using enum utils::IteratorType;
  Value zero =
      arith::ConstantOp::create(b, b.getZeroAttr(getElementTypeOrSelf(empty)));
  Value zeros = linalg::FillOp::create(b, zero, empty).getResult(0);
  AffineMap all = b.getMultiDimIdentityMap(4);
  auto add = [&](OpBuilder &nested, Location loc, ValueRange terms) {
    Value element = convertScalarToDtype(nested, loc, terms[0], zero.getType(),
                                         /*isUnsignedCast=*/false);
    Value term = arith::MulFOp::create(nested, loc, element, zero);
    Value sum = arith::AddFOp::create(nested, loc, terms[1], term);
    linalg::YieldOp::create(nested, loc, sum);
  };
  return linalg::GenericOp::create(
             b, zeros.getType(), x, zeros, {all, all.getMajorSubMap(2)},
             {parallel, parallel, reduction, reduction}, add)
      .getResult(0);
}

/// Has `kernel` return the guard in place of its result.
static void returnGuard(func::FuncOp kernel, bool checksKeys) {
  KernelAnalysis analysis(kernel);
  AttentionOp op = analysis.matchAttention()->op;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Shape shape = analysis.getShape(op.getValue());
  Value empty = tensor::EmptyOp::create(
      b, materialize(b, b.getLoc(), ArrayRef(shape).take_front(2)),
      analysis.matchAttention()->getAccumulatorType());
  Value guard = sumZeroTimes(b, op.getValue(), empty);
  if (checksKeys) {
    using enum utils::IteratorType;
    AffineMap each = b.getMultiDimIdentityMap(2);
    auto add = [](OpBuilder &nested, Location loc, ValueRange terms) {
      Value sum = arith::AddFOp::create(nested, loc, terms[0], terms[1]);
      linalg::YieldOp::create(nested, loc, sum);
    };
    guard =
        linalg::GenericOp::create(
            b, empty.getType(), {guard, sumZeroTimes(b, op.getKey(), empty)},
            empty, {each, each, each}, {parallel, parallel}, add)
            .getResult(0);
  }
  kernel.front().getTerminator()->setOperands(guard);
  kernel.setType(b.getFunctionType(kernel.getArgumentTypes(), guard.getType()));
  eraseDeadOps(kernel);
  kernel->removeAttr(ScheduleAttr::kName);
}

static void guard(KernelAnalysis &analysis, const AttentionTiling &tiling,
                  ArrayRef<LaunchOp> launches) {
  func::FuncOp kernel = analysis.kernel;
  AttentionOp op = analysis.matchAttention()->op;
  Shape shape = analysis.getShape(op.getValue());
  bool skipsMasked = op.getMask() && tiling.keyUnit != 0;
  if (!(op.getCausal() || skipsMasked) || op->hasAttr(kGuardAttr) ||
      shape[2].isAtMost(std::max(tiling.queries.unit, tiling.keyUnit)))
    return;

  func::FuncOp first = cloneKernel(kernel, "guard_");
  returnGuard(first, skipsMasked || op->hasAttr(kAddedMaskAttr));
  for (LaunchOp launch : launches)
    launchFirst(first, ArrayRef(shape).take_front(2), launch);
  op->setAttr(kGuardAttr,
              Builder(op).getI64IntegerAttr(kernel.getNumArguments()));
  appendArgument(kernel, first.getResultTypes().front());
}

void guardAttention(ModuleOp module, GetTiling getTiling) {
  auto launches = findLaunches(module);
  for (func::FuncOp kernel : getLinalgKernels(module)) {
    if (kernel.getOps<AttentionOp>().empty())
      continue;
    KernelAnalysis analysis(kernel);
    if (std::optional<Tiling> tiling = getTiling(analysis))
      guard(analysis, std::get<AttentionTiling>(tiling->algorithm),
            launches[kernel.getNameAttr()]);
  }
}

} // namespace kiln::codegen
