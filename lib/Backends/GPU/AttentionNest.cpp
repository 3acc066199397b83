// FlashAttention. A block keeps some queries of one head in shared memory, and
// streams the keys and values past them:
//
//   scores[query][key]      = query[query][:] . key[key][:]
//   weights[query][key]     = exp(scores - the query's greatest score so far)
//   output[query][feature] += weights[query][:] . value[:][feature]
//
// A warp has whole rows of both products, so the softmax needs only shuffles.

#include "Engine.h"
#include "KernelAttributes.h"
#include "Pipeline.h"
#include "kiln/Backends/Common/OnlineSoftmax.h"

#include "kiln/Dialect/CausalMask.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <cmath>
#include <numbers>

namespace kiln::gpu {

using enum Axis;

/// Weights are this many times smaller until they are divided by their sum, as
/// the totals of huge values could overflow before that.
constexpr double kHeadroom = 0x1p16;

namespace {
class AttentionNest {
public:
  AttentionNest(BlockBuilder &b, const Attention &attention,
                ScheduleAttr schedule)
      : b(b), a(attention), op(attention.op), schedule(schedule),
        plan(b.analysis, attention, schedule), scorer(plan.getScorer()),
        mixer(plan.getMixer()), t(b, scorer.getWarps(), schedule.getTma(),
                                  plan.getResources().sharedBytes),
        ownRows(scorer.getLayout().project(Row, Row)),
        queryCount(plan.queries.getSize(Row)), keyCount(plan.keys.getSize(Row)),
        // A mask's lowest finite value would overflow in units of log 2.
        scoreUnit(op.getMask() ? 1 : std::numbers::log2e) {}

  Dim emit() {
    const Dim &heads = plan.queries.batch[1].size,
              &groups = plan.keys.batch[1].size;
    Dim queryTiles = Dim::ceilDiv(queryCount, plan.queryTile.rows);
    auto [matrix, tile] = b.divide(b.task, queryTiles);
    std::tie(batch, head) = b.divide(matrix, heads);
    Dim group = heads.isConstant() && groups.isConstant()
                    ? b.divide(head, Dim::floorDiv(heads, groups)).first
                    : head;
    // Under `causal` the last queries have the most to do, so they go first.
    firstQuery = b.pin(op.getCausal() ? queryTiles - 1 - tile : tile) *
                 plan.queryTile.rows;
    Dim seen = countKeysToRead(group);

    SharedTile queries{plan.queryTile, getSharedLayout(plan.queryTile),
                       plan.queries.type, t.getInt(plan.getQueryStart())};
    auto begin = [&] {
      Reader(t,
             {plan.queries, plan.queryTile, {batch, head}, Column, firstQuery})
          .copy(0, queries);
      return State{mixer.getZeros(t, b.getF32Type()),
                   Values(countRows(), t.getFloat(-INFINITY)),
                   Values(countRows(), t.getFloat(0))}
          .flatten();
    };
    auto step = [&](const Dim &index, ArrayRef<SharedTile> tiles,
                    ValueRange carried) {
      State state = unflatten(carried);
      addKeys(state, queries, tiles[0], tiles[1], index * plan.keyTile.rows);
      return state.flatten();
    };
    auto end = [&](ValueRange carried) { finish(unflatten(carried)); };
    Pipeline(t,
             {{plan.keys, plan.keyTile, {batch, group}, Row, 0},
              {plan.values, plan.valueTile, {batch, group}, Column, 0}},
             schedule, plan.getRingStart())
        .run(b.pin(Dim::ceilDiv(b.pin(seen), plan.keyTile.rows)),
             {begin, step, end, /*beginsWithCopies=*/true});
    return plan.queries.batch[0].size * heads * queryTiles;
  }

private:
  /// For each of its rows a thread has the greatest score so far, and the sum
  /// of the weights in its own columns.
  struct State {
    Values output, maxima, sums;

    Values flatten() const {
      return llvm::to_vector(llvm::concat<const Value>(output, maxima, sums));
    }
  };

  /// Without a guard, one tile of queries reaches every key.
  Dim countKeysToRead(const Dim &group) {
    auto guard = op->getAttrOfType<IntegerAttr>(kGuardAttr);
    if (!guard)
      return keyCount;
    Value sum = b.toValue(
        ElementEmitter(b, {}).readBroadcast(
            b.analysis.kernel.getArgument(guard.getInt()), {batch, group}),
        1);
    return b.select(b.make<arith::CmpFOp>(arith::CmpFPredicate::ORD, sum, sum),
                    Dim::min(keyCount, firstQuery + plan.queryTile.rows),
                    keyCount);
  }

