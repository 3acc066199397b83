// Imports the operators that slide a window: convolutions and pooling.

#include "Operators.h"

#include "llvm/Support/FormatVariadic.h"

#include <utility>

namespace kiln::onnx {

namespace {
/// A window's geometry, with one entry for each spatial dimension.
struct Window {
  Ints sizes, strides, dilations;
  Shape low, high;
  StringRef autoPad;

  int64_t getRank() const { return std::ssize(sizes); }
  int64_t getSpan(int64_t i) const { return (sizes[i] - 1) * dilations[i] + 1; }
  bool isSame() const { return autoPad.starts_with("SAME"); }
  bool isPadded() const {
    return low != Shape(low.size()) || high != Shape(high.size());
  }

  /// Divides padding between the two ends; the odd element decides the mode.
  void spread(int64_t i, const Dim &total, bool oddGoesLast) {
    Dim half = Dim::floorDiv(total, 2);
    low[i] = oddGoesLast ? half : total - half;
    high[i] = total - low[i];
  }

  /// The `pads` of an op on `x`. Dynamic amounts are applied to `x` instead.
  Ints applyPadding(Tensor &x, TypedAttr fill = {}) const {
    Ints pads = getStaticShape(low);
    pads.append(getStaticShape(high));
    if (ShapedType::isStaticShape(pads))
      return pads;
    x = x.pad(low, high, fill);
    return Ints(pads.size(), 0);
  }
};
} // namespace

/// A list attribute of `count` entries, none below `least`, its default.
static Ints readGeometry(Node &node, GraphBuilder &b, StringRef name,
                         int64_t count, int64_t least) {
  Ints values = node.getInts(name);
  if (values.empty() ||
      !b.require(std::ssize(values) == count,
                 llvm::formatv("{0} must have {1} entries", name, count)))
    return Ints(count, least);
  for (int64_t value : values)
    if (!b.require(value >= least && llvm::isInt<31>(value),
                   llvm::formatv("{0} cannot hold {1}", name, value)))
      return Ints(count, least);
  return values;
}

/// Reads the attributes; `sizes` is null if they hold the window's size too.
static Window readWindow(Node &node, GraphBuilder &b, int64_t rank,
                         std::optional<Ints> sizes = std::nullopt) {
  b.require(rank > 0, "the input needs batch, channel and spatial dimensions");
  rank = std::max<int64_t>(rank, 0);
  Window window;
  window.sizes = readGeometry(node, b, "kernel_shape", rank, 1);
  if (!sizes)
    b.require(node.has("kernel_shape"), "attribute 'kernel_shape' is missing");
  else if (b.require(std::ssize(*sizes) == rank,
                     "the input and the window differ in rank") &&
           !node.has("kernel_shape"))
    window.sizes = *sizes;
  for (auto [size, actual] : llvm::zip(window.sizes, sizes.value_or(Ints()))) {
    b.require(size > 0 && llvm::isInt<31>(size),
              "the window's size must be positive and known when compiling");
    b.require(size == actual || ShapedType::isDynamic(actual),
              "kernel_shape differs from the weight's shape");
  }
  window.strides = readGeometry(node, b, "strides", rank, 1);
  window.dilations = readGeometry(node, b, "dilations", rank, 1);
  Ints pads = readGeometry(node, b, "pads", 2 * rank, 0);
  window.autoPad = node.getChoice(
      "auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""});
  if (window.autoPad == "VALID")
    llvm::fill(pads, 0);
  window.low.assign(pads.begin(), pads.begin() + rank);
  window.high.assign(pads.begin() + rank, pads.end());
  return window;
}

/// Reads a window that slides over `x`, and settles automatic padding.
static Window slideOver(Node &node, Tensor x,
                        std::optional<Ints> sizes = std::nullopt) {
  GraphBuilder &b = x.getBuilder();
  Window window = readWindow(node, b, x.getRank() - 2, std::move(sizes));
  if (b.failed() || !window.isSame())
    return window;
  for (int64_t i : llvm::seq(window.getRank())) {
    Dim size = x.getDim(i + 2), stride = window.strides[i];
    Dim reach = (Dim::ceilDiv(size, stride) - 1) * stride + window.getSpan(i);
    window.spread(i, Dim::max(reach - size, 0), window.autoPad == "SAME_UPPER");
  }
  return window;
}

/// Puts `step - 1` zeros between the elements along `axis`.
static Tensor spreadOut(Tensor x, int64_t axis, int64_t step) {
  Shape low(std::max<int64_t>(x.getRank() - axis, 1)), high = low;
  high.front() = step - 1;
  Dim size = (x.getDim(axis) - 1) * step + 1;
  return x.unsqueeze(axis + 1).pad(low, high).merge(axis, 2).slice(axis, 0,
                                                                   size);
}

//===----------------------------------------------------------------------===//
// Convolution
//===----------------------------------------------------------------------===//

static Ints getWindowSizes(Tensor weight) {
  Ints sizes = getStaticShape(weight.getShape());
  return Ints(ArrayRef(sizes).drop_front(std::min<size_t>(2, sizes.size())));
}

static Tensor addBias(Tensor x, Tensor bias) {
  return bias ? x + bias.reshape(x.getDim(1)).alignTo(1, x.getRank()) : x;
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

/// `ConvOp` needs the size of a group when compiling. Without that, each
/// group's filters multiply a matrix of its windows.
static Tensor applyConv(Tensor x, Tensor weight, const Ints &strides,
                        const Ints &dilations, const Ints &pads,
                        int64_t groups) {
  GraphBuilder &b = x.getBuilder();
  Shape shape = weight.getShape();
  if (b.failed() || groups <= 1 ||
      ShapedType::isStaticShape(getStaticShape(shape)))
    return x.apply<ConvOp>(weight, strides, dilations, pads, groups, false);

  int64_t rank = std::ssize(strides);
  Dim filters = Dim::floorDiv(shape[0], groups);
  b.check(shape[0], ShapeConstraint::Equal, filters * groups,
          "{0} filters do not divide into " + Twine(groups) + " groups");
  b.check(x.getDim(1), ShapeConstraint::Equal, shape[1] * groups,
          "the input has {0} channels but the weight expects {1}");
  Shape low(pads.begin(), pads.begin() + rank);
  Shape high(pads.begin() + rank, pads.end());
  Tensor windows = gatherWindows(
      x.pad(low, high), ArrayRef(shape).drop_front(2), strides, dilations);
  Shape result{x.getDim(0), shape[0]};
  for (int64_t i : llvm::seq(rank))
    result.push_back(windows.getDim(2 + rank + i));
  Dim depth = Dim::product(ArrayRef(shape).drop_front());
  return matmul(weight.reshape({groups, filters, depth}),
                windows.merge(2 + rank, rank)
                    .reshape(1, 1 + rank, {groups, depth}))
      .reshape(result);
}

Tensor convolve(Node &node, Tensor x, Tensor weight, Tensor bias) {
  Window window = slideOver(node, x, getWindowSizes(weight));
  Ints pads = window.applyPadding(x);
  return addBias(applyConv(x, weight, window.strides, window.dilations, pads,
                           node.getInt("group", 1)),
                 bias);
}

static void importConv(Node &node, GraphBuilder &) {
  node.setOutput(
      convolve(node, node.getInput(0), node.getInput(1), node.getOptional(2)));
}

/// A transposed convolution without padding, whose result may end in extra
/// zeros. Each position modulo the stride sees its own few taps of the window,
/// so one plain convolution computes them all, as channels, and does no work on
/// the zeros that a stride implies.
static Tensor convolveTransposed(Tensor x, Tensor weight, Window window,
                                 int64_t groups) {
  int64_t rank = window.getRank();
  Dim filters = weight.getDim(1) * groups;
  // [C, F / groups, window...] becomes [F, C / groups, window...].
  weight =
      weight.reshape(0, 1, {groups, Dim::floorDiv(weight.getDim(0), groups)})
          .moveAxis(2, 1)
          .merge(0, 2);
  Ints pads(2 * rank);
  for (int64_t i : llvm::seq(rank)) {
    // The phases of the earlier dimensions already stand after F.
    int64_t axis = 2 * i + 2, stride = window.strides[i],
            size = window.sizes[i];
    if (stride > 1 && window.dilations[i] > 1) {
      size = window.getSpan(i);
      weight = spreadOut(weight, axis, std::exchange(window.dilations[i], 1));
    }
    int64_t taps = llvm::divideCeilSigned(size, stride);
    Shape low(rank - i), high(rank - i);
    high.front() = taps * stride - size;
    weight = weight.pad(low, high)
                 .reshape(axis, 1, {taps, stride})
                 .slice(axis, taps - 1, taps, -1)
                 .moveAxis(axis + 1, i + 1);
    pads[i] = pads[rank + i] = (taps - 1) * window.dilations[i];
  }
  Shape phases{filters};
  llvm::append_range(phases, window.strides);
  Tensor result = applyConv(x, weight.merge(0, rank + 1), Ints(rank, 1),
                            window.dilations, pads, groups)
                      .reshape(1, 1, phases);
  Ints interleaved{0, 1};
  for (int64_t i : llvm::seq(rank))
    interleaved.append({2 + rank + i, 2 + i});
  result = result.transpose(interleaved);
  for (int64_t i : llvm::seq(rank))
    result = result.merge(2 + i, 2);
  return result;
}

static void importConvTranspose(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0), weight = node.getInput(1);
  Window window = readWindow(node, b, x.getRank() - 2, getWindowSizes(weight));
  int64_t rank = window.getRank(), groups = node.getInt("group", 1);
  Ints extra = readGeometry(node, b, "output_padding", rank, 0);
  Ints given = node.getInts("output_shape");
  b.require(given.empty() || std::ssize(given) >= rank,
            "output_shape has too few entries");
  if (!b.require(groups > 0, "group must be positive"))
    return;
  Tensor result = convolveTransposed(x, weight, window, groups);

  Shape low, high;
  for (int64_t i : llvm::seq(rank)) {
    Dim size = x.getDim(i + 2), stride = window.strides[i];
    Dim full = (size - 1) * stride + window.getSpan(i) + extra[i];
    Dim wanted = full - window.low[i] - window.high[i];
    if (!given.empty() || window.isSame()) {
      wanted =
          given.empty() ? Dim::min(size * stride, full) : given.end()[i - rank];
      window.spread(i, Dim::max(full - wanted, 0),
                    window.autoPad == "SAME_UPPER");
    }
    low.push_back(-window.low[i]);
    high.push_back(wanted + window.low[i] - result.getDim(i + 2));
  }
  node.setOutput(addBias(result.pad(low, high), node.getOptional(2)));
}

static void importCausalConv(Node &node, GraphBuilder &b) {
  Tensor x = node.getFloatInput(0), weight = node.getInput(1),
         past = node.getOptional(3);
  int64_t dilation = node.getInt("dilation", 1);
  std::optional<int64_t> channels = weight.getDim(0).getConstant();
  b.require(channels.has_value(), "the weight needs a static shape");
  b.require(llvm::isInt<31>(dilation), "dilation is too large");
  Dim history = (weight.getDim(2) - 1) * dilation;
  Tensor padded = past ? concat({past, x}, 2) : x.pad(history, Dim(0));
  node.setOutput(padded.slice(2, x.getDim(2), history), 1);
  // One more sample lets the window fit even when the input is empty.
  if (!Dim(1).isAtMost(x.getDim(2)))
    padded = padded.pad(Dim(0), Dim(1));
  Tensor sums =
      padded.widen().apply<ConvOp>(weight.widen(), Ints{1}, Ints{dilation},
                                   Ints{0, 0}, channels.value_or(1), false);
  sums = addBias(sums.slice(2, 0, x.getDim(2)), node.getOptional(2).widen());
  if (node.getChoice("activation", {"none", "silu", "swish"}) != "none")
    sums = sums * sums.apply<SigmoidOp>();
  node.setOutput(sums.cast(x.getElementType()));
}

/// Adds each tap's plane into the image, one spatial dimension at a time.
static void importCol2Im(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Shape image = b.readSizes(node.getInput(1), "image_shape");
  Window window = readWindow(node, b, std::ssize(image),
                             b.readInts(node.getInput(2), "block_shape"));
  int64_t rank = window.getRank();
  // Each tap becomes a few ops.
  constexpr int64_t kMaxTaps = 1024;
  if (!b.require(x.getRank() == 3, "the input must have 3 dimensions") ||
      !b.require(llvm::all_of(window.sizes,
                              [](int64_t size) { return size <= kMaxTaps; }),
                 "a block_shape above " + Twine(kMaxTaps) +
                     " is not supported"))
    return;
  Shape shape(window.sizes.begin(), window.sizes.end());
  shape.insert(shape.begin(), Dim::floorDiv(x.getDim(1), Dim::product(shape)));
  for (int64_t i : llvm::seq(rank))
    shape.push_back(Dim::floorDiv(image[i] + window.low[i] + window.high[i] -
                                      window.getSpan(i),
                                  window.strides[i]) +
                    1);
  x = x.reshape(1, 2, shape);
  for (int64_t i : llvm::seq(rank)) {
    // Each round drops one dimension of taps, so the next plane's axis stays.
    x = spreadOut(x, 2 + rank, window.strides[i]);
    Tensor sum(b);
    for (int64_t tap = 0; tap < window.sizes[i] && !b.failed(); ++tap) {
      Shape low(rank - i), high(rank - i);
      low.front() = tap * window.dilations[i] - window.low[i];
      high.front() = image[i] - low.front() - x.getDim(2 + rank);
      Tensor plane = x.at(2, tap).pad(low, high);
      sum = sum ? sum + plane : plane;
    }
    x = sum;
  }
  node.setOutput(x);
}

//===----------------------------------------------------------------------===//
// Pooling
//===----------------------------------------------------------------------===//

/// With `ceil_mode`, pads the end for a last window that overhangs it, unless
/// that window would start beyond the input.
static Window allowOverhang(Node &node, Tensor x, Window window) {
  if (!node.getFlag("ceil_mode") || x.getBuilder().failed() || window.isSame())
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

static Tensor pool(ReduceKind kind, Tensor x, const Window &window) {
  Ints pads = window.applyPadding(x, getIdentity(kind, x.getElementType()));
  return x.getBuilder().create<PoolOp>(kind, x, window.sizes, window.strides,
                                       window.dilations, pads, false);
}

/// The offset in `x` of each window's maximum, which `maxima` holds.
static Tensor findMaxima(Tensor x, Tensor maxima, const Window &window,
                         bool isColumnMajor) {
  GraphBuilder &b = x.getBuilder();
  int64_t rank = window.getRank();
  // Each spatial dimension is unfolded into windows and their taps. A tap in
  // the padding reads the nearest element, but has a position that never wins.
  Tensor taps = x, positions = b.getScalar(b.ops.getI64Type(), 0);
  Tensor isInside = b.getScalar(b.ops.getI1Type(), 1);
  Ints tapAxes;
  for (int64_t i : llvm::seq(rank)) {
    Dim size = x.getDim(i + 2);
    Tensor source =
        b.getIota(maxima.getDim(2 * i + 2)).unsqueeze(1) * window.strides[i] +
        b.getIota(window.sizes[i]) * window.dilations[i] - window.low[i];
    Tensor nearest = clamp(source, 0, size - 1);
    taps = taps.gather(nearest, 2 * i + 2);
    positions = positions * size + nearest.alignTo(2 * i, 2 * rank);
    isInside = isInside & isEqual(source, nearest).alignTo(2 * i, 2 * rank);
    maxima = maxima.unsqueeze(2 * i + 3);
    tapAxes.push_back(2 * i + 3);
  }
  Tensor found =
      findExtreme(taps, maxima, where(isInside, positions, Dim(INT64_MAX)),
                  tapAxes)
          .squeeze(tapAxes);
  Dim plane = x.merge(2, rank).getDim(2);
  if (isColumnMajor) {
    Tensor rest = found;
    found = b.getScalar(b.ops.getI64Type(), 0);
    for (int64_t i : llvm::reverse(llvm::seq(rank))) {
      found = found * x.getDim(i + 2) + rest % x.getDim(i + 2);
      rest = rest / x.getDim(i + 2);
    }
  }
  Tensor planes =
      b.getIota(x.getDim(0) * x.getDim(1)).reshape({x.getDim(0), x.getDim(1)});
  return found + planes.alignTo(0, rank + 2) * plane;
}

static void importMaxPool(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Window window = allowOverhang(node, x, slideOver(node, x));
  bool isColumnMajor = node.getFlag("storage_order");
  Tensor maxima = pool(ReduceKind::Max, x, window);
  node.setOutput(maxima);
  if (node.hasOutput(1) && !b.failed())
    node.setOutput(findMaxima(x, maxima, window, isColumnMajor), 1);
}

Tensor poolAverage(Node &node, Tensor x) {
  GraphBuilder &b = x.getBuilder();
  Window declared = slideOver(node, x),
         window = allowOverhang(node, x, declared);
  bool countsPads = node.getFlag("count_include_pad");
  if (b.failed())
    return x;
  // Pooling ones gives each window's divisor, in which an overhang never
  // counts.
  Shape counted = x.getShape();
  counted[0] = counted[1] = 1;
  Window uncounted = window;
  for (int64_t i : llvm::seq(countsPads ? window.getRank() : 0)) {
    Dim high = window.isSame() ? window.high[i]
                               : Dim::min(declared.high[i], window.high[i]);
    counted[i + 2] = counted[i + 2] + window.low[i] + high;
    uncounted.low[i] = 0;
    uncounted.high[i] = window.high[i] - high;
  }
  if (!uncounted.isPadded())
    return pool(ReduceKind::Mean, x, window);
  Tensor sums = pool(ReduceKind::Sum, x.widen(), window);
  Tensor ones = b.getScalar(sums.getElementType(), 1).broadcast(counted);
  return (sums / pool(ReduceKind::Sum, ones, uncounted))
      .cast(x.getElementType());
}

static void importAveragePool(Node &node, GraphBuilder &) {
  node.setOutput(poolAverage(node, node.getFloatInput(0)));
}

/// The p-norm of the elements of `x` that `sum` adds up.
static Tensor takeNorm(Node &node, Tensor x, function_ref<Tensor(Tensor)> sum) {
  int64_t p = node.getInt("p", 2);
  x.getBuilder().require(p > 0, "p must be positive");
  Tensor size = x.widen().apply<AbsOp>();
  Tensor norm = p == 1   ? sum(size)
                : p == 2 ? sum(size * size).apply<SqrtOp>()
                         : pow(sum(pow(size, p)), 1.0 / p);
  return norm.cast(x.getElementType());
}

static void importLpPool(Node &node, GraphBuilder &) {
  Tensor x = node.getFloatInput(0);
  Window window = allowOverhang(node, x, slideOver(node, x));
  node.setOutput(takeNorm(node, x, [&](Tensor powers) {
    return pool(ReduceKind::Sum, powers, window);
  }));
}

template <ReduceKind Kind>
static Tensor poolGlobally(Tensor x) {
  return x.reduce(Kind, getRange(2, x.getRank()));
}

template <ReduceKind Kind>
static void importGlobalPool(Node &node, GraphBuilder &) {
  node.setOutput(poolGlobally<Kind>(node.getFloatInput(0)));
}

static void importGlobalLpPool(Node &node, GraphBuilder &) {
  node.setOutput(
      takeNorm(node, node.getFloatInput(0), poolGlobally<ReduceKind::Sum>));
}

Family getWindowOperators() {
  static constexpr Operator operators[] = {
      {"AveragePool", 7, importAveragePool},
      {"CausalConvWithState", 27, importCausalConv},
      {"Col2Im", 18, importCol2Im, "Blocks of up to 1024 along each axis."},
      {"Conv", 7, importConv},
      {"ConvTranspose", 7, importConvTranspose},
      {"GlobalAveragePool", 7, importGlobalPool<ReduceKind::Mean>},
      {"GlobalLpPool", 7, importGlobalLpPool},
      {"GlobalMaxPool", 7, importGlobalPool<ReduceKind::Max>},
      {"LpPool", 7, importLpPool},
      {"MaxPool", 7, importMaxPool},
  };
  return {"Convolution and pooling", operators};
}

} // namespace kiln::onnx
