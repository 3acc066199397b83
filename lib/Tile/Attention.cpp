// FlashAttention. A task takes some queries of one head, and for each step of
// keys, each of its tiles of queries runs
//
//   scores[query][key]      = query[query][:] . key[key][:]
//   weights[query][key]     = exp(scores - the query's greatest score so far)
//   output[query][feature] += weights[query][:] . value[:][feature]
//
// so that only one tile of scores exists at a time.

#include "Algorithms.h"
#include "TileEmitter.h"

#include "kiln/Dialect/CausalMask.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <cfloat>
#include <numbers>

namespace kiln::codegen {

/// The output is this many times smaller until it is divided by the sum of the
/// weights, as it could overflow before that.
constexpr double kHeadroom = 0x1p16;

namespace {
/// What each query has so far: its greatest score, the sum of its weights, and
/// its output. A task of one tile carries them through its loop, and any other
/// keeps them in memory.
class Running {
public:
  enum Part : uint8_t { Maximum, Sum, Output };

  Running(TileBuilder &b, const AttentionTiling &tiling, Type type,
          const Dim &features, const Dim &firstQuery)
      : b(b), tiling(tiling), firstQuery(firstQuery) {
    if (tiling.queries.size == tiling.queries.unit &&
        features.isAtMost(tiling.valueFeatures)) {
      carried.resize(3);
      return;
    }
    for (const Dim &width : {Dim(1), Dim(1), features}) {
      views.push_back(b.allocate(type, tiling.queries.size * width));
      views.back().axes = {{{tiling.queries.size, width}}, {{width, 1}}};
    }
  }

  Value get(Part part, const Span &queries, const Span &features = {0, 1}) {
    return views.empty() ? carried[part]
                         : b.load(locate(part, queries, features));
  }

  void set(Part part, Value value, const Span &queries,
           const Span &features = {0, 1}) {
    if (views.empty())
      carried[part] = b.broadcast(value, getShape(part));
    else
      b.store(value, locate(part, queries, features));
  }

  Values carried;

private:
  TileShape getShape(Part part) const {
    return {tiling.queries.unit, part == Output ? tiling.valueFeatures : 1};
  }

  Slice locate(Part part, const Span &queries, const Span &features) const {
    return {views[part],
            {queries.first - firstQuery, features.first},
            getShape(part),
            {queries.count, features.count}};
  }

  TileBuilder &b;
  const AttentionTiling &tiling;
  Dim firstQuery;
  SmallVector<View, 3> views;
};

class AttentionAlgorithm {
public:
  AttentionAlgorithm(TileBuilder &b, const AttentionTiling &tiling)
      : b(b), tiling(tiling), a(*b.analysis.matchAttention()), op(a.op),
        type(a.getAccumulatorType()),
        queryShape(b.analysis.getShape(op.getQuery())),
        valueShape(b.analysis.getShape(op.getValue())), keyCount(valueShape[2]),
        blocks(queryShape[2], tiling.queries),
        // A mask's lowest finite value would overflow in units of log 2.
        scoreUnit(tiling.usesExp2 && !op.getMask() ? std::numbers::log2e : 1) {}

  Dim build(const Dim &task) {
    auto [matrix, block] = b.divide(task, blocks.getCount());
    std::tie(batch, head) = b.divide(matrix, queryShape[1]);
    group = head;
    if (queryShape[1].isConstant() && valueShape[1].isConstant())
      group = b.divide(head, Dim::floorDiv(queryShape[1], valueShape[1])).first;
    // Under `causal` the last queries have the most to do, so they go first.
    std::tie(firstTile, endTile) = blocks.getUnits(
        b, op.getCausal() ? b.pin(blocks.getCount() - 1 - block) : block);
    Span all = blocks.getSpan(b, firstTile, endTile);
    forcedKeys = countForcedKeys();

    Running running(b, tiling, type, valueShape[3], all.first);
    forEachQueryTile([&](const Span &queries) { start(running, queries); });
    auto [firstKey, endKey] = findVisibleKeys(all);
    auto addStep = [&](const Dim &step, ValueRange before) {
      running.carried = before;
      Dim key = firstKey + step * tiling.keys;
      forEachQueryTile(
          [&](const Span &queries) { addKeys(running, queries, key, endKey); });
      return running.carried;
    };
    Dim steps =
        b.divide(endKey - firstKey + tiling.keys - 1, tiling.keys).first;
    running.carried = b.loop(0, steps, 1, Values(running.carried), addStep);
    forEachQueryTile([&](const Span &queries) { finish(running, queries); });
    return queryShape[0] * queryShape[1] * blocks.getCount();
  }

private:
  using enum Running::Part;
  using enum arith::CmpFPredicate;

