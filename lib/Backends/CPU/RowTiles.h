// How the rows of a product are cut into register tiles.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"

#include "kiln/Backends/CPU/Schedule.h"

namespace kiln::cpu {

using namespace codegen;

/// Cuts rows into tiles of two heights that differ by one, the taller first, so
/// that there is no remainder to run at a fraction of the speed. Only when a
/// dynamic count is too small for that do the last tiles repeat the last row.
class RowTiles {
public:
  /// The case of a dynamic count that gets code of its own.
  enum class Special : uint8_t {
    None,
    /// So that the rows of all other tiles are known to be neighbours.
    RepeatedRows,
    /// For weights so small that repeating the row would take longer than
    /// fetching them.
    SingleRow,
    /// The rows are known to be one tile, of either height.
    OneTile,
  };

  RowTiles(const Dim &rows, int64_t maxHeight, Special special = Special::None);

  /// Calls `body` for each tile, with its index
  /// and rows. It is emitted once for each height.
  void forEach(KernelBuilder &b,
               function_ref<void(const Dim &, ArrayRef<Dim>)> body) const;

  Dim count;

private:
  Dim rows, tallCount;
  int64_t height;
  Special special;
};

/// The least value of a choice between two constants, or else 0.
int64_t getLeastChoice(const Dim &extent);

} // namespace kiln::cpu
