// Fused attention with an online softmax, on the contraction engine.
//
// Everything is computed transposed, with one query in each vector lane:
//
//   scores[key][query]      = key[key][:] . query[query][:]
//   output[feature][query] += value[:][feature] . weights[:][query]
//
// Keys and values are then the tile's broadcast operand, read in place whatever
// their strides, and the softmax needs no operation across lanes. Keys come in
// blocks; only one block's scores exist at a time.

#include "ElementEmitter.h"
#include "Nests.h"
#include "RegisterTile.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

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
        queryShape(b.analysis.getShape(op.getQuery())),
        valueShape(b.analysis.getShape(op.getValue())) {}

  Dim emit() {
    queries = b.allocateScratch(type, queryShape[3] * panelWidth);
    scores = b.allocateScratch(type, schedule.getDepth() * panelWidth);
    output = b.allocateScratch(type, valueShape[3] * panelWidth);

    EvenRuns panelRuns(Dim::ceilDiv(queryShape[2], panelWidth),
                       schedule.getTaskColumns() / panelWidth);
    auto [heads, run] = b.divide(b.task, panelRuns.count);
    std::tie(batch, head) = b.divide(heads, queryShape[1]);
    bool isGrouped = queryShape[1].isConstant() && valueShape[1].isConstant();
    group =
        isGrouped
            ? b.divide(head, Dim::floorDiv(queryShape[1], valueShape[1])).first
            : head;
    auto [begin, end] = panelRuns.get(b, run);
    b.loop(begin, end, [&](const Dim &panel) {
      firstQuery = panel * panelWidth;
      emitPanel();
    });
    return queryShape[0] * queryShape[1] * panelRuns.count;
  }

