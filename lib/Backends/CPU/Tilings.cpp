// Tells the algorithms what a CPU's schedule means for them, and the passes
// that run them.

#include "Encoding.h"
#include "Schedules.h"
#include "kiln/Tile/Winograd.h"

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Backends/Common/Choice.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Tile/Tiling.h"

namespace kiln {
#define GEN_PASS_DEF_CPUGUARDATTENTIONPASS
#define GEN_PASS_DEF_CPUTILEPASS
#include "kiln/Backends/CPU/Passes.h.inc"

using namespace cpu;

/// The terms in a step of a depth that is dynamic, and the most steps whose
/// sums are added in f32.
constexpr int64_t kDynamicDepth = 2048, kManySteps = 32;

static MapTiling getMapTiling(ScheduleAttr schedule, const CpuTarget &target) {
  return {.width = schedule.getTileColumns(),
          .task = {{schedule.getTaskRows(), schedule.getTaskColumns()}},
          .strip = schedule.getDepth(),
          .unroll = schedule.getUnroll(),
          .accumulatorBytes = target.vectorBytes,
          .accumulators = kChains};
}

/// Static rows get the lowest tiles that are no more, and no block is larger
/// than all the `lines` of them.
static BlockSide cutRows(const Dim &rows, ScheduleAttr schedule,
                         const Dim &lines = 1) {
  using llvm::divideCeilSigned;
  int64_t height = schedule.getTileRows();
  int64_t tiles = schedule.getTaskRows() / height;
  if (int64_t total = rows.getConstant().value_or(0)) {
    int64_t needed = divideCeilSigned(total, height);
    height = divideCeilSigned(total, needed);
    if (lines == 1)
      tiles = std::min(tiles, needed);
  }
  return {tiles * height, height, /*evensOut=*/true};
}

/// Whole panels that hold `size`, or `most` if that is fewer.
static int64_t fitPanels(const Dim &size, int64_t panel, int64_t most) {
  return std::clamp<int64_t>(
      llvm::alignTo(size.getConstant().value_or(most), panel), panel, most);
}

/// Cuts the outermost loop of the depth into the fewest equal steps that each
/// have at most the schedule's depth, if its size has such a divisor.
static int64_t getStep(const Contraction &c, ScheduleAttr schedule) {
  std::optional<int64_t> total = getTripCount(c.depth).getConstant();
  if (!total)
    return kDynamicDepth;
  if (isEncoded(schedule) || schedule.getDepth() == 0 ||
      *total <= schedule.getDepth())
    return std::max<int64_t>(*total, 1);
  int64_t outermost = c.depth.front().size.getStaticSize();
  if (schedule.getStage() && c.depth.size() == 1)
    outermost /= schedule.getUnroll();
  int64_t fewest =
      std::min(outermost, llvm::divideCeilSigned(*total, schedule.getDepth()));
  for (int64_t count = fewest; count <= 2 * fewest; ++count)
    if (outermost % count == 0)
      return *total / count;
  return *total;
}

static BlockOrder getOrder(ScheduleAttr schedule) {
  return schedule.getSplit() == Side::Rows ? BlockOrder::RowMajor
                                           : BlockOrder::ColumnMajor;
}

static ContractionTiling getContractionTiling(const Contraction &c,
                                              ScheduleAttr schedule) {
  ArrayRef<Loop> lines = c.getLines();
  BlockSide rows =
      cutRows(getTripCount(ArrayRef(c.rows).drop_front(lines.size())), schedule,
              getTripCount(lines));
  int64_t panel = schedule.getTileColumns();
  Choice dot = Choice::of(schedule);
  dot.task[0] = rows.size;
  dot.tile[0] = rows.unit;
  return {
      .rows = rows,
      .columns = {fitPanels(c.columns.size, panel, schedule.getTaskColumns()),
                  panel},
      .depth = getStep(c, schedule),
      .order = getOrder(schedule),
      .maxSteps = kManySteps,
      .specialisesOneStep = true,
      .dot = dot.get(schedule.getContext())};
}

static WinogradTiling getWinogradTiling(const Contraction &c,
                                        ScheduleAttr schedule,
                                        const CpuTarget &target) {
  Winograd winograd = *Winograd::get(schedule);
  BlockSide blocks =
      cutRows(getTripCount(winograd.getBlocks(*match3x3(c))), schedule);
  int64_t panel = schedule.getTileColumns();
  Choice dot{Strategy::Contraction, {blocks.unit, panel}, {blocks.size, panel}};
  Choice direct = dot;
  direct.tile[0] = direct.task[0] = winograd.getOutputs();
  dot.unroll = schedule.getUnroll();
  dot.outer = Side::Columns;
  dot.prefetch = schedule.getPrefetch();
  return {.winograd = winograd,
          .blocks = blocks,
          .columns = {schedule.getTaskColumns(), panel},
          .order = getOrder(schedule),
          .width = target.vectorBytes / getByteWidth(c.accumulator),
          .dot = dot.get(schedule.getContext()),
          .directDot = direct.get(schedule.getContext())};
}

static AttentionTiling getAttentionTiling(KernelAnalysis &analysis,
                                          ScheduleAttr schedule) {
  constexpr int64_t kDynamicFeatures = 256;
  AttentionOp op = analysis.matchAttention()->op;
  Shape query = analysis.getShape(op.getQuery());
  Shape value = analysis.getShape(op.getValue());
  BlockSide queries = cutRows(query[2], schedule);
  int64_t panel = schedule.getTileColumns();
  Choice dot{
      Strategy::Contraction, {queries.unit, panel}, {queries.unit, panel}};
  dot.unroll = schedule.getUnroll();
  dot.pack = true;
  auto getFeatures = [&](const Dim &size) {
    return std::max<int64_t>(size.getConstant().value_or(kDynamicFeatures), 1);
  };
  return {.queries = queries,
          .keys = fitPanels(value[2], panel, schedule.getDepth()),
          .keyFeatures = getFeatures(query[3]),
          .valueFeatures =
              static_cast<int64_t>(llvm::alignTo(getFeatures(value[3]), panel)),
          .keyUnit = panel,
          .widens = true,
          .dot = dot.get(schedule.getContext())};
}

static std::optional<Tiling> getTiling(const CpuTarget &target,
                                       KernelAnalysis &analysis) {
  ScheduleAttr schedule = getSchedule(analysis.kernel);
  MapTiling border{.width = target.vectorBytes /
                            getByteWidth(analysis.kernel.getResultTypes()[0]),
                   .task = {{1, 1}}};
  switch (schedule.getStrategy()) {
  case Strategy::Map:
    return Tiling{getMapTiling(schedule, target), border};
  case Strategy::Contraction:
    return Tiling{getContractionTiling(*analysis.matchContraction(), schedule),
                  border};
  case Strategy::Attention:
    return Tiling{getAttentionTiling(analysis, schedule), border};
  case Strategy::Winograd2:
  case Strategy::Winograd4:
    return Tiling{
        getWinogradTiling(*analysis.matchContraction(), schedule, target),
        border};
  }
  llvm_unreachable("unknown strategy");
}

static LogicalResult checkWeights(func::FuncOp kernel, ArrayRef<LaunchOp>,
                                  const CpuTarget &) {
  ScheduleAttr schedule = getSchedule(kernel);
  std::optional<Winograd> winograd = Winograd::get(schedule);
  if (isEncoded(schedule)
          ? !getEncodedArguments(kernel).empty()
          : !winograd || kernel.getArgumentTypes().back() ==
                             winograd->getWeightType(
                                 *KernelAnalysis(kernel).matchContraction(),
                                 schedule.getTileColumns()))
    return success();
  return kernel.emitError(
      "kiln-pack-operands must transform the weights first");
}

/// Runs `transform` if every kernel has a schedule that can be obeyed.
static LogicalResult runWithTilings(ModuleOp module,
                                    void (*transform)(ModuleOp, GetTiling)) {
  FailureOr<CpuTarget> target = getCpuTarget(module);
  if (failed(forEachKernel(module, target, verifySchedule)) ||
      (transform == tileKernels &&
       failed(forEachKernel(module, target, checkWeights))))
    return failure();
  transform(module, std::bind_front(getTiling, std::cref(*target)));
  return success();
}

namespace {
struct CpuGuardAttentionPass
    : impl::CpuGuardAttentionPassBase<CpuGuardAttentionPass> {
  void runOnOperation() override {
    if (failed(runWithTilings(getOperation(), guardAttention)))
      signalPassFailure();
  }
};

struct CpuTilePass : impl::CpuTilePassBase<CpuTilePass> {
  void runOnOperation() override {
    if (failed(runWithTilings(getOperation(), tileKernels)))
      signalPassFailure();
  }
};
} // namespace

ScheduleAttr cpu::getDotSchedule(tile::DotOp dot, const CpuTarget &target) {
  if (auto given = dot->getAttrOfType<ScheduleAttr>(ScheduleAttr::kName))
    return given;
  constexpr int64_t kRows = 6;
  int64_t width = target.vectorBytes / getByteWidth(dot.getType());
  ArrayRef<int64_t> shape = dot.getType().getShape();
  int64_t vectors = std::min((target.vectorRegisters - 1) / (kRows + 1),
                             llvm::divideCeilSigned(shape[1], width));
  std::array tile{std::min(kRows, shape[0]), vectors * width};
  Choice choice{Strategy::Contraction, tile, tile};
  choice.unroll = 4;
  choice.outer = Side::Columns;
  return choice.get(dot.getContext());
}

} // namespace kiln
