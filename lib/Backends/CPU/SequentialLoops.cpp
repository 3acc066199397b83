// Turns each kernel that is one sequential op into loops on buffers.
//
// Tasks share out the parts that are independent, and vectors run along the
// dimensions inside the op's axis.

#include "PagedNests.h"
#include "kiln/Backends/Common/AxisKernel.h"
#include "kiln/Linalg/Launches.h"

#include "kiln/Backends/CPU/CpuTarget.h"
#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Dialect/Program.h"
#include "kiln/Tile/Passes.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln {
#define GEN_PASS_DEF_SEQUENTIALLOOPSPASS
#include "kiln/Backends/CPU/Passes.h.inc"

using namespace codegen;
using enum arith::CmpIPredicate;

/// A task with fewer elements costs more to hand out than it saves.
constexpr int64_t kTaskElements = 1 << 14;

static SmallVector<func::FuncOp> getSequentialKernels(ModuleOp module) {
  return llvm::filter_to_vector(getKernels(module), getSequentialOp);
}

namespace {
/// A binary heap in scratch, with its greatest entry on top. No two entries
/// have the same position, so sorting by key and then position is stable.
class Heap {
public:
  struct Entry {
    Value key, position;
  };

  Heap(KernelBuilder &b, const Dim &capacity)
      : b(b), keys(b.allocateScratch(b.getI64Type(), capacity)),
        positions(b.allocateScratch(b.getI64Type(), capacity)) {}

  Entry get(const Dim &at) {
    return {b.load(keys, at, {}), b.load(positions, at, {})};
  }

  void set(const Dim &at, Entry entry) {
    b.store(entry.key, keys, at, {});
    b.store(entry.position, positions, at, {});
  }

  Value isLess(Entry lhs, Entry rhs) {
    return b.make<arith::SelectOp>(
        b.make<arith::CmpIOp>(eq, lhs.key, rhs.key),
        b.make<arith::CmpIOp>(slt, lhs.position, rhs.position),
        b.make<arith::CmpIOp>(slt, lhs.key, rhs.key));
  }

  /// Puts `entry` at `start`, or below it in the first `size` entries while a
  /// child is greater.
  void sink(Entry entry, const Dim &start, const Dim &size) {
    auto findChild = [&](OpBuilder &nested, Location, ValueRange hole) {
      OpBuilder::InsertionGuard guard(b);
      b.setInsertionPointToStart(nested.getBlock());
      Dim first = toDim(hole[0]) * 2 + 1;
      Dim left = b.pin(Dim::min(first, size - 1));
      Dim right = b.pin(Dim::min(first + 1, size - 1));
      Dim child = b.select(isLess(get(left), get(right)), right, left);
      Value rises = b.make<arith::AndIOp>(b.isLess(first, size),
                                          isLess(entry, get(child)));
      scf::ConditionOp::create(b, rises, Values{hole[0], b.materialize(child)});
    };
    auto raiseChild = [&](OpBuilder &nested, Location, ValueRange places) {
      OpBuilder::InsertionGuard guard(b);
      b.setInsertionPointToStart(nested.getBlock());
      set(toDim(places[0]), get(toDim(places[1])));
      scf::YieldOp::create(b, places[1]);
    };
    SmallVector<Type> types(2, b.getIndexType());
    auto descent = scf::WhileOp::create(b, types, b.materialize(start),
                                        findChild, raiseChild);
    set(toDim(descent.getResult(0)), entry);
  }

private:
  KernelBuilder &b;
  Buffer keys, positions;
};

/// Emits the body of one task. Each `emit` returns the number of tasks.
class SequentialEmitter : AxisKernel {
public:
  SequentialEmitter(KernelBuilder &b, Value tensor, int64_t axis,
                    bool vectorize)
      : AxisKernel(b, tensor, axis),
        width(vectorize ? b.getVectorWidth(input.elementType) : 1) {}

