// A kernel that evaluates each element on its own: elementwise chains, copies,
// gathers, pooling, reductions, softmax and norms.
//
// One axis of its tiles runs over items. The other runs first over the terms of
// an item's reductions, and then over its elements. Whichever of them has the
// columns, which are neighbours in memory, is the last.

#include "Algorithms.h"
#include "TileEmitter.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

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

/// Every thread has room for a kept row, so a longer one is computed twice.
constexpr int64_t kLongestKeptRow = 1 << 20;

static bool sumsRows(Operation *user) {
  auto op = dyn_cast<linalg::GenericOp>(user);
  return op && op.getNumReductionLoops() == 1 &&
         op.getIteratorTypesArray().back() == utils::IteratorType::reduction;
}

/// Whether all that is made of `tensor`, but for sums of its rows, keeps each
/// element at its position.
static bool staysInPlace(Value tensor) {
  return llvm::all_of(tensor.getUses(), [](OpOperand &use) {
    auto user = dyn_cast<linalg::GenericOp>(use.getOwner());
    if (!user)
      return isa<func::ReturnOp, tensor::PadOp>(use.getOwner());
    return user.getMatchingIndexingMap(&use).isIdentity() &&
           (sumsRows(user) ||
            (user.getIndexingMapsArray().back().isIdentity() &&
             llvm::all_of(user.getResults(), staysInPlace)));
  });
}

/// A tensor that takes a function such as exp, and whose row both a reduction
/// and the result read, as in a softmax along the last axis. Null if there is
/// none.
static Value findCostlyRow(KernelAnalysis &analysis, const MapNest &nest) {
  Shape shape = analysis.getShape(nest.results[0].tensor);
  if (!nest.columnsAreInner || !nest.inner.empty() ||
      nest.columns->position + 1 != shape.size() ||
      nest.columns->size != shape.back())
    return {};
  for (auto op : analysis.kernel.getOps<linalg::GenericOp>()) {
    Value tensor = op.getResult(0);
    if (op->getNumResults() == 1 && analysis.getShape(tensor) == shape &&
        llvm::any_of(llvm::make_pointer_range(*op.getBody()), isLongChain) &&
        tensor.hasNUses(2) && staysInPlace(tensor) &&
        llvm::any_of(tensor.getUsers(), sumsRows))
      return tensor;
  }
  return {};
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
    EvenRuns rowRuns(getTripCount(rows),
                     llvm::divideCeilSigned(taskRows, tiling.items));

    auto [rowRun, columnRun] = b.divide(task, columnRuns);
    auto [begin, end] = rowRuns.get(b, rowRun);
    Dim first = columnRuns == 1 ? 0 : columnRun * taskColumns;
    Span span{first, b.pin(getExtent(columns, first, taskColumns))};
    forEachRow(rows, begin, end,
               [&] { b.when(enterStrip(), [&] { computeRow(span); }); });
    return rowRuns.count * columnRuns;
  }

  /// The tiling has neither strips nor tall tiles.
  void buildRows(const Span &rows) {
    forEachRow(nest.rows, rows.first, rows.first + rows.count,
               [&] { computeRow({0, nest.columns->size}); });
  }

