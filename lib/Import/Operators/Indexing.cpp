// Imports the operators that pick elements by position: slices, look-ups, pads.

#include "Operators.h"
#include "kiln/Composite/Sampling.h"
#include "kiln/Dialect/Constants.h"

#include "mlir/IR/Matchers.h"

namespace kiln::onnx {

using enum ShapeConstraint::Relation;

/// No dimension that fits in memory is this long.
constexpr int64_t kBeyondAnySize = int64_t{1} << 48;

/// The axes that an optional list names; by default the first `count`.
static Ints readAxes(Tensor list, int64_t count, int64_t rank) {
  GraphBuilder &b = list.getBuilder();
  return normalizeAxes(b, list ? b.readInts(list, "axes") : getRange(0, count),
                       rank);
}

//===----------------------------------------------------------------------===//
// Slices
//===----------------------------------------------------------------------===//

/// Counts a bound from the start, and clamps it to [low, size + slack].
static Dim resolveBound(GraphBuilder &b, const Dim &bound, const Dim &size,
                        const Dim &low, const Dim &slack) {
  // Exporters spell "to the end" with the extremes of 32 or 64 bits.
  if (bound == INT32_MAX || Dim(kBeyondAnySize).isAtMost(bound))
    return size + slack;
  if (bound == INT32_MIN || bound.isAtMost(-kBeyondAnySize))
    return Dim::min(low, size + slack);
  // Both choices are computed, and neither may overflow.
  Dim position = b.ifLess(bound, 0, Dim::min(bound, 0) + size, bound);
  if (!b.isAtMost(low, position))
    position = Dim::max(position, low);
  return b.isAtMost(position, size + slack) ? position
                                            : Dim::min(position, size + slack);
}

/// The first position that a slice takes, and how many it takes.
static std::pair<Dim, Dim> resolveSlice(GraphBuilder &b, const Dim &start,
                                        const Dim &end, const Dim &step,
                                        const Dim &size) {
  Dim slack = b.ifLess(step, 0, -1, 0), sign = 2 * slack + 1;
  Dim first = resolveBound(b, start, size, 0, slack);
  Dim distance = (resolveBound(b, end, size, slack, slack) - first) * sign;
  if (!b.isAtMost(0, distance))
    distance = Dim::max(distance, 0);
  return {first, Dim::ceilDiv(distance, Dim::max(step * sign, 1))};
}

static void importSlice(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0), stepList = node.getOptional(4);
  Shape starts = b.readSizes(node.getList("starts", 10, 1), "starts");
  Shape ends = b.readSizes(node.getList("ends", 10, 2), "ends");
  Ints axes = readAxes(node.getList("axes", 10, 3), starts.size(), x.getRank());
  Shape steps =
      stepList ? b.readSizes(stepList, "steps") : Shape(axes.size(), 1);
  if (!b.require(llvm::all_equal(
                     {starts.size(), ends.size(), axes.size(), steps.size()}),
                 "starts, ends, axes and steps differ in length"))
    return;
  b.noteDimensions(x.getShape());
  Shape offsets(x.getRank()), sizes = x.getShape();
  Ints strides(x.getRank(), 1);
  for (auto [axis, start, end, given] : llvm::zip(axes, starts, ends, steps)) {
    // Any longer step takes one element too, and would overflow.
    Dim step = Dim::max(Dim::min(given, kBeyondAnySize), -kBeyondAnySize);
    b.check(b.ifEqual(step, 0, 1, 0), Equal, 0, "a step is zero");
    auto [first, count] = resolveSlice(b, start, end, step, sizes[axis]);
    sizes[axis] = count;
    if (step.isConstant()) {
      offsets[axis] = first;
      strides[axis] = count == 1 ? 1 : *step.getConstant();
    } else {
      x = x.gather(b.getIota(count) * step + first, axis);
    }
  }
  node.setOutput(x.slice(offsets, sizes, strides));
}

//===----------------------------------------------------------------------===//
// Look-ups
//===----------------------------------------------------------------------===//

static void importGather(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0), indices = node.getInput(1);
  int64_t axis = node.getAxis(0, x.getRank());
  if (b.failed() || indices.getRank() > 0 || indices.isFloat() ||
      !getConstantData(indices.getValue()))
    return node.setOutput(x.gather(indices, axis));
  int64_t index = b.readInt(indices, "the index");
  Dim size = x.getDim(axis);
  b.check(index < 0 ? -1 - index : index, AtMost, size - 1,
          "index " + Twine(index) + " is out of range; the last is {1}");
  node.setOutput(x.at(axis, index < 0 ? size + index : index));
}

