// Evaluates any tensor of a kernel on one tile of positions.
//
// An argument's elements are loaded. A generic's are computed, by emitting its
// body on tiles and asking for its operands in turn, so intermediate tensors
// never reach memory. Map kernels consist of this alone, and contractions and
// attention use it for their masks and epilogues.
//
// Tiles here are matrices. Each of their two axes sweeps over some loops, and a
// value has size 1 along an axis that does not change it.

#pragma once

#include "kiln/Tile/Blocks.h"
#include "kiln/Tile/TileBuilder.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace kiln::codegen {

/// A value for each element of a tile. It is a tile, a scalar that all elements
/// share, or, when `value` is null, a linear index: `base`, plus a step for
/// each loop that each axis sweeps over.
struct Element {
  Element(Value value);
  Element(Dim base = 0) : base(std::move(base)) {}

  bool isLinear() const { return !value; }
  bool variesAlong(int64_t axis) const;
  bool operator==(const Element &) const = default;

  Value value;
  Dim base;
  /// Empty along an axis where all would be 0.
  std::array<Shape, 2> steps;
};

/// An index for each dimension of a tensor, or for each loop of a nest.
using Point = SmallVector<Element, 4>;

/// What one axis of a tile sweeps over: some points of a nest of loops.
struct Sweep {
  /// `count` points, in tiles of `size`. If a tile may run on from one step of
  /// an outer loop to the next, the last loop is padded to a multiple of `run`.
  static Sweep of(ArrayRef<Loop> loops, int64_t size, int64_t run = 1);
  Dim getCount() const { return getTripCount(loops); }
  /// The tile that starts at point `first`, and ends with the nest.
  Sweep from(const Dim &first) const;
  Sweep over(const Span &span) const;

  Loops loops;
  int64_t size = 1;
  /// The size of the last loop, if it is padded.
  std::optional<Dim> unpadded = std::nullopt;
  Span span{0, 1};
};

/// How a reduction spreads its terms along an axis that its position leaves
/// free.
struct Spreading {
  /// The size of a tile along each axis.
  std::array<int64_t, 2> sizes{1, 1};
  const MapTiling *tiling = nullptr;
};

/// A copy of an emitter knows all that the original has evaluated. Use one for
/// each nested block, so that nothing defined there is remembered outside it.
class TileEmitter {
public:
  explicit TileEmitter(TileBuilder &b, Spreading spreading = {})
      : b(b), spreading(spreading) {}

  /// A copy whose `axis` sweeps over other points. Their loops in `point` are
  /// set to match.
  TileEmitter along(int64_t axis, const Sweep &sweep, Point &point) const;

  /// The element that `access` names at `point` of its nest.
  Element read(const Access &access, const Point &point);
  /// The element of `tensor` once it is broadcast to the rank of `point`.
  Element readBroadcast(Value tensor, const Point &point);
  /// Evaluates each of `results`, and stores it as that result of the kernel.
  void write(ArrayRef<Access> results, const Point &point);
  /// Stores `value` at a linear `address` of `buffer`.
  void store(Value value, Value buffer, const Element &address);
  /// Says that the elements of `tensor` that will be read are `value`.
  void define(Value tensor, Value value) { defined.emplace(tensor, value); }
  /// Says that those of `tensor` are in a row of scratch, by their last index.
  void keep(Value tensor, Value buffer) { kept.emplace(tensor, buffer); }

  Value toValue(const Element &element);
  /// Arithmetic on indices that keeps linear ones linear.
  Element add(const Element &lhs, const Element &rhs);
  Element multiply(const Element &index, const Dim &factor);

private:
  /// The values of the scalars in a generic's body, at one point of its loops.
  struct Frame {
    Point loops;
    DenseMap<Value, Element> scalars;
  };
  struct Known {
    Value tensor;
    Point point;
    Element element;
  };
  using Elements = SmallVector<Element, 1>;

  /// The shape of a tile that varies as `elements` do.
  TileShape getShape(ArrayRef<Element> elements) const;
  Value getCoordinate(int64_t axis, size_t loop);
  /// False for padding, or null if there is none.
  Value getPaddingMask(ArrayRef<int64_t> shape);
  Slice getSlice(Value buffer, Type elementType, const Element &address);
  Value load(Value argument, const Element &address);

  template <typename Op>
  Element combine(const Element &lhs, const Element &rhs) {
    return b.map<Op>(toValue(lhs), toValue(rhs));
  }
  Element apply(AffineExpr index, const Point &loops);
  Point apply(ArrayRef<AffineExpr> indices, const Point &loops);
  Element getAddress(Value tensor, const Point &point);
  Element read(Value tensor, const Point &point);
  Element readCollapsed(Operation *collapse, const Point &point);

  Elements evaluate(linalg::GenericOp op, OpResult result, const Point &point);
  Elements evaluateBody(linalg::GenericOp op, const Point &loops,
                        ArrayRef<Element> accumulators);
  Elements evaluateBlock(Block &block, Frame &frame);
  Elements evaluateOp(Operation *op, Frame &frame);
  Elements evaluateIf(scf::IfOp op, Frame &frame);
  Element getScalar(Value scalar, Frame &frame);

  friend class Reduction;
  /// Combines `inits` with the terms along the `reduced` loops.
  Elements reduce(linalg::GenericOp op, const Point &loops,
                  ArrayRef<Loop> reduced, ArrayRef<Element> inits);

  TileBuilder &b;
  Spreading spreading;
  std::array<Sweep, 2> sweeps;
  std::optional<std::pair<Value, Value>> defined, kept;
  SmallVector<Known, 0> known;
};

/// Covers `span` of the points of `sweep` with whole tiles, `unroll` in a row,
/// and then with a partial one. `body` also gets which of the copies it is.
Values
forEachTile(LoopBuilder &b, const Sweep &sweep, const Span &span,
            int64_t unroll, ValueRange carried,
            function_ref<Values(const Sweep &, int64_t, ValueRange)> body);

/// Moves `point` to step `index` of `loops`.
void moveTo(LoopBuilder &b, Point &point, ArrayRef<Loop> loops,
            const Dim &index);

} // namespace kiln::codegen
