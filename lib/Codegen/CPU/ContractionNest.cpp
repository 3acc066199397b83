// The cache-level loops around a contraction's register tile.
//
// A task owns a block of the result: some row tiles by some panels of columns.
// If the schedule slices the depth, the task covers its block once for each
// slice and keeps the sums in scratch in between. The epilogue runs on the
// registers, after the last slice.

#include "ElementEmitter.h"
#include "Nests.h"
#include "RegisterTile.h"

namespace kiln::cpu {

namespace {
class ContractionNest {
public:
  ContractionNest(KernelBuilder &b, const Contraction &contraction,
                  ScheduleAttr schedule)
      : b(b), c(contraction), op(contraction.op), schedule(schedule),
        type(c.getAccumulatorType()), width(b.getVectorWidth(type)),
        panelWidth(schedule.getTileColumns()),
        tilesPerTask(schedule.getTaskRows() / schedule.getTileRows()),
        rowTiles(getTripCount(c.rows), schedule.getTileRows()),
        position(op.getNumLoops()) {
    for (const Loop &loop : c.depth)
      depth.push_back({loop.size, c.a.memory.strides[loop.position],
                       c.b.memory.strides[loop.position]});
    sliceDepth();
  }

  Dim emit() {
    TaskGrid grid(rowTiles.count, Dim::ceilDiv(c.columns.size, panelWidth),
                  schedule);
    auto [batch, block] = c.batch.empty() ? std::pair<Dim, Dim>(0, b.task)
                                          : b.divide(b.task, grid.getCount());
    b.delinearize(batch, c.batch, position);
    task = grid.locate(b, block);
    if (slices > 1)
      partialSums = b.allocateScratch(type, schedule.getTaskRows() *
                                                schedule.getTaskColumns());

    b.loop(0, slices, [&](const Dim &index) {
      slice = index;
      emitBlock();
    });
    return getTripCount(c.batch) * grid.getCount();
  }

private:
  /// Some columns of the result, as one set of lanes for each vector.
  struct Panel {
    Dim index;
    SmallVector<LaneSet> vectors;
  };
  /// Some rows of the result, as a point of the loops for each.
  struct Tile {
    Dim index;
    SmallVector<Position, 8> rows;
  };

  /// Cuts the outermost depth loop into the fewest equal slices that each have
  /// at most the schedule's depth, if its size has such a divisor.
  void sliceDepth() {
    std::optional<int64_t> total = getTripCount(c.depth).getConstant();
    if (schedule.getDepth() == 0 || !total || *total <= schedule.getDepth())
      return;
    int64_t outermost = *depth.front().count.getConstant();
    int64_t fewest = std::min(
        outermost, llvm::divideCeilSigned(*total, schedule.getDepth()));
    for (int64_t count = fewest; count <= 2 * fewest; ++count) {
      if (outermost % count == 0) {
        slices = count;
        depth.front().count = outermost / count;
        return;
      }
    }
  }

  void forEachPanel(function_ref<void(const Panel &)> body) {
    Dim whole = Dim::floorDiv(c.columns.size, panelWidth);
    Dim left = c.columns.size - whole * panelWidth;
    if (whole != 0)
      b.loop(task.firstPanel,
             left == 0 ? task.endPanel : Dim::min(task.endPanel, whole),
             [&](const Dim &index) {
               body({index, SmallVector<LaneSet>(panelWidth / width, {width})});
             });
    if (left == 0)
      return;
    b.when(b.isLess(whole, task.endPanel), [&] {
      Panel last{b.pin(whole), {}};
      for (int64_t lane = 0; lane < left.getConstant().value_or(panelWidth);
           lane += width)
        last.vectors.push_back(b.getFirstLanes(left - lane, width));
      body(last);
    });
  }

  void forEachTile(function_ref<void(const Tile &)> body) {
    rowTiles.forEach(b, task.firstTile, task.endTile,
                     [&](const Dim &index, ArrayRef<Dim> rows) {
                       Tile tile{index, {}};
                       for (const Dim &row : rows)
                         b.delinearize(row, c.rows,
                                       tile.rows.emplace_back(position));
                       body(tile);
                     });
  }

  void emitBlock() {
    if (schedule.getOuter() == Side::Rows)
      forEachTile([&](const Tile &tile) {
        forEachPanel([&](const Panel &panel) { emitTile(tile, panel); });
      });
    else
      forEachPanel([&](const Panel &panel) {
        forEachTile([&](const Tile &tile) { emitTile(tile, panel); });
      });
  }

  /// Where `factor` starts for a row, a panel and a slice.
  Dim locate(const Factor &factor, const Position &row, const Dim &panel,
             const Dim &ofSlice) {
    const Shape &strides = factor.memory.strides;
    Dim address =
        factor.memory.offset + panel * panelWidth * strides[c.columns.position];
    for (auto [index, stride] : llvm::zip_equal(row, strides))
      address = address + index.base * stride;
    if (slices > 1)
      address = address +
                ofSlice * depth.front().count * strides[c.depth[0].position];
    return address;
  }

