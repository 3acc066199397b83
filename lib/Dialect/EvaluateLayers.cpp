// Evaluates the ops that combine many elements. Each is a few calls of two loop
// nests: one that accumulates a tensor and one that accumulates products.

#include "EvaluateSupport.h"
#include "kiln/Dialect/Ops.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>
#include <vector>

namespace kiln {
using namespace detail;
using Sizes = SmallVector<int64_t>;

namespace {
/// A row-major tensor of widened elements.
template <typename T>
struct Array {
  Sizes shape;
  std::vector<T> values;

  explicit Array(ArrayRef<int64_t> shape, T value = 0)
      : shape(shape), values(llvm::product_of(shape), value) {}
  explicit Array(const ConstantData &data) : Array(data.type.getShape()) {
    widen<T>(data, {0, 1}, values);
  }

  View getView() const { return detail::getView(shape); }

  /// Replaces each element `a` by `function(a, b)`, where `b` is the element of
  /// `other` at its position. Either may be broadcast: if this one is, it
  /// accumulates.
  void update(const Array &other, function_ref<T(T, T)> function) {
    View view = detail::getView(other.shape, shape.size());
    Sizes sizes = shape;
    for (auto [size, extent] :
         llvm::zip(llvm::reverse(sizes), llvm::reverse(other.shape)))
      size = size == 1 ? extent : size;
    update(sizes, getView(), other, view, function);
  }

  void update(ArrayRef<int64_t> sizes, const View &view, const Array &other,
              const View &otherView, function_ref<T(T, T)> function) {
    forEachRun(sizes, {view, otherView},
               [&](ArrayRef<Run> runs, int64_t length) {
                 for (int64_t i = 0; i < length; ++i) {
                   T &element = values[runs[0][i]];
                   element = function(element, other.values[runs[1][i]]);
                 }
               });
  }
};

/// A loop nest over a result and two operands, outermost loop first.
struct Nest {
  Sizes sizes;
  View result, lhs, rhs;

