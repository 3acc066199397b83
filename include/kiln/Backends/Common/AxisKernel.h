// What the loops of a scatter, a scan and a sort have in common on any target.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"

namespace kiln::codegen {

/// A kernel that works along one axis of `input`, which it sees as
/// [outer, length, inner].
class AxisKernel {
protected:
  AxisKernel(KernelBuilder &b, Value tensor, int64_t axis);

  /// A position along the axis. The host rejects an index that is out of range;
  /// a clamp keeps the kernel within its buffer even so.
  Dim loadIndex(Buffer indices, const Dim &at);
  /// A 64-bit integer whose signed order is that in which the input is sorted.
  Value loadSortKey(const Dim &at, bool descending);
  /// Scans the `lanes` at `column` of one part, an element after another.
  void scanColumn(ReduceKind kind, const Dim &part, const Lanes &column,
                  LaneSet lanes);
  /// Replaces the result's elements `at` by the updates `from`, or combines
  /// them.
  void applyUpdate(ScatterOp op, const Lanes &from, const Lanes &at,
                   LaneSet lanes);

  Value combine(ReduceKind kind, Value lhs, Value rhs);
  /// From the input's elements to the type of a running total, and back. For
  /// floats that is f64, in which a long total does not drift.
  Value widen(Value elements);
  Value narrow(Value totals);

  KernelBuilder &b;
  Buffer input, result;
  Dim outer, length, inner;
};

} // namespace kiln::codegen
