// Cuts a signal into frames and joins them again, and makes windows and mel
// filters.

#include "kiln/Composite/Signals.h"

#include <numbers>
#include <numeric>

namespace kiln::composite {

using enum ShapeConstraint::Relation;

/// The longest blocks that both frames and steps are made of, if they fill a
/// vector. A frame is then copied with one index for each block.
static int64_t getBlockSize(const Dim &length, const Dim &step) {
  constexpr int64_t kShortRow = 8;
  int64_t size = std::gcd(length.getConstant().value_or(1),
                          step.getConstant().value_or(1));
  return size < kShortRow ? 1 : size;
}

static bool checkStep(GraphBuilder &b, const Dim &step) {
  b.check(1, AtMost, step, "the step between frames must be positive, not {1}");
  return !b.failed();
}

Tensor cutFrames(Tensor x, const Dim &length, const Dim &step, Tensor window) {
  GraphBuilder &b = x.getBuilder();
  int64_t last = x.getRank() - 1;
  b.require(last >= 0, "the signal needs at least one dimension");
  b.check(1, AtMost, length, "a frame's length must be positive, not {1}");
  b.check(length, AtMost, x.getDim(last),
          "a frame has {0} samples, but the signal has only {1}");
  if (window && b.require(window.getRank() == 1, "the window must be a list"))
    b.check(window.getDim(0), Equal, length,
            "the window has {0} elements, but a frame has {1}");
  if (!checkStep(b, step))
    return {b};

  int64_t block = getBlockSize(length, step);
  Dim count = Dim::floorDiv(x.getDim(last) - length, step) + 1;
  Dim width = Dim::floorDiv(length, block), stride = Dim::floorDiv(step, block);
  b.noteDimensions({count, length});
  if (block > 1) {
    Dim blocks = Dim::floorDiv(x.getDim(last), block);
    x = x.slice(last, 0, blocks * block).reshape(last, 1, {blocks, block});
  }
  Tensor frames = x.gather(
      (b.getIota(count) * stride).unsqueeze(1) + b.getIota(width), last);
  Shape frame(ArrayRef(frames.getShape()).take_back(block > 1 ? 2 : 1));
  if (window)
    frames = frames * window.reshape(frame);
  return frames.reshape(last + 1, std::ssize(frame), length);
}

Tensor overlapAdd(Tensor frames, const Dim &step) {
  GraphBuilder &b = frames.getBuilder();
  int64_t axis = frames.getRank() - 2;
  b.require(axis >= 0, "the frames need at least two dimensions");
  Dim count = frames.getDim(axis), length = frames.getDim(-1);
  b.check(1, AtMost, count, "there must be at least one frame");
  b.check(1, AtMost, length, "a frame's length must be positive, not {1}");
  if (!checkStep(b, step))
    return {b};

  // In blocks of `step`, block `t` of the sum has block `i` of frame `t - i`.
  Dim blocks = Dim::ceilDiv(length, step), margin = blocks - 1;
  b.noteDimensions({blocks, margin});
  Tensor padded = frames.pad({margin, 0}, {margin, blocks * step - length})
                      .reshape(axis, 2, {(count + 2 * margin) * blocks, step});
  Tensor i = b.getIota(blocks), t = b.getIota(count + margin).unsqueeze(1);
  return padded.gather((t - i + margin) * blocks + i, axis)
      .reduce(ReduceKind::Sum, axis + 1)
      .merge(axis, 3)
      .slice(axis, 0, (count - 1) * step + length);
}

Tensor cosineWindow(GraphBuilder &b, const Dim &size, bool isPeriodic,
                    ArrayRef<double> coefficients) {
  b.check(0, AtMost, size, "a window's size must not be negative, but is {1}");
  Type f64 = b.ops.getF64Type();
  Tensor turns = b.getIota(size).cast(f64) / (isPeriodic ? size : size - 1);
  Tensor window = b.getScalar(f64, 0).broadcast(size);
  for (auto [k, coefficient] : llvm::enumerate(coefficients)) {
    double speed = 2 * std::numbers::pi * static_cast<double>(k);
    window = k == 0 ? window + coefficient
                    : window + coefficient * math(MathKind::Cos, turns * speed);
  }
  return window;
}

Tensor melFilters(const Dim &bands, const Dim &dftLength, const Dim &sampleRate,
                  Tensor low, Tensor high) {
  GraphBuilder &b = low.getBuilder();
  b.check(0, AtMost, bands, "the number of bands must not be negative");
  b.check(0, AtMost, dftLength, "the transform's length must not be negative");
  b.check(1, AtMost, sampleRate, "the sample rate must be positive, not {1}");
  Type f64 = b.ops.getF64Type();
  low = low.reshape({}).cast(f64);
  high = high.reshape({}).cast(f64);
  b.check(b.readSize(isAtMost(0, low) & isAtMost(low, high), "the edges"),
          Equal, 1, "the lower edge must be between 0 and the upper edge");

  // Mels are proportional to log(1 + hertz / 700), and their unit cancels.
  constexpr double kKnee = 700;
  Tensor first = math(MathKind::Log1p, low / kKnee);
  Tensor span = math(MathKind::Log1p, high / kKnee) - first;
  Tensor mels = b.getIota(bands + 2).cast(f64) * (span / (bands + 2)) + first;
  Tensor hertz = maximum(kKnee * math(MathKind::Expm1, mels), low);
  Tensor corners = math(MathKind::Floor, hertz * (dftLength + 1) / sampleRate);
  Tensor left = corners.slice(0, 0, bands), peak = corners.slice(0, 1, bands),
         right = corners.slice(0, 2, bands);

  Tensor bins =
      b.getIota(Dim::floorDiv(dftLength, 2) + 1).cast(f64).unsqueeze(1);
  Tensor drop = where(isLess(bins, peak), (peak - bins) / (peak - left),
                      (bins - peak) / (right - peak));
  return where(isEqual(bins, peak), 1, maximum(1 - drop, 0));
}

} // namespace kiln::composite
