// Pooling with overhanging windows and true averages, and the search for where
// each window's maximum lies.

#include "kiln/Composite/Windows.h"

namespace kiln::composite {

Window allowOverhang(Tensor x, Window window) {
  if (x.getBuilder().failed())
    return window;
  for (int64_t i : llvm::seq(window.getRank())) {
    Dim &high = window.high[i], stride = window.strides[i];
    high = Dim::min(high + stride - 1, window.getSpan(i) - 1);
    Dim room = x.getDim(i + 2) + window.low[i] + high - window.getSpan(i);
    if (room.isConstant() && Dim(0).isAtMost(room))
      high = Dim::max(high - room + Dim::floorDiv(room, stride) * stride, 0);
  }
  return window;
}

/// Whether `window` is large, and covers pixels again or covers padding. It
/// then takes far fewer steps an axis at a time.
static bool isBetterSeparated(const Window &window) {
  constexpr double kMostTaps = 64;
  double taps = 1;
  bool isWasteful = false;
  for (int64_t i : llvm::seq(window.getRank())) {
    taps *= static_cast<double>(window.sizes[i]);
    isWasteful |= window.strides[i] < window.sizes[i] || window.low[i] != 0 ||
                  window.high[i] != 0;
  }
  return isWasteful && taps > kMostTaps &&
         llvm::count(window.sizes, 1) + 1 < window.getRank();
}

static Window keepAxis(Window window, int64_t axis) {
  for (int64_t i : llvm::seq(window.getRank()))
    if (i != axis) {
      window.sizes[i] = window.strides[i] = 1;
      window.low[i] = window.high[i] = 0;
    }
  return window;
}

Tensor pool(ReduceKind kind, Tensor x, const Window &window) {
  if (!x.getBuilder().failed() && isBetterSeparated(window)) {
    // Sums of narrow floats are rounded once.
    Tensor result = kind == ReduceKind::Max ? x : x.widen();
    for (int64_t axis : llvm::seq(window.getRank()))
      result = pool(kind, result, keepAxis(window, axis));
    return result.cast(x.getElementType());
  }
  Ints pads = window.applyPadding(x, getIdentity(kind, x.getElementType()));
  return x.getBuilder().create<PoolOp>(kind, x, window.sizes, window.strides,
                                       window.dilations, pads, false);
}

Tensor poolAverage(Tensor x, const Window &window, const Averaging &options) {
  GraphBuilder &b = x.getBuilder();
  Window used = options.allowsOverhang ? allowOverhang(x, window) : window;
  if (b.failed())
    return x;
  if (options.divisor != 0)
    return (pool(ReduceKind::Sum, x.widen(), used) / Dim(options.divisor))
        .cast(x.getElementType());

  // Pooling ones gives each window's divisor.
  Shape counted = x.getShape(), none(window.getRank());
  counted[0] = counted[1] = 1;
  Window uncounted = used;
  for (int64_t i : llvm::seq(options.countsPadding ? window.getRank() : 0)) {
    Dim high = options.allowsOverhang ? Dim::min(window.high[i], used.high[i])
                                      : window.high[i];
    counted[i + 2] = counted[i + 2] + used.low[i] + high;
    uncounted.low[i] = 0;
    uncounted.high[i] = used.high[i] - high;
  }
  if (x.isFloat() && uncounted.low == none && uncounted.high == none)
    return pool(ReduceKind::Mean, x, used);
  Tensor sums = pool(ReduceKind::Sum, x.widen(), used);
  Tensor ones = b.getScalar(sums.getElementType(), 1).broadcast(counted);
  return (sums / pool(ReduceKind::Sum, ones, uncounted))
      .cast(x.getElementType());
}

/// `sources` has the pixels of each spatial dimension as [windows, taps]. A tap
/// in the padding reads the nearest pixel, but never wins.
static Tensor findMaxima(Tensor x, Tensor maxima, ArrayRef<Tensor> sources) {
  GraphBuilder &b = x.getBuilder();
  int64_t rank = std::ssize(sources);
  Tensor taps = x, positions = b.getScalar(b.ops.getI64Type(), 0);
  Tensor isInside = b.getScalar(b.ops.getI1Type(), 1);
  Ints tapAxes;
  for (int64_t i : llvm::seq(rank)) {
    Dim size = x.getDim(i + 2);
    Tensor nearest = clamp(sources[i], 0, size - 1);
    taps = taps.gather(nearest, 2 * i + 2);
    positions = positions * size + nearest.alignTo(2 * i, 2 * rank);
    isInside = isInside & isEqual(sources[i], nearest).alignTo(2 * i, 2 * rank);
    maxima = maxima.unsqueeze(2 * i + 3);
    tapAxes.push_back(2 * i + 3);
  }
  // The least key wins, and that of a NaN falls as its position rises.
  Tensor keys = where(isEqual(taps, maxima), positions, Dim(INT64_MAX));
  if (x.isFloat())
    keys = where(isEqual(taps, taps), keys, -1 - positions);
  Tensor least = where(isInside, keys, Dim(INT64_MAX))
                     .reduce(ReduceKind::Min, tapAxes)
                     .squeeze(tapAxes);
  return maximum(least, -1 - least);
}

Tensor findMaxima(Tensor x, Tensor maxima, const Window &window) {
  GraphBuilder &b = x.getBuilder();
  SmallVector<Tensor> sources;
  for (int64_t i : llvm::seq(window.getRank()))
    sources.push_back(
        b.getIota(maxima.getDim(i + 2)).unsqueeze(1) * window.strides[i] +
        b.getIota(window.sizes[i]) * window.dilations[i] - window.low[i]);
  return findMaxima(x, maxima, sources);
}

SmallVector<Tensor> poolAdaptiveMaxima(Tensor x, ArrayRef<int64_t> counts) {
  GraphBuilder &b = x.getBuilder();
  if (!b.require(
          x.getRank() == std::ssize(counts) + 2 &&
              llvm::all_of(counts, [](int64_t count) { return count > 0; }),
          "each spatial dimension needs a positive count"))
    return {};
  Tensor maxima = x;
  SmallVector<Tensor> sources;
  for (auto [axis, count] : llvm::zip(getRange(2, x.getRank()), counts)) {
    Dim size = x.getDim(axis), windows = count;
    Tensor edges = b.getIota(count).unsqueeze(1) * size;
    // A shorter window repeats its last pixel.
    Dim longest = Dim::floorDiv(size + 2 * count - 2, count);
    sources.push_back(minimum(edges / windows + b.getIota(longest),
                              (edges + (size - 1)) / windows));
    maxima = maxima.gather(sources.back(), axis)
                 .reduce(ReduceKind::Max, axis + 1)
                 .squeeze(axis + 1);
  }
  return {maxima, findMaxima(x, maxima, sources)};
}

} // namespace kiln::composite
