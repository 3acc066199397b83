// Finds the layers of a float model, and what each is for.

#include "Layers.h"
#include "Quantized.h"
#include "kiln/Dialect/Evaluate.h"
#include "kiln/Dialect/Rounding.h"

#include "llvm/ADT/MapVector.h"

#include <cmath>

namespace kiln {

/// A smaller table is not worth rounding, and nor are shorter rows.
constexpr int64_t kLeastTable = 1 << 18, kLeastRow = 16;

static std::optional<std::pair<Value, Role>> findWeight(Operation *op) {
  if (auto gather = dyn_cast<GatherOp>(op)) {
    if (gather.getAxis() != 0 || gather.getInput().getType().getRank() != 2)
      return std::nullopt;
    return {{gather.getInput(), Role::Table}};
  }
  if (auto conv = dyn_cast<ConvOp>(op))
    return {{conv.getWeight(), isPixelwise(conv)       ? Role::PixelFilters
                               : filtersOneChannel(op) ? Role::ChannelFilters
                                                       : Role::Filters}};
  auto matmul = dyn_cast<MatmulOp>(op);
  if (!matmul || matmul->hasAttr(kFullPrecisionAttr))
    return std::nullopt;
  Value weight = matmul.getRhs();
  auto transpose = weight.getDefiningOp<TransposeOp>();
  if (transpose)
    weight = transpose.getInput();
  if (!isConstantTensor(weight))
    return {{matmul.getLhs(), Role::Other}};
  if (getTensorType(weight).getRank() != 2)
    return {{weight, Role::Other}};
  bool isTransposed = transpose && transpose.getPermutation().front() == 1;
  return {{weight, isTransposed ? Role::TransposedMatrix : Role::Matrix}};
}

SmallVector<Layer, 0> findLayers(ModuleOp module) {
  llvm::MapVector<std::pair<Attribute, int>, Layer> found;
  module.walk([&](Operation *op) {
    auto use = findWeight(op);
    auto constant = use ? use->first.getDefiningOp<ConstantOp>() : nullptr;
    if (!constant || constant.getType().getNumElements() == 0 ||
        !isa<Float32Type, Float16Type, BFloat16Type>(
            constant.getType().getElementType()))
      return;
    found
        .try_emplace({constant.getValue(), static_cast<int>(use->second)},
                     Layer{constant.getValue(), use->second, {}})
        .first->second.ops.push_back(op);
  });
  SmallVector<Layer, 0> layers(llvm::make_second_range(found));
  DenseSet<Attribute> multiplied;
  DenseSet<std::pair<int64_t, int64_t>> tables;
  for (const Layer &layer : layers)
    if (layer.isProduct())
      multiplied.insert(layer.weight);
  llvm::erase_if(layers, [&](const Layer &layer) {
    if (layer.role != Role::Table)
      return false;
    WeightMatrix table = layer.getMatrix();
    if (!multiplied.contains(layer.weight) &&
        (table.depth < kLeastRow || layer.weight.size() < kLeastTable))
      return true;
    tables.insert({table.channels, table.depth});
    return false;
  });
  // Exporters store a tied table twice, so only its shape gives it away.
  for (Layer &layer : llvm::reverse(layers))
    if (layer.role <= Role::TransposedMatrix) {
      WeightMatrix matrix = layer.getMatrix();
      layer.scoresVocabulary = tables.erase({matrix.channels, matrix.depth});
    }
  return layers;
}

SetVector<Value> findActivations(ArrayRef<Layer> layers) {
  SetVector<Value> activations;
  for (const Layer &layer : layers)
    for (Operation *op : layer.ops)
      if (layer.isProduct() && isa<func::FuncOp>(op->getParentOp()))
        activations.insert(op->getOperand(0));
  return activations;
}

/// The learned scale of the norm that gives the rows of `x`, or null.
static Value findNormScale(Value x) {
  int64_t depth = getTensorType(x).getShape().back();
  Operation *op = x.getDefiningOp();
  while (isa_and_present<AddOp, CastOp, ReshapeOp, SliceOp, GatherOp>(op))
    op = op->getOperand(0).getDefiningOp();
  if (isa_and_present<MulOp>(op))
    for (Value factor : op->getOperands())
      if (isConstantTensor(factor) &&
          getTensorType(factor).getNumElements() == depth)
        return factor;
  return {};
}

SmallVector<float> findGains(const Layer &layer) {
  constexpr float kLeastShare = 1.0F / 256;
  Value scale = layer.scoresVocabulary
                    ? findNormScale(layer.ops[0]->getOperand(0))
                    : Value();
  if (!scale || !layer.weight.getElementType().isF32())
    return {};
  ConstantData data = *getConstantData(scale);
  auto greatest = static_cast<float>(getMagnitude(data));
  if (data.isSplat || !std::isnormal(greatest))
    return {};
  return llvm::map_to_vector(
      llvm::seq(data.type.getNumElements()), [&](int64_t i) {
        auto size = static_cast<float>(std::abs(data.getDouble(i)));
        return std::sqrt(std::max(size / greatest, kLeastShare));
      });
}

} // namespace kiln
