// The layout algebra, and the layouts that the hardware prescribes.

#include "kiln/Backends/GPU/Layout.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/SmallSet.h"
#include "llvm/Support/MathExtras.h"

#include <algorithm>
#include <cassert>

namespace kiln::gpu {

using enum Axis;
using llvm::ArrayRef;
using llvm::SmallVector;

static int getLog2(int64_t size) {
  assert(llvm::isPowerOf2_64(size) && "layouts have sizes of powers of two");
  return static_cast<int>(llvm::Log2_64(size));
}

Point Point::operator^(const Point &other) const {
  Point result;
  for (Axis axis : kAxes)
    result[axis] = (*this)[axis] ^ other[axis];
  return result;
}

//===----------------------------------------------------------------------===//
// The algebra
//===----------------------------------------------------------------------===//

Layout Layout::identity(Axis from, int64_t size, Axis to) {
  Layout layout;
  for (int bit : llvm::seq(getLog2(size)))
    layout.imagesOf(from).emplace_back(to, int64_t{1} << bit);
  return layout;
}

Layout Layout::broadcast(Axis from, int64_t size) {
  Layout layout;
  layout.imagesOf(from).resize(getLog2(size));
  return layout;
}

Layout Layout::swizzle(int64_t size, int bits, int source, int target) {
  Layout layout = identity(Offset, size, Offset);
  for (int bit : llvm::seq(std::clamp(getLog2(size) - source, 0, bits)))
    layout.imagesOf(Offset)[source + bit][Offset] ^= int64_t{1}
                                                     << (target + bit);
  return layout;
}

Layout Layout::operator*(const Layout &outer) const {
  Layout product = *this;
  for (Axis from : kAxes) {
    for (Point image : outer.getImages(from)) {
      for (Axis to : kAxes)
        image[to] *= getOutputSize(to);
      product.imagesOf(from).push_back(image);
    }
  }
  return product;
}

Layout Layout::then(const Layout &next) const {
  Layout composed = *this;
  for (Axis from : kAxes)
    for (Point &image : composed.imagesOf(from))
      image = next(image);
  return composed;
}

Layout Layout::with(Axis from, ArrayRef<Point> images) const {
  Layout changed = *this;
  changed.imagesOf(from).assign(images.begin(), images.end());
  return changed;
}

Layout Layout::project(Axis kept, Axis to) const {
  Layout projected = *this;
  for (Axis from : kAxes)
    for (Point &image : projected.imagesOf(from))
      image = {to, image[kept]};
  llvm::erase(projected.imagesOf(Register), Point());
  return projected;
}

Layout Layout::fold(Axis side, int64_t bits) const {
  Layout folded = *this;
  for (Axis from : kAxes)
    for (Point &image : folded.imagesOf(from))
      if (int64_t &bit = image[side]; bit != 0)
        bit = (bit & ~bits) >> llvm::popcount<uint64_t>(bits & (bit - 1));
  llvm::erase(folded.imagesOf(Register), Point());
  return folded;
}

Layout Layout::transpose() const {
  Layout swapped = *this;
  for (Axis from : kAxes)
    for (Point &image : swapped.imagesOf(from))
      std::swap(image[Row], image[Column]);
  return swapped;
}

Point Layout::operator()(const Point &point) const {
  Point result;
  for (Axis from : kAxes) {
    assert(point[from] < getInputSize(from) && "the point lies outside");
    for (auto [bit, image] : llvm::enumerate(getImages(from)))
      if (point[from] >> bit & 1)
        result = result ^ image;
  }
  return result;
}

int64_t Layout::getOutputBits(Axis to) const {
  int64_t bits = 0;
  for (Axis from : kAxes)
    for (const Point &image : getImages(from))
      bits |= image[to];
  return bits;
}

int64_t Layout::getOutputSize(Axis to) const {
  return static_cast<int64_t>(llvm::NextPowerOf2(getOutputBits(to)));
}

int64_t Layout::getMask(Axis from, Axis to) const {
  int64_t mask = 0;
  for (auto [bit, image] : llvm::enumerate(getImages(from)))
    if (image[to] != 0)
      mask |= int64_t{1} << bit;
  return mask;
}

int64_t Layout::getBroadcastMask(Axis from) const {
  int64_t mask = getInputSize(from) - 1;
  for (Axis to : kAxes)
    mask &= ~getMask(from, to);
  return mask;
}

std::optional<int64_t> Layout::find(Axis from, const Point &image) const {
  // Where no two images share a bit, each says whether its own bit is set.
  int64_t guess = 0;
  for (auto [bit, own] : llvm::enumerate(getImages(from)))
    if (llvm::any_of(kAxes, [&](Axis to) { return own[to] & image[to]; }))
      guess |= int64_t{1} << bit;
  if ((*this)({from, guess}) == image)
    return guess;
  for (int64_t coordinate : llvm::seq(getInputSize(from)))
    if ((*this)({from, coordinate}) == image)
      return coordinate;
  return std::nullopt;
}

int64_t Layout::getRun(Axis from, Axis to) const {
  int64_t run = 1;
  for (const Point &image : getImages(from)) {
    auto uses = [&](Axis axis) {
      return llvm::count_if(getImages(axis), [&](const Point &other) {
        return (other[to] & run) != 0;
      });
    };
    if (image != Point(to, run) ||
        llvm::sum_of(llvm::map_range(kAxes, uses)) != 1)
      break;
    run *= 2;
  }
  return run;
}

/// The lanes whose accesses add up to one row of banks are served together.
int64_t Layout::getBankConflicts(int64_t elementBytes,
                                 int64_t accessBytes) const {
  constexpr int64_t kBankBytes = 4;
  int64_t unit = std::max(accessBytes, kBankBytes);
  int64_t slots = kBankRowBytes / unit;
  SmallVector<llvm::SmallSet<int64_t, 8>, 0> wanted(slots);
  size_t turns = 1;
  for (int64_t lane : llvm::seq(slots)) {
    int64_t address = (*this)({Lane, lane})[Offset] * elementBytes / unit;
    wanted[address % slots].insert(address);
    turns = std::max(turns, wanted[address % slots].size());
  }
  return static_cast<int64_t>(turns);
}

//===----------------------------------------------------------------------===//
// Tiles
//===----------------------------------------------------------------------===//

int64_t MatrixShape::getSpan() const {
  return std::min(getSize(inner), kBankRowBytes / elementBytes);
}

Layout getSharedLayout(const MatrixShape &tile) {
  Axis outer = getOther(tile.inner);
  int64_t span = tile.getSpan();
  Layout panels =
      Layout::identity(tile.inner, span, Offset) *
      Layout::identity(outer, tile.getSize(outer), Offset) *
      Layout::identity(tile.inner, tile.getSize(tile.inner) / span, Offset);
  if (!tile.hasChunks())
    return panels;
  return panels.then(Layout::swizzle(
      tile.rows * tile.columns, getLog2(span / tile.getChunk()),
      getLog2(kBankRowBytes / tile.elementBytes), getLog2(tile.getChunk())));
}

Layout getExchangeLayout(int64_t rows, int64_t columns) {
  constexpr int kChunkBit = 2, kBankRowBit = 5;
  int64_t size = rows * columns;
  Layout layout = Layout::identity(Column, columns, Offset) *
                  Layout::identity(Row, rows, Offset);
  // Two rows of sixteen columns fill the banks, and so do four rows of eight,
  // the same chunk of eight rows, and every other chunk of one.
  int rowBit = std::max(getLog2(columns), kBankRowBit - 1);
  for (int bit : llvm::seq(kBankRowBit - kChunkBit))
    if (rowBit + bit >= kBankRowBit)
      layout = layout.then(
          Layout::swizzle(size, 1, rowBit + bit, kBankRowBit - 1 - bit));
  return layout.then(Layout::swizzle(size, 1, kBankRowBit, kChunkBit));
}

Layout getCoalescedLayout(const MatrixShape &tile, int64_t width, int64_t span,
                          int64_t lanes, int64_t warps) {
  Axis outer = getOther(tile.inner);
  std::array<std::pair<Axis, int64_t>, 3> left{
      {{tile.inner, span / width},
       {outer, tile.getSize(outer)},
       {tile.inner, tile.getSize(tile.inner) / span}}};
  Layout layout = Layout::identity(Register, width, tile.inner);
  for (auto [from, takers] : {std::pair(Lane, lanes), {Warp, warps}}) {
    for (auto &[to, size] : left) {
      int64_t taken = std::min(takers, size);
      layout = layout * Layout::identity(from, taken, to);
      takers /= taken;
      size /= taken;
    }
    layout = layout * Layout::broadcast(from, takers);
  }
  for (auto [to, size] : left)
    layout = layout * Layout::identity(Register, size, to);
  return layout;
}

//===----------------------------------------------------------------------===//
// Tensor cores
//===----------------------------------------------------------------------===//

/// Eight rows, each spread over four lanes that hold `elements` apiece.
static Layout getCoreMatrix(int64_t elements) {
  return Layout::identity(Register, elements, Column) *
         Layout::identity(Lane, 4, Column) * Layout::identity(Lane, 8, Row);
}

constexpr int64_t kRegisterBytes = 4;

Layout getMmaSums() {
  return getCoreMatrix(2) * Layout::identity(Register, 2, Row);
}

Layout getMmaLhs(int64_t elementBytes) {
  return getCoreMatrix(kRegisterBytes / elementBytes) *
         Layout::identity(Register, 2, Row) *
         Layout::identity(Register, 2, Column);
}

Layout getMmaRhs(int64_t elementBytes) {
  return getCoreMatrix(kRegisterBytes / elementBytes) *
         Layout::identity(Register, 2, Column);
}

/// Each eight lanes name the chunks of one core matrix.
Layout getLdmatrixLayout(const Layout &fragment, const MatrixShape &tile) {
  constexpr int kChunkBits = 3, kMatrixBits = 2;
  ArrayRef<Point> registers = fragment.getImages(Register).drop_front(
      getLog2(kRegisterBytes / tile.elementBytes));
  SmallVector<Point, 0> lanes;
  for (int bit : llvm::seq(kChunkBits))
    lanes.emplace_back(getOther(tile.inner), 1 << bit);
  llvm::append_range(lanes, registers.take_front(kMatrixBits));
  return fragment.with(Lane, lanes)
      .with(Register, registers.drop_front(kMatrixBits));
}

} // namespace kiln::gpu
