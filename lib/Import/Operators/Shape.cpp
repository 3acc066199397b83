// Imports the operators that make tensors, read shapes, or rearrange elements.

#include "Operators.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/LongSums.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln::onnx {

using llvm::formatv;
using enum ShapeConstraint::Relation;

//===----------------------------------------------------------------------===//
// New tensors
//===----------------------------------------------------------------------===//

static void importConstant(Node &node, GraphBuilder &b) {
  if (node.has("value"))
    node.setOutput(node.getTensor("value"));
  else if (node.has("value_int"))
    node.setOutput(b.getSizes(Dim(node.getInt("value_int"))).reshape({}));
  else if (node.has("value_ints"))
    node.setOutput(
        b.getSizes(llvm::to_vector_of<Dim>(node.getInts("value_ints"))));
  else if (node.has("value_float"))
    node.setOutput(
        b.getScalar(b.ops.getF32Type(), node.getFloat("value_float")));
  else if (node.has("value_floats"))
    node.setOutput(b.getFloats(node.getFloats("value_floats")));
}

static void importConstantOfShape(Node &node, GraphBuilder &b) {
  Tensor value = node.has("value") ? node.getTensor("value").reshape({})
                                   : b.getScalar(b.ops.getF32Type(), 0);
  node.setOutput(value.broadcast(b.readSizes(node.getInput(0), "the shape")));
}

/// The length of any range of integers. Unsigned, the distance between two of
/// them cannot overflow.
static Dim countAsTensors(Tensor start, Tensor limit, Tensor delta) {
  GraphBuilder &b = start.getBuilder();
  Type i64 = b.ops.getI64Type(),
       u64 = b.ops.getIntegerType(64, /*isSigned=*/false);
  Tensor rises = isLess(0, delta);
  Tensor low = where(rises, start, limit), high = where(rises, limit, start);
  Tensor distance = high.cast(u64) - low.cast(u64);
  Tensor step = where(rises, delta.cast(u64), 0 - delta.cast(u64));
  Tensor count = minimum((distance - 1) / maximum(step, 1) + 1, 0x1p62);
  return b.readSize(where(isLess(low, high), count.cast(i64), 0), "the length");
}

/// Counts with sizes where those cannot overflow, since the result may then be
/// known to equal other sizes.
static Dim countIntegers(Tensor start, Tensor limit, Tensor delta) {
  GraphBuilder &b = start.getBuilder();
  Dim first = b.readSize(start, "start"), end = b.readSize(limit, "limit"),
      step = b.readSize(delta, "delta");
  b.check(b.ifEqual(step, 0, 1, 0), Equal, 0, "delta is zero");
  auto isHuge = [](const Dim &size) {
    return !llvm::isInt<48>(size.getConstant().value_or(0));
  };
  if (isHuge(first) || isHuge(end) || isHuge(step) || dependsOnData(step))
    return countAsTensors(start, limit, delta);
  if (dependsOnData(first - end)) {
    if (dependsOnData(first) || !llvm::isInt<16>(step.getStaticSize()))
      return countAsTensors(start, limit, delta);
    // After this, only a range that is too long for any memory overflows.
    if (step.isAtMost(0))
      end = Dim::min(end, first);
    else if (!b.isAtMost(0, end))
      end = Dim::max(end, first);
  }
  return -Dim::floorDiv(first - end, step);
}

static void importRange(Node &node, GraphBuilder &b) {
  node.ignore({"stash_type"});
  Type type = node.getInput(0).getElementType();
  Tensor start = node.getInput(0).reshape({}).widen(),
         limit = node.getInput(1).reshape({}).widen(),
         delta = node.getInput(2).reshape({}).widen();
  Dim count;
  if (start.isFloat()) {
    Type f64 = b.ops.getF64Type();
    Tensor steps = (limit - start).cast(f64) / delta.cast(f64);
    count = b.readSize(math(MathKind::Ceil, steps).cast(b.ops.getI64Type()),
                       "the length");
  } else {
    count = countIntegers(start, limit, delta);
  }
  Tensor values = b.getIota(b.isAtMost(0, count) ? count : Dim::max(count, 0))
                      .cast(start.getElementType());
  if (delta && getSplatValue(delta.getValue()) != 1)
    values = values * delta;
  if (start && getSplatValue(start.getValue()) != 0)
    values = values + start;
  node.setOutput(values.cast(type));
}

