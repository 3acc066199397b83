// Evaluates any tile of a kernel at one vector of positions.
//
// A lazy tile's elements are computed, by emitting its op on vectors and asking
// for its operands in turn. An index is tracked as `base + step * lane`, which
// decides between a broadcast, a contiguous access and a gather.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"
#include "kiln/Tile/Slices.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace kiln::codegen {

class TileLowering;

/// A nested evaluator knows all that the one around it has evaluated. Use one
/// for each nested block, so that nothing defined there is remembered outside.
class Evaluator {
public:
  explicit Evaluator(TileLowering &lowering, LaneSet lanes = {});
  /// It must not outlive this one.
  Evaluator nest() const { return nest(lanes); }
  Evaluator nest(LaneSet others) const;

  /// `at` has a uniform index for each axis, but for one along which the lanes
  /// are neighbours.
  Lanes read(Value tile, const Position &at);
  /// The same as a scalar or a vector.
  Value readValue(Value tile, const Position &at) {
    return b.toValue(read(tile, at), lanes.width);
  }
  Lanes get(Value scalar) { return read(scalar, {}); }
  /// A size or index of the tile kernel, in the kernel that is being built.
  Dim translate(const Dim &index);

  /// The first index along each axis of the view of a load or a store.
  Shape getOrigin(Operation *access);
  /// What `index` adds to an address.
  Lanes locate(ArrayRef<Mode> modes, Lanes index);
  /// The address of an element of a load or a store.
  Lanes locate(Operation *access, const Position &at);
  void store(tile::StoreOp op, Value elements, const Position &at);
  void scatter(tile::ScatterOp op, const Position &at);
  /// Runs the atomic for one element, and returns the old one.
  Value update(tile::AtomicOp op, const Position &at);

  /// Says what a scalar is, or the elements of a tile that will be read.
  void define(Value value, const Lanes &elements) { given[value] = elements; }
  /// Says that the lanes that are on have `index` below `extent`, so that an
  /// access with that extent needs no check.
  void assumeWithin(const Lanes &index, const Dim &extent) {
    bounds.emplace_back(index, extent);
  }

  const LaneSet lanes;

private:
  using Results = SmallVector<Lanes, 1>;
  struct Known {
    Position at;
    LaneSet lanes;
    Lanes elements;
  };
  /// The lanes that an access touches: `lanes`, if `condition` is null or true.
  struct Guard {
    Value condition;
    LaneSet lanes;
  };

  std::optional<Lanes> recall(Value value, const Position &at) const;
  Results evaluate(Operation *op, const Position &at);
  Results evaluateArithmetic(Operation *op, const Position &at);
  Results evaluateBranch(Operation *op, const Position &at);
  Values blendSides(Operation *op, const Position &at, Value condition);
  Results evaluateLoop(scf::ForOp loop, const Position &at);
  Values evaluateYields(Region &region, const Position &at);

  bool isWithin(const Lanes &index, const Dim &extent, int64_t size) const;
  Guard getGuard(Value tile, ArrayRef<Dim> extents, Value mask,
                 const Position &at);
  Value load(Buffer buffer, Lanes address, const Guard &guard);
  void store(Value elements, Buffer buffer, Lanes address, const Position &at,
             const Guard &guard);

  TileLowering &lowering;
  KernelBuilder &b;
  const Evaluator *outer = nullptr;
  llvm::SmallDenseMap<Value, Lanes, 2> given;
  DenseMap<Value, SmallVector<Known, 1>> known;
  SmallVector<std::pair<Lanes, Dim>, 2> bounds;
};

} // namespace kiln::codegen
