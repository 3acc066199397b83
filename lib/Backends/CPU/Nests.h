// The loop nest of each strategy. Each function builds the body of one task,
// as the schedule says.

#pragma once

#include "Tasks.h"

#include "kiln/Backends/CPU/CpuTarget.h"

namespace kiln::cpu {

/// Each returns the number of tasks, in the sizes of the kernel on tensors.
Dim emitMap(KernelBuilder &b, const MapNest &nest, ScheduleAttr schedule);
Dim emitContraction(KernelBuilder &b, const Contraction &contraction,
                    ScheduleAttr schedule, const CpuTarget &target);
/// The kernel's last argument holds the transformed weights.
Dim emitWinograd(KernelBuilder &b, const Contraction &contraction,
                 ScheduleAttr schedule, const CpuTarget &target);
Dim emitAttention(KernelBuilder &b, const Attention &attention,
                  ScheduleAttr schedule);

/// Fills the border of a result that `pad` surrounds.
void emitBorder(KernelBuilder &b, tensor::PadOp pad);

} // namespace kiln::cpu