/// Column minus row, for each element of the matrices in `x`.
static Tensor getDiagonals(Tensor x) {
  GraphBuilder &b = x.getBuilder();
  return b.getIota(x.getDim(-1)) - b.getIota(x.getDim(-2)).unsqueeze(1);
}

static void importEyeLike(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  b.require(x.getRank() == 2, "the input must be a matrix");
  node.setOutput(isEqual(getDiagonals(x), Dim(node.getInt("k", 0)))
                     .cast(node.getElementType("dtype", x.getElementType())));
}

static void importTrilu(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0), k = node.getOptional(1);
  k = k ? k.reshape({}) : b.getScalar(b.ops.getI64Type(), 0);
  auto kind = node.getFlag("upper", true) ? CompareKind::Ge : CompareKind::Le;
  node.setOutput(where(compare(kind, getDiagonals(x), k), x, 0));
}

//===----------------------------------------------------------------------===//
// Shapes
//===----------------------------------------------------------------------===//

static void importShape(Node &node, GraphBuilder &b) {
  Shape shape = node.getInput(0).getShape();
  int64_t rank = std::ssize(shape);
  auto clampAxis = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  int64_t start = clampAxis(node.getInt("start", 0));
  int64_t end = std::max(start, clampAxis(node.getInt("end", rank)));
  b.noteDimensions(shape);
  node.setOutput(b.getSizes(ArrayRef(shape).slice(start, end - start)));
}

static void importSize(Node &node, GraphBuilder &b) {
  Dim size = Dim::product(node.getInput(0).getShape());
  b.noteDimensions(size);
  node.setOutput(b.getSizes(size).reshape({}));
}

/// Refuses a run in which ONNX would copy the input's size for a 0 in `sizes`,
/// and so give an empty tensor another shape. Where that copy could not fit,
/// only the 0 itself makes sense.
static void checkZerosAreLiteral(GraphBuilder &b, ArrayRef<Dim> sizes,
                                 ArrayRef<Dim> input,
                                 ArrayRef<bool> isComputed) {
  Dim copied, product = 1;
  for (auto [axis, size] : llvm::enumerate(sizes)) {
    Dim copy = axis < input.size() && isComputed[axis] && size != input[axis]
                   ? b.ifEqual(size, 0, input[axis], 0)
                   : 0;
    copied = copied + copy;
    product = product * (size == -1 ? 1 : size + copy);
  }
  if (copied == 0)
    return;
  bool infers = llvm::is_contained(sizes, -1);
  b.checkIfReached(
      b.ifEqual(product, 0, infers ? 0 : copied, infers ? copied : 0),
      ShapeConstraint::AtMost, 0,
      "a size that is computed from other shapes is 0, which would "
      "stand for the input's; set allowzero");
}

/// In a target shape, 0 copies the input's size and -1 takes what is left. A
/// size computed from other shapes is taken as it is, since testing it for
/// those two would hide that it equals the sizes it came from.
static void importReshape(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Shape input = x.getShape(),
        sizes = b.readSizes(node.getInput(1), "the shape");
  bool copiesZero = !node.getFlag("allowzero");
  if (!b.require(llvm::count(sizes, -1) <= 1, "the shape has more than one -1"))
    return;
  auto isComputed = [&](const Dim &size) {
    return !size.isConstant() && (!dependsOnData(size) || b.isDimension(size));
  };
  auto replace = [&](const Dim &size, int64_t code, const Dim &meaning) {
    return isComputed(size) ? size : b.ifEqual(size, code, meaning, size);
  };
  auto computed = llvm::map_to_vector(sizes, isComputed);
  Dim others = 1;
  for (auto [axis, size] : llvm::enumerate(sizes)) {
    if (copiesZero && axis < input.size())
      size = replace(size, 0, input[axis]);
    others = others * replace(size, -1, 1);
  }
  if (llvm::is_contained(sizes, -1) &&
      !b.require(others != 0, "-1 is ambiguous beside a size of 0"))
    return;
  if (copiesZero)
    checkZerosAreLiteral(b, sizes, input, computed);
  // Where the quotient remains, the divisor may be 0 when the model runs.
  Dim total = Dim::product(input), rest = Dim::floorDiv(total, others);
  if (others == 0 || rest * others != total)
    rest = Dim::floorDiv(total, Dim::max(others, 1));
  for (Dim &size : sizes)
    size = replace(size, -1, rest);
  node.setOutput(x.reshape(sizes));
}

