// Copies with `cp.async` or TMA, the loops that overlap them with the products,
// and the exchange that precedes an epilogue.

#include "Pipeline.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace kiln::gpu {

using enum Axis;

/// The least that a `cp.async` moves.
constexpr int64_t kMinCopyBytes = 4;

/// Splits a flat index among `extents`.
static Shape delinearize(BlockBuilder &b, Dim index, ArrayRef<Extent> extents) {
  Shape indices(extents.size());
  for (size_t i = extents.size() - 1; i > 0; --i)
    std::tie(index, indices[i]) = b.divide(index, extents[i].size);
  indices.front() = index;
  return indices;
}

static Dim getAddress(ArrayRef<Dim> indices, ArrayRef<Extent> extents) {
  Dim address = 0;
  for (auto [index, extent] : llvm::zip_equal(indices, extents))
    if (extent.size != 1)
      address = address + index * extent.stride;
  return address;
}

//===----------------------------------------------------------------------===//
// Reader
//===----------------------------------------------------------------------===//

Reader::Reader(TileBuilder &t, const Stream &stream, const Layout &fragment)
    : t(t), stream(stream), fragment(fragment),
      sureRun(std::min(stream.matrix.getRun(),
                       fragment.getRun(Register, stream.tile.inner))),
      start(t.b.pin(stream.matrix.offset +
                    getAddress(stream.batch, stream.matrix.batch))),
      fixed(locate(getOther(stream.along), stream.across, sureRun)) {}

Reader::Reader(TileBuilder &t, const Stream &stream)
    : Reader(t, stream,
             getCoalescedLayout(stream.tile, stream.tile.getChunk(),
                                stream.tile.getSpan(), t.warps)) {}

/// The place of each coordinate at which a run of registers starts.
Reader::Places Reader::locate(Axis side, const Dim &origin, int64_t run) const {
  BlockBuilder &b = t.b;
  const Matrix &matrix = stream.matrix;
  ArrayRef<Extent> extents = matrix.getExtents(side);
  int64_t tileSize = stream.tile.getSize(side);
  auto find = [&](const Dim &index) {
    return getAddress(delinearize(b, index, extents), extents);
  };
  Dim own = t.getCoordinate(fragment, side), stride = extents.back().stride;
  std::optional<Dim> first;
  if (matrix.isLinearWithin(side, tileSize))
    first = b.pin(b.pin(find(origin)) + own * stride);

  Places places;
  for (int64_t slot = 0; slot < fragment.getInputSize(Register); slot += run) {
    int64_t coordinate = fragment({Register, slot})[side];
    auto [entry, isNew] = places.try_emplace(coordinate);
    if (!isNew)
      continue;
    Dim index = origin + own + coordinate;
    entry->second.address =
        first ? *first + coordinate * stride : b.pin(find(index));
    if (!isMultiple(matrix.getSize(side), tileSize))
      entry->second.exists = b.isLess(index, matrix.getSize(side));
  }
  return places;
}

void Reader::forEachRun(const Dim &step, int64_t run,
                        function_ref<void(int64_t, const Place &)> body) const {
  Axis along = stream.along;
  Places moving = locate(along, step * stream.tile.getSize(along), run);
  for (int64_t slot = 0; slot < fragment.getInputSize(Register); slot += run) {
    Point at = fragment({Register, slot});
    const Place &one = fixed.at(at[getOther(along)]);
    const Place &other = moving.at(at[along]);
    body(slot, {start + one.address + other.address,
                t.both(one.exists, other.exists)});
  }
}

