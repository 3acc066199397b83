// The positions of a line's first elements, once it is sorted. There are four
// ways:
//
//   heap:       keeps the best so far, in O(length * log(count))
//   radix:      deals the whole line out by each byte of its keys, in O(length)
//   network:    sorts the whole line, a tile of comparisons at a time
//   partition:  lists the booleans of one value, and then those of the other
//
// The heap and the network order entries by a key and then by their position,
// which makes them stable too.

#include "Sequential.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/Support/MathExtras.h"

namespace kiln::codegen {

/// A radix sort beats the heap if one in so many positions is wanted, of a line
/// that is long enough to outweigh its buckets.
constexpr int64_t kRadixShare = 8, kShortLine = 64, kBuckets = 256;

namespace {
class SortAlgorithm : AxisShape {
public:
  SortAlgorithm(TileBuilder &b, ArgsortOp op, const SequentialTiling &tiling)
      : AxisShape(*of(op, b.analysis)), b(b), op(op), tiling(tiling),
        run(tiling.columns), count(b.analysis.getDim(op, op.getAxis())),
        type(getElementTypeOrSelf(op.getInput())), i64(b.getI64Type()) {}

  Dim build(const Dim &task) {
    if (!type.isInteger(1))
      for (View *list : {&keys, &positions}) {
        Dim size = tiling.usesNetwork ? length
                   : mayUseRadix() ? 2 * Dim::min(length, kRadixShare * count)
                                   : count;
        *list = b.allocate(i64, size);
        list->axes = {{}, {{size, 1}}};
      }
    // A line that gives no position has no room for a heap.
    Dim lines = outer * inner * Dim::min(count, 1);
    return shareOut(b, tiling, task, lines, length, [&](const Dim &line) {
      auto [row, column] = b.divide(line, inner);
      input = viewTensor(b, op.getInput(), {{}, {{length, inner}}},
                         b.pin(row * length * inner + column));
      result = viewTensor(b, op, {{}, {{count, inner}}},
                          b.pin(row * count * inner + column));
      if (type.isInteger(1))
        partition();
      else if (tiling.usesNetwork)
        sortByNetwork();
      else
        b.when(usesRadix(), [&] { sortByRadix(); }, [&] { sortByHeap(); });
    });
  }

private:
  using enum arith::CmpIPredicate;
  using enum vector::CombiningKind;

  /// Two scalars or two tiles.
  struct Entry {
    Value key, position;
  };

  Value integer(int64_t value) {
    return b.make<arith::ConstantOp>(b.getI64IntegerAttr(value));
  }

  Value toInteger(Value index) {
    return b.convert<arith::IndexCastOp>(index, i64);
  }

  Dim toIndex(Value number) {
    return toDim(b.convert<arith::IndexCastOp>(number, b.getIndexType()));
  }

  Slice getRun(const View &list, const Dim &first) const {
    return {list, {0, first}, {1, run}};
  }

  /// An integer whose signed order is that of ascending `elements`.
  Value getRank(Value elements) {
    unsigned width = type.getIntOrFloatBitWidth();
    if (type.isUnsignedInteger(64))
      return b.map<arith::XOrIOp>(elements, integer(INT64_MIN));
    if (type.isUnsignedInteger())
      return b.convert<arith::ExtUIOp>(elements, i64);
    Value bits = b.convert<arith::ExtSIOp>(
        b.convert<arith::BitcastOp>(elements, b.getIntegerType(width)), i64);
    auto floatType = dyn_cast<FloatType>(type);
    if (!floatType)
      return bits;

    const llvm::fltSemantics &format = floatType.getFloatSemantics();
    APFloat greatest = APFloat::semanticsHasInf(format)
                           ? APFloat::getInf(format)
                           : APFloat::getLargest(format);
    Value nan = integer(greatest.bitcastToAPInt().getSExtValue() + 1);
    Value magnitude = b.map<arith::AndIOp>(bits, integer(llvm::maxIntN(width)));
    Value number = b.map<arith::SelectOp>(
        b.map<arith::CmpIOp>(slt, bits, integer(0)),
        b.map<arith::SubIOp>(integer(0), magnitude), magnitude);
    return b.map<arith::SelectOp>(b.map<arith::CmpIOp>(sge, magnitude, nan),
                                  nan, number);
  }

