// Kiln's own quantiser. It spells a float model as a quantised file would:
// with dequantised weights and, where ranges are known, rounded activations.

#include "GraphRewriter.h"
#include "Layers.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/Evaluate.h"
#include "kiln/Dialect/Quantization.h"
#include "kiln/Graph/Passes.h"
#include "kiln/Target/Registry.h"

#include "mlir/IR/TypeUtilities.h"
#include "mlir/Pass/PassManager.h"

#include <cfloat>
#include <cmath>

namespace kiln {
#define GEN_PASS_DEF_QUANTIZEPASS
#include "kiln/Graph/Passes.h.inc"

constexpr StringRef kSchemeNames[] = {"float", "int8",    "fp8",   "w8",
                                      "w4",    "ternary", "binary"};
constexpr int64_t kSchemeBits[] = {0, 8, 8, 8, 4, 2, 1};
/// The 4-bit weights that share a scale.
constexpr int64_t kGroupSize = 32;

StringRef getSchemeName(Scheme scheme) {
  return kSchemeNames[static_cast<size_t>(scheme)];
}

std::optional<Scheme> parseScheme(StringRef name) {
  const StringRef *found = llvm::find(kSchemeNames, name);
  if (found == std::end(kSchemeNames))
    return std::nullopt;
  return static_cast<Scheme>(found - kSchemeNames);
}

FailureOr<Scheme> getScheme(ModuleOp module) {
  auto name = module->getAttrOfType<StringAttr>(kQuantizeAttr);
  std::optional<Scheme> scheme = name ? parseScheme(name) : std::nullopt;
  if (!scheme || scheme == Scheme::Float)
    return emitError(module.getLoc(), "unknown scheme ")
           << module->getAttr(kQuantizeAttr) << "; the schemes are "
           << llvm::join(ArrayRef(kSchemeNames).drop_front(), ", ");
  FailureOr<TargetProperties> target = getTargetProperties(module);
  if (failed(target))
    return failure();
  if (scheme == Scheme::Fp8 && !target->multipliesFp8)
    return emitError(module.getLoc(), "the target '")
           << getTargetName(module) << "' lacks the scheme fp8, which needs "
           << joinAlternatives(TargetRegistry::get(module.getContext())
                                   .listNames([](const TargetInfo &other) {
                                     return other.properties.multipliesFp8;
                                   }));
  return *scheme;
}

static void observe(ArrayRef<Value> activations) {
  for (auto [index, value] : llvm::enumerate(activations)) {
    auto function =
        Value(value).getParentRegion()->getParentOfType<func::FuncOp>();
    Operation *exit = function.front().getTerminator();
    OpBuilder builder(exit);
    Value copy =
        CastOp::create(builder, value.getLoc(), value, builder.getF32Type());
    exit->insertOperands(exit->getNumOperands(), copy);
    NamedAttribute name(kNameAttr,
                        builder.getStringAttr(kObservedPrefix + Twine(index)));
    (void)function.insertResult(function.getNumResults(), copy.getType(),
                                builder.getDictionaryAttr(name));
  }
}

namespace {
struct Range {
  float low, high, error;
};

class Quantizer {
public:
  explicit Quantizer(ModuleOp module)
      : module(module), rewriter(module), layers(findLayers(module)) {}

  LogicalResult readTarget();
  LogicalResult readRanges();
  LogicalResult chooseSchemes(Scheme scheme);
  /// Returns the report.
  ArrayAttr quantize();

private:
  InFlightDiagnostic fail() { return emitError(module.getLoc()); }
  StringRef chooseActivations(const Layer &layer) const;
  ElementsAttr narrowScales(ElementsAttr scales);
  Value dequantize(const Layer &layer, const RoundedWeight &weight,
                   Operation *op);
  void roundInput(Operation *op, Range range);
  void rewrite(Operation *op, const Layer &layer, const RoundedWeight &weight,
               ArrayRef<float> gains);
  DictionaryAttr quantize(Layer &layer);

