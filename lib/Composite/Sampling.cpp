// Interpolation filters, and the tables with which they resize one axis.

#include "kiln/Composite/Sampling.h"

#include "llvm/ADT/StringSwitch.h"

#include <numbers>

namespace kiln::composite {

Shape getIndexSizes(GraphBuilder &b, ValueRange indices) {
  return llvm::map_to_vector<4>(indices,
                                [&](Value index) { return b.getIndex(index); });
}

Tensor reflect(Tensor positions, const Dim &size, bool repeatsEdge) {
  Dim period = repeatsEdge ? 2 * size : Dim::max(2 * size - 2, 1);
  Tensor phase = (positions % period + period) % period;
  return minimum(phase, period - (repeatsEdge ? 1 : 0) - phase);
}

Filter Filter::parse(StringRef mode) {
  return {llvm::StringSwitch<Kind>(mode)
              .EndsWith("linear", Linear)
              .EndsWith("cubic", Cubic)
              .Case("lanczos", Lanczos)
              .Default(Nearest)};
}

Tensor Filter::weigh(Tensor offset) const {
  Tensor d = offset.apply<AbsOp>();
  if (kind == Linear)
    return maximum(1 - d, 0);
  if (kind == Lanczos) {
    auto sinc = [](Tensor angle) { return math(MathKind::Sin, angle) / angle; };
    Tensor angle = d * std::numbers::pi;
    return where(isEqual(d, 0), 1,
                 where(isLess(d, 3), sinc(angle) * sinc(angle / 3), 0));
  }
  Tensor near = ((sharpness + 2) * d - (sharpness + 3)) * d * d + 1;
  Tensor far = (((d - 5) * d + 8) * d - 4) * sharpness;
  return where(isAtMost(d, 1), near, where(isAtMost(2, d), 0, far));
}

Blend Blend::around(Tensor points, const Dim &size, const Filter &filter,
                    Tensor zoom, bool excludesOutside) {
  GraphBuilder &b = points.getBuilder();
  Type index = b.ops.getI64Type();
  int64_t reach = filter.getRadius();
  Dim radius = zoom ? b.readSize(math(MathKind::Ceil, reach / zoom).cast(index),
                                 "the scale")
                    : reach;
  Tensor centres = points.unsqueeze(1);
  Tensor taps =
      math(MathKind::Floor, centres) +
      (b.getIota(2 * radius) - (radius - 1)).cast(points.getElementType());
  Tensor offsets = zoom ? (taps - centres) * zoom : taps - centres;
  Blend blend{clamp(taps.cast(index), 0, size - 1), filter.weigh(offsets), {b}};
  if (zoom)
    blend.isRead = isLess(-reach, offsets) & isAtMost(offsets, reach);
  if (excludesOutside) {
    Tensor isInside = isEqual(blend.sources, taps.cast(index));
    blend.weights = where(isInside, blend.weights, 0);
    if (zoom)
      blend.isRead = blend.isRead & isInside;
  }
  if (excludesOutside || zoom) {
    Tensor total = blend.weights.reduce(ReduceKind::Sum, 1);
    blend.weights = blend.weights / where(isEqual(total, 0), 1, total);
  }
  return blend;
}

Tensor Blend::apply(Tensor x, int64_t axis) const {
  // A few taps are cheaper as one elementwise sum than as a reduction.
  constexpr int64_t kFewTaps = 4;
  Tensor factors = weights.cast(x.getElementType());
  auto weigh = [&](function_ref<Tensor(Tensor)> select) {
    Tensor pixels = x.gather(select(sources), axis);
    auto align = [&](Tensor table) {
      return select(table).alignTo(axis, pixels.getRank());
    };
    // A weight of 0 would not hide an infinity.
    if (isRead && x.isFloat())
      pixels = where(align(isRead), pixels, 0);
    return pixels * align(factors);
  };
  std::optional<int64_t> taps = weights.getDim(1).getConstant();
  if (!taps || *taps > kFewTaps)
    return weigh([](Tensor table) { return table; })
        .reduce(ReduceKind::Sum, axis + 1)
        .squeeze(axis + 1);
  Tensor sum(x.getBuilder());
  for (int64_t tap = 0; tap < *taps; ++tap) {
    Tensor term = weigh([&](Tensor table) { return table.at(1, tap); });
    sum = sum ? sum + term : term;
  }
  return sum;
}

} // namespace kiln::composite
