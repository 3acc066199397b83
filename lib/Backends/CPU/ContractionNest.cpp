// The cache-level loops around a contraction's register tile.
//
// A task owns a block of the result: some row tiles by some panels of columns.
// If the schedule slices the depth, the task covers its block once for each
// slice and adds the sums up in scratch. The epilogue runs on the
// registers, after the last slice.
//
// If the schedule stages A, the block's rows are first copied into scratch as
// [slice][tile][run][row][step], which each tile reads as one ascending stream.
// The thread's next task finds them there if it has the same rows.
// With an encoding, EncodedOperands stages the rows and feeds the tile.

#include "EncodedOperands.h"
#include "Nests.h"
#include "Prefetch.h"
#include "RegisterTile.h"
#include "kiln/Backends/Common/ElementEmitter.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace kiln::cpu {

/// The distance from each address to the next, if it is one constant.
static std::optional<int64_t> getCommonStride(ArrayRef<Dim> addresses) {
  Dim stride = addresses.size() > 1 ? addresses[1] - addresses[0] : 0;
  for (auto [address, next] : llvm::zip(addresses, addresses.drop_front()))
    if (next - address != stride)
      return std::nullopt;
  return stride.getConstant();
}

namespace {
class ContractionNest {
public:
  ContractionNest(KernelBuilder &b, const Contraction &contraction,
                  ScheduleAttr schedule, const Encoding *encoding)
      : b(b), c(contraction), schedule(schedule), encoding(encoding),
        type(c.getAccumulatorType()), width(b.getVectorWidth(type)),
        panelWidth(schedule.getTileColumns()),
        tilesPerTask(schedule.getTaskRows() / schedule.getTileRows()),
        rowTiles(c, schedule.getTileRows(), encoding != nullptr),
        usesAmx(encoding && encoding->usesAmx()),
        defersEpilogue(usesAmx || b.analysis.hasLongChain()),
        // AMX stores more rows at once than one set of the cache holds.
        sumPitch(usesAmx ? (schedule.getTaskColumns() / width | 1) * width
                         : schedule.getTaskColumns()),
        position(linalg::GenericOp(c.op).getNumLoops()) {
    if (encoding)
      return;
    for (const Loop &loop : c.depth)
      depth.push_back({loop.size, c.a.memory.strides[loop.position],
                       c.b.memory.strides[loop.position]});
    if (schedule.getStage()) {
      DepthLoop last = depth.pop_back_val();
      int64_t run = schedule.getUnroll();
      depth.append({{Dim::floorDiv(last.count, run), last.strideOfA * run,
                     last.strideOfB * run},
                    {run, last.strideOfA, last.strideOfB}});
    }
    sliceDepth();
  }

