// Lowers `block.copy`. A whole tile of a matrix takes one `cp.async` for each
// chunk, in straight code. Anything else is a loop, which finds out of each
// chunk whether its elements are neighbours in memory. That loop is short, so
// the rare side of a branch takes few registers from the usual one.

#include "Boxes.h"
#include "Lowering.h"

#include "kiln/Linalg/Launches.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace kiln::gpu {

using enum Axis;

std::optional<GlobalTile> ThreadLowering::findGlobalTile(Value tile) {
  auto load = tile ? tile.getDefiningOp<tile::LoadOp>() : nullptr;
  if (!load)
    return std::nullopt;
  Slice slice = plan.getSlice(load);
  if (!makeWholeTile(slice))
    return std::nullopt;
  Evaluator evaluator(*this);
  slice.view.offset = evaluator.translate(slice.view.offset);
  for (Modes &modes : slice.view.axes)
    for (Mode &mode : modes)
      mode = {evaluator.translate(mode.size), evaluator.translate(mode.stride)};
  for (Dim &index : slice.origin)
    index = evaluator.translate(index);
  return GlobalTile(slice);
}

void ThreadLowering::copy(block::CopyOp op) {
  // A fault is that of the load, wherever pipelining has put its copy.
  b.setLoc(op.getTile().getLoc());
  SharedTile to = getSharedTile(op.getBuffer(), op.getStep());
  Value barrier = op.getSignal()
                      ? getBarrier(op.getSignal(), getStep(op.getStep()), true)
                      : nullptr;
  auto roles = op->getParentOfType<block::SpecializeOp>();
  if (roles && roles.getProducer().findAncestorOpInRegion(*op))
    copyBoxes(t, *findGlobalTile(op.getTile()), to, barrier);
  else
    copy(op.getTile(), to, barrier);
}

void ThreadLowering::copy(Value tile, const SharedTile &to, Value barrier) {
  if (auto op = tile.getDefiningOp<tile::TransposeOp>())
    return copy(op.getSource(), to.transpose(), barrier);
  if (auto branch = tile.getDefiningOp<scf::IfOp>())
    return b.when(
        Evaluator(*this).get(branch.getCondition()).value,
        [&] { copy(getYielded(tile, branch.getThenRegion()), to, barrier); },
        [&] { copy(getYielded(tile, branch.getElseRegion()), to, barrier); });

  auto inChunks = [&] { copyChunks(tile, to); };
  std::optional<GlobalTile> from = findGlobalTile(tile);
  if (from && barrier)
    if (auto whole = BufferMatrix::of(plan.getSlice(tile.getDefiningOp()),
                                      to.shape.inner, b.analysis))
      return copyIfBox(t, *from, *whole, to, barrier, inChunks);
  if (!from || from->shape.inner != to.shape.inner)
    inChunks();
  // A schedule has left registers for rows that are not aligned.
  else if (getSchedule(b.analysis.kernel))
    Reader(t, *from).copy(to);
  else
    Reader(t, *from).copy(to, inChunks);
  if (barrier)
    t.when(t.isFirstThread(), [&] { t.arrive(barrier); });
}

SmallVector<Place, 0> ThreadLowering::locateLanes(Evaluator &evaluator,
                                                  Operation *access,
                                                  const Position &at) {
  auto gather = dyn_cast<tile::GatherOp>(access);
  Lanes address = gather ? evaluator.read(gather.getIndices(), at)
                         : evaluator.locate(access, at);
  Value mask = gather ? gather.getMask() : cast<tile::LoadOp>(access).getMask();
  mask = mask ? evaluator.readValue(mask, at) : nullptr;
  auto getLane = [&](Value all, int64_t lane) {
    return all && isa<VectorType>(all.getType())
               ? b.make<vector::ExtractOp>(all, lane)
               : all;
  };

  Shape extents = getExtents(access, b.analysis);
  SmallVector<Place, 0> places;
  for (int64_t lane : llvm::seq(evaluator.lanes.width)) {
    Place &place = places.emplace_back(
        address.isLinear() ? address.base + address.step * lane
                           : toDim(getLane(address.value, lane)),
        getLane(mask, lane));
    for (auto [index, extent, size] :
         llvm::zip_equal(at, extents, tile::getShape(access->getResult(0))))
      if (extent != size)
        place.exists =
            t.both(place.exists, b.isLess(index.base + index.step * lane,
                                          evaluator.translate(extent)));
  }
  return places;
}

