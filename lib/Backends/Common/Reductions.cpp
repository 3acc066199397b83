// The element emitter's reductions. Each lane may have its own, all lanes may
// share one, and so may a team of a GPU's threads.

#include "kiln/Backends/Common/ElementEmitter.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace kiln::codegen {

/// Independent chains of a reduction, enough to hide an addition's latency.
constexpr int64_t kPartialResults = 4;
/// A window up to this wide is written out in full.
constexpr int64_t kMaxUnrolledWindow = 3;
/// The most terms that one lane adds up in f32.
constexpr int64_t kSumBlock = 256;

/// Whether `op` may add up more than `block` terms of f32.
static bool isLongSum(linalg::GenericOp op, ArrayRef<Loop> reduced,
                      int64_t block) {
  auto sum = dyn_cast_if_present<arith::AddFOp>(getCombiner(op));
  return sum && sum.getType().isF32() && !getTripCount(reduced).isAtMost(block);
}

ElementEmitter::Results ElementEmitter::reduce(linalg::GenericOp op,
                                               const Position &loops,
                                               ArrayRef<Loop> reduced,
                                               ArrayRef<Lanes> inits) {
  if (team && getCombiner(op))
    return {reduceInTeam(op, loops, reduced, inits[0])};
  if (isUniform(loops) && getCombiner(op))
    return {reduceInParallel(op, loops, reduced, inits[0])};

  Values accumulators = llvm::map_to_vector(inits, [&](const Lanes &init) {
    return isUniform(loops) ? init.value : b.toVector(init, lanes.width);
  });
  if (!isLongSum(op, reduced, kSumBlock))
    return Results(ArrayRef(reduceInOrder(op, loops, reduced, accumulators)));
  Value zero = b.createSplat(b.getF32Type(), -0.0, lanes.width);
  return {sumAccurately(loops, reduced, kSumBlock, accumulators[0],
                        [&](const Position &first, ArrayRef<Loop> block) {
                          return reduceInOrder(op, first, block, zero)[0];
                        })};
}

/// Cuts the reduced loops into blocks of at most `block` iterations, and adds
/// the sum of each to `totals`, a vector of f64.
Value ElementEmitter::sumInBlocks(Position loops, ArrayRef<Loop> reduced,
                                  int64_t block, Value totals,
                                  Reducer sumBlock) {
  const Loop &loop = reduced.front();
  int64_t inside =
      getTripCount(reduced.drop_front()).getConstant().value_or(block + 1);
  int64_t step = std::max<int64_t>(block / std::max<int64_t>(inside, 1), 1);
  return b.loop(0, loop.size, step, totals, [&](const Dim &i, ValueRange in) {
    loops[loop.position] = i;
    if (inside > block)
      return Values{
          sumInBlocks(loops, reduced.drop_front(), block, in[0], sumBlock)};
    Loops part(reduced);
    part.front().size = isMultiple(loop.size, step)
                            ? step
                            : b.pin(Dim::min(loop.size - i, step));
    Value sum = b.make<arith::ExtFOp>(totals.getType(), sumBlock(loops, part));
    return Values{b.make<arith::AddFOp>(in[0], sum)};
  })[0];
}

/// A sum of f32 whose error does not grow with its length.
Value ElementEmitter::sumAccurately(const Position &loops,
                                    ArrayRef<Loop> reduced, int64_t block,
                                    Value init, Reducer sumBlock) {
  auto type = cast<VectorType>(init.getType());
  Value totals = b.make<arith::ExtFOp>(type.clone(b.getF64Type()), init);
  return b.make<arith::TruncFOp>(
      type, sumInBlocks(loops, reduced, block, totals, sumBlock));
}

/// Each lane reduces its own elements, one after another.
Values ElementEmitter::reduceInOrder(linalg::GenericOp op, Position loops,
                                     ArrayRef<Loop> reduced,
                                     ValueRange accumulators) {
  if (reduced.empty()) {
    Results next = on(lanes).evaluateBody(
        op, loops, llvm::map_to_vector<1>(accumulators, [](Value value) {
          return Lanes(value);
        }));
    return llvm::map_to_vector(next, [&](const Lanes &value) {
      return isUniform(loops) ? value.value : b.toVector(value, lanes.width);
    });
  }
  const Loop &loop = reduced.front();
  Dim start = loops[loop.position].base;
  bool isShort = loop.size.isAtMost(kMaxUnrolledWindow) && reduced.size() <= 2;
  return b.unrolledLoop(
      loop.size, isShort ? kMaxUnrolledWindow : 1, accumulators,
      [&](const Dim &i, int64_t, ValueRange carried) {
        loops[loop.position] = start + i;
        return reduceInOrder(op, loops, reduced.drop_front(), carried);
      });
}

