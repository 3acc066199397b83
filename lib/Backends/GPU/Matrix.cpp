// Describes operands as matrices, and finds how they can be copied.

#include "Matrix.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/IR/TypeUtilities.h"

#include <algorithm>

namespace kiln::gpu {

using enum Axis;

/// Drops the extents of size 1 and joins those that continue each other.
static Extents merge(ArrayRef<Extent> extents) {
  Extents merged;
  for (Extent extent : extents) {
    if (extent.size == 1)
      continue;
    if (!merged.empty() && merged.back().stride == extent.stride * extent.size)
      extent.size = extent.size * merged.pop_back_val().size;
    merged.push_back(extent);
  }
  if (merged.empty())
    merged.push_back({1, 0});
  return merged;
}

static Extents measure(const StridedAccess &memory, ArrayRef<Loop> nest) {
  return llvm::map_to_vector<3>(nest, [&](const Loop &loop) {
    return Extent{loop.size, memory.strides[loop.position]};
  });
}

Matrix::Matrix(const StridedAccess &memory, ArrayRef<Loop> batch,
               ArrayRef<Loop> rows, ArrayRef<Loop> columns)
    : Matrix(memory.buffer, getElementTypeOrSelf(memory.buffer), memory.offset,
             measure(memory, batch), measure(memory, rows),
             measure(memory, columns)) {}

Matrix::Matrix(Value buffer, Type type, Dim offset, Extents batch,
               ArrayRef<Extent> rows, ArrayRef<Extent> columns)
    : buffer(buffer), type(type), offset(std::move(offset)),
      batch(std::move(batch)), rows(merge(rows)), columns(merge(columns)) {}

Type getNumberType(const Factor &factor) {
  Type type = factor.getNumberType();
  return type && type.isInteger(1) == factor.isSign ? type : Type();
}

Matrix getLhs(const Contraction &contraction) {
  Matrix matrix(contraction.a.memory, contraction.batch, contraction.wholeRows,
                contraction.wholeDepth);
  matrix.type = getNumberType(contraction.a);
  return matrix;
}

Matrix getRhs(const Contraction &contraction) {
  Matrix matrix(contraction.b.memory, contraction.batch, contraction.columns,
                contraction.wholeDepth);
  matrix.type = getNumberType(contraction.b);
  if (int64_t width = contraction.panelWidth) {
    auto [size, stride] = matrix.rows.front();
    matrix.rows =
        merge({{Dim::ceilDiv(size, width), stride * width}, {width, 1}});
  }
  return matrix;
}

Dim Matrix::getSize(Axis side) const {
  Dim size = 1;
  for (const Extent &extent : getExtents(side))
    size = size * extent.size;
  return size;
}

Axis Matrix::getInner() const {
  return rows.back().stride == 1 && columns.back().stride != 1 ? Row : Column;
}

TileShape Matrix::getTile(int64_t tileRows, int64_t tileColumns) const {
  return {tileRows, tileColumns, getInner(), getByteWidth(type)};
}

Shape Matrix::getAlignments() const {
  ArrayRef<Extent> inner = getExtents(getInner());
  if (inner.back().stride != 1)
    return {1};
  Shape alignments{offset, inner.back().size};
  for (ArrayRef<Extent> extents : {ArrayRef<Extent>(batch), inner.drop_back(),
                                   getExtents(getOther(getInner()))})
    for (const Extent &extent : extents)
      if (extent.size != 1)
        alignments.push_back(extent.stride);
  return alignments;
}

int64_t Matrix::getRun() const {
  int64_t run = kChunkBytes / getByteWidth(type);
  for (const Dim &alignment : getAlignments())
    while (!isMultiple(alignment, run))
      run /= 2;
  return run;
}

bool Matrix::isLinearWithin(Axis side, int64_t tileSize) const {
  ArrayRef<Extent> extents = getExtents(side);
  return extents.size() == 1 || isMultiple(extents.back().size, tileSize);
}

/// Whether `outer` steps over whole copies of `inner`, padded or not.
static bool encloses(const Extent &outer, const Extent &inner) {
  Dim pitch = Dim::floorDiv(outer.stride, inner.stride);
  return pitch * inner.stride == outer.stride && inner.size.isAtMost(pitch);
}

/// cuda.h asks that each dimension enclose the one before it. So the dimensions
/// go in the order of their strides, and a convolution's windows, which
/// overlap, have no tensor map.
std::optional<TensorMapAxes>
Matrix::getTensorMapAxes(const TileShape &tile) const {
  constexpr size_t kMaxAxes = 5;
  if (getRun() != tile.getChunk() || !isLinearWithin(Row, tile.rows) ||
      !isLinearWithin(Column, tile.columns))
    return std::nullopt;
  TensorMapAxes axes;
  for (auto [loop, extent] : llvm::enumerate(batch))
    if (extent.size != 1 && extent.stride != 0)
      axes.push_back({extent, 1, loop});
  size_t loop = batch.size();
  for (Axis side : {Row, Column}) {
    for (const Extent &extent : getExtents(side))
      axes.push_back({extent, 1, loop++});
    axes.back().box = side == tile.inner ? tile.getSpan() : tile.getSize(side);
    if (side == tile.inner)
      std::swap(axes.front(), axes.back());
  }
  auto moves = [](const TensorMapAxis &axis) {
    return axis.extent.stride != 0 && Dim(0).isAtMost(axis.extent.stride);
  };
  if (axes.size() > kMaxAxes || !llvm::all_of(axes, moves))
    return std::nullopt;

  // Dynamic strides have only a partial order, but there are at most 24 to try.
  auto byLoop = [](const TensorMapAxis &lhs, const TensorMapAxis &rhs) {
    return lhs.loop < rhs.loop;
  };
  auto overlap = [](const TensorMapAxis &inner, const TensorMapAxis &outer) {
    return !encloses(outer.extent, inner.extent);
  };
  llvm::sort(axes.begin() + 1, axes.end(), byLoop);
  do {
    if (std::ranges::adjacent_find(axes, overlap) == axes.end())
      return axes;
  } while (std::next_permutation(axes.begin() + 1, axes.end(), byLoop));
  return std::nullopt;
}

} // namespace kiln::gpu
