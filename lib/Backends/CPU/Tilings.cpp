// Tells the algorithms what a CPU's schedule means for them, and the passes
// that run them.

#include "Encoding.h"
#include "Schedules.h"
#include "kiln/Tile/Winograd.h"

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Tile/Chains.h"

namespace kiln {
#define GEN_PASS_DEF_CPUCHAINPASS
#define GEN_PASS_DEF_CPUGUARDATTENTIONPASS
#define GEN_PASS_DEF_CPUTILEPASS
#include "kiln/Backends/CPU/Passes.h.inc"

using namespace cpu;

/// The terms in a step of a K that is dynamic, and the most steps whose
/// sums are added in f32.
constexpr int64_t kDynamicK = 2048, kManySteps = 32;

static MapTiling getMapTiling(const Schedule &schedule,
                              const CpuTarget &target) {
  return {.width = schedule.tile.columns,
          .items = schedule.tile.rows,
          .task = {{schedule.task.rows, schedule.task.columns}},
          .strip = schedule.blockK,
          .unroll = schedule.unroll,
          .accumulatorBytes = target.vectorBytes,
          .accumulators = kChains};
}

/// Static rows get the lowest tiles that are no more, and no block is larger
/// than all the `lines` of them.
static BlockSide cutRows(const Dim &rows, const Schedule &schedule,
                         const Dim &lines = 1) {
  using llvm::divideCeilSigned;
  int64_t height = schedule.tile.rows;
  int64_t tiles = schedule.task.rows / height;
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

/// Cuts the outermost loop of K into the fewest equal steps that each
/// have at most the schedule's `blockK`, if its size has such a divisor.
static int64_t getStep(const Contraction &c, const Schedule &schedule) {
  std::optional<int64_t> total = getTripCount(c.k).getConstant();
  // With one loop, the last step of an operand that is not packed may be short.
  if (!schedule.pack && !schedule.stage && schedule.blockK != 0 &&
      c.k.size() == 1)
    return schedule.blockK;
  if (!total)
    return kDynamicK;
  if (isEncoded(schedule) || schedule.blockK == 0 || *total <= schedule.blockK)
    return std::max<int64_t>(*total, 1);
  int64_t outermost = c.k.front().size.getStaticSize();
  if (schedule.strategy == Strategy::Strassen)
    outermost /= 2 * schedule.unroll;
  else if (schedule.stage && c.k.size() == 1)
    outermost /= schedule.unroll;
  int64_t fewest =
      std::min(outermost, llvm::divideCeilSigned(*total, schedule.blockK));
  for (int64_t count = fewest; count <= 2 * fewest; ++count)
    if (outermost % count == 0)
      return *total / count;
  return *total;
}

std::optional<Strassen> cpu::getStrassen(const Contraction &c,
                                         const Schedule &schedule) {
  if (schedule.strategy != Strategy::Strassen)
    return std::nullopt;
  return Strassen{c, schedule.tile.columns, getStep(c, schedule)};
}

static BlockOrder getOrder(const Schedule &schedule) {
  return schedule.split == Side::Rows ? BlockOrder::RowMajor
                                      : BlockOrder::ColumnMajor;
}

static ContractionTiling getContractionTiling(const Contraction &c,
                                              const Schedule &schedule) {
  ArrayRef<Loop> lines = c.getLines();
  BlockSide rows =
      cutRows(getTripCount(ArrayRef(c.rows).drop_front(lines.size())), schedule,
              getTripCount(lines));
  int64_t panel = schedule.tile.columns;
  Schedule dot = schedule;
  dot.task.rows = rows.size;
  dot.tile.rows = rows.unit;
  return {.rows = rows,
          .columns = {fitPanels(c.columns.size, panel, schedule.task.columns),
                      panel},
          .k = getStep(c, schedule),
          .order = getOrder(schedule),
          .maxSteps = kManySteps,
          .specialisesOneStep = true,
          .dot = dot.get(c.op->getContext())};
}

static ContractionTiling getStrassenTiling(const Contraction &c,
                                           const Schedule &schedule) {
  auto [height, panel] = schedule.tile;
  int64_t rows = fitPanels(getTripCount(c.rows), 2, schedule.task.rows);
  Schedule dot{.tile = {std::min(height, rows / 2), panel},
               .task = {rows / 2, panel},
               .unroll = schedule.unroll,
               .outer = Side::Columns};
  return {
      .rows = {rows, 2},
      .columns = {fitPanels(c.columns.size, 2 * panel, schedule.task.columns),
                  2 * panel},
      .k = getStep(c, schedule),
      .order = getOrder(schedule),
      .dot = dot.get(c.op->getContext()),
      .strassen = {{.height = dot.tile.rows,
                    .run = schedule.unroll,
                    .fewestRows = std::min(4 * height, rows / 2),
                    .prefetches = schedule.prefetch}}};
}

static WinogradTiling getWinogradTiling(const Contraction &c,
                                        const Schedule &schedule,
                                        const CpuTarget &target) {
  Winograd winograd = *getWinograd(schedule);
  BlockSide blocks =
      cutRows(getTripCount(winograd.getBlocks(*match3x3(c))), schedule);
  int64_t panel = schedule.tile.columns;
  Schedule dot{.tile = {blocks.unit, panel}, .task = {blocks.size, panel}};
  Schedule direct = dot;
  direct.tile.rows = direct.task.rows = winograd.getOutputs();
  dot.unroll = schedule.unroll;
  dot.outer = Side::Columns;
  dot.prefetch = schedule.prefetch;
  return {.winograd = winograd,
          .blocks = blocks,
          .columns = {schedule.task.columns, panel},
          .order = getOrder(schedule),
          .width = target.vectorBytes / getByteWidth(c.accumulator),
          .dot = dot.get(c.op->getContext()),
          .directDot = direct.get(c.op->getContext())};
}

static AttentionTiling getAttentionTiling(KernelAnalysis &analysis,
                                          const Schedule &schedule) {
  constexpr int64_t kDynamicFeatures = 256;
  AttentionOp op = analysis.matchAttention()->op;
  Shape query = analysis.getShape(op.getQuery());
  Shape value = analysis.getShape(op.getValue());
  // Keys and values are paired for each tile of queries, so a task has one.
  bool pairs = takesBf16(schedule.instruction);
  Schedule cut = schedule;
  cut.tile.rows = pairs ? schedule.task.rows : schedule.tile.rows;
  BlockSide queries = cutRows(query[2], cut);
  int64_t panel = schedule.tile.columns;
  Schedule dot{.tile = {std::min(queries.unit, schedule.tile.rows), panel},
               .task = {queries.unit, panel}};
  dot.unroll = schedule.unroll;
  dot.pack = true;
  if (pairs) {
    dot.instruction = schedule.instruction;
    dot.outer = Side::Columns;
  }
  auto getFeatures = [&](const Dim &size) {
    return std::max<int64_t>(size.getConstant().value_or(kDynamicFeatures), 1);
  };
  return {.queries = queries,
          .keys = fitPanels(value[2], panel, schedule.blockK),
          .keyFeatures = getFeatures(query[3]),
          .valueFeatures =
              static_cast<int64_t>(llvm::alignTo(getFeatures(value[3]), panel)),
          .keyUnit = panel,
          .widens = !pairs,
          .dot = dot.get(op.getContext())};
}

static std::optional<Tiling> getTiling(const CpuTarget &target,
                                       KernelAnalysis &analysis) {
  Schedule schedule = Schedule::of(analysis.kernel);
  MapTiling border{.width = target.vectorBytes /
                            getByteWidth(analysis.kernel.getResultTypes()[0]),
                   .task = {{1, 1}}};
  switch (schedule.strategy) {
  case Strategy::Map:
    return Tiling{getMapTiling(schedule, target), border};
  case Strategy::Contraction:
    return Tiling{getContractionTiling(*analysis.matchContraction(), schedule),
                  border};
  case Strategy::Strassen:
    return Tiling{getStrassenTiling(*analysis.matchContraction(), schedule),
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

/// In a chain, the weights stay in cache and a few rows stream past them.
static std::optional<Tiling> getLinkTiling(const CpuTarget &target,
                                           KernelAnalysis &analysis) {
  Schedule schedule = Schedule::of(analysis.kernel);
  if (schedule.strategy == Strategy::Map && schedule.tile.rows == 1 &&
      schedule.blockK == 0)
    return getTiling(target, analysis);
  if (schedule.strategy != Strategy::Contraction || isEncoded(schedule) ||
      schedule.instruction != Instruction::Fma)
    return std::nullopt;
  Contraction c = *analysis.matchContraction();
  // Only a copy widens the rows quickly.
  if (!c.panelWidth || !c.columns.size.isConstant() ||
      getElementTypeOrSelf(c.a.memory.buffer) != c.accumulator)
    return std::nullopt;
  constexpr int64_t kTilesInBlock = 32;
  schedule.task = {kTilesInBlock * schedule.tile.rows,
                   fitPanels(c.columns.size, c.panelWidth, INT32_MAX)};
  schedule.outer = Side::Rows;
  schedule.blockK = 0;
  schedule.stage = false;
  Tiling tiling = *getTiling(target, analysis);
  tiling.algorithm = getContractionTiling(c, schedule);
  return tiling;
}

static bool hasItsWeights(func::FuncOp kernel) {
  Schedule schedule = Schedule::of(kernel);
  auto getContraction = [&] {
    return *KernelAnalysis(kernel).matchContraction();
  };
  if (isEncoded(schedule))
    return !getEncodedArguments(kernel).empty();
  if (schedule.strategy == Strategy::Strassen)
    return kernel.getArgumentTypes().back() ==
           getStrassen(getContraction(), schedule)->getWeightType();
  std::optional<Winograd> winograd = getWinograd(schedule);
  return !winograd ||
         kernel.getArgumentTypes().back() ==
             winograd->getWeightType(getContraction(), schedule.tile.columns);
}

static LogicalResult checkWeights(func::FuncOp kernel, ArrayRef<LaunchOp>,
                                  const CpuTarget &) {
  if (hasItsWeights(kernel))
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

struct CpuChainPass : impl::CpuChainPassBase<CpuChainPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<CpuTarget> target = getCpuTarget(module);
    if (failed(forEachKernel(module, target, verifySchedule)))
      return signalPassFailure();
    if (!module->hasAttr(kNoChainsAttr))
      chainKernels(module, std::bind_front(getLinkTiling, std::cref(*target)),
                   cacheBytes ? cacheBytes : target->l2Bytes);
  }
};

struct CpuTilePass : impl::CpuTilePassBase<CpuTilePass> {
  void runOnOperation() override {
    if (failed(runWithTilings(getOperation(), tileKernels)))
      signalPassFailure();
  }
};
} // namespace

llvm::Expected<Schedule> cpu::getDotSchedule(tile::DotOp dot,
                                             const CpuTarget &target) {
  if (Attribute given = dot->getAttr(ScheduleAttr::kName))
    return Schedule::parse(given);
  constexpr int64_t kRows = 6;
  int64_t width = target.vectorBytes / getByteWidth(dot.getType());
  ArrayRef<int64_t> shape = dot.getType().getShape();
  int64_t rows = std::min(kRows, shape[0]);
  int64_t all = llvm::divideCeilSigned(shape[1], width);
  int64_t panels =
      llvm::divideCeilSigned(all, (target.vectorRegisters - 1) / (rows + 1));
  TileSize tile{rows, llvm::divideCeilSigned(all, panels) * width};
  return Schedule{
      .tile = tile, .task = tile, .unroll = 4, .outer = Side::Columns};
}

} // namespace kiln
