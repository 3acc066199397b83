// The contraction engine: a block of accumulators that stays in vector
// registers while `acc += decode(load(A)) * decode(load(B))` runs over K.
// Matmul, convolution and both products of attention are this one tile.

#pragma once

#include "Multiplier.h"

namespace kiln::cpu {

using namespace codegen;

/// One loop of K, and how far a step moves in each operand.
struct LoopOverK {
  Dim count, strideOfA, strideOfB;
};

/// Whether a sum of f32 may have too many terms for one accumulator.
bool needsTotals(const Dim &terms);
/// As `b.unrolledLoop`, for a body that adds so many `terms` to each of `sums`.
/// Many terms of f32 are taken in blocks, as a LongSum.
Values sumOver(KernelBuilder &b, const Dim &count, const Dim &terms,
               int64_t unroll, ValueRange sums,
               function_ref<Values(const Dim &, int64_t, ValueRange)> body);

struct RegisterTile {
  /// A loop up to this long is written out, whatever `unroll` says, if it is
  /// the innermost or goes through the members of a group.
  static constexpr int64_t kShortLoop = 8;

  /// Each gives its operand at an offset along K, as a scalar or a full
  /// vector of the accumulators' type.
  using LoadA = function_ref<Value(int64_t row, int64_t vector, const Dim &)>;
  using LoadB = function_ref<Value(int64_t vector, const Dim &)>;

  int64_t rows, vectors;
  /// Copies of the innermost loop's body.
  int64_t unroll = 1;
  /// Whether A differs from one vector of a row to the next.
  bool isDepthwise = false;
  /// How far A moves from one row to the next, if that is known and the same
  /// for all. Rows whose windows overlap then share their loads.
  std::optional<int64_t> rowStride = std::nullopt;
  Multiplier multiplier = {};
  /// Whether K has no bound that keeps its sums short.
  bool mayBeLong = false;

  /// These give the operands of one instruction, a part of a step.
  using PartOfA = function_ref<Value(int64_t row, int64_t vector, int64_t)>;
  using PartOfB = function_ref<Value(int64_t vector, int64_t)>;

  /// Returns `accumulators` after one step. Narrow products gather over all its
  /// parts before they are widened.
  Values step(KernelBuilder &b, ValueRange accumulators, int64_t parts,
              PartOfA getA, PartOfB getB) const;

  /// Returns `accumulators`, which are in row-major order, after all of K.
  /// `eachRound` runs once for each unrolled group of steps, and gets the
  /// number of steps before it.
  Values accumulate(KernelBuilder &b, ValueRange accumulators,
                    ArrayRef<LoopOverK> loopsOverK, LoadA loadA, LoadB loadB,
                    function_ref<void(const Dim &)> eachRound = nullptr) const;

private:
  Values slide(KernelBuilder &b, Values sums, const LoopOverK &window,
               const Dim &offsetOfA, const Dim &offsetOfB, LoadA loadA,
               LoadB loadB) const;
};

} // namespace kiln::cpu
