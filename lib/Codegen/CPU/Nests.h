// The loop nest of each strategy. Each function builds the body of one task,
// as the schedule says.

#pragma once

#include "KernelBuilder.h"

#include "kiln/Dialect/Schedule.h"

namespace kiln::cpu {

/// Each returns the number of tasks, in the sizes of the kernel on tensors.
Dim emitMap(KernelBuilder &b, const MapNest &nest, ScheduleAttr schedule);
Dim emitContraction(KernelBuilder &b, const Contraction &contraction,
                    ScheduleAttr schedule);
Dim emitAttention(KernelBuilder &b, const Attention &attention,
                  ScheduleAttr schedule);

/// Fills the border of a result that `pad` surrounds.
void emitBorder(KernelBuilder &b, tensor::PadOp pad);

/// Shares `items` out in runs of at most `limit` whose lengths differ by at
/// most one.
struct EvenRuns {
  EvenRuns(const Dim &items, int64_t limit)
      : items(items), count(Dim::ceilDiv(items, limit)) {}

  /// Where run `index` begins and ends.
  std::pair<Dim, Dim> get(KernelBuilder &b, const Dim &index) const {
    if (count == 1)
      return {0, items};
    if (Dim length = Dim::floorDiv(items, count);
        length.isConstant() && length * count == items)
      return {index * length, (index + 1) * length};
    return {b.divide(index * items, count).first,
            b.divide((index + 1) * items, count).first};
  }

  Dim items, count;
};

} // namespace kiln::cpu
