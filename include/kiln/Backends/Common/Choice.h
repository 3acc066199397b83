// A schedule that is still being chosen.

#pragma once

#include "kiln/Dialect/Schedule.h"

#include <array>

namespace kiln::codegen {

/// The parameters of a ScheduleAttr, with defaults.
struct Choice {
  Strategy strategy = Strategy::Contraction;
  std::array<int64_t, 2> tile, task;
  int64_t depth = 0, unroll = 1;
  Side outer = Side::Rows, split = Side::Rows;
  bool pack = false, prefetch = false, stage = false;
  Instruction instruction = Instruction::Fma;
  int64_t stages = 0, slices = 1;
  bool tma = false;
  int64_t bits = 0, sparse = 0;

  static Choice of(ScheduleAttr schedule) {
    return {schedule.getStrategy(),
            {schedule.getTileRows(), schedule.getTileColumns()},
            {schedule.getTaskRows(), schedule.getTaskColumns()},
            schedule.getDepth(),
            schedule.getUnroll(),
            schedule.getOuter(),
            schedule.getSplit(),
            schedule.getPack(),
            schedule.getPrefetch(),
            schedule.getStage(),
            schedule.getInstruction(),
            schedule.getStages(),
            schedule.getSlices(),
            schedule.getTma(),
            schedule.getBits(),
            schedule.getSparse()};
  }

  /// Emits an error and returns null if a parameter is out of range.
  ScheduleAttr get(MLIRContext *context) const {
    return ScheduleAttr::getChecked(
        [&] { return emitError(UnknownLoc::get(context)); }, context, strategy,
        DenseI64ArrayAttr::get(context, tile),
        DenseI64ArrayAttr::get(context, task), depth, unroll, outer, split,
        pack, prefetch, stage, instruction, stages, slices, tma, bits, sparse);
  }
};

} // namespace kiln::codegen