  Value getKey(Value elements) {
    Value rank = getRank(elements);
    return op.getDescending() ? b.map<arith::XOrIOp>(rank, integer(-1)) : rank;
  }

  Value isLess(Entry lhs, Entry rhs) {
    return b.map<arith::SelectOp>(
        b.map<arith::CmpIOp>(eq, lhs.key, rhs.key),
        b.map<arith::CmpIOp>(slt, lhs.position, rhs.position),
        b.map<arith::CmpIOp>(slt, lhs.key, rhs.key));
  }

  //===--------------------------------------------------------------------===//
  // A binary heap, with its greatest entry on top
  //===--------------------------------------------------------------------===//

  Entry read(const Dim &at) {
    return {getKey(b.loadScalar(input, {0, at})), toInteger(b.materialize(at))};
  }

  Entry get(const Dim &at) {
    return {b.loadScalar(keys, {0, at}), b.loadScalar(positions, {0, at})};
  }

  void set(const Dim &at, Entry entry) {
    b.store(entry.key, {keys, {0, at}, {1, 1}});
    b.store(entry.position, {positions, {0, at}, {1, 1}});
  }

  /// Puts `entry` at `start`, or below it in the first `size` entries while a
  /// child is greater.
  void sink(Entry entry, const Dim &start, const Dim &size) {
    auto findChild = [&](ValueRange hole) {
      Dim first = toDim(hole[0]) * 2 + 1;
      Dim left = b.pin(Dim::min(first, size - 1));
      Dim right = b.pin(Dim::min(first + 1, size - 1));
      Entry ofLeft = get(left), ofRight = get(right);
      Dim child = b.select(isLess(ofLeft, ofRight), right, left);
      Value isGreater = isLess(entry, get(child));
      return Values{b.make<arith::AndIOp>(b.isLess(first, size), isGreater),
                    hole[0], b.materialize(child)};
    };
    auto raiseChild = [&](ValueRange places) {
      set(toDim(places[0]), get(toDim(places[1])));
      return Values{places[1]};
    };
    set(toDim(b.loopWhile(b.materialize(start), findChild, raiseChild)[0]),
        entry);
  }

  void sortByHeap() {
    b.loop(0, count, [&](const Dim &i) {
      Dim at = b.pin(count - 1 - i);
      Entry entry = read(at);
      set(at, entry);
      sink(entry, at, count);
    });
    // Most runs have no element that beats the top.
    b.loopBy(count, length, run, [&](const Dim &first) {
      Dim size = b.pin(Dim::min(length - first, run));
      Value least = b.extract(
          b.reduce(MINSI, getKey(b.load(getRun(input, first))), 1, size));
      b.when(b.make<arith::CmpIOp>(slt, least, get(0).key), [&] {
        b.loop(first, first + size, [&](const Dim &i) {
          Entry entry = read(i);
          b.when(b.make<arith::CmpIOp>(slt, entry.key, get(0).key),
                 [&] { sink(entry, 0, count); });
        });
      });
    });
    b.loop(0, count, [&](const Dim &i) {
      Dim last = b.pin(count - 1 - i);
      b.store(get(0).position, {result, {0, last}, {1, 1}});
      b.when(b.isLess(0, last), [&] { sink(get(last), 0, last); });
    });
  }

  //===--------------------------------------------------------------------===//
  // A radix sort, from the lowest byte up
  //===--------------------------------------------------------------------===//

  bool mayUseRadix() const {
    return !length.isAtMost(kShortLine) &&
           !(kRadixShare * count).isAtMost(kShortLine) &&
           !(kRadixShare * count).isAtMost(length);
  }

  Value usesRadix() {
    if (!mayUseRadix())
      return b.isLess(1, 0);
    return b.make<arith::AndIOp>(b.isLess(kShortLine, length),
                                 b.isLess(length, kRadixShare * count));
  }

