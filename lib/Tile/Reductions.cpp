// The tile emitter's reductions. Where a position leaves one axis of the tile
// free, the terms are spread along it. Otherwise each element takes its own
// terms, one after another.

#include "TileEmitter.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include "kiln/Dialect/Constants.h"

namespace kiln::codegen {

/// A window up to this wide is written out in full.
constexpr int64_t kMaxUnrolledWindow = 3;
/// The most terms that one element of a tile adds up in f32.
constexpr int64_t kSumBlock = 256;

/// The vectors from which a masked remainder of several hardly counts.
constexpr int64_t kLongRow = 16;

static vector::CombiningKind getKind(Operation *combiner) {
  using enum vector::CombiningKind;
  return llvm::TypeSwitch<Operation *, vector::CombiningKind>(combiner)
      .Case<arith::AddFOp, arith::AddIOp>([](auto) { return ADD; })
      .Case<arith::MulFOp, arith::MulIOp>([](auto) { return MUL; })
      .Case([](arith::MaximumFOp) { return MAXIMUMF; })
      .Case([](arith::MinimumFOp) { return MINIMUMF; })
      .Case([](arith::MaxSIOp) { return MAXSI; })
      .Case([](arith::MinSIOp) { return MINSI; })
      .Case([](arith::MaxUIOp) { return MAXUI; })
      .Case([](arith::MinUIOp) { return MINUI; })
      .Case([](arith::AndIOp) { return AND; })
      .Case([](arith::OrIOp) { return OR; });
}

class Reduction {
public:
  Reduction(TileEmitter &emitter, linalg::GenericOp op, const Point &point,
            ArrayRef<Loop> reduced)
      : emitter(emitter), b(emitter.b), op(op), combiner(getCombiner(op)),
        point(point), shape(emitter.getShape(point)), outer(reduced) {
    chooseAxis();
  }

  Values run(ArrayRef<Element> inits) {
    Values starts = llvm::map_to_vector(
        inits, [&](const Element &init) { return emitter.toValue(init); });
    SmallVector<Span> spans;
    for (const Loop &loop : outer)
      spans.push_back({0, loop.size});
    if (terms)
      spans.push_back({0, terms->getCount()});
    if (!terms && !isLongSum(spans)) {
      for (Value &start : starts)
        start = b.broadcast(start, shape);
      return accumulate(spans, 0, starts);
    }

    Value total;
    if (isLongSum(spans)) {
      Value zeros = b.broadcast(b.getScalar(b.getF64Type(), -0.0), shape);
      total = b.convert<arith::TruncFOp>(sumInBlocks(spans, 0, zeros),
                                         b.getF32Type());
    } else {
      total = reduceBlock(spans);
    }
    if (terms)
      total = b.reduce(getKind(combiner), total, axis);
    return b.map(combiner, {starts[0], total});
  }

private:
  void chooseAxis() {
    const auto &[sizes, tiling] = emitter.spreading;
    if (!combiner || !tiling)
      return;
    accumulators = tiling->accumulators;
    axis = shape[1] == 1 && sizes[1] > 1 ? 1 : 0;
    int64_t size = sizes[axis];
    if (shape[axis] > 1 || size == 1)
      return;
    if (tiling->accumulatorBytes)
      size = tiling->accumulatorBytes /
             getByteWidth(combiner->getResult(0).getType());
    // The steps of a function such as exp go side by side in one wide tile.
    if (tiling->accumulatorBytes && b.analysis.hasLongChain() &&
        Dim(kLongRow * size).isAtMost(outer.back().size))
      size *= std::exchange(accumulators, 1);
    size_t spanned = tiling->task ? 1 : outer.size();
    terms = Sweep::of(ArrayRef(outer).take_back(spanned), size,
                      axis == 1 ? tiling->width : 1);
    outer.pop_back_n(spanned);
    shape[axis] = size;
  }

  /// The terms that one tile takes from the last of the spans.
  int64_t getTileTerms() const { return terms ? terms->size : 1; }

  static Dim countTerms(ArrayRef<Span> spans) {
    return Dim::product(llvm::map_to_vector(spans, std::mem_fn(&Span::count)));
  }

  bool isLongSum(ArrayRef<Span> spans) const {
    return isa_and_present<arith::AddFOp>(combiner) &&
           combiner->getResult(0).getType().isF32() &&
           !countTerms(spans).isAtMost(kSumBlock * getTileTerms());
  }

