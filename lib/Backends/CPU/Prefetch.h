// What a contraction's tiles fetch ahead of time, if the schedule says to. Data
// from beyond the second cache arrives at an even pace, a little in each round
// of a tile's depth loop.

#pragma once

#include "Tasks.h"

namespace kiln::cpu {

/// Emits the prefetches of the round that follows some number of steps.
using EachRound = function_ref<void(const Dim &)>;
/// Emits a tile's depth loops, and returns their results.
using EmitDepth = function_ref<Values(EachRound)>;

/// Packed weights that a tile reads in `steps` of `stepLength` elements.
struct Stream {
  Buffer weights;
  Dim start, steps;
  int64_t stepLength, stepsInRound;
};

/// Where panels are the outer loop: has each tile of `task` fetch its share of
/// the `next` panel.
Values prefetchNextPanel(KernelBuilder &b, const Stream &next, const Dim &tile,
                         const TaskGrid::Block &task, ScheduleAttr schedule,
                         EmitDepth emitDepth);

/// Where rows are the outer loop: has each `panel`, counted within its task,
/// fetch its share of the input that the tile after `lastRow` is first to read.
Values prefetchNextRows(KernelBuilder &b, const Contraction &contraction,
                        const Position &lastRow, const Dim &panel,
                        ScheduleAttr schedule, EmitDepth emitDepth);

/// Fetches what the epilogue of a tile reads and writes, since its rows are
/// more streams than the hardware follows.
void prefetchEpilogue(KernelBuilder &b, const Contraction &contraction,
                      ArrayRef<Position> rows, const Dim &firstColumn,
                      ScheduleAttr schedule);

} // namespace kiln::cpu
