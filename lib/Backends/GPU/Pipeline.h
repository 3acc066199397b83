// Brings the tiles of operands from global memory to the multipliers, and takes
// the sums back.

#pragma once

#include "TileBuilder.h"

#include "kiln/Dialect/Schedule.h"

#include <map>

namespace kiln::gpu {

/// A line of tiles in one matrix of a batch.
struct Stream {
  const Matrix &matrix;
  TileShape tile;
  /// The index along each of the matrix's batch loops.
  Shape batch;
  /// The side along which the tiles follow each other, from 0 on.
  Axis along;
  /// Where they all start on the other side.
  Dim across;
};

/// Reads this thread's fragment of each tile of a stream. Whatever lies outside
/// the matrix reads as zero.
class Reader {
public:
  Reader(TileBuilder &t, const Stream &stream, const Layout &fragment);
  /// Reads in whole chunks, side by side, as a copy to shared memory does.
  Reader(TileBuilder &t, const Stream &stream);

  /// An element for each register.
  Values load(const Dim &step) const;
  /// Starts to copy a tile. The copy is part of the next group of `cp.async`.
  void copy(const Dim &step, const SharedTile &target) const;

private:
  /// What one coordinate adds to an address, and whether it exists.
  struct Place {
    Dim address;
    Value exists;
  };
  using Places = std::map<int64_t, Place>;

  Places locate(Axis side, const Dim &origin, int64_t run) const;
  /// Calls `body` for each `run` registers, with the first of them.
  void forEachRun(const Dim &step, int64_t run,
                  function_ref<void(int64_t, const Place &)> body) const;
  Values load(const Dim &step, int64_t run) const;
  void copy(const Dim &step, const SharedTile &target, int64_t run) const;

  TileBuilder &t;
  Stream stream;
  Layout fragment;
  /// The registers that one access is sure to be able to fill.
  int64_t sureRun;
  Dim start;
  Places fixed;
};

/// A ring of `stages` slots in shared memory, each with a tile of every stream.
/// Either all threads fill it with `cp.async`, or one more warp does with TMA.
class Pipeline {
public:
  /// The ring starts at byte `start` of shared memory.
  Pipeline(TileBuilder &t, ArrayRef<Stream> streams, ScheduleAttr schedule,
           int64_t start);

  /// The bytes at the start of shared memory that hold TMA's barriers.
  static int64_t getReservedBytes(ScheduleAttr schedule) {
    return schedule.getTma() ? kTileAlignment : 0;
  }

  struct Consumer {
    /// Returns the values that the steps carry. Copies that it starts are
    /// complete by the first step.
    function_ref<Values()> begin;
    function_ref<Values(const Dim &, ArrayRef<SharedTile>, ValueRange)> step;
    function_ref<void(ValueRange)> end;
    bool beginsWithCopies = false;
    /// Whether each step leaves a group of `wgmma` running into the next.
    bool overlaps = false;
  };
  void run(const Dim &steps, const Consumer &consumer);

private:
  Value getSlot(const Dim &step);
  SmallVector<SharedTile, 2> getTiles(Value slot);
  void runWithAllThreads(const Dim &steps, const Consumer &consumer);

  Value getBarrier(Value slot, bool isFull);
  Value getParity(const Dim &step);
  void copyBoxes(const Stream &stream, Value tensorMap, const Dim &step,
                 const SharedTile &target, Value barrier);
  void produce(const Dim &steps);
  void consume(const Dim &steps, const Consumer &consumer);

  TileBuilder &t;
  ArrayRef<Stream> streams;
  ScheduleAttr schedule;
  int64_t start, slotBytes = 0;
};

/// A block's tile of a result.
struct ResultTile {
  int64_t rows, columns;
  Dim firstRow, firstColumn;
  /// The sizes of the whole result.
  Dim allRows, allColumns;
  /// How many tiles of partial sums, one below the other, add up to it.
  int64_t parts = 1;

  TileShape getSharedShape() const {
    return {rows * parts, columns, Axis::Column, sizeof(float)};
  }
};

/// Passes `sums` through shared memory, from byte `start` on, so that each
/// thread has runs of neighbouring columns: as many as make one access to the
/// kernel's result. Calls `body` with each run's vector, row and first column.
void forEachRunOfSums(TileBuilder &t, ValueRange sums, const Layout &layout,
                      const ResultTile &tile, int64_t start,
                      function_ref<void(Value, const Dim &, const Dim &)> body);

} // namespace kiln::gpu
