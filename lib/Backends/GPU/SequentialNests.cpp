// Scatter, scan and sort on a GPU. None uses an atomic, so the results are the
// same in every run.

#include "Nests.h"
#include "kiln/Backends/Common/AxisKernel.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/TypeSwitch.h"

#include <bit>

namespace kiln::gpu {

namespace {
/// Each `emit` returns the number of blocks.
class SequentialEmitter : AxisKernel {
public:
  SequentialEmitter(BlockBuilder &block, Value tensor, int64_t axis)
      : AxisKernel(block, tensor, axis), block(block),
        width(inner == 1 ? 1 : b.getVectorWidth(input.elementType)),
        vectors(Dim::ceilDiv(inner, width)) {}

  /// Every element has one owner, which copies it and then applies its updates
  /// in order. Each owner has to look at all the indices, so the axis is shared
  /// among only as many as it takes to keep the GPU busy.
  Dim emit(ScatterOp op) {
    constexpr int64_t kWantedThreads = 1 << 14, kMaxOwners = 256;
    Buffer indices = b.getArgument(op.getIndices());
    Dim count = Dim::product(b.analysis.getShape(op.getIndices()));
    Dim owners =
        Dim::min(Dim::ceilDiv(kWantedThreads, Dim::max(outer * vectors, 1)),
                 Dim::min(Dim::max(length, 1), kMaxOwners));
    return forEachColumn(outer * owners, [&](const Dim &index,
                                             const Lanes &column,
                                             LaneSet lanes) {
      Dim step = b.pin(owners);
      auto [part, owner] = b.divide(index, step);
      auto locate = [&](const Dim &row, const Dim &rows) {
        return b.add((part * rows + row) * inner, column, lanes);
      };
      b.loop(0, b.divide(length - owner + step - 1, step).first,
             [&](const Dim &i) {
               Lanes at = locate(i * step + owner, length);
               b.store(b.load(input, at, lanes), result, at, lanes);
             });
      b.loop(0, count, [&](const Dim &update) {
        Dim row = b.pin(loadIndex(indices, update));
        b.when(isEqual(b.divide(row, step).second, owner), [&] {
          applyUpdate(op, locate(update, count), locate(row, length), lanes);
        });
      });
    });
  }

  Dim emit(ScanOp op) {
    if (inner == 1)
      return scanInWarps(op.getKind());
    return forEachColumn(
        outer, [&](const Dim &part, const Lanes &column, LaneSet lanes) {
          scanColumn(op.getKind(), part, column, lanes);
        });
  }

  /// A block sorts the keys and positions of one line in scratch.
  Dim emit(ArgsortOp op) {
    if (input.elementType.isInteger(1))
      return sortBooleans(b.analysis.getDim(op, op.getAxis()),
                          op.getDescending());
    constexpr int64_t kMaxThreads = 512;
    uint64_t pairs = length.getConstant().value_or(kMaxThreads) / 2;
    block.threads =
        std::clamp<int64_t>(std::bit_ceil(pairs), kWarpLanes, kMaxThreads);
    Dim lines = outer * inner;
    keys = b.allocateScratch(b.getI64Type(), lines * length);
    positions = b.allocateScratch(b.getI64Type(), lines * length);
    auto [part, column] = b.divide(b.task, inner);
    auto locate = [&](const Dim &i, const Dim &size) {
      return (part * size + i) * inner + column;
    };

    shareInBlock(length, [&](const Dim &i) {
      set(i, {loadSortKey(locate(i, length), op.getDescending()),
              b.make<arith::IndexCastOp>(b.getI64Type(), b.materialize(i))});
    });
    block.barrier();
    sortLine();
    Dim count = b.analysis.getDim(op, op.getAxis());
    shareInBlock(count, [&](const Dim &i) {
      b.store(get(i).position, result, locate(i, count), {});
    });
    return lines;
  }

private:
  using Column = function_ref<void(const Dim &, const Lanes &, LaneSet)>;