private:
  bool hasStrips() const { return tiling.strip != 0 && nest.rows.size() >= 2; }
  bool hasTallTiles() const { return tiling.items > 1; }

  /// With strips, the last two row loops are walked in them: that many steps of
  /// the last, for each step of the one before. One more loop counts them.
  Loops getRowLoops() const {
    Loops loops = nest.rows;
    if (hasTallTiles())
      loops.back().size = Dim::ceilDiv(loops.back().size, tiling.items);
    if (!hasStrips())
      return loops;
    Dim size = std::exchange(loops.back().size, tiling.strip);
    loops.insert(loops.end() - 2,
                 {nest.numLoops, Dim::ceilDiv(size, tiling.strip)});
    return loops;
  }

  /// Dividing by a dynamic size takes as long as a short row does, so then the
  /// last loop gets a loop of its own.
  void forEachRow(ArrayRef<Loop> rows, const Dim &begin, const Dim &end,
                  function_ref<void()> body) {
    auto walk = [&](ArrayRef<Loop> loops, const Dim &first, const Dim &last,
                    function_ref<void(const Dim &)> visit) {
      b.loop(first, last, [&](const Dim &index) {
        moveTo(b, point, loops, index);
        visit(index);
      });
    };
    if (rows.size() < 2 || getTripCount(rows.drop_front()).isConstant())
      return walk(rows, begin, end, [&](const Dim &) { body(); });
    const Dim &length = rows.back().size;
    walk(rows.drop_back(), b.divide(begin, length).first,
         b.divide(end + length - 1, length).first, [&](const Dim &line) {
           walk(rows.back(), b.pin(Dim::max(begin - line * length, 0)),
                b.pin(Dim::min(end - line * length, length)),
                [&](const Dim &) { body(); });
         });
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
    if (!hasTallTiles())
      return computeColumns(emitter, columns);
    const Loop &last = nest.rows.back();
    Dim first = b.pin(point[last.position].base * tiling.items);
    Dim count = getExtent(last.size, first, tiling.items);
    auto computeRows = [&](const Dim &rows) {
      Sweep sweep = Sweep::of(last, tiling.items).over({first, rows});
      computeColumns(emitter.along(0, sweep, point), columns);
    };
    if (isMultiple(last.size, tiling.items))
      return computeRows(tiling.items);
    std::optional<int64_t> size = last.size.getConstant();
    b.when(
        b.isLess(count, tiling.items),
        [&] { computeRows(size ? *size % tiling.items : count); },
        [&] { computeRows(tiling.items); });
  }

  /// A dynamic remainder would be masked, which some CPUs do a lane at a time.
  /// Where it can, it repeats some of the columns before it instead.
  void computeColumns(const TileEmitter &emitter, const Span &columns) {
    auto visit = [&](const Sweep &sweep, int64_t, ValueRange) {
      auto compute = [&](const Sweep &part) {
        computeItems(emitter.along(1, part, point));
      };
      if (sweep.span.count.isConstant() || nest.columns->size.isConstant() ||
          nest.reducesInLanes)
        compute(sweep);
      else
        b.when(
            b.isLess(columns.count, sweep.size), [&] { compute(sweep); },
            [&] {
              compute(
                  sweep.over({b.pin(columns.first + columns.count - sweep.size),
                              sweep.size}));
            });
      return Values();
    };
    forEachTile(b, Sweep::of(*nest.columns, tiling.width), columns,
                tiling.unroll, {}, visit);
  }

  void computeItems(const TileEmitter &emitter) {
    // A task that loops has scratch of its own.
    Value costly = tiling.task ? findCostlyRow(b.analysis, nest) : Value();
    if (!costly)
      return computeItems(emitter, Value());
    b.when(
        b.isLess(nest.columns->size, kLongestKeptRow),
        [&] { computeItems(emitter, costly); },
        [&] { computeItems(emitter, Value()); });
  }

  void computeItems(TileEmitter emitter, Value kept) {
    for (const Access &access : nest.hoisted) {
      if (kept &&
          llvm::is_contained(kept.getUsers(), access.tensor.getDefiningOp()))
        keepRow(emitter, std::exchange(kept, {}));
      emitter.read(access, point);
    }
    coverItem(emitter,
              [&](TileEmitter nested) { nested.write(nest.results, point); });
  }

  void coverItem(const TileEmitter &emitter, Visit visit) {
    Loops loops = nest.inner;
    if (nest.columnsAreInner)
      loops.push_back(*nest.columns);
    if (loops.empty())
      return visit(emitter);
    int64_t width = nest.columnsAreInner ? tiling.width : 1;
    cover(b, emitter, point, loops, 1 - itemAxis, tiling.team * width, width,
          tiling, visit);
  }

  void keepRow(TileEmitter &emitter, Value tensor) {
    Dim length = Dim::min(nest.columns->size, kLongestKeptRow);
    Value row = b.allocate(getElementTypeOrSelf(tensor), length).buffer;
    coverItem(emitter, [&](TileEmitter nested) {
      Element elements = nested.read({tensor, nest.results[0].indices}, point);
      nested.store(nested.toValue(elements), row,
                   point[nest.columns->position]);
    });
    emitter.keep(tensor, row);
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

void buildRows(TileBuilder &b, const MapTiling &tiling, const Span &rows) {
  MapAlgorithm(b, tiling).buildRows(rows);
}

Value getBorderValue(TileBuilder &b, tensor::PadOp pad) {
  return b.clone(*skipSignCasts(pad.getConstantPaddingValue()).getDefiningOp())
      ->getResult(0);
}

/// In memory, each dimension's border is a run before and a run after the
/// interior, for every interior position of the dimensions outside it.
Dim buildBorder(TileBuilder &b, tensor::PadOp pad, const MapTiling &tiling,
                const Dim &task) {
  Shape interior = b.analysis.getShape(pad.getSource());
  Shape strides = b.analysis.getStrides(pad);
  ArrayRef<int64_t> low = pad.getStaticLow(), high = pad.getStaticHigh();
  Value value = getBorderValue(b, pad);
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
