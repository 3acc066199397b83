// A kernel that evaluates each element on its own: elementwise chains, copies,
// gathers, pooling, reductions, softmax and norms.
//
// One axis of its tiles runs over items. The other runs first over the terms of
// an item's reductions, and then over its elements. Whichever of them has the
// columns, which are neighbours in memory, is the last.

#include "Algorithms.h"
#include "TileEmitter.h"

namespace kiln::codegen {

using Visit = function_ref<void(TileEmitter)>;

/// Covers `loops` with tiles of `size` along `axis`, whose runs of `width` stay
/// within the last loop.
static void cover(TileBuilder &b, const TileEmitter &emitter, Point &point,
                  ArrayRef<Loop> loops, int64_t axis, int64_t size,
                  int64_t width, const MapTiling &tiling, Visit visit) {
  size_t spanned = !tiling.task ? loops.size() : size > 1 ? 1 : 0;
  ArrayRef<Loop> outer = loops.drop_back(spanned);
  Sweep inner = Sweep::of(loops.take_back(spanned), size, width);
  b.loop(0, getTripCount(outer), [&](const Dim &index) {
    moveTo(b, point, outer, index);
    forEachTile(b, inner, {0, inner.getCount()}, tiling.unroll, {},
                [&](const Sweep &sweep, int64_t, ValueRange) {
                  visit(emitter.along(axis, sweep, point));
                  return Values();
                });
  });
}

namespace {
class MapAlgorithm {
public:
  MapAlgorithm(TileBuilder &b, const MapTiling &tiling)
      : b(b), tiling(tiling), nest(*b.analysis.matchMap()),
        itemAxis(nest.columns && !nest.columnsAreInner ? 1 : 0),
        point(nest.numLoops + 1) {
    spreading.tiling = &tiling;
    spreading.sizes[itemAxis] = tiling.items;
    spreading.sizes[1 - itemAxis] = tiling.team;
    spreading.sizes[1] *= tiling.width;
  }

  Dim buildTile(const Dim &task) {
    Loops loops = nest.rows;
    if (itemAxis == 1)
      loops.push_back(*nest.columns);
    Sweep items = Sweep::of(loops, spreading.sizes[itemAxis],
                            itemAxis == 1 ? tiling.width : 1);
    computeItems(TileEmitter(b, spreading)
                     .along(itemAxis, items.from(task * items.size), point));
    return Dim::ceilDiv(items.getCount(), items.size);
  }

  Dim buildLoops(const Dim &task) {
    auto [taskRows, taskColumns] = *tiling.task;
    Dim columns = itemAxis == 1 ? nest.columns->size : 1;
    Dim columnRuns = Dim::ceilDiv(columns, taskColumns);
    Loops rows = getRowLoops();
    EvenRuns rowRuns(getTripCount(rows), taskRows);

    auto [rowRun, columnRun] = b.divide(task, columnRuns);
    auto [begin, end] = rowRuns.get(b, rowRun);
    Dim first = columnRuns == 1 ? 0 : columnRun * taskColumns;
    Span span{first, b.pin(getExtent(columns, first, taskColumns))};
    b.loop(begin, end, [&](const Dim &row) {
      moveTo(b, point, rows, row);
      b.when(enterStrip(), [&] { computeRow(span); });
    });
    return rowRuns.count * columnRuns;
  }

private:
  bool hasStrips() const { return tiling.strip != 0 && nest.rows.size() >= 2; }

  /// With strips, the last two row loops are walked in them: that many steps of
  /// the last, for each step of the one before. One more loop counts them.
  Loops getRowLoops() const {
    Loops loops = nest.rows;
    if (!hasStrips())
      return loops;
    Dim size = std::exchange(loops.back().size, tiling.strip);
    loops.insert(loops.end() - 2,
                 {nest.numLoops, Dim::ceilDiv(size, tiling.strip)});
    return loops;
  }

