// Moves padding, batch norms and constant arithmetic into the convolution or
// matrix product beside them, until at most one product and one sum follow it.

#include "Quantized.h"
#include "Simplify.h"
#include "kiln/Dialect/Evaluate.h"
#include "kiln/Dialect/TypicalSizes.h"
#include "kiln/Graph/Quantization.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <cfloat>

namespace kiln {

/// Only constants up to this magnitude are reassociated. Adding and subtracting
/// a greater one cancels digits, and may be meant to, as a way of rounding.
constexpr double kMaxReassociated = 4096;
/// A shared weight of more elements is not copied to save one multiplication.
constexpr int64_t kMaxDuplicated = 1 << 22;

template <typename WindowOp>
LogicalResult absorbPad(GraphRewriter &rewriter, WindowOp op) {
  auto pad = op.getInput().template getDefiningOp<PadOp>();
  if (!pad || !pad.getLow().empty() || !pad.getHigh().empty())
    return rewriter.notifyMatchFailure(op, "input is not a static pad");
  if (pad.getValue() != op.getBorderValue())
    return rewriter.notifyMatchFailure(op, "pads with another value");

  SmallVector<int64_t> pads;
  for (ArrayRef<int64_t> side : {pad.getStaticLow(), pad.getStaticHigh()}) {
    if (side.front() != 0 || side[op.getChannelAxis()] != 0)
      return rewriter.notifyMatchFailure(op, "pads the batch or the channels");
    llvm::append_range(
        pads, side.slice(op.getFirstSpatialAxis(), op.getSpatialRank()));
  }
  for (auto [sum, own] : llvm::zip_equal(pads, op.getPads()))
    sum += own;
  rewriter.modifyOpInPlace(op, [&] {
    op.setPads(pads);
    op.getInputMutable().set(pad.getInput());
    op->setLoc(fuseLocations(op, pad));
  });
  return success();
}

template LogicalResult absorbPad(GraphRewriter &, QuantizedConvOp);

static bool isModerate(Value tensor) {
  std::optional<ConstantData> data = getConstantData(tensor);
  return data && getMagnitude(*data) <= kMaxReassociated;
}

/// batch_norm(x)  ->  x * a + b, which the other rewrites can then move.
static LogicalResult expandBatchNorm(GraphRewriter &rewriter, BatchNormOp op) {
  Location loc = op.getLoc();
  Type type = op.getType().getElementType();
  // An epsilon is often too small for 16 bits.
  Type wide = type.isF64() ? type : rewriter.getF32Type();
  Shape perChannel(op.getType().getRank() - 1, 1);
  auto read = [&](Value parameter) {
    perChannel.front() = rewriter.shapes.getDim(parameter, 0);
    return rewriter.emit<CastOp>(
        loc, rewriter.reshape(loc, parameter, perChannel), wide);
  };
  Value scale = read(op.getScale()), bias = read(op.getBias());
  Value mean = read(op.getMean()), variance = read(op.getVariance());
  Value epsilon =
      createScalar(rewriter, loc, wide, op.getEpsilon().convertToDouble());
  Value factor = rewriter.emit<DivOp>(
      loc, scale,
      rewriter.emit<SqrtOp>(loc, rewriter.emit<AddOp>(loc, variance, epsilon)));

  Value x = rewriter.emit<CastOp>(loc, op.getInput(), wide);
  if (Value shift = rewriter.emit<MulOp>(loc, mean, factor); isModerate(shift))
    bias = rewriter.emit<SubOp>(loc, bias, shift);
  else
    x = rewriter.emit<SubOp>(loc, x, mean);
  x = rewriter.emit<AddOp>(loc, rewriter.emit<MulOp>(loc, x, factor), bias);
  return rewriter.replace(op, rewriter.narrow(loc, x, type));
}

namespace {
/// An op of a tensor and a constant that does not widen it.
struct ConstantStep {
  Value input, constant;
};
} // namespace

/// Matches `Op` on f32 or f64, where the op is its input's only user. Narrower
/// floats would lose too much by being rounded in another order.
template <typename Op>
static std::optional<ConstantStep> matchStep(Value result) {
  auto op = result.getDefiningOp<Op>();
  if (!op || !isa<Float32Type, Float64Type>(op.getType().getElementType()))
    return std::nullopt;
  ConstantStep step{op.getLhs(), op.getRhs()};
  if (!std::is_same_v<Op, SubOp> && step.input.getDefiningOp<ConstantOp>())
    std::swap(step.input, step.constant);
  if (!step.constant.getDefiningOp<ConstantOp>() || !step.input.hasOneUse() ||
      step.input.getType() != op.getType())
    return std::nullopt;
  return step;
}

/// Whether `value` is a convolution or matrix product, perhaps scaled.
static bool isProduct(Value value) {
  if (std::optional<ConstantStep> scaled = matchStep<MulOp>(value))
    value = scaled->input;
  return isa_and_present<ConvOp, MatmulOp>(value.getDefiningOp());
}

/// Whether two constants can be combined safely, into one no greater.
static bool canCombine(Value a, Value b) {
  auto covers = [](Value whole, Value part) {
    ArrayRef<int64_t> sizes = getTensorType(whole).getShape();
    return llvm::all_of(
        llvm::enumerate(llvm::reverse(getTensorType(part).getShape())),
        [&](auto entry) {
          auto [depth, size] = entry;
          return size == 1 || (depth < sizes.size() &&
                               sizes.drop_back(depth).back() == size);
        });
  };
  return (covers(a, b) || covers(b, a)) && isModerate(a) && isModerate(b);
}

/// product - c  ->  product + -c
static LogicalResult addNegated(GraphRewriter &rewriter, SubOp op) {
  std::optional<ConstantStep> step = matchStep<SubOp>(op);
  std::optional<ConstantStep> biased =
      step ? matchStep<AddOp>(step->input) : step;
  if (!step || !isProduct(biased ? biased->input : step->input))
    return rewriter.notifyMatchFailure(op, "takes no constant from a product");
  Value negated = rewriter.emit<NegOp>(op.getLoc(), step->constant);
  return rewriter.replace(
      op, rewriter.emit<AddOp>(op.getLoc(), step->input, negated));
}

/// (product + c1) + c2  ->  product + (c1 + c2), and likewise for factors.
template <typename Op>
static LogicalResult mergeSteps(GraphRewriter &rewriter, Op op) {
  std::optional<ConstantStep> outer = matchStep<Op>(op);
  std::optional<ConstantStep> inner =
      outer ? matchStep<Op>(outer->input) : outer;
  if (!inner || !isProduct(inner->input) ||
      !canCombine(inner->constant, outer->constant))
    return rewriter.notifyMatchFailure(
        op, "not two constant steps after a product");
  Location loc = fuseLocations(outer->input.getDefiningOp(), op);
  Value merged = rewriter.emit<Op>(loc, inner->constant, outer->constant);
  return rewriter.replace(op, rewriter.emit<Op>(loc, inner->input, merged));
}

/// (product + c1) * c2  ->  product * c2 + c1 * c2
static LogicalResult distributeScale(GraphRewriter &rewriter, MulOp op) {
  std::optional<ConstantStep> scale = matchStep<MulOp>(op);
  std::optional<ConstantStep> bias =
      scale ? matchStep<AddOp>(scale->input) : scale;
  if (!bias || !isProduct(bias->input) ||
      !canCombine(bias->constant, scale->constant))
    return rewriter.notifyMatchFailure(op, "does not scale a biased product");
  Location loc = scale->input.getLoc();
  Value scaled =
      rewriter.emit<MulOp>(op.getLoc(), bias->input, scale->constant);
  Value shift = rewriter.emit<MulOp>(loc, bias->constant, scale->constant);
  return rewriter.replace(op, rewriter.emit<AddOp>(loc, scaled, shift));
}

/// conv(x, w) * s  ->  conv(x, w * s), and likewise for a matmul, for constants
/// `w` and `s` with one value of `s` for each output channel.
static LogicalResult scaleWeights(GraphRewriter &rewriter, MulOp op) {
  std::optional<ConstantStep> step = matchStep<MulOp>(op);
  Operation *product = step ? step->input.getDefiningOp() : nullptr;
  if (!isa_and_present<ConvOp, MatmulOp>(product))
    return rewriter.notifyMatchFailure(op, "not the only user of a product");
  auto conv = dyn_cast<ConvOp>(product);
  if (!variesOnlyAlong(step->constant, op.getType(),
                       conv ? conv.getChannelAxis()
                            : op.getType().getRank() - 1))
    return rewriter.notifyMatchFailure(op, "scale is not one per channel");

  Value weight = product->getOperand(1);
  int64_t rank = getTensorType(weight).getRank(), axis = conv ? 0 : rank - 1;
  bool isShared = !weight.hasOneUse();
  auto transpose = weight.getDefiningOp<TransposeOp>();
  if (transpose) {
    weight = transpose.getInput();
    axis = transpose.getPermutation()[axis];
    isShared |= !weight.hasOneUse();
  }
  std::optional<ConstantData> data = getConstantData(weight);
  if (!data || (isShared && countStoredElements(weight) > kMaxDuplicated))
    return rewriter.notifyMatchFailure(
        op, "weight is unknown, or large and shared");
  if (!(getMagnitude(*data) * getMagnitude(*getConstantData(step->constant)) <=
        FLT_MAX))
    return rewriter.notifyMatchFailure(op, "the new weight may not be finite");

  Location loc = fuseLocations(product, op);
  Shape perChannel(rank, 1);
  perChannel[axis] = getTensorType(step->constant).getNumElements();
  weight = rewriter.emit<MulOp>(
      loc, weight, rewriter.reshape(loc, step->constant, perChannel));
  if (transpose)
    weight =
        TransposeOp::create(rewriter, loc, weight, transpose.getPermutation());
  Value scaled = rewriter.rebuild(product, {product->getOperand(0), weight});
  scaled.getDefiningOp()->setLoc(loc);
  return rewriter.replace(op, scaled);
}

/// conv(x * gate, w)  ->  matmul(x, gate * w), for a 1x1 convolution and a gate
/// with one value for each image and channel, as in squeeze-and-excitation.
/// Scaling and packing the weights then takes the place of a pass over `x`.
static LogicalResult gateWeights(GraphRewriter &rewriter, ConvOp op) {
  auto mul = op.getInput().getDefiningOp<MulOp>();
  if (!mul || !mul->hasOneUse() || !isPixelwise(op) ||
      !op.getType().getElementType().isF32() ||
      !op.getWeight().getDefiningOp<ConstantOp>() ||
      !op->getDiscardableAttrs().empty())
    return rewriter.notifyMatchFailure(op,
                                       "not a 1x1 convolution of a product");
  if (op->getParentOfType<ModuleOp>()->hasAttr(kQuantizeAttr))
    return rewriter.notifyMatchFailure(op, "the weights are to be quantised");
  Shape image = rewriter.shapes.getShape(mul), perChannel(image.size(), 1);
  perChannel.front() = image.front();
  perChannel.back() = image.back();
  Value x = mul.getLhs(), gate = mul.getRhs();
  if (rewriter.shapes.getShape(x) == perChannel)
    std::swap(x, gate);
  // With no other user, `x` would be scaled on its producer's registers.
  if (rewriter.shapes.getShape(gate) != perChannel ||
      rewriter.shapes.getShape(x) != image || x.hasOneUse())
    return rewriter.notifyMatchFailure(op, "no gate costs a pass of its own");

  constexpr int64_t kMinPixelsPerFilter = 4;
  int64_t pixels =
      getTypicalSize(Dim::product(ArrayRef(image).drop_front().drop_back()));
  int64_t filters = op.getType().getShape().back();
  if (pixels < kMinPixelsPerFilter * std::max<int64_t>(filters, 1))
    return rewriter.notifyMatchFailure(op, "the weights are not much smaller");

  Location loc = mul.getLoc();
  Value matrix = rewriter.transpose(
      loc, rewriter.reshape(loc, op.getWeight(), {filters, image.back()}),
      {1, 0});
  std::swap(perChannel.end()[-2], perChannel.back());
  Value gated = rewriter.emit<MulOp>(
      loc, rewriter.reshape(loc, gate, perChannel), matrix);
  return rewriter.replace(op, rewriter.emit<MatmulOp>(op.getLoc(), x, gated));
}

/// Drops the first and last taps of a pooling's window where they only ever
/// meet its padding, as with a window that is far larger than the image.
static LogicalResult trimWindow(GraphRewriter &rewriter, PoolOp op) {
  SmallVector<int64_t> window(op.getWindow()), pads(op.getPads());
  for (int64_t i : llvm::seq(op.getSpatialRank())) {
    int64_t axis = op.getFirstSpatialAxis() + i, step = op.getDilations()[i];
    int64_t size = op.getInput().getType().getDimSize(axis);
    int64_t results = op.getType().getDimSize(axis);
    if (size <= 0 || results <= 0)
      continue;
    int64_t &low = pads[i], &high = pads[op.getSpatialRank() + i];
    int64_t first = (low - (results - 1) * op.getStrides()[i]) / step;
    int64_t last = window[i] - 1 - (low + size - 1) / step;
    first = std::clamp<int64_t>(first, 0, window[i] - 1);
    last = std::clamp<int64_t>(std::min(last, high / step), 0,
                               window[i] - 1 - first);
    window[i] -= first + last;
    low -= first * step;
    high -= last * step;
  }
  if (ArrayRef(window) == op.getWindow())
    return rewriter.notifyMatchFailure(op, "every tap meets the image");

  Location loc = op.getLoc();
  Type type = op.getType().getElementType();
  bool isMean = op.getKind() == ReduceKind::Mean;
  if (isMean && !isa<Float32Type, Float64Type>(type))
    return rewriter.notifyMatchFailure(op, "the sum might not fit the type");
  Value result = rewriter.emit<PoolOp>(
      loc, isMean ? ReduceKind::Sum : op.getKind(), op.getInput(), window,
      op.getStrides(), op.getDilations(), pads, op.getChannelsLast());
  if (isMean)
    result = rewriter.emit<DivOp>(
        loc, result,
        createScalar(rewriter, loc, type, llvm::product_of(op.getWindow())));
  return rewriter.replace(op, result);
}

/// conv(x, w)  ->  conv(reshape(x), w), where only `w` says how many channels
/// an input of the model has. That they agree is checked by now.
static LogicalResult fixChannels(GraphRewriter &rewriter, ConvOp op) {
  Shape shape = rewriter.shapes.getShape(op.getInput());
  Dim &channels = shape[op.getChannelAxis()];
  Dim expected = rewriter.shapes.getDim(op.getWeight(), 1) * op.getGroups();
  if (!isa<BlockArgument>(op.getInput()) || channels.isConstant() ||
      !expected.isConstant())
    return rewriter.notifyMatchFailure(op, "has nothing to tell its input");
  channels = expected;
  Value input = rewriter.reshape(op.getLoc(), op.getInput(), shape);
  return rewriter.replace(op, rewriter.rebuild(op, {input, op.getWeight()}));
}

void addLayerTransforms(TransformSet &set) {
  set.add(trimWindow, fixChannels, absorbPad<ConvOp>, absorbPad<PoolOp>,
          expandBatchNorm, addNegated, scaleWeights, mergeSteps<AddOp>,
          mergeSteps<MulOp>, distributeScale, gateWeights);
}

} // namespace kiln
