// Finds and converts the elements of a paged cache, and merges the parts of an
// attention over it.

#include "kiln/Backends/Common/PagedCache.h"
#include "kiln/Backends/Common/OnlineSoftmax.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>

namespace kiln::codegen {

template <typename Op>
PagedCache::PagedCache(KernelBuilder &b, Op op, Buffer elements, Value keys)
    : elements(elements), tokens(b.analysis.getDim(keys, 0)),
      sequenceCount(b.analysis.getDim(op.getTable(), 0)),
      columns(b.analysis.getDim(op.getTable(), 1)),
      heads(op.getCache().getType().getDimSize(1)),
      keyFeatures(getTensorType(keys).getDimSize(2)),
      valueFeatures(op.getCache().getType().getDimSize(2) - keyFeatures),
      blockTokens(op.getCache().getType().getDimSize(3)), b(b),
      table(b.getArgument(op.getTable())),
      sequences(b.getArgument(op.getSequences())),
      positions(b.getArgument(op.getPositions())),
      blocks(b.analysis.getDim(op.getCache(), 0)) {}

PagedCache::PagedCache(KernelBuilder &b, CacheWriteOp op)
    : PagedCache(b, op, b.getResult(0), op.getKey()) {}

PagedCache::PagedCache(KernelBuilder &b, PagedAttentionOp op)
    : PagedCache(b, op, b.getArgument(op.getCache()), op.getQuery()) {}

Dim PagedCache::loadIndex(Buffer list, const Dim &at, const Dim &limit) const {
  Value index =
      b.make<arith::IndexCastOp>(b.getIndexType(), b.load(list, at, {}));
  return toDim(b.make<arith::MinUIOp>(index, b.materialize(limit - 1)));
}

Dim PagedCache::getSequence(const Dim &token) const {
  return loadIndex(sequences, token, sequenceCount);
}

Dim PagedCache::getPosition(const Dim &token) const {
  return loadIndex(positions, token, columns * blockTokens);
}

Dim PagedCache::locateBlock(const Dim &sequence, const Dim &column,
                            const Dim &head) const {
  Dim block = loadIndex(table, sequence * columns + column, blocks);
  return b.pin((block * heads + head) * (keyFeatures + valueFeatures) *
               blockTokens);
}

Value PagedCache::load(const Lanes &address, LaneSet lanes) const {
  return b.convert<arith::ExtFOp>(b.load(elements, address, lanes),
                                  b.getF32Type());
}

void PagedCache::store(Value value, const Lanes &address, LaneSet lanes) const {
  b.store(b.convert<arith::TruncFOp>(value, elements.elementType), elements,
          address, lanes);
}

Value capScore(KernelBuilder &b, PagedAttentionOp op, Value score) {
  if (!op.getSoftcap())
    return score;
  OnlineSoftmax softmax(b);
  double limit = op.getSoftcap()->convertToDouble();
  Value ratio =
      b.make<arith::MulFOp>(score, softmax.constant(1 / limit, score));
  return b.make<arith::MulFOp>(b.make<math::TanhOp>(ratio),
                               softmax.constant(limit, score));
}

Dim getFirstVisible(PagedAttentionOp op, const Dim &end) {
  std::optional<int64_t> window = op.getWindow();
  return window ? Dim::max(end - *window, 0) : 0;
}

std::pair<Dim, Dim> getShare(KernelBuilder &b, const Dim &begin, const Dim &end,
                             const Dim &part, const Dim &parts) {
  auto getEdge = [&](const Dim &index) {
    return b.pin(begin + b.divide((end - begin) * index, parts).first);
  };
  return {getEdge(part), getEdge(part + 1)};
}

void mergeParts(KernelBuilder &b, MergeAttentionOp op, const Dim &row,
                const Dim &first, int64_t count, int64_t width) {
  OnlineSoftmax softmax(b);
  Buffer input = b.getArgument(op.getInput());
  Dim parts = b.analysis.getDim(op.getInput(), 2);
  int64_t features = op.getType().getDimSize(2);
  int64_t vectors = llvm::divideCeilSigned(count, width);
  auto locate = [&](const Dim &part) {
    return (row * parts + part) * (features + 1);
  };
  auto loadLogSum = [&](const Dim &part) {
    return b.load(input, locate(part) + features, {});
  };
  auto getLanes = [&](int64_t v) {
    return b.getFirstLanes(count - v * width, width);
  };

  Value lowest = b.make<arith::ConstantOp>(b.getF32FloatAttr(-INFINITY));
  Value maximum =
      b.loop(0, parts, 1, lowest, [&](const Dim &part, ValueRange in) {
        return Values{softmax.getGreater(loadLogSum(part), in[0])};
      })[0];

  // The sum of the weights comes after those of the features.
  Values sums = llvm::map_to_vector(llvm::seq(vectors), [&](int64_t v) {
    return b.createSplat(b.getF32Type(), 0, getLanes(v).width);
  });
  sums.push_back(softmax.constant(0, lowest));
  sums = b.loop(0, parts, 1, sums, [&](const Dim &part, ValueRange in) {
    Value weight = softmax.getWeight(loadLogSum(part), maximum);
    Values out = llvm::map_to_vector(llvm::seq(vectors), [&](int64_t v) {
      LaneSet lanes = getLanes(v);
      Value term = b.load(input, {locate(part) + first + v * width, 1}, lanes);
      return b.make<math::FmaOp>(term, b.toVector(weight, lanes.width), in[v]);
    });
    out.push_back(b.make<arith::AddFOp>(in.back(), weight));
    return out;
  });

  Value factor = softmax.getReciprocal(sums.back());
  for (int64_t v : llvm::seq(vectors)) {
    LaneSet lanes = getLanes(v);
    b.store(b.make<arith::MulFOp>(sums[v], b.toVector(factor, lanes.width)),
            b.getResult(0), {row * features + first + v * width, 1}, lanes);
  }
}

} // namespace kiln::codegen