static void importFlatten(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  int64_t rank = x.getRank(), axis = node.getInt("axis", 1);
  if (axis != rank)
    axis = normalizeAxis(b, axis, rank);
  Shape shape = x.getShape();
  node.setOutput(x.reshape({Dim::product(ArrayRef(shape).take_front(axis)),
                            Dim::product(ArrayRef(shape).drop_front(axis))}));
}

static void importSqueeze(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0), list = node.getList("axes", 13, 1);
  Ints axes;
  if (list)
    axes = normalizeAxes(b, b.readInts(list, "axes"), x.getRank());
  // With no axes every 1 goes, so the rank holds only while no dynamic size is.
  bool takesAll = axes.empty();
  for (auto [axis, size] : llvm::enumerate(x.getShape())) {
    if (takesAll && size == 1)
      axes.push_back(axis);
    else if (takesAll)
      b.check(b.ifEqual(size, 1, 1, 0), Equal, 0,
              "a dynamic size is 1, which changes the rank; give Squeeze axes");
  }
  for (int64_t axis : axes)
    b.check(x.getDim(axis), Equal, 1, "cannot squeeze a dimension of size {0}");
  node.setOutput(x.squeeze(axes));
}

static void importUnsqueeze(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Ints axes = b.readInts(node.getList("axes", 13, 1), "axes");
  axes = normalizeAxes(b, axes, x.getRank() + std::ssize(axes));
  llvm::sort(axes);
  Shape shape = x.getShape();
  for (int64_t axis : axes)
    shape.insert(shape.begin() + axis, 1);
  node.setOutput(x.reshape(shape));
}

static void importExpand(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Shape sizes = b.readSizes(node.getInput(1), "the shape"),
        shape = x.getShape();
  Shape result = b.broadcastShapes(sizes, shape);
  for (auto [size, target] :
       llvm::zip(llvm::reverse(sizes), llvm::reverse(result)))
    b.check(size, EqualOrOne, target, "cannot expand size {1} to {0}");
  node.setOutput(x.broadcast(result));
}

//===----------------------------------------------------------------------===//
// Rearrangements
//===----------------------------------------------------------------------===//

static void importTranspose(Node &node, GraphBuilder &) {
  Tensor x = node.getInput(0);
  Ints reversed = llvm::to_vector(llvm::reverse(llvm::seq(x.getRank())));
  node.setOutput(x.transpose(node.getInts("perm", reversed)));
}

static void importConcat(Node &node, GraphBuilder &) {
  SmallVector<Tensor> inputs = node.getInputs();
  int64_t axis = node.getAxis(std::nullopt, inputs.front().getRank());
  // An empty input adds nothing, and exporters are careless with its shape.
  auto filled = llvm::filter_to_vector(
      inputs, [&](Tensor input) { return input.getDim(axis) != 0; });
  node.setOutput(concat(filled.empty() ? ArrayRef(inputs) : filled, axis));
}