/// Spreads the innermost reduced loop over the lanes of several accumulators.
Values ElementEmitter::reduceAlongLanes(linalg::GenericOp op, Position loops,
                                        ArrayRef<Loop> reduced,
                                        ValueRange accumulators) {
  const Loop &loop = reduced.front();
  Dim start = loops[loop.position].base;
  if (reduced.size() > 1)
    return b.loop(
        0, loop.size, 1, accumulators, [&](const Dim &i, ValueRange carried) {
          loops[loop.position] = start + i;
          return reduceAlongLanes(op, loops, reduced.drop_front(), carried);
        });

  int64_t width = cast<VectorType>(accumulators[0].getType()).getNumElements();
  auto accumulate = [&](const Dim &first, LaneSet active, Value accumulator) {
    loops[loop.position] = Lanes(start + first, 1);
    return b.toVector(on(active).evaluateBody(op, loops, Lanes(accumulator))[0],
                      width);
  };
  auto [vectors, left] = b.divide(loop.size, width);
  Values partial =
      b.unrolledLoop(vectors, std::ssize(accumulators), accumulators,
                     [&](const Dim &i, int64_t copy, ValueRange carried) {
                       Values next(carried);
                       next[copy] =
                           accumulate(i * width, {width}, carried[copy]);
                       return next;
                     });
  partial[0] = b.branch(
      b.isLess(0, left),
      [&] {
        Value mask = b.make<vector::CreateMaskOp>(
            VectorType::get(width, b.getI1Type()), b.materialize(left));
        Value last = accumulate(vectors * width, {width, mask}, partial[0]);
        return Values{b.make<arith::SelectOp>(mask, last, partial[0])};
      },
      [&] { return Values{partial[0]}; })[0];
  return partial;
}

/// All lanes work on one reduction, whose terms may come in any order.
Lanes ElementEmitter::reduceInParallel(linalg::GenericOp op,
                                       const Position &loops,
                                       ArrayRef<Loop> reduced,
                                       const Lanes &init) {
  Operation *combiner = getCombiner(op);
  TypedAttr identity = *arith::getNeutralElement(combiner);
  int64_t width = b.getVectorWidth(identity.getType());
  Value start = b.toVector(b.make<arith::ConstantOp>(identity), width);
  auto combine = [&](const Lanes &lhs, const Lanes &rhs) {
    return b.vectorize(combiner, {lhs, rhs}, {width})[0].value;
  };
  auto reduceToVector = [&](const Position &first, ArrayRef<Loop> block) {
    bool isShort = block.back().size.isAtMost(kPartialResults * width);
    Values partial = reduceAlongLanes(
        op, first, block, Values(isShort ? 1 : kPartialResults, start));
    for (size_t i = 0; i + 1 < partial.size(); i += 2)
      partial.push_back(combine(partial[i], partial[i + 1]));
    return partial.back();
  };
  Value total = isLongSum(op, reduced, kSumBlock * width)
                    ? sumAccurately(loops, reduced, kSumBlock * width, start,
                                    reduceToVector)
                    : reduceToVector(loops, reduced);
  total = b.reduceLanes(total, combine);
  return combine(init, b.make<vector::ExtractOp>(total, 0));
}

/// The members take the terms in turn. Where the lanes have no positions of
/// their own, they take neighbouring terms of the innermost loop.
Lanes ElementEmitter::reduceInTeam(linalg::GenericOp op, Position loops,
                                   ArrayRef<Loop> reduced, const Lanes &init) {
  Operation *combiner = getCombiner(op);
  bool spreadsTerms = isUniform(loops);
  LaneSet all = spreadsTerms ? LaneSet{team->width} : lanes;
  Value start =
      b.toVector(b.make<arith::ConstantOp>(*arith::getNeutralElement(combiner)),
                 all.width);
  const Loop &inner = reduced.back();
  Loops steps(reduced);
  if (spreadsTerms)
    steps.back().size = Dim::ceilDiv(inner.size, all.width);

  auto accumulate = [&](const Dim &step, Value accumulator) {
    Position term = loops;
    b.delinearize(step, steps, term);
    LaneSet active = all;
    if (Lanes &at = term[inner.position]; spreadsTerms) {
      at = {at.base * all.width, 1};
      if (steps.back().size * all.width != inner.size)
        active.mask = b.make<vector::CreateMaskOp>(
            VectorType::get(all.width, b.getI1Type()),
            b.materialize(inner.size - at.base));
    }
    Value next = b.toVector(
        on(active).evaluateBody(op, term, Lanes(accumulator))[0], all.width);
    return active.mask ? b.make<arith::SelectOp>(active.mask, next, accumulator)
                       : next;
  };
  Dim count = getTripCount(steps);
  auto [rounds, left] = b.divide(count, team->size);
  auto reduceRounds = [&](const Position &first, ArrayRef<Loop> block) {
    return b.unrolledLoop(
        block[0].size, team->unroll, start,
        [&](const Dim &i, int64_t, ValueRange in) {
          Dim round = first[0].base + i;
          return Values{accumulate(round * team->size + team->member, in[0])};
        })[0];
  };
  Loop round{0, rounds};
  Value total =
      isLongSum(op, round, kSumBlock)
          ? sumAccurately(Position(1), round, kSumBlock, start, reduceRounds)
          : reduceRounds(Position(1), round);
  if (left != 0)
    total = b.branch(
        b.isLess(team->member, left),
        [&] { return Values{accumulate(count - left + team->member, total)}; },
        [&] { return Values{total}; })[0];

  auto combine = [&](const Lanes &lhs, const Lanes &rhs) {
    return b.vectorize(combiner, {lhs, rhs}, {all.width})[0].value;
  };
  if (spreadsTerms)
    total = b.make<vector::ExtractOp>(b.reduceLanes(total, combine), 0);
  return combine(init, team->reduce(total, combine));
}

} // namespace kiln::codegen
