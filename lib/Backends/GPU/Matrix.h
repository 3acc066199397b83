// The operands of a product, as they lie in global memory.

#pragma once

#include "kiln/Linalg/Analysis.h"
#include "kiln/Tile/Slices.h"

#include "kiln/Backends/GPU/Layout.h"

namespace kiln::gpu {

using namespace codegen;

/// One dimension of a tensor map.
struct TensorMapAxis {
  Mode mode;
  /// The size of a box along it.
  int64_t box;
  /// Its position among a matrix's batch loops, rows and columns, in that
  /// order.
  size_t loop;
};
/// The innermost first.
using TensorMapAxes = SmallVector<TensorMapAxis, 3>;

/// A batch of matrices in a kernel's argument. A side may be several loops, the
/// outermost first, which is all that sets a convolution apart from a matmul.
/// As in a MatrixShape, the columns of a product's operand are its K.
struct Matrix {
  Matrix(const StridedAccess &memory, ArrayRef<Loop> batch, ArrayRef<Loop> rows,
         ArrayRef<Loop> columns);
  Matrix(Value buffer, Type type, Dim offset, Modes batch, ArrayRef<Mode> rows,
         ArrayRef<Mode> columns);

  ArrayRef<Mode> getModes(Axis side) const {
    return side == Axis::Row ? rows : columns;
  }
  Dim getSize(Axis side) const;
  /// The side along which elements are neighbours, or else the columns.
  Axis getInner() const;
  MatrixShape getTile(int64_t tileRows, int64_t tileColumns) const;

  /// What must all be multiples of a number of elements, for the matrix to
  /// consist of aligned runs of that many. A 1 if no side is contiguous.
  Shape getAlignments() const;
  /// The longest such run that is certain, up to a chunk.
  int64_t getRun() const;
  /// Whether each tile stays within the last loop of `side`.
  bool isLinearWithin(Axis side, int64_t tileSize) const;
  /// The tensor map through which TMA can copy `tile`, if there is one.
  std::optional<TensorMapAxes> getTensorMapAxes(const MatrixShape &tile) const;

  Value buffer;
  /// That of the numbers that the elements stand for.
  Type type;
  Dim offset;
  Modes batch, rows, columns;
};

/// One tile of such a matrix, whose origin is a multiple of its size.
struct GlobalTile {
  explicit GlobalTile(const Slice &slice);

  const Dim &getOrigin(Axis side) const {
    return origin.end()[side == Axis::Row ? -2 : -1];
  }
  /// Whether TMA can copy it, through a map that the host can describe.
  bool hasTensorMap() const;

  /// The matrix's batch, as the axes of the view before its last two.
  SmallVector<Modes, 2> batchAxes;
  Matrix matrix;
  MatrixShape shape;
  /// Along each axis of the view.
  Shape origin;
};

/// Ends the view of a matrix's `slice` where its extents do, so that it is a
/// GlobalTile. Returns false if it cannot be one.
bool makeWholeTile(Slice &slice);

/// i1 for a boolean that stands for 1 or -1, and null for what is no plain
/// number.
Type getNumberType(const Factor &factor);

/// The operands of a contraction. A packed B includes its panels' padding.
Matrix getLhs(const Contraction &contraction);
Matrix getRhs(const Contraction &contraction);

} // namespace kiln::gpu
