// Matmuls and convolutions. A block takes one tile of the result, and streams
// tiles of both operands along the depth. A convolution is no special case: the
// rows and the depth of its A are just several loops each.

#include "Decoder.h"
#include "Engine.h"
#include "Pipeline.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

namespace kiln::gpu {

using enum Axis;

constexpr int64_t kGemvWarps = 8;

//===----------------------------------------------------------------------===//
// Plans
//===----------------------------------------------------------------------===//

const Loop &getSlicedLoop(const Contraction &contraction) {
  if (!contraction.getGroups().empty())
    return contraction.wholeDepth.front();
  return *llvm::max_element(
      contraction.wholeDepth, [](const Loop &lhs, const Loop &rhs) {
        return lhs.size.getStaticSize() < rhs.size.getStaticSize();
      });
}

bool canSlice(const Contraction &c, int64_t slices, int64_t depth) {
  const Loop &sliced = getSlicedLoop(c);
  Dim rest = getTripCount({&sliced, c.wholeDepth.end()});
  return !c.panelWidth && sliced.size.isConstant() &&
         isMultiple(sliced.size, slices) && isMultiple(rest, slices * depth);
}

/// What kiln-gpu-prepare-contractions makes of the operands.
static Contraction foresee(Contraction c, ScheduleAttr schedule) {
  if (int64_t slices = schedule.getSlices(); slices > 1) {
    Loop &sliced = c.wholeDepth[&getSlicedLoop(c) - c.wholeDepth.begin()];
    sliced.size = Dim::floorDiv(sliced.size, slices);
    c.batch.insert(c.batch.begin(), {c.op.getNumLoops(), slices});
    for (Shape *strides : {&c.a.memory.strides, &c.b.memory.strides})
      strides->push_back((*strides)[sliced.position] * sliced.size);
  }
  if (schedule.getPack() && !c.panelWidth) {
    c.panelWidth = schedule.getTaskColumns();
    StridedAccess &memory = c.b.memory;
    memory.offset = 0;
    Dim stride = c.panelWidth;
    for (const Loop &loop : llvm::reverse(c.wholeDepth))
      memory.strides[loop.position] = std::exchange(stride, stride * loop.size);
    memory.strides[c.columns.position] = getTripCount(c.wholeDepth);
    stride = stride * Dim::ceilDiv(c.columns.size, c.panelWidth);
    for (const Loop &loop : llvm::reverse(c.batch))
      memory.strides[loop.position] = std::exchange(stride, stride * loop.size);
  }
  return c;
}

static std::optional<Encoding> findEncoding(const Contraction &contraction,
                                            ScheduleAttr schedule) {
  if (!isEncoded(schedule))
    return std::nullopt;
  return Encoding(foresee(contraction, schedule), schedule);
}

ContractionPlan::ContractionPlan(const Contraction &contraction,
                                 ScheduleAttr schedule, Value encoded)
    : schedule(schedule), hasScale(contraction.b.scale),
      encoding(findEncoding(contraction, schedule)),
      lhs(getLhs(foresee(contraction, schedule))),
      rhs(encoding ? encoding->getWords(encoded)
                   : getRhs(foresee(contraction, schedule))),
      lhsTile(lhs.getTile(schedule.getTaskRows(), schedule.getDepth())),
      rhsTile(rhs.getTile(schedule.getTaskColumns(),
                          schedule.getDepth() /
                              (encoding ? encoding->getWordDepth() : 1))) {}

Multiplier ContractionPlan::getMultiplier() const {
  Instruction instruction = schedule.getInstruction();
  int64_t rows = schedule.getTileRows(), columns = schedule.getTileColumns();
  TileShape decoded{rhsTile.rows, lhsTile.columns, rhsTile.inner,
                    lhsTile.elementBytes};
  if (schedule.getSparse() != 0)
    return {instruction, decoded, lhsTile, columns, rows};
  return {instruction, lhsTile, decoded, rows, columns};
}

TileShape ContractionPlan::getPositionTile() const {
  return {rhsTile.rows / 2, lhsTile.columns / Encoding::kPositionDepth, Column,
          rhsTile.elementBytes};
}

/// Neighbouring chunks of encoded weights are those of different columns.
Layout ContractionPlan::getGemvFragment() const {
  int64_t span = encoding ? rhsTile.getChunk() : rhsTile.getSize(rhsTile.inner);
  return getCoalescedLayout(rhsTile, std::min(rhsTile.getChunk(), span), span,
                            kGemvWarps);
}

/// The number of warps that have different parts of the depth.
static int64_t countParts(const Layout &fragment) {
  return int64_t{1} << llvm::popcount<uint64_t>(fragment.getMask(Warp, Column));
}

Resources ContractionPlan::getResources() const {
  TileShape sums{lhsTile.rows, rhsTile.rows, Column, sizeof(float)};
  int64_t wordDepth = encoding ? encoding->getWordDepth() : 1;
  if (isGemv(schedule)) {
    Layout fragment = getGemvFragment();
    auto count = [&](Axis side) {
      return fragment.project(side, side).getInputSize(Register);
    };
    return {kGemvWarps, sums.getBytes() * countParts(fragment),
            fragment.getInputSize(Register) +
                lhsTile.rows * (count(Row) + count(Column) * wordDepth)};
  }
  Multiplier multiplier = getMultiplier();
  int64_t slot = getAlignedBytes(lhsTile) + getAlignedBytes(rhsTile);
  int64_t operands = multiplier.getOperandRegisters();
  if (schedule.getSparse() != 0) {
    slot += getAlignedBytes(getPositionTile());
    operands *= 2;
  } else if (encoding && schedule.getInstruction() == Instruction::Fma) {
    operands = operands * wordDepth / 4;
  } else if (hasScale) {
    // Each group has sums of its own.
    operands = 2 * operands + multiplier.getRegisters();
  }
  return {multiplier.getWarps(),
          Pipeline::getReservedBytes(schedule) +
              std::max(schedule.getStages() * slot, sums.getBytes()),
          multiplier.getRegisters() + operands};
}

//===----------------------------------------------------------------------===//
// Code
//===----------------------------------------------------------------------===//

namespace {
class ContractionNest {
public:
  ContractionNest(BlockBuilder &b, const Contraction &contraction,
                  ScheduleAttr schedule)
      : b(b), c(contraction), op(contraction.op), schedule(schedule),
        plan(contraction, schedule, b.analysis.kernel.getArguments().back()),
        resources(plan.getResources()),
        t(b, resources.warps, schedule.getTma(), resources.sharedBytes),
        position(op.getNumLoops()) {}

