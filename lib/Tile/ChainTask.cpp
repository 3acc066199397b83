// One task of a chain. Each link computes the task's band of rows, into scratch
// where another follows.
//
// Through a window, neighbouring bands need some of the same lines. A thread
// that goes on to the next band has those already, and any other computes them.
// The window slides down its scratch, and at the end is copied to the start.

#include "Algorithms.h"
#include "Chain.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"

#include <deque>

namespace kiln::codegen {

namespace {
class ChainAlgorithm {
public:
  ChainAlgorithm(const Chain &chain, func::FuncOp function)
      : chain(chain), function(function) {
    for (Link *link : chain.links)
      builders.emplace_back(link->analysis, function, TileBuilder::Unbound());
  }

  Dim build() {
    bindArguments();
    TileBuilder &last = enter(builders.size() - 1, builders.front());
    // The two counts are in the sizes of different links.
    assert(chain.links.back()->tiling.border.task && "the border goes first");
    Dim tasks;
    Dim all = buildWithBorder(
        last, chain.links.back()->tiling, toDim(function.getArguments().back()),
        [&](const Dim &task) {
          tasks = buildBand(enter(chain.getLead(), last), task);
          return Dim(0);
        });
    return all + tasks;
  }

private:
  /// The builder of a link, at the place that `from` has reached.
  TileBuilder &enter(size_t link, const TileBuilder &from) {
    builders[link].restoreInsertionPoint(from.saveInsertionPoint());
    return builders[link];
  }

  void bindArguments() {
    auto next = ValueRange(function.getArguments()).begin();
    for (auto [index, link] : llvm::enumerate(chain.links)) {
      TileBuilder &b = enter(index, builders.front());
      for (BlockArgument argument : link->analysis.kernel.getArguments()) {
        auto type = dyn_cast<ShapedType>(argument.getType());
        if (!type) {
          b.defineSize(argument, 0, *next++);
          continue;
        }
        Value buffer =
            chain.isInner(index, argument.getArgNumber()) ? Value() : *next++;
        b.bind(argument.getArgNumber(), buffer);
        for (int64_t axis : llvm::seq(type.getRank()))
          if (type.isDynamicDim(axis))
            b.defineSize(argument, axis,
                         buffer ? b.make<memref::DimOp>(buffer, axis)
                                : *next++);
      }
    }
    func::FuncOp last = chain.links.back()->analysis.kernel;
    for (unsigned result : llvm::seq(last.getNumResults()))
      builders.back().bind(last.getNumArguments() + result, *next++);
  }

  /// Has the result of link `index` lie in new scratch for `count` elements,
  /// which starts with its element `first`. Gives that as the link sees it.
  View keepResult(size_t index, TileBuilder &b, const Dim &count,
                  const Dim &first) {
    func::FuncOp kernel = chain.links[index]->analysis.kernel;
    View view = b.allocate(
        getSignlessType(getElementTypeOrSelf(kernel.getResultTypes()[0])),
        count);
    Dim offset = -b.pin(first);
    view.offset = -offset;
    view.axes = {{}, {{count, 1}}};
    auto read = cast<BlockArgument>(
        chain.links[index + 1]->contraction->a.memory.buffer);
    builders[index].bind(kernel.getNumArguments(), view.buffer, offset);
    builders[index + 1].bind(read.getArgNumber(), view.buffer, offset);
    return view;
  }

  void computeRows(size_t index, const TileBuilder &from, const Span &rows) {
    const auto &algorithm = chain.links[index]->tiling.algorithm;
    if (const auto *map = std::get_if<MapTiling>(&algorithm))
      return buildRows(enter(index, from), *map, rows);
    buildRows(enter(index, from), std::get<ContractionTiling>(algorithm), rows);
  }

  Dim buildBand(TileBuilder &b, const Dim &task) {
    Link &lead = *chain.links[chain.getLead()];
    // Only a window needs its bands to stay within an image.
    Dim images = 1, lines = lead.rows;
    if (lead.window) {
      Shape shape = lead.analysis.getShape(lead.contraction->op->getResult(0));
      images = shape[0];
      lines = shape[1];
    }
    Dim bands = Dim::ceilDiv(lines, chain.band);
    auto [image, band] = b.divide(task, bands);
    Span own{band * chain.band,
             b.pin(getExtent(lines, band * chain.band, chain.band))};
    Dim lineRows = b.pin(lead.lineRows);
    Span rows{b.pin(image * lines + own.first) * lineRows,
              own.count * lineRows};

    if (chain.usesWindow)
      slideWindow(enter(0, b), task, image, own);
    for (size_t index : llvm::seq(chain.getLead(), chain.links.size())) {
      if (index + 1 < chain.links.size()) {
        Dim columns = enter(index, b).pin(chain.links[index]->columns);
        keepResult(index, b, chain.band * lineRows * columns,
                   rows.first * columns);
      }
      computeRows(index, b, rows);
    }
    return images * bands;
  }

