// The estimates that default schedules are chosen by.

#pragma once

#include "Schedules.h"

namespace kiln::cpu {

/// Each row of a tile needs an address register.
constexpr int64_t kMaxTileRows = 8;
constexpr int64_t kMaxTileVectors = 8;
/// What one core can stream from beyond its caches.
constexpr double kMemoryBytesPerCycle = 5;

inline int64_t ceilDiv(int64_t lhs, int64_t rhs) {
  return llvm::divideCeilSigned(lhs, rhs);
}

/// The value of a size when each of its symbols is 1.
inline int64_t getLeast(const Dim &size) {
  return size.substitute([](DimSymbol) { return 1; }).getStaticSize();
}

/// A typical value of a size.
int64_t estimate(const Dim &size);

/// How many of `items`, of `work` vector operations each, a task should take.
int64_t getItemsPerTask(int64_t items, int64_t work, int64_t repeats = 1);

/// What it costs to cover `rowCount` by `vectors` with `tile`, and the smaller
/// tiles at the edges, given the cost of one tile.
double cover(Tile tile, const Dim &rowCount, int64_t vectors,
             function_ref<double(Tile)> getCost);

/// The cycles that `tile` takes to cover a result of `rowCount` by `vectors`,
/// for each step along the depth.
double estimateCycles(Tile tile, const Dim &rowCount, int64_t vectors,
                      bool isDepthwise, const CpuTarget &target);

/// The fastest schedule with an encoding, and its cycles for each element of
/// the depth. The schedule is null if the weights suit no encoding.
std::pair<ScheduleAttr, double> chooseEncoding(const Contraction &contraction,
                                               ArrayRef<LaunchOp> launches,
                                               const CpuTarget &target);

/// Whether a sample of the constant B at `launch` is more than a quarter zeros.
bool looksSparse(const Contraction &contraction, LaunchOp launch);

} // namespace kiln::cpu
