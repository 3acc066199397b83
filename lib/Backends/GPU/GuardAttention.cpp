// Tells a causal attention kernel where it may not skip the later keys: a
// weight of 0 times a value that is not finite is NaN.

#include "Engine.h"
#include "KernelAttributes.h"
#include "kiln/Linalg/FirstKernels.h"

#include "kiln/Linalg/Packing.h"

#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Dialect/CausalMask.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln {
#define GEN_PASS_DEF_GPUGUARDATTENTIONPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using namespace kiln::gpu;

/// For each head of `x`, 0 if its elements are finite, and otherwise NaN.
static Value sumZeroTimes(ImplicitLocOpBuilder &b, Value x, Value empty) {
  using enum utils::IteratorType;
  Value zero = arith::ConstantOp::create(b, b.getF32FloatAttr(0));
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
static void returnGuard(func::FuncOp kernel, const GpuTarget &target) {
  KernelAnalysis analysis(kernel);
  AttentionOp op = analysis.matchAttention()->op;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Shape shape = analysis.getShape(op.getValue());
  Value empty = tensor::EmptyOp::create(
      b, materialize(b, b.getLoc(), ArrayRef(shape).take_front(2)),
      b.getF32Type());
  Value guard = sumZeroTimes(b, op.getValue(), empty);
  if (op->hasAttr(kAddedMaskAttr)) {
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
  KernelAnalysis rest(kernel);
  kernel->setAttr(ScheduleAttr::kName,
                  selectMapSchedule(rest, *rest.matchMap(), target));
}

static LogicalResult guard(func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                           const GpuTarget &target) {
  ScheduleAttr schedule = getSchedule(kernel);
  if (!schedule || schedule.getStrategy() != Strategy::Attention)
    return success();
  if (failed(verifySchedule(kernel, launches, target)))
    return failure();
  KernelAnalysis analysis(kernel);
  AttentionOp op = analysis.matchAttention()->op;
  Shape shape = analysis.getShape(op.getValue());
  if (!op.getCausal() || op->hasAttr(kGuardAttr) ||
      shape[2].isAtMost(schedule.getTaskRows()))
    return success();

  func::FuncOp first = cloneKernel(kernel, "guard_");
  returnGuard(first, target);
  for (LaunchOp launch : launches)
    launchFirst(first, ArrayRef(shape).take_front(2), launch);
  op->setAttr(kGuardAttr,
              Builder(op).getI64IntegerAttr(kernel.getNumArguments()));
  appendArgument(kernel, first.getResultTypes().front());
  return success();
}

namespace {
struct GpuGuardAttentionPass
    : impl::GpuGuardAttentionPassBase<GpuGuardAttentionPass> {
  void runOnOperation() override {
    if (failed(
            forEachKernel(getOperation(), getGpuTarget(getOperation()), guard)))
      signalPassFailure();
  }
};
} // namespace

} // namespace kiln
