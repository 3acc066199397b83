// Fused attention with an online softmax, on the contraction engine.
//
// A task takes some queries of one head. For each block of keys, each of its
// tiles of queries runs
//
//   scores[query][key]      = query[query][:] . key[key][:]
//   weights[query][key]     = exp(scores - the query's greatest score so far)
//   output[query][feature] += weights[query][:] . value[:][feature]
//
// so that only one tile's scores for one block exist at a time.

#include "AttentionOperands.h"
#include "Nests.h"
#include "RegisterTile.h"
#include "kiln/Backends/Common/ElementEmitter.h"
#include "kiln/Backends/Common/OnlineSoftmax.h"

#include "kiln/Dialect/CausalMask.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <cmath>

namespace kiln::cpu {

namespace {
class AttentionNest {
public:
  AttentionNest(KernelBuilder &b, const Attention &attention,
                ScheduleAttr schedule)
      : b(b), a(attention), op(attention.op), schedule(schedule),
        type(a.getAccumulatorType()), width(b.getVectorWidth(type)),
        panelWidth(schedule.getTileColumns()), vectors(panelWidth / width),
        softmax(b), operands(b, attention, schedule),
        features(operands.valueShape[3]),
        outputPitch(roundUp(features, panelWidth)) {}

  Dim emit() {
    int64_t rows = schedule.getTaskRows();
    scores =
        b.allocateScratch(type, schedule.getTileRows() * schedule.getDepth());
    output = b.allocateScratch(type, rows * outputPitch);
    for (Buffer *state : {&maxima, &sums, &decays})
      *state = b.allocateScratch(type, rows * width);

    const Shape &shape = operands.queryShape;
    RowTiles tiles(shape[2], schedule.getTileRows());
    EvenRuns runs(tiles.count, rows / schedule.getTileRows());
    auto [heads, run] = b.divide(b.task, runs.count);
    std::tie(batch, head) = b.divide(heads, shape[1]);
    auto [firstTile, endTile] = runs.get(b, run);
    firstQuery = b.pin(tiles.getFirstRow(firstTile));
    Dim endQuery = b.pin(tiles.getFirstRow(endTile));

    operands.stage(batch, head, firstQuery, endQuery);
    b.loop(firstQuery, endQuery, [&](const Dim &query) { start(query); });
    auto [firstKey, endKey] = operands.findVisibleKeys(firstQuery, endQuery);
    b.loopBy(firstKey, endKey, schedule.getDepth(), [&](const Dim &key) {
      Dim end = b.pin(Dim::min(key + schedule.getDepth(), endKey));
      tiles.forEach(b, firstTile, endTile,
                    [&](const Dim &, ArrayRef<Dim> queries) {
                      addKeys(queries, key, end);
                    });
    });
    b.loop(firstQuery, endQuery, [&](const Dim &query) { finish(query); });
    return shape[0] * shape[1] * runs.count;
  }

private:
  /// A tile's queries, and the keys that it is adding.
  struct Block {
    ArrayRef<Dim> queries;
    Dim firstKey, keys;
  };

  Value splat(double value) { return b.createSplat(type, value, width); }

  Value get(Buffer state, const Dim &query) {
    return b.load(state, {(query - firstQuery) * width, 1}, {width});
  }
  void set(Buffer state, const Dim &query, Value value) {
    b.store(value, state, {(query - firstQuery) * width, 1}, {width});
  }

  Dim locateScores(const Block &block, const Dim &query) const {
    return (query - block.queries.front()) * schedule.getDepth();
  }
  Dim locateOutput(const Dim &query) const {
    return (query - firstQuery) * outputPitch;
  }

  void start(const Dim &query) {
    set(maxima, query, splat(-INFINITY));
    set(sums, query, splat(0));
    b.loopBy(0, outputPitch, width, [&](const Dim &feature) {
      b.store(splat(0), output, {locateOutput(query) + feature, 1}, {width});
    });
  }