  /// Gives a thread to each vector along `inner`, of each of `parts`.
  Dim forEachColumn(const Dim &parts, Column body) {
    return block.forEachThread(parts * vectors, [&](const Dim &index) {
      auto [part, vector] = b.divide(index, vectors);
      Dim first = vector * width;
      body(part, {first, width == 1 ? 0 : 1},
           block.getLanes(inner - first, inner, width));
    });
  }

  /// A warp takes a line, and scans 32 elements at a time by doubling.
  Dim scanInWarps(ReduceKind kind) {
    using Shuffle = BlockBuilder::Shuffle;
    constexpr int64_t kWarps = BlockBuilder::kUsualThreads / kWarpLanes;
    block.threads = BlockBuilder::kUsualThreads;
    auto [warp, lane] = b.divide(block.thread, kWarpLanes);
    Dim line = b.pin(b.task * kWarps + warp);
    auto scanRun = [&](const Dim &first, Value before) {
      Dim at = b.pin(line * length + Dim::min(first + lane, length - 1));
      Value total = widen(b.load(input, at, {}));
      for (int64_t gap = 1; gap < kWarpLanes; gap *= 2)
        total = b.make<arith::SelectOp>(
            b.isLess(lane, gap), total,
            combine(kind, block.shuffle(total, Shuffle::Up, gap), total));
      if (before)
        total = combine(kind, before, total);
      b.when(b.isLess(first + lane, length),
             [&] { b.store(narrow(total), result, at, {}); });
      return Values{block.shuffle(total, Shuffle::Index, kWarpLanes - 1)};
    };
    b.when(b.isLess(line, outer), [&] {
      b.loop(kWarpLanes, length, kWarpLanes, scanRun(0, nullptr),
             [&](const Dim &first, ValueRange before) {
               return scanRun(first, before[0]);
             });
    });
    return Dim::ceilDiv(outer, kWarps);
  }

  /// A block takes a line, and each thread one run of it. A thread counts the
  /// elements of its run that sort first. From all the counts, it knows the
  /// place of each of its elements.
  Dim sortBooleans(const Dim &count, bool descending) {
    constexpr int64_t kMaxThreads = 512, kShortestRun = 64;
    block.threads = std::clamp<int64_t>(
        std::bit_ceil<uint64_t>(length.getConstant().value_or(INT32_MAX) /
                                kShortestRun),
        kWarpLanes, kMaxThreads);
    Dim lines = outer * inner;
    Buffer counts = b.allocateScratch(b.getI64Type(), lines * block.threads);
    auto [part, column] = b.divide(b.task, inner);
    Dim run = b.divide(length + block.threads - 1, block.threads).first;
    Dim begin = b.pin(Dim::min(block.thread * run, length));
    Dim end = b.pin(Dim::min(begin + run, length));

    auto toInteger = [&](const Dim &index) {
      return b.make<arith::IndexCastOp>(b.getI64Type(), b.materialize(index));
    };
    auto sum = [&](const Dim &from, const Dim &to,
                   function_ref<Dim(const Dim &)> term) {
      return toDim(b.loop(
          from, to, 1, b.materialize(0), [&](const Dim &i, ValueRange in) {
            return Values{b.materialize(toDim(in[0]) + term(i))};
          })[0]);
    };
    auto sortsFirst = [&](const Dim &i) {
      return b.select(b.load(input, (part * length + i) * inner + column, {}),
                      descending, !descending);
    };
    auto getCount = [&](const Dim &thread) {
      return b.loadIndex(counts, b.task * block.threads + thread);
    };

    b.store(toInteger(sum(begin, end, sortsFirst)), counts,
            b.task * block.threads + block.thread, {});
    block.barrier();
    Dim before = sum(0, block.thread, getCount);
    Dim total = before + sum(block.thread, block.threads, getCount);
    b.loop(
        begin, end, 1, b.materialize(before), [&](const Dim &i, ValueRange in) {
          Dim ahead = toDim(in[0]), isFirst = sortsFirst(i);
          Dim place = b.select(b.isLess(0, isFirst), ahead, total + i - ahead);
          b.when(b.isLess(place, count), [&] {
            b.store(toInteger(i), result,
                    (part * count + place) * inner + column, {});
          });
          return Values{b.materialize(ahead + isFirst)};
        });
    return lines;
  }

