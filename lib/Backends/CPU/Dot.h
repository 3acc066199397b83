// The lowering of `tile.dot`: loops over register tiles, whose sums go straight
// to the sink that the product is part of.

#pragma once

#include "Panels.h"
#include "Prefetch.h"

#include "kiln/Backends/CPU/Schedule.h"
#include "kiln/Tile/Product.h"

namespace kiln::cpu {

class Encoding;

/// A product whose weights are encoded, and which rows of A a thread has
/// staged.
struct EncodedProduct {
  const TileProduct *product = nullptr;
  const Encoding *encoding = nullptr;
  const ScratchMemo *memo = nullptr;
};

/// Checks the schedule of the sink's product, and calls `emitDot`.
void lowerDot(Lowering &lowering, const Sink &sink);
void emitDot(Lowering &lowering, const Sink &sink, const Schedule &schedule,
             const EncodedProduct &encoded = {});

/// An operand of a product, as it lies in an argument or in scratch.
struct Operand {
  /// Where row `index` of A starts, or column `index` of B.
  Dim locate(Lowering &lowering, const Dim &index) const;
  /// Elements as they are multiplied.
  Value load(KernelBuilder &b, const Lanes &address, LaneSet lanes) const;

  Buffer buffer;
  /// The conversions after a load, and the type that floats then widen to.
  Reading reading;
  Type type;
  /// The address of the side's start, at the start of K.
  Dim start;
  /// The modes along the rows of A or the columns of B, over the values of the
  /// tile kernel, and the first of those in the tile.
  Modes side;
  Dim first;
  /// What each step along the side adds besides, in the lowered kernel.
  Dim pitch;
  /// The tile's own terms, and where they start among all those of the view.
  Modes k;
  Dim firstTerm, allTerms;
  /// From one column to the next: 0 for an A that is not depthwise.
  Dim laneStride;
  /// So many neighbouring columns all read the element of the first.
  int64_t groupWidth = 1;
  /// Whether whole vectors may be read at the last column.
  bool isPadded = false;
};

struct Operands {
  /// Reads each operand in place if it can, and copies it to scratch if not.
  /// `extents` are the rows, K and the columns.
  Operands(Lowering &lowering, tile::DotOp dot, ArrayRef<Dim> extents,
           int64_t panelWidth);

  /// Whether each panel of B is one run of 16-bit floats.
  bool hasNarrowPanels(int64_t panelWidth) const;
  /// Widens the panel at `column`, of at most so many `terms`, into scratch.
  Buffer widenPanel(Lowering &lowering, const Dim &column, int64_t panelWidth,
                    int64_t terms) const;

  // In MultiplyOperands.cpp.
  Dim countSteps() const;
  /// The sums of a tile whose rows and whose panel start at those addresses.
  Values multiply(Lowering &lowering, RegisterTile tile,
                  ArrayRef<Dim> startsOfA, const Dim &startOfB,
                  const Panel &panel, EachRound eachRound) const;

  Operand a, b;
  SmallVector<LoopOverK> k;
  /// Whether each step takes two 16-bit integers that lie side by side.
  bool arePairs = false;
  /// The present panel of B, if it has been widened.
  Buffer widePanel;
};

} // namespace kiln::cpu
