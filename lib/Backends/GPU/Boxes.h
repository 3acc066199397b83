// TMA for a load whose place is only known when the kernel runs.
//
// The host describes the whole buffer as a matrix, whose rows are as long as
// the load's stride. Each tile is then checked: it is a box of that matrix if
// it ends either with its own size or with the matrix. That holds for all the
// tiles of a dense operand, and for the inner ones of any other.

#pragma once

#include "WarpBuilder.h"

namespace kiln::gpu {

/// A buffer as a matrix, in the sizes of its kernel's arguments.
struct BufferMatrix {
  /// None unless TMA might copy `slice` to a shared tile that runs along
  /// `inner`.
  static std::optional<BufferMatrix> of(const Slice &slice, Axis inner,
                                        ShapeAnalysis &shapes);

  Dim rows, columns;
};

/// Whether the usual side of what a `block.copy` reads has such a matrix.
bool mayBeBox(Value tile, Axis inner);

/// Has TMA copy `tile` if it is a box of `whole`, and otherwise calls
/// `otherwise`. Either way, one thread arrives at `barrier`.
void copyIfBox(WarpBuilder &t, const GlobalTile &tile,
               const BufferMatrix &whole, const SharedTile &target,
               Value barrier, function_ref<void()> otherwise);

} // namespace kiln::gpu