  void computeScores(const Block &block) {
    RegisterTile registers{std::ssize(block.queries), vectors,
                           schedule.getUnroll()};
    auto rows =
        b.pinAll(llvm::map_to_vector<8>(block.queries, [&](const Dim &query) {
          return operands.locateQuery(query);
        }));
    b.loopBy(0, block.keys, panelWidth, [&](const Dim &key) {
      Dim panel = b.pin(operands.locateKeys(block.firstKey + key));
      Values tile = registers.accumulate(
          b, Values(registers.rows * vectors, splat(0)),
          DepthLoop{operands.queryShape[3], 1, panelWidth},
          [&](int64_t i, int64_t, const Dim &offset) {
            return b.load(operands.queries, rows[i] + offset, {});
          },
          [&](int64_t v, const Dim &offset) {
            return b.load(operands.keys, {panel + offset + v * width, 1},
                          {width});
          });
      for (int64_t i : llvm::seq(std::ssize(tile))) {
        Dim row = locateScores(block, block.queries[i / vectors]);
        b.store(tile[i], scores, {row + key + i % vectors * width, 1}, {width});
      }
    });
  }

  /// Masks a query's scores, with -inf up to the end of their last vector, and
  /// finds its new maximum and how much less its earlier weights now count.
  void updateMaximum(const Block &block, const Dim &query) {
    Dim row = locateScores(block, query);
    Dim count = block.keys;
    if (op.getCausal())
      count = b.pin(Dim::max(Dim::min(count, query + 1 - block.firstKey), 0));
    if (auto added = op->getAttrOfType<FloatAttr>(kAddedMaskAttr)) {
      b.loop(count, block.keys, [&](const Dim &key) {
        Value score = b.load(scores, row + key, {});
        Value penalty = softmax.constant(added.getValueAsDouble(), score);
        b.store(b.make<arith::AddFOp>(score, penalty), scores, row + key, {});
      });
      count = block.keys;
    }
    auto visit = [&](const Dim &key, LaneSet lanes, ValueRange in) {
      Value score = b.load(scores, {row + key, 1}, {lanes.width});
      if (op.getMask())
        score = operands.applyMask(score, query, block.firstKey + key, lanes);
      Value isKey = lanes.mask;
      if (lanes.width < width)
        isKey = b.resize(b.createSplat(b.getI1Type(), 1, lanes.width), width);
      if (isKey)
        score = b.make<arith::SelectOp>(isKey, b.resize(score, width),
                                        splat(-INFINITY));
      if (isKey || op.getMask())
        b.store(score, scores, {row + key, 1}, {width});
      // Two chains take turns.
      return Values{in[1], softmax.getGreater(score, in[0])};
    };
    Value before = get(maxima, query);
    Values chains = b.forEachVector(count, width, 2, {before, before}, visit);
    if (op.getCausal())
      b.loopBy(roundUp(count, width), block.keys, width, [&](const Dim &key) {
        b.store(splat(-INFINITY), scores, {row + key, 1}, {width});
      });

    auto greater = [&](Value x, Value y) { return softmax.getGreater(x, y); };
    Value after = b.reduceLanes(greater(chains[0], chains[1]), greater);
    set(maxima, query, after);
    set(decays, query, softmax.getWeight(before, after));
  }

  /// Turns a query's scores into weights, and adds these to its sums.
  void computeWeights(const Block &block, const Dim &query) {
    if (schedule.getPrefetch())
      operands.prefetchNextHead(query);
    Value shift = softmax.getShift(get(maxima, query));
    Value sum = b.make<arith::MulFOp>(get(sums, query), get(decays, query));
    sum = b.unrolledLoop(
        b.pin(Dim::ceilDiv(block.keys, width)), 2, sum,
        [&](const Dim &v, int64_t, ValueRange in) {
          Lanes address(locateScores(block, query) + v * width, 1);
          Value score = b.load(scores, address, {width});
          Value weight =
              b.make<math::ExpOp>(b.make<arith::SubFOp>(score, shift));
          b.store(weight, scores, address, {width});
          return Values{b.make<arith::AddFOp>(in[0], weight)};
        })[0];
    set(sums, query, sum);
  }

