// Matmuls and convolutions. A task takes one block of the result:
//
//   sums = 0
//   for each step along K:  sums = dot(tile of A, tile of B, sums)
//   store(epilogue(sums))
//
// A convolution is no special case: the rows and the K of its A are just
// several modes each. A depthwise one has another A for each column, and its
// blocks stay within a line of the image, where windows overlap.

#include "Algorithms.h"
#include "TileEmitter.h"

namespace kiln::codegen {

namespace {
class ContractionAlgorithm {
public:
  ContractionAlgorithm(TileBuilder &b, const ContractionTiling &tiling)
      : b(b), tiling(tiling), c(*b.analysis.matchContraction()),
        lines(c.getLines()),
        rowLoops(ArrayRef(c.rows).drop_front(lines.size())),
        k(getTripCount(c.k)), point(c.op.getNumLoops()) {}

  Dim build(const Dim &task) {
    // Where there are lines, a block is a run of pieces of them.
    BlockSide piece = tiling.rows;
    if (!lines.empty())
      piece.size = piece.unit;
    height = piece.size;
    Blocks rowBlocks(getTripCount(rowLoops), piece);
    Blocks columnBlocks(c.columns.size, tiling.columns);
    EvenRuns runs(getTripCount(lines) * rowBlocks.getCount(),
                  tiling.rows.size / piece.size);

    Dim blocks = runs.count * columnBlocks.getCount(), block = task;
    if (!c.batch.empty())
      std::tie(batch, block) = b.divide(task, blocks);
    moveTo(b, point, c.batch, batch);
    auto [run, column] =
        placeBlock(b, block, runs.count, columnBlocks.getCount(), tiling.order);
    columns = columnBlocks.getSpan(b, column);
    auto [begin, end] = runs.get(b, run);
    b.loop(begin, end, [&](Dim row) {
      if (!lines.empty())
        std::tie(line, row) = b.divide(row, rowBlocks.getCount());
      moveTo(b, point, lines, line);
      rows = rowBlocks.getSpan(b, row);
      computeBlock();
    });
    return getTripCount(c.batch) * blocks;
  }

  void buildRows(const Span &span) {
    columns = {0, c.columns.size};
    auto cover = [&](const Span &all, BlockSide side) {
      height = side.size;
      Blocks blocks(all.count, side);
      b.loop(0, blocks.getCount(), [&](const Dim &block) {
        rows = blocks.getSpan(b, block);
        rows.first = rows.first + all.first;
        computeBlock();
      });
    };
    if (!c.isDepthwise())
      return cover(span, tiling.rows);
    Dim length = getTripCount(rowLoops);
    Dim first = b.divide(span.first, length).first;
    b.loop(0, b.divide(span.count, length).first, [&](const Dim &index) {
      line = first + index;
      moveTo(b, point, lines, line);
      cover({0, length},
            {tiling.rows.unit, tiling.rows.unit, /*evensOut=*/true});
    });
  }

private:
  Slice getSliceOfA(const Reading &reading, const Span &terms) {
    if (!c.isDepthwise())
      return {b.getView(reading.memory, {c.batch, rowLoops, c.k}),
              {batch, rows.first, terms.first},
              {height, tiling.k},
              {rows.count, terms.count}};
    View view =
        b.getView(reading.memory, {c.batch, lines, rowLoops, c.k, c.columns});
    if (int64_t width = c.groupWidth; width > 1)
      view.axes.back() = {{Dim::ceilDiv(c.columns.size, width), width},
                          {width, 0}};
    return {view,
            {batch, line, rows.first, terms.first, columns.first},
            {height, tiling.k, tiling.columns.size},
            {rows.count, terms.count, columns.count}};
  }

  Slice getSliceOfB(const Reading &reading, const Span &terms) {
    View view = b.getView(reading.memory, {c.batch, c.k, c.columns});
    if (int64_t width = c.panelWidth; width && &reading == &c.b) {
      auto [size, stride] = view.axes.back().front();
      view.axes.back() = {{Dim::ceilDiv(size, width), stride * width},
                          {width, 1}};
    }
    return {view,
            {batch, terms.first, columns.first},
            {tiling.k, tiling.columns.size},
            {terms.count, columns.count}};
  }

