// Chooses and checks the schedule of a kernel.

#pragma once

#include "kiln/Linalg/Analysis.h"
#include "kiln/Tile/Strassen.h"
#include "kiln/Tile/Winograd.h"

#include "kiln/Backends/CPU/CpuTarget.h"
#include "kiln/Backends/CPU/Schedule.h"
#include "kiln/Dialect/Tile/Ops.h"
#include "kiln/Target/Target.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kiln::cpu {
using namespace codegen;

struct Tile {
  int64_t rows, vectors;
};

/// None unless the strategy is one of Winograd's.
std::optional<Winograd> getWinograd(const Schedule &schedule);

/// None unless the strategy is Strassen's.
std::optional<Strassen> getStrassen(const Contraction &contraction,
                                    const Schedule &schedule);

/// Emits an error if the kernel cannot be vectorised.
FailureOr<Schedule> selectSchedule(func::FuncOp kernel,
                                   ArrayRef<LaunchOp> launches,
                                   const CpuTarget &target);

/// The schedule of a kernel that packs the B of `contraction`.
Schedule selectPackSchedule(func::FuncOp kernel, const Contraction &contraction,
                            const CpuTarget &target);

/// The register tile and loop order of `dot`: its own, or else a default.
llvm::Expected<Schedule> getDotSchedule(tile::DotOp dot,
                                        const CpuTarget &target);

/// Emits the reason if the kernel has no schedule that can be obeyed.
LogicalResult verifySchedule(func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                             const CpuTarget &target);

SearchSpaces listSearchSpaces(ModuleOp module, const CpuTarget &target);
ScheduledWork getScheduledWork(func::FuncOp kernel);
Costs countCosts(func::FuncOp kernel, const CpuTarget &target);

/// The registers of a tile: its accumulators, a row of B and an element of A.
inline int64_t countRegisters(int64_t rows, int64_t vectors) {
  return rows * vectors + vectors + 1;
}

} // namespace kiln::cpu
