// Matmuls and convolutions. A block takes one tile of the result, and streams
// tiles of both operands along the depth. A convolution is no special case: the
// rows and the depth of its A are just several loops each.

#include "Decoder.h"
#include "Engine.h"
#include "Pipeline.h"
#include "kiln/Backends/Common/LongSum.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

namespace kiln::gpu {

using enum Axis;

/// Sums of f32 are long beyond the first depth, and then go in blocks of the
/// second.
constexpr int64_t kLongDepth = 32768, kBlockDepth = 4096;

namespace {
class ContractionNest {
public:
  ContractionNest(BlockBuilder &b, const Contraction &contraction,
                  ScheduleAttr schedule)
      : b(b), c(contraction), schedule(schedule),
        plan(contraction, schedule, b.analysis.kernel.getArguments().back()),
        resources(plan.getResources()),
        t(b, resources.warps, schedule.getTma(), resources.sharedBytes),
        position(linalg::GenericOp(c.op).getNumLoops()) {}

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
    tasks = getTripCount(c.batch) * rowTiles * columnTiles;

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
    return tasks;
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

  /// Returns `sums`, and gives them totals if the depth may be long.
  Values start(Values sums) {
    Dim depth = getTripCount(c.wholeDepth);
    if (!c.getAccumulatorType().isF32() || depth.isAtMost(kLongDepth))
      return sums;
    int64_t threads = t.warps * kWarpLanes, each = threads * std::ssize(sums);
    Dim isLong = Dim::min(Dim::floorDiv(depth, kLongDepth + 1), 1);
    totals.emplace(b, sums, b.isLess(0, isLong),
                   b.allocateScratch(b.getF64Type(), isLong * tasks * each),
                   b.task * each + b.thread, threads);
    return sums;
  }

  /// What the step after number `index` goes on from.
  Values endStep(const Dim &index, Values sums) {
    if (!totals)
      return sums;
    int64_t steps = llvm::divideCeilSigned(kBlockDepth, schedule.getDepth());
    auto spill = [&] {
      if (schedule.getInstruction() != Instruction::Wgmma)
        return totals->spill(sums);
      return t.pin(totals->spill(plan.getMultiplier().finish(t, sums)));
    };
    return b.branch(b.isLess(b.divide(index + 1, steps).second, 1), spill,
                    [&] { return sums; });
  }

  Values finish(ValueRange sums) {
    return totals ? totals->finish(sums) : Values(sums);
  }

  void emitTiled(const Stream &lhs, const Stream &rhs, const Dim &steps) {
    Multiplier multiplier = plan.getMultiplier();
    int64_t reserved = Pipeline::getReservedBytes(schedule);
    auto begin = [&] {
      return start(multiplier.getZeros(t, c.getAccumulatorType()));
    };
    auto step = [&](const Dim &index, ArrayRef<SharedTile> tiles,
                    ValueRange sums) {
      if (!plan.encoding)
        return endStep(index, multiplier.multiply(t, tiles[0], tiles[1], sums,
                                                  schedule.getDepth()));
      Decoder decoder(t, c, *plan.encoding, rhs);
      return endStep(
          index, decoder.multiply(multiplier, tiles[0], tiles[1], sums, index));
    };
    auto end = [&](ValueRange sums) {
      emitEpilogue(finish(multiplier.finish(t, sums)), multiplier.getLayout(),
                   reserved);
    };
    Pipeline(t, {lhs, rhs}, schedule, reserved)
        .run(steps, {begin, step, end, /*beginsWithCopies=*/false,
                     /*overlaps=*/multiplier.isAsynchronous()});
  }

  void emitSparse(const Stream &lhs, const Stream &rhs, const Dim &steps) {
    Multiplier multiplier = plan.getMultiplier();
    SparseProduct product(t, multiplier, plan.lhs.type);
    Matrix matrix = plan.encoding->getPositions(plan.rhs.buffer);
    Stream positions{matrix, plan.getPositionTile(), rhs.batch, Column,
                     b.divide(rhs.across, 2).first};
    auto begin = [&] { return start(multiplier.getZeros(t, b.getF32Type())); };
    auto step = [&](const Dim &index, ArrayRef<SharedTile> tiles,
                    ValueRange sums) {
      return endStep(index, product.add(tiles, sums));
    };
    auto end = [&](ValueRange sums) {
      emitEpilogue(finish(sums), product.getLayout(), 0);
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
      return endStep(step, sums);
    };
    Values zeros(ofSums.getInputSize(Register), t.getFloat(0));
    Values sums = finish(b.loop(0, steps, 1, start(zeros), addStep));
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

  void emitEpilogue(ValueRange sums, const Layout &layout, int64_t reserved) {
    auto write = [&](Value run, const Dim &row, const Dim &column) {
      Position point = position;
      b.delinearize(row, c.rows, point);
      point[c.columns.position] = {column, 1};
      ElementEmitter emitter(
          b, {cast<VectorType>(run.getType()).getNumElements()});
      emitter.defineSums(c, point, run);
      emitter.write(0, c.result, point);
    };
    forEachRunOfSums(t, sums, layout, tile, reserved, write);
  }

  BlockBuilder &b;
  const Contraction &c;
  ScheduleAttr schedule;
  ContractionPlan plan;
  Resources resources;
  TileBuilder t;
  /// This block's batch; the other loops are at 0.
  Position position;
  ResultTile tile = {};
  Dim tasks;
  std::optional<LongSum> totals;
};
} // namespace

Dim emitContraction(BlockBuilder &b, const Contraction &contraction,
                    ScheduleAttr schedule) {
  return ContractionNest(b, contraction, schedule).emit();
}

} // namespace kiln::gpu
