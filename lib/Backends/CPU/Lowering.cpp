// Keeps tiles in registers or in scratch.

#include "Lowering.h"

namespace kiln::cpu {

Lowering::Lowering(KernelBuilder &b, const CpuTarget &target)
    : TileLowering(b, {.fusesDots = true,
                       .keepsBroadcasts = true,
                       .longestKeptRow = kMaxLanes}),
      target(target) {
  bypassesMasks = true;
}

Value getCondition(Operation *access) {
  return llvm::TypeSwitch<Operation *, Value>(access)
      .Case<tile::LoadOp, tile::StoreOp>(
          [](auto op) { return getSplat(op.getMask()); })
      .Default(Value());
}

//===----------------------------------------------------------------------===//
// Kept tiles
//===----------------------------------------------------------------------===//

static int64_t countElements(Value tile) {
  return cast<ShapedType>(tile.getType()).getNumElements();
}

bool Lowering::fitsRegister(Value tile) const {
  if (countElements(tile) == 1)
    return true;
  if (!isOneVector(tile::getShape(tile)))
    return false;
  llvm::SmallSetVector<Value, 8> reached;
  reached.insert(tile);
  if (auto loop = tile.getDefiningOp<scf::ForOp>())
    reached.insert(loop.getTiedLoopRegionIterArg(
        loop.getTiedLoopInit(cast<OpResult>(tile))));
  for (size_t i = 0; i < reached.size(); ++i)
    for (Operation *user : reached[i].getUsers()) {
      if (isa<tile::AtomicOp, tile::BroadcastOp, tile::DotOp, tile::ScanOp,
              tile::ScatterOp, tile::TransposeOp>(user) ||
          plan.getFusedDot(user))
        return false;
      if (plan.isLazy(user))
        reached.insert_range(user->getResults());
    }
  return true;
}

SmallVector<Lanes> Lowering::evaluateWhole(ValueRange tiles, ValueRange like) {
  // Tiles of one size share what they have in common.
  std::optional<Evaluator> evaluator;
  Shape extents;
  SmallVector<Lanes> all;
  for (auto [tile, model] : llvm::zip_equal(tiles, like)) {
    int64_t size = countElements(tile);
    Position at(tile::getShape(tile).size());
    at.back().step = size > 1;
    if (Shape wanted = plan.getDemand(model); !evaluator || wanted != extents) {
      extents = wanted;
      bool isPartial = size > 1 && extents.back() != 0;
      evaluator.emplace(
          *this,
          b.getFirstLanes(isPartial ? translate(extents.back()) : size, size));
      if (isPartial)
        evaluator->assumeWithin(at.back(), extents.back());
    }
    Lanes elements = evaluator->read(tile, at);
    bool isCarried = tile != model;
    all.push_back(isCarried && size > 1
                      ? b.toVector(elements, evaluator->lanes.width)
                      : elements);
  }
  return all;
}

/// Rows are an odd number of cache lines, so that they use all sets of a cache.
/// A vector may start at any element.
Spilled Lowering::allocate(Value tile, int64_t copies, const Dim &chosen) {
  constexpr int64_t kLine = 16;
  SmallVector<int64_t, 3> strides(tile::getShape(tile));
  if (strides.back() > 1)
    strides.back() =
        (llvm::divideCeilSigned(strides.back(), kLine) | 1) * kLine;
  int64_t count = 1;
  for (int64_t &size : llvm::reverse(strides))
    count *= std::exchange(size, count);
  Type type = getElementTypeOrSelf(tile);
  return {b.allocateScratch(type.isIndex() ? b.getI64Type() : type,
                            copies * count + kMaxLanes),
          strides, chosen * count};
}

static Lanes locate(const Spilled &tile, const Position &at) {
  Lanes address = tile.offset;
  for (auto [index, stride] : llvm::zip_equal(at, tile.strides))
    address = {address.base + index.base * stride,
               address.step + index.step * stride};
  return address;
}

Lanes Lowering::readKept(Value tile, const Position &at, LaneSet lanes) {
  if (auto found = registers.find(tile); found != registers.end()) {
    const Lanes &whole = found->second;
    if (whole.isLinear())
      return {whole.base + whole.step * at.back().base,
              whole.step * at.back().step};
    if (whole.isUniform())
      return whole;
    if (at.back() == Lanes(0, 1))
      return b.resize(whole.value, lanes.width);
  }
  Spilled from = findSpilled(tile).value_or(Spilled());
  // Only memory can be read from any position on.
  if (!from.buffer.memref) {
    Value whole = registers.at(tile).value;
    Position first(at.size());
    first.back().step = 1;
    from = allocate(tile);
    write(from, whole, first,
          {cast<VectorType>(whole.getType()).getNumElements()});
  }
  Lanes address = locate(from, at);
  Value elements = b.load(from.buffer, address,
                          address.step == 1 ? LaneSet{lanes.width} : lanes);
  return b.convert<arith::IndexCastOp>(elements, getElementTypeOrSelf(tile));
}

void Lowering::write(const Spilled &to, Value elements, const Position &at,
                     LaneSet lanes) {
  Lanes address = locate(to, at);
  // An aligned vector ends before the next row does, so it needs no mask.
  if (address.step == 1 && isMultiple(address.base, lanes.width))
    lanes.mask = nullptr;
  b.store(b.convert<arith::IndexCastOp>(elements, to.buffer.elementType),
          to.buffer, address, lanes);
}

std::optional<Spilled> Lowering::findSpilled(Value tile) const {
  auto found = spilled.find(tile);
  return found == spilled.end() ? std::nullopt : std::optional(found->second);
}

void Lowering::copy(Value tile, const Spilled &to, ArrayRef<Dim> extents) {
  fill({{tile}, {}, {to}, Shape(extents)});
}

Spilled Lowering::spill(Value tile, ArrayRef<Dim> extents) {
  Spilled to = allocate(tile);
  copy(tile, to, extents);
  return to;
}

void Lowering::update(tile::AtomicOp op) {
  Spilled old = allocate(op);
  Shape all(tile::getShape(op));
  forEachLine(all, all.size(), [&](const Position &at) {
    write(old, Evaluator(*this).update(op, at), at, {});
  });
  spilled[op] = old;
}

void Lowering::keep(Operation *op) {
  if (done.erase(op))
    return;
  // The op may be lowered once for each copy of a loop's body.
  for (Value result : op->getResults()) {
    registers.erase(result);
    spilled.erase(result);
  }
  if (auto reduction = dyn_cast<tile::ReduceOp>(op))
    return reduce(reduction, getTerms(reduction));
  if (auto running = dyn_cast<tile::ScanOp>(op))
    return scan(running);
  if (auto atomic = dyn_cast<tile::AtomicOp>(op))
    return update(atomic);

  Values tiles = op->getResults();
  auto dot = dyn_cast<tile::DotOp>(op);
  Sink sink{tiles,
            {},
            {},
            plan.getDemand(tiles[0]),
            dot ? dot : plan.getFusedDot(op)};
  if (!sink.dot &&
      llvm::all_of(tiles, [&](Value tile) { return fitsRegister(tile); })) {
    for (auto [tile, elements] :
         llvm::zip_equal(tiles, evaluateWhole(tiles, tiles)))
      registers[tile] = elements;
    return;
  }
  for (Value tile : tiles) {
    if (plan.getDemand(tile) != sink.extents)
      sink.extents = Shape(sink.getShape());
    std::optional<Spilled> carried = findSpilled(plan.findReplaced(tile));
    sink.spills.push_back(carried ? *carried : allocate(tile));
  }
  if (tile::ReduceOp reduction = findRowReduction(sink)) {
    reduce(reduction, sink);
    done.insert(reduction);
  } else {
    fill(sink);
  }
  for (auto [tile, place] : llvm::zip_equal(tiles, sink.spills))
    spilled[tile] = place;
}

void Lowering::store(ArrayRef<tile::StoreOp> group) {
  fill({llvm::map_to_vector(
            group, [](tile::StoreOp op) -> Value { return op.getTile(); }),
        group,
        {},
        plan.getSlice(group.back()).extents,
        plan.getFusedDot(group.back()),
        std::exchange(nextRows, {})});
}

/// Many lines at once would stall the CPU, so a store or a product spreads them
/// out.
void Lowering::prefetch(tile::PrefetchOp op) {
  Upcoming run{getBuffer(op.getBuffer(), getElementTypeOrSelf(op.getBuffer())),
               findScalar(op.getFirst())->base, op.getCount()};
  Operation *next = op;
  while (next && (isa<tile::PrefetchOp>(next) ||
                  isa<arith::ArithDialect>(next->getDialect())))
    next = next->getNextNode();
  auto store = dyn_cast_if_present<tile::StoreOp>(next);
  if (store && tile::getShape(store.getTile()).back() == run.count &&
      countElements(store.getTile()) == run.count)
    nextRows.push_back(run);
  else if (std::any_of(op->getIterator(), op->getBlock()->end(),
                       [](Operation &later) {
                         return isa<tile::DotOp>(later) && !later.use_empty();
                       }))
    upcoming.push_back(run);
  else
    b.loopBy(0, run.count, run.buffer.getLineLength(),
             [&](const Dim &i) { b.prefetch(run.buffer, run.first + i); });
}

void Lowering::lower(Operation *op) {
  if (auto hint = dyn_cast<tile::PrefetchOp>(op))
    return prefetch(hint);
  auto cached = dyn_cast<tile::CachedOp>(op);
  if (!cached)
    return TileLowering::lower(op);
  ScratchMemo(b).update(findScalar(cached.getKey())->base,
                        [&] { lowerBlock(*cached.getBody()); });
}

//===----------------------------------------------------------------------===//
// Carried tiles
//===----------------------------------------------------------------------===//

void Lowering::reserve(ValueRange results) {
  for (Value result : results)
    if (!fitsRegister(result))
      spilled[result] = allocate(result);
}

bool Lowering::readsCarried(Value next, Value result) const {
  auto loop = result.getDefiningOp<scf::ForOp>();
  auto isCarried = [&](Value tile) {
    return loop && llvm::is_contained(loop.getRegionIterArgs(), tile) &&
           spilled.contains(tile);
  };
  if (!loop || isKept(next))
    return isCarried(next);
  // An element may read its own present value.
  Value own = loop.getRegionIterArg(cast<OpResult>(result).getResultNumber());
  bool readsOwn = false, readsOthers = false, moves = false;
  plan.walk(next, [&](Operation *op) {
    moves |= isa<tile::TransposeOp>(op);
    for (Value operand : op->getOperands())
      (operand == own ? readsOwn : readsOthers) |= isCarried(operand);
  });
  return readsOthers || (readsOwn && moves);
}

Values Lowering::carry(ValueRange tiles, ValueRange results) {
  Values small, smallResults;
  SmallVector<std::pair<Value, Value>> large;
  for (auto [tile, result] : llvm::zip_equal(tiles, results)) {
    std::optional<Spilled> place = findSpilled(tile);
    if (!spilled.contains(result)) {
      small.push_back(tile);
      smallResults.push_back(result);
    } else if (!place ||
               place->buffer.memref != spilled.at(result).buffer.memref) {
      large.emplace_back(tile, result);
    }
  }
  Values yielded = llvm::map_to_vector(
      evaluateWhole(small, smallResults),
      [&](const Lanes &elements) { return b.toValue(elements, 1); });

  // The next values may be made of the present ones, so all are computed before
  // any is replaced.
  SmallVector<std::optional<Spilled>> copies;
  for (auto [tile, result] : large)
    copies.push_back(readsCarried(tile, result)
                         ? std::optional(spill(tile, plan.getDemand(result)))
                         : std::nullopt);
  for (auto [entry, next] : llvm::zip_equal(large, copies)) {
    auto [tile, result] = entry;
    // For the copy, the result stands for its next value.
    Spilled to = next ? std::exchange(spilled[result], *next) : spilled[result];
    copy(next ? result : tile, to, plan.getDemand(result));
    spilled[result] = to;
  }
  return yielded;
}

void Lowering::receive(ValueRange tiles, ValueRange results,
                       ValueRange yielded) {
  auto next = yielded.begin();
  for (auto [tile, result] : llvm::zip_equal(tiles, results))
    if (std::optional<Spilled> place = findSpilled(result))
      spilled[tile] = *place;
    else
      registers[tile] = *next++;
}

} // namespace kiln::cpu