  /// Cuts the spans from `level` on into blocks, and adds the sums of each to
  /// `totals`, which are f64. So the error does not grow with the length.
  Value sumInBlocks(SmallVector<Span> spans, size_t level, Value totals) {
    int64_t block = kSumBlock * getTileTerms();
    int64_t inside = countTerms(ArrayRef(spans).drop_front(level + 1))
                         .getConstant()
                         .value_or(block + 1);
    int64_t step = std::max<int64_t>(block / std::max<int64_t>(inside, 1), 1);
    Dim count = spans[level].count;
    auto addBlock = [&](const Dim &index, ValueRange before) {
      spans[level] = {index * step, getExtent(count, index * step, step)};
      if (inside > block)
        return Values{sumInBlocks(spans, level + 1, before[0])};
      Value sums = b.convert<arith::ExtFOp>(reduceBlock(spans), b.getF64Type());
      return Values{b.map<arith::AddFOp>(before[0], sums)};
    };
    return b.loop(0, Dim::ceilDiv(count, step), 1, totals, addBlock)[0];
  }

  /// Reduces `spans` to one tile, from the identity.
  Value reduceBlock(ArrayRef<Span> spans) {
    int64_t count = terms ? accumulators : 1;
    if (spans.back().count.isAtMost(count * getTileTerms()))
      count = 1;
    Value identity =
        b.make<arith::ConstantOp>(*arith::getNeutralElement(combiner));
    Values partial =
        accumulate(spans, 0, Values(count, b.broadcast(identity, shape)));
    for (size_t i = 0; i + 1 < partial.size(); i += 2)
      partial.push_back(b.map(combiner, {partial[i], partial[i + 1]})[0]);
    return partial.back();
  }

  Values accumulate(ArrayRef<Span> spans, size_t level, ValueRange before) {
    if (level == outer.size())
      return terms ? accumulateTiles(spans.back(), before)
                   : combineTerm(emitter, before);
    const Span &span = spans[level];
    bool isShort = !terms && span.count.isAtMost(kMaxUnrolledWindow) &&
                   level + 2 >= outer.size();
    return b.unrolledLoop(span.count, isShort ? kMaxUnrolledWindow : 1, before,
                          [&](const Dim &i, int64_t, ValueRange carried) {
                            point[outer[level].position] = span.first + i;
                            return accumulate(spans, level + 1, carried);
                          });
  }

  /// The accumulators take turns.
  Values accumulateTiles(const Span &span, ValueRange before) {
    const MapTiling &tiling = *emitter.spreading.tiling;
    int64_t count = std::ssize(before);
    auto addTile = [&](const Sweep &sweep, int64_t copy, ValueRange carried) {
      TileEmitter nested = emitter.along(axis, sweep, point);
      Values after(carried);
      Value &accumulator = after[copy % count];
      Value next = combineTerm(nested, accumulator)[0];
      TileShape line(2, 1);
      line[axis] = sweep.size;
      if (Value exists = nested.getPaddingMask(line))
        next = b.map<arith::SelectOp>(exists, next, accumulator);
      if (sweep.span.count != sweep.size) {
        Value index = b.iota(axis, sweep.size);
        next = b.map<arith::SelectOp>(
            b.map<arith::CmpIOp>(arith::CmpIPredicate::slt, index,
                                 b.materialize(sweep.span.count)),
            next, accumulator);
      }
      accumulator = next;
      return after;
    };
    return forEachTile(b, *terms, span,
                       tiling.accumulatorBytes ? count : tiling.unroll, before,
                       addTile);
  }

  Values combineTerm(TileEmitter nested, ValueRange accumulators) {
    TileEmitter::Elements next = nested.evaluateBody(
        op, point, TileEmitter::Elements(ArrayRef(Values(accumulators))));
    return llvm::map_to_vector(next, [&](const Element &element) {
      return b.broadcast(nested.toValue(element), shape);
    });
  }

  TileEmitter &emitter;
  TileBuilder &b;
  linalg::GenericOp op;
  /// Null if the terms must come in order.
  Operation *combiner;
  Point point;
  /// That of an accumulator.
  TileShape shape;
  /// The reduced loops that are not spread, and those that are along `axis`.
  Loops outer;
  std::optional<Sweep> terms;
  int64_t axis = 0, accumulators = 1;
};

TileEmitter::Elements TileEmitter::reduce(linalg::GenericOp op,
                                          const Point &loops,
                                          ArrayRef<Loop> reduced,
                                          ArrayRef<Element> inits) {
  return Elements(ArrayRef(Reduction(*this, op, loops, reduced).run(inits)));
}

} // namespace kiln::codegen
