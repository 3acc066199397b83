// Lowers a tile kernel to loops over vectors.
//
// A sink visits its tile a row at a time, with the lanes along the last axis.
// A kept tile lies in scratch, unless it is one vector that is read as such. A
// sink that computes a product visits it by register tiles instead; see Dot.h.

#pragma once

#include "ScratchMemo.h"

#include "kiln/Backends/CPU/CpuTarget.h"
#include "kiln/Backends/Common/TileLowering.h"

namespace kiln::cpu {
using namespace codegen;

/// The most lanes in one value. LLVM splits it into the target's vectors.
constexpr int64_t kMaxLanes = 64;

inline bool isOneVector(ArrayRef<int64_t> shape) {
  return llvm::product_of(shape) == shape.back() && shape.back() <= kMaxLanes;
}

/// The last axis that has more than one element.
inline size_t getLaneAxis(ArrayRef<int64_t> shape) {
  size_t axis = shape.size() - 1;
  while (axis > 0 && shape[axis] == 1)
    --axis;
  return axis;
}

/// A kept tile in scratch, in row-major order.
struct Spilled {
  Buffer buffer;
  SmallVector<int64_t, 3> strides;
  Dim offset = 0;
};

/// What a `tile.prefetch` names.
struct Upcoming {
  Buffer buffer;
  Dim first;
  int64_t count;
};

/// Where the elements of some tiles of one shape go.
struct Sink {
  Values tiles;
  /// For each tile, one or the other.
  ArrayRef<tile::StoreOp> stores;
  SmallVector<Spilled, 1> spills;
  /// Over the values of the tile kernel.
  Shape extents;
  /// The product that its tiles are made from, if it computes one.
  tile::DotOp dot = nullptr;
  /// Rows of which each vector fetches its own columns.
  SmallVector<Upcoming, 2> nextRows = {};

  ArrayRef<int64_t> getShape() const { return tile::getShape(tiles.front()); }
};

/// One vector of a sink's elements.
struct Place {
  Position at;
  LaneSet lanes;
  /// What is at hand there, and of which tile.
  Value tile = nullptr, elements = nullptr;
  /// Whether the lanes may reach beyond the sink's extent.
  bool overshoots = false;
};

class Lowering final : public TileLowering {
public:
  Lowering(KernelBuilder &b, const CpuTarget &target);

  bool isKept(Value tile) const override {
    return registers.contains(tile) || spilled.contains(tile);
  }
  Lanes readKept(Value tile, const Position &at, LaneSet lanes) override;

  /// Where `tile` is in scratch, if it is.
  std::optional<Spilled> findSpilled(Value tile) const;
  /// Room for so many `copies` of `tile`, of which it gives the `chosen` one.
  Spilled allocate(Value tile, int64_t copies = 1, const Dim &chosen = 0);
  /// Computes `tile` within `extents`.
  void copy(Value tile, const Spilled &to, ArrayRef<Dim> extents);
  /// The same, into new scratch.
  Spilled spill(Value tile, ArrayRef<Dim> extents);
  Evaluator getEvaluator(const Sink &sink, const Place &place);
  /// Computes the sink's tiles at `places`, and writes them.
  void emit(const Sink &sink, ArrayRef<Place> places);
  /// Calls `visit` with each store of `sink` and each lazy op that it takes,
  /// and with the condition under which it runs, or null.
  void walk(const Sink &sink, function_ref<void(Operation *, Value)> visit);
  bool hasLongChain(const Sink &sink);
  using TileLowering::refuse;

  const CpuTarget &target;
  /// What the next product is to fetch while it runs.
  SmallVector<Upcoming, 2> upcoming;
  LaunchFlags launchFlags{b};

private:
  void keep(Operation *op) override;
  void store(ArrayRef<tile::StoreOp> group) override;
  void scatter(tile::ScatterOp op) override;
  void reserve(ValueRange results) override;
  Values carry(ValueRange tiles, ValueRange results) override;
  void receive(ValueRange tiles, ValueRange results,
               ValueRange yielded) override;
  void lower(Operation *op) override;

  /// Whether `tile` is one vector, and nothing reads it in parts.
  bool fitsRegister(Value tile) const;
  /// Whether the next value of `result` reads what a step's end overwrites.
  bool readsCarried(Value next, Value result) const;
  /// `tiles` as one vector each, with the lanes that `like` needs.
  SmallVector<Lanes> evaluateWhole(ValueRange tiles, ValueRange like);
  void prefetch(tile::PrefetchOp op);
  void update(tile::AtomicOp op);
  void write(const Spilled &to, Value elements, const Position &at,
             LaneSet lanes);

  // In Sinks.cpp.
  void fill(const Sink &sink);
  /// The one transposition that gives `sink` its elements, if there is one.
  tile::TransposeOp findTranspose(const Sink &sink);
  void fillTransposed(const Sink &sink, tile::TransposeOp transpose);
  int64_t chooseWidth(const Sink &sink, size_t axis);
  /// Calls `body` for each position within `extents`, but along `skipped`.
  void forEachLine(ArrayRef<Dim> extents, size_t skipped,
                   function_ref<void(Position)> body);
  void forEachRun(const Dim &extent, int64_t width, int64_t unroll,
                  function_ref<void(const Dim &, LaneSet)> body);
  /// The count of `extent`, in a form that shows if it is whole vectors.
  Dim countLanes(const Dim &extent, int64_t width);
  int64_t getLaneCount(Value tile) const;

  // In Reductions.cpp.
  Sink getTerms(tile::ReduceOp op);
  /// A reduction of the rows of `sink`, which can run as they are computed.
  tile::ReduceOp findRowReduction(const Sink &sink);
  /// Also fills `terms`, if that has a spill.
  void reduce(tile::ReduceOp op, Sink terms);
  Value reduceLine(tile::ReduceOp op, const Sink &source, Position at);
  void scan(tile::ScanOp op);

  /// What the next store, of a row as long, is to fetch as it goes.
  SmallVector<Upcoming, 2> nextRows;
  DenseMap<Value, Lanes> registers;
  DenseMap<Value, Spilled> spilled;
  /// The reductions that have run before their turn.
  DenseSet<Operation *> done;
};

/// The scalar on which all of an access depends, if its mask is one.
Value getCondition(Operation *access);

} // namespace kiln::cpu
