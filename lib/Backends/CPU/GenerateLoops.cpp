// Replaces each kernel on tensors by the loops of one task, and tells its
// launches how many tasks there are.

#include "Encoding.h"
#include "Nests.h"
#include "Schedules.h"
#include "Winograd.h"
#include "kiln/Linalg/Launches.h"

#include "kiln/Backends/CPU/CpuTarget.h"
#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Dialect/Program.h"

#include "mlir/Dialect/AMX/AMXDialect.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace kiln {
#define GEN_PASS_DEF_GENERATELOOPSPASS
#include "kiln/Backends/CPU/Passes.h.inc"

using namespace cpu;

static bool hasItsWeights(KernelAnalysis &analysis, ScheduleAttr schedule) {
  if (isEncoded(schedule))
    return analysis.kernel->hasAttr(kEncodedAttr);
  std::optional<Winograd> winograd = Winograd::get(schedule);
  return !winograd || analysis.kernel.getArgumentTypes().back() ==
                          winograd->getWeightType(*analysis.matchContraction(),
                                                  schedule.getTileColumns());
}

static Dim emitNest(KernelBuilder &b, ScheduleAttr schedule,
                    const CpuTarget &target) {
  switch (schedule.getStrategy()) {
  case Strategy::Map:
    return emitMap(b, *b.analysis.matchMap(), schedule);
  case Strategy::Contraction:
    return emitContraction(b, *b.analysis.matchContraction(), schedule, target);
  case Strategy::Winograd2:
  case Strategy::Winograd4:
    return emitWinograd(b, *b.analysis.matchContraction(), schedule, target);
  case Strategy::Attention:
    return emitAttention(b, *b.analysis.matchAttention(), schedule);
  }
  llvm_unreachable("unknown strategy");
}

/// Emits the kernel's body, and returns its number of tasks. The border of a
/// padded result is a task of its own, the first.
static Dim emitTasks(KernelBuilder &b, ScheduleAttr schedule,
                     const CpuTarget &target) {
  auto pads = b.analysis.kernel.getOps<tensor::PadOp>();
  if (pads.empty())
    return emitNest(b, schedule, target);
  Dim tasks;
  b.when(
      b.isLess(0, b.task),
      [&] {
        b.task = b.pin(b.task - 1);
        tasks = emitNest(b, schedule, target);
      },
      [&] { emitBorder(b, *pads.begin()); });
  return tasks + 1;
}

static LogicalResult generateLoops(func::FuncOp kernel,
                                   ArrayRef<LaunchOp> launches,
                                   const CpuTarget &target,
                                   ShapeAnalysis &shapes) {
  if (failed(verifySchedule(kernel, launches, target)))
    return failure();
  ScheduleAttr schedule = getSchedule(kernel);
  KernelAnalysis analysis(kernel);
  if (!hasItsWeights(analysis, schedule))
    return kernel.emitError(
        "kiln-pack-operands must transform the weights first");

  BufferKernel buffers = createBufferKernel(kernel);
  KernelBuilder b(analysis, buffers, target.vectorBytes);
  Dim tasks = emitTasks(b, schedule, target);
  for (LaunchOp launch : launches) {
    setTasks(launch, tasks, b.scratchBytes, shapes);
    launch->setAttr(ScheduleAttr::kName, schedule);
  }
  kernel.erase();
  eraseUnusedOperands(buffers, launches);
  return success();
}

namespace {
struct GenerateLoopsPass : impl::GenerateLoopsPassBase<GenerateLoopsPass> {
  void runOnOperation() override {
    ShapeAnalysis shapes;
    if (failed(forEachKernel(getOperation(), getCpuTarget(getOperation()),
                             generateLoops, shapes)))
      return signalPassFailure();
    for (func::FuncOp entry : getEntryPoints(getOperation()))
      eraseDeadOps(entry);
  }
};
} // namespace

} // namespace kiln
