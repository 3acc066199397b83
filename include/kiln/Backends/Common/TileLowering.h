// What the lowerings of a tile kernel have in common on any target: scalars,
// control flow and lazy tiles. A target says where a kept tile lives, how the
// elements of a sink are visited, and how it multiplies and reduces.

#pragma once

#include "kiln/Backends/Common/Evaluator.h"
#include "kiln/Backends/Common/TilePlan.h"

namespace kiln::codegen {

class TileLowering {
public:
  /// `b` describes the tile kernel, and builds its counterpart on buffers.
  TileLowering(KernelBuilder &b, TilePlan::Options options);
  virtual ~TileLowering() = default;

  /// Emits an error if the target cannot lower some op.
  LogicalResult run();

  /// What a load, a store, a gather or a scatter accesses.
  Buffer getBuffer(Operation *access) const;
  Buffer getBuffer(Value buffer, Type elementType) const;
  std::optional<Lanes> findScalar(Value scalar) const;
  /// A size or index of the tile kernel, in the kernel that is being built.
  Dim translate(const Dim &index) { return Evaluator(*this).translate(index); }

  virtual bool isKept(Value tile) const = 0;
  virtual Lanes readKept(Value tile, const Position &at, LaneSet lanes) = 0;
  /// The elements of a lazy `arith.select`, if the target has a way to spare
  /// what it does not select.
  virtual std::optional<Lanes> readSelect(Evaluator &evaluator, Operation *op,
                                          const Position &at) {
    return std::nullopt;
  }

  KernelBuilder &b;
  TilePlan plan;
  /// Whether a vector that lies all on one side of a seam gets code with no
  /// masks.
  bool bypassesMasks = false;

protected:
  /// Computes the tiles of a product, a reduction, a scan or an op that is not
  /// lazy.
  virtual void keep(Operation *op) = 0;
  virtual void store(ArrayRef<tile::StoreOp> group) = 0;
  virtual void scatter(tile::ScatterOp op) = 0;

  // The tiles that are the `results` of a loop or a branch.

  /// Finds them a place, before the op.
  virtual void reserve(ValueRange results) = 0;
  /// Makes `tiles` their values. Returns those that the op is to yield.
  virtual Values carry(ValueRange tiles, ValueRange results) = 0;
  /// Says that `tiles` are in that place, or in the values that were yielded.
  virtual void receive(ValueRange tiles, ValueRange results,
                       ValueRange yielded) = 0;

  virtual void lower(Operation *op);
  void lowerBlock(Block &block);
  /// Reports that `op` cannot be lowered.
  InFlightDiagnostic refuse(Operation *op);

private:
  Values carryAll(ValueRange values, ValueRange results);
  void receiveAll(ValueRange values, ValueRange results, ValueRange yielded);
  Values lowerRegion(Region &region);
  void lowerLoop(scf::ForOp loop);
  void lowerWhile(scf::WhileOp loop);
  void lowerBranch(scf::IfOp branch);

  DenseMap<Value, Lanes> scalars;
  /// The memory of each `tile.alloc`.
  DenseMap<Value, Value> allocations;
  bool hasFailed = false;
};

/// Creates the counterpart on buffers of a tile kernel, just before it. The
/// results count as operands.
BufferKernel createLoweredKernel(func::FuncOp kernel);

} // namespace kiln::codegen
