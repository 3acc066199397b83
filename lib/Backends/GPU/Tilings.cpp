// Tells the algorithms what a GPU's schedule means for them, and the passes
// that run them.

#include "Engine.h"

#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Tile/Tiling.h"

namespace kiln {
#define GEN_PASS_DEF_GPUGUARDATTENTIONPASS
#define GEN_PASS_DEF_GPUTILEPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using namespace gpu;

static std::optional<Tiling> getGpuTiling(KernelAnalysis &analysis) {
  ScheduleAttr schedule = getSchedule(analysis.kernel);
  int64_t rows = schedule.getTaskRows(), columns = schedule.getTaskColumns();
  // Each thread fills one vector of a border.
  auto getBorder = [&](int64_t threads) {
    return MapTiling{.width = GpuTarget::kAccessBytes /
                              getByteWidth(analysis.kernel.getResultTypes()[0]),
                     .items = threads};
  };
  if (schedule.getStrategy() == Strategy::Map)
    return Tiling{MapTiling{.width = schedule.getTileColumns(),
                            .items = rows,
                            .team = columns,
                            .unroll = schedule.getUnroll()},
                  getBorder(rows * columns)};
  if (schedule.getStrategy() == Strategy::Contraction) {
    ContractionPlan plan(*analysis.matchContraction(), schedule);
    return Tiling{ContractionTiling{.rows = {rows, rows},
                                    .columns = {columns, columns},
                                    .depth = schedule.getDepth(),
                                    .order = BlockOrder::Banded,
                                    .dot = schedule},
                  getBorder(plan.getResources().warps * kWarpLanes)};
  }
  AttentionPlan plan(analysis, *analysis.matchAttention(), schedule);
  return Tiling{AttentionTiling{.queries = {rows, rows},
                                .keys = columns,
                                .keyFeatures = plan.keyTile.columns,
                                .valueFeatures = plan.valueTile.rows,
                                .usesExp2 = true,
                                .dot = schedule},
                getBorder(plan.getResources().warps * kWarpLanes)};
}

/// Whether kiln-gpu-prepare-contractions has nothing left to do for `kernel`.
static bool isPrepared(func::FuncOp kernel) {
  ScheduleAttr schedule = getSchedule(kernel);
  if (schedule.getStrategy() != Strategy::Contraction)
    return true;
  return schedule.getSlices() == 1 &&
         (!isEncoded(schedule) || findWords(kernel, schedule)) &&
         (!schedule.getPack() ||
          KernelAnalysis(kernel).matchContraction()->panelWidth);
}

namespace {
struct GpuGuardAttentionPass
    : impl::GpuGuardAttentionPassBase<GpuGuardAttentionPass> {
  void runOnOperation() override {
    auto verify = [](func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                     const GpuTarget &target) {
      return success(kernel.getOps<AttentionOp>().empty() ||
                     succeeded(gpu::verifySchedule(kernel, launches, target)));
    };
    if (failed(forEachKernel(getOperation(), getGpuTarget(getOperation()),
                             verify)))
      return signalPassFailure();
    guardAttention(getOperation(), getGpuTiling);
  }
};

struct GpuTilePass : impl::GpuTilePassBase<GpuTilePass> {
  void runOnOperation() override {
    auto verify = [](func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                     const GpuTarget &target) -> LogicalResult {
      if (failed(gpu::verifySchedule(kernel, launches, target)))
        return failure();
      if (!isPrepared(kernel))
        return kernel.emitError("kiln-gpu-prepare-contractions must run first");
      return success();
    };
    if (failed(forEachKernel(getOperation(), getGpuTarget(getOperation()),
                             verify)))
      return signalPassFailure();
    tileKernels(getOperation(), getGpuTiling);
  }
};
} // namespace

} // namespace kiln
