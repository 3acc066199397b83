// Brings the operands of a kernel's products to shared memory.

#pragma once

#include "Tiles.h"

#include "kiln/Backends/GPU/GpuTarget.h"
#include "kiln/Tile/TileBuilder.h"

namespace kiln::gpu {

/// Each method takes a tile as it is at `dot`, where the builder stands. It
/// returns the same as a `block.load`, perhaps transposed.
class SharedOperands {
public:
  SharedOperands(TileBuilder &b, const GpuTarget &target)
      : b(b), target(target) {}

  /// Copies a slice, before the loops that do not change it. It must be safe to
  /// read even if they have no step.
  Value copy(const Slice &slice, tile::DotOp dot);
  /// Finds `tile` in shared memory, or copies it there if it only reads the
  /// kernel's operands. Otherwise this is null.
  Value findOrCopy(Value tile, tile::DotOp dot);
  /// Computes `tile` into shared memory, before the loops that do not change
  /// it.
  Value store(Value tile, Axis inner);

private:
  /// The copies that one wait serves.
  struct Group {
    block::CommitOp commit;
    int64_t bytes = 0;
  };

  block::CopyOp copyBefore(Operation *anchor, Value tile, Axis inner,
                           int64_t groupBytes);

  TileBuilder &b;
  const GpuTarget &target;
  /// The last in each block.
  DenseMap<Block *, Group> groups;
  DenseMap<Value, block::CopyOp> copies;
};

/// Whether all that `view` spans is sure to lie in its buffer.
bool isWithinBuffer(const View &view, ShapeAnalysis &shapes);

} // namespace kiln::gpu
