// Imports the operators that scatter, scan, sort or search.

#include "Operators.h"
#include "kiln/Composite/ControlFlow.h"
#include "kiln/Composite/Scans.h"
#include "kiln/Composite/Searches.h"

#include "llvm/ADT/StringSwitch.h"

namespace kiln::onnx {

using enum ShapeConstraint::Relation;

static Tensor scatter(Tensor x, Tensor indices, Tensor updates,
                      std::optional<ReduceKind> kind = std::nullopt) {
  ReduceKindAttr combine;
  if (kind)
    combine = ReduceKindAttr::get(x.getBuilder().ops.getContext(), *kind);
  return x.apply<ScatterOp>(indices, updates, /*axis=*/0, combine);
}

static Tensor scan(ReduceKind kind, Tensor x, int64_t axis) {
  return x.getBuilder().create<ScanOp>(kind, x, axis);
}

static Tensor fillIntegers(GraphBuilder &b, ArrayRef<Dim> shape, double value) {
  return b.getScalar(b.ops.getI64Type(), value).broadcast(shape);
}

//===----------------------------------------------------------------------===//
// Scatters
//===----------------------------------------------------------------------===//

/// The mean of each element of `x` and its updates. Integers round down.
static Tensor scatterMean(Tensor x, Tensor indices, Tensor updates) {
  GraphBuilder &b = x.getBuilder();
  Type type = x.getElementType();
  Type wide = x.isFloat()                  ? b.ops.getF64Type()
              : type.isUnsignedInteger(64) ? type
                                           : b.ops.getI64Type();
  auto add = [&](Tensor base, Tensor terms) {
    return scatter(base, indices, terms, ReduceKind::Sum);
  };
  Tensor counts = add(fillIntegers(b, x.getDim(0), 1),
                      fillIntegers(b, indices.getShape(), 1))
                      .alignTo(0, x.getRank())
                      .cast(wide);
  x = x.cast(wide);
  updates = updates.cast(wide);
  if (x.isFloat())
    return (add(x, updates) / counts).cast(type);
  // Quotients and remainders are summed apart, so that neither overflows.
  Tensor divisors = counts.gather(indices, 0);
  Tensor rest = add(x % counts, updates % divisors);
  Tensor mean = add(x / counts, updates / divisors) + rest / counts;
  return (mean - isLess(rest % counts, 0).cast(wide)).cast(type);
}

/// Scatters along axis 0, as the node's `reduction` says.
static Tensor scatterAndReduce(Node &node, Tensor x, Tensor indices,
                               Tensor updates) {
  GraphBuilder &b = x.getBuilder();
  StringRef name =
      node.getChoice("reduction", {"none", "add", "mul", "max", "min", "mean"});
  if (name == "none")
    return scatter(x, indices, updates);
  if (name == "mean") {
    b.require(!x.isBool(), "the mean of booleans is not supported");
    return scatterMean(x, indices, updates);
  }
  ReduceKind kind = llvm::StringSwitch<ReduceKind>(name)
                        .Case("add", ReduceKind::Sum)
                        .Case("mul", ReduceKind::Prod)
                        .Case("max", ReduceKind::Max)
                        .Default(ReduceKind::Min);
  if (!x.isBool())
    return scatter(x, indices, updates, kind);
  bool isAny = kind == ReduceKind::Sum || kind == ReduceKind::Max;
  Type bytes = b.ops.getI8Type();
  return scatter(x.cast(bytes), indices, updates.cast(bytes),
                 isAny ? ReduceKind::Max : ReduceKind::Min)
      .cast(x.getElementType());
}

static void importScatterElements(Node &node, GraphBuilder &) {
  Tensor x = node.getInput(0);
  Tensor offsets =
      getElementOffsets(x, node.getInput(1), node.getAxis(0, x.getRank()));
  node.setOutput(scatterAndReduce(node, x.flatten(), offsets, node.getInput(2))
                     .reshape(x.getShape()));
}

static void importScatterND(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0), indices = node.getInput(1);
  Tensor updates = node.getInput(2);
  // The ranks give the length of a tuple even where the indices' shape does
  // not.
  int64_t last = indices.getRank() - 1;
  Dim depth = x.getRank() + last - updates.getRank();
  b.check(indices.getDim(last), Equal, depth,
          "the indices are tuples of {0}, but the updates need {1}");
  auto [slices, offsets] =
      locateSlices(x, indices.reshape(last, 1, depth), /*batch=*/0);
  node.setOutput(
      scatterAndReduce(node, slices, offsets, updates).reshape(x.getShape()));
}

