// Shares out the prefetches of a contraction among its tiles and their rounds.

#include "Prefetch.h"

namespace kiln::cpu {

Values prefetchNextPanel(KernelBuilder &b, const Stream &next, const Dim &tile,
                         const TaskGrid::Block &task, ScheduleAttr schedule,
                         EmitDepth emitDepth) {
  if (!schedule.getPrefetch())
    return emitDepth(nullptr);
  Dim tiles = task.endTile - task.firstTile;
  Dim pace = b.divide(next.stepLength + tiles - 1, tiles).first;
  Dim start = b.pin(next.start + (tile - task.firstTile) * next.steps * pace);
  auto emitFor = [&](int64_t sharers) {
    return emitDepth([&](const Dim &done) {
      b.prefetch(next.weights, start + done * pace,
                 llvm::divideCeilSigned(next.stepLength, sharers) *
                     next.stepsInRound);
    });
  };
  if (task.fewestTiles)
    return emitFor(std::max<int64_t>(*task.fewestTiles, 1));
  // Few tiles must each fetch many lines, which would only hold up more tiles.
  constexpr int64_t kFewTiles = 4;
  return b.branch(
      b.isLess(tiles, kFewTiles), [&] { return emitFor(1); },
      [&] { return emitFor(kFewTiles); });
}

Values prefetchNextRows(KernelBuilder &b, const Contraction &c,
                        const Position &lastRow, const Dim &panel,
                        ScheduleAttr schedule, EmitDepth emitDepth) {
  if (!schedule.getPrefetch() || c.rows.empty() || c.depth.empty())
    return emitDepth(nullptr);
  auto getStride = [&](const Loop &loop) {
    return c.a.memory.strides[loop.position];
  };
  Buffer input = b.getArgument(c.a.memory.buffer);
  int64_t pitch = getStride(c.rows.back()).getConstant().value_or(0);
  if (pitch < input.getLineLength())
    return emitDepth(nullptr);
  int64_t share = llvm::divideCeilSigned(schedule.getTileRows() * pitch *
                                             schedule.getTileColumns(),
                                         schedule.getTaskColumns());
  Dim next = b.pin(locate(c.a.memory, lastRow) + pitch + panel * share);

  // More lines at once than the CPU can have on their way would stall it.
  constexpr int64_t kMaxBurst = 20;
  if (share > kMaxBurst * input.getLineLength()) {
    if (c.depth.size() > 1 || c.depth[0].size != pitch)
      return emitDepth(nullptr);
    int64_t pace = llvm::divideCeilSigned(share, pitch);
    return emitDepth([&](const Dim &done) {
      b.prefetch(input, next + done * pace, pace * schedule.getUnroll());
    });
  }

  // Of a window, only the rows below those of the line before are new.
  int64_t windowRows = 1, newRows = 1;
  if (c.rows.size() > 1 && c.depth.size() > 1 && getStride(c.depth[0]) != 0) {
    Dim lineStep =
        Dim::floorDiv(getStride(c.rows.end()[-2]), getStride(c.depth[0]));
    windowRows = c.depth[0].size.getConstant().value_or(1);
    newRows = std::min(lineStep.getConstant().value_or(1), windowRows);
  }
  for (int64_t row = windowRows - newRows; row < windowRows; ++row)
    b.prefetch(input, next + row * getStride(c.depth[0]), share);
  return emitDepth(nullptr);
}

void prefetchEpilogue(KernelBuilder &b, const Contraction &c,
                      ArrayRef<Position> rows, const Dim &firstColumn,
                      ScheduleAttr schedule) {
  if (!schedule.getPrefetch())
    return;
  auto fetchRows = [&](Buffer buffer, const StridedAccess &memory) {
    Dim offset = firstColumn * memory.strides[c.columns.position];
    for (const Position &row : rows)
      b.prefetch(buffer, locate(memory, row) + offset,
                 schedule.getTileColumns());
  };
  for (const StridedAccess &residual : c.residuals)
    fetchRows(b.getArgument(residual.buffer), residual);
  fetchRows(b.getResult(0), c.destination);
}

} // namespace kiln::cpu
