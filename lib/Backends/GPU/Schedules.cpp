// The passes that choose a GPU schedule for each kernel and check it.

#include "Engine.h"
#include "Nests.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Linalg/Packing.h"

#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Linalg/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Pass/PassManager.h"

#include <functional>

namespace kiln {
#define GEN_PASS_DEF_GPUADDVARIANTSPASS
#define GEN_PASS_DEF_GPUSELECTSCHEDULEPASS
#define GEN_PASS_DEF_GPUSEPARATESPARSEPASS
#define GEN_PASS_DEF_GPUVERIFYSCHEDULEPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using namespace gpu;

static bool hasAttention(func::FuncOp kernel) {
  return !kernel.getOps<AttentionOp>().empty();
}

LogicalResult gpu::verifySchedule(func::FuncOp kernel,
                                  ArrayRef<LaunchOp> launches,
                                  const GpuTarget &target) {
  auto refuse = [&] { return refuseSchedule(kernel); };
  ScheduleAttr schedule = requireSchedule(kernel);
  if (!schedule)
    return failure();
  KernelAnalysis analysis(kernel);
  switch (schedule.getStrategy()) {
  case Strategy::Map:
    if (hasAttention(kernel))
      return refuse() << "attention can only become a `map` before the "
                         "`schedule` stage";
    if (failed(analysis.matchMap()))
      return failure();
    return verifyMapSchedule(schedule, refuse);
  case Strategy::Contraction:
    if (!hasAttention(kernel) && failed(analysis.matchMap()))
      return failure();
    [[fallthrough]];
  case Strategy::Attention:
    return verifyEngineSchedule(analysis, schedule, launches, target, refuse);
  default:
    return refuse() << target.name << " has no strategy `"
                    << stringifyStrategy(schedule.getStrategy()) << "`";
  }
}

namespace {
struct GpuSeparateSparsePass
    : impl::GpuSeparateSparsePassBase<GpuSeparateSparsePass> {
  void runOnOperation() override {
    separateSparse(getOperation(), [](const Contraction &c, LaunchOp launch) {
      return suitsEngine(c) && canBeSparse(c, launch);
    });
  }
};

struct GpuAddVariantsPass : impl::GpuAddVariantsPassBase<GpuAddVariantsPass> {
  void runOnOperation() override {
    FailureOr<GpuTarget> target = getGpuTarget(getOperation());
    if (failed(target))
      return signalPassFailure();
    kiln::gpu::addVariants(getOperation(), *target);
  }
};

struct GpuSelectSchedulePass
    : impl::GpuSelectSchedulePassBase<GpuSelectSchedulePass> {
  LogicalResult selectSchedule(func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                               const GpuTarget &target) {
    Attribute given = kernel->getAttr(ScheduleAttr::kName);
    auto schedule = dyn_cast_if_present<ScheduleAttr>(given);
    if (given && (!schedule || schedule.getStrategy() != Strategy::Map))
      return success();

    KernelAnalysis whole(kernel);
    if (ScheduleAttr tiled =
            given ? nullptr : selectEngineSchedule(whole, launches, target)) {
      kernel->setAttr(ScheduleAttr::kName, tiled);
      return success();
    }

    // Anything can be a map: attention then computes each score where it is
    // needed, so that memory stays linear in the length.
    if (hasAttention(kernel)) {
      OpPassManager expand(func::FuncOp::getOperationName());
      expand.addPass(createToLinalgPass({.expandAttention = true}));
      if (failed(runPipeline(expand, kernel)))
        return failure();
    }
    KernelAnalysis analysis(kernel);
    FailureOr<MapNest> nest = analysis.matchMap();
    if (succeeded(nest) && !given)
      kernel->setAttr(ScheduleAttr::kName,
                      selectMapSchedule(analysis, *nest, target));
    return nest;
  }

  void runOnOperation() override {
    if (failed(forEachKernel(
            getOperation(), getGpuTarget(getOperation()),
            std::bind_front(&GpuSelectSchedulePass::selectSchedule, this))))
      signalPassFailure();
  }
};

struct GpuVerifySchedulePass
    : impl::GpuVerifySchedulePassBase<GpuVerifySchedulePass> {
  void runOnOperation() override {
    if (failed(forEachKernel(getOperation(), getGpuTarget(getOperation()),
                             gpu::verifySchedule)))
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};
} // namespace

} // namespace kiln
