// Decides when each tile of a kernel is computed, and how much of it.
//
// Most tiles are lazy: they never exist as a whole, and an element is computed
// where a sink needs it. The sinks are stores, reductions, the values that
// loops carry, and the tiles that are kept. A tile is kept if several sinks or
// the steps of a loop would repeat it, or if what it loads changes before it is
// needed.

#pragma once

#include "kiln/Linalg/Analysis.h"
#include "kiln/Tile/Slices.h"

#include "mlir/IR/Dominance.h"

namespace kiln::codegen {

class TilePlan {
public:
  struct Options {
    /// Whether a product is computed by its one sink, a part at a time.
    bool fusesDots = false;
    /// Whether a tile is kept for a broadcast, which reads it many times.
    bool keepsBroadcasts = false;
    /// Whether a load is worth keeping, like any other work.
    bool keepsLoads = false;
    /// The longest row that registers hold. A longer one is kept only if it
    /// takes some work.
    int64_t longestKeptRow = INT64_MAX;
  };

  TilePlan(KernelAnalysis &analysis, Options options);

  /// Whether the tiles of `op` are left to their sinks.
  bool isLazy(Operation *op) const { return lazy.contains(op); }
  /// Calls `visit` with each lazy op that computing `tile` takes, up to a
  /// product. If `tile` is kept, that starts with its own op.
  void walk(Value tile, function_ref<void(Operation *)> visit) const;

  /// The extents beyond which nothing needs the elements of `tile`.
  Shape getDemand(Value tile) const;
  /// Neighbouring stores of one shape are one sink, which runs in the place of
  /// the last. For the others this is empty.
  ArrayRef<tile::StoreOp> getGroup(tile::StoreOp store) const;
  /// The product that `sink` computes, or null.
  tile::DotOp getFusedDot(Operation *sink) const { return dots.lookup(sink); }

  /// The result of a loop, if `tile` is its next value and may overwrite the
  /// present one as it is computed. Otherwise null.
  Value findReplaced(Value tile) const;
  /// Whether `buffer` stays the same throughout a launch.
  bool isReadOnly(Value buffer) const {
    Value memory = getMemory(buffer);
    return isa<BlockArgument>(memory) && !writtenBuffers.contains(memory);
  }

  /// As `Slice::of`, with its modes coalesced.
  const Slice &getSlice(Operation *access);

private:
  struct Uses {
    llvm::SmallSetVector<Operation *, 2> sinks;
    /// Whether an element reaches a sink at another position than its own.
    bool isMoved = false;
    bool isBroadcast = false;
  };

  // In Demand.cpp.
  void findDemands();
  bool demand(Value tile, ArrayRef<Dim> extents);
  bool passDemandsOn(Operation *op);

  void groupStores(Block &block);
  bool canJoin(ArrayRef<tile::StoreOp> group, tile::StoreOp store);
  void decide(Operation *op);
  void addUse(OpOperand &use, Uses &uses) const;
  bool canFuse(tile::DotOp dot, const Uses &uses) const;
  bool isWorthKeeping(Operation *op, const Uses &uses) const;
  bool readsWhatChanges(Operation *op, const Uses &uses);

  KernelAnalysis &analysis;
  Options options;
  DominanceInfo dominance;
  DenseMap<Value, Shape> demands;
  std::map<Operation *, Slice> slices;
  DenseSet<Value> writtenBuffers;
  /// The outermost elementwise op around each op that is inside one.
  DenseMap<Operation *, Operation *> owners;
  DenseMap<Operation *, Uses> lazy;
  DenseMap<Operation *, SmallVector<tile::StoreOp, 1>> groups;
  /// The last store of each store's group.
  DenseMap<Operation *, Operation *> lastStores;
  DenseMap<Operation *, tile::DotOp> dots;
};

} // namespace kiln::codegen
