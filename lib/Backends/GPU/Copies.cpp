// The addresses of a tile in global memory, and its copy by `cp.async` or TMA.

#include "Copies.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace kiln::gpu {

using enum Axis;

/// The digits of `index`, one for each of `modes`. A size may be 0 before a
/// loop that never runs.
static Shape splitIndex(BlockBuilder &b, const Dim &index,
                        ArrayRef<Mode> modes) {
  return b.delinearize(index, llvm::map_to_vector(modes, [](const Mode &mode) {
                         return Dim::max(mode.size, 1);
                       }));
}

static Dim getAddress(BlockBuilder &b, const Dim &index, ArrayRef<Mode> modes) {
  Dim address = 0;
  for (auto [digit, mode] : llvm::zip_equal(splitIndex(b, index, modes), modes))
    address = address + digit * mode.stride;
  return address;
}

/// Runs `build` before the loops that change neither `index` nor `modes`.
static void hoistFor(BlockBuilder &b, const Dim &index, ArrayRef<Mode> modes,
                     function_ref<void()> build) {
  Shape needs{index};
  for (const Mode &mode : modes)
    needs.append({mode.size, mode.stride});
  b.hoist(needs, build);
}

Reader::Reader(WarpBuilder &t, const GlobalTile &tile, const Layout &fragment)
    : t(t), tile(tile), fragment(fragment),
      sureRun(std::min(tile.matrix.getRun(),
                       fragment.getRun(Register, tile.shape.inner))) {}

Reader::Reader(WarpBuilder &t, const GlobalTile &tile)
    : Reader(t, tile,
             getCoalescedLayout(tile.shape, tile.shape.getChunk(),
                                tile.shape.getSpan(), t.b.gpu.warpLanes,
                                t.warps)) {}

/// The place of each coordinate at which a run of registers starts.
Reader::Places Reader::locate(Axis side, int64_t run) const {
  BlockBuilder &b = t.b;
  const Matrix &matrix = tile.matrix;
  ArrayRef<Mode> modes = matrix.getModes(side);
  const Dim &origin = tile.getOrigin(side), &stride = modes.back().stride;
  int64_t tileSize = tile.shape.getSize(side);
  Places places;
  hoistFor(b, origin, modes, [&] {
    Dim own = t.getCoordinate(fragment, side);
    std::optional<Dim> first;
    if (matrix.isLinearWithin(side, tileSize))
      first = b.pin(b.pin(getAddress(b, origin, modes)) + own * stride);
    for (int64_t slot = 0; slot < fragment.getInputSize(Register);
         slot += run) {
      int64_t coordinate = fragment({Register, slot})[side];
      auto [entry, isNew] = places.try_emplace(coordinate);
      if (!isNew)
        continue;
      Dim index = origin + own + coordinate;
      entry->second.address = first ? *first + coordinate * stride
                                    : b.pin(getAddress(b, index, modes));
      if (!isMultiple(matrix.getSize(side), tileSize))
        entry->second.exists = b.isLess(index, matrix.getSize(side));
    }
  });
  return places;
}

void Reader::forEachRun(int64_t run,
                        function_ref<void(int64_t, const Place &)> body) const {
  Dim start = tile.matrix.offset;
  for (auto [index, modes] : llvm::zip(tile.origin, tile.batchAxes))
    hoistFor(t.b, index, modes,
             [&] { start = start + getAddress(t.b, index, modes); });
  start = t.b.pin(start);
  Places rows = locate(Row, run), columns = locate(Column, run);
  for (int64_t slot = 0; slot < fragment.getInputSize(Register); slot += run) {
    Point at = fragment({Register, slot});
    const Place &row = rows.at(at[Row]), &column = columns.at(at[Column]);
    body(slot, {start + row.address + column.address,
                t.both(row.exists, column.exists)});
  }
}

/// What does not exist is read from the buffer's start, so that no branch keeps
/// the loads from being in flight together.
Values Reader::load(int64_t run) const {
  BlockBuilder &b = t.b;
  const Matrix &matrix = tile.matrix;
  Values elements;
  forEachRun(run, [&](int64_t, const Place &place) {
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

void Reader::copyRuns(const SharedTile &target, int64_t run) const {
  int64_t bytes = run * tile.shape.elementBytes;
  if (bytes < kMinCopyBytes)
    return t.store(load(run), target, fragment);
  WarpBuilder::Locator locateShared(t, target, fragment);
  t.when(t.isFirstHolder(fragment), [&] {
    forEachRun(run, [&](int64_t slot, const Place &place) {
      t.copyAsync(locateShared(slot),
                  t.getGlobal(tile.matrix.buffer, place.address), bytes,
                  place.exists);
    });
  });
}

/// Where only dynamic sizes stand in the way of whole chunks, the kernel checks
/// them when it runs.
void Reader::copy(const SharedTile &target,
                  function_ref<void()> unaligned) const {
  int64_t chunk = tile.shape.getChunk();
  Shape doubtful = llvm::filter_to_vector<4>(
      tile.matrix.getAlignments(),
      [&](const Dim &alignment) { return !isMultiple(alignment, chunk); });
  auto copyPieces = [&] {
    unaligned ? unaligned() : copyRuns(target, sureRun);
  };
  if (doubtful.empty())
    return copyRuns(target, sureRun);
  if (llvm::any_of(doubtful, std::mem_fn(&Dim::isConstant)))
    return copyPieces();
  Value isAligned;
  for (const Dim &alignment : doubtful)
    isAligned = t.both(isAligned, t.isAligned(alignment, chunk));
  t.b.when(isAligned, [&] { copyRuns(target, chunk); }, copyPieces);
}

/// Each box is one panel of the tile.
void copyBoxes(WarpBuilder &t, const GlobalTile &tile, const SharedTile &target,
               Value barrier) {
  const MatrixShape &shape = tile.shape;
  SmallVector<Modes, 2> axes(tile.batchAxes);
  axes.append({tile.matrix.rows, tile.matrix.columns});
  Shape digits;
  for (auto [index, modes] : llvm::zip_equal(tile.origin, axes))
    hoistFor(t.b, index, modes,
             [&] { digits.append(splitIndex(t.b, index, modes)); });
  TensorMapAxes ofMap = *tile.matrix.getTensorMapAxes(shape);
  Values coordinates =
      llvm::map_to_vector(ofMap, [&](const TensorMapAxis &axis) {
        return t.toInt(digits[axis.loop]);
      });

  Value tensorMap = t.addTensorMap(tile.matrix, shape);
  for (int64_t first = 0; first < shape.getSize(shape.inner);
       first += shape.getSpan()) {
    coordinates.front() = t.toInt(digits[ofMap.front().loop] + first);
    t.copyBox(t.getPanel(target, first), tensorMap, coordinates, barrier);
  }
}

} // namespace kiln::gpu