  void add(int64_t size, int64_t resultStride, int64_t lhsStride,
           int64_t rhsStride = 0) {
    sizes.push_back(size);
    result.strides.push_back(resultStride);
    lhs.strides.push_back(lhsStride);
    rhs.strides.push_back(rhsStride);
  }
};
} // namespace

template <typename T>
static void addProducts(const Nest &nest, Array<T> &result, const Array<T> &lhs,
                        const Array<T> &rhs) {
  forEachRun(nest.sizes, {nest.result, nest.lhs, nest.rhs},
             [&](ArrayRef<Run> runs, int64_t length) {
               Run to = runs[0], a = runs[1], b = runs[2];
               for (int64_t i = 0; i < length; ++i)
                 result.values[to[i]] +=
                     Wrapping<T>(lhs.values[a[i]]) * rhs.values[b[i]];
             });
}

/// With `transposed`, `rhs` is `[..., N, K]`.
template <typename T>
static Array<T> multiply(const Array<T> &lhs, const Array<T> &rhs,
                         ArrayRef<int64_t> shape, bool transposed = false) {
  Array<T> result(shape);
  size_t rank = shape.size(), row = rank - 2, column = rank - 1;
  Sizes to = getView(shape).strides, a = getView(lhs.shape, rank).strides,
        b = getView(rhs.shape, rank).strides;
  if (transposed)
    std::swap(b[row], b[column]);
  Nest nest;
  for (size_t axis : llvm::seq(row))
    nest.add(shape[axis], to[axis], a[axis], b[axis]);
  nest.add(shape[row], to[row], a[row], 0);
  nest.add(lhs.shape.back(), 0, a[column], b[row]);
  nest.add(shape[column], to[column], 0, b[column]);
  addProducts(nest, result, lhs, rhs);
  return result;
}

template <typename T>
static T (*getCombiner(ReduceKind kind))(T, T) {
  if (kind == ReduceKind::Max || kind == ReduceKind::Min)
    return kind == ReduceKind::Max ? maximum<T> : minimum<T>;
  if (kind == ReduceKind::Prod)
    return [](T a, T b) -> T { return Wrapping<T>(a) * b; };
  return [](T a, T b) -> T { return Wrapping<T>(a) + b; };
}

template <typename T>
static T getStart(ReduceKind kind, Type elementType) {
  auto scalar =
      DenseElementsAttr::get(RankedTensorType::get({}, elementType),
                             Attribute(getIdentity(kind, elementType)));
  return Array<T>(getConstantData(scalar)).values.front();
}

/// Turns sums of `count` elements into means, if that is the `kind`.
template <typename T>
static void finish(Array<T> &sums, ReduceKind kind, int64_t count) {
  if (kind == ReduceKind::Mean)
    for (T &value : sums.values)
      value /= count;
}

template <typename T>
static Array<T> reduce(const Array<T> &input, ReduceKind kind,
                       ArrayRef<int64_t> axes, T start = 0) {
  Sizes shape = input.shape;
  int64_t count = 1;
  for (int64_t axis : axes)
    count *= std::exchange(shape[axis], 1);
  Array<T> result(shape, start);
  result.update(input, getCombiner<T>(kind));
  finish(result, kind, count);
  return result;
}

template <typename T, typename WindowOp>
static Array<T> padImage(WindowOp op, const Array<T> &image, T border) {
  int64_t rank = op.getSpatialRank(), first = op.getFirstSpatialAxis();
  Sizes shape = image.shape, low(shape.size(), 0);
  for (int64_t i : llvm::seq(rank)) {
    low[first + i] = op.getPads()[i];
    shape[first + i] += op.getPads()[i] + op.getPads()[rank + i];
  }
  Array<T> padded(shape, border);
  View inside = padded.getView();
  inside.offset = linearize(low, inside.strides);
  padded.update(image.shape, inside, image, image.getView(),
                [](T, T value) { return value; });
  return padded;
}

/// Adds the loops over the batch, the window and its positions.
template <typename WindowOp>
static void addWindowLoops(Nest &nest, WindowOp op, ArrayRef<int64_t> window,
                           ArrayRef<int64_t> image, ArrayRef<int64_t> weight) {
  ArrayRef<int64_t> shape = op.getType().getShape();
  Sizes result = getView(shape).strides;
  int64_t first = op.getFirstSpatialAxis();
  nest.add(shape[0], result[0], image[0]);
  for (auto [i, dilation] : llvm::enumerate(op.getDilations()))
    nest.add(window[i], 0, image[first + i] * dilation, weight[i]);
  for (auto [i, stride] : llvm::enumerate(op.getStrides()))
    nest.add(shape[first + i], result[first + i], image[first + i] * stride);
}

template <typename T>
static Array<T> convolve(ConvOp op, Array<T> image, const Array<T> &weight) {
  image = padImage<T>(op, image, 0);
  Array<T> result(op.getType().getShape());
  Sizes in = image.getView().strides, w = weight.getView().strides;
  int64_t inStride = in[op.getChannelAxis()],
          outStride = result.getView().strides[op.getChannelAxis()];
  int64_t filters = weight.shape[0] / op.getGroups(),
          channels = weight.shape[1];
  Nest nest;
  nest.add(op.getGroups(), outStride * filters, inStride * channels,
           w[0] * filters);
  nest.add(filters, outStride, 0, w[0]);
  nest.add(channels, 0, inStride, w[1]);
  addWindowLoops(nest, op, ArrayRef(weight.shape).drop_front(2), in,
                 ArrayRef(w).drop_front(2));
  addProducts(nest, result, image, weight);
  return result;
}

template <typename T>
static Array<T> pool(PoolOp op, Array<T> image) {
  T start = getStart<T>(op.getKind(), op.getType().getElementType());
  image = padImage(op, image, start);
  Array<T> result(op.getType().getShape(), start);
  Sizes in = image.getView().strides;
  int64_t channel = op.getChannelAxis();
  Nest nest;
  nest.add(result.shape[channel], result.getView().strides[channel],
           in[channel]);
  addWindowLoops(nest, op, op.getWindow(), in, Sizes(op.getSpatialRank(), 0));
  result.update(nest.sizes, nest.result, image, nest.lhs,
                getCombiner<T>(op.getKind()));
  finish(result, op.getKind(), llvm::product_of(op.getWindow()));
  return result;
}

using Floats = Array<double>;

static Floats softmax(Floats x, int64_t axis) {
  x.update(reduce<double>(x, ReduceKind::Max, axis, -INFINITY),
           [](double a, double greatest) { return std::exp(a - greatest); });
  x.update(reduce(x, ReduceKind::Sum, axis), std::divides<>());
  return x;
}

static Floats divideByDeviation(Floats x, const Floats &variance,
                                const APFloat &epsilon) {
  x.update(variance, [e = epsilon.convertToDouble()](double a, double v) {
    return a / std::sqrt(v + e);
  });
  return x;
}

template <typename NormOp>
static Floats normalize(NormOp op, Floats x) {
  if constexpr (std::is_same_v<NormOp, LayerNormOp>)
    x.update(reduce(x, ReduceKind::Mean, op.getAxes()), std::minus<>());
  Floats squares = x;
  squares.update(x, std::multiplies<>());
  return divideByDeviation(std::move(x),
                           reduce(squares, ReduceKind::Mean, op.getAxes()),
                           op.getEpsilon());
}

static Floats normalizeBatch(BatchNormOp op, Floats x) {
  auto perChannel = [rank = x.shape.size()](Value parameter) {
    Floats array(*getConstantData(parameter));
    array.shape.resize(rank - 1, 1);
    return array;
  };
  x.update(perChannel(op.getMean()), std::minus<>());
  x = divideByDeviation(std::move(x), perChannel(op.getVariance()),
                        op.getEpsilon());
  x.update(perChannel(op.getScale()), std::multiplies<>());
  x.update(perChannel(op.getBias()), std::plus<>());
  return x;
}

static void maskScores(AttentionOp op, Floats &scores) {
  if (Value mask = op.getMask()) {
    bool isAdded = isa<FloatType>(getTensorType(mask).getElementType());
    scores.update(Floats(*getConstantData(mask)), [&](double score, double m) {
      return isAdded ? score + m : m != 0 ? score : -INFINITY;
    });
  }
  int64_t queries = scores.shape[2], keys = scores.shape[3];
  if (op.getCausal())
    for (int64_t i : llvm::seq(std::ssize(scores.values)))
      if (i % keys > i / keys % queries)
        scores.values[i] = -INFINITY;
}

static Floats attend(AttentionOp op, Floats query, Floats key, Floats value) {
  Sizes shape{query.shape[0], query.shape[1], query.shape[2], key.shape[2]};
  // Each group of query heads becomes one head with more rows.
  query.shape[2] *= query.shape[1] / key.shape[1];
  query.shape[1] = key.shape[1];
  Sizes grouped{query.shape[0], query.shape[1], query.shape[2], key.shape[2]};
  Floats scores = multiply(query, key, grouped, /*transposed=*/true);
  scores.shape = shape;
  scores.update(Floats({}, op.getScale().convertToDouble()),
                std::multiplies<>());
  maskScores(op, scores);

  Floats greatest = reduce<double>(scores, ReduceKind::Max, 3, -INFINITY);
  Floats weights = softmax(std::move(scores), 3);
  weights.update(greatest, [zeroRows = op.getZeroRows()](double w, double top) {
    bool isZero = zeroRows == ZeroRows::NaN
                      ? std::isnan(w)
                      : zeroRows == ZeroRows::Masked && top == -INFINITY;
    return isZero ? 0 : w;
  });
  weights.shape = grouped;
  grouped.back() = value.shape.back();
  return multiply(weights, value, grouped);
}

static Floats computeFloats(Operation *op, ArrayRef<ConstantData> operands) {
  Floats x(operands[0]);
  return llvm::TypeSwitch<Operation *, Floats>(op)
      .Case([&](SoftmaxOp layer) {
        return softmax(std::move(x), layer.getAxis());
      })
      .Case<LayerNormOp, RmsNormOp>(
          [&](auto norm) { return normalize(norm, std::move(x)); })
      .Case(
          [&](BatchNormOp norm) { return normalizeBatch(norm, std::move(x)); })
      .Case([&](AttentionOp attention) {
        return attend(attention, std::move(x), Floats(operands[1]),
                      Floats(operands[2]));
      })
      .DefaultUnreachable("not a layer");
}

template <typename T>
static Array<T> compute(Operation *op, ArrayRef<ConstantData> operands) {
  RankedTensorType type = getTensorType(op->getResult(0));
  auto operand = [&](size_t i) { return Array<T>(operands[i]); };
  if (isa<MatmulOp>(op))
    return multiply(operand(0), operand(1), type.getShape());
  if (auto conv = dyn_cast<ConvOp>(op))
    return convolve(conv, operand(0), operand(1));
  if (auto pooling = dyn_cast<PoolOp>(op))
    return pool(pooling, operand(0));
  if (auto reduction = dyn_cast<ReduceOp>(op))
    return reduce(operand(0), reduction.getKind(), reduction.getAxes(),
                  getStart<T>(reduction.getKind(), type.getElementType()));
  if constexpr (std::is_floating_point_v<T>)
    return computeFloats(op, operands);
  llvm_unreachable("not a layer on integers");
}

namespace {
/// In floating point, since a model's attributes can make these overflow.
struct Effort {
  /// The elements of the largest temporary.
  double scratch = 0;
  /// The terms that make up one element of the result.
  double terms = 1;
};
} // namespace

static double count(ArrayRef<int64_t> sizes) {
  return llvm::product_of(sizes, 1.0);
}

template <typename WindowOp>
static double countPadded(WindowOp op, ArrayRef<int64_t> image) {
  SmallVector<double> sizes(image);
  for (auto [i, pad] : llvm::enumerate(op.getPads()))
    sizes[op.getFirstSpatialAxis() + i % op.getSpatialRank()] += pad;
  return llvm::product_of(sizes);
}

static Effort getEffort(Operation *op, ArrayRef<ConstantData> operands) {
  auto shape = [&](size_t i) { return operands[i].type.getShape(); };
  return llvm::TypeSwitch<Operation *, Effort>(op)
      .Case([&](MatmulOp) { return Effort{.terms = count(shape(0).back())}; })
      .Case([&](ConvOp conv) {
        return Effort{countPadded(conv, shape(0)),
                      count(shape(1).drop_front())};
      })
      .Case([&](PoolOp pool) {
        return Effort{countPadded(pool, shape(0)), count(pool.getWindow())};
      })
      .Case([&](AttentionOp) {
        double keys = count(shape(1)[2]);
        return Effort{count(shape(0).drop_back()) * keys, keys};
      })
      .Default(Effort());
}

/// Padding and windows are attributes, so small tensors can ask for any amount
/// of work. That is left to a kernel, which is far faster, and reports a lack
/// of memory as an error.
static bool isTractable(Operation *op, ArrayRef<ConstantData> operands) {
  constexpr double kSpareElements = 1 << 16, kMaxGrowth = 16,
                   kMaxSteps = 1ULL << 33;
  double results = count(getTensorType(op->getResult(0)).getShape()),
         elements = results;
  for (const ConstantData &operand : operands)
    elements += count(operand.type.getShape());
  Effort effort = getEffort(op, operands);
  return effort.scratch <= kSpareElements + kMaxGrowth * elements &&
         results * effort.terms <= kMaxSteps;
}

FailureOr<ElementsAttr> detail::evaluateLayer(Operation *op,
                                              ArrayRef<ConstantData> operands) {
  if (!isTractable(op, operands))
    return failure();
  RankedTensorType type = getTensorType(op->getResult(0));
  Type element = type.getElementType();
  return getConstantAttr(type, [&](MutableArrayRef<char> bytes) {
    auto store = [&]<typename T>(const Array<T> &result) {
      narrow<T>(result.values, element, bytes.data());
    };
    if (isa<FloatType>(element))
      store(compute<double>(op, operands));
    else if (element.isUnsignedInteger())
      store(compute<uint64_t>(op, operands));
    else
      store(compute<int64_t>(op, operands));
  });
}

} // namespace kiln
