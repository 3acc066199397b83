// The default schedule of a contraction with quantised or sparse weights. It
// counts the operations of each instruction, step and tile that is legal.

#include "AmxTile.h"
#include "CostModel.h"
#include "Encoding.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Linalg/Packing.h"

namespace kiln::cpu {

using enum Instruction;

bool looksSparse(const Contraction &c, LaunchOp launch) {
  std::optional<ConstantData> data = getConstantData(getOperandB(c, launch));
  if (!data || data->type.getNumElements() == 0)
    return false;
  // A large prime falls into step with no pattern of blocks.
  constexpr int64_t kSamples = 256, kStride = 2654435761;
  int64_t zeros = 0, size = data->type.getNumElements();
  for (int64_t i : llvm::seq(kSamples))
    zeros += data->getDouble(i * kStride % size) == 0;
  return 4 * zeros > kSamples;
}

/// The cycles of one tile in one step.
static double getStepCycles(const Encoding &e, Tile tile,
                            const CpuTarget &target) {
  const Multiplier &multiplier = e.multiplier;
  double parts = e.getParts(), planes = e.getPlanes();
  double sums = tile.rows * tile.vectors, vectorsOfB = tile.vectors * parts;
  double operations =
      sums * (parts * multiplier.countOperations() + multiplier.isNarrow());
  // A conversion is three operations, some of which find another unit.
  constexpr double kOperationsToConvert = 1.5;
  // Rows that may be few must not count on a panel that is converted for many.
  bool converts = e.convertsWeights() &&
                  !e.convertsPanelsFor(getLeast(getTripCount(e.c->rows)));
  if (e.convertsWeights())
    operations += converts * vectorsOfB * kOperationsToConvert;
  else if (planes > 1)
    operations += vectorsOfB * (2 - 1 / planes);
  if (multiplier.instruction == Dot2 && e.bits < 16)
    operations += vectorsOfB / planes;
  if (e.isScaled())
    operations += (4 * sums + 2 * tile.vectors) / e.stepsPerGroup;
  double loads = tile.rows * parts + vectorsOfB / planes;
  if (e.convertsWeights())
    loads += vectorsOfB + 2 * parts * converts;
  // Wider sums than those of the step are loaded and stored, unless they fit.
  if (e.countRegisters(2 * tile.rows, tile.vectors) > target.vectorRegisters)
    loads += 2 * sums *
             ((multiplier.isNarrow() && parts > 1) +
              (e.isScaled() && e.stepsPerGroup > 1) / (1.0 * e.stepsPerGroup));

  constexpr double kLoadsPerCycle = 2, kIntegerUnits = 3;
  // Every instruction takes a slot of the front end, whatever the limit is.
  constexpr double kSlot = 0.1, kSlotsOfLoop = 2, kSlotsOfList = 4;
  bool isChained = multiplier.countOperations() == 1;
  return std::max({operations / (isChained ? target.fmaUnits : kIntegerUnits),
                   loads / kLoadsPerCycle,
                   isChained ? parts * target.fmaLatency * 1.1 : 0}) +
         kSlot * (loads + kSlotsOfLoop + (e.isSparse ? kSlotsOfList : 0));
}

/// The cycles of one tile over a panel, of which it takes `steps`.
static double getTileCycles(const Encoding &e, Tile tile, double steps,
                            const CpuTarget &target) {
  if (e.usesAmx()) {
    // Loads from the second cache set the pace, and not the products.
    constexpr double kCyclesPerLoad = 32, kCyclesPerSum = 4;
    int64_t height = AmxTile{tile.rows, tile.vectors}.getHeight();
    double filled = 1.0 * e.getParts() / AmxTile::kSide;
    // Each group's sums leave the registers.
    return kCyclesPerLoad * filled * steps * (height + tile.vectors) +
           kCyclesPerSum * e.groupCount * height * AmxTile::kSide *
               tile.vectors;
  }
  // Even a panel with no step has its epilogue.
  constexpr double kCyclesPerTile = 16, kCyclesPerRow = 4;
  return steps * getStepCycles(e, tile, target) + kCyclesPerTile +
         kCyclesPerRow * tile.rows;
}

/// The instructions and steps that are worth weighing.
static SmallVector<Schedule, 0> listForms(const Contraction &c, int64_t bits,
                                          bool isSparse,
                                          const CpuTarget &target) {
  SmallVector<Schedule, 0> forms;
  auto add = [&](Instruction instruction, ArrayRef<int64_t> steps) {
    for (int64_t step : steps) {
      Schedule form;
      form.instruction = instruction;
      form.bits = bits < 32 ? bits : 0;
      form.pack = form.prefetch = true;
      // Beside floats, a step is one word. Whole elements with no scale need no
      // encoding there.
      if (instruction != Fma ||
          (step * bits == 32 && (bits < 8 || c.hasParameters())))
        forms.emplace_back(form).blockK = step;
      if (isSparse && instruction != Popcount)
        forms.emplace_back(form).sparse = step;
    }
  };
  if (multipliesBf16(c)) {
    if (chooseBf16Instruction(target) == BfDot)
      add(BfDot, {2});
  } else if (c.b.isSign) {
    add(Popcount, {32, 64, 128});
  } else if (isa_and_present<FloatType>(c.a.getNumberType())) {
    add(Fma, {1, 2, 4, 8, 16});
  } else {
    add(Dot4, {4, 8, 16, 32, 64});
    add(Dot2, {2, 4, 8});
  }
  return forms;
}

/// Sets the tasks and loop order, for a tile that takes `cycles` over a panel.
static void chooseTasks(Schedule &choice, const Encoding &e, double cycles,
                        const CpuTarget &target) {
  const Product &c = *e.c;
  Dim rowCount = getTripCount(c.rows);
  int64_t tiles = ceilDiv(estimate(rowCount), choice.tile.rows);
  int64_t panels = ceilDiv(estimate(c.columns.size), e.columns);
  int64_t batch = getLeast(getTripCount(c.batch));
  constexpr int64_t kEpilogueWork = 128;
  auto tileWork = static_cast<int64_t>(2 * cycles) + kEpilogueWork;
  int64_t panelBytes = e.groupCount * e.stepsPerGroup * e.getStepBytes();
  int64_t tileBytes = choice.tile.rows * e.groupCount * e.getRowLayout().words *
                      sizeof(int32_t);
  int64_t tilesInCache = ceilDiv(target.l2Bytes / 2, tileBytes);
  // Threads can share out a row or two only by their columns.
  bool hasFewRows = getLeast(rowCount) < 4 * choice.tile.rows;

  int64_t tilesPerTask = 0, panelsPerTask = panels;
  if (panels * panelBytes <= target.l2Bytes / 2 && !hasFewRows &&
      !e.convertsPanelsFor(estimate(rowCount))) {
    tilesPerTask = std::min(getItemsPerTask(tiles, tileWork * panels, batch),
                            tilesInCache);
    if (tiles * batch < kWantedTasks && tilesPerTask == 1)
      panelsPerTask = getItemsPerTask(panels, tileWork, tiles * batch);
  } else {
    choice.outer = Side::Columns;
    constexpr int64_t kMinTiles = 16;
    tilesPerTask = cutRowsForThreads(tilesInCache, rowCount, choice.tile.rows,
                                     batch * panels, kMinTiles);
    int64_t runs = ceilDiv(tiles, tilesPerTask);
    panelsPerTask = getItemsPerTask(
        panels,
        std::max(tileWork * ceilDiv(tiles, runs), getStreamingWork(panelBytes)),
        batch * runs);
    constexpr int64_t kMinStreamBytes = 16 << 10, kLongPanel = 64 << 10;
    if (hasFewRows)
      panelsPerTask = std::max<int64_t>({panelsPerTask,
                                         ceilDiv(kMinStreamBytes, panelBytes),
                                         panelBytes < kLongPanel ? 2 : 1});
  }
  if (rowCount.isConstant())
    tilesPerTask = ceilDiv(tiles, ceilDiv(tiles, tilesPerTask));
  choice.task = {tilesPerTask * choice.tile.rows,
                 std::min(panelsPerTask, panels) * e.columns};
  // In this order, all of a task's sums wait for the epilogue.
  if (e.usesAmx() && choice.outer == Side::Columns) {
    int64_t sumBytes = choice.tile.rows * choice.task.columns * sizeof(int32_t);
    choice.task.rows =
        std::min(choice.task.rows,
                 ceilDiv(target.l2Bytes / 8, sumBytes) * choice.tile.rows);
  }
  constexpr int64_t kPartsInRound = 4;
  choice.unroll = ceilDiv(kPartsInRound, e.getParts());
}

/// As chooseEncoding, for AMX.
static std::optional<Estimate> chooseAmx(const Contraction &c, int64_t bits,
                                         const CpuTarget &target) {
  constexpr int64_t kSide = AmxTile::kSide;
  Dim rowCount = getTripCount(c.rows);
  int64_t vectors = ceilDiv(estimate(c.columns.size), kSide);
  AmxTile whole{estimate(rowCount) > kSide ? 2 * kSide : kSide,
                std::min<int64_t>(vectors, 2)};
  Schedule choice{.tile = {whole.rows, whole.vectors * kSide}};
  // Longer sums of floats are taken in blocks.
  constexpr int64_t kLongestK = 1 << 16;
  Dim groupSize = getTripCount(ArrayRef(c.k).drop_front(c.getGroups().size()));
  if (multipliesBf16(c) && !groupSize.isAtMost(kLongestK))
    return {};
  choice.instruction = multipliesBf16(c) ? AmxBf16 : Amx;
  choice.bits = multipliesBf16(c) || c.hasParameters() ? bits : 8;
  choice.blockK =
      multipliesBf16(c) || (c.hasParameters() && groupSize.isAtMost(32)) ? 32
                                                                         : 64;
  choice.pack = choice.prefetch = true;
  choice.outer = choice.bits < 8 ? Side::Columns : Side::Rows;
  std::optional<Encoding> e =
      llvm::expectedToOptional(Encoding::get(c, choice, target));
  if (!e)
    return {};

  auto getCycles = [&](Tile tile) {
    return getTileCycles(*e, tile, e->groupCount * e->stepsPerGroup, target);
  };
  Tile tile{whole.rows, whole.vectors};
  chooseTasks(choice, *e, getCycles(tile), target);
  double cycles = cover(tile, rowCount, vectors, getCycles) +
                  e->getPanelBytes() * ceilDiv(vectors, tile.vectors) /
                      kMemoryBytesPerCycle;
  return Estimate{choice, cycles / (e->groupCount * e->groupSize)};
}

std::optional<Estimate> chooseEncoding(const Contraction &c,
                                       ArrayRef<LaunchOp> launches,
                                       const CpuTarget &target) {
  int64_t bits = countEncodedBits(c, launches);
  if (bits == 0)
    return {};
  bool isSparse = llvm::all_of(
      launches, [&](LaunchOp launch) { return looksSparse(c, launch); });
  int64_t width = target.vectorBytes / sizeof(int32_t);
  Dim rowCount = getTripCount(c.rows);
  int64_t vectors = ceilDiv(estimate(c.columns.size), width);
  int64_t k = estimate(getTripCount(c.k));

  // Low tiles cover most small batches with no row repeated. With scales, the
  // lower one also leaves registers for them.
  int64_t maxRows = std::min(estimate(rowCount), kMaxTileRows);
  if (!rowCount.isConstant() && getLeast(rowCount) < kMaxTileRows)
    maxRows = c.hasParameters() ? 4 : 5;

  std::optional<Estimate> best = chooseAmx(c, bits, target);
  constexpr int64_t kMaxVectors = 4;
  for (Schedule choice : listForms(c, bits, isSparse, target)) {
    for (int64_t v :
         llvm::seq_inclusive<int64_t>(1, std::min(vectors, kMaxVectors))) {
      choice.tile = {1, v * width};
      std::optional<Encoding> e =
          llvm::expectedToOptional(Encoding::get(c, choice, target));
      if (!e || e->countRegisters(1, v) > target.vectorRegisters)
        continue;
      double steps = e->groupCount * e->stepsPerGroup;
      // Over more of K, nearly every step would have leftovers.
      constexpr int64_t kMaxStepOfBytes = 16;
      if (e->hasLeftovers() && e->step > kMaxStepOfBytes)
        continue;
      if (e->hasList())
        steps *= !e->isSparse + estimateListedSteps(*e, launches);
      auto getCycles = [&](Tile tile) {
        return getTileCycles(*e, tile, steps, target);
      };
      for (int64_t rows = 1; rows <= maxRows && e->countRegisters(rows, v) <=
                                                    target.vectorRegisters;
           ++rows) {
        double cycles = cover({rows, v}, rowCount, vectors, getCycles) / k;
        // Unless many rows share them, the weights' own bytes take the time.
        cycles += steps * e->getStepBytes() * ceilDiv(vectors, v) /
                  (kMemoryBytesPerCycle * k);
        if (best && cycles >= best->cycles)
          continue;
        Schedule whole = choice;
        whole.tile.rows = rows;
        chooseTasks(whole, *e, getCycles({rows, v}), target);
        best = {whole, cycles};
      }
    }
  }
  return best;
}

double estimateEncodedTile(const Contraction &c, const Schedule &schedule,
                           Tile tile, const CpuTarget &target) {
  Encoding e = llvm::cantFail(Encoding::get(c, schedule, target));
  return getTileCycles(e, tile, e.groupCount * e.stepsPerGroup, target);
}

Schedule adaptEncoding(const Contraction &few, const Schedule &general,
                       const CpuTarget &target) {
  std::optional<Encoding> e =
      llvm::expectedToOptional(Encoding::get(few, general, target));
  if (!e)
    return general;
  int64_t rows = estimate(getTripCount(few.rows));
  Schedule choice = general;
  rows = e->usesAmx() ? llvm::alignTo(rows, AmxTile::kSide)
                      : ceilDiv(rows, ceilDiv(rows, choice.tile.rows));
  choice.tile.rows = std::min(choice.tile.rows, rows);
  choice.outer = Side::Rows;
  Tile tile{choice.tile.rows,
            ceilDiv(e->columns * sizeof(int32_t), target.vectorBytes)};
  chooseTasks(choice, *e, estimateEncodedTile(few, general, tile, target),
              target);
  return choice;
}

} // namespace kiln::cpu
