// Imports the operators that slide a window: convolutions and pooling.

#include "Operators.h"
#include "kiln/Composite/Windows.h"

#include "llvm/Support/FormatVariadic.h"

#include <utility>

namespace kiln::onnx {

namespace {
/// A window as a node's attributes state it.
struct NodeWindow : Window {
  StringRef autoPad;

  bool isSame() const { return autoPad.starts_with("SAME"); }

  /// Divides padding between the two ends; the odd element decides the mode.
  void spread(int64_t i, const Dim &total, bool oddGoesLast) {
    Dim half = Dim::floorDiv(total, 2);
    low[i] = oddGoesLast ? half : total - half;
    high[i] = total - low[i];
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
static NodeWindow readWindow(Node &node, GraphBuilder &b, int64_t rank,
                             std::optional<Ints> sizes = std::nullopt) {
  b.require(rank > 0, "the input needs batch, channel and spatial dimensions");
  rank = std::max<int64_t>(rank, 0);
  NodeWindow window;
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
static NodeWindow slideOver(Node &node, Tensor x,
                            std::optional<Ints> sizes = std::nullopt) {
  GraphBuilder &b = x.getBuilder();
  NodeWindow window = readWindow(node, b, x.getRank() - 2, std::move(sizes));
  if (b.failed() || !window.isSame())
    return window;
  for (int64_t i : llvm::seq(window.getRank())) {
    Dim size = x.getDim(i + 2), stride = window.strides[i];
    Dim reach = (Dim::ceilDiv(size, stride) - 1) * stride + window.getSpan(i);
    window.spread(i, Dim::max(reach - size, 0), window.autoPad == "SAME_UPPER");
  }
  return window;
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

Tensor convolve(Node &node, Tensor x, Tensor weight, Tensor bias) {
  Window window = slideOver(node, x, getWindowSizes(weight));
  return addBias(convolve(x, weight, window, node.getInt("group", 1)), bias);
}

static void importConv(Node &node, GraphBuilder &) {
  node.setOutput(
      convolve(node, node.getInput(0), node.getInput(1), node.getOptional(2)));
}

static void importConvTranspose(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0), weight = node.getInput(1);
  NodeWindow window =
      readWindow(node, b, x.getRank() - 2, getWindowSizes(weight));
  int64_t rank = window.getRank(), groups = node.getInt("group", 1);
  Ints extra = readGeometry(node, b, "output_padding", rank, 0);
  Ints given = node.getInts("output_shape");
  b.require(given.empty() || std::ssize(given) >= rank,
            "output_shape has too few entries");
  if (!b.require(groups > 0, "group must be positive"))
    return;

  for (int64_t i : llvm::seq(given.empty() && !window.isSame() ? 0 : rank)) {
    Dim size = x.getDim(i + 2), stride = window.strides[i];
    Dim full = (size - 1) * stride + window.getSpan(i) + extra[i];
    Dim wanted =
        given.empty() ? Dim::min(size * stride, full) : given.end()[i - rank];
    window.spread(i, Dim::max(full - wanted, 0),
                  window.autoPad == "SAME_UPPER");
    window.high[i] = full - wanted - window.low[i];
  }
  weight = weight.reshape(2, rank, llvm::to_vector_of<Dim>(window.sizes));
  node.setOutput(addBias(convolveTransposed(x, weight, window, extra, groups),
                         node.getOptional(2)));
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

/// Overlap-add along spatial dimension `i`, whose taps are axis 2 of `x`. Cut
/// into pieces of one stride, piece `j` of block `n` falls on piece `n + j` of
/// the image. So the image is the sum of a few shifted planes.
static Tensor addOverlaps(Tensor x, const Window &window, int64_t i,
                          const Dim &size) {
  int64_t stride = window.strides[i], dilation = window.dilations[i];
  int64_t span = (window.sizes[i] - 1) * dilation + 1;
  int64_t pieces = llvm::divideCeilSigned(span, stride);
  // Each round drops one dimension of taps, so the axis of the blocks stays.
  int64_t axis = 1 + window.getRank();
  x = padAxis(spreadOut(x, 2, dilation), 2, 0, pieces * stride - span)
          .reshape(2, 1, {pieces, stride})
          .moveAxis(3, axis + 2);
  Tensor sum(x.getBuilder());
  for (int64_t tap = 0; tap < span;) {
    int64_t piece = tap / stride;
    Tensor plane = padAxis(x.at(2, piece), axis, piece, pieces - 1 - piece);
    sum = sum ? sum + plane : plane;
    tap = llvm::divideCeilSigned((piece + 1) * stride, dilation) * dilation;
  }
  sum = sum.merge(axis, 2);
  return padAxis(sum, axis, -window.low[i],
                 size + window.low[i] - sum.getDim(axis));
}

static void importCol2Im(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Shape image = b.readSizes(node.getInput(1), "image_shape");
  Window window = readWindow(node, b, std::ssize(image),
                             b.readInts(node.getInput(2), "block_shape"));
  int64_t rank = window.getRank();
  // Each piece becomes a few ops.
  constexpr int64_t kMaxPieces = 1024;
  b.require(x.getRank() == 3, "the input must have 3 dimensions");
  for (int64_t i : llvm::seq(rank))
    b.require(window.sizes[i] <= kMaxPieces ||
                  window.getSpan(i) <= kMaxPieces * window.strides[i],
              "a block of over " + Twine(kMaxPieces) +
                  " strides is not supported");
  if (b.failed())
    return;
  Shape shape(window.sizes.begin(), window.sizes.end());
  shape.insert(shape.begin(), Dim::floorDiv(x.getDim(1), Dim::product(shape)));
  for (int64_t i : llvm::seq(rank))
    shape.push_back(Dim::floorDiv(image[i] + window.low[i] + window.high[i] -
                                      window.getSpan(i),
                                  window.strides[i]) +
                    1);
  x = x.reshape(1, 2, shape);
  for (int64_t i = 0; i < rank && !b.failed(); ++i)
    x = addOverlaps(x, window, i, image[i]);
  node.setOutput(x);
}

//===----------------------------------------------------------------------===//
// Pooling
//===----------------------------------------------------------------------===//

static bool allowsOverhang(Node &node, const NodeWindow &window) {
  return node.getFlag("ceil_mode") && !window.isSame();
}

static Window readPoolWindow(Node &node, Tensor x) {
  NodeWindow window = slideOver(node, x);
  return allowsOverhang(node, window) ? allowOverhang(x, window) : window;
}

/// Turns positions in the planes of `x` into offsets in all of it.
static Tensor toOffsets(Tensor x, Tensor positions, bool isColumnMajor) {
  GraphBuilder &b = x.getBuilder();
  int64_t rank = x.getRank();
  if (isColumnMajor) {
    Tensor rest = positions;
    positions = b.getScalar(b.ops.getI64Type(), 0);
    for (int64_t axis : llvm::reverse(getRange(2, rank))) {
      positions = positions * x.getDim(axis) + rest % x.getDim(axis);
      rest = rest / x.getDim(axis);
    }
  }
  Tensor planes =
      b.getIota(x.getDim(0) * x.getDim(1)).reshape({x.getDim(0), x.getDim(1)});
  return positions + planes.alignTo(0, rank) * x.merge(2, rank - 2).getDim(2);
}

static void importMaxPool(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Window window = readPoolWindow(node, x);
  bool isColumnMajor = node.getFlag("storage_order");
  Tensor maxima = pool(ReduceKind::Max, x, window);
  node.setOutput(maxima);
  if (node.hasOutput(1) && !b.failed())
    node.setOutput(toOffsets(x, findMaxima(x, maxima, window), isColumnMajor),
                   1);
}

Tensor poolAverage(Node &node, Tensor x) {
  NodeWindow window = slideOver(node, x);
  return poolAverage(
      x, window,
      {allowsOverhang(node, window), node.getFlag("count_include_pad")});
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
  Window window = readPoolWindow(node, x);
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
      {"Col2Im", 18, importCol2Im,
       "A block spans up to 1024 strides along each axis."},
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
