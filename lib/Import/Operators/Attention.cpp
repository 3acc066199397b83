// Imports attention, and the operators around it in a transformer.

#include "Attention.h"
#include "Operators.h"
#include "kiln/Composite/ControlFlow.h"
#include "kiln/Dialect/Constants.h"

#include <cmath>
#include <limits>

namespace kiln::onnx {

using enum ShapeConstraint::Relation;

constexpr double kHidden = -std::numeric_limits<double>::infinity();

Tensor splitHeads(Tensor x, int64_t heads) {
  GraphBuilder &b = x.getBuilder();
  b.require(x.getRank() == 3, "an input must be [batch, length, features]");
  b.require(heads > 0, "the number of heads must be positive");
  return x.reshape(2, 1, {heads, Dim::floorDiv(x.getDim(2), heads)})
      .moveAxis(2, 1);
}

Tensor joinHeads(Tensor x) { return x.moveAxis(1, 2).merge(2, 2); }

void Attention::addMask(Tensor mask) {
  if (!mask)
    return;
  if (mask.isBool())
    visible = visible ? visible & mask : mask;
  else if (mask = mask.cast(query.getElementType()); bias)
    bias = bias + mask;
  else
    bias = mask;
}

Tensor Attention::getDistances() const {
  GraphBuilder &b = query.getBuilder();
  Tensor positions = b.getIota(query.getDim(2)).unsqueeze(1);
  if (offset)
    positions = positions + offset.flatten().alignTo(0, 4);
  return b.getIota(key.getDim(2)) - positions;
}

Tensor Attention::isWithin(Tensor lengths) const {
  GraphBuilder &b = query.getBuilder();
  return isLess(
      b.getIota(key.getDim(2)),
      lengths.cast(b.ops.getI64Type()).reshape(query.getDim(0)).alignTo(0, 4));
}

/// The product of each head's matrix with that of its group of heads.
static Tensor multiplyByGroups(Tensor perHead, Tensor perGroup) {
  Dim groups = perGroup.getDim(1), heads = perHead.getDim(1);
  Tensor grouped =
      perHead.reshape(1, 1, {groups, Dim::floorDiv(heads, groups)});
  return matmul(grouped, perGroup.widen().unsqueeze(2)).merge(1, 2);
}

/// Attention in separate steps, for what `kiln.attention` cannot express.
static Tensor computeInSteps(const Attention &attention, Tensor mask,
                             SmallVectorImpl<Tensor> &stages) {
  Tensor scores =
      multiplyByGroups(attention.query.widen(), attention.key.moveAxis(3, 2)) *
      *attention.scale;
  stages.push_back(scores);
  if (attention.softcap > 0)
    scores = (scores / attention.softcap).apply<TanhOp>() * attention.softcap;
  stages.push_back(scores);
  if (mask && mask.isBool())
    mask = where(mask, 0,
                 mask.getBuilder().getScalar(scores.getElementType(), kHidden));
  stages.push_back(mask ? scores + mask.widen() : scores);
  Tensor weights = stages.back().apply<SoftmaxOp>(3);
  if (mask)
    weights = where(
        isEqual(mask.reduce(ReduceKind::Max, mask.getRank() - 1), kHidden), 0,
        weights);
  stages.push_back(weights);
  return multiplyByGroups(
             weights, attention.value.cast(attention.query.getElementType()))
      .cast(attention.query.getElementType());
}

Tensor Attention::compute(SmallVectorImpl<Tensor> *stages) {
  GraphBuilder &b = query.getBuilder();
  if (!b.require(query.getRank() == 4 && key.getRank() == 4 &&
                     value.getRank() == 4,
                 "query, key and value differ in rank"))
    return {b};
  if (std::optional<int64_t> features = query.getDim(3).getConstant()) {
    scale = scale.value_or(1 / std::sqrt(std::max<double>(*features, 1)));
  } else if (!scale) {
    Tensor size =
        b.getSizes(query.getDim(3)).cast(query.widen().getElementType());
    query = query / size.apply<SqrtOp>().cast(query.getElementType());
    scale = 1;
  }
  bool needsSteps = stages || softcap > 0;
  if (isCausal && (offset || needsSteps)) {
    addMask(isAtMost(getDistances(), 0));
    isCausal = false;
  }
  Tensor mask = bias && visible ? where(visible, bias, kHidden)
                : bias          ? bias
                                : visible;
  mask = mask.stretchTo(
      {query.getDim(0), query.getDim(1), query.getDim(2), key.getDim(2)});
  SmallVector<Tensor> unused;
  if (needsSteps)
    return computeInSteps(*this, mask, stages ? *stages : unused);
  return query.apply<AttentionOp>(key, value.cast(query.getElementType()),
                                  mask.getValue(), APFloat(*scale), isCausal,
                                  mask ? ZeroRows::Masked : ZeroRows::None);
}

/// A mask may be shorter than the keys, and then hides the rest.
static Tensor extendMask(Tensor mask, const Dim &keys, int64_t opset) {
  if (!mask || (opset < 24 && mask.getDim(-1) == 1))
    return mask;
  mask.getBuilder().check(mask.getDim(-1), AtMost, keys,
                          "the mask covers {0} keys, but there are only {1}");
  Type type = mask.getElementType();
  return mask.pad(Dim(0), keys - mask.getDim(-1),
                  mask.isBool() ? getScalarAttr(type, 0)
                                : getIdentity(ReduceKind::Max, type));
}

static void importAttention(Node &node, GraphBuilder &b) {
  // The softmax is always taken in f32 or better.
  node.ignore({"softmax_precision", "q_num_heads", "kv_num_heads"});
  bool isFlat = node.getInput(0).getRank() == 3;
  auto readHeads = [&](size_t input, StringRef count) {
    Tensor x = node.getFloatInput(input);
    return isFlat ? splitHeads(x, node.getInt(count)) : x;
  };
  Attention attention{readHeads(0, "q_num_heads"), readHeads(1, "kv_num_heads"),
                      readHeads(2, "kv_num_heads")};
  if (node.has("scale"))
    attention.scale = node.getFloat("scale");
  attention.softcap = node.getFloat("softcap", 0);
  attention.isCausal = node.getFlag("is_causal");
  if (Tensor pastKey = node.getOptional(4)) {
    attention.key = concat({pastKey, attention.key}, 2);
    attention.value = concat({node.getInput(5), attention.value}, 2);
    attention.offset = b.getSizes(pastKey.getDim(2));
  } else if (Tensor lengths = node.getOptional(6)) {
    attention.offset = lengths - attention.query.getDim(2);
    attention.addMask(attention.isWithin(lengths));
  }
  node.setOutput(attention.key, 1);
  node.setOutput(attention.value, 2);

  attention.addMask(extendMask(node.getOptional(3), attention.key.getDim(2),
                               node.getOpset()));
  if (int64_t left = node.getInt("left_window_size", -1); left >= 0)
    attention.addMask(isAtMost(Dim(-left), attention.getDistances()));
  if (int64_t right = node.getInt("right_window_size", -1); right >= 0)
    attention.addMask(isAtMost(attention.getDistances(), Dim(right)));

  SmallVector<Tensor> stages;
  Tensor result = attention.compute(node.hasOutput(3) ? &stages : nullptr);
  node.setOutput(isFlat ? joinHeads(result) : result);
  if (size_t stage = node.getInt("qk_matmul_output_mode", 0);
      stage < stages.size())
    node.setOutput(stages[stage].cast(result.getElementType()), 3);
}

/// `x` over the root of its number of features, which may be dynamic.
static Tensor scaleByFeatures(Tensor x, const Dim &features) {
  if (std::optional<int64_t> known = features.getConstant())
    return x * (1 / std::sqrt(std::max<double>(*known, 1)));
  return x / x.getBuilder()
                 .getSizes(features)
                 .cast(x.getElementType())
                 .apply<SqrtOp>();
}

static void importFlexAttention(Node &node, GraphBuilder &b) {
  Attention attention{node.getFloatInput(0), node.getFloatInput(1),
                      node.getFloatInput(2)};
  if (node.has("scale"))
    attention.scale = node.getFloat("scale");
  Tensor query = attention.query.widen();
  Type type = query.getElementType();
  Type precision = node.getElementType("softmax_precision", type);
  if (!node.has("score_mod") && !node.has("prob_mod") && precision == type)
    return node.setOutput(attention.compute());

  b.require(query.getRank() == 4 && attention.key.getRank() == 4 &&
                attention.value.getRank() == 4,
            "the inputs must be [batch, heads, length, features]");
  auto modify = [&](StringRef graph, Tensor x) {
    if (!node.has(graph) || b.failed())
      return x;
    SmallVector<Tensor> results =
        expectTensors(b, node.importSubgraph(graph, Datum(x)), graph);
    return b.require(results.size() == 1 &&
                         results[0].getElementType() == precision,
                     graph + " must give one tensor like its input")
               ? results[0].reshape(x.getShape())
               : Tensor(b);
  };
  Tensor scores = multiplyByGroups(query, attention.key.moveAxis(3, 2));
  scores = attention.scale ? scores * *attention.scale
                           : scaleByFeatures(scores, query.getDim(3));
  scores = modify("score_mod", scores.cast(precision));
  Tensor weights = modify("prob_mod", scores.apply<SoftmaxOp>(3));
  node.setOutput(multiplyByGroups(weights.cast(type), attention.value)
                     .cast(attention.query.getElementType()));
}

/// A loop over the tokens, whose state is [batch, heads, 1, keys, values].
static void importLinearAttention(Node &node, GraphBuilder &b) {
  node.ignore({"chunk_size"});
  int64_t queryHeads = node.getInt("q_num_heads"),
          keyHeads = node.getInt("kv_num_heads"),
          valueHeads = node.getInt("v_num_heads", 0);
  int64_t heads = valueHeads != 0 ? valueHeads : keyHeads;
  if (!b.require(std::min({queryHeads, keyHeads, heads}) > 0 &&
                     heads % keyHeads == 0 &&
                     (valueHeads != 0 ? queryHeads == keyHeads
                                      : queryHeads % keyHeads == 0),
                 "the numbers of heads do not fit each other"))
    return;
  StringRef rule = node.getChoice("update_rule",
                                  {"gated_delta", "linear", "gated", "delta"});
  // Each is [batch, heads, the heads that share a state, length, features].
  auto read = [&](size_t index, int64_t count) {
    Tensor x = splitHeads(node.getFloatInput(index).widen(), count);
    if (count < heads)
      x = x.gather(b.getIota(heads) / Dim(heads / count), 1);
    return x.reshape(1, 1, {heads, std::max<int64_t>(count / heads, 1)});
  };
  Tensor query = read(0, queryHeads), key = read(1, keyHeads),
         value = read(2, heads);
  Tensor decay =
      rule.contains("gated") ? read(4, heads).apply<ExpOp>() : Tensor(b);
  Tensor beta =
      rule.contains("delta")
          ? node.getFloatInput(5).widen().moveAxis(1, 2).unsqueeze(2).unsqueeze(
                4)
          : Tensor(b);
  Dim length = query.getDim(3);
  for (Tensor x : {key, value, decay, beta})
    if (x)
      b.check(x.getDim(3), Equal, length,
              "the inputs have lengths {0} and {1}");
  double scale = node.getFloat("scale", 0);
  query = scale != 0 ? query * scale : scaleByFeatures(query, query.getDim(4));

  Tensor past = node.getOptional(3);
  Type type = node.getInput(0).getElementType();
  Type stateType = past ? past.getElementType() : type;
  Shape shape{query.getDim(0), heads, 1, key.getDim(4), value.getDim(4)};
  Tensor initial =
      past ? past.widen().reshape(shape)
           : b.getScalar(query.getElementType(), 0).broadcast(shape);
  auto step = [&](const Dim &token, ArrayRef<Tensor> states) {
    auto row = [&](Tensor x) { return x.slice(3, token, 1); };
    auto column = [&](Tensor x) { return x.at(3, token).unsqueeze(4); };
    Tensor state = decay ? states[0] * column(decay) : states[0];
    Tensor change = row(value);
    if (beta)
      change = row(beta) * (change - matmul(row(key), state));
    state = (state + column(key) * change).reshape(shape);
    Iteration next{{state}, {matmul(query.at(3, token), state.squeeze(2))}};
    if (node.hasOutput(2))
      next.items.push_back(state.squeeze(2).cast(stateType));
    return next;
  };
  SmallVector<Tensor> results = buildLoop(b, length, initial, step);
  if (b.failed())
    return;
  // Without a token, the stacks' other sizes are unknown.
  Shape outputShape{length, shape[0], std::max(queryHeads, heads) * shape[4]};
  node.setOutput(results[1].reshape(outputShape).moveAxis(0, 1).cast(type));
  node.setOutput(results[0].squeeze(2).cast(stateType), 1);
  if (node.hasOutput(2))
    node.setOutput(results[2]
                       .reshape({length, shape[0], heads, shape[3], shape[4]})
                       .moveAxis(0, 1),
                   2);
}

Tensor rotate(Tensor x, Tensor cosines, Tensor sines, bool isInterleaved) {
  Dim pairs = cosines.getDim(-1), rest = x.getDim(3) - 2 * pairs;
  // Each pair's members lie along one axis, which reversing swaps.
  int64_t axis = isInterleaved ? 4 : 3;
  Tensor paired =
      x.slice(3, 0, 2 * pairs)
          .widen()
          .reshape(3, 1, isInterleaved ? Shape{pairs, 2} : Shape{2, pairs});
  auto spread = [&](Tensor table) {
    return table.widen().unsqueeze(1).unsqueeze(axis);
  };
  Tensor signs =
      x.getBuilder().getFloats({-1, 1}).cast(paired.getElementType());
  Tensor rotated =
      paired * spread(cosines) +
      paired.slice(axis, 1, 2, -1) * (spread(sines) * signs.alignTo(axis, 5));
  rotated = rotated.merge(3, 2).cast(x.getElementType());
  return rest == 0 ? rotated
                   : concat({rotated, x.slice(3, 2 * pairs, rest)}, 3);
}

static void importRotaryEmbedding(Node &node, GraphBuilder &b) {
  Tensor x = node.getFloatInput(0), cosines = node.getInput(1),
         sines = node.getInput(2);
  bool isFlat = x.getRank() != 4;
  if (int64_t heads = node.getInt("num_heads", 0); isFlat)
    x = splitHeads(x, heads);
  if (Tensor positions = node.getOptional(3)) {
    cosines = cosines.gather(positions, 0);
    sines = sines.gather(positions, 0);
  }
  int64_t width = node.getInt("rotary_embedding_dim", 0);
  b.require(cosines.getRank() == 3,
            "the tables must give [batch, length, pairs]");
  b.check(2 * cosines.getDim(-1), Equal, width != 0 ? width : x.getDim(3),
          "the tables rotate {0} features, not {1}");
  x = rotate(x, cosines, sines, node.getFlag("interleaved"));
  node.setOutput(isFlat ? joinHeads(x) : x);
}

Tensor writeToCache(Tensor cache, Tensor update, Tensor starts, int64_t axis,
                    bool wraps) {
  GraphBuilder &b = cache.getBuilder();
  Dim batch = cache.getDim(0), room = cache.getDim(axis),
      count = update.getDim(axis);
  starts = starts.reshape({batch, 1});
  if (!wraps) {
    auto extreme = [&](ReduceKind kind) {
      return b.readSize(starts.reduce(kind), "the start");
    };
    b.check(0, AtMost, extreme(ReduceKind::Min),
            "cannot write at position {1}");
    b.check(extreme(ReduceKind::Max), AtMost, room - count,
            "cannot write at position {0}; the last that fits is {1}");
  }
  // Each position of the cache looks up the row of the update that lands there.
  Tensor row = b.getIota(room) - starts;
  if (wraps)
    row = (row % room + room) % room;
  Tensor nearest = clamp(row, 0, count - 1);
  Tensor written = update.moveAxis(axis, 1).merge(0, 2).gather(
      nearest + (b.getIota(batch) * count).unsqueeze(1), 0);
  Tensor isWritten = isEqual(row, nearest).alignTo(0, cache.getRank());
  return where(isWritten.moveAxis(1, axis), written.moveAxis(1, axis), cache);
}

static void importTensorScatter(Node &node, GraphBuilder &b) {
  Tensor cache = node.getInput(0), starts = node.getOptional(2);
  int64_t axis = node.getAxis(-2, cache.getRank());
  b.require(axis > 0, "axis cannot be the batch's");
  if (!starts)
    starts = b.getScalar(b.ops.getI64Type(), 0).broadcast(cache.getDim(0));
  bool wraps = node.getChoice("mode", {"linear", "circular"}) == "circular";
  node.setOutput(writeToCache(cache, node.getInput(1), starts, axis, wraps));
}

Family getAttentionOperators() {
  static constexpr Operator operators[] = {
      {"Attention", 23, importAttention,
       "`softcap` and the fourth output keep the scores in memory."},
      {"LinearAttention", 27, importLinearAttention,
       "Takes the tokens one at a time."},
      {"RotaryEmbedding", 23, importRotaryEmbedding},
      {"TensorScatter", 24, importTensorScatter, "Copies the cache."},
      {"ai.onnx.preview.FlexAttention", 1, importFlexAttention,
       "With a subgraph, the scores may be kept in memory."},
  };
  return {"Attention", operators};
}

} // namespace kiln::onnx
