// Chooses and checks the schedule of a kernel.

#pragma once

#include "kiln/Backends/Common/Choice.h"
#include "kiln/Linalg/Analysis.h"

#include "kiln/Backends/CPU/CpuTarget.h"
#include "kiln/Dialect/Schedule.h"
#include "kiln/Dialect/Tile/Ops.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kiln::cpu {
using namespace codegen;

struct Tile {
  int64_t rows, vectors;
};

/// Emits an error if the kernel cannot be vectorised.
FailureOr<ScheduleAttr> selectSchedule(func::FuncOp kernel,
                                       ArrayRef<LaunchOp> launches,
                                       const CpuTarget &target);

/// The schedule of a kernel that packs the B of `contraction`.
ScheduleAttr selectPackSchedule(func::FuncOp kernel,
                                const Contraction &contraction,
                                const CpuTarget &target);

/// The register tile and loop order of `dot`: its own, or else a default.
ScheduleAttr getDotSchedule(tile::DotOp dot, const CpuTarget &target);

/// Emits the reason if the kernel has no schedule that can be obeyed.
LogicalResult verifySchedule(func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                             const CpuTarget &target);

/// The registers of a tile: its accumulators, a row of B and an element of A.
inline int64_t countRegisters(int64_t rows, int64_t vectors) {
  return rows * vectors + vectors + 1;
}

} // namespace kiln::cpu
