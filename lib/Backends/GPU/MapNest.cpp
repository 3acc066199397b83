// A kernel that evaluates each element on its own: elementwise chains, copies,
// gathers, pooling, reductions, softmax and norms.
//
// Its results are cut into items, within which every reduction stays the same:
// a row of a softmax, or one vector of an elementwise chain. Each item goes to
// a team of threads, who share out the terms of its reductions and then its
// elements. A schedule's `task` is the teams in a block and the size of each.

#include "Nests.h"
#include "kiln/Backends/Common/Border.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln::gpu {

namespace {
/// Some loops of a nest, of which the last may count vectors of columns.
struct Space {
  Space(ArrayRef<Loop> whole, std::optional<Loop> columns, int64_t width)
      : loops(whole), columns(columns), width(width) {
    if (columns)
      loops.push_back({columns->position, Dim::ceilDiv(columns->size, width)});
  }

  static Space ofItems(const MapNest &nest, int64_t width) {
    return {nest.rows, nest.columnsAreInner ? std::nullopt : nest.columns,
            width};
  }
  static Space withinItem(const MapNest &nest, int64_t width) {
    return {nest.inner, nest.columnsAreInner ? nest.columns : std::nullopt,
            width};
  }

  Dim getSize() const { return getTripCount(loops); }

  /// Moves `position` to point `index`, and gives an emitter for its lanes.
  ElementEmitter visit(BlockBuilder &b, const Dim &index, Position &position,
                       const ElementEmitter &emitter) const {
    b.delinearize(index, loops, position);
    if (!columns)
      return emitter;
    Lanes &column = position[columns->position];
    column = {column.base * width, 1};
    return emitter.on(
        b.getLanes(columns->size - column.base, columns->size, width));
  }

  Loops loops;
  std::optional<Loop> columns;
  int64_t width;
};
} // namespace

/// Runs `body` for this member's share of `count` points.
static void share(BlockBuilder &b, const Team &team, const Dim &count,
                  function_ref<void(const Dim &)> body) {
  auto [rounds, left] = b.divide(count, team.size);
  b.unrolledLoop(rounds, team.unroll, {},
                 [&](const Dim &round, int64_t, ValueRange) {
                   body(round * team.size + team.member);
                   return Values();
                 });
  if (left != 0)
    b.when(b.isLess(team.member, left),
           [&] { body(count - left + team.member); });
}

Dim emitMap(BlockBuilder &b, const MapNest &nest, ScheduleAttr schedule) {
  int64_t width = schedule.getTileColumns();
  int64_t teams = schedule.getTaskRows(), size = schedule.getTaskColumns();
  b.threads = teams * size;

  // Neighbouring threads take whatever lies side by side in memory: the terms
  // of one item, or the columns of different ones.
  bool interleaves = nest.reducesInLanes && size > 1;
  auto [place, member] = b.divide(b.thread, interleaves ? teams : size);
  if (interleaves)
    std::swap(place, member);
  auto reduce = [&](Value value, Combiner combine) {
    return b.reduceThreads(value, size, interleaves ? teams : 1, combine);
  };
  Team team{size, member, width, schedule.getUnroll(), reduce};

  Space items = Space::ofItems(nest, width);
  Space elements = Space::withinItem(nest, width);
  Dim count = items.getSize(), item = b.pin(b.task * teams + place);
  Dim blocks = Dim::ceilDiv(count, teams);
  Value exists = b.isLess(blocks * teams == count ? count - 1 : item, count);
  Position position(nest.numLoops);
  auto reduceItem = [&](const Dim &index) {
    ElementEmitter emitter = items.visit(b, index, position, {b, {}});
    for (const Access &access : nest.hoisted)
      if (size == 1)
        emitter.read(access, position);
      else
        emitter.readTogether(access, position, team);
    return emitter;
  };
  auto writeItem = [&](const ElementEmitter &reduced) {
    share(b, team, elements.getSize(), [&](const Dim &index) {
      ElementEmitter emitter = elements.visit(b, index, position, reduced);
      for (auto [number, result] : llvm::enumerate(nest.results))
        emitter.write(number, result, position);
    });
  };

  if (size == 1) {
    b.when(exists, [&] { writeItem(reduceItem(item)); });
  } else {
    // A team with no item still takes part in shuffles and barriers.
    ElementEmitter reduced = reduceItem(b.select(exists, item, count - 1));
    b.when(exists, [&] { writeItem(reduced); });
  }
  return blocks;
}

/// A thread fills one vector of one of the border's runs.
Dim emitBorder(BlockBuilder &b, tensor::PadOp pad, const Dim &block) {
  auto [interior, strides, low, high, value] = Border(b, pad);
  int64_t width = b.getVectorWidth(value.getType());
  Dim index = b.pin(block * b.threads + b.thread), done = 0;

  Loops outer;
  auto fill = [&](const Dim &start, const Dim &length) {
    auto axis = static_cast<unsigned>(outer.size());
    Loops loops = outer;
    loops.push_back({axis, Dim::ceilDiv(length, width)});
    Dim first = std::exchange(done, done + getTripCount(loops));
    if (first == done)
      return;
    Value isMine = b.make<arith::AndIOp>(b.isLess(first - 1, index),
                                         b.isLess(index, done));
    b.when(isMine, [&] {
      Position at(loops.size());
      b.delinearize(b.pin(index - first), loops, at);
      Dim offset = at[axis].base * width, address = start + offset;
      for (unsigned i : llvm::seq(axis))
        address = address + (low[i] + at[i].base) * strides[i];
      b.store(value, b.getResult(0), {address, 1},
              b.getLanes(length - offset, length, width));
    });
  };
  for (auto [axis, stride] : llvm::enumerate(strides)) {
    fill(0, low[axis] * stride);
    fill((low[axis] + interior[axis]) * stride, high[axis] * stride);
    outer.push_back({static_cast<unsigned>(axis), interior[axis]});
  }
  return Dim::ceilDiv(done, b.threads);
}

} // namespace kiln::gpu
