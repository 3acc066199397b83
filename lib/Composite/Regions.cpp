// RoiAlign, RoiPool and deformable convolution, which read images at positions
// that come from data.
//
// Each works out its taps: the pixels that an output reads, and their weights.
// All channels share those, so the image becomes a table with a row for each
// pixel, and one kernel looks rows up and reduces them in whole vectors.

#include "Expect.h"
#include "kiln/Composite/ControlFlow.h"
#include "kiln/Composite/Detection.h"
#include "kiln/Composite/Searches.h"

#include <limits>

namespace kiln::composite {

using enum ShapeConstraint::Relation;

//===----------------------------------------------------------------------===//
// Taps
//===----------------------------------------------------------------------===//

namespace {
/// The last axis lists the taps of one output. A tap at -1 reads 0.
struct Taps {
  Tensor positions;
  /// Null if all are 1.
  Tensor weights;

  Taps unsqueeze(int64_t axis) const {
    return {positions.unsqueeze(axis),
            weights ? weights.unsqueeze(axis) : weights};
  }
};
} // namespace

/// Every pair of a tap of `outer` and one of `inner`, an axis of `size`.
static Taps cross(Taps outer, Taps inner, const Dim &size) {
  int64_t last = inner.positions.getRank() - 1;
  outer = outer.unsqueeze(last + 1);
  inner = inner.unsqueeze(last);
  Tensor positions = where(isLess(minimum(outer.positions, inner.positions), 0),
                           -1, outer.positions * size + inner.positions);
  Tensor weights = outer.weights && inner.weights
                       ? outer.weights * inner.weights
                       : inner.weights;
  return {positions.merge(last, 2), weights ? weights.merge(last, 2) : weights};
}

/// The whole positions on either side of each coordinate, along a new axis.
static Taps interpolate(Tensor coordinates) {
  GraphBuilder &b = coordinates.getBuilder();
  coordinates = coordinates.unsqueeze(coordinates.getRank());
  Tensor low = math(MathKind::Floor, coordinates), side = b.getIota(2);
  Tensor fraction = coordinates - low;
  return {clamp(low, -2, 0x1p62).cast(b.ops.getI64Type()) + side,
          where(isEqual(side, 0), 1 - fraction, fraction)};
}

/// The weighted rows of `table` that the taps read: [..., taps, channels].
static Tensor readRows(Tensor table, Taps taps) {
  Tensor rows = table.gather(taps.positions, 0).widen();
  taps = taps.unsqueeze(taps.positions.getRank());
  return where(isLess(taps.positions, 0), 0,
               taps.weights ? rows * taps.weights : rows);
}

static Tensor reduceTaps(ReduceKind kind, Tensor rows) {
  int64_t axis = rows.getRank() - 2;
  return rows.reduce(kind, axis).squeeze(axis);
}

static Tensor countUpTo(const Dim &size, Tensor model) {
  return model.getBuilder().getIota(size).cast(model.getElementType());
}

//===----------------------------------------------------------------------===//
// Regions
//===----------------------------------------------------------------------===//

/// Bounds on the regions that go through one kernel, if their taps differ in
/// number.
constexpr int64_t kChunkRegions = 32, kChunkSamples = 1 << 20;
/// Along one side of a bin. No image is this large, and the taps of more would
/// fill the memory.
constexpr int64_t kMaxSamples = 1 << 14;

/// The regions with their corners in pixels, as [R, 4, 1, 1].
static Regions checkRegions(Tensor x, Regions regions) {
  GraphBuilder &b = x.getBuilder();
  expectRank(x, 4, "the input");
  expectRank(regions.corners, 2, "the regions");
  b.check(1, AtMost, Dim::min(regions.rows, regions.columns),
          "the output must be at least 1x1, but a side is {1}");
  Dim count = regions.corners.getDim(0);
  Tensor corners = expectShape(regions.corners, {count, 4}, "the regions");
  corners = corners.cast(x.widen().getElementType()) * regions.scale;
  regions.corners = corners.alignTo(0, 4);
  regions.images = expectShape(regions.images, count, "the batch indices")
                       .cast(b.ops.getI64Type());
  auto find = [&](ReduceKind kind) {
    return b.readSize(regions.images.reduce(kind), "a batch index");
  };
  b.check(0, AtMost, find(ReduceKind::Min), "batch index {1} is negative");
  b.check(find(ReduceKind::Max), AtMost, x.getDim(0) - 1,
          "batch index {0} is out of range; the last is {1}");
  return regions;
}

static Tensor toTable(Tensor x) { return x.moveAxis(1, 3).merge(0, 3); }

/// Joins the [R, bins, taps] of the two axes into [R, rows, columns, taps].
static Taps locate(Tensor x, Tensor images, Taps down, Taps across) {
  Taps image{images.alignTo(0, 3), x.getBuilder()};
  return cross(cross(image, down, x.getDim(2)).unsqueeze(2),
               across.unsqueeze(1), x.getDim(3));
}

/// Pools some regions into [R, rows, columns, C], given the most samples that
/// a bin of theirs has down and across.
using Pooling = function_ref<Tensor(const Regions &, const Dim &, const Dim &)>;

/// Every region of a kernel pays for the largest. So regions that need about as
/// many samples, `down` by `across` in a bin, are pooled together.
static Tensor poolBySize(const Regions &regions, Tensor down, Tensor across,
                         Pooling pool) {
  GraphBuilder &b = down.getBuilder();
  auto findMost = [&](Tensor samples) {
    return Dim::max(b.readSize(samples.reduce(ReduceKind::Max), "a size"), 1);
  };
  down = down.flatten().cast(b.ops.getI64Type());
  across = across.flatten().cast(b.ops.getI64Type());
  Dim count = down.getDim(0), tallest = findMost(down),
      widest = findMost(across);
  Dim longest = Dim::max(tallest, widest);
  b.check(longest, AtMost, kMaxSamples,
          "a region is too large: its bins are {0} pixels long, and the limit "
          "is {1}");
  Dim room = Dim::floorDiv(kChunkSamples,
                           regions.rows * regions.columns * tallest * widest);
  Dim fits = Dim::min(Dim::min(room, kChunkRegions), count);
  Dim size = Dim::max(fits, 1);

  Tensor order = argsort(down * widest + across, 0, count);
  auto step = [&](const Dim &chunk, ArrayRef<Tensor>) -> Iteration {
    Tensor chosen =
        order.gather(minimum(b.getIota(size) + chunk * size, count - 1), 0);
    Regions some = regions;
    some.corners = regions.corners.gather(chosen, 0);
    some.images = regions.images.gather(chosen, 0);
    return {.states = {},
            .items = {pool(some, findMost(down.gather(chosen, 0)),
                           findMost(across.gather(chosen, 0)))}};
  };
  SmallVector<Tensor> chunks =
      buildLoop(b, Dim::ceilDiv(count, size), {}, step);
  if (chunks.empty())
    return {b};
  return chunks[0].merge(0, 2).gather(argsort(order, 0, count), 0);
}

namespace {
/// How RoiAlign samples one axis of each region, where 0 is across.
struct SampledAxis {
  SampledAxis(const Regions &regions, RoiSampling sampling, int64_t axis)
      : bins(axis == 0 ? regions.columns : regions.rows),
        start(regions.corners.at(1, axis)), step(start), samples(start) {
    Tensor end = regions.corners.at(1, axis + 2);
    if (sampling.isAligned) {
      start = start - 0.5;
      step = (end - 0.5 - start) / bins;
    } else {
      step = maximum(end - start, 1) / bins;
    }
    samples =
        sampling.ratio > 0
            ? step.getBuilder().getScalar(step.getElementType(), sampling.ratio)
            : maximum(math(MathKind::Ceil, step), 0);
  }

