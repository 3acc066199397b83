// Turns products with dequantised weights into contractions of narrow numbers,
// followed by the few pointwise ops that give their sums a meaning.

#include "Quantized.h"
#include "Weights.h"
#include "kiln/Dialect/Evaluate.h"
#include "kiln/Dialect/Quantization.h"
#include "kiln/Graph/Passes.h"
#include "kiln/Target/Properties.h"

#include "mlir/IR/TypeUtilities.h"

#include <bit>
#include <cfloat>
#include <cmath>

namespace kiln {
#define GEN_PASS_DEF_NARROWCONTRACTIONSPASS
#include "kiln/Graph/Passes.h.inc"

/// Kernels take groups in steps of the first, and 16-bit activations cannot
/// overflow a group of the second.
constexpr int64_t kGroupStep = 8, kMaxGroup = 256;
/// The activations that share a scale where the weights have no groups.
constexpr int64_t kActivationGroup = 32;
/// Floats meet the weights' integers before their scales. Divided by this, they
/// cannot overflow on the way.
constexpr double kHeadroom = 0x1p16;

namespace {
/// `levels * scale` stands for a tensor of floats.
struct Rounded {
  Value levels, scale;
};

/// Rewrites one matmul or convolution.
class Narrower {
public:
  Narrower(GraphRewriter &rewriter, Operation *product, NarrowWeight weight,
           const TargetProperties &target, Type decodedType)
      : rewriter(rewriter), product(product), last(product),
        conv(dyn_cast<ConvOp>(product)), weight(weight), target(target),
        decodedType(decodedType), loc(product->getLoc()),
        type(getTensorType(product->getResult(0))), f32(rewriter.getF32Type()),
        i32(rewriter.getI32Type()) {}

  LogicalResult run();

private:
  template <typename Op, typename... Args>
  Value emit(Args &&...args) {
    return rewriter.emit<Op>(loc, std::forward<Args>(args)...);
  }
  Value scalar(Type element, double value) {
    return createScalar(rewriter, loc, element, value);
  }
  Value convert(Value x, Type to) {
    return getElementTypeOrSelf(x) == to ? x : emit<CastOp>(x, to);
  }
  Value scaleBy(Value x, Value factor) {
    return getSplatValue(factor) == 1 ? x : emit<MulOp>(x, factor);
  }
  int64_t getChannelAxis() {
    return conv ? conv.getChannelAxis() : type.getRank() - 1;
  }
  bool allows(StringRef rounding) const {
    auto allowed = weight.op->getAttrOfType<StringAttr>(kActivationsAttr);
    return allowed && allowed == rounding;
  }

  bool allowsRounding() const { return weight.op->hasAttr(kActivationsAttr); }

  Value alongChannels(Value parameter);
  template <typename Op>
  Value findStep();
  Value contract(Value x, int64_t border = 0);
  Value padDepth(Value x, int64_t axis, int64_t depth);
  Rounded roundRows(Value x, ArrayRef<int64_t> axes, Type to, double limit);
  Rounded keepFloats(Value x);
  Rounded roundInput(Value x);
  bool isPerRow(Value parameter);
  template <typename Op>
  Value takeFactor(Value scale);
  Value takeIntegerBias(Value scale);
  Value multiplyLevels(DequantizeOp input);
  Value multiplyGroups(int64_t size);
  bool widensFloatsInRegisters();
  Value multiplyFloats();