  Value scalar(double value) { return b.getScalar(type, value); }

  void forEachQueryTile(function_ref<void(const Span &)> body) {
    b.loop(firstTile, endTile,
           [&](const Dim &tile) { body(blocks.getSpan(b, tile, tile + 1)); });
  }

  Values
  forEachFeatureTile(const Dim &features, int64_t size, ValueRange carried,
                     function_ref<Values(const Span &, ValueRange)> body) {
    return b.loop(0, Dim::ceilDiv(features, size), 1, carried,
                  [&](const Dim &i, ValueRange in) {
                    return body({i * size, getExtent(features, i * size, size)},
                                in);
                  });
  }

  void forEachValueTile(function_ref<void(const Span &)> body) {
    forEachFeatureTile(valueShape[3], tiling.valueFeatures, {},
                       [&](const Span &features, ValueRange) {
                         body(features);
                         return Values();
                       });
  }

  /// Some rows and features of one head of the queries, keys or values.
  Value load(unsigned operand, const Span &rows, const Span &features) {
    Shape shape = b.analysis.getShape(op->getOperand(operand));
    bool isQuery = operand == 0, isValue = operand == 2;
    Value tile =
        b.load({b.getView(isQuery   ? a.query
                          : isValue ? a.value
                                    : a.key,
                          {Loop{0, shape[0]}, Loop{1, shape[1]},
                           Loop{2, shape[2]}, Loop{3, shape[3]}}),
                {batch, isQuery ? head : group, rows.first, features.first},
                {isQuery ? tiling.queries.unit : tiling.keys,
                 isValue ? tiling.valueFeatures : tiling.keyFeatures},
                {rows.count, features.count}});
    return tiling.widens ? b.convert<arith::ExtFOp>(tile, type) : tile;
  }

  /// An emitter whose tiles are `queries` by some keys or features.
  TileEmitter sweep(Point &point, const Span &queries, const Dim &allColumns,
                    int64_t size, const Span &columns) {
    point = {batch, head, {}, {}};
    return TileEmitter(b)
        .along(0,
               Sweep::of(Loop{2, queryShape[2]}, tiling.queries.unit)
                   .over(queries),
               point)
        .along(1, Sweep::of(Loop{3, allColumns}, size).over(columns), point);
  }

  //===--------------------------------------------------------------------===//
  // The keys that count
  //===--------------------------------------------------------------------===//

  /// All the keys where none may be skipped, and otherwise 0.
  Dim countForcedKeys() {
    auto guard = op->getAttrOfType<IntegerAttr>(kGuardAttr);
    if (!guard)
      return keyCount;
    Value flags =
        TileEmitter(b)
            .readBroadcast(b.analysis.kernel.getArgument(guard.getInt()),
                           {batch, group})
            .value;
    Value flag = b.extract(flags);
    return b.select(b.make<arith::CmpFOp>(ORD, flag, flag), 0, keyCount);
  }

  /// The keys to compute for the queries before `end`, by positions alone.
  Dim countKeys(const Dim &end) {
    if (!op.getCausal() || forcedKeys == keyCount)
      return keyCount;
    return b.pin(Dim::min(keyCount, end + forcedKeys));
  }

