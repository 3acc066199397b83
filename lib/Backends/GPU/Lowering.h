// Lowers a tile kernel to the code of one thread.
//
// A sink evaluates its tile at the positions that its layout gives this thread.
// Each is the thread's coordinate plus a constant, and the constant says which
// register of a kept tile holds the element there.

#pragma once

#include "Copies.h"
#include "Tiles.h"

#include "kiln/Backends/Common/TileLowering.h"

namespace kiln::gpu {

class ThreadLowering final : public TileLowering {
public:
  /// The kernel must have its layouts, and its buffers their places.
  explicit ThreadLowering(BlockBuilder &block);

  bool isKept(Value tile) const override {
    return held.contains(tile) || shared.contains(tile);
  }
  Lanes readKept(Value tile, const Position &at, LaneSet lanes) override;
  /// In LowerExtents.cpp.
  std::optional<Lanes> readSelect(Evaluator &evaluator, Operation *op,
                                  const Position &at) override;

private:
  /// This thread's part of a tile: a scalar for each register.
  struct Held {
    Layout layout;
    Values registers;
  };

  void keep(Operation *op) override;
  void store(ArrayRef<tile::StoreOp> group) override;
  void scatter(tile::ScatterOp op) override;
  void reserve(ValueRange) override {}
  Values carry(ValueRange tiles, ValueRange results) override;
  void receive(ValueRange tiles, ValueRange results,
               ValueRange yielded) override;
  void lower(Operation *op) override;

  Layout getLayout(Operation *op, size_t index = 0);
  Layout getLayout(Value result);

  /// Starts a sink, by computing this thread's coordinates in `layouts`.
  void enter(ArrayRef<Layout> layouts);
  std::optional<Dim> findCoordinate(const Layout &layout, Axis side) const;
  /// Where the `width` registers from `slot` on are.
  Position getPosition(Value tile, const Layout &layout, int64_t slot,
                       int64_t width) const;
  /// The registers of `tiles`, each in its one of `layouts`.
  SmallVector<Values, 1> evaluate(ValueRange tiles, ArrayRef<Layout> layouts);
  Values evaluate(Evaluator &evaluator, Value tile, const Layout &layout);
  void storeRun(ArrayRef<tile::StoreOp> group, const Layout &layout,
                const Position &at, int64_t width);
  Lanes readRegisters(Value tile, const Position &at, LaneSet lanes);
  Held fold(block::FoldOp op);
  void scan(tile::ScanOp op);
  Values update(tile::AtomicOp op, const Layout &layout);

  // Shared memory and products, in LowerBlockOps.cpp.

  /// Returns false unless `op` is one of the block dialect's with no tile.
  bool lowerEffect(Operation *op);
  /// 0 if `step` is null.
  Dim getStep(Value step);
  Value getSlot(Value buffer, const Dim &step);
  SharedTile getSharedTile(Value buffer, Value step = nullptr);
  Lanes readShared(Value tile, const Position &at, LaneSet lanes);
  void storeShared(block::StoreOp op);
  /// An operand of a product: a `block.load`, perhaps transposed.
  SharedTile getOperand(Value tile);
  Value getBarrier(Value buffer, const Dim &step, bool isFull);
  Value getParity(Value buffer, const Dim &step, int64_t rounds = 0);
  void specialize(block::SpecializeOp op);
  void open(block::OpenOp op);
  void rewind(block::RewindOp op);
  Values multiply(block::DotOp op, Values sums);

  // Copies, in LowerCopies.cpp.

  /// What a `tile.load` reads; none unless `tile` is one, of a whole tile.
  std::optional<GlobalTile> findGlobalTile(Value tile);
  void copy(block::CopyOp op);
  /// With a `barrier`, it tries TMA.
  void copy(Value tile, const SharedTile &to, Value barrier);
  void copyChunks(Value tile, const SharedTile &to);
  /// Where a load or a gather finds each lane's element.
  SmallVector<Place, 0> locateLanes(Evaluator &evaluator, Operation *access,
                                    const Position &at);

  WarpBuilder t;
  bool multiplies = false, usesWgmma = false;
  DenseMap<Value, Held> held;
  DenseMap<Value, SharedTile> shared;
  /// Those of the present sink, each with the lanes and warps that give it.
  SmallVector<std::pair<Layout, Dim>, 0> coordinates;
};

} // namespace kiln::gpu
