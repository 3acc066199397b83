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
  /// The registers of one `mma.sync`.
  static constexpr int64_t kLhsWords = 4, kRhsWords = 2, kSums = 4;

  /// Each warp, or warpgroup, takes `warpRows` by `warpColumns` of the sums.
  Multiplier(Instruction instruction, const TileShape &lhs,
             const TileShape &rhs, int64_t warpRows, int64_t warpColumns);

  Instruction getInstruction() const { return instruction; }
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

  Values getZeros(TileBuilder &t, Type type) const;
  /// Adds the products over the first `depth` columns of the operands, and
  /// perhaps more.
  Values multiply(TileBuilder &t, const SharedTile &lhs, const SharedTile &rhs,
                  ValueRange sums, int64_t depth) const;
  /// The same for a left operand of f32 that `source` has computed.
  Values multiply(TileBuilder &t, const Multiplier &source, ValueRange lhs,
                  const SharedTile &rhs, ValueRange sums) const;
  /// Waits until `sums` may be read.
  Values finish(TileBuilder &t, ValueRange sums) const;

  // The steps of `multiply`, for operands that have to be decoded between them.

  /// The `mma.sync` instructions that lie side by side in a warp's tile.
  int64_t getColumnTiles() const { return getRegisters() / kSums / rowTiles; }
  /// The fragments of an operand that gives the sums their `side`.
  Layout getOperandLayout(Axis side, const TileShape &tile) const;
  /// Those for one step of 32 bytes along the depth.
  Fragment load(TileBuilder &t, const SharedTile &tile, Axis side,
                int64_t step) const;
  Values runMma(TileBuilder &t, const Fragment &lhs, const Fragment &rhs,
                ValueRange sums) const;
  /// Loops over steps as deep as `ofRhs`, whose elements `rhs` gives.
  Values runFma(TileBuilder &t, const SharedTile &lhs, const Layout &ofRhs,
                function_ref<Values(const Dim &step)> rhs, ValueRange sums,
                int64_t depth) const;

private:
  /// The left operand of one `wgmma`, by its first row and step.
  using OperandAt =
      function_ref<TileBuilder::WgmmaOperand(int64_t tile, int64_t step)>;

  Layout getFmaLayout(Axis side, const TileShape &tile, int64_t depth) const;
  Values runWgmma(TileBuilder &t, OperandAt lhs, const SharedTile &rhs,
                  ValueRange sums, int64_t depth) const;

  Instruction instruction;
  int64_t elementBytes;
  Granule granule;
  int64_t rowTiles;
  Layout layout;
};

} // namespace kiln::gpu