  Dim emit() {
    TaskGrid grid(rowTiles.getCount(), Dim::ceilDiv(c.columns.size, panelWidth),
                  schedule);
    Dim block = b.task;
    if (!c.batch.empty())
      std::tie(batch, block) = b.divide(b.task, grid.getCount());
    b.delinearize(batch, c.batch, position);
    task = grid.locate(b, block);
    if (encoding) {
      stageEncoded();
    } else if (schedule.getStage()) {
      ScratchMemo memo(b);
      staged = b.allocateScratch(type, schedule.getTaskRows() *
                                           getTripCount(c.depth));
      memo.update(batch * rowTiles.getCount() + task.firstTile,
                  [&] { forEachTile([&](const Tile &tile) { stage(tile); }); });
    }
    allocateSums();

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
  using Tile = ContractionTiles::Tile;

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

  void allocateSums() {
    constexpr int64_t kManySlices = 32;
    int64_t count = sumPitch * (onlyOneTileWaits() ? schedule.getTileRows()
                                                   : schedule.getTaskRows());
    bool wouldDrift = type.isF32() && slices > kManySlices;
    if (defersEpilogue || (slices > 1 && !wouldDrift))
      waitingSums = b.allocateScratch(type, count);
    earlierSlices =
        wouldDrift ? b.allocateScratch(b.getF64Type(), count) : waitingSums;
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
    rowTiles.forEach(b, task.firstTile, task.endTile, position, body);
  }

  void emitBlock() {
    auto finish = [&](function_ref<void()> body) {
      if (defersEpilogue)
        b.when(isLastSlice(), body);
    };
    if (schedule.getOuter() == Side::Rows)
      return forEachTile([&](const Tile &tile) {
        forEachPanel([&](const Panel &panel) { emitTile(tile, panel); });
        finish([&] { emitDeferredEpilogue(tile); });
      });
    forEachPanel([&](const Panel &panel) {
      forEachTile([&](const Tile &tile) { emitTile(tile, panel); });
    });
    finish([&] {
      forEachTile([&](const Tile &tile) { emitDeferredEpilogue(tile); });
    });
  }

  Value isLastSlice() { return b.isLess(slices - 2, slice); }

  Dim locateA(const Position &row, const Dim &panel, const Dim &ofSlice) {
    Dim pitch = slices > 1 ? depth[0].count * depth[0].strideOfA : 0;
    return locate(c.a.memory, row) + ofSlice * pitch +
           panel * panelWidth * c.a.memory.strides[c.columns.position];
  }

  Dim locateB(const Dim &panel, const Dim &ofSlice) {
    Dim pitch = slices > 1 ? depth[0].count * depth[0].strideOfB : 0;
    return locate(c.b.memory, position) + ofSlice * pitch +
           panel * panelWidth * c.b.memory.strides[c.columns.position];
  }

  Dim locateStaged(const Tile &tile, const Dim &ofSlice) {
    return (ofSlice * tilesPerTask + tile.index - task.firstTile) *
           schedule.getTileRows() * getSteps();
  }

  /// The depth of one slice.
  Dim getSteps() const {
    Dim steps = 1;
    for (const DepthLoop &loop : depth)
      steps = steps * loop.count;
    return steps;
  }

  Value load(const Factor &factor, const Lanes &address, LaneSet lanes) {
    return b.decode(factor,
                    b.load(b.getArgument(factor.memory.buffer), address, lanes),
                    lanes);
  }

  Value fillVector(Value value) {
    return isa<VectorType>(value.getType()) ? b.resize(value, width) : value;
  }

  void stage(const Tile &tile) {
    int64_t run = schedule.getUnroll(), height = std::ssize(tile.rows);
    b.loop(0, slices, [&](const Dim &ofSlice) {
      auto sources =
          b.pinAll(llvm::map_to_vector<8>(tile.rows, [&](const Position &row) {
            return locateA(row, 0, ofSlice);
          }));
      Dim start = b.pin(locateStaged(tile, ofSlice));
      auto descend = [&](auto &self, size_t level, const Dim &offset,
                         const Dim &runs) -> void {
        const DepthLoop &loop = depth[level];
        if (level + 1 < depth.size())
          return b.loop(0, loop.count, [&](const Dim &i) {
            self(self, level + 1, offset + i * loop.strideOfA,
                 runs * loop.count + i);
          });
        for (int64_t row : llvm::seq(height))
          b.store(load(c.a, {sources[row] + offset, loop.strideOfA}, {run}),
                  staged, {start + (runs * height + row) * run, 1}, {run});
      };
      descend(descend, 0, 0, 0);
    });
  }

  void stageEncoded() {
    ScratchMemo memo(b);
    encoded.emplace(b, *encoding, schedule.getTaskRows(), schedule.getUnroll());
    firstRow = b.pin(rowTiles.getFirstRow(task.firstTile));
    memo.update(batch * rowTiles.getCount() + task.firstTile, [&] {
      b.loop(firstRow, rowTiles.getFirstRow(task.endTile), [&](const Dim &row) {
        Position point = position;
        b.delinearize(row, c.rows, point);
        encoded->stage(row - firstRow, point);
      });
    });
  }

  /// AMX leaves its sums waiting in scratch, and returns none.
  Values multiplyEncoded(const Tile &tile, const Panel &panel) {
    Dim index = batch * Dim::ceilDiv(c.columns.size, panelWidth) + panel.index;
    auto slots = llvm::map_to_vector<8>(
        tile.indices, [&](const Dim &row) { return row - firstRow; });
    auto emitDepth = [&](EachRound eachRound) {
      int64_t vectors = std::ssize(panel.vectors);
      if (!usesAmx)
        return encoded->multiply(slots, index, vectors, eachRound);
      encoded->multiplyInto(
          {waitingSums, locateSums(tile, 0, panel.index), sumPitch},
          {std::ssize(slots), vectors}, slots.front(), index, eachRound);
      return Values();
    };
    if (schedule.getOuter() == Side::Rows)
      return emitDepth(nullptr);
    return prefetchNextPanel(
        b, encoded->getStream(index, task.endTile - task.firstTile), tile.index,
        task, schedule, emitDepth);
  }

  /// The part of B that this thread is likely to need after `panel`.
  Dim locateNextPanel(const Panel &panel) {
    Dim following = locateB(panel.index + 1, slice);
    if (slices == 1)
      return following;
    return b.select(b.isLess(panel.index + 1, task.endPanel), following,
                    b.select(b.isLess(slice + 1, slices),
                             locateB(task.firstPanel, slice + 1),
                             locateB(task.endPanel, 0)));
  }

  /// Where each row of A starts, in scratch if it is staged.
  SmallVector<Dim, 8> locateRows(const Tile &tile, const Panel &panel) {
    return b.pinAll(llvm::map_to_vector<8>(
        llvm::seq(std::ssize(tile.rows)), [&](int64_t i) {
          return schedule.getStage()
                     ? locateStaged(tile, slice) + i * schedule.getUnroll()
                     : locateA(tile.rows[i], panel.index, slice);
        }));
  }

  Values multiply(const Tile &tile, const Panel &panel) {
    RegisterTile registers{std::ssize(tile.rows), std::ssize(panel.vectors),
                           schedule.getUnroll(), c.isDepthwise()};
    SmallVector<Dim, 8> startsOfA = locateRows(tile, panel);
    registers.rowStride = getCommonStride(startsOfA);
    registers.mayBeLong = true;
    SmallVector<DepthLoop> loops = depth;
    if (schedule.getStage()) {
      Dim stride = registers.rows * schedule.getUnroll();
      loops.back().strideOfA = 1;
      for (DepthLoop &loop : llvm::drop_begin(llvm::reverse(loops)))
        loop.strideOfA = std::exchange(stride, stride * loop.count);
    }
    auto loadA = [&](int64_t row, int64_t vector, const Dim &offset) {
      Dim address = startsOfA[row] + offset + vector * width;
      if (schedule.getStage())
        return b.load(staged, address, {});
      return fillVector(
          load(c.a, {address, c.isDepthwise() ? 1 : 0}, panel.vectors[vector]));
    };

    Dim startOfB = b.pin(locateB(panel.index, slice));
    Dim laneStride = c.panelWidth ? 1 : c.b.memory.strides[c.columns.position];
    auto loadB = [&](int64_t vector, const Dim &offset) {
      // A packed panel is padded to its full width.
      return fillVector(load(
          c.b, {startOfB + offset + laneStride * vector * width, laneStride},
          c.panelWidth ? LaneSet{width} : panel.vectors[vector]));
    };

    Values zeros(registers.rows * registers.vectors,
                 b.createSplat(type, 0, width));
    auto emitDepth = [&](EachRound eachRound) {
      return registers.accumulate(b, zeros, loops, loadA, loadB, eachRound);
    };
    if (schedule.getOuter() == Side::Rows)
      return prefetchNextRows(b, c, tile.rows.back(),
                              panel.index - task.firstPanel, schedule,
                              emitDepth);
    return prefetchNextPanel(b,
                             {b.getArgument(c.b.memory.buffer),
                              locateNextPanel(panel), getSteps(), panelWidth,
                              schedule.getUnroll()},
                             tile.index, task, schedule, emitDepth);
  }

  /// One vector of sums, at a row and a column of the result.
  struct Sums {
    Value values;
    Position row;
    Dim column;
    LaneSet lanes;
  };

  /// Stores nothing until all is computed: a load waits for any earlier store
  /// that lies a multiple of 4 KiB away, as the rows of many tensors do.
  void emitEpilogue(ArrayRef<Sums> all) {
    SmallVector<std::pair<Value, Position>, 0> results;
    for (auto [values, point, column, lanes] : all) {
      point[c.columns.position] = {column, 1};
      ElementEmitter emitter(b, lanes);
      emitter.defineSums(c, point, b.resize(values, lanes.width));
      results.emplace_back(
          b.toValue(emitter.read(c.result, point), lanes.width), point);
    }
    for (auto [sums, result] : llvm::zip_equal(all, results))
      ElementEmitter(b, sums.lanes)
          .store(result.first, 0, c.result, result.second);
  }

  bool onlyOneTileWaits() const {
    return slices == 1 && schedule.getOuter() == Side::Rows;
  }

  /// Where the sums of a tile's row and a panel wait in scratch.
  Dim locateSums(const Tile &tile, const Dim &row, const Dim &panel) const {
    Dim slot = onlyOneTileWaits() ? 0 : tile.index - task.firstTile;
    return (slot * schedule.getTileRows() + row) * sumPitch +
           (panel - task.firstPanel) * panelWidth;
  }

  /// Runs the epilogue from scratch, on several panels at once.
  void emitDeferredEpilogue(const Tile &tile) {
    int64_t group = llvm::divideCeilSigned(kChains * width, panelWidth);
    Dim whole = Dim::floorDiv(c.columns.size, panelWidth);
    Dim left = c.columns.size - whole * panelWidth;
    Dim end = b.pin(Dim::min(task.endPanel, whole));
    Dim endOfGroups = end - b.divide(end - task.firstPanel, group).second;
    const Dim &first = tile.indices.front();
    b.loop(first, tile.indices.back() + 1, [&](const Dim &row) {
      Position point = position;
      b.delinearize(row, c.rows, point);
      auto emitAt = [&](const Dim &panel, LaneSet lanes) {
        Lanes address(locateSums(tile, row - first, panel), 1);
        emitEpilogue({{b.load(waitingSums, address, {lanes.width}), point,
                       panel * panelWidth, lanes}});
      };
      b.loopBy(task.firstPanel, endOfGroups, group,
               [&](const Dim &panel) { emitAt(panel, {group * panelWidth}); });
      b.loop(endOfGroups, end,
             [&](const Dim &panel) { emitAt(panel, {panelWidth}); });
      if (left != 0)
        b.when(b.isLess(whole, task.endPanel),
               [&] { emitAt(whole, b.getFirstLanes(left, panelWidth)); });
    });
  }

  /// Says where each accumulator belongs. Two neighbours become one if their
  /// results are narrow, since it takes fewer shuffles to pack them together.
  SmallVector<Sums, 0> place(const Tile &tile, const Panel &panel,
                             ArrayRef<Value> sums) {
    int64_t vectors = std::ssize(panel.vectors);
    bool isNarrow = encoded && getByteWidth(c.result.tensor.getType()) == 1;
    SmallVector<Sums, 0> placed;
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      int64_t v = i % vectors;
      placed.push_back({sums[i], tile.rows[i / vectors],
                        panel.index * panelWidth + v * width,
                        panel.vectors[v]});
      if (isNarrow && v + 1 < vectors &&
          panel.vectors[v + 1] == LaneSet{width}) {
        placed.back().values = b.make<vector::ShuffleOp>(
            sums[i], sums[i + 1], llvm::to_vector(llvm::seq(2 * width)));
        placed.back().lanes = {2 * width};
        ++i;
      }
    }
    return placed;
  }

