// Chooses and checks the schedule of a kernel.

#pragma once

#include "Loops/Analysis.h"

#include "kiln/Dialect/Schedule.h"
#include "kiln/Target/CpuTarget.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

#include <array>

namespace kiln::cpu {

struct Tile {
  int64_t rows, vectors;
};

/// The parameters of a ScheduleAttr, with defaults.
struct Choice {
  Strategy strategy;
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

  ScheduleAttr get(MLIRContext *context) const {
    return ScheduleAttr::get(
        context, strategy, DenseI64ArrayAttr::get(context, tile),
        DenseI64ArrayAttr::get(context, task), depth, unroll, outer, split,
        pack, prefetch, stage, instruction, stages, slices, tma, bits, sparse);
  }
};

/// Emits an error if the kernel cannot be vectorised.
FailureOr<ScheduleAttr> selectSchedule(func::FuncOp kernel,
                                       ArrayRef<LaunchOp> launches,
                                       const CpuTarget &target);

/// The schedule of a kernel that packs the B of `contraction`.
ScheduleAttr selectPackSchedule(func::FuncOp kernel,
                                const loops::Contraction &contraction,
                                const CpuTarget &target);

/// Emits the reason if the kernel has no schedule that can be obeyed.
LogicalResult verifySchedule(func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                             const CpuTarget &target);

/// The registers of a tile: its accumulators, a row of B and an element of A.
inline int64_t countRegisters(int64_t rows, int64_t vectors) {
  return rows * vectors + vectors + 1;
}

} // namespace kiln::cpu