  /// The keys from the first tile that `query` sees to the last. A mask hides a
  /// key with false, -inf or the lowest finite value; but a row of nothing but
  /// that value attends to all its keys alike.
  std::pair<Dim, Dim> scanMask(const Dim &query) {
    Dim count = countKeys(query + 1);
    auto visit = [&](const Sweep &keys, int64_t, ValueRange seen) {
      Point point{batch, head, query, {}};
      TileEmitter emitter = TileEmitter(b).along(1, keys, point);
      Value visible =
          emitter.toValue(emitter.readBroadcast(op.getMask(), point));
      if (!getElementTypeOrSelf(visible).isInteger(1))
        visible =
            b.map<arith::CmpFOp>(UGT, b.convert<arith::ExtFOp>(visible, type),
                                 scalar(type.isF64() ? -DBL_MAX : -FLT_MAX));
      Value any = b.extract(b.reduce(vector::CombiningKind::OR,
                                     b.broadcast(visible, {1, keys.size}), 1,
                                     keys.span.count));
      const Dim &key = keys.span.first;
      Dim begin = toDim(seen[0]), end = toDim(seen[1]);
      return Values{b.materialize(b.select(any, Dim::min(begin, key), begin)),
                    b.materialize(b.select(any, key + keys.size, end))};
    };
    constexpr int64_t kScannedKeys = 16;
    Values seen =
        forEachTile(b, Sweep::of(Loop{3, keyCount}, kScannedKeys), {0, count},
                    1, {b.materialize(count), b.materialize(0)}, visit);
    Dim begin = toDim(seen[0]), end = toDim(seen[1]);
    Value seesAny = b.isLess(0, end);
    return {b.select(seesAny, begin, 0),
            b.select(seesAny, Dim::min(end, count), count)};
  }

  /// A range of keys outside which `queries` give no weight.
  std::pair<Dim, Dim> findVisibleKeys(const Span &queries) {
    Dim end = queries.first + queries.count, count = countKeys(end);
    if (!op.getMask() || !tiling.keyUnit || forcedKeys == keyCount)
      return {0, count};
    ArrayRef<int64_t> shape = getTensorType(op.getMask()).getShape();
    bool rowsDiffer =
        op.getCausal() || (shape.size() > 1 && shape.end()[-2] != 1);
    auto addQuery = [&](const Dim &i, ValueRange range) {
      Dim from = toDim(range[0]), to = toDim(range[1]);
      auto widen = [&] {
        auto [first, last] = scanMask(end - 1 - i);
        return Values{b.materialize(Dim::min(from, first)),
                      b.materialize(Dim::max(to, last))};
      };
      return b.branch(b.isLess(to - from, count), widen,
                      [&] { return Values(range); });
    };
    Values range = b.loop(0, rowsDiffer ? queries.count : 1, 1,
                          {b.materialize(count), b.materialize(0)}, addQuery);
    Dim first = Dim::max(toDim(range[0]) - forcedKeys, 0);
    return {b.divide(first, tiling.keyUnit).first * tiling.keyUnit,
            b.pin(Dim::max(toDim(range[1]), forcedKeys))};
  }

  //===--------------------------------------------------------------------===//
  // Scores
  //===--------------------------------------------------------------------===//

  Value applyMask(Value scores, const Span &queries, const Span &keys) {
    Point point;
    TileEmitter emitter = sweep(point, queries, keyCount, tiling.keys, keys);
    Value mask = emitter.toValue(emitter.readBroadcast(op.getMask(), point));
    if (getElementTypeOrSelf(mask).isInteger(1))
      return b.map<arith::SelectOp>(mask, scores, scalar(-INFINITY));
    return b.map<arith::AddFOp>(scores, b.convert<arith::ExtFOp>(mask, type));
  }

  /// `scores` for the first `count` keys of the tile, and `rest` beyond.
  Value keepFirst(Value count, Value scores, Value rest) {
    // It pays to narrow the indices where every tile compares them.
    auto narrow = [&](Value index) {
      return tiling.keyUnit
                 ? b.convert<arith::IndexCastOp>(index, b.getI32Type())
                 : index;
    };
    Value key = narrow(b.iota(1, tiling.keys));
    return b.map<arith::SelectOp>(
        b.map<arith::CmpIOp>(arith::CmpIPredicate::slt, key, narrow(count)),
        scores, rest);
  }

