// Convolution with a weight of any shape, and transposed convolution.

#include "kiln/Composite/Windows.h"

#include <numeric>

namespace kiln::composite {

Window Window::read(Tensor x, ArrayRef<int64_t> sizes,
                    ArrayRef<int64_t> strides, ArrayRef<int64_t> dilations,
                    ArrayRef<int64_t> pads) {
  int64_t rank = x.getRank() - 2;
  auto read = [&](ArrayRef<int64_t> values, int64_t count, int64_t least,
                  StringRef name) {
    auto fits = [&](int64_t n) { return n >= least && llvm::isInt<31>(n); };
    x.getBuilder().require(std::ssize(values) == count,
                           name + " must have " + Twine(count) + " entries");
    x.getBuilder().require(llvm::all_of(values, fits),
                           name + " has an entry that is out of range");
  };
  x.getBuilder().require(
      rank > 0, "the input needs batch, channel and spatial dimensions");
  read(strides, rank, 1, "strides");
  read(sizes, rank, 1, "window");
  read(dilations, rank, 1, "dilations");
  read(pads, 2 * rank, 0, "pads");
  if (x.getBuilder().failed())
    return {};
  return {Ints(sizes), Ints(strides), Ints(dilations),
          Shape(pads.take_front(rank)), Shape(pads.take_back(rank))};
}

Ints Window::applyPadding(Tensor &x, TypedAttr fill) const {
  Ints pads = getStaticShape(low);
  pads.append(getStaticShape(high));
  if (ShapedType::isStaticShape(pads))
    return pads;
  x = x.pad(low, high, fill);
  return Ints(pads.size(), 0);
}

Tensor padAxis(Tensor x, int64_t axis, const Dim &before, const Dim &after) {
  Shape low(std::max<int64_t>(x.getRank() - axis, 1)), high = low;
  low.front() = before;
  high.front() = after;
  return x.pad(low, high);
}

Tensor spreadOut(Tensor x, int64_t axis, int64_t step) {
  Dim size = (x.getDim(axis) - 1) * step + 1;
  return padAxis(x.unsqueeze(axis + 1), axis + 1, 0, step - 1)
      .merge(axis, 2)
      .slice(axis, 0, size);
}

/// [N, C, spatial...] becomes [N, C, window..., positions...].
static Tensor gatherWindows(Tensor x, ArrayRef<Dim> window,
                            ArrayRef<int64_t> strides,
                            ArrayRef<int64_t> dilations) {
  GraphBuilder &b = x.getBuilder();
  int64_t rank = std::ssize(window);
  for (int64_t i : llvm::seq(rank)) {
    // The taps of the earlier dimensions already stand after C.
    int64_t axis = 2 * i + 2;
    Dim size = x.getDim(axis), span = (window[i] - 1) * dilations[i] + 1;
    b.check(1, ShapeConstraint::AtMost, window[i], "the window is empty");
    b.check(span, ShapeConstraint::AtMost, size,
            "the window spans {0} but the padded input only {1}");
    Tensor taps = b.getIota(window[i]) * Dim(dilations[i]);
    Tensor starts =
        b.getIota(Dim::floorDiv(size - span, strides[i]) + 1) * Dim(strides[i]);
    x = x.gather(taps.unsqueeze(1) + starts, axis).moveAxis(axis, i + 2);
  }
  return x;
}

Tensor convolve(Tensor x, Tensor weight, const Window &window, int64_t groups) {
  GraphBuilder &b = x.getBuilder();
  Shape shape = weight.getShape();
  if (b.failed() || groups <= 1 ||
      ShapedType::isStaticShape(getStaticShape(shape))) {
    Ints pads = window.applyPadding(x);
    return x.apply<ConvOp>(weight, window.strides, window.dilations, pads,
                           groups, false);
  }

  // `ConvOp` needs the size of a group when compiling. Without that, each
  // group's filters multiply a matrix of its windows.
  int64_t rank = window.getRank();
  Dim filters = Dim::floorDiv(shape[0], groups);
  b.check(shape[0], ShapeConstraint::Equal, filters * groups,
          "{0} filters do not divide into " + Twine(groups) + " groups");
  b.check(x.getDim(1), ShapeConstraint::Equal, shape[1] * groups,
          "the input has {0} channels but the weight expects {1}");
  Tensor windows = gatherWindows(x.pad(window.low, window.high),
                                 ArrayRef(shape).drop_front(2), window.strides,
                                 window.dilations);
  Shape result{x.getDim(0), shape[0]};
  for (int64_t i : llvm::seq(rank))
    result.push_back(windows.getDim(2 + rank + i));
  Dim depth = Dim::product(ArrayRef(shape).drop_front());
  return matmul(weight.reshape({groups, filters, depth}),
                windows.merge(2 + rank, rank)
                    .reshape(1, 1 + rank, {groups, depth}))
      .reshape(result);
}

//===----------------------------------------------------------------------===//
// Transposed convolution
//===----------------------------------------------------------------------===//
//
// A position's phase is its remainder by the stride. Each phase sees its own
// few taps of the window, so a plain convolution computes it, as channels, and
// does no work on the zeros that a stride implies. With a window of 5 and a
// stride of 2:
//
//   y[2q]     = w0 x[q] + w2 x[q-1] + w4 x[q-2]
//   y[2q + 1] = w1 x[q] + w3 x[q-1]
//
// Phases that read the same pixels share a convolution, so there is only one if
// the stride divides the window. Filling the others up with weights of zero
// would waste work, and spread an infinity as NaN.

namespace {
/// Neighbouring phases that read the same pixels.
struct PhaseRun {
  int64_t phase, count;
  /// The first tap of the first phase, and how many each has.
  int64_t firstTap;
  Dim taps;
  /// How far behind `q` the first tap reads.
  int64_t delay = 0;
};

/// The phases of one spatial dimension. Those that no run has are zero.
struct Phases {
  Phases(const Dim &size, int64_t stride, int64_t dilation)
      : stride(stride), period(stride / std::gcd(stride, dilation)),
        step(dilation / std::gcd(stride, dilation)) {
    int64_t known = size.getStaticSize();
    if (stride == 1) {
      runs.push_back({0, 1, 0, size});
    } else if (dilation == 1) {
      int64_t longer = known % stride;
      if (longer > 0)
        runs.push_back({0, longer, 0, known / stride + 1});
      if (known >= stride)
        runs.push_back({longer, stride - longer, longer, known / stride});
    } else {
      for (int64_t tap : llvm::seq(std::min(known, period)))
        runs.push_back({tap * dilation % stride, 1, tap,
                        Dim::ceilDiv(known - tap, period),
                        tap * dilation / stride});
      llvm::sort(runs, [](auto &a, auto &z) { return a.phase < z.phase; });
    }
    reach = getReach(runs.front());
    for (const PhaseRun &run : llvm::drop_begin(runs))
      reach = Dim::max(reach, getReach(run));
  }

