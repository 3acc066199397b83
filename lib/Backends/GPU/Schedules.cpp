// The parameters of a GPU's schedule, and the passes that choose one for each
// kernel and check it.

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

void Schedule::map(ScheduleMapper &mapper) {
  constexpr int64_t kMaxUnroll = 64;
  mapper.mapStrategy(strategy, {"map", "contraction", "gemv", "attention"});
  bool isPipelined = strategy != Strategy::Map && !isGemv();
  if (!isGemv())
    mapper.map("tile", tile);
  mapper.map("task", task);
  if (strategy == Strategy::Map)
    mapper.map("unroll", unroll, 1, kMaxUnroll);
  if (isForContraction()) {
    mapper.map("depth", blockK, 0);
    mapper.map("pack", pack);
  }
  if (isPipelined) {
    mapper.map("instruction", instruction, {"fma", "mma", "wgmma"});
    mapper.map("stages", stages, 0, kMaxStages);
  }
  if (isForContraction())
    mapper.map("slices", splitK, 1);
  if (isPipelined)
    mapper.map("tma", tma);
  if (isForContraction())
    mapper.map("bits", bits, 0);
  if (strategy == Strategy::Contraction)
    mapper.map("sparse", sparse, 0);

  // Release 0.1, and so its tuning records, spell a GEMV in this way.
  if (strategy == Strategy::Contraction && stages == 0 && tile == task &&
      instruction == Instruction::Fma && !tma && sparse == 0)
    strategy = Strategy::Gemv;
  else
    mapper.require(
        !isPipelined || stages > 0,
        "tiles need `stages`; for few rows, use the strategy `gemv`");
}

static bool hasAttention(func::FuncOp kernel) {
  return !kernel.getOps<AttentionOp>().empty();
}

LogicalResult gpu::verifySchedule(func::FuncOp kernel,
                                  ArrayRef<LaunchOp> launches,
                                  const GpuTarget &target) {
  FailureOr<Schedule> schedule = Schedule::read(kernel);
  if (failed(schedule))
    return failure();
  KernelAnalysis analysis(kernel);
  if (!hasAttention(kernel) && schedule->strategy != Strategy::Attention &&
      failed(analysis.matchMap()))
    return failure();
  if (schedule->strategy != Strategy::Map)
    return verifyEngineSchedule(analysis, *schedule, launches, target);
  if (hasAttention(kernel))
    return refuseSchedule(kernel)
           << "attention can only become a `map` before the `schedule` stage";
  return verifyMapSchedule(kernel, target);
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
    // A given schedule that cannot be read is for the verifier to report.
    if (std::optional<Schedule> schedule = Schedule::find(given))
      schedule->attachTo(kernel);
    if (given && !findMapSchedule(kernel))
      return success();

    KernelAnalysis whole(kernel);
    if (std::optional<Schedule> tiled =
            given ? std::nullopt
                  : selectEngineSchedule(whole, launches, target)) {
      tiled->attachTo(kernel);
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
      selectMapSchedule(analysis, *nest, target).attachTo(kernel);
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