  /// output = output * decays + weights . values
  void accumulateOutput(const Block &block) {
    RegisterTile registers{std::ssize(block.queries), vectors,
                           schedule.getUnroll()};
    auto rows =
        b.pinAll(llvm::map_to_vector<8>(block.queries, [&](const Dim &query) {
          return locateScores(block, query);
        }));
    b.loopBy(0, features, panelWidth, [&](const Dim &feature) {
      auto locateSum = [&](int64_t i) -> Lanes {
        return {locateOutput(block.queries[i / vectors]) + feature +
                    i % vectors * width,
                1};
      };
      Dim panel = b.pin(operands.locateValues(block.firstKey, feature));
      Values tile = registers.accumulate(
          b, Values(registers.rows * vectors, splat(0)),
          DepthLoop{block.keys, 1, panelWidth},
          [&](int64_t i, int64_t, const Dim &offset) {
            return b.load(scores, rows[i] + offset, {});
          },
          [&](int64_t v, const Dim &offset) {
            return b.load(operands.values, {panel + offset + v * width, 1},
                          {width});
          });
      // A tile may repeat its last query, so every load comes before any store.
      for (auto [i, sum] : llvm::enumerate(tile))
        sum =
            b.make<vector::FMAOp>(b.load(output, locateSum(i), {width}),
                                  get(decays, block.queries[i / vectors]), sum);
      for (auto [i, sum] : llvm::enumerate(tile))
        b.store(sum, output, locateSum(i), {width});
    });
  }

  void addKeys(ArrayRef<Dim> queries, const Dim &firstKey, Dim endKey) {
    if (op.getCausal())
      endKey = Dim::min(endKey, operands.countKeys(queries.back()));
    Block block{queries, firstKey, b.pin(endKey - firstKey)};
    b.when(b.isLess(0, block.keys), [&] {
      computeScores(block);
      // In loops of their own, the rows' long dependency chains overlap.
      b.loop(queries.front(), queries.back() + 1,
             [&](const Dim &query) { updateMaximum(block, query); });
      b.loop(queries.front(), queries.back() + 1,
             [&](const Dim &query) { computeWeights(block, query); });
      accumulateOutput(block);
    });
  }

  /// Divides the output by the sum, zeroes it if the op says to, and stores it.
  void finish(const Dim &query) {
    using enum arith::CmpFPredicate;
    Value sum = b.reduceLanes(get(sums, query), [&](Value x, Value y) {
      return b.make<arith::AddFOp>(x, y);
    });
    Value factor = b.make<arith::DivFOp>(splat(kValueHeadroom), sum);
    Value isKept = b.toVector(b.isLess(0, operands.valueShape[2]), width);
    if (op.getZeroRows() != ZeroRows::None)
      isKept = b.make<arith::CmpFOp>(
          op.getZeroRows() == ZeroRows::NaN ? ONE : UNE, sum, splat(0));

    Type elementType = op.getType().getElementType();
    b.forEachVector(features, width, 1, [&](const Dim &feature, LaneSet lanes) {
      Value value = b.load(output, {locateOutput(query) + feature, 1}, {width});
      value = b.make<arith::SelectOp>(
          isKept, b.make<arith::MulFOp>(value, factor), splat(0));
      value = b.resize(value, lanes.width);
      ElementEmitter emitter(b, lanes);
      emitter.define(op, b.convert<arith::TruncFOp>(value, elementType));
      emitter.write(0, a.result, {batch, head, query, Lanes(feature, 1)});
    });
  }

  KernelBuilder &b;
  const Attention &a;
  AttentionOp op;
  ScheduleAttr schedule;
  Type type;
  int64_t width, panelWidth, vectors;
  OnlineSoftmax softmax;
  AttentionOperands operands;
  Dim features, outputPitch;
  /// [query][key] for one tile, and [query][feature] for the task.
  Buffer scores, output;
  /// A vector for each query: its greatest score in every lane, the sum of its
  /// weights spread over the lanes, and the factor for the weights before.
  Buffer maxima, sums, decays;
  Dim batch, head, firstQuery;
};
} // namespace

Dim emitAttention(KernelBuilder &b, const Attention &attention,
                  ScheduleAttr schedule) {
  return AttentionNest(b, attention, schedule).emit();
}

} // namespace kiln::cpu
