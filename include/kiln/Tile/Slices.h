// The views and memory accesses of a tile kernel, over symbolic sizes.

#pragma once

#include "kiln/Dialect/Shapes.h"
#include "kiln/Dialect/Tile/Ops.h"

#include "mlir/IR/Dominance.h"

namespace kiln::codegen {

struct Mode {
  bool operator==(const Mode &) const = default;

  Dim size, stride;
};
/// One axis of a view, from its outermost mode.
using Modes = SmallVector<Mode, 3>;

Dim getSize(ArrayRef<Mode> modes);
/// Drops the modes of size 1, and joins those that continue each other.
Modes coalesce(ArrayRef<Mode> modes);

/// What a `tile.view` says.
struct View {
  static View of(Value view, ShapeAnalysis &shapes);
  bool operator==(const View &) const = default;

  Value buffer;
  Type elementType;
  Dim offset;
  SmallVector<Modes, 3> axes;
};

using TileShape = SmallVector<int64_t, 3>;

/// The elements of a `tile` from `origin` on that lie within `size`.
Dim getExtent(const Dim &size, const Dim &origin, int64_t tile);

/// Whether `extent` is a multiple of `run`, or the least of such multiples.
bool isWholeRuns(const Dim &extent, int64_t run);

/// The part of a view that a `tile.load` or `tile.store` touches.
struct Slice {
  static Slice of(Operation *access, ShapeAnalysis &shapes);

  bool isAt(const Slice &other) const {
    return view == other.view && origin == other.origin && shape == other.shape;
  }
  /// The extents that the view's bounds give.
  Shape getBounds() const;
  /// The axes that the tile runs along.
  ArrayRef<Modes> getTileAxes() const {
    return ArrayRef(view.axes).take_back(shape.size());
  }
  ArrayRef<Dim> getTileOrigin() const {
    return ArrayRef(origin).take_back(shape.size());
  }

  View view;
  /// For each axis of the view.
  Shape origin;
  TileShape shape;
  /// For each axis of the tile. One that is being built may leave them to the
  /// view's bounds.
  Shape extents = {};
  Value mask = nullptr;
};

/// The extents of a load, a store, a gather or a scatter.
Shape getExtents(Operation *access, ShapeAnalysis &shapes);
/// The indices of a load or a store.
SmallVector<OpFoldResult> getOrigin(Operation *access);
/// The argument or the allocation behind any `tile.reinterpret`.
Value getMemory(Value buffer);
/// That of the buffer that `op` reads or writes, or null if it is no such
/// access.
Value getAccessedBuffer(Operation *op);
/// The scalar that `tile` repeats, or null if it is no broadcast of one.
Value getSplat(Value tile);
bool isZero(Value tile);

/// A mask that is true for the first `length` elements along `axis`.
struct Prefix {
  size_t axis;
  Dim length;
};
/// Matches `iota < length`.
std::optional<Prefix> matchPrefix(Value mask, ShapeAnalysis &shapes);

/// Whether the host can compute `size`, which is over a tile kernel's values.
bool dependsOnlyOnSizes(const Dim &size);
/// Whether `index` can be computed just before `op`.
bool isKnownAt(const Dim &index, Operation *op, const DominanceInfo &dominance);

/// The tile kernels of a model.
SmallVector<func::FuncOp> getTileKernels(ModuleOp module);

} // namespace kiln::codegen
