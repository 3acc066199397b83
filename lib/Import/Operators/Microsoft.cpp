// Imports the fused operators that ONNX Runtime's tools write into published
// models. They have no specification but its CPU kernels, which the tests use.

#include "Attention.h"
#include "Operators.h"

#include "llvm/Support/MathExtras.h"

#include <array>

namespace kiln::onnx {

static Tensor addOptional(Tensor x, Tensor term) { return term ? x + term : x; }

//===----------------------------------------------------------------------===//
// Activations and products
//===----------------------------------------------------------------------===//

template <bool IsApproximate>
static void importGelu(Node &node, GraphBuilder &) {
  node.setOutput(addOptional(node.getFloatInput(0), node.getOptional(1))
                     .apply<GeluOp>(IsApproximate));
}

static void importQuickGelu(Node &node, GraphBuilder &) {
  Tensor x = node.getFloatInput(0);
  node.setOutput(x * (x * node.getFloat("alpha", 1.702F)).apply<SigmoidOp>());
}

static void importFusedMatMul(Node &node, GraphBuilder &) {
  auto read = [&](size_t index, StringRef batchFlag, StringRef flag) {
    Tensor x = node.getInput(index);
    int64_t rank = x.getRank();
    if (node.getFlag(batchFlag))
      x = x.moveAxis(0, rank - 2);
    return node.getFlag(flag) && rank > 1 ? x.moveAxis(rank - 1, rank - 2) : x;
  };
  Tensor lhs = read(0, "transBatchA", "transA");
  Tensor product = matmul(lhs, read(1, "transBatchB", "transB"));
  double alpha = node.getFloat("alpha", 1);
  // Casts would hide attention, so they are for an alpha that f16 has no room
  // for.
  constexpr double kLeastNormal = 0x1p-14, kGreatest = 65504;
  bool fits = kLeastNormal <= std::abs(alpha) && std::abs(alpha) <= kGreatest;
  if (alpha != 1)
    product = ((fits ? product : product.widen()) * alpha)
                  .cast(product.getElementType());
  node.setOutput(product);
}

/// Applies the `activation` attribute, which may need two parameters.
static Tensor applyActivation(Node &node, Tensor x,
                              ArrayRef<float> parameters) {
  if (!node.has("activation"))
    return x;
  StringRef name =
      node.getChoice("activation", {"Relu", "Tanh", "Sigmoid", "LeakyRelu",
                                    "Clip", "HardSigmoid"});
  if (name == "Relu")
    return x.apply<ReluOp>();
  if (name == "Tanh" || name == "Sigmoid")
    return name == "Tanh" ? x.apply<TanhOp>() : x.apply<SigmoidOp>();
  if (!x.getBuilder().require(parameters.size() >=
                                  (name == "LeakyRelu" ? 1U : 2U),
                              "the activation lacks its parameters"))
    return x;
  if (name == "LeakyRelu")
    return where(isLess(x, 0), x * parameters[0], x);
  return name == "Clip" ? clamp(x, parameters[0], parameters[1])
                        : clamp(x * parameters[0] + parameters[1], 0, 1);
}

static void importFusedConv(Node &node, GraphBuilder &) {
  Tensor sums =
      convolve(node, node.getInput(0), node.getInput(1), node.getOptional(2));
  SmallVector<float> parameters;
  if (node.has("activation_params"))
    parameters = node.getFloats("activation_params");
  node.setOutput(applyActivation(node, addOptional(sums, node.getOptional(3)),
                                 parameters));
}

static void importFusedGemm(Node &node, GraphBuilder &) {
  SmallVector<float> parameters;
  for (StringRef name : {"activation_alpha", "activation_beta"})
    if (node.has(name))
      parameters.push_back(node.getFloat(name));
  node.setOutput(applyActivation(node, multiplyMatrices(node), parameters));
}

static Tensor multiplyToFloat(const Quantized &lhs, const Quantized &rhs,
                              Tensor bias) {
  Tensor sums =
      multiplyQuantized(lhs.data, lhs.zeroPoint, rhs.data, rhs.zeroPoint);
  Tensor scale = lhs.scale.widen() * rhs.scale.widen();
  Tensor product = sums.cast(scale.getElementType()) * scale;
  return addOptional(product.cast(rhs.scale.getElementType()), bias);
}

static void importDynamicQuantizeMatMul(Node &node, GraphBuilder &) {
  node.setOutput(
      multiplyToFloat(quantizeDynamically(node.getFloatInput(0)),
                      {node.getInput(1), node.getInput(2), node.getOptional(3)},
                      node.getOptional(4)));
}

static void importMatMulIntegerToFloat(Node &node, GraphBuilder &) {
  node.setOutput(
      multiplyToFloat({node.getInput(0), node.getInput(2), node.getOptional(4)},
                      {node.getInput(1), node.getInput(3), node.getOptional(5)},
                      node.getOptional(6)));
}

//===----------------------------------------------------------------------===//
// Norms
//===----------------------------------------------------------------------===//

template <typename Norm>
static Tensor normalize(Node &node, Tensor x, Tensor scale, Tensor bias) {
  APFloat epsilon(node.getFloat("epsilon", 1e-12F));
  return addOptional(x.apply<Norm>(Ints{x.getRank() - 1}, epsilon) * scale,
                     bias);
}

template <typename Norm>
static void importSkipNorm(Node &node, GraphBuilder &b) {
  constexpr bool kHasShift = std::is_same_v<Norm, LayerNormOp>;
  Tensor sum =
      addOptional(node.getFloatInput(0), node.getOptional(kHasShift ? 4 : 3)) +
      node.getInput(1);
  node.setOutput(normalize<Norm>(node, sum, node.getInput(2),
                                 kHasShift ? node.getOptional(3) : Tensor(b)));
  node.setOutput(sum, 3);
}

template <bool IsQuantized>
static void importEmbedLayerNorm(Node &node, GraphBuilder &b) {
  node.ignore({"mask_index_type"});
  auto read = [&](size_t index) {
    Tensor x = node.getInput(index);
    return IsQuantized ? dequantize({x, node.getInput(index + 6).reshape({}),
                                     node.getInput(index + 11).reshape({})})
                       : x;
  };
  Tensor ids = node.getInput(0);
  Tensor positions = IsQuantized ? Tensor(b) : node.getOptional(8);
  Tensor sum =
      read(2).gather(ids, 0) +
      read(3).gather(positions ? positions : b.getIota(ids.getDim(1)), 0);
  if (Tensor segments = node.getOptional(1))
    sum = sum + read(4).gather(segments, 0);
  node.setOutput(normalize<LayerNormOp>(node, sum, read(5), read(6)));
  Type i32 = b.ops.getI32Type();
  Tensor mask = node.getOptional(7);
  node.setOutput(
      mask ? isEqual(mask, 1).cast(i32).reduce(ReduceKind::Sum, 1).squeeze(1)
           : b.getScalar(i32, 0).broadcast(ids.getDim(0)),
      1);
  node.setOutput(sum, 2);
}

//===----------------------------------------------------------------------===//
// Attention
//===----------------------------------------------------------------------===//

static void readScale(Node &node, Attention &attention) {
  if (double scale = node.getFloat("scale", 0); scale != 0)
    attention.scale = scale;
}

static void prependPast(Attention &attention, Tensor keys, Tensor values) {
  attention.offset = keys.getBuilder().getSizes(keys.getDim(2));
  attention.key = concat({keys, attention.key}, 2);
  attention.value = concat({values, attention.value}, 2);
}

/// Finishes Attention or MultiHeadAttention. `padding` gives each batch's
/// length, or a 0 for each key to pass over, which lowers its score.
static Tensor attendWithPadding(Node &node, Attention &attention,
                                Tensor padding, Tensor bias) {
  readScale(node, attention);
  attention.isCausal = node.getFlag("unidirectional");
  Tensor penalty = padding.getBuilder().getScalar(
      attention.query.getElementType(),
      node.getFloat("mask_filter_value", -10000));
  if (padding) {
    Tensor isKept =
        padding.getRank() == 1
            ? attention.isWithin(padding)
            : isLess(0, padding)
                  .reshape(1, 0, Shape(padding.getRank() == 2 ? 2 : 1, 1));
    attention.addMask(where(isKept, 0, penalty));
  }
  attention.addMask(bias);
  return joinHeads(attention.compute());
}

/// Attention whose three projections have their weights side by side.
/// `multiply` gives the product of the input with some of those columns.
static Attention
projectPacked(Node &node, Tensor past,
              function_ref<Tensor(const Dim &, const Dim &)> multiply) {
  GraphBuilder &b = past.getBuilder();
  b.require(!node.getFlag("do_rotary") &&
                !node.getFlag("past_present_share_buffer"),
            "do_rotary and past_present_share_buffer are not supported");
  Tensor weights = node.getInput(1), bias = node.getOptional(2);
  Shape widths = llvm::to_vector_of<Dim, 4>(node.getInts("qkv_hidden_sizes"));
  if (widths.empty())
    widths.assign(3, Dim::floorDiv(weights.getDim(1), 3));
  if (!b.require(widths.size() == 3, "qkv_hidden_sizes must have 3 entries"))
    return {b, b, b};
  // Three products, as slices of the weights cost nothing when the model runs.
  auto project = [&](const Dim &offset, const Dim &width) {
    Tensor product = multiply(offset, width);
    return splitHeads(bias ? product + bias.slice(0, offset, width) : product,
                      node.getInt("num_heads"));
  };
  Attention attention{project(0, widths[0]), project(widths[0], widths[1]),
                      project(widths[0] + widths[1], widths[2])};
  if (past)
    prependPast(attention, past.at(0, 0), past.at(0, 1));
  if (node.hasOutput(1))
    node.setOutput(
        concat({attention.key.unsqueeze(0), attention.value.unsqueeze(0)}, 0),
        1);
  return attention;
}

static void importPackedAttention(Node &node, GraphBuilder &) {
  Attention attention = projectPacked(
      node, node.getOptional(4), [&](const Dim &offset, const Dim &width) {
        return matmul(node.getFloatInput(0),
                      node.getInput(1).slice(1, offset, width));
      });
  node.setOutput(attendWithPadding(node, attention, node.getOptional(3),
                                   node.getOptional(5)));
}

static void importQuantizedAttention(Node &node, GraphBuilder &b) {
  auto read = [&](size_t data, size_t scale, size_t zeroPoint) {
    return dequantize({node.getInput(data), node.getInput(scale),
                       node.getOptional(zeroPoint)});
  };
  Tensor x = read(0, 3, 6), weights = read(1, 4, 7);
  Attention attention = projectPacked(
      node, node.getOptional(8), [&](const Dim &offset, const Dim &width) {
        return matmul(x, weights.slice(1, offset, width));
      });
  node.setOutput(attendWithPadding(node, attention, node.getOptional(5), b));
}

static void importMultiHeadAttention(Node &node, GraphBuilder &) {
  Tensor bias = node.getOptional(3);
  auto read = [&](size_t index) {
    // Keys and values that are already split have had their bias too.
    Tensor x = node.getFloatInput(index);
    if (index > 0 && x.getRank() == 4)
      return x;
    if (bias)
      x = x + bias.slice(0, node.getInput(0).getDim(2) * index, x.getDim(2));
    return splitHeads(x, node.getInt("num_heads"));
  };
  Attention attention{read(0), read(1), read(2)};
  if (Tensor pastKey = node.getOptional(6))
    prependPast(attention, pastKey, node.getInput(7));
  node.setOutput(attention.key, 1);
  node.setOutput(attention.value, 2);
  node.setOutput(attendWithPadding(node, attention, node.getOptional(4),
                                   node.getOptional(5)));
}

static Attention readGroupedHeads(Node &node) {
  Tensor query = node.getFloatInput(0), key = node.getOptional(1);
  int64_t heads = node.getInt("num_heads"),
          groups = node.getInt("kv_num_heads");
  if (key || !query.getBuilder().require(llvm::isUInt<31>(heads) &&
                                             llvm::isUInt<31>(groups),
                                         "the number of heads is out of range"))
    return {splitHeads(query, heads), splitHeads(key, groups),
            splitHeads(node.getInput(2), groups)};
  Tensor packed = splitHeads(query, heads + 2 * groups);
  return {packed.slice(1, 0, heads), packed.slice(1, heads, groups),
          packed.slice(1, heads + groups, groups)};
}

static void importGroupQueryAttention(Node &node, GraphBuilder &b) {
  b.require(node.getInt("smooth_softmax", 0) <= 0,
            "smooth_softmax is not supported");
  Attention attention = readGroupedHeads(node);
  readScale(node, attention);
  attention.softcap = node.getFloat("softcap", 0);
  attention.isCausal = true;

  // A prompt starts at 0 and may be padded; later steps end at each length.
  Dim count = attention.query.getDim(2);
  Dim total = b.readSize(node.getInput(6), "total_sequence_length");
  Tensor lengths = node.getInput(5).cast(b.ops.getI64Type()).flatten() + 1;
  attention.offset = (lengths - count) * b.ifEqual(total, count, 0, 1);

  Tensor cosines = node.getOptional(7), sines = node.getOptional(8),
         positions = node.getOptional(9);
  if (bool isInterleaved = node.getFlag("rotary_interleaved");
      node.getFlag("do_rotary")) {
    if (!positions)
      positions = attention.offset.unsqueeze(1) + b.getIota(count);
    for (Tensor *x : {&attention.query, &attention.key})
      *x = rotate(*x, cosines.gather(positions, 0), sines.gather(positions, 0),
                  isInterleaved);
  }
  for (auto [i, x] :
       llvm::enumerate(std::array{&attention.key, &attention.value})) {
    Tensor past = node.getOptional(3 + i);
    if (!past)
      past = x->slice(2, 0, 0);
    Dim growth = Dim::max(total - past.getDim(2), 0);
    *x = writeToCache(past.pad({0, 0}, {growth, 0}), *x, attention.offset, 2);
    node.setOutput(*x, 1 + i);
  }
  attention.addMask(attention.isWithin(lengths));
  if (int64_t window = node.getInt("local_window_size", -1); window >= 0)
    attention.addMask(isLess(Dim(-window), attention.getDistances()));
  if (Tensor bias = node.getOptional(10))
    attention.addMask(
        bias.pad(Dim(0), attention.key.getDim(2) - bias.getDim(-1)));
  node.setOutput(joinHeads(attention.compute()));
}

static void importRotaryByPosition(Node &node, GraphBuilder &b) {
  b.require(node.getFloat("scale", 1) == 1 &&
                !node.getFlag("is_packed_batching"),
            "scale and is_packed_batching are not supported");
  Tensor x = node.getFloatInput(0), positions = node.getInput(1),
         cosines = node.getInput(2);
  int64_t heads = node.getInt("num_heads", 0),
          width = node.getInt("rotary_embedding_dim", 0);
  bool isFlat = x.getRank() != 4;
  if (isFlat && heads == 0)
    heads = Dim::floorDiv(x.getDim(2), 2 * cosines.getDim(1)).getStaticSize();
  if (isFlat)
    x = splitHeads(x, heads);
  // One position is that of the first token.
  if (positions.getRank() < 2)
    positions = (positions.reshape({}) + b.getIota(x.getDim(2))).unsqueeze(0);
  Dim pairs = Dim::floorDiv(width != 0 ? width : x.getDim(3), 2);
  auto lookUp = [&](Tensor table) {
    return table.slice(1, 0, pairs).gather(positions, 0);
  };
  x = rotate(x, lookUp(cosines), lookUp(node.getInput(3)),
             node.getFlag("interleaved"));
  node.setOutput(isFlat ? joinHeads(x) : x);
}

Family getMicrosoftOperators() {
  static constexpr Operator operators[] = {
      {"com.microsoft.Attention", 1, importPackedAttention,
       "No rotary embedding, shared cache, or mask of start positions."},
      {"com.microsoft.BiasGelu", 1, importGelu<false>},
      {"com.microsoft.DynamicQuantizeMatMul", 1, importDynamicQuantizeMatMul},
      {"com.microsoft.EmbedLayerNormalization", 1, importEmbedLayerNorm<false>},
      {"com.microsoft.FastGelu", 1, importGelu<true>},
      {"com.microsoft.FusedConv", 1, importFusedConv},
      {"com.microsoft.FusedGemm", 1, importFusedGemm,
       "The activations of FusedConv."},
      {"com.microsoft.FusedMatMul", 1, importFusedMatMul},
      {"com.microsoft.Gelu", 1, importGelu<false>},
      {"com.microsoft.GroupQueryAttention", 1, importGroupQueryAttention,
       "No quantised cache, head sinks or norms. Copies the cache."},
      {"com.microsoft.MatMulIntegerToFloat", 1, importMatMulIntegerToFloat},
      {"com.microsoft.MultiHeadAttention", 1, importMultiHeadAttention,
       "No packed inputs or shared cache."},
      {"com.microsoft.QAttention", 1, importQuantizedAttention,
       "The limits of Attention."},
      {"com.microsoft.QEmbedLayerNormalization", 1, importEmbedLayerNorm<true>},
      {"com.microsoft.QuickGelu", 1, importQuickGelu},
      {"com.microsoft.RotaryEmbedding", 1, importRotaryByPosition},
      {"com.microsoft.SkipLayerNormalization", 1, importSkipNorm<LayerNormOp>,
       "No outputs of statistics."},
      {"com.microsoft.SkipSimplifiedLayerNormalization", 1,
       importSkipNorm<RmsNormOp>, "No outputs of statistics."},
  };
  return {"ONNX Runtime's fused operators", operators};
}

} // namespace kiln::onnx