  Dim emit() {
    tile = {schedule.getTaskRows(),
            schedule.getTaskColumns(),
            0,
            0,
            getTripCount(c.rows),
            c.columns.size};
    Dim rowTiles = Dim::ceilDiv(tile.allRows, tile.rows);
    Dim columnTiles = Dim::ceilDiv(tile.allColumns, tile.columns);
    auto [batch, block] = c.batch.empty()
                              ? std::pair<Dim, Dim>(0, b.task)
                              : b.divide(b.task, rowTiles * columnTiles);
    b.delinearize(batch, c.batch, position);
    placeTile(block, rowTiles, columnTiles);

    Shape indices = llvm::map_to_vector<4>(c.batch, [&](const Loop &loop) {
      return position[loop.position].base;
    });
    Stream lhs{plan.lhs, plan.lhsTile, indices, Column, tile.firstRow};
    Stream rhs{plan.rhs, plan.rhsTile, indices, Column, tile.firstColumn};
    Dim steps =
        b.pin(Dim::ceilDiv(getTripCount(c.wholeDepth), schedule.getDepth()));
    if (isGemv(schedule))
      emitGemv(lhs, rhs, steps);
    else if (schedule.getSparse() != 0)
      emitSparse(lhs, rhs, steps);
    else
      emitTiled(lhs, rhs, steps);
    return getTripCount(c.batch) * rowTiles * columnTiles;
  }

private:
  /// Blocks go down a band of rows before they go across, so that those which
  /// run together share both operands in the second-level cache.
  void placeTile(const Dim &block, const Dim &rowTiles,
                 const Dim &columnTiles) {
    constexpr int64_t kBand = 8;
    Dim row, column;
    if (rowTiles.isAtMost(kBand) || columnTiles.isAtMost(kBand)) {
      std::tie(row, column) = b.divide(block, columnTiles);
    } else {
      auto [band, inBand] = b.divide(block, columnTiles * kBand);
      Dim height = isMultiple(rowTiles, kBand)
                       ? kBand
                       : b.pin(Dim::min(rowTiles - band * kBand, kBand));
      std::tie(column, row) = b.divide(inBand, height);
      row = row + band * kBand;
    }
    tile.firstRow = row * tile.rows;
    tile.firstColumn = column * tile.columns;
  }

  void emitTiled(const Stream &lhs, const Stream &rhs, const Dim &steps) {
    Multiplier multiplier = plan.getMultiplier();
    int64_t start = Pipeline::getReservedBytes(schedule);
    auto begin = [&] { return multiplier.getZeros(t, c.getAccumulatorType()); };
    auto step = [&](const Dim &index, ArrayRef<SharedTile> tiles,
                    ValueRange sums) {
      if (plan.encoding)
        return Decoder(t, c, *plan.encoding, rhs)
            .multiply(multiplier, tiles[0], tiles[1], sums, index);
      return multiplier.multiply(t, tiles[0], tiles[1], sums,
                                 schedule.getDepth());
    };
    auto end = [&](ValueRange sums) {
      emitEpilogue(multiplier.finish(t, sums), multiplier.getLayout(), start);
    };
    Pipeline(t, {lhs, rhs}, schedule, start)
        .run(steps, {begin, step, end, /*beginsWithCopies=*/false,
                     /*overlaps=*/multiplier.isAsynchronous()});
  }

