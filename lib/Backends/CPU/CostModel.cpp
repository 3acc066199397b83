// The default schedules. docs/code-generation.md explains the reasoning.

#include "CostModel.h"
#include "Encoding.h"
#include "Multiplier.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Tile/Winograd.h"

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Dialect/Constants.h"

namespace kiln::cpu {

/// A task should outweigh the cost of handing it out, yet be short enough that
/// threads finish together. In vector operations: about 3 and 30 microseconds.
constexpr int64_t kMinTaskWork = 16 << 10;
constexpr int64_t kMaxTaskWork = 192 << 10;

int64_t getItemsPerTask(int64_t items, int64_t work, int64_t repeats) {
  work = std::max<int64_t>(work, 1);
  double share = static_cast<double>(items) * repeats / kWantedTasks;
  return static_cast<int64_t>(std::clamp<double>(
      share, ceilDiv(kMinTaskWork, work), ceilDiv(kMaxTaskWork, work)));
}

int64_t cutRowsForThreads(int64_t tilesPerTask, const Dim &rowCount,
                          int64_t tileRows, int64_t tasksPerRun,
                          int64_t minTiles) {
  if (tasksPerRun >= kWantedTasks)
    return tilesPerTask;
  int64_t tiles = ceilDiv(estimate(rowCount), tileRows);
  int64_t runs = std::min(ceilDiv(kWantedTasks, tasksPerRun), tiles / minTiles);
  int64_t wanted = ceilDiv(tiles, std::max<int64_t>(runs, 1));
  // Runs are equal, so one row too many for a single run makes two of half the
  // length. That is less likely where the user has said what to expect.
  if (!rowCount.isConstant())
    wanted = std::max(wanted, hasTypicalSize(rowCount) ? minTiles + minTiles / 2
                                                       : 2 * minTiles);
  return std::min(tilesPerTask, wanted);
}

/// The cycles that one step along K takes. Loads count a little even
/// when they are not the limit, since they may miss the cache.
static double getStepCycles(Tile tile, bool isDepthwise,
                            const CpuTarget &target) {
  constexpr double kLoadsPerCycle = 2, kCostOfA = 0.02, kCostOfB = 0.12;
  double products = tile.rows * tile.vectors;
  double loadsOfA = isDepthwise ? products : tile.rows;
  // A tile with just enough accumulators to hide the latency stalls at times.
  double latency = target.fmaLatency * 1.1;
  return std::max({products / target.fmaUnits,
                   (loadsOfA + tile.vectors) / kLoadsPerCycle, latency}) +
         kCostOfA * loadsOfA + kCostOfB * tile.vectors;
}

double cover(Tile tile, const Dim &rowCount, int64_t vectors,
             function_ref<double(Tile)> getCost) {
  int64_t rows = estimate(rowCount), tiles = ceilDiv(rows, tile.rows);
  int64_t height = ceilDiv(rows, tiles), tall = rows - tiles * (height - 1);
  auto getPanelCost = [&](int64_t width) {
    return tall * getCost({height, width}) +
           (tiles - tall) * getCost({height - 1, width});
  };
  int64_t whole = vectors / tile.vectors, left = vectors % tile.vectors;
  return whole * getPanelCost(tile.vectors) + (left ? getPanelCost(left) : 0);
}

double estimateCycles(Tile tile, const Dim &rowCount, int64_t vectors,
                      bool isDepthwise, const CpuTarget &target) {
  return cover(tile, rowCount, vectors, [&](Tile part) {
    return getStepCycles(part, isDepthwise, target);
  });
}

/// The tile that covers `rows` by `vectors` in the fewest cycles, where each
/// panel costs every row `rowCycles` more in a step.
static Tile chooseTile(const Dim &rowCount, int64_t vectors, bool isDepthwise,
                       const CpuTarget &target, double rowCycles = 0,
                       int64_t maxRows = kMaxTileRows,
                       std::optional<int64_t> panelVectors = std::nullopt) {
  int64_t rows = estimate(rowCount);
  auto getCycles = [&](Tile tile) {
    return estimateCycles(tile, rowCount, vectors, isDepthwise, target) +
           rowCycles * rows * ceilDiv(vectors, tile.vectors);
  };
  Tile best{1, panelVectors.value_or(1)};
  for (int64_t v : llvm::seq_inclusive(
           best.vectors,
           panelVectors.value_or(std::min(vectors, kMaxTileVectors))))
    for (int64_t r : llvm::seq_inclusive<int64_t>(1, std::min(rows, maxRows)))
      if (countRegisters(r, v) <= target.vectorRegisters &&
          getCycles({r, v}) < getCycles(best))
        best = {r, v};
  return best;
}

/// About how many elements of A each further row brings into the cache. The
/// windows of a convolution overlap, so that is far less than their K.
static int64_t getRowPitch(const Contraction &c) {
  int64_t k = estimate(getTripCount(c.k));
  if (c.rows.empty() || c.k.size() < 2)
    return k;
  return 2 * estimate(c.a.memory.strides[c.rows.back().position]);
}

std::optional<Schedule> chooseDirect(const Contraction &c, bool isConstantB,
                                     const CpuTarget &target,
                                     std::optional<int64_t> givenWidth) {
  int64_t elementBytes = getByteWidth(c.getAccumulatorType());
  int64_t width = target.vectorBytes / elementBytes;
  Dim rowCount = getTripCount(c.rows);
  int64_t rows = estimate(rowCount), columns = estimate(c.columns.size);
  int64_t k = estimate(getTripCount(c.k));
  int64_t batch = getLeast(getTripCount(c.batch));
  std::optional<int64_t> panelVectors;
  if (givenWidth)
    panelVectors = ceilDiv(*givenWidth, width);
  // Finding and fetching a row of the result counts where K is short.
  constexpr double kCyclesPerRow = 4;
  Tile tile =
      c.isDepthwise() && !c.rows.empty()
          ? chooseTile(c.rows.back().size, ceilDiv(columns, width), true,
                       target)
          : chooseTile(rowCount, ceilDiv(columns, width), c.isDepthwise(),
                       target, kCyclesPerRow / k, kMaxTileRows, panelVectors);
  int64_t panelWidth = tile.vectors * width;
  int64_t tiles = ceilDiv(rows, tile.rows),
          panels = ceilDiv(columns, panelWidth);

  Schedule choice{.tile = {tile.rows, panelWidth}};
  choice.unroll = 4;
  // Packing at run time pays only for an operand that is read more than once.
  choice.pack = isConstantB || tiles > 1;
  if (!choice.pack && c.b.memory.strides[c.columns.position] != 1) {
    if (rows == 1)
      return {};
    choice.pack = true;
  }

  constexpr int64_t kEpilogueSteps = 8;
  int64_t tileWork = tile.rows * tile.vectors * (k + kEpilogueSteps);
  int64_t panelBytes = k * panelWidth * elementBytes;
  constexpr int64_t kStagedRun = 8, kMinStagedPanels = 16;
  Type stored = getElementTypeOrSelf(c.a.memory.buffer);
  bool keepsB = panels * panelBytes <= target.l2Bytes / 2 && tiles > 1;
  // A copy of the rows must serve enough panels to pay for itself. Windows that
  // overlap much are better left where they share cache lines. But the copy
  // widens 16-bit floats a vector at a time, and the tile would one by one.
  choice.stage = c.canStage(kStagedRun) &&
                 (stored.isF16() || stored.isBF16() ||
                  (!keepsB && tiles > 1 && panels >= kMinStagedPanels &&
                   getRowPitch(c) >= k));
  if (choice.stage)
    choice.unroll = kStagedRun;
  int64_t tilesPerTask = 0, panelsPerTask = 0;
  if (keepsB) {
    // All of B stays in cache, and the rows stream past it.
    // Wide vectors need a prefetch each, which a short K cannot hide.
    constexpr int64_t kShortK = 48;
    choice.prefetch = target.vectorBytes < kCacheLineBytes || k >= kShortK;
    tilesPerTask = getItemsPerTask(tiles, tileWork * panels, batch);
    panelsPerTask = tiles * batch < kWantedTasks && tilesPerTask == 1
                        ? getItemsPerTask(panels, tileWork, tiles * batch)
                        : panels;
  } else {
    // A block of rows stays in cache, and B streams past it.
    choice.outer = Side::Columns;
    // A row or two read B so fast that the hardware's prefetcher does best.
    choice.prefetch = choice.pack && rows > 2;
    int64_t slice =
        std::min(k, 2 * target.l1Bytes / (panelWidth * elementBytes));
    if (slice + slice / 4 < k && tiles > 1)
      choice.blockK = slice;
    // A large B that is not packed is read in long runs, a few rows at a time.
    constexpr int64_t kStreams = 8, kRunBytes = 8192;
    if (!choice.pack && !choice.stage && c.k.size() == 1 && panels > 1 &&
        k > 4 * kStreams &&
        (panels * panelBytes > target.l2Bytes ||
         !hasTypicalSize(c.columns.size))) {
      choice.blockK = rows == 1 ? kStreams : 2 * kStreams;
      choice.task = {tile.rows, ceilDiv(kRunBytes, panelWidth * elementBytes) *
                                    panelWidth};
      return choice;
    }
    int64_t pitch = choice.stage ? k : getRowPitch(c);
    int64_t rowBytes = std::min(slice, pitch) * elementBytes;
    tilesPerTask = ceilDiv(target.l2Bytes / 2, rowBytes * tile.rows);
    // A slice of the rows must serve several panels while it is in cache.
    int64_t minPanels = !choice.blockK ? 1 : choice.stage ? 8 : 4;
    if (batch * ceilDiv(tiles, tilesPerTask) * ceilDiv(panels, minPanels) <
        kWantedTasks) {
      // With this many rows, B comes at well under the speed of memory.
      int64_t minTiles =
          ceilDiv(target.vectorBytes * target.fmaUnits / 2, tile.rows);
      // If whole rows stay in cache, the thread's next task finds them there.
      int64_t wholeTiles =
          target.l2Bytes / 2 / (std::min(k, pitch) * elementBytes * tile.rows);
      if (wholeTiles >= std::min(tiles, minTiles)) {
        tilesPerTask = std::min(tilesPerTask, wholeTiles);
        minPanels = 1;
      }
      tilesPerTask =
          cutRowsForThreads(tilesPerTask, rowCount, tile.rows,
                            batch * ceilDiv(panels, minPanels), minTiles);
    }
    int64_t runs = ceilDiv(tiles, tilesPerTask);
    int64_t panelWork =
        std::max(tileWork * ceilDiv(tiles, runs), getStreamingWork(panelBytes));
    panelsPerTask =
        std::max(getItemsPerTask(panels, panelWork, batch * runs), minPanels);
  }
  if (rowCount.isConstant())
    tilesPerTask = ceilDiv(tiles, ceilDiv(tiles, tilesPerTask));
  choice.task = {tilesPerTask * tile.rows,
                 std::min(panelsPerTask, panels) * panelWidth};
  return choice;
}

/// None unless one of Winograd's algorithms is clearly faster than the direct
/// form, which takes `directCycles` to multiply a vector.
static std::optional<Schedule> chooseWinograd(const Contraction &c,
                                              ArrayRef<LaunchOp> launches,
                                              double directCycles,
                                              const CpuTarget &target) {
  std::optional<Convolution3x3> conv = match3x3(c);
  if (!conv)
    return {};
  bool isInteger = c.getAccumulatorType().isInteger();
  Multiplier multiplier = *Multiplier::get(
      isInteger ? Instruction::Dot2 : Instruction::Fma, target);
  int64_t together = multiplier.getLaneK(), bytes = sizeof(float) / together;
  int64_t width = target.vectorBytes / sizeof(float);
  // Additions have more units than multiplications do.
  double stepsPerChannel =
      std::max(multiplier.countOperations() * 2 / 3.0, 1.0) / together;
  int64_t channels = estimate(conv->channels.size);
  int64_t columns = estimate(c.columns.size), vectors = ceilDiv(columns, width);
  // Only the model knows how far it has shrunk an image of unknown size.
  ShapeAnalysis shapes;
  auto getSide = [&](const Loop &side) {
    return getTypicalSize(hasTypicalSize(side.size) || launches.empty()
                              ? side.size
                              : getSizeAt(launches.front(), side.size, shapes));
  };
  int64_t images = getLeast(getTripCount(conv->images));
  int64_t height = getSide(conv->height), breadth = getSide(conv->width);
  auto getBlocks = [&](int64_t size) {
    return images * ceilDiv(height, size) * ceilDiv(breadth, size);
  };

  // Rows in scratch share an address register. Taller tiles read less of B,
  // which counts where vectors are wide.
  constexpr int64_t kTallRows = 14;
  int64_t maxRows =
      target.vectorBytes >= kCacheLineBytes ? kTallRows : kMaxTileRows;

  constexpr double kMargin = 0.85;
  constexpr double kCyclesPerTransformedVector = 4, kStepsPerTile = 4;
  double fewestCycles =
      kMargin * getBlocks(1) * 9 * channels * vectors * directCycles;
  std::optional<Schedule> best;
  for (Strategy strategy : {Strategy::Winograd2, Strategy::Winograd4}) {
    Winograd winograd = *getWinograd(
        {.strategy = strategy, .instruction = multiplier.instruction});
    if (isInteger && !winograd.isExact(c, launches))
      continue;
    int64_t points = winograd.getPoints() * winograd.getPoints();
    int64_t blocks = getBlocks(winograd.getOutputs());
    Tile tile = chooseTile(blocks, vectors, /*isDepthwise=*/false, target,
                           /*rowCycles=*/0, maxRows);
    int64_t tiles = ceilDiv(blocks, tile.rows);
    int64_t panels = ceilDiv(vectors, tile.vectors);

    // Every task streams all its weights, so it takes as many blocks as the
    // cache has room for, up to where that stream no longer counts.
    constexpr int64_t kMinTiles = 3;
    int64_t tileBytes = tile.rows * points * channels * bytes;
    int64_t room = std::min<int64_t>(target.l2Bytes / 2, 256 << 10);
    int64_t runs = ceilDiv(tiles, std::max(room / tileBytes, kMinTiles));
    int64_t panelRuns = std::min(ceilDiv(kWantedTasks, runs), panels);

    double products = getStepCycles(tile, false, target) * points * tiles *
                      panels * (channels * stepsPerChannel + kStepsPerTile);
    double weights =
        1.0 * points * channels * columns * bytes / kMemoryBytesPerCycle;
    double transforms = kCyclesPerTransformedVector * points * blocks *
                        (ceilDiv(channels, width * together) + vectors);
    double cycles = std::max(products, weights) + transforms;
    if (cycles >= fewestCycles)
      continue;
    fewestCycles = cycles;
    Schedule choice{
        .strategy = strategy,
        .tile = {tile.rows, tile.vectors * width},
        .task = {ceilDiv(tiles, runs) * tile.rows,
                 ceilDiv(panels, panelRuns) * tile.vectors * width}};
    choice.unroll = 4;
    choice.pack = choice.prefetch = true;
    choice.instruction = multiplier.instruction;
    best = choice;
  }
  return best;
}

static Schedule chooseSchedule(const Attention &attention,
                               KernelAnalysis &analysis,
                               const CpuTarget &target) {
  int64_t width =
      target.vectorBytes / getByteWidth(attention.getAccumulatorType());
  AttentionOp op = attention.op;
  Shape query = analysis.getShape(op.getQuery());
  Shape value = analysis.getShape(op.getValue());
  Tile tile = chooseTile(query[2], ceilDiv(estimate(value[3]), width),
                         /*isDepthwise=*/false, target);
  int64_t panelWidth = tile.vectors * width;
  int64_t keys = estimate(value[2]);

  // A tile's scores stay in the first cache while keys and values stream by.
  int64_t panels = ceilDiv(target.l1Bytes / 4,
                           tile.rows * tile.vectors * target.vectorBytes);
  int64_t keyPanels = ceilDiv(keys, panelWidth);
  if (value[2].isConstant())
    panels = ceilDiv(keyPanels, ceilDiv(keyPanels, panels));

  // More tiles share each block if it may come from beyond the second cache.
  int64_t keyVectors =
      ceilDiv(keys, width) * (estimate(query[3]) + estimate(value[3]));
  int64_t queryTiles = ceilDiv(estimate(query[2]), tile.rows);
  int64_t heads = getLeast(query[0] * query[1]);
  int64_t minTiles =
      !hasTypicalSize(value[2]) ? 16
      : keyVectors * target.vectorBytes > target.l2Bytes
          ? 32
          : std::clamp<int64_t>(queryTiles * heads / kWantedTasks, 4, 8);
  int64_t tiles = getItemsPerTask(queryTiles, tile.rows * keyVectors, heads);
  Schedule choice{.strategy = Strategy::Attention,
                  .tile = {tile.rows, panelWidth},
                  .task = {std::max(tiles, minTiles) * tile.rows, panelWidth}};
  choice.blockK = panels * panelWidth;
  // In a long head, fetching the operands is a small part of the work.
  choice.prefetch = keyPanels <= panels;
  choice.unroll = 4;
  return op.getType().getElementType().isBF16()
             ? pairTerms(choice, chooseBf16Instruction(target),
                         estimate(query[2]), target)
             : choice;
}

std::optional<Schedule> chooseAlgorithm(const Contraction &c,
                                        ArrayRef<LaunchOp> launches,
                                        const CpuTarget &target) {
  std::optional<Estimate> encoded = chooseEncoding(c, launches, target);
  if (!c.hasPlainFactors())
    return encoded ? std::optional(encoded->schedule) : std::nullopt;
  bool isConstant = hasConstantB(c, launches);
  std::optional<Schedule> direct = chooseDirect(c, isConstant, target);
  if (direct && !isConstant && (multipliesBf16(c) || multipliesBytes(c)))
    return pairTerms(*direct,
                     multipliesBf16(c) ? chooseBf16Instruction(target)
                                       : Instruction::Dot2,
                     estimate(getTripCount(c.rows)), target);
  double directCycles = 1.0 / target.fmaUnits;
  if (encoded) {
    int64_t width = target.vectorBytes / sizeof(float);
    Dim rows = getTripCount(c.rows);
    int64_t vectors = ceilDiv(estimate(c.columns.size), width);
    double weightBytes =
        vectors * width * getByteWidth(c.b.memory.buffer.getType());
    // For floats, skipping blocks must be clearly faster than not to.
    double margin = multipliesBf16(c) ? 1 : 0.85;
    bool isOptional = multipliesBf16(c) ||
                      (encoded->schedule.instruction == Instruction::Fma &&
                       encoded->schedule.sparse != 0);
    if (!isOptional || !direct ||
        encoded->cycles <
            margin * (estimateCycles(
                          {direct->tile.rows, direct->tile.columns / width},
                          rows, vectors, false, target) +
                      weightBytes / kMemoryBytesPerCycle)) {
      direct = encoded->schedule;
      directCycles = encoded->cycles / (estimate(rows) * vectors);
    }
  }
  auto root = c.op->getParentOfType<ModuleOp>()->getParentOfType<ModuleOp>();
  if (!isConstant || root->hasAttr(kNoWinogradAttr))
    return direct;
  std::optional<Schedule> fast =
      chooseWinograd(c, launches, directCycles, target);
  if (!fast && direct && !isEncoded(*direct))
    fast = chooseStrassen(c, *direct, launches, target);
  return fast ? fast : direct;
}

FailureOr<Schedule> selectSchedule(func::FuncOp kernel,
                                   ArrayRef<LaunchOp> launches,
                                   const CpuTarget &target) {
  KernelAnalysis analysis(kernel);
  if (std::optional<Attention> attention = analysis.matchAttention())
    return chooseSchedule(*attention, analysis, target);
  FailureOr<MapNest> nest = analysis.matchMap();
  if (failed(nest))
    return failure();
  if (std::optional<Contraction> c = analysis.matchContraction()) {
    std::optional<Schedule> schedule =
        Schedule::find(getGeneralSchedule(kernel));
    if (!schedule)
      schedule = chooseAlgorithm(*c, launches, target);
    if (std::optional<int64_t> maxRows = getMaxRows(kernel);
        maxRows && schedule)
      schedule = chooseVariant(*c, *maxRows, *schedule, launches, target);
    if (schedule)
      return *schedule;
  }
  return chooseMap(*nest, analysis, target);
}

} // namespace kiln::cpu
