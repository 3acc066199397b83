// Samples an image at the points of a grid, and makes such grids. The pixels
// are looked up as rows of all their channels.

#include "kiln/Composite/Sampling.h"

namespace kiln::composite {

namespace {
/// One of the pixels that each point of a grid blends.
struct Tap {
  Tensor row, weight, isInside;
};
} // namespace

static bool padsPoints(const GridSampling &options) {
  return options.isLikePyTorch && options.filter.kind != Filter::Cubic;
}

/// Moves `point` between the centres of the first pixel and the last.
static Tensor padPoint(Tensor point, const Dim &size,
                       const GridSampling &options) {
  if (options.padding == "zeros")
    return point;
  if (options.padding == "reflection") {
    double mirror = options.alignsCorners ? 0 : -0.5;
    Dim period = 2 * (options.alignsCorners ? Dim::max(size - 1, 1) : size);
    Tensor phase = (point - mirror).apply<AbsOp>() % period;
    point = minimum(phase, period - phase) + mirror;
  }
  return minimum(where(isLess(0, point), point, 0), size - 1);
}

/// The taps along one axis of `size`, for coordinates from -1 to 1.
static SmallVector<Tap> findTaps(Tensor coordinate, const Dim &size,
                                 const GridSampling &options) {
  GraphBuilder &b = coordinate.getBuilder();
  Tensor unit = coordinate + 1;
  Tensor point =
      options.alignsCorners ? unit / 2 * (size - 1) : (unit * size - 1) / 2;
  if (padsPoints(options))
    point = padPoint(point, size, options);
  auto makeTap = [&](Tensor position, Tensor weight) -> Tap {
    Tensor index = position.cast(b.ops.getI64Type());
    bool reflects = options.padding == "reflection" && !padsPoints(options);
    return {reflects ? reflect(index, size, !options.alignsCorners)
                     : clamp(index, 0, size - 1),
            weight, isAtMost(0, position) & isLess(position, size)};
  };
  if (options.filter.kind == Filter::Nearest)
    return {makeTap(math(MathKind::Round, point),
                    b.getScalar(point.getElementType(), 1))};
  SmallVector<Tap> taps;
  int64_t radius = options.filter.getRadius();
  for (int64_t step : llvm::seq_inclusive(1 - radius, radius)) {
    Tensor position = math(MathKind::Floor, point) + step;
    taps.push_back(makeTap(position, options.filter.weigh(position - point)));
  }
  return taps;
}

Tensor GridSampling::apply(Tensor x, Tensor grid) const {
  GraphBuilder &b = x.getBuilder();
  int64_t rank = x.getRank() - 2;
  b.check(grid.getDim(-1), ShapeConstraint::Equal, rank,
          "the grid has {0} coordinates for {1} spatial dimensions");
  if (!b.require(rank >= 1 && rank <= 3 && grid.getRank() == x.getRank(),
                 "the input and the grid need 1 to 3 spatial dimensions"))
    return {b};
  b.check(grid.getDim(0), ShapeConstraint::Equal, x.getDim(0),
          "there are {0} grids for {1} images");
  grid = grid.widen();

  SmallVector<Tap> taps{{b.getIota(grid.getDim(0)).alignTo(0, rank + 1),
                         b.getScalar(grid.getElementType(), 1),
                         b.getScalar(b.ops.getI1Type(), 1)}};
  for (int64_t i : llvm::seq(rank)) {
    Dim size = x.getDim(i + 2);
    SmallVector<Tap> refined;
    for (const Tap &inner :
         findTaps(grid.at(rank + 1, rank - 1 - i), size, *this))
      for (const Tap &outer : taps)
        refined.push_back({outer.row * size + inner.row,
                           outer.weight * inner.weight,
                           outer.isInside & inner.isInside});
    taps = refined;
  }

  Tensor pixels = x.widen().moveAxis(1, rank + 1).merge(0, rank + 1), sum(b);
  for (const Tap &tap : taps) {
    Tensor term = pixels.gather(tap.row, 0), weight = tap.weight;
    if (padding == "zeros" || padsPoints(*this)) {
      term = where(tap.isInside.alignTo(0, rank + 2), term, 0);
      // The weight is NaN if the point is not finite.
      if (!isLikePyTorch || rank != 2)
        weight = where(tap.isInside, weight, 0);
    }
    term = term * weight.cast(term.getElementType()).alignTo(0, rank + 2);
    sum = sum ? sum + term : term;
  }
  return sum.moveAxis(rank + 1, 1).cast(x.getElementType());
}

Tensor makeAffineGrid(Tensor theta, ArrayRef<Dim> sizes, bool alignsCorners,
                      int64_t lone) {
  GraphBuilder &b = theta.getBuilder();
  int64_t rank = std::ssize(sizes);
  if (!b.require(rank == 2 || rank == 3, "a grid has 2 or 3 dimensions"))
    return {b};
  Tensor maps = theta.widen()
                    .reshape(1, 2, {rank, rank + 1})
                    .reshape(1, 0, Shape(rank, 1));
  Tensor grid = maps.at(rank + 2, rank);
  for (auto [i, size] : llvm::enumerate(sizes)) {
    Dim start = b.ifEqual(size, 1, alignsCorners ? lone : 0, 1 - size);
    Tensor steps = (2 * b.getIota(size) + start).cast(maps.getElementType());
    Tensor points = steps / (alignsCorners ? Dim::max(size - 1, 1) : size);
    grid = grid + maps.at(rank + 2, rank - 1 - i) * points.alignTo(i, rank + 1);
  }
  return grid.cast(theta.getElementType());
}

} // namespace kiln::composite