static void importMaxUnpool(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Shape shape = x.getShape();
  Ints window = node.getInts("kernel_shape");
  size_t rank = window.size();
  Ints strides = node.getInts("strides", Ints(rank, 1));
  Ints pads = node.getInts("pads", Ints(2 * rank));
  if (!b.require(shape.size() == rank + 2 && strides.size() == rank &&
                     pads.size() == 2 * rank,
                 "kernel_shape, strides and pads must fit the input's rank"))
    return;
  for (size_t i : llvm::seq(rank))
    shape[i + 2] =
        (shape[i + 2] - 1) * strides[i] + window[i] - pads[i] - pads[rank + i];
  if (Tensor given = node.getOptional(2))
    shape = b.readSizes(given, "output_shape");
  Tensor zeros = b.getScalar(x.getElementType(), 0).broadcast(shape);
  node.setOutput(scatter(zeros.flatten(), node.getInput(1), x).reshape(shape));
}

//===----------------------------------------------------------------------===//
// Scans and sorts
//===----------------------------------------------------------------------===//

template <ReduceKind Kind>
static void importCumulative(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  int64_t rank = x.getRank();
  int64_t axis = normalizeAxis(b, b.readInt(node.getInput(1), "axis"), rank);
  bool isReversed = node.getFlag("reverse");
  if (isReversed)
    x = reverse(x, axis);
  if (node.getFlag("exclusive") && !b.failed()) {
    Shape low(rank), high(rank);
    low[axis] = 1;
    high[axis] = -1;
    x = x.pad(low, high, getIdentity(Kind, x.getElementType()));
  }
  x = scan(Kind, x, axis);
  node.setOutput(isReversed ? reverse(x, axis) : x);
}

static void importTopK(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  int64_t axis = node.getAxis(-1, x.getRank());
  Dim count = node.getOpset() < 10 ? Dim(node.getInt("k"))
                                   : b.readSize(node.getInput(1), "K");
  node.ignore({"sorted"});
  Tensor indices = argsort(x, axis, count, node.getFlag("largest", true));
  node.setOutput(gatherElements(x, indices, axis));
  node.setOutput(indices, 1);
}

//===----------------------------------------------------------------------===//
// Searches
//===----------------------------------------------------------------------===//

static void importNonZero(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Tensor found = findTrue(x.cast(b.ops.getI1Type()).flatten()).unsqueeze(0);
  // As in NumPy and ONNX Runtime, a scalar counts as a list of one.
  if (x.getRank() <= 1)
    return node.setOutput(found);
  Shape shape = x.getShape(), strides;
  for (size_t axis : llvm::seq(shape.size()))
    strides.push_back(Dim::product(ArrayRef(shape).drop_front(axis + 1)));
  node.setOutput(found / b.getSizes(strides).unsqueeze(1) %
                 b.getSizes(shape).unsqueeze(1));
}

/// The input and the axis of an operator that flattens when it has no axis.
static std::pair<Tensor, int64_t> getInputAndAxis(Node &node) {
  Tensor x = node.getInput(0);
  if (node.has("axis"))
    return {x, node.getAxis(std::nullopt, x.getRank())};
  return {x.flatten(), 0};
}

static void importCompress(Node &node, GraphBuilder &b) {
  auto [x, axis] = getInputAndAxis(node);
  Tensor condition = node.getInput(1);
  b.require(condition.isBool() && condition.getRank() == 1,
            "the condition must be a list of booleans");
  Dim length = Dim::min(condition.getDim(0), x.getDim(axis));
  node.setOutput(x.gather(findTrue(condition.slice(0, 0, length)), axis));
}

static void importUnique(Node &node, GraphBuilder &) {
  auto [x, axis] = getInputAndAxis(node);
  SmallVector<Tensor> results = findUnique(
      x, axis,
      {.keepsOrder = !node.getFlag("sorted", true), .mergesNans = true});
  for (auto [position, result] : llvm::enumerate(results))
    node.setOutput(result, position);
}

static void importLogCumSumExp(Node &node, GraphBuilder &) {
  Tensor x = node.getFloatInput(0);
  node.setOutput(logCumSumExp(x, node.getAxis(0, x.getRank())));
}

Family getSequentialOperators() {
  static constexpr Operator operators[] = {
      {"Compress", 9, importCompress},
      {"CumProd", 26, importCumulative<ReduceKind::Prod>},
      {"CumSum", 11, importCumulative<ReduceKind::Sum>},
      {"LogCumSumExp", 29, importLogCumSumExp},
      {"MaxUnpool", 9, importMaxUnpool},
      {"NonZero", 9, importNonZero},
      {"Scatter", 9, importScatterElements},
      {"ScatterElements", 11, importScatterElements},
      {"ScatterND", 11, importScatterND},
      {"TopK", 7, importTopK},
      {"Unique", 11, importUnique},
  };
  return {"Scatters, scans, sorts and searches", operators};
}

} // namespace kiln::onnx