  /// Copies the entries at `from` to `to`, in the order of `getDigit`.
  void deal(const Dim &from, const Dim &to, function_ref<Dim(Value)> getDigit) {
    View buckets = b.allocate(i64, kBuckets);
    buckets.axes = {{}, {{kBuckets, 1}}};
    auto exchange = [&](const Dim &bucket,
                        function_ref<Dim(const Dim &)> update) {
      Dim old = toIndex(b.loadScalar(buckets, {0, bucket}));
      b.store(toInteger(b.materialize(update(old))),
              {buckets, {0, bucket}, {1, 1}});
      return old;
    };
    auto takeNext = [&](Value key) {
      return exchange(getDigit(key), [](const Dim &old) { return old + 1; });
    };
    b.store(integer(0), {buckets, {0, 0}, {1, kBuckets}});
    b.loop(from, from + length, [&](const Dim &i) { takeNext(get(i).key); });
    b.loop(0, kBuckets, 1, b.materialize(to),
           [&](const Dim &bucket, ValueRange start) {
             Dim size =
                 exchange(bucket, [&](const Dim &) { return toDim(start[0]); });
             return Values{b.materialize(toDim(start[0]) + size)};
           });
    b.loop(from, from + length, [&](const Dim &i) {
      Entry entry = get(i);
      set(takeNext(entry.key), entry);
    });
  }

  /// Only the bytes in which keys differ from the least take a round.
  void sortByRadix() {
    Values bounds =
        b.loop(0, length, 1, {integer(INT64_MAX), integer(INT64_MIN)},
               [&](const Dim &i, ValueRange known) {
                 Entry entry = read(i);
                 set(i, entry);
                 return Values{b.make<arith::MinSIOp>(known[0], entry.key),
                               b.make<arith::MaxSIOp>(known[1], entry.key)};
               });
    Value range = b.make<arith::SubIOp>(bounds[1], bounds[0]);
    Dim bits = 64 - toIndex(b.make<math::CountLeadingZerosOp>(range));
    Dim rounds = b.pin(b.divide(bits + 7, 8).first);
    auto getHalf = [&](const Dim &round) {
      return b.pin(b.divide(round, 2).second * length);
    };
    b.loop(0, rounds, [&](const Dim &round) {
      Value shift = toInteger(b.materialize(8 * round));
      deal(getHalf(round), getHalf(round + 1), [&](Value key) {
        Value rest = b.make<arith::ShRUIOp>(
            b.make<arith::SubIOp>(key, bounds[0]), shift);
        return toIndex(b.make<arith::AndIOp>(rest, integer(kBuckets - 1)));
      });
    });
    Dim sorted = getHalf(rounds);
    b.loop(0, count, [&](const Dim &i) {
      b.store(get(sorted + i).position, {result, {0, i}, {1, 1}});
    });
  }

  //===--------------------------------------------------------------------===//
  // A bitonic network
  //===--------------------------------------------------------------------===//

  void forEachRun(const Dim &size, function_ref<void(const Dim &)> body) {
    b.loopDisjoint(Dim::ceilDiv(size, run),
                   [&](const Dim &i) { body(i * run); });
  }

  /// Swaps the entries at `lower` and `upper` where they are out of order.
  void order(Value lower, Value upper) {
    Value exists = b.map<arith::CmpIOp>(slt, upper, b.materialize(length));
    auto gather = [&](Value at) -> Entry {
      return {b.gather(keys.buffer, i64, at, {1, run}, exists),
              b.gather(positions.buffer, i64, at, {1, run}, exists)};
    };
    Entry first = gather(lower), second = gather(upper);
    Value swaps = isLess(second, first);
    for (auto [entry, at] : {std::pair(second, lower), {first, upper}}) {
      b.scatter(entry.key, keys.buffer, at, swaps);
      b.scatter(entry.position, positions.buffer, at, swaps);
    }
  }