  /// Hides the keys beyond the last, and under `causal` those after a query.
  /// Where every step has a whole tile, only those at the edges pay for it.
  Value hideKeys(Value scores, const Span &queries, const Span &keys) {
    bool isPadded = !tiling.keyUnit && keys.count != tiling.keys;
    if (!op.getCausal() && !isPadded)
      return scores;
    auto hide = [&] {
      Value kept = scores, hidden = scalar(-INFINITY);
      if (op.getCausal()) {
        Value later = hidden;
        if (auto added = op->getAttrOfType<FloatAttr>(kAddedMaskAttr))
          later = b.map<arith::AddFOp>(
              scores, scalar(added.getValueAsDouble() * scoreUnit));
        kept = keepFirst(
            b.iota(0, tiling.queries.unit, queries.first + 1 - keys.first),
            scores, later);
      }
      return Values{
          isPadded ? keepFirst(b.materialize(keys.count), kept, hidden) : kept};
    };
    if (tiling.keyUnit)
      return hide()[0];
    Dim visible =
        op.getCausal() ? Dim::min(keyCount, queries.first + 1) : keyCount;
    return b.branch(b.isLess(visible, keys.first + tiling.keys), hide,
                    [&] { return Values{scores}; })[0];
  }

  Value computeScores(const Span &queries, const Span &keys) {
    // Keys that are converted anyway take a small scale first, since a product
    // may overflow where its scaled form does not.
    double scale = op.getScale().convertToDouble() * scoreUnit;
    bool scalesKeys = tiling.widens && std::abs(scale) <= 1;
    // Otherwise the queries take its power of two, which does not round them.
    bool scalesQueries = !tiling.widens && !getElementType().isF16() &&
                         scale != 0 && std::abs(scale) < 1;
    double early = scalesQueries ? std::ldexp(1.0, std::ilogb(scale)) : 1;
    Value zeros = b.broadcast(scalar(0), {tiling.queries.unit, tiling.keys});
    Value scores = forEachFeatureTile(
        queryShape[3], tiling.keyFeatures, zeros,
        [&](const Span &features, ValueRange before) {
          Value lhs = load(0, queries, features), rhs = load(1, keys, features);
          if (scalesQueries)
            lhs = b.map<arith::MulFOp>(
                lhs, b.make<arith::ConstantOp>(
                         b.getFloatAttr(getElementType(), early)));
          if (scalesKeys)
            rhs = b.map<arith::MulFOp>(rhs, scalar(scale));
          return Values{b.dot(lhs, b.transpose(rhs), before[0], features.count,
                              tiling.dot)};
        })[0];
    if (!scalesKeys)
      scores = b.map<arith::MulFOp>(scores, scalar(scale / early));
    if (op.getMask())
      scores = applyMask(scores, queries, keys);
    return hideKeys(scores, queries, keys);
  }

  //===--------------------------------------------------------------------===//
  // The online softmax
  //===--------------------------------------------------------------------===//

  void start(Running &running, const Span &queries) {
    running.set(Maximum, scalar(-INFINITY), queries);
    running.set(Sum, scalar(0), queries);
    forEachValueTile([&](const Span &features) {
      running.set(Output, scalar(0), queries, features);
    });
  }

  /// exp(score - shift)
  Value weigh(Value score, Value shift) {
    Value exponent = b.map<arith::SubFOp>(score, shift);
    if (!tiling.usesExp2)
      return b.map<math::ExpOp>(exponent);
    if (scoreUnit == 1)
      exponent = b.map<arith::MulFOp>(exponent, scalar(std::numbers::log2e));
    return b.make<math::Exp2Op>(exponent, arith::FastMathFlags::afn);
  }

