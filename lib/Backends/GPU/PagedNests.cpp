// The kernels on a paged cache, on a GPU.
//
// A warp attends for one query head of one token, to one part of its keys. Its
// lanes first take 32 keys and then the features of their values, so that both
// are read in the order in which a block holds them.

#include "Nests.h"
#include "kiln/Backends/Common/OnlineSoftmax.h"
#include "kiln/Backends/Common/PagedCache.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>

namespace kiln::gpu {

namespace {
class PagedAttentionNest {
public:
  PagedAttentionNest(BlockBuilder &b, PagedAttentionOp op)
      : b(b), op(op), cache(b, op), softmax(b),
        queryHeads(op.getQuery().getType().getDimSize(1)),
        rounds(llvm::divideCeilSigned(cache.valueFeatures, kWarpLanes)),
        parts(op.getParts() ? b.analysis.getIndex(op.getParts()) : 1) {}

  Dim emit() {
    Dim warps = cache.tokens * queryHeads * parts;
    return b.forEachThread(warps * kWarpLanes, [&](const Dim &index) {
      Dim warp;
      std::tie(warp, lane) = b.divide(index, kWarpLanes);
      Dim part;
      std::tie(query, part) = b.divide(warp, parts);
      auto [token, queryHead] = b.divide(query, queryHeads);
      head = b.divide(queryHead, queryHeads / cache.heads).first;
      sequence = cache.getSequence(token);
      Dim end = cache.getPosition(token) + 1;
      auto [firstKey, endKey] =
          getShare(b, b.pin(getFirstVisible(op, end)), end, part, parts);

      Values totals(rounds + 2, scalar(0));
      totals.back() = scalar(-INFINITY);
      totals = b.loop(firstKey, endKey, kWarpLanes, totals,
                      [&](const Dim &key, ValueRange before) {
                        Dim count = b.pin(Dim::min(endKey - key, kWarpLanes));
                        return addKeys(key, count, before);
                      });
      finish(warp, totals);
    });
  }

private:
  Value scalar(double value) {
    return b.make<arith::ConstantOp>(b.getFloatAttr(b.getF32Type(), value));
  }

  /// The block that holds a position, and its place there.
  std::pair<Dim, Dim> locate(const Dim &position) {
    auto [column, place] = b.divide(position, cache.blockTokens);
    return {cache.locateBlock(sequence, column, head), place};
  }

  Value computeScore(const Dim &position) {
    constexpr int64_t kUnroll = 8;
    auto [block, place] = locate(position);
    auto addFeature = [&](const Dim &feature, int64_t, ValueRange in) {
      Value factor = b.load(b.getArgument(op.getQuery()),
                            query * cache.keyFeatures + feature, {});
      Value key = cache.load(cache.locateKey(block, place, feature), {});
      return Values{b.make<math::FmaOp>(factor, key, in[0])};
    };
    Value product =
        b.unrolledLoop(cache.keyFeatures, kUnroll, scalar(0), addFeature)[0];
    return capScore(b, op,
                    b.make<arith::MulFOp>(
                        product, scalar(op.getScale().convertToDouble())));
  }

  /// `before` is this lane's features of the output, its share of the sum of
  /// the weights, and the greatest score.
  Values addKeys(const Dim &firstKey, const Dim &count, ValueRange before) {
    Value score = b.make<arith::SelectOp>(
        b.isLess(lane, count),
        computeScore(firstKey + Dim::min(lane, count - 1)), scalar(-INFINITY));
    auto greater = [&](Value x, Value y) { return softmax.getGreater(x, y); };
    Value maximum =
        b.reduceThreads(greater(score, before.back()), kWarpLanes - 1, greater);
    Value weight = softmax.getWeight(score, maximum);
    Value decay = softmax.getWeight(before.back(), maximum);

    Values totals =
        llvm::map_to_vector(before.take_front(rounds), [&](Value x) {
          return b.make<arith::MulFOp>(x, decay);
        });
    totals = b.loop(0, count, 1, totals, [&](const Dim &i, ValueRange in) {
      return addValue(firstKey + i, takeFrom(i, weight), in);
    });
    totals.append(
        {b.make<math::FmaOp>(before[rounds], decay, weight), maximum});
    return totals;
  }

