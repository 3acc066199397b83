// The contraction engine: a block of accumulators that stays in vector
// registers while `acc += decode(load(A)) * decode(load(B))` runs over a depth.
// Matmul, convolution and both products of attention are this one tile.

#pragma once

#include "KernelBuilder.h"

namespace kiln::cpu {

/// One loop of the depth, and how far a step moves in each operand.
struct DepthLoop {
  Dim count, strideOfA, strideOfB;
};

struct RegisterTile {
  /// Each gives its operand at an offset along the depth, as a scalar or a full
  /// vector of the accumulators' type.
  using LoadA = function_ref<Value(int64_t row, int64_t vector, const Dim &)>;
  using LoadB = function_ref<Value(int64_t vector, const Dim &)>;

  int64_t rows, vectors;
  /// Copies of the innermost loop's body.
  int64_t unroll = 1;
  /// Whether A differs from one vector of a row to the next.
  bool isDepthwise = false;

  /// Returns `accumulators`, which are in row-major order, after the depth.
  /// `eachRound` runs once for each unrolled group of steps, and gets the
  /// number of steps before it.
  Values accumulate(KernelBuilder &b, ValueRange accumulators,
                    ArrayRef<DepthLoop> depth, LoadA loadA, LoadB loadB,
                    function_ref<void(const Dim &)> eachRound = nullptr) const;
};

/// Cuts rows into tiles of two heights that differ by one, the taller first, so
/// that there is no remainder to run at a fraction of the speed. Only when a
/// dynamic count is too small for that do the last tiles repeat the last row.
class RowTiles {
public:
  RowTiles(const Dim &rows, int64_t maxHeight);

  /// Calls `body` for the tiles from `begin` to `end`, with each one's index
  /// and rows. It is emitted once for each height.
  void forEach(KernelBuilder &b, const Dim &begin, const Dim &end,
               function_ref<void(const Dim &, ArrayRef<Dim>)> body) const;

  Dim count;

private:
  Dim rows, tallCount;
  int64_t height;
};

} // namespace kiln::cpu
