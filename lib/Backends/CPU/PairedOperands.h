// The operands of a product of bf16 or of bytes, for an instruction that takes
// two terms of 16 bits at a time. Both are copied to scratch, with K padded to
// whole steps:
//
//   A              [row][term]
//   a panel of B   [pair of terms][column][term of the pair]
//
// Constant weights lie in that form already; see Encoding.h.

#pragma once

#include "AmxTile.h"
#include "Panels.h"

namespace kiln::cpu {

class PairedOperands {
public:
  /// Copies A. `extents` are the rows, K and the columns.
  PairedOperands(Lowering &lowering, tile::DotOp dot, ArrayRef<Dim> extents,
                 const Schedule &schedule, Multiplier multiplier);

  /// Copies the panel of B that the next products are to read.
  void stage(const Panel &panel);

  Values multiply(ArrayRef<Dim> rows, int64_t vectors);
  /// The same with AMX, for the rows from `row` on.
  void multiplyInto(const Matrix &sums, AmxTile tile, const Dim &row);

private:
  /// The 16 bits of each element.
  Value read(Value tile, ArrayRef<Dim> bounds, const Dim &row,
             const Dim &column, LaneSet lanes);

  Lowering &lowering;
  KernelBuilder &b;
  Value rhs;
  Type sumType;
  Shape extents;
  Multiplier multiplier;
  int64_t panelWidth, unroll, width;
  /// The pairs in a step, and the words from one row of A to the next.
  int64_t stepPairs, pitch;
  Dim k, steps;
  /// Each word is a pair.
  Buffer rowWords, panelWords;
};

} // namespace kiln::cpu