/// Whether one aligned access serves all of `places`.
static Value isOneChunk(WarpBuilder &t, ArrayRef<Place> places) {
  auto isSame = [&](Value lhs, Value rhs) {
    return t.b.make<arith::CmpIOp>(arith::CmpIPredicate::eq, lhs, rhs);
  };
  const Place &first = places.front();
  Value holds = t.isAligned(first.address, std::ssize(places));
  for (auto [lane, place] : llvm::enumerate(places)) {
    Dim expected = first.address + static_cast<int64_t>(lane);
    if (place.address != expected)
      holds = t.both(holds, isSame(t.b.materialize(place.address),
                                   t.b.materialize(expected)));
    if (place.exists != first.exists)
      holds = t.both(holds, isSame(place.exists, first.exists));
  }
  return holds;
}

void ThreadLowering::copyChunks(Value tile, const SharedTile &to) {
  Operation *access = tile.getDefiningOp();
  if (!access || !isa<tile::LoadOp, tile::GatherOp>(access)) {
    refuse(tile.getParentBlock()->getParentOp())
        << "block.copy takes only loads and gathers";
    return;
  }
  auto gather = dyn_cast<tile::GatherOp>(access);
  Value buffer =
      gather ? gather.getBuffer() : plan.getSlice(access).view.buffer;
  const MatrixShape &shape = to.shape;
  int64_t chunk = shape.getChunk();
  Layout fragment = getCoalescedLayout(shape, chunk, shape.getSpan(),
                                       t.b.gpu.warpLanes, t.warps);
  ArrayRef<Point> registers = fragment.getImages(Register);
  Layout steps =
      fragment.with(Register, registers.take_front(llvm::Log2_64(chunk)))
          .with(Step, registers.drop_front(llvm::Log2_64(chunk)));

  auto copyChunk = [&](const Dim &index) {
    Value step = t.toInt(index);
    Position at;
    for (Axis side : {Row, Column})
      at.emplace_back(t.getCoordinate(steps, side, step),
                      side == shape.inner ? 1 : 0);
    Evaluator evaluator(*this, {chunk});
    SmallVector<Place, 0> places = locateLanes(evaluator, access, at);
    WarpBuilder::Locator locate(t, to, steps, step);
    auto start = [&](int64_t lane, int64_t bytes) {
      t.copyAsync(locate(lane), t.getGlobal(buffer, places[lane].address),
                  bytes, places[lane].exists);
    };
    auto copyLanes = [&] {
      if (shape.elementBytes >= kMinCopyBytes) {
        for (int64_t lane : llvm::seq(chunk))
          start(lane, shape.elementBytes);
        return;
      }
      auto read = [&](const Place &place) {
        return b.branch(
            place.exists ? place.exists : b.isLess(0, 1),
            [&] {
              return t.load(t.getGlobal(buffer, place.address), to.type, 1);
            },
            [&] {
              return Values{b.make<arith::ConstantOp>(b.getZeroAttr(to.type))};
            })[0];
      };
      t.store(llvm::map_to_vector(places, read), locate(0));
    };
    b.when(isOneChunk(t, places), [&] { start(0, kChunkBytes); }, copyLanes);
  };
  t.when(t.isFirstHolder(fragment),
         [&] { b.loop(0, steps.getInputSize(Step), copyChunk); });
}

} // namespace kiln::gpu