  Dim emit(ScatterOp op) {
    Buffer indices = b.getArgument(op.getIndices());
    Dim count = Dim::product(b.analysis.getShape(op.getIndices()));
    return forEachPart(outer, (length + count) * inner, [&](const Dim &part) {
      Dim first = part * length * inner;
      forEachElement(length * inner, [&](const Lanes &i, LaneSet lanes) {
        Lanes at = b.add(first, i, lanes);
        b.store(b.load(input, at, lanes), result, at, lanes);
      });
      b.loop(0, count, [&](const Dim &update) {
        Dim from = b.pin((part * count + update) * inner);
        Dim to = b.pin(first + loadIndex(indices, update) * inner);
        forEachElement(inner, [&](const Lanes &i, LaneSet lanes) {
          applyUpdate(op, b.add(from, i, lanes), b.add(to, i, lanes), lanes);
        });
      });
    });
  }

  Dim emit(ScanOp op) {
    return forEachPart(outer, length * inner, [&](const Dim &part) {
      forEachElement(inner, [&](const Lanes &column, LaneSet lanes) {
        scanColumn(op.getKind(), part, column, lanes);
      });
    });
  }

  /// Keeps the best `count` elements so far in a heap, and then empties it from
  /// the back: O(length * log(count)).
  Dim emit(ArgsortOp op) {
    Dim count = b.analysis.getDim(op, op.getAxis());
    if (input.elementType.isInteger(1))
      return sortBooleans(count, op.getDescending());
    Heap heap(b, count);
    return forEachPart(outer * inner, length, [&](const Dim &part) {
      std::pair<Dim, Dim> line = b.divide(part, inner);
      auto getAddress = [&](const Dim &i, const Dim &size) {
        return (line.first * size + i) * inner + line.second;
      };
      auto read = [&](const Dim &i) -> Heap::Entry {
        return {loadSortKey(getAddress(i, length), op.getDescending()),
                b.make<arith::IndexCastOp>(b.getI64Type(), b.materialize(i))};
      };
      b.loop(0, count, [&](const Dim &i) {
        Dim at = b.pin(count - 1 - i);
        Heap::Entry entry = read(at);
        heap.set(at, entry);
        heap.sink(entry, at, count);
      });
      b.loop(count, length, [&](const Dim &i) {
        Heap::Entry entry = read(i);
        b.when(heap.isLess(entry, heap.get(0)),
               [&] { heap.sink(entry, 0, count); });
      });
      b.loop(0, count, [&](const Dim &i) {
        Dim last = b.pin(count - 1 - i);
        b.store(heap.get(0).position, result, getAddress(last, count), {});
        b.when(b.isLess(0, last), [&] { heap.sink(heap.get(last), 0, last); });
      });
    });
  }

private:
  /// One pass lists the positions of the value that sorts first, and a second
  /// those of the other, if there is room left. This is how NonZero searches.
  Dim sortBooleans(const Dim &count, bool descending) {
    int64_t step = width > 1 && inner == 1 ? 64 : 1;
    return forEachPart(outer * inner, length, [&](const Dim &part) {
      auto [row, column] = b.divide(part, inner);
      Dim from = b.pin(row * length * inner + column);
      Dim to = b.pin(row * count * inner + column);
      Dim whole = b.divide(length, step).first * step;
      auto pass = [&](const Dim &number, ValueRange listed) {
        Value isFalseWanted =
            descending ? b.isLess(0, number) : b.isLess(number, 1);
        auto search = [&](const Dim &begin, const Dim &end, int64_t lanes,
                          ValueRange before) {
          return b.loop(
              begin, end, lanes, before, [&](const Dim &i, ValueRange in) {
                Value bits = loadBits(from + i * inner, lanes, isFalseWanted);
                return Values{listBits(bits, i, to, toDim(in[0]), count)};
              });
        };
        return b.branch(
            b.isLess(toDim(listed[0]), count),
            [&] {
              return search(whole, length, 1, search(0, whole, step, listed));
            },
            [&] { return Values(listed); });
      };
      b.loop(0, 2, 1, b.materialize(0), pass);
    });
  }

