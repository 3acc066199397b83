// The loops of a kernel that evaluates each element on its own: elementwise
// chains, copies, gathers, pooling, reductions, softmax and norms.

#include "Nests.h"
#include "kiln/Backends/Common/Border.h"
#include "kiln/Backends/Common/ElementEmitter.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln::cpu {

namespace {
/// The order of a map's rows. With a depth, the last two row loops are walked
/// in strips: that many steps of the last, for each step of the one before.
class RowOrder {
public:
  RowOrder(const MapNest &nest, int64_t depth) : loops(nest.rows) {
    if (depth == 0 || loops.size() < 2)
      return;
    cut = loops.back();
    loops.back().size = depth;
    loops.insert(loops.end() - 2,
                 {nest.numLoops, Dim::ceilDiv(cut->size, depth)});
  }

  Dim getCount() const { return getTripCount(loops); }

  /// Moves `position` to `row`, and runs `body` unless that is past the end.
  void visit(KernelBuilder &b, const Dim &row, Position &position,
             function_ref<void()> body) const {
    position.emplace_back();
    b.delinearize(row, loops, position);
    Dim strip = position.pop_back_val().base;
    if (!cut)
      return body();
    Dim &index = position[cut->position].base;
    index = index + strip * loops.back().size;
    b.when(b.isLess(index, cut->size), body);
  }

private:
  Loops loops;
  std::optional<Loop> cut;
};
} // namespace

Dim emitMap(KernelBuilder &b, const MapNest &nest, ScheduleAttr schedule) {
  bool tasksShareColumns = nest.columns && !nest.columnsAreInner;
  Dim columns = tasksShareColumns ? nest.columns->size : 1;
  int64_t taskColumns = schedule.getTaskColumns();
  Dim columnRuns = Dim::ceilDiv(columns, taskColumns);
  RowOrder rows(nest, schedule.getDepth());
  EvenRuns rowRuns(rows.getCount(), schedule.getTaskRows());
  Position position(nest.numLoops);

  auto forEachColumn = [&](const ElementEmitter &emitter, const Dim &first,
                           const Dim &count, auto body) {
    b.forEachVector(count, schedule.getTileColumns(), schedule.getUnroll(),
                    [&](const Dim &column, LaneSet lanes) {
                      position[nest.columns->position] = {first + column, 1};
                      body(emitter.on(lanes));
                    });
  };
  auto writeResults = [&](ElementEmitter emitter) {
    for (auto [index, result] : llvm::enumerate(nest.results))
      emitter.write(index, result, position);
  };
  auto emitInnerLoops = [&](ElementEmitter emitter) {
    for (const Access &access : nest.hoisted)
      emitter.read(access, position);
    b.loop(0, getTripCount(nest.inner), [&](const Dim &index) {
      b.delinearize(index, nest.inner, position);
      if (nest.columnsAreInner)
        forEachColumn(emitter, 0, nest.columns->size, writeResults);
      else
        writeResults(emitter);
    });
  };

  auto [rowRun, columnRun] = b.divide(b.task, columnRuns);
  auto [begin, end] = rowRuns.get(b, rowRun);
  Dim first = columnRun * taskColumns;
  Dim count = columnRuns == 1 ? columns
              : columnRuns * taskColumns == columns
                  ? taskColumns
                  : b.pin(Dim::min(columns - first, taskColumns));
  b.loop(begin, end, [&](const Dim &row) {
    rows.visit(b, row, position, [&] {
      ElementEmitter emitter(b, {});
      if (tasksShareColumns)
        forEachColumn(emitter, first, count, emitInnerLoops);
      else
        emitInnerLoops(emitter);
    });
  });
  return rowRuns.count * columnRuns;
}

void emitBorder(KernelBuilder &b, tensor::PadOp pad) {
  auto [interior, strides, low, high, value] = Border(b, pad);
  auto fill = [&](const Dim &start, const Dim &count) {
    b.forEachVector(count, b.getVectorWidth(value.getType()), /*unroll=*/1,
                    [&](const Dim &offset, LaneSet lanes) {
                      b.store(value, b.getResult(0), {start + offset, 1},
                              lanes);
                    });
  };
  auto fillFrom = [&](auto &self, size_t axis, const Dim &start) -> void {
    auto isZero = [](int64_t amount) { return amount == 0; };
    if (llvm::all_of(low.drop_front(axis), isZero) &&
        llvm::all_of(high.drop_front(axis), isZero))
      return;
    const Dim &stride = strides[axis];
    fill(start, low[axis] * stride);
    b.loop(0, interior[axis], [&](const Dim &i) {
      self(self, axis + 1, start + (low[axis] + i) * stride);
    });
    fill(start + (low[axis] + interior[axis]) * stride, high[axis] * stride);
  };
  fillFrom(fillFrom, 0, 0);
}

} // namespace kiln::cpu