  void emitSparse(const Stream &lhs, const Stream &rhs, const Dim &steps) {
    Multiplier multiplier = plan.getMultiplier();
    SparseProduct product(t, multiplier, plan.lhs.type);
    Matrix matrix = plan.encoding->getPositions(plan.rhs.buffer);
    Stream positions{matrix, plan.getPositionTile(), rhs.batch, Column,
                     b.divide(rhs.across, 2).first};
    auto begin = [&] { return product.begin(); };
    auto step = [&](const Dim &, ArrayRef<SharedTile> tiles,
                    ValueRange carried) { return product.add(tiles, carried); };
    auto end = [&](ValueRange carried) {
      emitEpilogue(product.finish(carried), product.getLayout(), 0);
    };
    Pipeline(t, {lhs, rhs, positions}, schedule, 0)
        .run(steps, {begin, step, end});
  }

  /// Threads share out B in the order in which it lies in memory, and each
  /// reads what it needs of A. Their sums meet in shuffles and then in shared
  /// memory.
  void emitGemv(const Stream &lhs, const Stream &rhs, const Dim &steps) {
    Layout stored = plan.getGemvFragment();
    Layout ofRhs =
        plan.encoding ? Decoder::spread(*plan.encoding, stored) : stored;
    Layout rows = Layout::identity(Register, tile.rows, Row);
    Layout ofLhs = ofRhs.project(Column, Column) * rows;
    Layout ofSums = ofRhs.project(Row, Column) * rows;
    Reader left(t, lhs, ofLhs), right(t, rhs, stored);

    auto addStep = [&](const Dim &step, ValueRange before) {
      Values x = t.widen(left.load(step), plan.lhs.type), y = right.load(step);
      y = plan.encoding ? Decoder(t, c, *plan.encoding, rhs)
                              .toFloats(y, stored, schedule.getDepth(), step)
                        : t.widen(y, plan.rhs.type);
      Values sums(before);
      for (int64_t slot : llvm::seq(std::ssize(y))) {
        Point at = ofRhs({Register, slot});
        for (int64_t row : llvm::seq(tile.rows)) {
          auto find = [&](const Layout &layout, int64_t column) {
            return *layout.find(Register,
                                Point(Row, row) ^ Point(Column, column));
          };
          Value &sum = sums[find(ofSums, at[Row])];
          sum = b.make<math::FmaOp>(x[find(ofLhs, at[Column])], y[slot], sum);
        }
      }
      return sums;
    };
    Values sums =
        b.loop(0, steps, 1,
               Values(ofSums.getInputSize(Register), t.getFloat(0)), addStep);
    for (Value &sum : sums)
      sum = t.reduceLanes(
          sum, ofRhs.getMask(Lane, Column),
          [&](Value x, Value y) { return b.make<arith::AddFOp>(x, y); });

    SmallVector<Point, 0> warps(ofSums.getImages(Warp));
    for (auto [image, source] : llvm::zip_equal(warps, ofRhs.getImages(Warp)))
      if (source[Column] != 0)
        image = {Row, tile.rows * std::exchange(tile.parts, 2 * tile.parts)};
    emitEpilogue(sums, ofSums.with(Warp, warps), 0);
  }

  void emitEpilogue(ValueRange sums, const Layout &layout, int64_t start) {
    Access init{op.getDpsInits()[0],
                Indices(op.getIndexingMapsArray().back().getResults())};
    auto finish = [&](Value run, const Dim &row, const Dim &column) {
      Position point = position;
      b.delinearize(row, c.rows, point);
      point[c.columns.position] = {column, 1};
      LaneSet lanes{cast<VectorType>(run.getType()).getNumElements()};
      ElementEmitter emitter(b, lanes);
      if (!c.startsAtZero)
        run = b.vectorize(getCombiner(op), {emitter.read(init, point), run},
                          lanes)[0]
                  .value;
      emitter.define(op.getResult(0), run);
      emitter.write(0, c.result, point);
    };
    forEachRunOfSums(t, sums, layout, tile, start, finish);
  }

  BlockBuilder &b;
  const Contraction &c;
  linalg::GenericOp op;
  ScheduleAttr schedule;
  ContractionPlan plan;
  Resources resources;
  TileBuilder t;
  /// This block's batch; the other loops are at 0.
  Position position;
  ResultTile tile = {};
};
} // namespace

Dim emitContraction(BlockBuilder &b, const Contraction &contraction,
                    ScheduleAttr schedule) {
  return ContractionNest(b, contraction, schedule).emit();
}

} // namespace kiln::gpu