  GraphRewriter &rewriter;
  /// `last` is the product, or the last op after it that is accounted for.
  Operation *product, *last;
  ConvOp conv;
  NarrowWeight weight;
  const TargetProperties &target;
  /// The type in which float activations are multiplied, if the target decodes
  /// weights to floats.
  Type decodedType;
  Location loc;
  RankedTensorType type;
  Type f32, i32;
  CentredWeight centred{};
};
} // namespace

/// Shapes one value, or one for each channel, to broadcast to the result.
Value Narrower::alongChannels(Value parameter) {
  if (isUniform(parameter))
    return rewriter.reshape(loc, parameter, {});
  Shape shape(type.getRank() - getChannelAxis(), 1);
  shape.front() = getTensorType(parameter).getNumElements();
  return rewriter.reshape(loc, parameter, shape);
}

/// The constant for each channel with which an `Op` is all that follows `last`.
template <typename Op>
Value Narrower::findStep() {
  auto op = last->hasOneUse() ? dyn_cast<Op>(*last->user_begin()) : nullptr;
  if (!op || op.getType() != type ||
      (isa<DivOp>(*op) && op.getLhs() != last->getResult(0)))
    return {};
  Value other = op->getOperand(op.getLhs() == last->getResult(0) ? 1 : 0);
  auto constant = other.getDefiningOp<ConstantOp>();
  if (!constant || !variesOnlyAlong(other, type, getChannelAxis()))
    return {};
  return alongChannels(ConstantOp::create(rewriter, loc, constant.getValue()));
}

Value Narrower::contract(Value x, int64_t border) {
  Value sums = conv ? emit<QuantizedConvOp>(x, weight.levels, conv.getStrides(),
                                            conv.getDilations(), conv.getPads(),
                                            conv.getGroups(),
                                            conv.getChannelsLast(), border)
                    : emit<QuantizedMatmulOp>(x, weight.levels);
  sums.getDefiningOp()->setDiscardableAttrs(
      product->getDiscardableAttrDictionary());
  if (conv)
    (void)absorbPad(rewriter, sums.getDefiningOp<QuantizedConvOp>());
  return sums;
}

//===----------------------------------------------------------------------===//
// Inputs that are quantised already
//===----------------------------------------------------------------------===//

/// Whether a parameter of the input is the same for all terms of a sum.
bool Narrower::isPerRow(Value parameter) {
  return isUniform(parameter) ||
         (!conv && getTensorType(parameter).getShape().back() == 1);
}

/// `scale` with any `Op` that follows applied to it.
template <typename Op>
Value Narrower::takeFactor(Value scale) {
  Value factor = isConstantTensor(scale) ? findStep<Op>() : Value();
  if (!factor)
    return scale;
  last = *last->user_begin();
  return emit<Op>(scale, convert(factor, getElementTypeOrSelf(scale)));
}

/// The bias in units of `scale`, if it is whole in those, as it is in a file.
/// It then costs nothing beside the zero point's correction, and is exact.
Value Narrower::takeIntegerBias(Value scale) {
  Value bias = isConstantTensor(scale) ? findStep<AddOp>() : Value();
  if (!bias)
    return {};
  if (!type.getElementType().isInteger()) {
    Value units = emit<DivOp>(convert(bias, f32), scale);
    bias = emit<MathOp>(MathKind::Round, units);
    Value slack = emit<MulOp>(emit<AbsOp>(units), scalar(f32, 4 * FLT_EPSILON));
    Value isOff = emit<CompareOp>(CompareKind::Gt,
                                  emit<AbsOp>(emit<SubOp>(units, bias)), slack);
    double room = INT32_MAX - 255.0 * static_cast<double>(centred.gain);
    if (getMagnitude(*getConstantData(isOff)) != 0 ||
        getMagnitude(*getConstantData(units)) >= room)
      return {};
  } else if (getSplatValue(scale) != 1) {
    return {};
  }
  last = *last->user_begin();
  return convert(bias, i32);
}

/// sum((x - z) * w) = sum(x * w) - z * sum(w), if `x` is padded with `z`.
Value Narrower::multiplyLevels(DequantizeOp input) {
  Value x = input.getInput(), zero = input.getZero(), offset;
  std::optional<double> border = zero ? getSplatValue(zero) : 0;
  bool isPadded = conv && llvm::any_of(conv.getPads(), llvm::identity());
  if (!isPerRow(zero) || (isPadded && !border)) {
    Type i16 = rewriter.getI16Type();
    x = emit<SubOp>(convert(x, i16), convert(zero, i16));
    border = 0;
  } else if (border != 0) {
    auto sums = cast<ElementsAttr>(rewriter.getI32TensorAttr(centred.sums));
    offset =
        alongChannels(emit<NegOp>(ConstantOp::create(rewriter, loc, sums)));
    offset = emit<MulOp>(convert(zero, i32), offset);
  }

  Type real = type.getElementType().isInteger() ? i32 : f32;
  Value scale = scaleBy(convert(input.getScale(), real),
                        convert(alongChannels(weight.scale), real));
  // A batch norm that was trained with its convolution leaves these two.
  if (real == f32)
    scale = takeFactor<DivOp>(scale);
  scale = takeFactor<MulOp>(scale);
  if (Value bias = takeIntegerBias(scale))
    offset = offset ? emit<AddOp>(offset, bias) : bias;
  Value sums = contract(x, static_cast<int64_t>(border.value_or(0)));
  if (offset && getSplatValue(offset) != 0)
    sums = emit<AddOp>(sums, offset);
  return scaleBy(convert(sums, real), scale);
}

//===----------------------------------------------------------------------===//
// Inputs that are quantised on the fly
//===----------------------------------------------------------------------===//

/// Takes the greatest magnitude along `axes` to `limit`. A NaN or an infinity
/// reaches the scale, and through it every result of its row.
Rounded Narrower::roundRows(Value x, ArrayRef<int64_t> axes, Type to,
                            double limit) {
  x = convert(x, f32);
  Value peak = emit<ReduceOp>(ReduceKind::Max, emit<AbsOp>(x), axes);
  Value scale = emit<MulOp>(peak, scalar(f32, 1 / limit));
  scale = emit<MaxOp>(scale, scalar(f32, FLT_MIN));
  return {emit<QuantizeOp>(x, scale, Value(), to), scale};
}

/// Loses no digit: the scale is a power of two. A model that was quantised on
/// request goes without, and saves a GPU the kernel.
Rounded Narrower::keepFloats(Value x) {
  Type element = decodedType ? decodedType : f32;
  double room = element.isF16() || allowsRounding() ? 1 : kHeadroom;
  return {scaleBy(convert(x, element), scalar(element, 1 / room)),
          scalar(f32, room)};
}

static bool isRectified(Value x) {
  if (auto pool = x.getDefiningOp<PoolOp>())
    return isRectified(pool.getInput());
  return x.getDefiningOp<ReluOp>();
}

/// Rounds each row, or image, as far as the weight allows.
Rounded Narrower::roundInput(Value x) {
  int64_t rank = getTensorType(x).getRank();
  auto axes = llvm::to_vector(llvm::seq(conv ? 1 : rank - 1, rank));
  Type levelType = getElementTypeOrSelf(weight.levels);
  Type i8 = rewriter.getI8Type();
  if (auto narrow = dyn_cast<FloatType>(levelType); narrow && allowsRounding())
    return roundRows(
        x, axes, narrow,
        APFloat::getLargest(narrow.getFloatSemantics()).convertToDouble());

  if (allows(kSigns)) {
    x = convert(x, f32);
    Value signs = emit<CompareOp>(CompareKind::Ge, x, scalar(f32, 0));
    if (conv || decodedType)
      signs = emit<SelectOp>(signs, scalar(i8, 1), scalar(i8, -1));
    else
      weight.levels =
          emit<CompareOp>(CompareKind::Gt, weight.levels, scalar(levelType, 0));
    return {signs, emit<ReduceOp>(ReduceKind::Mean, emit<AbsOp>(x), axes)};
  }
  if (!allowsRounding() || (decodedType && !allows(kBytesByRow)))
    return keepFloats(x);

  // No sum may overflow. Few limits occur, so that layers share their kernels.
  uint64_t room = INT32_MAX / std::max<int64_t>(centred.gain, 1);
  auto limit = [&](uint64_t most) {
    return std::clamp<uint64_t>(std::bit_floor(room + 1) - 1, 1, most);
  };
  if (!allows(kBytesByRow))
    return roundRows(x, axes, rewriter.getI16Type(), limit(INT16_MAX));
  if (conv && isRectified(x))
    return roundRows(x, axes, rewriter.getIntegerType(8, /*isSigned=*/false),
                     limit(UINT8_MAX));
  return roundRows(x, axes, i8, limit(INT8_MAX));
}

/// Appends zeros along `axis`, up to `depth`.
Value Narrower::padDepth(Value x, int64_t axis, int64_t depth) {
  Shape low(getTensorType(x).getRank(), 0), high = low;
  high[axis] = depth - getTensorType(product->getOperand(1)).getDimSize(0);
  if (high == low)
    return x;
  auto pad = PadOp::create(rewriter, loc, x, materialize(rewriter, loc, low),
                           materialize(rewriter, loc, high),
                           getScalarAttr(getElementTypeOrSelf(x), 0));
  Value constant = rewriter.evaluateToConstant(pad);
  return constant ? constant : pad;
}

/// A product in groups of `size`, which divides any groups of the weight. The
/// input is zero beyond its depth, so the weights there do not matter.
Value Narrower::multiplyGroups(int64_t size) {
  RankedTensorType matrix = getTensorType(weight.levels);
  int64_t count = llvm::divideCeilSigned(matrix.getDimSize(0), size);
  int64_t columns = matrix.getDimSize(1), axis = type.getRank() - 1;
  Value levels = rewriter.reshape(loc, padDepth(weight.levels, 0, count * size),
                                  {count, size, columns});
  auto forEachGroup = [&](Value parameter) -> Value {
    if (!parameter || !weight.groupSize)
      return {};
    if (getTensorType(parameter).getDimSize(0) != count) {
      auto owners = llvm::map_to_vector(llvm::seq(count), [&](int64_t group) {
        return group * size / weight.groupSize;
      });
      auto indices = cast<ElementsAttr>(rewriter.getI64TensorAttr(owners));
      parameter = emit<GatherOp>(parameter,
                                 ConstantOp::create(rewriter, loc, indices), 0);
    }
    return rewriter.reshape(loc, parameter, {count, 1, columns});
  };

  auto [x, room] = keepFloats(product->getOperand(0));
  Shape shape = rewriter.shapes.getShape(x);
  shape.back() = count;
  shape.push_back(size);
  Rounded input{rewriter.reshape(loc, padDepth(x, axis, count * size), shape),
                {}};
  if (!decodedType && allowsRounding())
    input = allows(kBytesByGroup) ? roundRows(input.levels, axis + 1,
                                              rewriter.getI8Type(), INT8_MAX)
                                  : roundRows(input.levels, axis + 1,
                                              rewriter.getI16Type(), INT16_MAX);
  Value scale = forEachGroup(weight.scale), zero = forEachGroup(weight.zero);
  if (zero && getSplatValue(zero) == 0)
    zero = {};
  Value sums =
      emit<GroupedMatmulOp>(input.levels, input.scale, levels, scale, zero);
  if (!scale)
    sums = scaleBy(sums, convert(alongChannels(weight.scale), f32));
  return scaleBy(sums, room);
}

/// The size of the groups in which a kernel can take the weight, or 0.
static int64_t chooseGroupSize(const NarrowWeight &weight) {
  int64_t depth = getTensorType(weight.levels).getDimSize(0);
  int64_t most = std::min<int64_t>(llvm::alignTo(depth, kGroupStep), kMaxGroup);
  if (weight.groupSize >= depth)
    return most;
  while (most > 0 && weight.groupSize % most != 0)
    most -= kGroupStep;
  return most;
}

/// A CPU's kernel widens 8-bit floats anew for every few rows. With more rows,
/// it is faster to dequantise the weight first.
bool Narrower::widensFloatsInRegisters() {
  constexpr int64_t kMaxRows = 12;
  return !decodedType && !conv && type.hasStaticShape() &&
         llvm::product_of(type.getShape().drop_back()) <= kMaxRows;
}

/// Null where the product is better left to floats.
Value Narrower::multiplyFloats() {
  if (weight.groupSize) {
    int64_t size = chooseGroupSize(weight);
    return size ? multiplyGroups(size) : Value();
  }
  if (filtersOneChannel(product) ||
      (isa<FloatType>(getElementTypeOrSelf(weight.levels)) &&
       !allowsRounding() && !widensFloatsInRegisters()))
    return {};
  if (allows(kBytesByGroup) && !conv && !decodedType &&
      getElementTypeOrSelf(weight.levels).isInteger(8))
    return multiplyGroups(kActivationGroup);
  Rounded input = roundInput(product->getOperand(0));
  Value sums = convert(contract(input.levels), f32);
  return scaleBy(scaleBy(sums, convert(alongChannels(weight.scale), f32)),
                 input.scale);
}

LogicalResult Narrower::run() {
  Type element = type.getElementType();
  bool hasIntegers = getElementTypeOrSelf(weight.levels).isInteger();
  if (element.isF64())
    return rewriter.notifyMatchFailure(product, "f32 would lose its digits");
  if (hasIntegers && !weight.groupSize) {
    centred =
        centreWeight({*getConstantData(weight.levels), bool(conv)},
                     weight.zero ? getConstantData(weight.zero) : std::nullopt);
    if (centred.levels)
      weight.levels = ConstantOp::create(rewriter, loc, centred.levels);
  }

  Value x = product->getOperand(0), result;
  if (auto cast = x.getDefiningOp<CastOp>();
      cast && !element.isInteger() &&
      getElementTypeOrSelf(cast.getInput()).isF32())
    x = cast.getInput();
  auto input = x.getDefiningOp<DequantizeOp>();
  Type levelType = input ? getElementTypeOrSelf(input.getInput()) : element;
  if (input && !weight.groupSize && isPerRow(input.getScale()) &&
      input.getInput().getType().getShape() == input.getType().getShape() &&
      getByteWidth(levelType) == 1 && levelType.isInteger() == hasIntegers &&
      (hasIntegers || target.multipliesFp8) &&
      (element.isInteger() || centred.gain <= INT32_MAX / UINT8_MAX))
    result = multiplyLevels(input);
  else if (!element.isInteger())
    result = multiplyFloats();
  if (!result)
    return rewriter.notifyMatchFailure(product, "no kernel would gain by it");
  result = rewriter.narrow(loc, result, element);
  result.setLoc(fuseLocations(product, last));
  return rewriter.replace(last, result);
}

//===----------------------------------------------------------------------===//
// The pass
//===----------------------------------------------------------------------===//

/// The type in which the module's products of `element`s are computed.
static Type getProductType(ModuleOp module, Type element) {
  auto precision = module->getAttrOfType<StringAttr>(kPrecisionAttr);
  Builder builder(module);
  if (!element.isF32() || !precision || precision == "tf32")
    return element;
  return precision == "f16" ? builder.getF16Type() : builder.getBF16Type();
}

/// Gives each user a conversion of its own, which can join that user's kernel.
static void convertForEachUser(DequantizeOp op) {
  for (OpOperand &use : llvm::make_early_inc_range(op->getUses()))
    if (!op->hasOneUse() && isa<ShapedOpInterface>(use.getOwner()))
      use.set(OpBuilder(use.getOwner()).clone(*op)->getResult(0));
}

namespace {
struct NarrowContractionsPass
    : impl::NarrowContractionsPassBase<NarrowContractionsPass> {
  void runOnOperation() override {
    FailureOr<TargetProperties> target = getTargetProperties(getOperation());
    if (failed(target))
      return signalPassFailure();
    for (func::FuncOp function : getOperation().getOps<func::FuncOp>()) {
      WalkResult search = function.walk([](Operation *op) {
        return op->hasTrait<Quantized>() ? WalkResult::interrupt()
                                         : WalkResult::advance();
      });
      if (search.wasInterrupted())
        narrow(function, *target);
    }
    releaseDeadBlobs(getOperation());
  }

  void narrow(func::FuncOp function, const TargetProperties &target) {
    GraphRewriter rewriter(getOperation());
    SmallVector<Operation *> products;
    cleanUp(function);
    function.walk([&](Operation *op) {
      if (isa<MatmulOp, ConvOp>(op))
        products.push_back(op);
    });
    for (Operation *op : products) {
      rewriter.setInsertionPoint(op);
      if (std::optional<NarrowWeight> weight = matchNarrowWeight(op)) {
        Type element = getElementTypeOrSelf(op->getResult(0));
        Type decodedType = target.decodesWeightsToFloats
                               ? getProductType(getOperation(), element)
                               : Type();
        (void)Narrower(rewriter, op, *weight, target, decodedType).run();
      } else if (isa<MatmulOp>(op) && !target.decodesWeightsToFloats) {
        (void)narrowIntegerMatmul(rewriter, cast<MatmulOp>(op));
      }
    }
    // Each of these erases only the op and what comes before it.
    function.walk([&](Operation *op) {
      rewriter.setInsertionPoint(op);
      if (Value constant =
              isWorthFolding(op) ? rewriter.evaluateToConstant(op) : Value())
        (void)rewriter.replace(op, constant);
      else if (failed(foldConversion(rewriter, op)) && isa<QuantizeOp>(op))
        (void)foldRequantization(rewriter, cast<QuantizeOp>(op));
    });
    cleanUp(function);
    function.walk(convertForEachUser);
  }
};
} // namespace

} // namespace kiln