  void emitTile(const Tile &tile, const Panel &panel) {
    if (usesAmx) {
      multiplyEncoded(tile, panel);
      return;
    }
    int64_t vectors = std::ssize(panel.vectors);
    auto slots = llvm::seq(std::ssize(tile.rows) * vectors);
    auto locateSum = [&](int64_t i) -> Lanes {
      return {locateSums(tile, i / vectors, panel.index) + i % vectors * width,
              1};
    };
    b.when(isLastSlice(), [&] {
      prefetchEpilogue(b, c, tile.rows, panel.index * panelWidth, schedule);
    });

    auto store = [&](Buffer buffer, ArrayRef<Value> sums) {
      for (int64_t i : slots)
        b.store(sums[i], buffer, locateSum(i), {width});
    };
    Values sums =
        encoded ? multiplyEncoded(tile, panel) : multiply(tile, panel);
    if (slices > 1)
      sums = addEarlierSlices(sums, locateSum);
    auto finish = [&] {
      Values totals = llvm::map_to_vector(sums, [&](Value sum) {
        return b.convert<arith::TruncFOp>(sum, type);
      });
      if (defersEpilogue)
        store(waitingSums, totals);
      else
        emitEpilogue(place(tile, panel, totals));
    };
    b.when(isLastSlice(), finish, [&] { store(earlierSlices, sums); });
  }

