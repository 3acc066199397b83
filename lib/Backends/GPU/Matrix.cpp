// Describes operands as matrices, and finds how they can be copied.

#include "Matrix.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/IR/TypeUtilities.h"

#include <algorithm>

namespace kiln::gpu {

using enum Axis;

/// As `coalesce`, but leaves a mode.
static Modes merge(ArrayRef<Mode> modes) {
  Modes merged = coalesce(modes);
  if (merged.empty())
    merged.push_back({1, 0});
  return merged;
}

static Modes measure(const StridedAccess &memory, ArrayRef<Loop> nest) {
  return llvm::map_to_vector<3>(nest, [&](const Loop &loop) {
    return Mode{loop.size, memory.strides[loop.position]};
  });
}

Matrix::Matrix(const StridedAccess &memory, ArrayRef<Loop> batch,
               ArrayRef<Loop> rows, ArrayRef<Loop> columns)
    : Matrix(memory.buffer, getElementTypeOrSelf(memory.buffer), memory.offset,
             measure(memory, batch), measure(memory, rows),
             measure(memory, columns)) {}

Matrix::Matrix(Value buffer, Type type, Dim offset, Modes batch,
               ArrayRef<Mode> rows, ArrayRef<Mode> columns)
    : buffer(buffer), type(type), offset(std::move(offset)),
      batch(std::move(batch)), rows(merge(rows)), columns(merge(columns)) {}

static Modes flatten(ArrayRef<Modes> axes) {
  Modes all;
  for (const Modes &modes : axes)
    all.append(modes);
  return all;
}

GlobalTile::GlobalTile(const Slice &slice)
    : batchAxes(llvm::map_to_vector<2>(ArrayRef(slice.view.axes).drop_back(2),
                                       coalesce)),
      matrix(slice.view.buffer, slice.view.elementType, slice.view.offset,
             flatten(batchAxes), slice.getTileAxes()[0],
             slice.getTileAxes()[1]),
      shape(matrix.getTile(slice.shape[0], slice.shape[1])),
      origin(slice.origin) {}

/// Ends the view of `slice` where its extent along `axis` does, so that a copy
/// leaves zeros beyond it:
///
///   load [n : 8][i] extent min(16, m - i)  ->  load [min(n, m) : 8][i]
static bool cutAtExtent(Slice &slice, size_t axis) {
  Dim extent = slice.extents[axis];
  if (extent == slice.getBounds()[axis])
    return true;
  Modes &modes = slice.view.axes[slice.view.axes.size() - 2 + axis];
  if (modes.size() != 1)
    return false;
  int64_t size = slice.shape[axis];
  if (std::optional<std::pair<Dim, Dim>> least = extent.getMinOperands();
      least && (least->first == size || least->second == size))
    extent = least->first == size ? least->second : least->first;
  Dim end = slice.getTileOrigin()[axis] + extent;
  modes[0].size =
      Dim::min(modes[0].size, Dim(0).isAtMost(end) ? end : Dim::max(end, 0));
  // A copy would take it that every tile of such a view is whole.
  return !isMultiple(modes[0].size, size);
}

bool makeWholeTile(Slice &slice) {
  if (slice.mask ||
      !std::ranges::equal(slice.getTileOrigin(), slice.shape, isMultiple) ||
      !cutAtExtent(slice, 0) || !cutAtExtent(slice, 1))
    return false;
  slice.extents = slice.getBounds();
  return true;
}

bool GlobalTile::hasTensorMap() const {
  std::optional<TensorMapAxes> axes = matrix.getTensorMapAxes(shape);
  return axes && isa<BlockArgument>(matrix.buffer) &&
         dependsOnlyOnSizes(matrix.offset) &&
         llvm::all_of(*axes, [](const TensorMapAxis &axis) {
           return dependsOnlyOnSizes(axis.mode.size) &&
                  dependsOnlyOnSizes(axis.mode.stride);
         });
}

Type getNumberType(const Factor &factor) {
  Type type = factor.getNumberType();
  return type && type.isInteger(1) == factor.isSign ? type : Type();
}

Matrix getLhs(const Contraction &contraction) {
  Matrix matrix(contraction.a.memory, contraction.batch, contraction.wholeRows,
                contraction.wholeK);
  matrix.type = getNumberType(contraction.a);
  return matrix;
}

Matrix getRhs(const Contraction &contraction) {
  Matrix matrix(contraction.b.memory, contraction.batch, contraction.columns,
                contraction.wholeK);
  matrix.type = getNumberType(contraction.b);
  if (int64_t width = contraction.panelWidth) {
    auto [size, stride] = matrix.rows.front();
    matrix.rows =
        merge({{Dim::ceilDiv(size, width), stride * width}, {width, 1}});
  }
  return matrix;
}

Dim Matrix::getSize(Axis side) const {
  return codegen::getSize(getModes(side));
}

Axis Matrix::getInner() const {
  return rows.back().stride == 1 && columns.back().stride != 1 ? Row : Column;
}

MatrixShape Matrix::getTile(int64_t tileRows, int64_t tileColumns) const {
  return {tileRows, tileColumns, getInner(), getByteWidth(type)};
}

Shape Matrix::getAlignments() const {
  ArrayRef<Mode> inner = getModes(getInner());
  if (inner.back().stride != 1)
    return {1};
  Shape alignments{offset, inner.back().size};
  for (ArrayRef<Mode> modes : {ArrayRef<Mode>(batch), inner.drop_back(),
                               getModes(getOther(getInner()))})
    for (const Mode &mode : modes)
      if (mode.size != 1)
        alignments.push_back(mode.stride);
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
  ArrayRef<Mode> modes = getModes(side);
  return modes.size() == 1 || isMultiple(modes.back().size, tileSize);
}

/// Whether `outer` steps over whole copies of `inner`, padded or not.
static bool encloses(const Mode &outer, const Mode &inner) {
  Dim pitch = Dim::floorDiv(outer.stride, inner.stride);
  return pitch * inner.stride == outer.stride && inner.size.isAtMost(pitch);
}

/// cuda.h asks that each dimension enclose the one before it. So the dimensions
/// go in the order of their strides, and a convolution's windows, which
/// overlap, have no tensor map.
std::optional<TensorMapAxes>
Matrix::getTensorMapAxes(const MatrixShape &tile) const {
  constexpr size_t kMaxAxes = 5;
  if (getRun() != tile.getChunk() || !isLinearWithin(Row, tile.rows) ||
      !isLinearWithin(Column, tile.columns))
    return std::nullopt;
  TensorMapAxes axes;
  for (auto [loop, mode] : llvm::enumerate(batch))
    if (mode.size != 1 && mode.stride != 0)
      axes.push_back({mode, 1, loop});
  size_t loop = batch.size();
  for (Axis side : {Row, Column}) {
    for (const Mode &mode : getModes(side))
      axes.push_back({mode, 1, loop++});
    axes.back().box = side == tile.inner ? tile.getSpan() : tile.getSize(side);
    if (side == tile.inner)
      std::swap(axes.front(), axes.back());
  }
  auto moves = [](const TensorMapAxis &axis) {
    return axis.mode.stride != 0 && Dim(0).isAtMost(axis.mode.stride);
  };
  if (axes.size() > kMaxAxes || !llvm::all_of(axes, moves))
    return std::nullopt;

  // Dynamic strides have only a partial order, but there are at most 24 to try.
  auto byLoop = [](const TensorMapAxis &lhs, const TensorMapAxis &rhs) {
    return lhs.loop < rhs.loop;
  };
  auto overlap = [](const TensorMapAxis &inner, const TensorMapAxis &outer) {
    return !encloses(outer.mode, inner.mode);
  };
  llvm::sort(axes.begin() + 1, axes.end(), byLoop);
  do {
    if (std::ranges::adjacent_find(axes, overlap) == axes.end())
      return axes;
  } while (std::next_permutation(axes.begin() + 1, axes.end(), byLoop));
  return std::nullopt;
}

} // namespace kiln::gpu