/// Turns indices along `axis` into offsets in a tensor of `shape`. Looking them
/// up counts negative ones from the end, and checks each against its own axis.
static Tensor toOffsets(ArrayRef<Dim> shape, int64_t axis, Tensor indices) {
  Dim stride = Dim::product(shape.drop_front(axis + 1));
  return (indices.getBuilder().getIota(shape[axis]) * stride)
      .gather(indices, 0);
}

/// The same for an axis on which each of `indices` keeps its own position.
static Tensor getOwnOffsets(ArrayRef<Dim> shape, int64_t axis, Tensor indices,
                            int64_t rank) {
  GraphBuilder &b = indices.getBuilder();
  Dim count = indices.getDim(axis);
  b.check(count, AtMost, shape[axis],
          "the indices have size {0} where the data has only {1}");
  Dim stride = Dim::product(shape.drop_front(axis + 1));
  return (b.getIota(count) * stride).alignTo(axis, rank);
}

Tensor getElementOffsets(Tensor x, Tensor indices, int64_t axis) {
  int64_t rank = x.getRank();
  if (!x.getBuilder().require(indices.getRank() == rank && axis < rank,
                              "the data and the indices differ in rank"))
    return {x.getBuilder()};
  Tensor offsets = toOffsets(x.getShape(), axis, indices);
  for (int64_t other : llvm::seq(rank))
    if (other != axis)
      offsets = offsets + getOwnOffsets(x.getShape(), other, indices, rank);
  return offsets;
}

Tensor gatherElements(Tensor x, Tensor indices, int64_t axis) {
  return x.flatten().gather(getElementOffsets(x, indices, axis), 0);
}

static void importGatherElements(Node &node, GraphBuilder &) {
  Tensor x = node.getInput(0);
  int64_t axis = node.getAxis(0, x.getRank());
  node.setOutput(gatherElements(x, node.getInput(1), axis));
}

std::pair<Tensor, Tensor> locateSlices(Tensor x, Tensor indices,
                                       int64_t batch) {
  GraphBuilder &b = x.getBuilder();
  int64_t last = indices.getRank() - 1;
  int64_t depth = indices.getDim(-1).getConstant().value_or(-1);
  if (!b.require(batch >= 0 && batch <= last, "batch_dims is out of range") ||
      !b.require(depth >= 0 && depth <= x.getRank() - batch,
                 "the last dimension of the indices must be known when "
                 "compiling, and fit the data's rank"))
    return {b, b};
  // Offsets count whole slices, so they come from the leading dimensions alone.
  Shape leading = x.getShape();
  leading.truncate(batch + depth);
  Tensor offsets = b.getScalar(b.ops.getI64Type(), 0)
                       .broadcast(ArrayRef(indices.getShape()).drop_back());
  for (int64_t axis : llvm::seq(batch))
    offsets = offsets + getOwnOffsets(leading, axis, indices, last);
  for (int64_t i : llvm::seq(depth))
    offsets = offsets + toOffsets(leading, batch + i, indices.at(last, i));
  return {x.merge(0, batch + depth), offsets};
}

static void importGatherND(Node &node, GraphBuilder &) {
  auto [slices, offsets] = locateSlices(node.getInput(0), node.getInput(1),
                                        node.getInt("batch_dims", 0));
  node.setOutput(slices.gather(offsets, 0));
}

static void importOneHot(Node &node, GraphBuilder &b) {
  Type i64 = b.ops.getI64Type();
  Tensor indices = node.getInput(0).cast(i64), values = node.getInput(2);
  Dim depth = b.readSize(node.getInput(1).cast(i64), "depth");
  int64_t rank = indices.getRank() + 1, axis = node.getAxis(-1, rank);
  if (node.getOpset() >= 11)
    indices = where(isLess(indices, 0), indices + depth, indices);
  Tensor isHot =
      isEqual(indices.unsqueeze(axis), b.getIota(depth).alignTo(axis, rank));
  values = values.reshape({2});
  node.setOutput(where(isHot, values.at(0, 1), values.at(0, 0)));
}

static void importReverseSequence(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  int64_t batch = node.getInt("batch_axis", 1),
          time = node.getInt("time_axis", 0);
  if (!b.require((batch == 0 && time == 1) || (batch == 1 && time == 0),
                 "batch_axis and time_axis must be 0 and 1"))
    return;
  Tensor lengths = node.getInput(1).reshape(x.getDim(batch)).alignTo(batch, 2);
  Tensor steps = b.getIota(x.getDim(time)).alignTo(time, 2);
  Tensor source = where(isLess(steps, lengths), lengths - 1 - steps, steps);
  Tensor rows =
      b.getIota(x.getDim(0) * x.getDim(1)).reshape({x.getDim(0), x.getDim(1)});
  node.setOutput(x.merge(0, 2).gather(gatherElements(rows, source, time), 0));
}