  /// How far behind `q` the last tap reads.
  Dim getReach(const PhaseRun &run) const {
    return (run.taps - 1) * step + run.delay;
  }

  /// A phase's taps are `period` apart, and read pixels that are `step` apart.
  int64_t stride, period, step;
  Dim reach;
  SmallVector<PhaseRun> runs;
};
} // namespace

/// The result as [N, positions..., phases..., F], so that interleaving the
/// phases copies whole pixels. With groups, F is still split by them. `weight`
/// is [groups, phases..., F / groups, C / groups, window...], with the phases
/// of the dimensions that `plain` has settled.
static Tensor convolvePhases(Tensor x, Tensor weight, ArrayRef<Phases> rest,
                             const Window &plain, int64_t groups) {
  int64_t i = plain.getRank(), last = x.getRank() - 1;
  if (x.getBuilder().failed())
    return x;
  if (rest.empty())
    return convolve(x, weight.merge(0, i + 2), plain, groups)
        .moveAxis(1, last)
        .reshape(last, 1, ArrayRef(weight.getShape()).take_front(i + 2))
        .moveAxis(last, last + i)
        .merge(last + i, groups == 1 ? 2 : 1);

  const Phases &phases = rest.front();
  int64_t tapAxis = 2 * i + 3, phaseAxis = last + i, end = 0;
  Dim size = weight.getDim(tapAxis), rows = Dim::ceilDiv(size, phases.period);
  weight = padAxis(weight, tapAxis, 0, rows * phases.period - size)
               .reshape(tapAxis, 1, {rows, phases.period});
  // With the same padding, all runs can share one padded input.
  Window window = plain;
  window.strides.push_back(1);
  window.dilations.push_back(phases.step);
  window.low.push_back(phases.reach);
  window.high.push_back(phases.reach);
  SmallVector<Tensor> parts;
  for (const PhaseRun &run : phases.runs) {
    Tensor taps = weight.slice(tapAxis, run.taps - 1, run.taps, -1)
                      .slice(tapAxis + 1, run.firstTap, run.count)
                      .moveAxis(tapAxis + 1, i + 1);
    Tensor part = convolvePhases(x, taps, rest.drop_front(), window, groups)
                      .slice(i + 1, phases.reach - phases.getReach(run),
                             x.getDim(i + 2) + phases.reach);
    parts.push_back(padAxis(part, phaseAxis, run.phase - end, 0));
    end = run.phase + run.count;
  }
  return padAxis(concat(parts, phaseAxis), phaseAxis, 0, phases.stride - end);
}

Tensor convolveTransposed(Tensor x, Tensor weight, const Window &window,
                          ArrayRef<int64_t> extra, int64_t groups) {
  constexpr int64_t kMaxConvolutions = 64;
  GraphBuilder &b = x.getBuilder();
  int64_t rank = window.getRank(), convolutions = 1;
  b.require(groups > 0, "the number of groups must be positive");
  b.require(std::ssize(extra) == rank,
            "output_padding must have " + Twine(rank) + " entries");
  if (!b.require(weight.getRank() == rank + 2,
                 "the input and the window differ in rank"))
    return {b};

  SmallVector<Phases, 0> phases;
  Shape low, high, lengths;
  for (int64_t i : llvm::seq(rank)) {
    Dim size = weight.getDim(i + 2);
    int64_t stride = window.strides[i], dilation = window.dilations[i];
    b.check(1, ShapeConstraint::AtMost, size, "the window is empty");
    if (b.failed())
      return {b};
    lengths.push_back((x.getDim(i + 2) - 1) * stride + (size - 1) * dilation +
                      1 + extra[i] - window.high[i]);
    int64_t runs = std::min(dilation == 1 ? 2 : size.getStaticSize(), stride);
    // With unknown or too many phases, the zeros are multiplied after all.
    if (stride > 1 &&
        (!size.isConstant() || convolutions * runs > kMaxConvolutions))
      x = spreadOut(x, i + 2, std::exchange(stride, 1));
    convolutions *=
        std::ssize(phases.emplace_back(size, stride, dilation).runs);
  }

  weight =
      weight.reshape(0, 1, {groups, Dim::floorDiv(weight.getDim(0), groups)})
          .moveAxis(2, 1);
  Ints interleaved{0};
  for (int64_t i : llvm::seq(rank))
    interleaved.append({1 + i, 1 + rank + i});
  Tensor y = convolvePhases(x, weight, phases, {}, groups);
  interleaved.append(getRange(2 * rank + 1, y.getRank()));
  y = y.transpose(interleaved);
  for (int64_t axis : getRange(1, rank + 1))
    y = y.merge(axis, 2);
  y = y.merge(rank + 1, y.getRank() - rank - 1).moveAxis(rank + 1, 1);
  for (int64_t i : llvm::seq(rank)) {
    low.push_back(-window.low[i]);
    high.push_back(lengths[i] - y.getDim(i + 2));
  }
  return y.pad(low, high);
}

} // namespace kiln::composite