  /// (element - zero) * scale
  Value readFactor(const Factor &factor,
                   function_ref<Slice(const Reading &)> locate) {
    auto read = [&](const Reading &reading) {
      Value value = b.load(locate(reading));
      for (Operation *step : reading.decode)
        if (!isa<UnrealizedConversionCastOp>(step))
          value = b.map(step, value)[0];
      return value;
    };
    Type type = c.accumulator;
    // A product widens floats by itself.
    if (!factor.zero && !factor.scale &&
        isa_and_present<FloatType>(factor.getNumberType()))
      return b.load(locate(factor));
    Value value = read(factor);
    if (factor.isSign)
      value = b.map<arith::SelectOp>(value, b.getScalar(type, 1),
                                     b.getScalar(type, -1));
    if (factor.zero)
      value = b.map<arith::SubFOp>(value, read(*factor.zero));
    if (factor.scale)
      value = b.map<arith::MulFOp>(value, read(*factor.scale));
    return value;
  }

  Value getZeros(Type type) {
    return b.broadcast(b.getScalar(type, 0), {height, tiling.columns.size});
  }

  Value addStep(const Dim &step, Value sums) {
    Dim first = step * tiling.k;
    Span terms{first, getExtent(k, first, tiling.k)};
    Value lhs = readFactor(c.a, [&](const Reading &reading) {
      return getSliceOfA(reading, terms);
    });
    Value rhs = readFactor(c.b, [&](const Reading &reading) {
      return getSliceOfB(reading, terms);
    });
    return b.dot(lhs, rhs, sums, terms.count, tiling.dot);
  }

  Value addSteps(const Dim &steps) {
    Type type = c.accumulator;
    if (!type.isF32() || !tiling.maxSteps || steps.isAtMost(*tiling.maxSteps))
      return b.loop(0, steps, 1, getZeros(type),
                    [&](const Dim &step, ValueRange sums) {
                      return Values{addStep(step, sums[0])};
                    })[0];
    Type wide = b.getF64Type();
    Value totals = b.loop(
        0, steps, 1, getZeros(wide), [&](const Dim &step, ValueRange before) {
          Value sums = addStep(step, getZeros(type));
          return Values{b.map<arith::AddFOp>(
              before[0], b.convert<arith::ExtFOp>(sums, wide))};
        })[0];
    return b.convert<arith::TruncFOp>(totals, type);
  }

  void computeBlock() {
    if (tiling.strassen)
      return writeBlock(multiplyByStrassen(b, c, tiling, rows, columns));
    Dim steps = Dim::ceilDiv(k, tiling.k);
    if (!tiling.specialisesOneStep || steps.isConstant())
      return writeBlock(addSteps(steps));
    // A K of 0 has no step at all.
    Value isOneStep = b.make<arith::CmpIOp>(
        arith::CmpIPredicate::eq, b.materialize(steps), b.materialize(1));
    b.when(
        isOneStep, [&] { writeBlock(addSteps(1)); },
        [&] { writeBlock(addSteps(steps)); });
  }

  void writeBlock(Value sums) {
    TileEmitter emitter =
        TileEmitter(b)
            .along(0, Sweep::of(rowLoops, height).over(rows), point)
            .along(1, Sweep::of(c.columns, tiling.columns.size).over(columns),
                   point);
    if (!c.startsAtZero)
      sums =
          b.map(getCombiner(c.op),
                {emitter.toValue(emitter.read(c.getInit(), point)), sums})[0];
    emitter.define(c.op->getResult(0), sums);
    emitter.write(c.results, point);
  }

  TileBuilder &b;
  const ContractionTiling &tiling;
  Contraction c;
  ArrayRef<Loop> lines, rowLoops;
  Dim k;
  /// The rows of a tile.
  int64_t height = 0;

  /// Where the block is.
  Point point;
  Dim batch, line;
  Span rows, columns;
};
} // namespace

Dim buildTask(TileBuilder &b, const ContractionTiling &tiling,
              const Dim &task) {
  return ContractionAlgorithm(b, tiling).build(task);
}

void buildRows(TileBuilder &b, const ContractionTiling &tiling,
               const Span &rows) {
  ContractionAlgorithm(b, tiling).buildRows(rows);
}

} // namespace kiln::codegen