static void importSplit(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0), list = node.getList("split", 13, 1);
  int64_t axis = node.getAxis(0, x.getRank());
  auto count = static_cast<int64_t>(node.getNumOutputs());
  if (!b.require(count > 0 && node.getInt("num_outputs", count) == count,
                 "num_outputs differs from the number of outputs"))
    return;
  Dim total = x.getDim(axis);
  Shape sizes(count, Dim::ceilDiv(total, count));
  if (list)
    sizes = b.readSizes(list, "split");
  else if (node.getOpset() >= 18)
    sizes.back() = total - sizes.front() * (count - 1);
  b.require(
      std::ssize(sizes) == count,
      formatv("split has {0} sizes for {1} outputs", sizes.size(), count));
  Shape offsets(1);
  for (const Dim &size : sizes) {
    Dim end = offsets.back() + size;
    // As the size of a tensor, a long sum comes back as a symbol.
    offsets.push_back(isLongSum(end) ? b.getIota(end).getDim(0) : end);
  }
  b.check(offsets.back(), Equal, total,
          "the parts add up to {0} but the dimension has size {1}");
  for (auto [index, size] : llvm::enumerate(sizes))
    node.setOutput(x.slice(axis, offsets[index], size), index);
}

static void importTile(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Shape repeats = b.readSizes(node.getInput(1), "repeats");
  if (!b.require(std::ssize(repeats) == x.getRank(),
                 "repeats needs one entry for each dimension"))
    return;
  Shape single, repeated, result;
  for (auto [size, times] : llvm::zip_equal(x.getShape(), repeats)) {
    if (times != 1) {
      single.push_back(1);
      repeated.push_back(times);
    }
    single.push_back(size);
    repeated.push_back(size);
    result.push_back(size * times);
  }
  node.setOutput(x.reshape(single).broadcast(repeated).reshape(result));
}

/// Imports DepthToSpace, or its inverse. Each splits the tensor into batch,
/// channel, row, row in block, column and column in block, and reorders those.
static void importBlockShuffle(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  int64_t block = node.getInt("blocksize");
  bool channelsLead = node.getChoice("mode", {"DCR", "CRD"}) == "CRD";
  if (!b.require(x.getRank() == 4, "the input must have 4 dimensions") ||
      !b.require(block > 0 && llvm::isInt<16>(block), "blocksize is invalid"))
    return;
  Ints depthOrder =
      channelsLead ? Ints{0, 1, 3, 5, 2, 4} : Ints{0, 3, 5, 1, 2, 4};
  Dim n = x.getDim(0), c = x.getDim(1), h = x.getDim(2), w = x.getDim(3);
  if (node.getOpType() == "SpaceToDepth") {
    h = Dim::floorDiv(h, block);
    w = Dim::floorDiv(w, block);
    return node.setOutput(x.reshape({n, c, h, block, w, block})
                              .transpose(depthOrder)
                              .merge(1, 3));
  }
  Shape parts{n, Dim::floorDiv(c, block * block), h, block, w, block};
  node.setOutput(x.reshape(applyPermutation(ArrayRef(parts), depthOrder))
                     .transpose(invertPermutationVector(depthOrder))
                     .merge(4, 2)
                     .merge(2, 2));
}

Family getShapeOperators() {
  static constexpr Operator operators[] = {
      {"Concat", 7, importConcat},
      {"Constant", 7, importConstant, "No sparse or string values."},
      {"ConstantOfShape", 9, importConstantOfShape},
      {"DepthToSpace", 7, importBlockShuffle},
      {"Expand", 8, importExpand},
      {"EyeLike", 9, importEyeLike},
      {"Flatten", 7, importFlatten},
      {"Range", 11, importRange},
      {"Reshape", 7, importReshape},
      {"Shape", 7, importShape},
      {"Size", 7, importSize},
      {"SpaceToDepth", 7, importBlockShuffle},
      {"Split", 7, importSplit},
      {"Squeeze", 7, importSqueeze,
       "Without `axes`, a dynamic size that is 1 is an error."},
      {"Tile", 7, importTile},
      {"Transpose", 7, importTranspose},
      {"Trilu", 14, importTrilu},
      {"Unsqueeze", 7, importUnsqueeze},
  };
  return {"Shapes", operators};
}

} // namespace kiln::onnx