/// What does not exist is read from the buffer's start, so that no branch keeps
/// the loads from being in flight together.
Values Reader::load(const Dim &step, int64_t run) const {
  BlockBuilder &b = t.b;
  const Matrix &matrix = stream.matrix;
  Values elements;
  forEachRun(step, run, [&](int64_t, const Place &place) {
    Dim address =
        place.exists ? b.select(place.exists, place.address, 0) : place.address;
    for (Value element :
         t.load(t.getGlobal(matrix.buffer, address), matrix.type, run))
      elements.push_back(
          place.exists
              ? b.make<arith::SelectOp>(
                    place.exists, element,
                    b.make<arith::ConstantOp>(b.getZeroAttr(element.getType())))
              : element);
  });
  return elements;
}

Values Reader::load(const Dim &step) const { return load(step, sureRun); }

void Reader::copy(const Dim &step, const SharedTile &target,
                  int64_t run) const {
  int64_t bytes = run * stream.tile.elementBytes;
  if (bytes < kMinCopyBytes)
    return t.store(load(step, run), target, fragment);
  TileBuilder::Locator locateShared(t, target, fragment);
  t.when(t.isFirstHolder(fragment), [&] {
    forEachRun(step, run, [&](int64_t slot, const Place &place) {
      t.copyAsync(locateShared(slot),
                  t.getGlobal(stream.matrix.buffer, place.address), bytes,
                  place.exists);
    });
  });
}

/// Where only dynamic sizes stand in the way of whole chunks, the kernel checks
/// them when it runs.
void Reader::copy(const Dim &step, const SharedTile &target) const {
  int64_t chunk = stream.tile.getChunk();
  Shape doubtful = llvm::filter_to_vector<4>(
      stream.matrix.getAlignments(),
      [&](const Dim &alignment) { return !isMultiple(alignment, chunk); });
  if (doubtful.empty() || llvm::any_of(doubtful, std::mem_fn(&Dim::isConstant)))
    return copy(step, target, sureRun);
  Value isAligned;
  for (const Dim &alignment : doubtful)
    isAligned = t.both(isAligned,
                       t.isEqual(t.b.make<arith::AndIOp>(t.toInt(alignment),
                                                         t.getInt(chunk - 1)),
                                 0));
  t.b.when(
      isAligned, [&] { copy(step, target, chunk); },
      [&] { copy(step, target, sureRun); });
}

//===----------------------------------------------------------------------===//
// Pipeline
//===----------------------------------------------------------------------===//

Pipeline::Pipeline(TileBuilder &t, ArrayRef<Stream> streams,
                   ScheduleAttr schedule, int64_t start)
    : t(t), streams(streams), schedule(schedule), start(start) {
  for (const Stream &stream : streams)
    slotBytes += getAlignedBytes(stream.tile);
}

Value Pipeline::getSlot(const Dim &step) {
  return t.b.make<arith::RemUIOp>(t.toInt(step),
                                  t.getInt(schedule.getStages()));
}

SmallVector<SharedTile, 2> Pipeline::getTiles(Value slot) {
  Value first = t.b.make<arith::MulIOp>(slot, t.getInt(slotBytes));
  SmallVector<SharedTile, 2> tiles;
  int64_t offset = start;
  for (const Stream &stream : streams) {
    tiles.push_back({stream.tile, getSharedLayout(stream.tile),
                     stream.matrix.type,
                     t.b.make<arith::AddIOp>(first, t.getInt(offset))});
    offset += getAlignedBytes(stream.tile);
  }
  return tiles;
}

/// One barrier for each step says both that its tiles have arrived and that
/// the slot to be filled next is free. Every step commits a group of copies,
/// empty or not, so that the wait can count them.
void Pipeline::runWithAllThreads(const Dim &steps, const Consumer &consumer) {
  BlockBuilder &b = t.b;
  int64_t ahead = schedule.getStages() - (consumer.overlaps ? 2 : 1);
  auto readers = llvm::map_to_vector<0>(
      streams, [&](const Stream &stream) { return Reader(t, stream); });
  auto fill = [&](const Dim &step) {
    b.when(b.isLess(step, steps), [&] {
      for (auto [reader, tile] :
           llvm::zip_equal(readers, getTiles(getSlot(step))))
        reader.copy(step, tile);
    });
    t.commitCopies();
  };

  Values carried = consumer.begin();
  b.loop(0, ahead, fill);
  carried = b.loop(0, steps, 1, carried, [&](const Dim &step, ValueRange in) {
    t.waitForCopies(ahead - 1);
    if (schedule.getInstruction() == Instruction::Wgmma)
      t.fenceAsyncProxy();
    t.synchronize();
    if (!consumer.overlaps)
      fill(step + ahead);
    Values out = consumer.step(step, getTiles(getSlot(step)), in);
    if (consumer.overlaps) {
      fill(step + ahead);
      t.waitForWgmma(1);
    }
    return out;
  });
  t.waitForCopies(0);
  consumer.end(carried);
}

