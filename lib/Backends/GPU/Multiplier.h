// The product of two tiles, shared out among a block's warps:
//
//   sums[row][column] += lhs[row][k] * rhs[column][k]
//
// Matmuls, convolutions and both halves of attention are made of it.

#pragma once

#include "WarpBuilder.h"

#include "kiln/Backends/GPU/Schedule.h"

namespace kiln::gpu {

/// The lanes over which the fragments of `mma.sync` and `wgmma` lie. The other
/// products here are shaped to match.
constexpr int64_t kMmaLanes = 32;
constexpr int64_t kWarpsInGroup = 4;

/// The least rows, columns and K of one warp's tile, or for `wgmma` one
/// warpgroup's.
struct InstructionShape {
  int64_t rows, columns, k;
};
InstructionShape getInstructionShape(Instruction instruction,
                                     int64_t elementBytes);

class Multiplier {
public:
  /// The registers of one `mma.sync`.
  static constexpr int64_t kLhsWords = 4, kRhsWords = 2, kSums = 4;

  /// Each warp, or warpgroup, takes `warpRows` by `warpColumns` of the sums.
  Multiplier(Instruction instruction, const MatrixShape &lhs,
             const MatrixShape &rhs, int64_t warpRows, int64_t warpColumns);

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

  /// Adds the products over the first `k` columns of the operands, and
  /// perhaps more.
  Values multiply(WarpBuilder &t, const SharedTile &lhs, const SharedTile &rhs,
                  ValueRange sums, int64_t k) const;
  /// The same for a left operand in registers, as `getOperandLayout` has them.
  Values multiply(WarpBuilder &t, Values words, const SharedTile &rhs,
                  ValueRange sums) const;
  /// Waits until `sums` may be read.
  Values finish(WarpBuilder &t, ValueRange sums) const;

  // The steps of `multiply`, for operands that have to be decoded between them.

  /// The `mma.sync` instructions that lie side by side in a warp's tile.
  int64_t getColumnTiles() const { return getRegisters() / kSums / rowTiles; }
  /// The fragments of an operand that gives the sums their `side`.
  Layout getOperandLayout(Axis side, const MatrixShape &tile) const;
  /// Those for one step of 32 bytes along K.
  Fragment load(WarpBuilder &t, const SharedTile &tile, Axis side,
                int64_t step) const;
  Values runMma(WarpBuilder &t, const Fragment &lhs, const Fragment &rhs,
                ValueRange sums) const;
  /// Loops over steps as deep as `ofRhs`, whose elements `rhs` gives.
  Values runFma(WarpBuilder &t, const SharedTile &lhs, const Layout &ofRhs,
                function_ref<Values(const Dim &step)> rhs, ValueRange sums,
                int64_t k) const;

private:
  /// The left operand of one `wgmma`, by its first row and step.
  using OperandAt =
      function_ref<WarpBuilder::WgmmaOperand(int64_t tile, int64_t step)>;

  Layout getFmaLayout(Axis side, const MatrixShape &tile, int64_t k) const;
  Values runWgmma(WarpBuilder &t, OperandAt lhs, const SharedTile &rhs,
                  ValueRange sums, int64_t k) const;

  Instruction instruction;
  int64_t elementBytes;
  /// What one instruction takes. For FMA it shrinks to fit a small product.
  InstructionShape unit;
  int64_t rowTiles;
  Layout layout;
};

/// `rhs` is as it is stored, which may be as words. For sparse weights, the
/// multiplier is that of the transposed product.
Multiplier getMultiplier(const Schedule &schedule, const MatrixShape &lhs,
                         const MatrixShape &rhs);

/// A product of few rows. Threads share out B in the order in which it lies in
/// memory, and each reads what it needs of A. Those that differ along K have
/// sums of their own.
class Gemv {
public:
  static constexpr int64_t kWarps = 8;

  /// The shapes of the operands as they are stored.
  Gemv(const MatrixShape &a, const MatrixShape &b);

  /// That of all threads' sums, one tile of them below the other: first those
  /// of different warps, and then those of different lanes.
  Layout getLayout() const;
  /// The number of warps that differ along K.
  int64_t getWarpParts() const;
  /// Takes both operands as f32.
  Values multiply(WarpBuilder &t, ValueRange x, ValueRange y,
                  ValueRange before) const;

  /// What a thread reads of B, the elements that this stands for, and what it
  /// reads of A.
  Layout stored, rhs, lhs;

private:
  int64_t rows;
  Layout sums;
};

} // namespace kiln::gpu