//===----------------------------------------------------------------------===//
// Padding
//===----------------------------------------------------------------------===//

/// Pads one axis with elements of `x` itself, by looking each one up.
static Tensor padFromInside(Tensor x, int64_t axis, const Dim &low,
                            const Dim &high, StringRef mode) {
  GraphBuilder &b = x.getBuilder();
  // Negative amounts crop first, which decides where the edges are.
  Dim cropLow = Dim::min(low, 0), cropHigh = Dim::min(high, 0);
  Dim size = x.getDim(axis) + cropLow + cropHigh;
  Tensor source = b.getIota(x.getDim(axis) + low + high) - (low - cropLow);
  if (mode == "edge") {
    source = clamp(source, 0, size - 1);
  } else if (mode == "wrap") {
    source = (source % size + size) % size;
  } else {
    source = reflect(source, size, /*repeatsEdge=*/false);
  }
  return x.slice(axis, -cropLow, size).gather(source, axis);
}

static Tensor padWithValue(Tensor x, ArrayRef<Dim> low, ArrayRef<Dim> high,
                           Tensor value) {
  GraphBuilder &b = x.getBuilder();
  if (b.failed() || !value)
    return x.pad(low, high);
  DenseElementsAttr known;
  if (matchPattern(value.getValue(), m_Constant(&known)))
    return x.pad(low, high, known.getSplatValue<TypedAttr>());
  Tensor isInside = b.getScalar(b.ops.getI1Type(), 1).broadcast(x.getShape());
  return where(isInside.pad(low, high), x.pad(low, high), value);
}

static void importPad(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0), value = node.getOptional(2);
  StringRef mode =
      node.getChoice("mode", {"constant", "reflect", "edge", "wrap"});
  Shape pads = b.readSizes(node.getList("pads", 11, 1), "pads");
  Ints axes = readAxes(node.getOptional(3), x.getRank(), x.getRank());
  if (node.getOpset() < 11)
    value = b.getScalar(x.getElementType(), node.getFloat("value", 0));
  if (!b.require(pads.size() == 2 * axes.size(),
                 "pads needs two entries for each axis"))
    return;
  Shape low(x.getRank()), high(x.getRank());
  for (auto [i, axis] : llvm::enumerate(axes)) {
    low[axis] = pads[i];
    high[axis] = pads[i + axes.size()];
  }
  if (mode == "constant")
    return node.setOutput(
        padWithValue(x, low, high, value ? value.reshape({}) : value));
  for (int64_t axis : axes)
    if (low[axis] != 0 || high[axis] != 0)
      x = padFromInside(x, axis, low[axis], high[axis], mode);
  node.setOutput(x);
}

static void importCenterCropPad(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  int64_t rank = x.getRank();
  Shape sizes = b.readSizes(node.getInput(1), "the shape");
  Ints axes = normalizeAxes(b, node.getInts("axes", getRange(0, rank)), rank);
  if (!b.require(sizes.size() == axes.size(),
                 "the shape needs one entry for each axis"))
    return;
  Shape low(rank), high(rank);
  for (auto [axis, size] : llvm::zip_equal(axes, sizes)) {
    // The odd element is added at the end, or cut from it.
    Dim growth = size - x.getDim(axis);
    low[axis] = Dim::floorDiv(b.ifLess(growth, 0, growth + 1, growth), 2);
    high[axis] = growth - low[axis];
  }
  node.setOutput(x.pad(low, high));
}

static void importFeatureExtractor(Node &node, GraphBuilder &) {
  Tensor x = node.getInput(0);
  x = x.getRank() == 1 ? x.unsqueeze(0) : x;
  node.setOutput(x.gather(node.getInput(1).flatten(), x.getRank() - 1));
}

Family getIndexingOperators() {
  static constexpr Operator operators[] = {
      {"CenterCropPad", 18, importCenterCropPad},
      {"Gather", 7, importGather},
      {"GatherElements", 11, importGatherElements},
      {"GatherND", 11, importGatherND},
      {"OneHot", 9, importOneHot},
      {"Pad", 7, importPad},
      {"ReverseSequence", 10, importReverseSequence},
      {"Slice", 7, importSlice},
      {"ai.onnx.ml.ArrayFeatureExtractor", 1, importFeatureExtractor},
  };
  return {"Indexing", operators};
}

} // namespace kiln::onnx