  /// Calls `get` for each run of the elements of `to` that `span` names, with
  /// the slice of that run.
  static void assign(TileBuilder &b, const View &to, const Span &span,
                     function_ref<Value(Slice)> get) {
    constexpr int64_t kRun = 1024;
    Dim count = b.pin(Dim::max(span.count, 0));
    b.loop(0, b.divide(count + kRun - 1, kRun).first, [&](const Dim &run) {
      Slice slice{to,
                  {0, span.first + run * kRun},
                  {1, kRun},
                  {1, getExtent(count, run * kRun, kRun)}};
      b.store(get(slice), slice);
    });
  }

  /// Leaves in scratch the padded lines that the second link reads for `lines`
  /// of an image.
  void slideWindow(TileBuilder &b, const Dim &task, const Dim &image,
                   const Span &lines) {
    KernelAnalysis &analysis = chain.links[0]->analysis;
    Value result = analysis.kernel.front().getTerminator()->getOperand(0);
    auto pad = result.getDefiningOp<tensor::PadOp>();
    Shape padded = analysis.getShape(result);
    Shape interior = analysis.getShape(analysis.getComputedResults()[0]);
    int64_t top = pad ? pad.getStaticLow()[1] : 0;
    auto [stride, span] = *chain.links[1]->window;
    int64_t step = chain.band * stride, shared = span - stride;

    Dim pitch = b.pin(padded[2] * padded[3]), first = lines.first * stride;
    Dim end = first + lines.count * stride + shared;
    // Scratch begins with this line.
    int64_t held = chain.heldBands * step;
    Dim base = b.divide(first, held).first * held;
    View window = keepResult(0, b, (held + shared) * pitch,
                             (image * padded[1] + base) * pitch);
    auto clear = [&](const Dim &from, const Dim &to) {
      if (pad)
        assign(b, window, {(from - base) * pitch, (to - from) * pitch},
               [&](const Slice &) { return getBorderValue(b, pad); });
    };

    View lastTask = b.allocate(b.getI64Type(), 1);
    lastTask.axes = {{}, {}};
    auto setLastTask = [&](const Dim &number) {
      b.store(b.make<arith::IndexCastOp>(b.getI64Type(), b.materialize(number)),
              {lastTask, {0, 0}, {1, 1}});
    };
    // The borders at the sides are never written again.
    b.cached(0, [&] {
      setLastTask(task);
      clear(base, base + held + shared);
    });
    Value continues = b.make<arith::AndIOp>(
        b.isLess(0, lines.first),
        b.make<arith::CmpIOp>(
            arith::CmpIPredicate::eq, b.materialize(task - 1),
            b.make<arith::IndexCastOp>(b.getIndexType(),
                                       b.loadScalar(lastTask, {0, 0}))));
    setLastTask(task);

    Dim kept = b.select(continues, shared, 0), begin = first + kept;
    b.loop(0, b.select(b.isLess(base, first), 0, kept), [&](const Dim &line) {
      assign(b, window, {line * pitch, pitch}, [&](Slice slice) {
        slice.origin[1] = slice.origin[1] + held * pitch;
        return b.load(slice);
      });
    });
    Dim from = b.pin(Dim::min(Dim::max(begin, top), end));
    Dim to = b.pin(Dim::max(Dim::min(end, top + interior[1]), from));
    clear(begin, from);
    clear(to, end);
    Dim width = b.pin(interior[2]);
    computeRows(0, b,
                {b.pin(image * interior[1] + from - top) * width,
                 b.pin(to - from) * width});
  }

  const Chain &chain;
  func::FuncOp function;
  std::deque<TileBuilder> builders;
};
} // namespace

Dim buildChain(const Chain &chain, func::FuncOp function) {
  return ChainAlgorithm(chain, function).build();
}

} // namespace kiln::codegen
