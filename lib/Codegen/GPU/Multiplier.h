// The product of two tiles, shared out among a block's warps:
//
//   sums[row][column] += lhs[row][depth] * rhs[column][depth]
//
// Matmuls, convolutions and both halves of attention are made of it.

#pragma once

#include "TileBuilder.h"

#include "kiln/Dialect/Schedule.h"

namespace kiln::gpu {

constexpr int64_t kWarpsInGroup = 4;

/// The least rows, columns and depth of one warp's tile, or for `wgmma` one
/// warpgroup's.
struct Granule {
  int64_t rows, columns, depth;
};
Granule getGranule(Instruction instruction, int64_t elementBytes);

class Multiplier {
public:
  /// Each warp, or warpgroup, takes `warpRows` by `warpColumns` of the sums.
  Multiplier(Instruction instruction, const TileShape &lhs,
             const TileShape &rhs, int64_t warpRows, int64_t warpColumns);

  /// (register, lane, warp) -> (row, column)
  const Layout &getLayout() const { return layout; }
  int64_t getWarps() const { return layout.getInputSize(Axis::Warp); }
  int64_t getRegisters() const { return layout.getInputSize(Axis::Register); }
  /// About how many more a thread needs for the operands.
  int64_t getOperandRegisters() const;
  /// Whether `multiply` only starts the work.
  bool isAsynchronous() const { return instruction == Instruction::Wgmma; }
  /// Whether the sums of another product can be the left operand as they are.
  bool takesRegisters() const {
    return instruction != Instruction::Fma && elementBytes == 2;
  }

  Values getZeros(TileBuilder &t) const;
  /// Adds the products over the first `depth` columns of the operands, and
  /// perhaps more.
  Values multiply(TileBuilder &t, const SharedTile &lhs, const SharedTile &rhs,
                  ValueRange sums, int64_t depth) const;
  /// The same for a left operand of f32 that `source` has computed.
  Values multiply(TileBuilder &t, const Multiplier &source, ValueRange lhs,
                  const SharedTile &rhs, ValueRange sums) const;
  /// Waits until `sums` may be read.
  Values finish(TileBuilder &t, ValueRange sums) const;

private:
  /// The left operand's registers for one step along the depth.
  using WordsAt = function_ref<Values(int64_t step)>;
  /// The left operand of one `wgmma`, by its first row and step.
  using OperandAt =
      function_ref<TileBuilder::WgmmaOperand(int64_t tile, int64_t step)>;

  Layout getOperandLayout(Axis side, int64_t depth) const;
  Values runFma(TileBuilder &t, const SharedTile &lhs, const SharedTile &rhs,
                ValueRange sums, int64_t depth) const;
  Values runMma(TileBuilder &t, WordsAt lhs, const SharedTile &rhs,
                ValueRange sums, int64_t depth) const;
  Values runWgmma(TileBuilder &t, OperandAt lhs, const SharedTile &rhs,
                  ValueRange sums, int64_t depth) const;

  Instruction instruction;
  int64_t elementBytes;
  Granule granule;
  int64_t rowTiles;
  Layout layout;
};

} // namespace kiln::gpu
