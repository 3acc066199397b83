// The loops around the register tile.
//
// The rows of a product are cut into tiles, and its columns into panels. The
// sink runs on each tile's sums while they are in registers. One that calls a
// function such as exp would wait on its own latency there, so then the sums go
// to scratch, and it runs over several panels at once.

#include "Dot.h"
#include "EncodedOperands.h"
#include "PairedOperands.h"
#include "Panels.h"

#include "kiln/Dialect/Constants.h"

#include "llvm/Support/SaveAndRestore.h"

namespace kiln::cpu {

/// Two operands that are zero beyond one extent add nothing there.
static Dim getK(Lowering &lowering, tile::DotOp dot) {
  if (dot.getDepth())
    return lowering.b.analysis.getIndex(dot.getDepth());
  auto lhs = dot.getLhs().getDefiningOp<tile::LoadOp>(),
       rhs = dot.getRhs().getDefiningOp<tile::LoadOp>();
  if (lhs && rhs &&
      lowering.plan.getSlice(lhs).extents[1] ==
          lowering.plan.getSlice(rhs).extents[0])
    return lowering.plan.getSlice(rhs).extents[0];
  return tile::getShape(dot.getRhs())[0];
}

namespace {
class DotLowering {
public:
  DotLowering(Lowering &lowering, const Sink &sink, const Schedule &schedule,
              const EncodedProduct &given)
      : lowering(lowering), b(lowering.b), sink(sink), dot(sink.dot),
        schedule(schedule), product(given.product), encoding(given.encoding),
        memo(given.memo), type(dot.getType().getElementType()),
        width(b.getVectorWidth(type)), height(schedule.tile.rows),
        panelWidth(schedule.tile.columns),
        isDepthwise(tile::getShape(dot.getLhs()).size() == 3),
        usesAmx(isAmx(schedule.instruction)),
        defersSink(usesAmx || lowering.hasLongChain(sink)) {}

  void run() {
    Shape extents{sink.extents[0], getK(lowering, dot), sink.extents[1]};
    if (!encoding && schedule.instruction != Instruction::Fma)
      paired.emplace(lowering, dot, extents, schedule,
                     *Multiplier::get(schedule.instruction, lowering.target));
    else if (!encoding)
      operands.emplace(lowering, dot, extents, panelWidth);
    upcoming = std::exchange(lowering.upcoming, {});
    cutRows();
    // Scratch has room for whole panels.
    panels.emplace(lowering, sink, panelWidth, width,
                   sink.stores.empty() && !isDepthwise && operands &&
                       operands->b.side.size() > 1);
    if (encoding)
      stageEncoded();
    if (defersSink)
      allocateWaitingSums();

    if (schedule.outer == Side::Rows)
      return forEachTile([&](const Tile &tile) {
        panels->forEach([&](const Panel &panel) { emitTile(tile, panel); });
        emitDeferredSink(tile);
      });
    panels->forEach([&](const Panel &panel) { emitPanel(panel); });
    if (defersSink)
      forEachTile([&](const Tile &tile) { emitDeferredSink(tile); });
  }

private:
  struct Tile {
    Dim index;
    ArrayRef<Dim> rows;
  };

  //===--------------------------------------------------------------------===//
  // Tiles
  //===--------------------------------------------------------------------===//

  /// The rows of the whole operand, of which the product has some.
  Dim countAllRows() const {
    return product  ? getTripCount(product->rows)
           : paired ? rows
                    : getSize(operands->a.side);
  }

  void cutRows() {
    const Dim &extent = sink.extents[0];
    rows = lowering.translate(extent);
    rows = isMultiple(rows, height)
               ? b.pin(Dim::floorDiv(rows, height)) * height
               : b.pin(rows);
    using enum RowTiles::Special;
    bool isOneTile =
        sink.getShape()[0] <= height && getLeastChoice(extent) >= height - 1;
    tiles.emplace(rows, height,
                  isOneTile                                  ? OneTile
                  : isDepthwise                              ? RepeatedRows
                  : encoding && !countAllRows().isConstant() ? SingleRow
                                                             : None);
  }

  void forEachTile(function_ref<void(const Tile &)> body) {
    tiles->forEach(b, [&](const Dim &index, ArrayRef<Dim> indices) {
      body({index, indices});
    });
  }

  /// The tiles that take turns at a panel.
  Sharers getSharers() const {
    std::optional<int64_t> fewest = tiles->count.getConstant();
    // A staged operand has a task's rows alone, so the result counts too.
    auto hasStaticRows = [&](tile::StoreOp store) {
      return getSize(lowering.plan.getSlice(store).getTileAxes()[0])
          .isConstant();
    };
    if (!fewest && countAllRows().isConstant() &&
        llvm::all_of(sink.stores, hasStaticRows))
      fewest = sink.getShape()[0] / height - 1;
    return {tiles->count, fewest};
  }

