// Imports attention, and the operators around it in a transformer.

#include "Attention.h"
#include "Operators.h"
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

/// Attention in separate steps, for what `kiln.attention` cannot express.
static Tensor computeInSteps(const Attention &attention, Tensor mask,
                             SmallVectorImpl<Tensor> &stages) {
  Dim groups = attention.key.getDim(1), heads = attention.query.getDim(1);
  auto multiply = [&](Tensor perHead, Tensor perGroup) {
    Tensor grouped =
        perHead.reshape(1, 1, {groups, Dim::floorDiv(heads, groups)});
    return matmul(grouped, perGroup.widen().unsqueeze(2)).merge(1, 2);
  };
  Tensor scores =
      multiply(attention.query.widen(), attention.key.moveAxis(3, 2)) *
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
  return multiply(weights,
                  attention.value.cast(attention.query.getElementType()))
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
      {"RotaryEmbedding", 23, importRotaryEmbedding},
      {"TensorScatter", 24, importTensorScatter, "Copies the cache."},
  };
  return {"Attention", operators};
}

} // namespace kiln::onnx