Value Pipeline::getBarrier(Value slot, bool isFull) {
  constexpr int64_t kBarrierBytes = 8;
  Value pair = t.b.make<arith::MulIOp>(slot, t.getInt(2 * kBarrierBytes));
  return t.getShared(
      t.b.make<arith::AddIOp>(pair, t.getInt(isFull ? 0 : kBarrierBytes)));
}

/// Whether the ring has been gone round an odd number of times before `step`.
Value Pipeline::getParity(const Dim &step) {
  Value rounds =
      t.b.make<arith::DivUIOp>(t.toInt(step), t.getInt(schedule.getStages()));
  return t.b.make<arith::AndIOp>(rounds, t.getInt(1));
}

/// Each box is one panel of the tile.
void Pipeline::copyBoxes(const Stream &stream, Value tensorMap, const Dim &step,
                         const SharedTile &target, Value barrier) {
  const TileShape &tile = stream.tile;
  Shape loops = stream.batch;
  for (Axis side : {Row, Column})
    loops.append(delinearize(
        t.b, side == stream.along ? step * tile.getSize(side) : stream.across,
        stream.matrix.getExtents(side)));
  Shape indices = llvm::map_to_vector<4>(
      *stream.matrix.getTensorMapAxes(tile),
      [&](const TensorMapAxis &axis) { return loops[axis.loop]; });
  Values coordinates = llvm::map_to_vector(
      indices, [&](const Dim &index) { return t.toInt(index); });

  for (int64_t first = 0; first < tile.getSize(tile.inner);
       first += tile.getSpan()) {
    coordinates.front() = t.toInt(indices.front() + first);
    Value panel = t.getInt(target.layout({tile.inner, first})[Offset] *
                           tile.elementBytes);
    t.copyBox(t.getShared(t.b.make<arith::AddIOp>(target.start, panel)),
              tensorMap, coordinates, barrier);
  }
}

void Pipeline::produce(const Dim &steps) {
  Values tensorMaps;
  int64_t bytes = 0;
  for (const Stream &stream : streams) {
    tensorMaps.push_back(t.addTensorMap(stream.matrix, stream.tile));
    bytes += stream.tile.getBytes();
  }
  t.b.loop(0, steps, [&](const Dim &step) {
    Value slot = getSlot(step), full = getBarrier(slot, /*isFull=*/true);
    // A new barrier counts as having just finished an odd phase.
    t.waitForPhase(getBarrier(slot, /*isFull=*/false),
                   getParity(step + schedule.getStages()));
    t.arriveExpecting(full, bytes);
    for (auto [stream, tensorMap, tile] :
         llvm::zip_equal(streams, tensorMaps, getTiles(slot)))
      copyBoxes(stream, tensorMap, step, tile, full);
  });
}