  //===--------------------------------------------------------------------===//
  // Products
  //===--------------------------------------------------------------------===//

  void stageEncoded() {
    Evaluator evaluator(lowering);
    Shape ofA = evaluator.getOrigin(product->loadOfA);
    Shape ofB = evaluator.getOrigin(product->loadOfB);
    firstPanel =
        b.pin(ofA[0] * Dim::ceilDiv(product->columns.size, panelWidth) +
              Dim::floorDiv(ofB[2], panelWidth));
    // AMX reads whole registers of rows.
    encoded.emplace(b, *encoding,
                    sink.getShape()[0] + (usesAmx ? AmxTile::kSide : 0),
                    schedule.unroll);
    memo->update(ofA[0] * countAllRows() + ofA[1], [&] {
      b.loop(0, rows, [&](const Dim &row) {
        Position point(product->numLoops);
        b.delinearize(ofA[0], product->batch, point);
        b.delinearize(ofA[1] + row, product->rows, point);
        encoded->stage(row, point);
      });
    });
  }

  /// AMX leaves its sums waiting in scratch, and returns none.
  Values multiplyEncoded(const Tile &tile, const Panel &panel) {
    Dim index = firstPanel + panel.index;
    auto emitK = [&](EachRound eachRound) {
      int64_t vectors = std::ssize(panel.vectors);
      if (!usesAmx)
        return encoded->multiply(tile.rows, index, vectors, eachRound);
      encoded->multiplyInto(
          getWaitingSums(tile, panel), {std::ssize(tile.rows), vectors},
          {tile.rows.front(), tile.rows.back() + 1 - tile.rows.front()}, index,
          eachRound);
      return Values();
    };
    if (schedule.outer == Side::Rows || !schedule.prefetch)
      return emitK(nullptr);
    return prefetchNextPanel(b, encoded->getStream(index, tiles->count),
                             tile.index, getSharers(), emitK);
  }

  Values multiplyPaired(const Tile &tile, const Panel &panel) {
    int64_t vectors = std::ssize(panel.vectors);
    if (!usesAmx)
      return paired->multiply(tile.rows, vectors);
    paired->multiplyInto(getWaitingSums(tile, panel),
                         {std::ssize(tile.rows), vectors}, tile.rows.front());
    return {};
  }

  /// The part of B that this thread is likely to need after `panel`: the next
  /// panel, or the first one's next terms, or the first terms of the next task.
  Dim locateNextPanel(const Panel &panel, const Dim &terms) {
    const Operand &rhs = operands->b;
    Dim following = rhs.locate(lowering, (panel.index + 1) * panelWidth);
    if (rhs.k.empty() || terms == rhs.allTerms)
      return following;
    Dim stride = lowering.translate(rhs.k.back().stride);
    return b.select(b.isLess(panel.index + 1, panels->count), following,
                    b.select(b.isLess(rhs.firstTerm + terms, rhs.allTerms),
                             rhs.locate(lowering, 0) + terms * stride,
                             following - rhs.firstTerm * stride));
  }

  Values multiply(const Tile &tile, const Panel &panel) {
    const Operand &lhs = operands->a, &rhs = operands->b;
    Dim column = panel.index * panelWidth;
    auto startsOfA =
        b.pinAll(llvm::map_to_vector<8>(tile.rows, [&](const Dim &row) {
          return lhs.locate(lowering, row) + column * lhs.laneStride;
        }));
    Dim startOfB = b.pin(rhs.locate(lowering, column));
    RegisterTile registers{std::ssize(tile.rows), std::ssize(panel.vectors),
                           schedule.unroll, isDepthwise};
    registers.mayBeLong = needsTotals(tile::getShape(dot.getRhs())[0]);
    auto emitK = [&](EachRound eachRound) {
      return operands->multiply(lowering, registers, startsOfA, startOfB, panel,
                                eachRound);
    };
    if (!upcoming.empty()) {
      using llvm::divideCeilSigned;
      int64_t across = divideCeilSigned(sink.getShape()[1], panelWidth);
      return prefetchUpcoming(
          b, upcoming, tile.index * across + panel.index,
          divideCeilSigned(sink.getShape()[0], height) * across,
          tile::getShape(dot.getRhs())[0], registers.unroll, emitK);
    }
    if (!schedule.prefetch)
      return emitK(nullptr);

    if (schedule.outer == Side::Rows) {
      Modes side = llvm::map_to_vector<3>(lhs.side, [&](const Mode &mode) {
        return Mode{mode.size, lowering.translate(mode.stride)};
      });
      Dim lastRow = startsOfA.back() - column * lhs.laneStride;
      return prefetchNextRows(b, {lhs.buffer, lastRow, side, operands->k},
                              panel.index, sink.getShape()[1], schedule, emitK);
    }
    int64_t together = operands->arePairs ? 2 : 1;
    Dim terms = operands->countSteps();
    return prefetchNextPanel(b,
                             {rhs.buffer,
                              locateNextPanel(panel, terms * together), terms,
                              panelWidth * together, schedule.unroll},
                             tile.index, getSharers(), emitK);
  }