  /// The taps of `most` samples in each bin, on an axis of `size`. A region
  /// that has fewer skips the rest, or else repeats its last.
  Taps getTaps(const Dim &most, const Dim &size, bool repeats) const {
    Tensor number = countUpTo(most, start);
    if (repeats)
      number = minimum(number, maximum(samples - 1, 0));
    Tensor at = start + countUpTo(bins, start).unsqueeze(1) * step +
                (number + 0.5) * step / samples;
    Tensor isSkipped =
        isLess(at, -1) | isLess(size, at) | isAtMost(samples, number);
    Taps taps = interpolate(clamp(at, 0, size - 1));
    return {where(isSkipped.unsqueeze(3), -1, minimum(taps.positions, size - 1))
                .merge(2, 2),
            taps.weights.merge(2, 2)};
  }

  Dim bins;
  /// Each is [R, 1, 1], but a fixed number of samples is a scalar.
  Tensor start, step, samples;
};
} // namespace

Tensor alignRegions(Tensor x, const Regions &given, RoiSampling sampling) {
  GraphBuilder &b = x.getBuilder();
  Regions regions = checkRegions(x, given);
  if (!b.require(sampling.ratio <= kMaxSamples,
                 "the sampling ratio is too large"))
    return {b};
  Tensor table = toTable(x);
  auto pool = [&](const Regions &some, const Dim &tallest, const Dim &widest) {
    SampledAxis down(some, sampling, 1), across(some, sampling, 0);
    Tensor rows = readRows(
        table, locate(x, some.images,
                      down.getTaps(tallest, x.getDim(2), sampling.takesMax),
                      across.getTaps(widest, x.getDim(3), sampling.takesMax)));
    if (sampling.takesMax)
      return reduceTaps(ReduceKind::Max, rows);
    Tensor count = maximum(down.samples * across.samples, 1);
    return reduceTaps(ReduceKind::Sum, rows) / count.alignTo(0, 4);
  };
  Tensor pooled =
      sampling.ratio > 0
          ? pool(regions, sampling.ratio, sampling.ratio)
          : poolBySize(regions, SampledAxis(regions, sampling, 1).samples,
                       SampledAxis(regions, sampling, 0).samples, pool);
  return pooled.moveAxis(3, 1).cast(x.getElementType());
}

namespace {
/// The pixels that RoiPool's bins cover on one axis, where 0 is across.
struct CoveredAxis {
  CoveredAxis(Tensor x, const Regions &regions, int64_t axis)
      : first(x.getBuilder()), count(x.getBuilder()) {
    Dim bins = axis == 0 ? regions.columns : regions.rows;
    Tensor start = roundOutwards(regions.corners.at(1, axis));
    Tensor end = roundOutwards(regions.corners.at(1, axis + 2));
    Tensor step = maximum(end - start + 1, 1) / bins;
    Tensor bin = countUpTo(bins, start).unsqueeze(1);
    auto getEdge = [&](MathKind rounding, Tensor number) {
      return clamp(start + math(rounding, number * step), 0, x.getDim(3 - axis))
          .cast(x.getBuilder().ops.getI64Type());
    };
    first = getEdge(MathKind::Floor, bin);
    count = getEdge(MathKind::Ceil, bin + 1) - first;
  }