  void addKeys(Running &running, const Span &queries, const Dim &firstKey,
               const Dim &endKey) {
    if (!tiling.keyUnit)
      return addTile(running, queries,
                     {firstKey, getExtent(keyCount, firstKey, tiling.keys)});
    Dim end = Dim::min(endKey, countKeys(queries.first + queries.count));
    Span keys{firstKey, getExtent(end, firstKey, tiling.keys)};
    // The steps end with the last keys of the task's last tile.
    if (end == endKey || !running.carried.empty())
      return addTile(running, queries, keys);
    b.when(b.isLess(firstKey, end), [&] { addTile(running, queries, keys); });
  }

  void addTile(Running &running, const Span &queries, const Span &keys) {
    using enum vector::CombiningKind;
    Value scores = computeScores(queries, keys);
    Dim length = tiling.keyUnit ? keys.count : tiling.keys;

    // This ignores a NaN score, which reaches the result through its weight.
    Value before = running.get(Maximum, queries);
    Value maximum =
        b.map<arith::MaxNumFOp>(before, b.reduce(MAXNUMF, scores, 1, length));
    // While every key is hidden, -inf - -inf would make a NaN of nothing.
    Value shift = b.map<arith::SelectOp>(
        b.map<arith::CmpFOp>(OEQ, maximum, scalar(-INFINITY)), scalar(0),
        maximum);
    Value decay = weigh(before, shift), weights = weigh(scores, shift);
    Value sum = b.map<arith::MulFOp>(running.get(Sum, queries), decay);
    sum = b.map<arith::AddFOp>(sum, b.reduce(ADD, weights, 1, length));
    running.set(Maximum, maximum, queries);
    running.set(Sum, sum, queries);

    // Whichever operand is converted anyway gives the headroom.
    auto shrink = [&](Value tile) {
      return getHeadroom() == 1
                 ? tile
                 : b.map<arith::MulFOp>(tile, scalar(1 / getHeadroom()));
    };
    if (!tiling.widens)
      weights = b.convert<arith::TruncFOp>(shrink(weights), getElementType());
    forEachValueTile([&](const Span &features) {
      Value output =
          b.map<arith::MulFOp>(running.get(Output, queries, features), decay);
      Value values = load(2, keys, features);
      output = b.dot(weights, tiling.widens ? shrink(values) : values, output,
                     length, tiling.dot);
      running.set(Output, output, queries, features);
    });
  }

  Type getElementType() { return op.getType().getElementType(); }
  /// Values of f16 are too small to overflow.
  double getHeadroom() { return getElementType().isF16() ? 1 : kHeadroom; }

  /// Divides the output by the sum, zeroes it if the op says to, and stores it.
  void finish(Running &running, const Span &queries) {
    Value sum = running.get(Sum, queries);
    Value factor = b.map<arith::DivFOp>(scalar(getHeadroom()), sum);
    Value isKept = op.getZeroRows() == ZeroRows::None
                       ? b.isLess(0, keyCount)
                       : b.map<arith::CmpFOp>(
                             op.getZeroRows() == ZeroRows::NaN ? ONE : UNE, sum,
                             scalar(0));
    forEachValueTile([&](const Span &features) {
      Value output =
          b.map<arith::MulFOp>(running.get(Output, queries, features), factor);
      output = b.map<arith::SelectOp>(isKept, output, scalar(0));
      Point point;
      TileEmitter emitter =
          sweep(point, queries, valueShape[3], tiling.valueFeatures, features);
      emitter.define(op, b.convert<arith::TruncFOp>(output, getElementType()));
      emitter.write(a.result, point);
    });
  }

  TileBuilder &b;
  const AttentionTiling &tiling;
  Attention a;
  AttentionOp op;
  /// That of the scores and sums.
  Type type;
  Shape queryShape, valueShape;
  Dim keyCount;
  Blocks blocks;
  /// What scores are kept multiplied by.
  double scoreUnit;

  /// `group` is the head of the keys and values.
  Dim batch, head, group, firstTile, endTile, forcedKeys;
};
} // namespace

Dim buildTask(TileBuilder &b, const AttentionTiling &tiling, const Dim &task) {
  return AttentionAlgorithm(b, tiling).build(task);
}

} // namespace kiln::codegen
