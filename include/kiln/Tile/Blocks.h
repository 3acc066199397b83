// How rows and columns are shared out among tasks.

#pragma once

#include "kiln/Tile/LoopBuilder.h"
#include "kiln/Tile/Tiling.h"

namespace kiln::codegen {

/// Shares `items` out in runs of at most `limit`, whose lengths differ by at
/// most one.
struct EvenRuns {
  EvenRuns(const Dim &items, int64_t limit)
      : items(items), count(Dim::ceilDiv(items, limit)), limit(limit) {}

  /// Where run `index` begins and ends.
  std::pair<Dim, Dim> get(LoopBuilder &b, const Dim &index) const;

  Dim items, count;
  int64_t limit;
};

/// Some neighbouring elements.
struct Span {
  Dim first, count;
};

/// One side of a result, as units and as the blocks that these make up. If it
/// is evened out, 16 rows in units of 6 are 6, 5 and 5.
class Blocks {
public:
  Blocks(const Dim &total, BlockSide side);

  Dim getCount() const { return runs.count; }
  /// The units at which a block begins and ends.
  std::pair<Dim, Dim> getUnits(LoopBuilder &b, const Dim &block) const {
    return runs.get(b, block);
  }
  Span getSpan(LoopBuilder &b, const Dim &beginUnit, const Dim &endUnit) const;
  Span getSpan(LoopBuilder &b, const Dim &block) const;

private:
  Dim total;
  BlockSide side;
  EvenRuns runs;
};

/// The row and column of the block that `task` takes.
std::pair<Dim, Dim> placeBlock(LoopBuilder &b, const Dim &task, const Dim &rows,
                               const Dim &columns, BlockOrder order);

} // namespace kiln::codegen