  /// Moves the last row loop into its strip, and says whether the row exists.
  Value enterStrip() {
    if (!hasStrips())
      return b.isLess(0, 1);
    Dim &index = point[nest.rows.back().position].base;
    index = index + point.back().base * tiling.strip;
    return b.isLess(index, nest.rows.back().size);
  }

  void computeRow(const Span &columns) {
    TileEmitter emitter(b, spreading);
    if (itemAxis == 0)
      return computeItems(emitter);
    forEachTile(b, Sweep::of(*nest.columns, tiling.width), columns,
                tiling.unroll, {},
                [&](const Sweep &sweep, int64_t, ValueRange) {
                  computeItems(emitter.along(1, sweep, point));
                  return Values();
                });
  }

  void computeItems(TileEmitter emitter) {
    for (const Access &access : nest.hoisted)
      emitter.read(access, point);
    auto write = [&](TileEmitter nested) { nested.write(nest.results, point); };
    Loops loops = nest.inner;
    if (nest.columnsAreInner)
      loops.push_back(*nest.columns);
    if (loops.empty())
      return write(emitter);
    int64_t width = nest.columnsAreInner ? tiling.width : 1;
    cover(b, emitter, point, loops, 1 - itemAxis, tiling.team * width, width,
          tiling, write);
  }

  TileBuilder &b;
  const MapTiling &tiling;
  MapNest nest;
  int64_t itemAxis;
  Spreading spreading;
  Point point;
};
} // namespace

Dim buildTask(TileBuilder &b, const MapTiling &tiling, const Dim &task) {
  MapAlgorithm algorithm(b, tiling);
  return tiling.task ? algorithm.buildLoops(task) : algorithm.buildTile(task);
}

/// In memory, each dimension's border is a run before and a run after the
/// interior, for every interior position of the dimensions outside it.
Dim buildBorder(TileBuilder &b, tensor::PadOp pad, const MapTiling &tiling,
                const Dim &task) {
  Shape interior = b.analysis.getShape(pad.getSource());
  Shape strides = b.analysis.getStrides(pad);
  ArrayRef<int64_t> low = pad.getStaticLow(), high = pad.getStaticHigh();
  Value value =
      b.clone(*skipSignCasts(pad.getConstantPaddingValue()).getDefiningOp())
          ->getResult(0);
  int64_t size = tiling.items * tiling.width;

  Dim tasks = 0;
  Loops outer;
  auto fill = [&](const Dim &start, const Dim &length) {
    if (length == 0)
      return;
    auto last = static_cast<unsigned>(outer.size());
    Loops loops = outer;
    loops.push_back({last, length});
    Point point(loops.size());
    auto store = [&](TileEmitter emitter) {
      Element address = emitter.add(start, point[last]);
      for (unsigned axis : llvm::seq(last))
        address = emitter.add(
            address, emitter.multiply(emitter.add(Dim(low[axis]), point[axis]),
                                      strides[axis]));
      emitter.store(value, b.getResult(0), address);
    };
    if (tiling.task)
      return cover(b, TileEmitter(b), point, loops, 1, size, 1, tiling, store);
    Sweep sweep = Sweep::of(loops, size, tiling.width);
    Dim first =
        std::exchange(tasks, tasks + Dim::ceilDiv(sweep.getCount(), size));
    Value hasBegun = b.isLess(first - 1, task);
    b.when(b.make<arith::AndIOp>(hasBegun, b.isLess(task, tasks)), [&] {
      store(TileEmitter(b).along(1, sweep.from((task - first) * size), point));
    });
  };
  for (auto [axis, stride] : llvm::enumerate(strides)) {
    fill(0, low[axis] * stride);
    fill((low[axis] + interior[axis]) * stride, high[axis] * stride);
    outer.push_back({static_cast<unsigned>(axis), interior[axis]});
  }
  return tiling.task ? 1 : tasks;
}

} // namespace kiln::codegen
