// Imports the normalisation operators.

#include "Operators.h"

namespace kiln::onnx {

using enum ReduceKind;

static APFloat readEpsilon(Node &node) {
  return APFloat(node.getFloat("epsilon", 1e-5F));
}

/// Statistics are always taken in f32 or better, whatever `stash_type` asks.
static Tensor readNormInput(Node &node) {
  node.ignore({"stash_type"});
  return node.getFloatInput(0);
}

static Tensor getVariance(Tensor x, Tensor mean, ArrayRef<int64_t> axes) {
  Tensor centred = x - mean;
  return (centred * centred).reduce(Mean, axes);
}

static void importLayerNorm(Node &node, GraphBuilder &b) {
  Tensor x = readNormInput(node);
  Ints axes = getRange(node.getAxis(-1, x.getRank()), x.getRank());
  APFloat epsilon = readEpsilon(node);
  Tensor result = x.apply<LayerNormOp>(axes, epsilon) * node.getInput(1);
  Tensor bias = node.getOptional(2);
  node.setOutput(bias ? result + bias : result);

  if (!node.hasOutput(1) && !node.hasOutput(2))
    return;
  Type stash = node.getElementType("stash_type", b.ops.getF32Type());
  Tensor mean = x.widen().reduce(Mean, axes);
  Tensor variance = getVariance(x.widen(), mean, axes);
  node.setOutput(mean.cast(stash), 1);
  node.setOutput(
      (1 / (variance + epsilon.convertToDouble()).apply<SqrtOp>()).cast(stash),
      2);
}

static void importRmsNorm(Node &node, GraphBuilder &) {
  Tensor x = readNormInput(node), scale = node.getFloatInput(1);
  Ints axes = getRange(node.getAxis(-1, x.getRank()), x.getRank());
  node.setOutput(
      x.apply<RmsNormOp>(axes, readEpsilon(node)).cast(scale.getElementType()) *
      scale);
}

/// Applies inputs 1 and 2, which hold a scale and a bias for each channel.
static Tensor scaleChannels(Node &node, Tensor x) {
  auto perChannel = [&](size_t input) {
    return node.getInput(input).reshape(x.getDim(1)).alignTo(1, x.getRank());
  };
  return x * perChannel(1) + perChannel(2);
}

static void importInstanceNorm(Node &node, GraphBuilder &b) {
  Tensor x = node.getFloatInput(0);
  b.require(x.getRank() > 2, "the input needs spatial dimensions");
  node.setOutput(scaleChannels(
      node, x.apply<LayerNormOp>(getRange(2, x.getRank()), readEpsilon(node))));
}

static void importGroupNorm(Node &node, GraphBuilder &b) {
  Tensor x = readNormInput(node);
  int64_t groups = node.getInt("num_groups");
  b.require(groups > 0, "num_groups must be positive");
  Tensor grouped =
      x.reshape(1, 1, {groups, Dim::floorDiv(x.getDim(1), groups)});
  grouped = grouped.apply<LayerNormOp>(getRange(2, grouped.getRank()),
                                       readEpsilon(node));
  // Before opset 21, the scale and the bias are those of whole groups.
  node.setOutput(node.getOpset() < 21
                     ? scaleChannels(node, grouped).reshape(x.getShape())
                     : scaleChannels(node, grouped.reshape(x.getShape())));
}

static void importBatchNorm(Node &node, GraphBuilder &b) {
  Tensor input = node.getFloatInput(0), x = input;
  SmallVector<Tensor> parameters;
  for (size_t index : {1, 2, 3, 4}) {
    parameters.push_back(node.getFloatInput(index));
    if (parameters.back().getElementType() != input.getElementType())
      x = x.widen();
  }
  // Without `spatial`, every position has parameters of its own.
  if (!node.getFlag("spatial", true))
    x = x.merge(1, x.getRank() - 1);
  else if (x.getRank() == 1)
    x = x.unsqueeze(1);
  for (Tensor &parameter : parameters)
    parameter = parameter.flatten().cast(x.getElementType());

  double momentum = node.getFloat("momentum", 0.9F);
  if (node.getFlag("training_mode")) {
    Ints axes = getRange(1, x.getRank());
    if (!b.require(!axes.empty(), "the input needs a batch dimension"))
      return;
    axes.front() = 0;
    Tensor mean = x.reduce(Mean, axes);
    Tensor measured[] = {mean.flatten(), getVariance(x, mean, axes).flatten()};
    for (size_t i : {0, 1}) {
      Tensor running =
          parameters[2 + i] * momentum + measured[i] * (1 - momentum);
      node.setOutput(running.cast(node.getInput(3 + i).getElementType()),
                     1 + i);
      parameters[2 + i] = measured[i];
    }
  }
  node.setOutput(x.apply<BatchNormOp>(parameters[0], parameters[1],
                                      parameters[2], parameters[3],
                                      readEpsilon(node))
                     .reshape(input.getShape())
                     .cast(input.getElementType()));
}

static void importMeanVarianceNorm(Node &node, GraphBuilder &b) {
  Tensor input = node.getFloatInput(0), x = input.widen();
  Ints axes = normalizeAxes(b, node.getInts("axes", {0, 2, 3}), x.getRank());
  llvm::sort(axes);
  Tensor mean = x.reduce(Mean, axes);
  Tensor deviation = getVariance(x, mean, axes).apply<SqrtOp>();
  node.setOutput(((x - mean) / (deviation + node.getFloat("epsilon", 1e-9F)))
                     .cast(input.getElementType()));
}

static void importLpNorm(Node &node, GraphBuilder &b) {
  Tensor input = node.getFloatInput(0), x = input.widen();
  int64_t axis = node.getAxis(-1, x.getRank()), p = node.getInt("p", 2);
  b.require(p == 1 || p == 2, "p must be 1 or 2");
  Tensor norm = p == 1 ? x.apply<AbsOp>().reduce(Sum, axis)
                       : (x * x).reduce(Sum, axis).apply<SqrtOp>();
  node.setOutput(
      where(isEqual(norm, 0), 0, x / norm).cast(input.getElementType()));
}

static void importLocalResponseNorm(Node &node, GraphBuilder &b) {
  Tensor input = node.getFloatInput(0), x = input.widen();
  int64_t size = node.getInt("size");
  if (!b.require(size > 0 && llvm::isInt<31>(size), "size is out of range"))
    return;
  // The channels become the rows of an image, for a window to slide down.
  Tensor image = (x * x).merge(2, x.getRank() - 2).unsqueeze(1);
  Tensor mean =
      b.create<PoolOp>(Mean, image, Ints{size, 1}, Ints{1, 1}, Ints{1, 1},
                       Ints{(size - 1) / 2, 0, size / 2, 0}, false)
          .reshape(x.getShape());
  Tensor base = mean * node.getFloat("alpha", 1e-4F) + node.getFloat("bias", 1);
  node.setOutput((x / pow(base, node.getFloat("beta", 0.75F)))
                     .cast(input.getElementType()));
}

Family getNormalizationOperators() {
  static constexpr Operator operators[] = {
      {"BatchNormalization", 7, importBatchNorm,
       "No training outputs before opset 14."},
      {"GroupNormalization", 18, importGroupNorm},
      {"InstanceNormalization", 7, importInstanceNorm},
      {"LRN", 7, importLocalResponseNorm},
      {"LayerNormalization", 17, importLayerNorm},
      {"LpNormalization", 7, importLpNorm},
      {"MeanVarianceNormalization", 9, importMeanVarianceNorm},
      {"RMSNormalization", 23, importRmsNorm},
      {"SimplifiedLayerNormalization", 7, importRmsNorm,
       "ONNX Runtime's name for RMSNormalization. No second output."},
  };
  return {"Normalisation", operators};
}

} // namespace kiln::onnx
