// How a kernel's rows and columns are shared out among tasks and tiles.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"

#include "kiln/Dialect/Schedule.h"

namespace kiln::cpu {

using namespace codegen;

/// Where `memory` is at a point of the loops.
Dim locate(const StridedAccess &memory, const Position &point);

/// Shares `items` out in runs of at most `limit`, whose lengths differ by at
/// most one.
struct EvenRuns {
  EvenRuns(const Dim &items, int64_t limit)
      : items(items), count(Dim::ceilDiv(items, limit)) {}

  /// Where run `index` begins and ends.
  std::pair<Dim, Dim> get(KernelBuilder &b, const Dim &index) const;

  Dim items, count;
};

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
  };

  RowTiles(const Dim &rows, int64_t maxHeight, Special special = Special::None);

  /// Calls `body` for the tiles from `begin` to `end`, with each one's index
  /// and rows. It is emitted once for each height.
  void forEach(KernelBuilder &b, const Dim &begin, const Dim &end,
               function_ref<void(const Dim &, ArrayRef<Dim>)> body) const;
  /// The number of rows, for the tile after the last.
  Dim getFirstRow(const Dim &tile) const;

  Dim count;

private:
  Dim rows, tallCount;
  int64_t height;
  Special special;
};

/// The row tiles of a contraction. Those of a depthwise convolution each stay
/// within one line of the image, so that their windows overlap.
class ContractionTiles {
public:
  ContractionTiles(const Contraction &contraction, int64_t maxHeight,
                   bool isEncoded);

  struct Tile {
    Dim index;
    /// The rows that it covers, counted through all lines.
    SmallVector<Dim, 8> indices;
    /// Each row as a point of the loops.
    SmallVector<Position, 8> rows;
  };

  /// As for RowTiles. The loops that are no rows are at `origin`.
  void forEach(KernelBuilder &b, const Dim &begin, const Dim &end,
               const Position &origin,
               function_ref<void(const Tile &)> body) const;

  /// Only where there are no lines.
  Dim getFirstRow(const Dim &tile) const { return tiles.getFirstRow(tile); }
  Dim getCount() const { return getTripCount(lines) * tiles.count; }

private:
  ArrayRef<Loop> lines, rows;
  RowTiles tiles;
};

/// Gives each task a block of row tiles by panels of columns.
class TaskGrid {
public:
  struct Block {
    Dim firstTile, endTile, firstPanel, endPanel;
    /// The fewest tiles that any block has, if that is known.
    std::optional<int64_t> fewestTiles;
  };

  TaskGrid(const Dim &tiles, const Dim &panels, ScheduleAttr schedule);

  Dim getCount() const { return tileRuns.count * panelRuns.count; }
  Block locate(KernelBuilder &b, const Dim &task) const;

private:
  EvenRuns tileRuns, panelRuns;
  ScheduleAttr schedule;
};

/// Lets a task use what the thread's previous task of the same launch left in
/// scratch. It takes the first word of scratch, which the runtime clears.
class ScratchMemo {
public:
  explicit ScratchMemo(KernelBuilder &b);

  /// Runs `fill`, unless its last run on this thread had the same `key`.
  void update(const Dim &key, function_ref<void()> fill) const;

private:
  KernelBuilder &b;
  Buffer word;
};

} // namespace kiln::cpu
