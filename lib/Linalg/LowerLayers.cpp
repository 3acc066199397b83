// Lowers the ops that combine many elements: contractions, pooling, reductions,
// softmax, norms and attention. 16-bit floats accumulate in f32.

#include "LinalgBuilder.h"

#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Rounding.h"
#include "kiln/Target/Properties.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cfloat>
#include <cmath>

namespace kiln {

static Type getComputeType(Value tensor) {
  return getComputeType(getElementTypeOrSelf(tensor));
}

/// The type in which `op` hands on its totals: f32 if its users only widen
/// them.
static Type getTotalsType(Operation *op) {
  Value result = op->getResult(0);
  bool staysWide =
      accumulatesInF32(op) && llvm::all_of(op->getUsers(), [](Operation *user) {
        return isWidening(user) || isa<tensor::DimOp>(user);
      });
  return staysWide ? getComputeType(result) : getElementTypeOrSelf(result);
}

/// Rounds an accumulated tensor to `elementType`.
static Value narrow(LinalgBuilder &b, Value tensor, Type elementType) {
  if (getElementTypeOrSelf(tensor) == elementType)
    return tensor;
  return b.createElementwise(b.getSizes(tensor), elementType, tensor,
                             [](ValueRange x) { return x[0]; });
}

/// The number that an element of a quantised operand stands for, as `type`.
static Value decode(LinalgBuilder &b, Value element, Value tensor, Type type) {
  Type stored = getElementTypeOrSelf(tensor);
  if (!stored.isInteger(1))
    return convert(b, element, stored, type);
  return b.make<arith::SelectOp>(element, b.createConstant(type, 1),
                                 b.createConstant(type, -1));
}

/// result[indices] = the sum of lhs * rhs over the other loops.
static Value contract(LinalgBuilder &b, ArrayRef<OpFoldResult> sizes,
                      Type elementType, int64_t numLoops,
                      ArrayRef<AffineExpr> indices, const Access &lhs,
                      const Access &rhs) {
  Type type = getComputeType(elementType);
  return b.createReduction(ReduceKind::Sum, sizes, type, numLoops, indices,
                           {lhs, rhs}, [&](ValueRange x) {
                             Value left = decode(b, x[0], lhs.tensor, type);
                             return combine(b, ReduceKind::Prod, type, left,
                                            decode(b, x[1], rhs.tensor, type));
                           });
}

/// Reduces `term` of each element along `axes`, which stay with size 1.
static Value reduce(LinalgBuilder &b, ReduceKind kind, Value input,
                    ArrayRef<int64_t> axes,
                    function_ref<Value(Value)> term = nullptr) {
  Sizes sizes = b.getSizes(input);
  Indices loops = b.getLoops(std::ssize(sizes)), indices = loops;
  for (int64_t axis : axes) {
    sizes[axis] = b.getIndexAttr(1);
    indices[axis] = b.getAffineConstantExpr(0);
  }
  return b.createReduction(
      kind, sizes, getComputeType(input), std::ssize(loops), indices,
      Access{input, loops},
      [&](ValueRange x) { return term ? term(b.widen(x[0])) : b.widen(x[0]); });
}

static Dim countElements(LinalgBuilder &b, Value tensor,
                         ArrayRef<int64_t> axes) {
  Shape shape = b.getShape(tensor);
  Dim count = 1;
  for (int64_t axis : axes)
    count = count * shape[axis];
  return count;
}

/// Divides each of `sums` by `count`, and applies `finish`.
static Value average(LinalgBuilder &b, Value sums, const Dim &count,
                     Type elementType,
                     function_ref<Value(Value)> finish = nullptr) {
  Value dynamicCount = count.isConstant() ? Value() : b.materialize(count);
  return b.createElementwise(
      b.getSizes(sums), elementType, sums, [&](ValueRange x) {
        Type type = x[0].getType();
        Value divisor =
            dynamicCount ? b.make<arith::SIToFPOp>(
                               type, b.make<arith::IndexCastOp>(b.getI64Type(),
                                                                dynamicCount))
                         : b.createConstant(type, *count.getConstant());
        Value mean = b.make<arith::DivFOp>(x[0], divisor);
        return finish ? finish(mean) : mean;
      });
}

static Value invert(LinalgBuilder &b, Value x) {
  return b.make<arith::DivFOp>(b.createConstant(x.getType(), 1), x);
}

/// sqrt(variance + epsilon)
static Value getDeviation(LinalgBuilder &b, Value variance,
                          const APFloat &epsilon) {
  Value floor = b.createConstant(variance.getType(), epsilon.convertToDouble());
  return b.make<math::SqrtOp>(b.make<arith::AddFOp>(variance, floor));
}

/// `tensor` times `factors`, which broadcast to it.
static Value scale(LinalgBuilder &b, Value tensor, Value factors,
                   Type elementType) {
  return b.createElementwise(
      b.getSizes(tensor), elementType, {tensor, factors},
      [&](ValueRange x) { return b.make<arith::MulFOp>(b.widen(x[0]), x[1]); });
}

//===----------------------------------------------------------------------===//
// Contractions and windows
//===----------------------------------------------------------------------===//

template <typename Matmul>
static Value lowerMatmul(LinalgBuilder &b, Matmul op) {
  Type elementType = getTotalsType(op);
  Sizes sizes = b.getSizes(op);
  int64_t rank = std::ssize(sizes);
  Indices loops = b.getLoops(rank + 1);
  AffineExpr m = loops[rank - 2], n = loops[rank - 1], k = loops[rank];
  auto access = [&](Value operand, AffineExpr row, AffineExpr column) {
    Access result = b.broadcast(operand, ArrayRef(loops).drop_back(), sizes);
    result.indices.end()[-2] = row;
    result.indices.back() = column;
    return result;
  };
  Value product =
      contract(b, sizes, elementType, rank + 1, ArrayRef(loops).drop_back(),
               access(op.getLhs(), m, k), access(op.getRhs(), k, n));
  return narrow(b, product, elementType);
}

static Value lower(LinalgBuilder &b, GroupedMatmulOp op) {
  Sizes sizes = b.getSizes(op);
  int64_t rank = std::ssize(sizes);
  Indices loops = b.getLoops(rank + 2);
  AffineExpr n = loops[rank - 1], group = loops[rank], k = loops[rank + 1];
  AffineExpr first = b.getAffineConstantExpr(0);
  auto onLeft = [&](AffineExpr element) {
    Indices indices(ArrayRef(loops).take_front(rank - 1));
    indices.append({group, element});
    return indices;
  };
  SmallVector<Access, 0> inputs{{op.getLhs(), onLeft(k)},
                                {op.getRhs(), {group, k, n}}};
  if (op.getLhsScale())
    inputs.push_back({op.getLhsScale(), onLeft(first)});
  for (Value parameter : {Value(op.getRhsZero()), Value(op.getRhsScale())})
    if (parameter)
      inputs.push_back({parameter, {group, first, n}});

  Type type = b.getF32Type();
  return b.createReduction(
      ReduceKind::Sum, sizes, type, rank + 2, ArrayRef(loops).take_front(rank),
      inputs, [&](ValueRange x) {
        size_t index = 0;
        auto next = [&] {
          Value element = decode(b, x[index], inputs[index].tensor, type);
          ++index;
          return b.toElement(element, type);
        };
        Value lhs = next(), rhs = next();
        if (op.getLhsScale())
          lhs = b.make<arith::MulFOp>(lhs, next());
        if (op.getRhsZero())
          rhs = b.make<arith::SubFOp>(rhs, next());
        if (op.getRhsScale())
          rhs = b.make<arith::MulFOp>(rhs, next());
        return b.make<arith::MulFOp>(lhs, rhs);
      });
}

/// The input of a convolution or pooling, with its border of `value`.
template <typename WindowOp>
static Value padInput(LinalgBuilder &b, WindowOp op, TypedAttr value) {
  Value input = op.getInput();
  if (llvm::all_of(op.getPads(), [](int64_t pad) { return pad == 0; }))
    return input;
  Shape shape = b.getShape(input), low(shape.size()), high(shape.size());
  for (int64_t i : llvm::seq(op.getSpatialRank())) {
    int64_t axis = op.getFirstSpatialAxis() + i;
    low[axis] = op.getPads()[i];
    high[axis] = op.getPads()[op.getSpatialRank() + i];
    shape[axis] = shape[axis] + low[axis] + high[axis];
  }
  return b.createPad(input, low, high, materialize(b, b.getLoc(), shape),
                     value);
}

/// The padded input's indices at a `position` of the result and of the window.
template <typename WindowOp>
static Indices slide(WindowOp op, Indices position,
                     ArrayRef<AffineExpr> window) {
  for (auto [i, offset] : llvm::enumerate(window)) {
    AffineExpr &index = position[op.getFirstSpatialAxis() + i];
    index = index * op.getStrides()[i] + offset * op.getDilations()[i];
  }
  return position;
}

/// Merges the group and filter dimensions that `op` was computed with.
template <typename Conv>
static Value mergeGroups(LinalgBuilder &b, Conv op, Value grouped) {
  if (!isInKernel(op))
    return b.make<ReshapeOp>(grouped, b.getSizes(op));
  SmallVector<ReassociationIndices> merged(op.getType().getRank());
  for (int64_t axis : llvm::seq(op.getType().getRank() + 1))
    merged[axis > op.getChannelAxis() ? axis - 1 : axis].push_back(axis);
  return b.make<tensor::CollapseShapeOp>(grouped, merged);
}

/// Whether several groups of `op` fit in one of the target's vectors, or one
/// that is too narrow to use an element of the input for two.
static bool hasNarrowGroups(Operation *op, int64_t filters, int64_t channels) {
  constexpr int64_t kWidestGroup = 8;
  auto conv = dyn_cast<ConvOp>(op);
  if (!conv || !conv.getChannelsLast() || conv.getGroups() == 1 ||
      filters != channels || !llvm::isPowerOf2_64(filters) ||
      filters > kWidestGroup || !isInKernel(op) ||
      ShapedType::isDynamic(conv.getInput().getType().getShape().back()))
    return false;
  FailureOr<TargetProperties> target = getTargetProperties(op);
  return succeeded(target) &&
         filters * getByteWidth(getComputeType(conv.getInput())) <=
             target->vectorBytes;
}

template <typename Conv>
static Value lowerConv(LinalgBuilder &b, Conv op) {
  Type elementType = getTotalsType(op);
  auto groups = static_cast<int64_t>(op.getGroups());
  ArrayRef<int64_t> weightShape = getTensorType(op.getWeight()).getShape();
  int64_t filters = weightShape[0] / groups, channels = weightShape[1];
  bool isDepthwise = groups > 1 && filters == 1 && channels == 1;
  bool splitsChannel =
      groups > 1 && !isDepthwise && !hasNarrowGroups(op, filters, channels);
  int64_t channelAxis = op.getChannelAxis();

  Sizes sizes = b.getSizes(op);
  if (splitsChannel) {
    sizes[channelAxis] = b.getIndexAttr(filters);
    sizes.insert(sizes.begin() + channelAxis, b.getIndexAttr(groups));
  }
  Indices loops =
      b.getLoops(std::ssize(sizes) + op.getSpatialRank() + !isDepthwise);
  ArrayRef<AffineExpr> parallel = ArrayRef(loops).take_front(sizes.size());
  ArrayRef<AffineExpr> window =
      ArrayRef(loops).slice(sizes.size(), op.getSpatialRank());

  Indices position(parallel), weight{parallel[channelAxis], loops.back()};
  llvm::append_range(weight, window);
  if (isDepthwise) {
    weight[1] = b.getAffineConstantExpr(0);
  } else if (splitsChannel) {
    AffineExpr group = parallel[channelAxis];
    weight[0] = group * filters + parallel[channelAxis + 1];
    position.erase(position.begin() + channelAxis);
    position[channelAxis] = group * channels + loops.back();
  } else if (groups > 1) {
    position[channelAxis] =
        parallel[channelAxis].floorDiv(channels) * channels + loops.back();
  } else {
    position[channelAxis] = loops.back();
  }

  Value input = padInput(b, op, op.getBorderValue());
  Value sums =
      contract(b, sizes, elementType, std::ssize(loops), parallel,
               {input, slide(op, position, window)}, {op.getWeight(), weight});
  Value result = narrow(b, sums, elementType);
  return splitsChannel ? mergeGroups(b, op, result) : result;
}

static Value lower(LinalgBuilder &b, PoolOp op) {
  Type elementType = getTotalsType(op);
  Sizes sizes = b.getSizes(op);
  Indices loops = b.getLoops(std::ssize(sizes) + op.getSpatialRank());
  Indices position(ArrayRef(loops).take_front(sizes.size()));
  Indices window(ArrayRef(loops).drop_front(sizes.size()));

  Value input = padInput(b, op, op.getBorderValue());
  // Never read: it only bounds the window's loops.
  Value extent = b.make<tensor::EmptyOp>(op.getWindow(), elementType);
  Value result = b.createReduction(
      op.getKind(), sizes, getComputeType(elementType), std::ssize(loops),
      position, {{input, slide(op, position, window)}, {extent, window}},
      [&](ValueRange x) { return b.widen(x[0]); });
  if (op.getKind() != ReduceKind::Mean)
    return narrow(b, result, elementType);
  return average(b, result, Dim::product(Shape(op.getWindow())), elementType);
}

//===----------------------------------------------------------------------===//
// Reductions and norms
//===----------------------------------------------------------------------===//

static Value lower(LinalgBuilder &b, ReduceOp op) {
  Type elementType = op.getType().getElementType();
  Value result = reduce(b, op.getKind(), op.getInput(), op.getAxes());
  if (op.getKind() != ReduceKind::Mean)
    return narrow(b, result, elementType);
  return average(b, result, countElements(b, op.getInput(), op.getAxes()),
                 elementType);
}

namespace {
/// A softmax before its division.
struct Exponentials {
  Value maxima, values, sums;
};
} // namespace

static Exponentials exponentiate(LinalgBuilder &b, Value input, int64_t axis) {
  Value maxima = reduce(b, ReduceKind::Max, input, axis);
  Value values = b.createElementwise(
      b.getSizes(input), getComputeType(input), {input, maxima},
      [&](ValueRange x) {
        return b.make<math::ExpOp>(b.make<arith::SubFOp>(b.widen(x[0]), x[1]));
      });
  return {maxima, values, reduce(b, ReduceKind::Sum, values, axis)};
}

static Value lower(LinalgBuilder &b, SoftmaxOp op) {
  auto [maxima, values, sums] =
      exponentiate(b, op.getInput(), static_cast<int64_t>(op.getAxis()));
  Value factors =
      b.createElementwise(b.getSizes(sums), getComputeType(sums), sums,
                          [&](ValueRange x) { return invert(b, x[0]); });
  return scale(b, values, factors, op.getType().getElementType());
}

/// input / sqrt(mean(input^2) + epsilon)
template <typename NormOp>
static Value normalize(LinalgBuilder &b, NormOp op, Value input) {
  Value squares = reduce(b, ReduceKind::Sum, input, op.getAxes(),
                         [&](Value x) { return b.make<arith::MulFOp>(x, x); });
  Value factors =
      average(b, squares, countElements(b, input, op.getAxes()),
              getComputeType(input), [&](Value mean) {
                return invert(b, getDeviation(b, mean, op.getEpsilon()));
              });
  return scale(b, input, factors, op.getType().getElementType());
}

static Value lower(LinalgBuilder &b, RmsNormOp op) {
  return normalize(b, op, op.getInput());
}

static Value lower(LinalgBuilder &b, LayerNormOp op) {
  Value input = op.getInput();
  Type type = getComputeType(input);
  Value sums = reduce(b, ReduceKind::Sum, input, op.getAxes());
  Value means = average(b, sums, countElements(b, input, op.getAxes()), type);
  Value centred = b.createElementwise(
      b.getSizes(input), type, {input, means},
      [&](ValueRange x) { return b.make<arith::SubFOp>(b.widen(x[0]), x[1]); });
  return normalize(b, op, centred);
}

static Value lower(LinalgBuilder &b, BatchNormOp op) {
  Sizes sizes = b.getSizes(op);
  Indices loops = b.getLoops(std::ssize(sizes)), channel{loops[1]};
  Value factors = b.createElementwise(
      sizes[1], getComputeType(op.getInput()),
      {op.getScale(), op.getVariance()}, [&](ValueRange x) {
        Value deviation = getDeviation(b, b.widen(x[1]), op.getEpsilon());
        return b.make<arith::DivFOp>(b.widen(x[0]), deviation);
      });
  return b.createMap(sizes, op.getType().getElementType(),
                     {{op.getInput(), loops},
                      {op.getMean(), channel},
                      {factors, channel},
                      {op.getBias(), channel}},
                     [&](ValueRange elements) {
                       auto x = llvm::map_to_vector(
                           elements, [&](Value v) { return b.widen(v); });
                       Value centred = b.make<arith::SubFOp>(x[0], x[1]);
                       Value scaled = b.make<arith::MulFOp>(centred, x[2]);
                       return b.make<arith::AddFOp>(scaled, x[3]);
                     });
}

//===----------------------------------------------------------------------===//
// Attention
//===----------------------------------------------------------------------===//

/// Scales the products of queries and keys, and hides what must not be seen.
static Value maskScores(LinalgBuilder &b, AttentionOp op, Value products) {
  SmallVector<Value> inputs{products};
  if (op.getMask())
    inputs.push_back(op.getMask());
  Type type = getComputeType(products);
  return b.createElementwise(
      b.getSizes(products), type, inputs, [&](ValueRange x) {
        Value score = b.make<arith::MulFOp>(
            x[0], b.createConstant(type, op.getScale().convertToDouble()));
        auto showIf = [&](Value visible) {
          score = b.make<arith::SelectOp>(visible, score,
                                          b.createConstant(type, -INFINITY));
        };
        if (op.getMask() && x[1].getType().isInteger(1))
          showIf(x[1]);
        else if (op.getMask())
          score = b.make<arith::AddFOp>(score, b.widen(x[1]));
        if (op.getCausal()) {
          SmallVector<Value> indices = b.createLoopIndices(4);
          showIf(b.make<arith::CmpIOp>(arith::CmpIPredicate::sle, indices[3],
                                       indices[2]));
        }
        return score;
      });
}

/// Divides a weighted sum of values by the sum of its weights.
static Value finishRow(LinalgBuilder &b, ZeroRows zeroRows, Value weighted,
                       Value maximum, Value sum) {
  using enum arith::CmpFPredicate;
  Value result = b.make<arith::DivFOp>(weighted, sum);
  if (zeroRows == ZeroRows::None)
    return result;
  Type type = result.getType();
  Value isZero =
      b.make<arith::CmpFOp>(OEQ, maximum, b.createConstant(type, -INFINITY));
  if (zeroRows == ZeroRows::NaN)
    isZero = b.make<arith::OrIOp>(isZero, b.make<arith::CmpFOp>(UNO, sum, sum));
  return b.make<arith::SelectOp>(isZero, b.createConstant(type, 0), result);
}

static Value lower(LinalgBuilder &b, AttentionOp op) {
  Indices loops = b.getLoops(5);
  AffineExpr batch = loops[0], head = loops[1], m = loops[2], n = loops[3],
             k = loops[4];
  ArrayRef<AffineExpr> parallel = ArrayRef(loops).drop_back();
  int64_t heads = getTensorType(op.getQuery()).getDimSize(1);
  int64_t groups = getTensorType(op.getKey()).getDimSize(1);
  AffineExpr group =
      heads > 0 && groups > 0 ? head.floorDiv(heads / groups) : head;

  Sizes sizes = b.getSizes(op), scoreSizes = sizes;
  scoreSizes[3] = b.getSizes(op.getKey())[2];
  Value products = contract(b, scoreSizes, op.getType().getElementType(), 5,
                            parallel, {op.getQuery(), {batch, head, m, k}},
                            {op.getKey(), {batch, group, n, k}});
  auto [maxima, weights, sums] =
      exponentiate(b, maskScores(b, op, products), /*axis=*/3);
  Value weighted = contract(b, sizes, op.getType().getElementType(), 5,
                            parallel, {weights, {batch, head, m, k}},
                            {op.getValue(), {batch, group, k, n}});
  return b.createElementwise(sizes, op.getType().getElementType(),
                             {weighted, maxima, sums}, [&](ValueRange x) {
                               return finishRow(b, op.getZeroRows(), x[0], x[1],
                                                x[2]);
                             });
}

static Value lower(LinalgBuilder &b, MergeAttentionOp op) {
  Indices loops = b.getLoops(4);
  AffineExpr token = loops[0], head = loops[1], feature = loops[2],
             part = loops[3], first = b.getAffineConstantExpr(0);
  ArrayRef<AffineExpr> parallel = ArrayRef(loops).drop_back();
  Type type = b.getF32Type();
  Sizes sizes = b.getSizes(op);
  AffineExpr last = b.getAffineConstantExpr(op.getType().getDimSize(2));

  // With the lowest number for -inf, parts that all have no key add up to 0.
  Value logSums = b.createMap(
      {sizes[0], sizes[1], b.getIndexAttr(1), b.getSizes(op.getInput())[2]},
      type, Access{op.getInput(), {token, head, part, last}},
      [&](ValueRange x) {
        return b.make<arith::MaximumFOp>(x[0],
                                         b.createConstant(type, -FLT_MAX));
      });
  auto [maxima, weights, sums] = exponentiate(b, logSums, /*axis=*/3);
  Value weighted = b.createReduction(
      ReduceKind::Sum, sizes, type, 4, parallel,
      Access{weights, {token, head, first, part}}, [&](ValueRange x) {
        SmallVector<Value> at = b.createLoopIndices(4);
        std::swap(at[2], at[3]);
        return b.make<arith::MulFOp>(x[0], b.createExtract(op.getInput(), at));
      });
  return b.createMap(
      sizes, type,
      {{weighted, {token, head, feature}}, {sums, {token, head, first, first}}},
      [&](ValueRange x) { return b.make<arith::DivFOp>(x[0], x[1]); });
}

Value lowerLayerOp(LinalgBuilder &b, Operation *op) {
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case<MatmulOp, QuantizedMatmulOp>(
          [&](auto matmul) { return lowerMatmul(b, matmul); })
      .Case<ConvOp, QuantizedConvOp>(
          [&](auto conv) { return lowerConv(b, conv); })
      .Case<GroupedMatmulOp, PoolOp, ReduceOp, SoftmaxOp, RmsNormOp,
            LayerNormOp, BatchNormOp, AttentionOp, MergeAttentionOp>(
          [&](auto layer) { return lower(b, layer); })
      .Default(Value());
}

} // namespace kiln