  Values addEarlierSlices(Values sums, function_ref<Lanes(int64_t)> locateSum) {
    for (Value &sum : sums)
      sum = b.convert<arith::ExtFOp>(sum, earlierSlices.elementType);
    auto add = [&](int64_t i) {
      Value before = b.load(earlierSlices, locateSum(i), {width});
      return type.isInteger() ? b.make<arith::AddIOp>(before, sums[i])
                              : b.make<arith::AddFOp>(before, sums[i]);
    };
    return b.branch(
        b.isLess(0, slice),
        [&] { return llvm::map_to_vector(llvm::seq(std::ssize(sums)), add); },
        [&] { return sums; });
  }

  KernelBuilder &b;
  const Contraction &c;
  ScheduleAttr schedule;
  const Encoding *encoding;
  Type type;
  int64_t width, panelWidth, tilesPerTask;
  ContractionTiles rowTiles;
  /// The loops of one slice.
  SmallVector<DepthLoop> depth;
  int64_t slices = 1;
  bool usesAmx, defersEpilogue;
  int64_t sumPitch;
  /// The total of the earlier slices may have a wider type than the sums.
  Buffer staged, waitingSums, earlierSlices;
  std::optional<EncodedOperands> encoded;

  /// This task's batch; the other loops are at 0.
  Position position;
  TaskGrid::Block task;
  Dim batch, firstRow, slice;
};
} // namespace

Dim emitContraction(KernelBuilder &b, const Contraction &contraction,
                    ScheduleAttr schedule, const CpuTarget &target) {
  if (!isEncoded(schedule))
    return ContractionNest(b, contraction, schedule, nullptr).emit();
  Encoding encoding =
      llvm::cantFail(Encoding::get(contraction, schedule, target));
  return ContractionNest(b, contraction, schedule, &encoding).emit();
}

} // namespace kiln::cpu
