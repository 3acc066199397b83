// The schedules of a contraction's variants for few rows, and what they save.

#include "CostModel.h"
#include "Encoding.h"
#include "kiln/Linalg/Launches.h"

#include "kiln/Dialect/Constants.h"

#include <cmath>

namespace kiln::cpu {

ScheduleAttr chooseVariant(const Contraction &c, int64_t maxRows,
                           ScheduleAttr general, ArrayRef<LaunchOp> launches,
                           const CpuTarget &target) {
  if (!general || general.getStrategy() != Strategy::Contraction ||
      c.rows.empty())
    return general;
  Contraction few = c;
  few.rows = {{c.rows.back().position, maxRows}};
  if (isEncoded(general))
    return adaptEncoding(few, general, target);
  if (!hasConstantB(c, launches))
    return chooseDirect(few, /*isConstantB=*/false, target);
  if (!general.getPack())
    return general;
  Choice choice = Choice::of(chooseDirect(few, /*isConstantB=*/true, target,
                                          general.getTileColumns()));
  // With the same slices, a row has the same sums among few rows as among many.
  choice.depth = general.getDepth();
  return choice.get(general.getContext());
}

/// The geometric mean of the cycles on one thread and on many. A null schedule
/// is a map, which reads B once for each row.
static double estimateFewRows(const Contraction &c, ScheduleAttr schedule,
                              int64_t rows, ArrayRef<LaunchOp> launches,
                              const CpuTarget &target) {
  constexpr double kCacheBytesPerCycle = 32;
  int64_t columns = estimate(c.columns.size);
  int64_t depth = estimate(getTripCount(c.depth));
  int64_t batch = getLeast(getTripCount(c.batch));
  double bytes = 1.0 * batch * depth * columns *
                 (schedule && schedule.getBits()
                      ? schedule.getBits() / 8.0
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
                     ceilDiv(columns, getItemsPerTask(columns, depth)));

  // Too few rows for the lower of the two heights are repeated to fill it.
  int64_t tiles = ceilDiv(rows, schedule.getTileRows());
  int64_t width = target.vectorBytes / getByteWidth(c.getAccumulatorType());
  Tile tile{std::max(schedule.getTileRows() - 1, ceilDiv(rows, tiles)),
            schedule.getTileColumns() / width};
  if (rows == 1 && isEncoded(schedule) &&
      schedule.getInstruction() != Instruction::Amx)
    tile.rows = 1;
  double tileCycles = isEncoded(schedule)
                          ? estimateEncodedTile(c, schedule, tile, target)
                          : depth * estimateCycles(tile, tile.rows,
                                                   tile.vectors, false, target);
  double cycles = reading + tileCycles * batch * tiles *
                                ceilDiv(columns, schedule.getTileColumns());
  // Packing when running writes B, which is then read once more.
  if (schedule.getPack() && !hasConstantB(c, launches))
    cycles += 2 * reading;
  return onThreads(cycles, 1.0 * batch * ceilDiv(rows, schedule.getTaskRows()) *
                               ceilDiv(columns, schedule.getTaskColumns()));
}

/// Whether weights from beyond the caches set the pace for a few rows under any
/// schedule, and are cut into tasks by their columns anyway.
static bool streamsItsWeights(const Contraction &c, ArrayRef<LaunchOp> launches,
                              const CpuTarget &target) {
  int64_t bytes = estimate(c.columns.size * getTripCount(c.depth)) *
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
    ScheduleAttr general = chooseAlgorithm(c, launches, target);
    if (!general || general.getStrategy() != Strategy::Contraction)
      return nullptr;
    return [&c, &target, launches, general](std::optional<int64_t> maxRows,
                                            int64_t rows) {
      ScheduleAttr schedule =
          maxRows ? chooseVariant(c, *maxRows, general, launches, target)
                  : general;
      return estimateFewRows(c, schedule, rows, launches, target);
    };
  };
  codegen::addVariants(module, /*limits=*/{4, 1}, getCost);
}

} // namespace kiln::cpu