void Pipeline::consume(const Dim &steps, const Consumer &consumer) {
  BlockBuilder &b = t.b;
  Values carried = consumer.begin();
  if (consumer.beginsWithCopies) {
    t.commitCopies();
    t.waitForCopies(0);
    t.fenceAsyncProxy();
    t.synchronize();
  }
  int64_t lag = consumer.overlaps ? 1 : 0;
  consumer.end(
      b.loop(0, steps, 1, carried, [&](const Dim &step, ValueRange in) {
        Value slot = getSlot(step);
        t.waitForPhase(getBarrier(slot, /*isFull=*/true), getParity(step));
        Values out = consumer.step(step, getTiles(slot), in);
        if (consumer.overlaps)
          t.waitForWgmma(1);
        b.when(t.both(t.isEqual(t.lane, 0), b.isLess(lag - 1, step)), [&] {
          t.arrive(getBarrier(getSlot(step - lag), /*isFull=*/false));
        });
        return out;
      }));
}

void Pipeline::run(const Dim &steps, const Consumer &consumer) {
  if (!schedule.getTma())
    return runWithAllThreads(steps, consumer);
  Value isProducer = t.isEqual(t.warp, t.warps);
  Value isFirstLane = t.isEqual(t.lane, 0);
  t.when(t.both(isProducer, isFirstLane), [&] {
    for (int64_t slot : llvm::seq(schedule.getStages())) {
      t.initBarrier(getBarrier(t.getInt(slot), /*isFull=*/true), 1);
      t.initBarrier(getBarrier(t.getInt(slot), /*isFull=*/false), t.warps);
    }
    t.publishBarriers();
    t.fenceAsyncProxy();
  });
  t.b.barrier();
  t.b.when(
      isProducer, [&] { t.when(isFirstLane, [&] { produce(steps); }); },
      [&] { consume(steps, consumer); });
}

//===----------------------------------------------------------------------===//
// Results
//===----------------------------------------------------------------------===//

void forEachRunOfSums(
    TileBuilder &t, ValueRange sums, const Layout &layout,
    const ResultTile &tile, int64_t start,
    function_ref<void(Value, const Dim &, const Dim &)> body) {
  BlockBuilder &b = t.b;
  TileShape shape = tile.getSharedShape();
  SharedTile shared{shape, getExchangeLayout(shape.rows, shape.columns),
                    sums.front().getType(), t.getInt(start)};
  t.synchronize();
  t.store(sums, shared, layout);
  t.synchronize();

  constexpr int64_t kMaxWidth = 8;
  int64_t width =
      std::min({kChunkBytes / getByteWidth(b.getResult(0).elementType),
                kMaxWidth, tile.columns});
  while (!isMultiple(tile.allColumns, width))
    width /= 2;
  shape.rows = tile.rows;
  Layout all = getCoalescedLayout(shape, width, tile.columns, t.warps);
  ArrayRef<Point> registers = all.getImages(Register);
  size_t widthBits = llvm::Log2_64(width);
  Layout runs = all.with(Register, registers.take_front(widthBits))
                    .with(Step, registers.drop_front(widthBits)) *
                Layout::identity(Register, tile.parts, Row);

  b.loop(0, runs.getInputSize(Step), [&](const Dim &index) {
    Value step = t.toInt(index);
    Dim row = tile.firstRow + t.getCoordinate(runs, Row, step);
    Dim column = tile.firstColumn + t.getCoordinate(runs, Column, step);
    Value exists = t.isFirstHolder(runs);
    if (!isMultiple(tile.allRows, tile.rows))
      exists = t.both(exists, b.isLess(row, tile.allRows));
    if (!isMultiple(tile.allColumns, tile.columns))
      exists = t.both(exists, b.isLess(column, tile.allColumns));
    t.when(exists, [&] {
      Values parts = t.load(shared, runs, step);
      for (int64_t i : llvm::seq(width, std::ssize(parts)))
        parts[i % width] = b.make<arith::AddFOp>(parts[i % width], parts[i]);
      Value run =
          b.make<vector::FromElementsOp>(VectorType::get(width, shared.type),
                                         ArrayRef(parts).take_front(width));
      // The form of the column shows that the run is aligned.
      body(run, b.pin(row), b.divide(column, width).first * width);
    });
  });
}

} // namespace kiln::gpu