  /// C's `round`, whose ties go away from 0.
  static Tensor roundOutwards(Tensor x) {
    Tensor nearest = math(MathKind::Round, x);
    return where(isEqual((x - nearest).apply<AbsOp>(), 0.5),
                 where(isLess(x, 0), x - 0.5, x + 0.5), nearest);
  }

  /// A bin with fewer pixels than `most` repeats its last.
  Taps getTaps(const Dim &most) const {
    GraphBuilder &b = first.getBuilder();
    return {where(isLess(0, count), first + minimum(b.getIota(most), count - 1),
                  -1),
            b};
  }

  /// Each is [R, bins, 1].
  Tensor first, count;
};
} // namespace

Tensor poolRegions(Tensor x, const Regions &given) {
  Regions regions = checkRegions(x, given);
  Tensor table = toTable(x);
  auto pool = [&](const Regions &some, const Dim &tallest, const Dim &widest) {
    Tensor rows = readRows(
        table, locate(x, some.images, CoveredAxis(x, some, 1).getTaps(tallest),
                      CoveredAxis(x, some, 0).getTaps(widest)));
    // ONNX Runtime and torchvision both pass over a NaN.
    double lowest = std::numeric_limits<float>::lowest();
    return reduceTaps(ReduceKind::Max,
                      where(isLess(lowest, rows), rows, lowest));
  };
  auto findMost = [&](int64_t axis) {
    return CoveredAxis(x, regions, axis).count.reduce(ReduceKind::Max, 1);
  };
  return poolBySize(regions, findMost(1), findMost(0), pool)
      .moveAxis(3, 1)
      .cast(x.getElementType());
}

//===----------------------------------------------------------------------===//
// Deformable convolution
//===----------------------------------------------------------------------===//

/// For each element of `shape` in row-major order, its index along `axis`.
static Tensor getIndices(GraphBuilder &b, ArrayRef<Dim> shape, int64_t axis) {
  return b.getIota(shape[axis])
      .alignTo(axis, std::ssize(shape))
      .broadcast(shape)
      .flatten();
}

/// [N, groups * window * inner, positions...] becomes
/// [N, all positions, window, groups, inner].
static Tensor sortByPosition(Tensor x, const Dim &groups, const Dim &window,
                             ArrayRef<Dim> positions, const Dim &inner,
                             const Dim &batch, StringRef name) {
  Shape shape{batch, groups * window * inner};
  llvm::append_range(shape, positions);
  return expectShape(x, shape, name)
      .reshape({batch, groups, window, inner, Dim::product(positions)})
      .transpose({0, 4, 2, 1, 3});
}

/// Multiplies [N, positions, window, C] by [F, C / groups, window...].
static Tensor multiplyWindows(Tensor windows, Tensor weight, int64_t groups) {
  Dim channels = weight.getDim(1), filters = weight.getDim(0);
  weight = weight.merge(2, weight.getRank() - 2)
               .reshape(0, 1, {groups, Dim::floorDiv(filters, groups)})
               .transpose({0, 3, 2, 1})
               .merge(1, 2);
  Tensor rows = windows.reshape(3, 1, {groups, channels})
                    .moveAxis(3, 0)
                    .merge(3, 2)
                    .merge(1, 2);
  return matmul(rows, weight)
      .moveAxis(0, 1)
      .reshape({windows.getDim(0), windows.getDim(1), filters});
}

Tensor convolveDeformed(Tensor x, Tensor weight, const Deformation &deformation,
                        ArrayRef<int64_t> strides, ArrayRef<int64_t> dilations,
                        ArrayRef<int64_t> pads, int64_t groups) {
  GraphBuilder &b = x.getBuilder();
  int64_t rank = x.getRank() - 2, runs = deformation.groups;
  auto isValid = [](ArrayRef<int64_t> values, int64_t count, int64_t least) {
    return std::ssize(values) == count && llvm::all_of(values, [&](int64_t n) {
             return n >= least && llvm::isInt<31>(n);
           });
  };
  if (!b.require(rank > 0, "the input needs batch, channel and spatial "
                           "dimensions") ||
      !expectRank(weight, rank + 2, "the weight") ||
      !b.require(isValid(strides, rank, 1) && isValid(dilations, rank, 1),
                 "each spatial axis needs a positive stride and dilation") ||
      !b.require(isValid(pads, 2 * rank, 0),
                 "each spatial axis needs two pads that are not negative") ||
      !b.require(isValid({groups, runs}, 2, 1),
                 "the numbers of groups must be positive"))
    return {b};
  Dim batch = x.getDim(0), channels = x.getDim(1), filters = weight.getDim(0);
  Dim run = Dim::floorDiv(channels, runs);
  b.check(channels, Equal, weight.getDim(1) * groups,
          "the input has {0} channels, but the weight takes {1}");
  b.check(channels, Equal, run * runs,
          "the offset groups do not divide the {0} channels");
  b.check(filters, Equal, Dim::floorDiv(filters, groups) * groups,
          "the groups do not divide the {0} filters");

  Shape window(ArrayRef(weight.getShape()).drop_front(2)), positions;
  for (int64_t i : llvm::seq(rank)) {
    Dim span = (window[i] - 1) * dilations[i] + 1;
    Dim padded = x.getDim(i + 2) + pads[i] + pads[rank + i];
    b.check(span, AtMost, padded, "a window of {0} does not fit a size of {1}");
    positions.push_back(Dim::floorDiv(padded - span, strides[i]) + 1);
  }
  auto sort = [&](Tensor tensor, const Dim &inner, StringRef name) {
    return sortByPosition(tensor, runs, Dim::product(window), positions, inner,
                          batch, name)
        .cast(x.widen().getElementType());
  };
  Tensor offsets = sort(deformation.offsets, rank, "the offsets");
  Taps taps{b.getIota(batch).alignTo(0, 5),
            deformation.mask ? sort(deformation.mask, 1, "the mask")
                             : Tensor(b)};
  for (int64_t i : llvm::seq(rank)) {
    Tensor usual =
        (getIndices(b, positions, i) * Dim(strides[i])).unsqueeze(1) +
        (getIndices(b, window, i) * Dim(dilations[i]) - Dim(pads[i]));
    Taps near = interpolate(offsets.at(4, i) +
                            usual.unsqueeze(2).cast(offsets.getElementType()));
    Dim size = x.getDim(i + 2);
    near.positions = where(isLess(near.positions, size), near.positions, -1);
    taps = cross(taps, near, size);
  }
  // Each run of a pixel's channels is a row of its own.
  taps.positions =
      maximum(taps.positions * Dim(runs) + b.getIota(runs).unsqueeze(1), -1);
  Tensor table = x.moveAxis(1, rank + 1).merge(0, rank + 1);
  table = table.reshape({table.getDim(0) * runs, run});
  Tensor windows = reduceTaps(ReduceKind::Sum, readRows(table, taps))
                       .merge(3, 2)
                       .cast(x.getElementType());
  return multiplyWindows(windows, weight, groups)
      .reshape(1, 1, positions)
      .moveAxis(rank + 1, 1);
}

} // namespace kiln::composite