  /// Every comparator puts the lesser first. So the line needs no padding: what
  /// lies beyond its end would never move.
  void sortByNetwork() {
    forEachRun(length, [&](const Dim &first) {
      b.store(getKey(b.load(getRun(input, first))), getRun(keys, first));
      b.store(toInteger(b.iota(1, run, first)), getRun(positions, first));
    });
    auto getPower = [&](const Dim &exponent) {
      Value one = b.materialize(1);
      return toDim(b.make<arith::ShLIOp>(one, b.materialize(exponent)));
    };
    Dim rounds = b.pin(64 - toIndex(b.make<math::CountLeadingZerosOp>(
                                toInteger(b.materialize(length - 1)))));
    Dim pairs = b.divide(getPower(rounds), 2).first;
    b.loop(0, rounds, [&](const Dim &round) {
      b.loop(0, round + 1, [&](const Dim &step) {
        Dim gap = getPower(round - step);
        Dim partner = b.select(b.isLess(0, step), gap, gap * 2 - 1);
        forEachRun(pairs, [&](const Dim &first) {
          Value pair = b.iota(1, run, first);
          Value within = b.map<arith::AndIOp>(pair, b.materialize(gap - 1));
          Value lower =
              b.map<arith::SubIOp>(b.map<arith::AddIOp>(pair, pair), within);
          order(lower, b.map<arith::XOrIOp>(lower, b.materialize(partner)));
        });
      });
    });
    forEachRun(count, [&](const Dim &first) {
      b.store(b.load(getRun(positions, first)), getRun(result, first));
    });
  }

  //===--------------------------------------------------------------------===//
  // Booleans, which is how NonZero searches
  //===--------------------------------------------------------------------===//

  /// Appends the positions in a run that hold `wanted` to the `listed` ones,
  /// and returns how many there are then.
  Value listRun(const Dim &first, Value wanted, const Dim &listed) {
    Value matches = b.map<arith::AndIOp>(
        b.map<arith::CmpIOp>(eq, b.load(getRun(input, first)), wanted),
        b.map<arith::CmpIOp>(
            slt, b.convert<arith::IndexCastOp>(b.iota(1, run), b.getI32Type()),
            b.convert<arith::IndexCastOp>(
                b.materialize(Dim::min(length - first, run)), b.getI32Type())));
    auto getOnes = [&] {
      return b.convert<arith::ExtUIOp>(matches, b.getI32Type());
    };
    Dim found = toIndex(b.extract(b.reduce(ADD, getOnes(), 1)));
    Dim room = b.pin(Dim::min(found, count - listed));
    b.when(b.isLess(0, room), [&] {
      Value rank = b.scan(ADD, getOnes()).first;
      Value fits = b.map<arith::CmpIOp>(
          sle, rank,
          b.convert<arith::IndexCastOp>(b.materialize(room), b.getI32Type()));
      Value place = b.map<arith::MulIOp>(
          b.convert<arith::IndexCastOp>(rank, b.getIndexType()),
          b.materialize(inner));
      place = b.map<arith::AddIOp>(
          place, b.materialize(result.offset + (listed - 1) * inner));
      b.scatter(toInteger(b.iota(1, run, first)), result.buffer, place,
                b.map<arith::AndIOp>(matches, fits));
    });
    return b.materialize(listed + room);
  }

  void partition() {
    b.loop(0, 2, 1, b.materialize(0), [&](const Dim &pass, ValueRange listed) {
      Value wanted = op.getDescending() ? b.isLess(pass, 1) : b.isLess(0, pass);
      Dim runs = b.select(b.isLess(toDim(listed[0]), count),
                          Dim::ceilDiv(length, run), 0);
      return b.loop(0, runs, 1, listed, [&](const Dim &i, ValueRange before) {
        return Values{listRun(i * run, wanted, toDim(before[0]))};
      });
    });
  }

  TileBuilder &b;
  ArgsortOp op;
  const SequentialTiling &tiling;
  int64_t run;
  /// The positions that are wanted.
  Dim count;
  Type type, i64;
  /// Each is one row.
  View input, result, keys, positions;
};
} // namespace

Dim buildSort(TileBuilder &b, ArgsortOp op, const SequentialTiling &tiling,
              const Dim &task) {
  return SortAlgorithm(b, op, tiling).build(task);
}

} // namespace kiln::codegen