  ModuleOp module;
  GraphRewriter rewriter;
  SmallVector<Layer, 0> layers;
  /// Of the input of each op.
  DenseMap<Operation *, Range> ranges;
  TargetProperties target;
};
} // namespace

LogicalResult Quantizer::readTarget() {
  FailureOr<TargetProperties> found = getTargetProperties(module);
  target = found.value_or(target);
  return found;
}

LogicalResult Quantizer::readRanges() {
  auto given = module->getAttrOfType<DenseF32ArrayAttr>(kRangesAttr);
  if (!given)
    return success();
  SetVector<Value> activations = findActivations(layers);
  if (given.asArrayRef().size() != 3 * activations.size())
    return fail() << kRangesAttr << " must hold three numbers for each of the "
                  << activations.size() << " inputs of layers";
  for (auto [index, value] : llvm::enumerate(activations))
    for (OpOperand &use : value.getUses())
      if (use.getOperandNumber() == 0)
        ranges[use.getOwner()] = {given[3 * index], given[3 * index + 1],
                                  given[3 * index + 2]};
  return success();
}

LogicalResult Quantizer::chooseSchemes(Scheme scheme) {
  auto overrides = module->getAttrOfType<ArrayAttr>(kLayerSchemesAttr);
  if (overrides && overrides.size() != layers.size())
    return fail() << kLayerSchemesAttr << " must hold a name for each of the "
                  << layers.size() << " layers";
  // A model that was trained to be ternary needs its other layers as they are.
  auto isTernary = [](const Layer &layer) {
    return layer.isProduct() && looksTernary(layer.getMatrix());
  };
  bool wasTrained =
      scheme == Scheme::Ternary && llvm::any_of(layers, isTernary);
  for (auto [index, layer] : llvm::enumerate(layers)) {
    layer.scheme = scheme;
    if (layer.role == Role::Table ||
        ((layer.scoresVocabulary || wasTrained) && scheme != Scheme::Float &&
         !(wasTrained && isTernary(layer))))
      layer.scheme = Scheme::W8;
    if (auto name =
            overrides ? dyn_cast<StringAttr>(overrides[index]) : nullptr)
      layer.scheme = parseScheme(name).value_or(layer.scheme);
    // Depthwise filters are few, and gain only if their input stays narrow.
    bool isStatic =
        layer.scheme == Scheme::Int8 && ranges.contains(layer.ops[0]);
    if (layer.role == Role::Other ||
        (layer.role == Role::ChannelFilters && !isStatic))
      layer.scheme = Scheme::Float;
  }
  return success();
}

/// The value of `kiln.activations`, or none.
StringRef Quantizer::chooseActivations(const Layer &layer) const {
  switch (layer.scheme) {
  case Scheme::Int8:
  case Scheme::Fp8:
    return kBytesByRow;
  case Scheme::W8:
    return target.dotsBytes && !layer.scoresVocabulary ? kBytesByGroup
                                                       : kSixteenBits;
  case Scheme::W4:
    return kBytesByGroup;
  case Scheme::Ternary:
    return target.decodesWeightsToFloats ? kSixteenBits : kBytesByRow;
  case Scheme::Binary:
    return kSigns;
  default:
    return {};
  }
}

static bool hasGroups(const Layer &layer) {
  return layer.scheme == Scheme::W4 && layer.role <= Role::PixelFilters;
}

/// The scales in `f16`, if that keeps 7 bits of each.
ElementsAttr Quantizer::narrowScales(ElementsAttr scales) {
  ConstantData data = getConstantData(scales);
  for (int64_t i : llvm::seq(scales.size()))
    if (float size = std::abs(data.load<float>(i));
        size != 0 && (size < 0x1p-17F || size > 0x1p15F))
      return scales;
  Location loc = module.getLoc();
  OpBuilder detached(module.getContext());
  OwningOpRef<ConstantOp> wide = ConstantOp::create(detached, loc, scales);
  OwningOpRef<CastOp> cast =
      CastOp::create(detached, loc, *wide, detached.getF16Type());
  return *evaluate(*cast);
}

/// What `op` is to use in place of its weight, or for a gather its result.
Value Quantizer::dequantize(const Layer &layer, const RoundedWeight &weight,
                            Operation *op) {
  Location loc = op->getLoc();
  Value levels = ConstantOp::create(rewriter, loc, weight.levels);
  Value scales = ConstantOp::create(rewriter, loc, weight.scales), result;
  if (hasGroups(layer)) {
    result = rewriter.emit<DequantizeGroupsOp>(loc, levels, scales, Value(), 0,
                                               kGroupSize);
  } else {
    Shape shape(isa<MatmulOp>(op) ? 1 : getTensorType(levels).getRank(), 1);
    shape.front() = weight.scales.size();
    scales = rewriter.reshape(loc, scales, shape);
    if (auto gather = dyn_cast<GatherOp>(op)) {
      levels = rewriter.rebuild(op, {levels, gather.getIndices()});
      scales = rewriter.rebuild(op, {scales, gather.getIndices()});
    }
    result = rewriter.emit<DequantizeOp>(loc, levels, scales, Value());
  }
  if (StringRef rounding = chooseActivations(layer);
      layer.isProduct() && !rounding.empty())
    result.getDefiningOp()->setAttr(kActivationsAttr,
                                    rewriter.getStringAttr(rounding));
  Type type = layer.weight.getElementType();
  return getElementTypeOrSelf(result) == type
             ? result
             : rewriter.emit<CastOp>(loc, result, type);
}

/// Has `op` read its input through 8 unsigned bits. The residual sums around a
/// convolution read those too, so that the floats are never stored.
void Quantizer::roundInput(Operation *op, Range range) {
  Value x = op->getOperand(0);
  if (x.getDefiningOp<DequantizeOp>())
    return;
  OpBuilder::InsertionGuard guard(rewriter);
  rewriter.setInsertionPointAfterValue(x);
  Location loc = x.getLoc();
  Type f32 = rewriter.getF32Type(), type = getElementTypeOrSelf(x);
  Type byte = rewriter.getIntegerType(8, /*isSigned=*/false);
  double low = std::min(range.low, 0.0F), high = std::max(range.high, 0.0F);
  double step =
      high > low ? std::max<double>((high - low) / UINT8_MAX, FLT_MIN) : 1;
  Value scale = createScalar(rewriter, loc, f32, step);
  Value zero = createScalar(rewriter, loc, byte, std::rint(-low / step));
  Value wide = type == f32 ? x : rewriter.emit<CastOp>(loc, x, f32);
  Value rounded = rewriter.emit<DequantizeOp>(
      loc, rewriter.emit<QuantizeOp>(loc, wide, scale, zero, byte), scale,
      zero);
  if (type != f32)
    rounded = rewriter.emit<CastOp>(loc, rounded, type);
  op->setOperand(0, rounded);
  Operation *producer = x.getDefiningOp();
  if (isa<ConvOp>(op) && producer &&
      llvm::none_of(x.getUsers(), llvm::IsaPred<ConvOp, func::ReturnOp>))
    x.replaceUsesWithIf(
        rounded, [](OpOperand &use) { return isa<AddOp>(use.getOwner()); });
}

void Quantizer::rewrite(Operation *op, const Layer &layer,
                        const RoundedWeight &weight, ArrayRef<float> gains) {
  rewriter.setInsertionPoint(op);
  Location loc = op->getLoc();
  Value value = dequantize(layer, weight, op);
  if (layer.scheme == Scheme::Int8 && ranges.contains(op))
    roundInput(op, ranges[op]);
  Value x = op->getOperand(0);
  if (!gains.empty()) {
    auto type = RankedTensorType::get(std::ssize(gains), rewriter.getF32Type());
    x = rewriter.emit<DivOp>(
        loc, x,
        ConstantOp::create(rewriter, loc, DenseElementsAttr::get(type, gains)));
  }
  if (layer.role == Role::PixelFilters && hasGroups(layer))
    value = rewriter.emit<MatmulOp>(loc, x, value);
  else if (layer.isProduct())
    value = rewriter.rebuild(op, {x, value});
  (void)rewriter.replace(op, value);
}

DictionaryAttr Quantizer::quantize(Layer &layer) {
  SmallVector<StringRef> nodes = getNodeNames(layer.ops[0]->getLoc());
  StringAttr name = rewriter.getStringAttr(
      nodes.empty() ? layer.ops[0]->getName().stripDialect() : nodes.front());
  int64_t weights = layer.weight.size();
  int64_t floatBytes = weights * getByteWidth(layer.weight.getType());
  int64_t bytes = floatBytes;
  double inputError = 0;
  RoundedWeight rounded{};
  SmallVector<float> gains = findGains(layer);
  if (layer.scheme != Scheme::Float) {
    WeightMatrix matrix = layer.getMatrix();
    matrix.gains = gains;
    rounded = roundWeight(matrix, layer.scheme,
                          hasGroups(layer) ? kGroupSize : matrix.depth,
                          !hasGroups(layer) && !isa<MatmulOp>(layer.ops[0]));
  }
  // Only floats can pass a NaN or an infinity on.
  if (std::isnan(rounded.error)) {
    layer.scheme = Scheme::Float;
    rounded = {};
  }
  if (rounded.levels) {
    if (hasGroups(layer))
      rounded.scales = narrowScales(rounded.scales);
    int64_t bits = kSchemeBits[static_cast<size_t>(layer.scheme)];
    bytes = llvm::divideCeilSigned(weights * bits, 8) +
            rounded.scales.size() * getByteWidth(rounded.scales.getType());
    if (layer.scheme == Scheme::Int8)
      inputError = ranges.lookup(layer.ops[0]).error;
    for (Operation *op : layer.ops)
      rewrite(op, layer, rounded, gains);
  }
  return rewriter.getDictionaryAttr(
      {{"name", name},
       {"scheme", rewriter.getStringAttr(getSchemeName(layer.scheme))},
       {"weights", rewriter.getI64IntegerAttr(weights)},
       {"float_bytes", rewriter.getI64IntegerAttr(floatBytes)},
       {"bytes", rewriter.getI64IntegerAttr(bytes)},
       {"weight_error", rewriter.getF64FloatAttr(rounded.error)},
       {"input_error", rewriter.getF64FloatAttr(inputError)}});
}

ArrayAttr Quantizer::quantize() {
  SmallVector<Attribute> report;
  for (Layer &layer : layers) {
    report.push_back(quantize(layer));
    releaseDeadBlobs(module);
  }
  return rewriter.getArrayAttr(report);
}

namespace {
struct QuantizePass : impl::QuantizePassBase<QuantizePass> {
  void runOnOperation() override {
    if (getOperation()->hasAttr(kQuantizeAttr) && failed(run(getOperation())))
      signalPassFailure();
  }

  LogicalResult run(ModuleOp module) {
    for (func::FuncOp function : module.getOps<func::FuncOp>())
      cleanUp(function);
    if (module->removeAttr(kObserveAttr)) {
      observe(findActivations(findLayers(module)).getArrayRef());
      return success();
    }
    FailureOr<Scheme> scheme = getScheme(module);
    Quantizer quantizer(module);
    if (failed(scheme) || failed(quantizer.readTarget()) ||
        failed(quantizer.readRanges()) ||
        failed(quantizer.chooseSchemes(*scheme)))
      return failure();
    module->setAttr(kLayersAttr, quantizer.quantize());
    module->removeAttr(kLayerSchemesAttr);
    if (!module->removeAttr(kRangesAttr))
      return success();
    // Moves the new conversions to where they cost least.
    OpPassManager simplify(ModuleOp::getOperationName());
    simplify.addPass(createSimplifyPass());
    return runPipeline(simplify, module);
  }
};
} // namespace

} // namespace kiln
