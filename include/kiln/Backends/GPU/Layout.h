// The one way in which GPU kernels say where the elements of a tile are.
//
// A layout is a function between points, whose coordinates lie along named
// axes. It is linear over bits: each bit of an input has an image, and the
// image of a point is the XOR of those of its set bits. So all sizes are powers
// of two, and a layout is no more than a short list of images.
//
//   fragment:     (register, lane, warp) -> (row, column)
//   shared tile:  (row, column) -> offset
//   swizzle:      offset -> offset
//
// Layouts are built from `identity` and `broadcast` with two operations.
//
// `inner * outer` repeats `inner` as `outer` says. The accumulator of an
// `mma.sync` gives each lane two neighbouring columns, puts four lanes in a
// row, and has a second pair of registers eight rows further down:
//
//   identity(Register, 2, Column) * identity(Lane, 4, Column) *
//   identity(Lane, 8, Row) * identity(Register, 2, Row)
//
// `first.then(second)` is composition. A fragment, then a shared tile, then a
// swizzle gives the address of every register of every thread. By linearity
// that is the XOR of a part for the thread, which is computed once, and a
// constant for the register.

#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"

#include <array>
#include <cstdint>
#include <optional>

namespace kiln::gpu {

/// `Step` counts the iterations of a loop that is not unrolled.
enum class Axis : uint8_t { Register, Step, Lane, Warp, Row, Column, Offset };
constexpr std::array kAxes{Axis::Register, Axis::Step, Axis::Lane,
                           Axis::Warp,     Axis::Row,  Axis::Column,
                           Axis::Offset};

/// A coordinate along each axis.
class Point {
public:
  Point() = default;
  Point(Axis axis, int64_t coordinate) { (*this)[axis] = coordinate; }

  int64_t &operator[](Axis axis) { return values[static_cast<size_t>(axis)]; }
  int64_t operator[](Axis axis) const {
    return values[static_cast<size_t>(axis)];
  }
  Point operator^(const Point &other) const;
  bool operator==(const Point &) const = default;

private:
  std::array<int64_t, kAxes.size()> values{};
};

class Layout {
public:
  /// Takes 0 to `size - 1` along `from` to the same along `to`.
  static Layout identity(Axis from, int64_t size, Axis to);
  /// Takes 0 to `size - 1` along `from` all to the origin.
  static Layout broadcast(Axis from, int64_t size);
  /// Of `size` offsets, XORs the `bits` bits from bit `source` on into those
  /// from bit `target` on.
  static Layout swizzle(int64_t size, int bits, int source, int target);

  /// The bits of `outer` go above those of this layout, on both sides.
  Layout operator*(const Layout &outer) const;
  Layout then(const Layout &next) const;
  /// The same layout with `images` for the bits of `from`.
  Layout with(Axis from, llvm::ArrayRef<Point> images) const;
  /// Keeps only the coordinate along `kept`, now along `to`, and the registers
  /// that change it. This takes a product's fragment to that of an operand.
  Layout project(Axis kept, Axis to) const;
  /// Removes `bits` from the coordinate along `side`, and the registers that
  /// gave them. The bits above move down.
  Layout fold(Axis side, int64_t bits) const;
  /// Swaps the rows and the columns that it gives.
  Layout transpose() const;
  bool operator==(const Layout &) const = default;

  Point operator()(const Point &point) const;
  /// The image of each bit of `from`, lowest first.
  llvm::ArrayRef<Point> getImages(Axis from) const {
    return images[static_cast<size_t>(from)];
  }
  int64_t getInputSize(Axis from) const {
    return int64_t{1} << getImages(from).size();
  }
  /// The bits that a coordinate along `to` may have.
  int64_t getOutputBits(Axis to) const;
  /// The least power of two above all coordinates along `to`.
  int64_t getOutputSize(Axis to) const;
  /// The bits of `from` that change the coordinate along `to`.
  int64_t getMask(Axis from, Axis to) const;
  /// The bits of `from` that change nothing.
  int64_t getBroadcastMask(Axis from) const;
  /// The coordinate along `from` whose image is `image`, if there is one.
  std::optional<int64_t> find(Axis from, const Point &image) const;

  /// The most neighbours along `from` that are always aligned neighbours along
  /// `to` too: the width of a vector access.
  int64_t getRun(Axis from, Axis to) const;
  /// How many turns a warp's access to shared memory takes for each that it
  /// must, if the lanes give offsets of `elementBytes` and each moves
  /// `accessBytes`. It is 1 when no banks conflict.
  int64_t getBankConflicts(int64_t elementBytes, int64_t accessBytes) const;

private:
  llvm::SmallVector<Point, 0> &imagesOf(Axis from) {
    return images[static_cast<size_t>(from)];
  }

  std::array<llvm::SmallVector<Point, 0>, kAxes.size()> images;
};

/// The bytes that one thread can move at once, and that a swizzle keeps whole.
constexpr int64_t kChunkBytes = 16;
/// The bytes of all shared memory's banks.
constexpr int64_t kBankRowBytes = 128;

/// Row for Column, and Column for Row.
constexpr Axis getOther(Axis axis) {
  return axis == Axis::Row ? Axis::Column : Axis::Row;
}

/// A matrix of powers of two, whose elements are neighbours in memory along
/// `inner`. The rows of a product's operand are the result's rows or columns,
/// and its columns are K.
struct MatrixShape {
  int64_t rows, columns;
  Axis inner;
  int64_t elementBytes;

  int64_t getSize(Axis axis) const {
    return axis == Axis::Row ? rows : columns;
  }
  int64_t getBytes() const { return rows * columns * elementBytes; }
  /// The elements in a chunk.
  int64_t getChunk() const { return kChunkBytes / elementBytes; }
  bool hasChunks() const { return getSize(inner) >= getChunk(); }
  MatrixShape transpose() const {
    return {columns, rows, getOther(inner), elementBytes};
  }
  /// The elements along `inner` that stay together in shared memory.
  int64_t getSpan() const;
};

/// (row, column) -> offset, in the form that TMA writes and `wgmma` reads:
/// panels one span wide, whose chunks are swizzled so that eight neighbours in
/// either direction lie in different banks.
Layout getSharedLayout(const MatrixShape &tile);

/// (row, column) -> offset for a row-major tile of f32, swizzled so that warps
/// can write their accumulators to it and read back rows without conflicts.
Layout getExchangeLayout(int64_t rows, int64_t columns);

/// Deals runs of `width` elements along `inner` out to the threads of `warps`
/// warps of `lanes`, at most `span` elements side by side. Threads beyond the
/// tile's size are broadcast.
Layout getCoalescedLayout(const MatrixShape &tile, int64_t width, int64_t span,
                          int64_t lanes, int64_t warps);

/// The fragments of one `mma.sync`, for operands of `elementBytes`. The sums
/// are also those of each warp in a `wgmma`.
Layout getMmaSums();
Layout getMmaLhs(int64_t elementBytes);
Layout getMmaRhs(int64_t elementBytes);

/// The element whose address each lane gives to an `ldmatrix.x4` that fills
/// the first registers of `fragment` from `tile`. Each further register of the
/// result is one more `ldmatrix`.
Layout getLdmatrixLayout(const Layout &fragment, const MatrixShape &tile);

} // namespace kiln::gpu