private:
  /// The softmax so far: the greatest score, and the sum of exp(score - that).
  struct Running {
    Values maxima, sums;
  };

  Value splat(double value) { return b.createSplat(type, value, width); }

  Value widen(Value value) {
    if (getElementTypeOrSelf(value) == type)
      return value;
    auto vector = dyn_cast<VectorType>(value.getType());
    return b.make<arith::ExtFOp>(vector ? vector.clone(type) : type, value);
  }

  Value loadInput(const StridedAccess &input, const Dim &ofHead, const Dim &row,
                  const Lanes &feature, LaneSet lanes = {},
                  const Dim &offset = 0) {
    const Shape &strides = input.strides;
    Dim first = input.offset + batch * strides[0] + ofHead * strides[1] +
                row * strides[2] + feature.base * strides[3] + offset;
    return widen(b.load(b.getArgument(input.buffer),
                        {first, feature.step * strides[3]}, lanes));
  }

  Lanes locate(const Dim &row, int64_t vector) const {
    return {row * panelWidth + vector * width, 1};
  }

  /// Past the last query, lanes repeat it; their results are not stored.
  bool hasSpareLanes() const {
    return Dim::floorDiv(queryShape[2], panelWidth) * panelWidth !=
           queryShape[2];
  }

  void packQueries() {
    b.loop(0, panelWidth, [&](const Dim &lane) {
      Dim query = firstQuery + lane;
      if (hasSpareLanes())
        query = b.pin(Dim::min(query, queryShape[2] - 1));
      b.forEachVector(
          queryShape[3], width, 1, [&](const Dim &feature, LaneSet lanes) {
            Value value = loadInput(a.query, head, query, {feature, 1}, lanes);
            Value scale = b.createSplat(type, op.getScale().convertToDouble(),
                                        lanes.width);
            b.store(
                b.make<arith::MulFOp>(b.toVector(value, lanes.width), scale),
                queries, {feature * panelWidth + lane, panelWidth}, lanes);
          });
    });
  }

  Value applyMask(Value score, const Dim &key, int64_t vector) {
    Lanes query(firstQuery + vector * width, 1);
    ArrayRef<int64_t> shape = getTensorType(op.getMask()).getShape();
    if (hasSpareLanes())
      query = b.combine<arith::MinSIOp>(query, queryShape[2] - 1, {width});
    Position all{batch, head, query, key};
    Position position(ArrayRef(all).take_back(shape.size()));
    for (auto [index, size] : llvm::zip_equal(position, shape))
      if (size == 1)
        index = Lanes();
    Value mask = b.toVector(
        ElementEmitter(b, {width}).read(op.getMask(), position), width);
    if (getElementTypeOrSelf(mask).isInteger(1))
      return b.make<arith::SelectOp>(mask, score, splat(-INFINITY));
    return b.make<arith::AddFOp>(score, widen(mask));
  }

  Value hideLaterKey(Value score, const Dim &key, int64_t vector) {
    // Relative to the panel, positions are small enough for narrow lanes.
    Type i32 = b.getI32Type();
    Value lanes = b.make<arith::ConstantOp>(
        DenseElementsAttr::get(VectorType::get(width, i32),
                               ArrayRef(llvm::to_vector(llvm::seq<int32_t>(
                                   vector * width, (vector + 1) * width)))));
    Value ahead =
        b.make<arith::IndexCastOp>(i32, b.materialize(key - firstQuery));
    Value isVisible = b.make<arith::CmpIOp>(arith::CmpIPredicate::sle,
                                            b.toVector(ahead, width), lanes);
    return b.make<arith::SelectOp>(isVisible, score, splat(-INFINITY));
  }

  /// Ignores a NaN score, which reaches the result through its weight.
  Value getGreater(Value score, Value maximum) {
    return b.make<arith::SelectOp>(
        b.make<arith::CmpFOp>(arith::CmpFPredicate::OGT, score, maximum), score,
        maximum);
  }

  /// Applies `update` to the element of each key and vector.
  Values forEachScore(ArrayRef<Dim> keys, Values tile,
                      Value (AttentionNest::*update)(Value, const Dim &,
                                                     int64_t)) {
    for (int64_t i : llvm::seq(std::ssize(tile)))
      tile[i] = (this->*update)(tile[i], keys[i / vectors], i % vectors);
    return tile;
  }

  /// Stores the scores of `count` keys, and returns the new maxima. The last
  /// tile repeats the last key.
  Values computeScores(const Dim &firstKey, const Dim &count,
                       ValueRange maxima) {
    int64_t rows = schedule.getTileRows();
    RegisterTile registers{rows, vectors, schedule.getUnroll()};
    return b.loop(0, count, rows, maxima, [&](const Dim &row, ValueRange in) {
      auto keys = llvm::map_to_vector<8>(llvm::seq(rows), [&](int64_t i) {
        return b.pin(firstKey + Dim::min(row + i, count - 1));
      });
      Values tile = registers.accumulate(
          b, Values(rows * vectors, splat(0)),
          DepthLoop{queryShape[3], a.key.strides[3], panelWidth},
          [&](int64_t i, int64_t, const Dim &offset) {
            return loadInput(a.key, group, keys[i], {}, {}, offset);
          },
          [&](int64_t vector, const Dim &offset) {
            return b.load(queries, {offset + vector * width, 1}, {width});
          });
      if (op.getMask())
        tile = forEachScore(keys, tile, &AttentionNest::applyMask);
      if (op.getCausal())
        tile = b.branch(
            b.isLess(firstQuery, keys.back()),
            [&] {
              return forEachScore(keys, tile, &AttentionNest::hideLaterKey);
            },
            [&] { return tile; });

      Values greatest(in);
      for (int64_t i : llvm::seq(std::ssize(tile))) {
        b.store(tile[i], scores, locate(row + i / vectors, i % vectors),
                {width});
        greatest[i % vectors] = getGreater(tile[i], greatest[i % vectors]);
      }
      return greatest;
    });
  }

  /// Turns scores into exp(score - shift), and adds these to `sums`.
  Values computeWeights(const Dim &count, ValueRange shifts, ValueRange sums) {
    return b.unrolledLoop(
        count, 2, sums, [&](const Dim &row, int64_t, ValueRange in) {
          return llvm::map_to_vector(llvm::seq(vectors), [&](int64_t v) {
            Value score = b.load(scores, locate(row, v), {width});
            Value weight =
                b.make<math::ExpOp>(b.make<arith::SubFOp>(score, shifts[v]));
            b.store(weight, scores, locate(row, v), {width});
            return b.make<arith::AddFOp>(in[v], weight);
          });
        });
  }

  /// output = output * decays + value^T . weights
  void accumulateOutput(const Dim &firstKey, const Dim &count,
                        ValueRange decays) {
    RowTiles tiles(valueShape[3], schedule.getTileRows());
    tiles.forEach(b, 0, tiles.count, [&](const Dim &, ArrayRef<Dim> features) {
      RegisterTile registers{std::ssize(features), vectors,
                             schedule.getUnroll()};
      auto locateSum = [&](int64_t i) {
        return locate(features[i / vectors], i % vectors);
      };
      Values sums = llvm::map_to_vector(
          llvm::seq(registers.rows * vectors), [&](int64_t i) {
            return b.make<arith::MulFOp>(b.load(output, locateSum(i), {width}),
                                         decays[i % vectors]);
          });
      sums = registers.accumulate(
          b, sums, DepthLoop{count, a.value.strides[2], panelWidth},
          [&](int64_t i, int64_t, const Dim &offset) {
            return loadInput(a.value, group, firstKey, features[i], {}, offset);
          },
          [&](int64_t vector, const Dim &offset) {
            return b.load(scores, {offset + vector * width, 1}, {width});
          });
      for (auto [i, sum] : llvm::enumerate(sums))
        b.store(sum, output, locateSum(i), {width});
    });
  }

  Running addKeys(const Dim &firstKey, const Dim &count,
                  const Running &before) {
    Running after{computeScores(firstKey, count, before.maxima), {}};
    Values shifts, decays;
    for (int64_t v : llvm::seq(vectors)) {
      // While every key is hidden, -inf - -inf would make a NaN of nothing.
      Value isHidden = b.make<arith::CmpFOp>(arith::CmpFPredicate::OEQ,
                                             after.maxima[v], splat(-INFINITY));
      shifts.push_back(
          b.make<arith::SelectOp>(isHidden, splat(0), after.maxima[v]));
      decays.push_back(b.make<math::ExpOp>(
          b.make<arith::SubFOp>(before.maxima[v], shifts[v])));
      after.sums.push_back(b.make<arith::MulFOp>(before.sums[v], decays[v]));
    }
    after.sums = computeWeights(count, shifts, after.sums);
    accumulateOutput(firstKey, count, decays);
    return after;
  }

  /// Divides the output by the sums, and zeroes the rows that the op says to.
  void normalize(ValueRange sums) {
    using enum arith::CmpFPredicate;
    Value hasKeys = b.toVector(b.isLess(0, valueShape[2]), width);
    for (auto [v, sum] : llvm::enumerate(sums)) {
      Value factor = b.make<arith::DivFOp>(splat(1), sum), isKept = hasKeys;
      if (op.getZeroRows() != ZeroRows::None)
        isKept = b.make<arith::CmpFOp>(
            op.getZeroRows() == ZeroRows::NaN ? ONE : UNE, sum, splat(0));
      b.loop(0, valueShape[3], [&](const Dim &feature) {
        Lanes address = locate(feature, v);
        Value mean =
            b.make<arith::MulFOp>(b.load(output, address, {width}), factor);
        b.store(b.make<arith::SelectOp>(isKept, mean, splat(0)), output,
                address, {width});
      });
    }
  }

  void storeResults() {
    Type elementType = op.getType().getElementType();
    Dim count = hasSpareLanes()
                    ? Dim::min(queryShape[2] - firstQuery, panelWidth)
                    : panelWidth;
    b.loop(0, count, [&](const Dim &lane) {
      b.forEachVector(
          valueShape[3], width, 1, [&](const Dim &feature, LaneSet lanes) {
            Value value = b.load(
                output, {feature * panelWidth + lane, panelWidth}, lanes);
            if (elementType != type)
              value = b.make<arith::TruncFOp>(
                  VectorType::get(lanes.width, elementType), value);
            ElementEmitter emitter(b, lanes);
            emitter.define(op, value);
            emitter.write(0, a.result,
                          {batch, head, firstQuery + lane, Lanes(feature, 1)});
          });
    });
  }

  void emitPanel() {
    packQueries();
    b.loop(0, valueShape[3] * vectors, [&](const Dim &i) {
      b.store(splat(0), output, {i * width, 1}, {width});
    });

    Dim keys = valueShape[2];
    if (op.getCausal())
      keys = b.pin(Dim::min(keys, firstQuery + panelWidth));
    Values state(vectors, splat(-INFINITY));
    state.append(vectors, splat(0));
    int64_t block = schedule.getDepth();
    state = b.loop(0, keys, block, state, [&](const Dim &first, ValueRange in) {
      Running next = addKeys(first, b.pin(Dim::min(keys - first, block)),
                             {in.take_front(vectors), in.drop_front(vectors)});
      next.maxima.append(next.sums);
      return next.maxima;
    });
    normalize(ValueRange(state).drop_front(vectors));
    storeResults();
  }

  KernelBuilder &b;
  const Attention &a;
  AttentionOp op;
  ScheduleAttr schedule;
  Type type;
  int64_t width, panelWidth, vectors;
  Shape queryShape, valueShape;
  /// Each is [row][query], for one panel of queries.
  Buffer queries, scores, output;

  /// Where the task is; `group` is the head of the keys and values.
  Dim batch, head, group, firstQuery;
};
} // namespace

Dim emitAttention(KernelBuilder &b, const Attention &attention,
                  ScheduleAttr schedule) {
  return AttentionNest(b, attention, schedule).emit();
}

} // namespace kiln::cpu