  int64_t countRows() const { return ownRows.getInputSize(Register); }

  State unflatten(ValueRange values) const {
    ValueRange rows = values.take_back(2 * countRows());
    return {values.drop_back(rows.size()), rows.take_front(countRows()),
            rows.take_back(countRows())};
  }

  /// Which of this thread's rows a register of `product` is in.
  int64_t getRow(const Multiplier &product, size_t slot) const {
    Point at = product.getLayout()({Register, static_cast<int64_t>(slot)});
    return *ownRows.find(Register, {Row, at[Row]});
  }

  Value reduceRow(Value value, Combiner combine) {
    return t.reduceLanes(value, scorer.getLayout().getMask(Lane, Column),
                         combine);
  }

  /// Beyond the last query or key, the mask repeats the last one's.
  void applyMask(MutableArrayRef<Value> scores, const Dim &firstKey) {
    const Layout &layout = scorer.getLayout();
    auto locate = [&](Axis side, const Dim &first, const Dim &count,
                      int64_t slot) {
      Dim index = first + layout({Register, slot})[side];
      return isMultiple(count, plan.weightTile.getSize(side))
                 ? index
                 : b.pin(Dim::min(index, count - 1));
    };
    Dim query = firstQuery + t.getCoordinate(layout, Row);
    Dim key = firstKey + t.getCoordinate(layout, Column);
    for (int64_t slot : llvm::seq(std::ssize(scores))) {
      Position position{batch, head, locate(Row, query, queryCount, slot),
                        locate(Column, key, keyCount, slot)};
      Value mask = b.toValue(
          ElementEmitter(b, {}).readBroadcast(op.getMask(), position), 1);
      Value &score = scores[slot];
      if (mask.getType().isInteger(1))
        score = b.make<arith::SelectOp>(mask, score, t.getFloat(-INFINITY));
      else
        score = b.make<arith::AddFOp>(
            score, b.convert<arith::ExtFOp>(mask, score.getType()));
    }
  }

  /// Hides the keys beyond the last, and under `causal` those after a query.
  /// Only the tiles at these edges pay for it.
  Values hideKeys(ValueRange scores, const Dim &firstKey) {
    if (!op.getCausal() && isMultiple(keyCount, plan.keyTile.rows))
      return scores;
    auto countVisible = [&](const Dim &query) {
      return op.getCausal() ? Dim::min(keyCount, query + 1) : keyCount;
    };
    auto hide = [&] {
      const Layout &layout = scorer.getLayout();
      Dim query = firstQuery + t.getCoordinate(layout, Row);
      Dim key = firstKey + t.getCoordinate(layout, Column);
      auto visible =
          llvm::map_to_vector(llvm::seq(countRows()), [&](int64_t i) {
            return t.toInt(countVisible(query + ownRows({Register, i})[Row]) -
                           key);
          });
      auto added = op->getAttrOfType<FloatAttr>(kAddedMaskAttr);
      Value existing = t.toInt(keyCount - key);
      return llvm::map_to_vector(llvm::seq(std::ssize(scores)), [&](int64_t i) {
        auto unlessBeyond = [&](Value count, Value score, Value instead) {
          Value isWithin = b.make<arith::CmpIOp>(
              arith::CmpIPredicate::slt,
              t.getInt(layout({Register, i})[Column]), count);
          return b.make<arith::SelectOp>(isWithin, score, instead);
        };
        Value hidden = t.getFloat(-INFINITY);
        if (added)
          hidden = unlessBeyond(
              existing,
              b.make<arith::AddFOp>(
                  scores[i], t.getFloat(added.getValueAsDouble() * scoreUnit)),
              hidden);
        return unlessBeyond(visible[getRow(scorer, i)], scores[i], hidden);
      });
    };
    return b.branch(
        b.isLess(countVisible(firstQuery), firstKey + plan.keyTile.rows), hide,
        [&] { return Values(scores); });
  }

  /// exp(score - shift)
  Value weigh(Value score, Value shift) {
    return t.exp2(
        b.make<arith::MulFOp>(b.make<arith::SubFOp>(score, shift),
                              t.getFloat(std::numbers::log2e / scoreUnit)));
  }