  Value takeFrom(const Dim &source, Value value) {
    auto toI32 = [&](const Dim &index) {
      return b.make<arith::IndexCastOp>(b.getI32Type(), b.materialize(index));
    };
    return mlir::gpu::ShuffleOp::create(b, value, toI32(source),
                                        toI32(kWarpLanes),
                                        mlir::gpu::ShuffleMode::IDX)
        .getShuffleResult();
  }

  Values addValue(const Dim &position, Value weight, ValueRange totals) {
    auto [block, place] = locate(position);
    return llvm::map_to_vector(llvm::seq(rounds), [&](int64_t round) {
      Dim feature =
          Dim::min(round * kWarpLanes + lane, cache.valueFeatures - 1);
      Value value = cache.load(cache.locateValue(block, place, feature), {});
      return b.make<math::FmaOp>(weight, value, totals[round]);
    });
  }

  void finish(const Dim &warp, ValueRange totals) {
    int64_t features = cache.valueFeatures;
    Dim at = warp * (features + !!op.getParts());
    Value sum =
        b.reduceThreads(totals[rounds], kWarpLanes - 1, [&](Value x, Value y) {
          return b.make<arith::AddFOp>(x, y);
        });
    Value factor = softmax.getReciprocal(sum);
    for (int64_t round : llvm::seq(rounds)) {
      Dim feature = round * kWarpLanes + lane;
      b.when(b.isLess(feature, features), [&] {
        b.store(b.make<arith::MulFOp>(totals[round], factor), b.getResult(0),
                at + feature, {});
      });
    }
    if (op.getParts())
      b.when(b.isLess(lane, 1), [&] {
        b.store(softmax.getLogSum(totals.back(), sum), b.getResult(0),
                at + features, {});
      });
  }

  BlockBuilder &b;
  PagedAttentionOp op;
  PagedCache cache;
  OnlineSoftmax softmax;
  /// `rounds` is the features of the output that each lane holds.
  int64_t queryHeads, rounds;
  Dim parts;
  Dim lane, query, head, sequence;
};
} // namespace

static Dim emitWrite(BlockBuilder &b, CacheWriteOp op) {
  PagedCache cache(b, op);
  int64_t features = std::max(cache.keyFeatures, cache.valueFeatures);
  auto write = [&](const Dim &index) {
    auto [row, feature] = b.divide(index, features);
    auto [token, head] = b.divide(row, cache.heads);
    auto [column, place] =
        b.divide(cache.getPosition(token), cache.blockTokens);
    Dim block = cache.locateBlock(cache.getSequence(token), column, head);
    auto copy = [&](Value tensor, int64_t count, const Dim &to) {
      b.when(b.isLess(feature, count), [&] {
        cache.store(b.load(b.getArgument(tensor), row * count + feature, {}),
                    to, {});
      });
    };
    copy(op.getKey(), cache.keyFeatures,
         cache.locateKey(block, place, feature));
    copy(op.getValue(), cache.valueFeatures,
         cache.locateValue(block, place, feature));
  };
  return b.forEachThread(cache.tokens * cache.heads * features, write);
}

static Dim emitMerge(BlockBuilder &b, MergeAttentionOp op) {
  Shape shape = b.analysis.getShape(op);
  return b.forEachThread(Dim::product(shape), [&](const Dim &index) {
    auto [row, feature] = b.divide(index, shape[2]);
    mergeParts(b, op, row, feature, /*count=*/1, /*width=*/1);
  });
}

Dim emitPaged(BlockBuilder &b, Operation *op) {
  return llvm::TypeSwitch<Operation *, Dim>(op)
      .Case([&](CacheWriteOp write) { return emitWrite(b, write); })
      .Case([&](MergeAttentionOp merge) { return emitMerge(b, merge); })
      .Case([&](PagedAttentionOp attention) {
        return PagedAttentionNest(b, attention).emit();
      });
}

} // namespace kiln::gpu