  /// An integer with a bit for each of `lanes` booleans, the first lowest.
  Value loadBits(const Dim &at, int64_t lanes, Value invert) {
    if (lanes == 1)
      return b.make<arith::XOrIOp>(b.load(input, at, {}), invert);
    Value flags = b.make<arith::XOrIOp>(b.load(input, {at, 1}, {lanes}),
                                        b.toVector(invert, lanes));
    auto packed = VectorType::get(1, b.getIntegerType(lanes));
    return b.make<vector::ExtractOp>(b.make<vector::BitCastOp>(packed, flags),
                                     0);
  }

  /// Appends `first + i` for each set bit `i` to the line of the result at
  /// `to`, which holds `listed` of its `count` positions. Returns how many it
  /// holds then.
  Value listBits(Value bits, const Dim &first, const Dim &to, const Dim &listed,
                 const Dim &count) {
    Type i64 = b.getI64Type();
    bits = b.convert<arith::ExtUIOp>(bits, i64);
    Value one = b.make<arith::ConstantOp>(b.getI64IntegerAttr(1));
    Value base = b.make<arith::IndexCastOp>(i64, b.materialize(first));
    Dim found = toDim(b.make<arith::IndexCastOp>(b.getIndexType(),
                                                 b.make<math::CtPopOp>(bits)));
    Dim end = b.pin(Dim::min(listed + found, count));
    b.loop(listed, end, 1, bits, [&](const Dim &place, ValueRange left) {
      Value lowest = b.make<math::CountTrailingZerosOp>(left[0]);
      b.store(b.make<arith::AddIOp>(base, lowest), result, to + place * inner,
              {});
      return Values{
          b.make<arith::AndIOp>(left[0], b.make<arith::SubIOp>(left[0], one))};
    });
    return b.materialize(end);
  }

  /// Runs this task's share of `parts`, and returns the number of tasks.
  Dim forEachPart(const Dim &parts, const Dim &elementsEach,
                  function_ref<void(const Dim &)> body) {
    Dim share = Dim::ceilDiv(kTaskElements, Dim::max(elementsEach, 1));
    if (parts.isAtMost(share) || parts == 1) {
      b.loop(0, parts, body);
      return 1;
    }
    Dim first = b.pin(b.task * share);
    b.loop(first, Dim::min(first + share, parts), body);
    return Dim::ceilDiv(parts, share);
  }

  void forEachElement(const Dim &count,
                      function_ref<void(const Lanes &, LaneSet)> body) {
    if (width == 1 || count == 1)
      return b.loop(0, count, [&](const Dim &i) { body(i, {}); });
    b.forEachVector(count, width, /*unroll=*/1,
                    [&](const Dim &i, LaneSet lanes) { body({i, 1}, lanes); });
  }

  int64_t width;
};

struct SequentialLoopsPass
    : impl::SequentialLoopsPassBase<SequentialLoopsPass> {
  using Base::Base;

  Dim emitTasks(KernelBuilder &b, Operation *op, const CpuTarget &target) {
    if (llvm::is_contained(b.analysis.getShape(op->getResult(0)), 0))
      return 0;
    return llvm::TypeSwitch<Operation *, Dim>(op)
        .Case<ScatterOp, ScanOp, ArgsortOp>([&](auto known) {
          return SequentialEmitter(b, known.getInput(), known.getAxis(),
                                   vectorize)
              .emit(known);
        })
        .Default([&](Operation *paged) {
          int64_t width = vectorize ? b.getVectorWidth(b.getF32Type()) : 1;
          return cpu::emitPaged(b, paged, width, target.vectorRegisters);
        });
  }

  void runOnOperation() override {
    ShapeAnalysis shapes;
    auto lower = [&](func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                     const CpuTarget &target) {
      KernelAnalysis analysis(kernel);
      BufferKernel buffers = createBufferKernel(kernel);
      KernelBuilder b(analysis, buffers, target.vectorBytes);
      Dim tasks = emitTasks(b, getSequentialOp(kernel), target);
      for (LaunchOp launch : launches)
        setTasks(launch, tasks, shapes);
      kernel.erase();
      planScratch(buffers.function, launches, shapes);
      return success();
    };
    if (failed(forEachKernel<getSequentialKernels>(
            getOperation(), getCpuTarget(getOperation()), lower)))
      signalPassFailure();
  }
};
} // namespace

} // namespace kiln