  /// Turns `scores` into weights, and scales what came before to match them.
  void updateSoftmax(State &state, MutableArrayRef<Value> scores) {
    // This ignores a NaN score, which reaches the result through its weight.
    auto greater = [&](Value x, Value y) {
      return b.make<arith::MaxNumFOp>(x, y);
    };
    Values greatest = state.maxima, shifts, decays;
    for (auto [slot, score] : llvm::enumerate(scores)) {
      Value &maximum = greatest[getRow(scorer, slot)];
      maximum = greater(maximum, score);
    }
    for (auto [maximum, own, sum] :
         llvm::zip_equal(state.maxima, greatest, state.sums)) {
      Value before = std::exchange(maximum, reduceRow(own, greater));
      shifts.push_back(OnlineSoftmax(b).getShift(maximum));
      decays.push_back(weigh(before, shifts.back()));
      sum = b.make<arith::MulFOp>(sum, decays.back());
    }
    for (auto [slot, score] : llvm::enumerate(scores)) {
      int64_t row = getRow(scorer, slot);
      score = weigh(score, shifts[row]);
      // The sums shrink alike, so their quotient stays. f16 needs no room.
      if (!plan.values.type.isF16())
        score = b.make<arith::MulFOp>(score, t.getFloat(1 / kHeadroom));
      state.sums[row] = b.make<arith::AddFOp>(state.sums[row], score);
    }
    for (auto [slot, value] : llvm::enumerate(state.output))
      value = b.make<arith::MulFOp>(value, decays[getRow(mixer, slot)]);
  }

  void addKeys(State &state, const SharedTile &queries, const SharedTile &keys,
               const SharedTile &values, const Dim &firstKey) {
    Values scores = scorer.finish(
        t, scorer.multiply(t, queries, keys, scorer.getZeros(t, b.getF32Type()),
                           plan.keys.getSize(Column).getStaticSize()));
    Value scale = t.getFloat(op.getScale().convertToDouble() * scoreUnit);
    for (Value &score : scores)
      score = b.make<arith::MulFOp>(score, scale);
    if (op.getMask())
      applyMask(scores, firstKey);
    scores = hideKeys(scores, firstKey);
    updateSoftmax(state, scores);

    if (mixer.takesRegisters()) {
      state.output = mixer.finish(
          t, mixer.multiply(t, scorer, scores, values, state.output));
      return;
    }
    const TileShape &shape = plan.weightTile;
    SharedTile weights{shape, getExchangeLayout(shape.rows, shape.columns),
                       b.getF32Type(), t.getInt(plan.getWeightStart())};
    t.store(scores, weights, scorer.getLayout());
    t.synchronize();
    state.output =
        mixer.multiply(t, weights, values, state.output, shape.columns);
  }

  /// Divides the output by the sum, zeroes it if the op says to, and stores it.
  void finish(State state) {
    using enum arith::CmpFPredicate;
    Values factors, kept;
    for (Value own : state.sums) {
      Value sum = reduceRow(
          own, [&](Value x, Value y) { return b.make<arith::AddFOp>(x, y); });
      factors.push_back(b.make<arith::DivFOp>(t.getFloat(1), sum));
      kept.push_back(op.getZeroRows() == ZeroRows::None
                         ? b.isLess(0, keyCount)
                         : b.make<arith::CmpFOp>(
                               op.getZeroRows() == ZeroRows::NaN ? ONE : UNE,
                               sum, t.getFloat(0)));
    }
    for (auto [slot, value] : llvm::enumerate(state.output)) {
      int64_t row = getRow(mixer, slot);
      value = b.make<arith::SelectOp>(
          kept[row], b.make<arith::MulFOp>(value, factors[row]), t.getFloat(0));
    }

    auto write = [&](Value run, const Dim &query, const Dim &feature) {
      ElementEmitter emitter(
          b, {cast<VectorType>(run.getType()).getNumElements()});
      emitter.define(op, b.convert<arith::TruncFOp>(run, plan.values.type));
      emitter.write(0, a.result, {batch, head, query, Lanes(feature, 1)});
    };
    forEachRunOfSums(t, state.output, mixer.getLayout(),
                     {plan.queryTile.rows, plan.valueTile.rows, firstQuery, 0,
                      queryCount, plan.values.getSize(Row)},
                     plan.getQueryStart(), write);
  }

  BlockBuilder &b;
  const Attention &a;
  AttentionOp op;
  ScheduleAttr schedule;
  AttentionPlan plan;
  Multiplier scorer, mixer;
  TileBuilder t;
  /// The rows that a thread has, which are the same in both products.
  Layout ownRows;
  Dim queryCount, keyCount;
  /// What scores are kept multiplied by.
  double scoreUnit;
  Dim batch, head, firstQuery;
};
} // namespace

Dim emitAttention(BlockBuilder &b, const Attention &attention,
                  ScheduleAttr schedule) {
  return AttentionNest(b, attention, schedule).emit();
}

} // namespace kiln::gpu