  Value load(const Factor &factor, const Lanes &address, LaneSet lanes) {
    Value value = b.load(b.getArgument(factor.memory.buffer), address, lanes);
    for (Operation *step : factor.decode)
      value = b.vectorize(step, Lanes(value), lanes)[0].value;
    return address.isUniform() ? value : b.resize(value, width);
  }

  /// The part of B that this thread is likely to need after `panel`.
  Dim locateNextPanel(const Panel &panel) {
    Dim following = locate(c.b, position, panel.index + 1, slice);
    if (slices == 1)
      return following;
    return b.select(b.isLess(panel.index + 1, task.endPanel), following,
                    b.select(b.isLess(slice + 1, slices),
                             locate(c.b, position, task.firstPanel, slice + 1),
                             locate(c.b, position, task.endPanel, 0)));
  }

  Values multiply(const Tile &tile, const Panel &panel, ValueRange sums) {
    auto startsOfA =
        llvm::map_to_vector<8>(tile.rows, [&](const Position &row) {
          return locate(c.a, row, panel.index, slice);
        });
    startsOfA = b.pinAll(startsOfA);
    auto loadA = [&](int64_t row, int64_t vector, const Dim &offset) {
      Dim address = startsOfA[row] + offset + vector * width;
      return load(c.a, {address, c.isDepthwise() ? 1 : 0},
                  panel.vectors[vector]);
    };

    Dim startOfB = b.pin(locate(c.b, position, panel.index, slice));
    Dim laneStride = c.panelWidth ? 1 : c.b.memory.strides[c.columns.position];
    auto loadB = [&](int64_t vector, const Dim &offset) {
      // A packed panel is padded to its full width.
      return load(c.b,
                  {startOfB + offset + laneStride * vector * width, laneStride},
                  c.panelWidth ? LaneSet{width} : panel.vectors[vector]);
    };

    Dim steps = 1;
    for (const DepthLoop &loop : depth)
      steps = steps * loop.count;
    Prefetcher prefetch(b, b.getArgument(c.b.memory.buffer),
                        locateNextPanel(panel), steps, tile.index, task,
                        schedule);

    RegisterTile registers{std::ssize(tile.rows), std::ssize(panel.vectors),
                           schedule.getUnroll(), c.isDepthwise()};
    return prefetch.run([&](Prefetcher::EachRound eachRound) {
      return registers.accumulate(b, sums, depth, loadA, loadB, eachRound);
    });
  }

  void emitEpilogue(const Tile &tile, const Panel &panel, ValueRange sums) {
    Access init{op.getDpsInits()[0],
                Indices(op.getIndexingMapsArray().back().getResults())};
    auto sum = sums.begin();
    for (Position point : tile.rows) {
      for (auto [vector, lanes] : llvm::enumerate(panel.vectors)) {
        point[c.columns.position] = {
            panel.index * panelWidth + static_cast<int64_t>(vector) * width, 1};
        ElementEmitter emitter(b, lanes);
        Value total = b.resize(*sum++, lanes.width);
        if (!c.startsAtZero)
          total = b.vectorize(getCombiner(op),
                              {emitter.read(init, point), total}, lanes)[0]
                      .value;
        emitter.define(op.getResult(0), total);
        emitter.write(0, c.result, point);
      }
    }
  }

  void emitTile(const Tile &tile, const Panel &panel) {
    Values zeros(tile.rows.size() * panel.vectors.size(),
                 b.createSplat(type, 0, width));
    auto locateSum = [&](size_t index) -> Lanes {
      Dim slot = (panel.index - task.firstPanel) * tilesPerTask + tile.index -
                 task.firstTile;
      return {slot * schedule.getTileRows() * panelWidth +
                  static_cast<int64_t>(index) * width,
              1};
    };
    Values sums = b.branch(
        b.isLess(0, slice),
        [&] {
          return llvm::map_to_vector(llvm::seq(zeros.size()), [&](size_t i) {
            return b.load(partialSums, locateSum(i), {width});
          });
        },
        [&] { return zeros; });
    sums = multiply(tile, panel, sums);
    b.when(
        b.isLess(slice + 1, slices),
        [&] {
          for (auto [i, sum] : llvm::enumerate(sums))
            b.store(sum, partialSums, locateSum(i), {width});
        },
        [&] { emitEpilogue(tile, panel, sums); });
  }

  KernelBuilder &b;
  const Contraction &c;
  linalg::GenericOp op;
  ScheduleAttr schedule;
  Type type;
  int64_t width, panelWidth, tilesPerTask;
  RowTiles rowTiles;
  /// The loops of one slice.
  SmallVector<DepthLoop> depth;
  int64_t slices = 1;
  Buffer partialSums;

  /// This task's batch; the other loops are at 0.
  Position position;
  TaskGrid::Block task;
  Dim slice;
};
} // namespace

Dim emitContraction(KernelBuilder &b, const Contraction &contraction,
                    ScheduleAttr schedule) {
  return ContractionNest(b, contraction, schedule).emit();
}

} // namespace kiln::cpu