  /// A bitonic network in which every comparator puts the lesser first. Then
  /// the line needs no padding: what lies beyond its end would never move.
  void sortLine() {
    Value one = b.materialize(1);
    auto getPower = [&](const Dim &exponent) {
      return toDim(b.make<arith::ShLIOp>(one, b.materialize(exponent)));
    };
    auto flip = [&](const Dim &index, const Dim &bits) {
      return toDim(
          b.make<arith::XOrIOp>(b.materialize(index), b.materialize(bits)));
    };
    Value zeros = b.make<math::CountLeadingZerosOp>(
        b.make<arith::IndexCastOp>(b.getI64Type(), b.materialize(length - 1)));
    Dim rounds =
        b.pin(64 - toDim(b.make<arith::IndexCastOp>(b.getIndexType(), zeros)));
    Dim pairs = b.divide(getPower(rounds), 2).first;
    b.loop(0, rounds, [&](const Dim &round) {
      b.loop(0, round + 1, [&](const Dim &step) {
        Dim gap = getPower(round - step);
        Dim partner = b.select(b.isLess(0, step), gap, gap * 2 - 1);
        shareInBlock(pairs, [&](const Dim &pair) {
          Value within = b.make<arith::AndIOp>(b.materialize(pair),
                                               b.materialize(gap - 1));
          Dim lower = b.pin(pair * 2 - toDim(within));
          Dim upper = flip(lower, partner);
          b.when(b.isLess(upper, length), [&] { order(lower, upper); });
        });
        block.barrier();
      });
    });
  }

  /// No two entries have the same position, so this order is stable.
  void order(const Dim &lower, const Dim &upper) {
    using enum arith::CmpIPredicate;
    Entry first = get(lower), second = get(upper);
    Value isReversed = b.make<arith::SelectOp>(
        b.make<arith::CmpIOp>(eq, first.key, second.key),
        b.make<arith::CmpIOp>(sgt, first.position, second.position),
        b.make<arith::CmpIOp>(sgt, first.key, second.key));
    b.when(isReversed, [&] {
      set(lower, second);
      set(upper, first);
    });
  }

  void shareInBlock(const Dim &count, function_ref<void(const Dim &)> body) {
    b.loopBy(block.thread, count, block.threads, body);
  }

  Value isEqual(const Dim &lhs, const Dim &rhs) {
    return b.make<arith::CmpIOp>(arith::CmpIPredicate::eq, b.materialize(lhs),
                                 b.materialize(rhs));
  }

  struct Entry {
    Value key, position;
  };

  Entry get(const Dim &i) {
    Dim at = b.task * length + i;
    return {b.load(keys, at, {}), b.load(positions, at, {})};
  }

  void set(const Dim &i, Entry entry) {
    Dim at = b.task * length + i;
    b.store(entry.key, keys, at, {});
    b.store(entry.position, positions, at, {});
  }

  BlockBuilder &block;
  int64_t width;
  Dim vectors;
  Buffer keys, positions;
};
} // namespace

Dim emitSequential(BlockBuilder &b, Operation *op) {
  return llvm::TypeSwitch<Operation *, Dim>(op)
      .Case<ScatterOp, ScanOp, ArgsortOp>([&](auto known) {
        return SequentialEmitter(b, known.getInput(), known.getAxis())
            .emit(known);
      })
      .Default([&](Operation *paged) { return emitPaged(b, paged); });
}

} // namespace kiln::gpu
