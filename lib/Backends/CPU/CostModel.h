// The estimates that default schedules are chosen by.

#pragma once

#include "Schedules.h"

#include "kiln/Dialect/TypicalSizes.h"
#include "kiln/Linalg/Variants.h"

namespace kiln::cpu {

/// Each row of a tile needs an address register.
constexpr int64_t kMaxTileRows = 8;
constexpr int64_t kMaxTileVectors = 8;
/// What one core can stream from beyond its caches.
constexpr double kMemoryBytesPerCycle = 5;

inline int64_t ceilDiv(int64_t lhs, int64_t rhs) {
  return llvm::divideCeilSigned(lhs, rhs);
}

/// The value of a size when all that the user has left open is 1.
inline int64_t getLeast(const Dim &size) {
  return getTypicalSize(size, /*unknown=*/1);
}

/// The value to plan for. A size with a large known factor is most often a
/// batch of one.
inline int64_t estimate(const Dim &size) {
  return getPlannedSize(size, /*unknown=*/1);
}

/// Whether a map can take several rows at once, and turn them in registers.
inline bool turnsSquares(const MapNest &nest) {
  return nest.transposes && !nest.columnsAreInner && !nest.reducesInLanes;
}

/// Work is cut so that this many threads each find a task.
constexpr int64_t kWantedTasks = 64;

/// How many of `items`, of `work` vector operations each, a task should take,
/// where all of them are done `repeats` times.
int64_t getItemsPerTask(int64_t items, int64_t work, int64_t repeats = 1);

/// Lowers `tilesPerTask` until there are tasks enough, where each run of tiles
/// makes `tasksPerRun`. Every run reads B again, so it keeps `minTiles`.
int64_t cutRowsForThreads(int64_t tilesPerTask, const Dim &rowCount,
                          int64_t tileRows, int64_t tasksPerRun,
                          int64_t minTiles);

/// The vector operations that take as long as reading `bytes` of B does, at
/// best. With few rows, that is most of the work.
inline int64_t getStreamingWork(int64_t bytes) { return bytes / 8; }

/// What it costs to cover `rowCount` by `vectors` with `tile`, and the smaller
/// tiles at the edges, given the cost of one tile.
double cover(Tile tile, const Dim &rowCount, int64_t vectors,
             function_ref<double(Tile)> getCost);

/// The cycles that `tile` takes to cover a result of `rowCount` by `vectors`,
/// for each step along K.
double estimateCycles(Tile tile, const Dim &rowCount, int64_t vectors,
                      bool isDepthwise, const CpuTarget &target);

/// The fastest for many rows of bf16.
Instruction chooseBf16Instruction(const CpuTarget &target);

/// Moves a schedule for `rows` of bf16 or bytes to `instruction`, if enough
/// rows share the work of pairing the terms of the other operand.
Schedule pairTerms(Schedule choice, Instruction instruction, int64_t rows,
                   const CpuTarget &target);

/// None unless an eighth of the product outweighs the sums of its rows and
/// results, and the time to stream weights that have grown by three quarters.
std::optional<Schedule> chooseStrassen(const Contraction &contraction,
                                       const Schedule &direct,
                                       ArrayRef<LaunchOp> launches,
                                       const CpuTarget &target);

/// A schedule, and its cycles for each element of K.
struct Estimate {
  Schedule schedule;
  double cycles;
};

/// The fastest with an encoding. None if the weights suit no encoding.
std::optional<Estimate> chooseEncoding(const Contraction &contraction,
                                       ArrayRef<LaunchOp> launches,
                                       const CpuTarget &target);

/// A schedule for the static rows of `few`, on the weights as the encoded
/// schedule `general` lays them out.
Schedule adaptEncoding(const Contraction &few, const Schedule &general,
                       const CpuTarget &target);

/// The cycles of `tile` over one panel, under an encoded schedule.
double estimateEncodedTile(const Contraction &contraction,
                           const Schedule &schedule, Tile tile,
                           const CpuTarget &target);

/// The schedule of a contraction for any number of rows. None if it is better
/// run as a map.
std::optional<Schedule> chooseAlgorithm(const Contraction &contraction,
                                        ArrayRef<LaunchOp> launches,
                                        const CpuTarget &target);

/// The direct form on plain operands, with panels of `panelWidth` columns if
/// that is given. None if the contraction is better run as a map.
std::optional<Schedule>
chooseDirect(const Contraction &contraction, bool isConstantB,
             const CpuTarget &target,
             std::optional<int64_t> panelWidth = std::nullopt);

/// The schedule of a variant for up to `maxRows`. None if it is better run as a
/// map.
std::optional<Schedule> chooseVariant(const Contraction &contraction,
                                      int64_t maxRows, const Schedule &general,
                                      ArrayRef<LaunchOp> launches,
                                      const CpuTarget &target);

Schedule chooseMap(const MapNest &nest, KernelAnalysis &analysis,
                   const CpuTarget &target);

/// Adds the variants for few rows that the cost model finds worth having.
void addVariants(ModuleOp module, const CpuTarget &target);

/// Whether a sample of the constant B at `launch` is more than a quarter zeros.
bool looksSparse(const Contraction &contraction, LaunchOp launch);

} // namespace kiln::cpu