  //===--------------------------------------------------------------------===//
  // Sums
  //===--------------------------------------------------------------------===//

  /// Fetches what the sink of a tile reads and writes, since its rows are more
  /// streams than the hardware follows.
  void prefetchSink(const Tile &tile, const Panel &panel) {
    lowering.walk(sink, [&](Operation *op, Value condition) {
      if (!isa<tile::LoadOp, tile::StoreOp>(op) ||
          op->getBlock() != dot->getBlock() ||
          !isa<BlockArgument>(getAccessedBuffer(op)))
        return;
      const Slice &slice = lowering.plan.getSlice(op);
      const Modes &along = slice.view.axes.back();
      if (ArrayRef(slice.shape) != sink.getShape() || along.size() != 1 ||
          along[0].stride != 1)
        return;
      b.when(condition ? lowering.findScalar(condition)->value : b.isLess(0, 1),
             [&] {
               for (const Dim &row : tile.rows)
                 b.prefetch(lowering.getBuffer(op),
                            Evaluator(lowering)
                                .locate(op, {row, panel.index * panelWidth})
                                .base,
                            panelWidth);
             });
    });
  }

  /// Adds the accumulator only now, so that each product's rounding errors
  /// start from nothing.
  void addAccumulator(MutableArrayRef<Place> places) {
    Value before = dot.getAccumulator();
    if (isZero(before))
      return;
    Operation *op = before.getDefiningOp();
    Value condition =
        op && lowering.plan.isLazy(op) ? getCondition(op) : nullptr;
    auto add = [&](const Place &place) {
      Evaluator evaluator = lowering.getEvaluator(sink, place);
      if (condition)
        evaluator.define(condition, b.isLess(0, 1));
      return vector::makeArithReduction(
          b, b.getLoc(), vector::CombiningKind::ADD,
          b.toVector(evaluator.read(before, place.at), place.lanes.width),
          place.elements);
    };
    Values sums = b.branch(
        condition ? lowering.findScalar(condition)->value : b.isLess(0, 1),
        [&] { return llvm::map_to_vector(places, add); },
        [&] {
          return llvm::map_to_vector(places, std::mem_fn(&Place::elements));
        });
    for (auto [place, sum] : llvm::zip_equal(places, sums))
      place.elements = sum;
  }

  Place getPlace(const Dim &row, const Dim &column, LaneSet lanes, Value sums) {
    return {{row, Lanes(column, 1)},
            lanes,
            dot,
            b.resize(sums, lanes.width),
            panels->overshoots};
  }

  void emitSink(MutableArrayRef<Place> places) {
    addAccumulator(places);
    lowering.emit(sink, places);
  }

  void emitTile(const Tile &tile, const Panel &panel) {
    if (schedule.prefetch && !usesAmx)
      prefetchSink(tile, panel);
    Values sums = encoded  ? multiplyEncoded(tile, panel)
                  : paired ? multiplyPaired(tile, panel)
                           : multiply(tile, panel);

    // Two neighbours become one if their results are narrow, since it takes
    // fewer shuffles to pack them together.
    bool pairs = encoded && getElementTypeOrSelf(sink.tiles[0]).isInteger(8);
    int64_t vectors = std::ssize(panel.vectors);
    SmallVector<Place, 0> places;
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      int64_t row = i / vectors, v = i % vectors;
      Dim column = panel.index * panelWidth + v * width;
      if (defersSink) {
        b.store(sums[i], waitingSums,
                {locateSums(tile, row, panel.index) + v * width, 1}, {width});
      } else if (pairs && v + 1 < vectors &&
                 panel.vectors[v + 1] == LaneSet{width}) {
        Value both = b.make<vector::ShuffleOp>(
            sums[i], sums[i + 1], llvm::to_vector(llvm::seq(2 * width)));
        places.push_back(getPlace(tile.rows[row], column, {2 * width}, both));
        ++i;
      } else {
        places.push_back(
            getPlace(tile.rows[row], column, panel.vectors[v], sums[i]));
      }
    }
    if (!defersSink)
      emitSink(places);
  }

