// The schedules of a contraction's variants for few rows, and what they save.

#include "CostModel.h"
#include "Encoding.h"
#include "kiln/Linalg/Launches.h"

#include "kiln/Dialect/Constants.h"

#include <cmath>

namespace kiln::cpu {

std::optional<Schedule> chooseVariant(const Contraction &c, int64_t maxRows,
                                      const Schedule &general,
                                      ArrayRef<LaunchOp> launches,
                                      const CpuTarget &target) {
  if (general.strategy != Strategy::Contraction || c.rows.empty())
    return general;
  Contraction few = c;
  few.rows = {{c.rows.back().position, maxRows}};
  if (isEncoded(general))
    return adaptEncoding(few, general, target);
  if (!hasConstantB(c, launches))
    return chooseDirect(few, /*isConstantB=*/false, target);
  if (!general.pack)
    return general;
  Schedule choice =
      *chooseDirect(few, /*isConstantB=*/true, target, general.tile.columns);
  // With the same slices, a row has the same sums among few rows as among many.
  choice.blockK = general.blockK;
  return choice;
}

/// The geometric mean of the cycles on one thread and on many. No schedule
/// is a map, which reads B once for each row.
static double estimateFewRows(const Contraction &c,
                              const std::optional<Schedule> &schedule,
                              int64_t rows, ArrayRef<LaunchOp> launches,
                              const CpuTarget &target) {
  constexpr double kCacheBytesPerCycle = 32;
  int64_t columns = estimate(c.columns.size);
  int64_t k = estimate(getTripCount(c.k));
  int64_t batch = getLeast(getTripCount(c.batch));
  double bytes =
      1.0 * batch * k * columns *
      (schedule && schedule->bits ? schedule->bits / 8.0
                                  : getByteWidth(c.b.memory.buffer.getType()));
  double reading = bytes / (bytes * launches.size() <= target.l2Bytes
                                ? kCacheBytesPerCycle
                                : kMemoryBytesPerCycle);
  auto onThreads = [](double cycles, double tasks) {
    constexpr double kCyclesToShareOut = 2000;
    double shared = cycles / std::clamp<double>(tasks, 1, kWantedTasks);
    return std::sqrt(cycles * std::min(cycles, shared + kCyclesToShareOut));
  };
  if (!schedule)
    return onThreads(reading * rows,
                     ceilDiv(columns, getItemsPerTask(columns, k)));

  // Too few rows for the lower of the two heights are repeated to fill it.
  int64_t tiles = ceilDiv(rows, schedule->tile.rows);
  int64_t width = target.vectorBytes / getByteWidth(c.getAccumulatorType());
  Tile tile{std::max(schedule->tile.rows - 1, ceilDiv(rows, tiles)),
            schedule->tile.columns / width};
  if (rows == 1 && isEncoded(*schedule) && !isAmx(schedule->instruction))
    tile.rows = 1;
  double tileCycles =
      isEncoded(*schedule)
          ? estimateEncodedTile(c, *schedule, tile, target)
          : k * estimateCycles(tile, tile.rows, tile.vectors, false, target);
  double cycles = reading + tileCycles * batch * tiles *
                                ceilDiv(columns, schedule->tile.columns);
  // Packing when running writes B, which is then read once more.
  if (schedule->pack && !hasConstantB(c, launches))
    cycles += 2 * reading;
  return onThreads(cycles, 1.0 * batch * ceilDiv(rows, schedule->task.rows) *
                               ceilDiv(columns, schedule->task.columns));
}

/// Whether weights from beyond the caches set the pace for a few rows under any
/// schedule, and are cut into tasks by their columns anyway.
static bool streamsItsWeights(const Contraction &c, ArrayRef<LaunchOp> launches,
                              const CpuTarget &target) {
  int64_t bytes = estimate(c.columns.size * getTripCount(c.k)) *
                  getByteWidth(c.b.memory.buffer.getType());
  return hasConstantB(c, launches) && 2 * bytes > target.l2Bytes &&
         bytes * std::ssize(launches) > target.l2Bytes;
}

void addVariants(ModuleOp module, const CpuTarget &target) {
  auto getCost = [&](const Contraction &c,
                     ArrayRef<LaunchOp> launches) -> VariantCost {
    if (c.isDepthwise() || (!hasTypicalSize(getTripCount(c.rows)) &&
                            streamsItsWeights(c, launches, target)))
      return nullptr;
    std::optional<Schedule> general = chooseAlgorithm(c, launches, target);
    if (!general || general->strategy != Strategy::Contraction)
      return nullptr;
    return [&c, &target, launches, general](std::optional<int64_t> maxRows,
                                            int64_t rows) {
      std::optional<Schedule> schedule =
          maxRows ? chooseVariant(c, *maxRows, *general, launches, target)
                  : general;
      return estimateFewRows(c, schedule, rows, launches, target);
    };
  };
  codegen::addVariants(module, /*limits=*/{4, 1}, getCost);
}

} // namespace kiln::cpu