  void emitPanel(const Panel &panel) {
    auto emitTiles = [&] {
      forEachTile([&](const Tile &tile) { emitTile(tile, panel); });
    };
    if (paired) {
      paired->stage(panel);
      return emitTiles();
    }
    auto convertFirst = [&] {
      if (encoded)
        return encoded->withConverted(firstPanel + panel.index,
                                      std::ssize(panel.vectors), emitTiles);
      llvm::SaveAndRestore scope(
          operands->widePanel,
          operands->widenPanel(lowering, panel.index * panelWidth, panelWidth,
                               tile::getShape(dot.getRhs())[0]));
      emitTiles();
    };
    int64_t most = sink.getShape()[0];
    if (encoding ? !encoding->convertsPanelsFor(most)
                 : most < kRowsToConvertPanels ||
                       !operands->hasNarrowPanels(panelWidth))
      return emitTiles();
    if (usesAmx)
      return convertFirst();
    // Only a dynamic count of rows may turn out to be few.
    b.when(
        b.isLess(kRowsToConvertPanels - 1, getSharers().fewest ? most : rows),
        convertFirst, emitTiles);
  }

  /// AMX stores whole registers of rows, and more at once than one set of the
  /// cache holds.
  void allocateWaitingSums() {
    sumPitch = llvm::alignTo(sink.getShape()[1], panelWidth);
    slotRows = height;
    if (usesAmx) {
      sumPitch = (sumPitch / width | 1) * width;
      slotRows = llvm::alignTo(height, AmxTile::kSide);
    }
    int64_t slots = schedule.outer == Side::Rows
                        ? 1
                        : llvm::divideCeilSigned(sink.getShape()[0], height);
    waitingSums = b.allocateScratch(type, slots * slotRows * sumPitch);
  }

  /// Where the sums of a tile's row and a panel wait in scratch.
  Dim locateSums(const Tile &tile, const Dim &row, const Dim &panel) const {
    Dim slot = schedule.outer == Side::Rows ? 0 : tile.index;
    return (slot * slotRows + row) * sumPitch + panel * panelWidth;
  }

  Matrix getWaitingSums(const Tile &tile, const Panel &panel) const {
    return {waitingSums, locateSums(tile, 0, panel.index), sumPitch, type};
  }

  void emitDeferredSink(const Tile &tile) {
    if (!defersSink)
      return;
    int64_t group = llvm::divideCeilSigned(kChains * width, panelWidth);
    const Dim &wholePanels = panels->wholeCount;
    Dim endOfGroups = wholePanels - b.divide(wholePanels, group).second;
    b.loop(tile.rows.front(), tile.rows.back() + 1, [&](const Dim &row) {
      auto emitAt = [&](const Dim &panel, LaneSet lanes) {
        Lanes address(locateSums(tile, row - tile.rows.front(), panel), 1);
        Place place = getPlace(row, panel * panelWidth, lanes,
                               b.load(waitingSums, address, {lanes.width}));
        emitSink(place);
      };
      b.loopBy(0, endOfGroups, group,
               [&](const Dim &panel) { emitAt(panel, {group * panelWidth}); });
      if (group > 1)
        b.loop(endOfGroups, wholePanels,
               [&](const Dim &panel) { emitAt(panel, {panelWidth}); });
      panels->whenLastIsPartial([&](const Dim &columns) {
        emitAt(wholePanels, b.getFirstLanes(columns, panelWidth));
      });
    });
  }

  Lowering &lowering;
  KernelBuilder &b;
  const Sink &sink;
  tile::DotOp dot;
  Schedule schedule;
  const TileProduct *product;
  const Encoding *encoding;
  const ScratchMemo *memo;
  Type type;
  int64_t width, height, panelWidth;
  bool isDepthwise, usesAmx, defersSink;
  SmallVector<Upcoming, 2> upcoming;

  /// One of the three.
  std::optional<PairedOperands> paired;
  std::optional<Operands> operands;
  std::optional<EncodedOperands> encoded;
  /// Among the encoded panels of all batches.
  Dim firstPanel;

  Dim rows;
  std::optional<RowTiles> tiles;
  std::optional<Panels> panels;

  Buffer waitingSums;
  int64_t sumPitch = 0, slotRows = 0;
};
} // namespace

void emitDot(Lowering &lowering, const Sink &sink, const Schedule &schedule,
             const EncodedProduct &encoded) {
  DotLowering(lowering, sink, schedule, encoded).run();
}

} // namespace kiln::cpu
