// Finds the operands of a product in memory, and the loops along K.

#include "Dot.h"
#include "OperandCache.h"

#include "kiln/Dialect/Constants.h"

namespace kiln::cpu {

Dim Operand::locate(Lowering &lowering, const Dim &index) const {
  return start + Evaluator(lowering).locate(side, first + index).base +
         index * pitch;
}

Value Operand::load(KernelBuilder &b, const Lanes &address,
                    LaneSet lanes) const {
  return b.convert<arith::ExtFOp>(
      b.decode(reading, b.load(buffer, address, lanes), lanes), type);
}

static bool isSigned16(const Operand &operand) {
  return operand.buffer.elementType.isInteger(16) &&
         operand.type.isInteger(32) && operand.reading.decode.size() == 1 &&
         isa<arith::ExtSIOp>(operand.reading.decode.front());
}

/// The modes of `count` elements from `first` on, which are part of a tile of
/// `size`. None if they are not a whole number of steps of each inner mode.
static std::optional<Modes> restrict(ArrayRef<Mode> modes, Dim first, Dim count,
                                     int64_t size) {
  Modes inner;
  for (; modes.size() > 1; modes = modes.drop_back()) {
    if (isMultiple(modes.back().size, size) && isMultiple(first, size))
      break;
    int64_t steps = modes.back().size.getConstant().value_or(0);
    if (steps == 0 || size % steps != 0 || !isMultiple(first, steps) ||
        !isMultiple(count, steps))
      return std::nullopt;
    inner.insert(inner.begin(), modes.back());
    first = Dim::floorDiv(first, steps);
    count = Dim::floorDiv(count, steps);
    size /= steps;
  }
  if (count != 1)
    inner.insert(inner.begin(),
                 {count, modes.empty() ? 0 : modes.back().stride});
  return inner;
}

/// One nest of loops that steps through the modes of both operands, if one's
/// modes always divide the other's.
static std::optional<SmallVector<LoopOverK>> zip(Modes a, Modes b) {
  SmallVector<LoopOverK> loops;
  auto divides = [](const Dim &part, const Dim &whole) {
    return Dim::floorDiv(whole, part) * part == whole;
  };
  while (!a.empty() && !b.empty()) {
    Dim count = a.back().size;
    if (count != b.back().size && !divides(count, b.back().size)) {
      count = b.back().size;
      if (!divides(count, a.back().size))
        return std::nullopt;
    }
    loops.insert(loops.begin(), {count, a.back().stride, b.back().stride});
    for (Modes *modes : {&a, &b}) {
      Mode last = modes->pop_back_val();
      if (last.size != count)
        modes->push_back(
            {Dim::floorDiv(last.size, count), last.stride * count});
    }
  }
  return loops;
}

namespace {
class OperandFinder {
public:
  OperandFinder(Lowering &lowering, tile::DotOp dot, ArrayRef<Dim> all,
                int64_t panelWidth, bool isLhs)
      : lowering(lowering), dot(dot), tile(isLhs ? dot.getLhs() : dot.getRhs()),
        type(dot.getType().getElementType()), panelWidth(panelWidth),
        isLhs(isLhs), sideAxis(isLhs ? 0 : 1), axisOfK(isLhs ? 1 : 0),
        extents(isLhs ? all.take_front(tile::getShape(tile).size())
                      : all.drop_front()),
        columns(all.back()) {}

  Operand find() {
    if (std::optional<Spilled> kept = lowering.findSpilled(tile))
      return describe(*kept);
    if (!dot->hasAttr(ScheduleAttr::kName) && extents.size() == 2)
      return findUnscheduled();
    std::optional<Operand> loaded = findLoad();
    return loaded ? *loaded : copy();
  }

  Operand copy() { return describe(lowering.spill(tile, extents)); }

private:
  Operand describe(const Spilled &kept) const {
    Operand operand;
    operand.buffer = kept.buffer;
    operand.start = kept.offset;
    operand.type = type;
    operand.side = {{tile::getShape(tile)[sideAxis], kept.strides[sideAxis]}};
    if (extents[axisOfK] != 1)
      operand.k = {{extents[axisOfK], kept.strides[axisOfK]}};
    operand.laneStride = hasLanes() ? 1 : 0;
    return operand;
  }

  /// No pass has laid this operand out. Rows of A are best read where they lie.
  /// B is read again for each tile of rows, and its rows may lie so far apart
  /// that they share a few sets of the cache.
  Operand findUnscheduled() {
    constexpr int64_t kFewRows = 16;
    std::optional<Operand> loaded;
    if (isLhs)
      loaded = findRowsOrCopy();
    else if (dot.getType().getDimSize(0) <= kFewRows)
      loaded = findLoad();
    return loaded ? *loaded
                  : describe(spillThroughCache(lowering, dot, tile, extents));
  }

  /// Decides when the kernel runs: a load is copied only if it lacks some of
  /// the elements, or if a branch around it takes its other side.
  std::optional<Operand> findRowsOrCopy() {
    auto branch = tile.getDefiningOp<scf::IfOp>();
    auto load = (branch && branch.getNumResults() == 1
                     ? branch.thenYield().getOperand(0)
                     : tile)
                    .getDefiningOp<tile::LoadOp>();
    if (!load || load.getMask() || lowering.isKept(tile) ||
        (branch && load->getParentOp() != branch.getOperation()))
      return std::nullopt;
    const Slice &slice = lowering.plan.getSlice(load);
    ArrayRef<Modes> axes = slice.getTileAxes();
    if (axes[0].size() != 1 || axes[1].size() != 1 || axes[1][0].stride != 1)
      return std::nullopt;

    KernelBuilder &b = lowering.b;
    Value isWhole = branch ? lowering.findScalar(branch.getCondition())->value
                           : b.isLess(0, 1);
    for (auto [wanted, present] : llvm::zip_equal(extents, slice.extents))
      isWhole = b.make<arith::AndIOp>(
          isWhole, b.isLess(lowering.translate(wanted),
                            lowering.translate(present) + 1));
    Spilled copy = lowering.allocate(tile);
    b.when(isWhole, nullptr, [&] { lowering.copy(tile, copy, extents); });

    Operand operand = describe(copy);
    operand.buffer.memref = b.make<arith::SelectOp>(
        isWhole, lowering.getBuffer(load).memref, copy.buffer.memref);
    operand.start = b.select(
        isWhole, Evaluator(lowering).locate(load, Position(2)).base, 0);
    operand.pitch = b.select(isWhole, lowering.translate(axes[0][0].stride),
                             std::exchange(operand.side[0].stride, 0));
    return operand;
  }

  bool hasLanes() const { return !isLhs || extents.size() == 3; }

  /// Converting a small A once beats converting it for each panel.
  bool isBetterCopied(const Operand &operand) const {
    constexpr int64_t kSmallTile = 2048;
    return !hasLanes() && isa<FloatType>(type) &&
           !columns.isAtMost(panelWidth) &&
           (!operand.reading.decode.empty() ||
            operand.buffer.elementType != type) &&
           cast<ShapedType>(tile.getType()).getNumElements() <= kSmallTile;
  }

  std::optional<Operand> findLoad() const {
    Operand operand;
    operand.type = type;
    Operation *op = tile.getDefiningOp();
    for (; op && lowering.plan.isLazy(op) && op->getNumOperands() == 1 &&
           OpTrait::hasElementwiseMappableTraits(op);
         op = op->getOperand(0).getDefiningOp())
      operand.reading.decode.insert(operand.reading.decode.begin(), op);
    if (!isa_and_present<tile::LoadOp>(op) || !lowering.plan.isLazy(op))
      return std::nullopt;
    const Slice &slice = lowering.plan.getSlice(op);
    operand.buffer = lowering.getBuffer(op);
    if (slice.mask || isBetterCopied(operand) ||
        !std::ranges::equal(extents, slice.extents, &Dim::isAtMost))
      return std::nullopt;

    Evaluator evaluator(lowering);
    Shape whole = evaluator.getOrigin(op);
    ArrayRef<Dim> origin = ArrayRef(whole).take_back(extents.size());
    ArrayRef<Modes> axes = slice.getTileAxes();
    std::optional<Modes> k = restrict(axes[axisOfK], origin[axisOfK],
                                      extents[axisOfK], slice.shape[axisOfK]);
    if (!k)
      return std::nullopt;
    operand.k = *k;
    operand.side = axes[sideAxis];
    if (hasLanes() && !findLanes(operand, axes.back(), origin.back()))
      return std::nullopt;

    operand.first = origin[sideAxis];
    operand.firstTerm = origin[axisOfK];
    operand.allTerms = lowering.translate(getSize(axes[axisOfK]));
    operand.start = lowering.translate(slice.view.offset);
    for (auto [modes, index] : llvm::zip_equal(slice.view.axes, whole))
      if (&modes != &axes[sideAxis])
        operand.start = operand.start + evaluator.locate(modes, index).base;
    return operand;
  }

  /// Vectors must be whole groups, and K must go through their members in a
  /// short loop of its own.
  bool findGroups(Operand &operand, ArrayRef<Mode> modes,
                  const Dim &first) const {
    int64_t size = modes[1].size.getConstant().value_or(0);
    auto keepsMember = [&](const Mode &mode) {
      return isMultiple(mode.stride, size);
    };
    operand.laneStride = 1;
    operand.groupWidth = size;
    return size > 0 && size <= RegisterTile::kShortLoop &&
           modes[0].stride == size && modes[0].size.isConstant() &&
           lowering.b.getVectorWidth(type) % size == 0 &&
           isWholeRuns(columns, size) && isMultiple(first, size) &&
           llvm::all_of(operand.side, keepsMember) &&
           llvm::count_if(operand.k, std::not_fn(keepsMember)) == 1 &&
           llvm::is_contained(operand.k, Mode{size, 1});
  }

  /// Each panel must lie within the last mode, and for A, all of them.
  bool findLanes(Operand &operand, ArrayRef<Mode> modes,
                 const Dim &first) const {
    if (modes.empty()) {
      operand.laneStride = 1;
      return true;
    }
    int64_t width = lowering.b.getVectorWidth(type);
    if (isLhs && modes.size() == 2 && modes[1].stride == 0)
      return findGroups(operand, modes, first);
    operand.laneStride = lowering.translate(modes.back().stride);
    operand.isPadded =
        isMultiple(modes.back().size, width) && isMultiple(first, width);
    return modes.size() == 1 ||
           (!isLhs && isMultiple(modes.back().size, panelWidth) &&
            isMultiple(first, panelWidth));
  }

  Lowering &lowering;
  tile::DotOp dot;
  Value tile;
  Type type;
  int64_t panelWidth;
  bool isLhs;
  size_t sideAxis, axisOfK;
  Shape extents;
  Dim columns;
};
} // namespace

Operands::Operands(Lowering &lowering, tile::DotOp dot, ArrayRef<Dim> extents,
                   int64_t panelWidth) {
  OperandFinder ofA(lowering, dot, extents, panelWidth, /*isLhs=*/true);
  OperandFinder ofB(lowering, dot, extents, panelWidth, /*isLhs=*/false);
  a = ofA.find();
  b = ofB.find();
  std::optional<SmallVector<LoopOverK>> loops = zip(a.k, b.k);
  if (!loops) {
    a = ofA.copy();
    loops = zip(a.k, b.k);
  }
  arePairs = isSigned16(a) && isSigned16(b) && a.laneStride == 0 &&
             b.laneStride == 2 && b.isPadded && !loops->empty() &&
             loops->back().count == 2 && loops->back().strideOfA == 1 &&
             loops->back().strideOfB == 1;
  if (arePairs)
    loops->pop_back();
  for (const LoopOverK &loop : *loops)
    k.push_back({lowering.b.pin(lowering.translate(loop.count)),
                 lowering.translate(loop.strideOfA),
                 lowering.translate(loop.strideOfB)});
}

bool Operands::hasNarrowPanels(int64_t panelWidth) const {
  Dim length = panelWidth;
  for (const LoopOverK &loop : llvm::reverse(k)) {
    if (loop.strideOfB != length)
      return false;
    length = length * loop.count;
  }
  return isa<Float16Type, BFloat16Type>(b.buffer.elementType) &&
         b.side.size() > 1 && b.side.back() == Mode{panelWidth, 1};
}

Buffer Operands::widenPanel(Lowering &lowering, const Dim &column,
                            int64_t panelWidth, int64_t terms) const {
  KernelBuilder &builder = lowering.b;
  LaneSet lanes{builder.getVectorWidth(b.type)};
  Buffer wide = builder.allocateScratch(b.type, terms * panelWidth);
  Dim start = builder.pin(b.locate(lowering, column)), steps = 1;
  for (const LoopOverK &loop : k)
    steps = steps * loop.count;
  builder.loop(0, steps, [&](const Dim &step) {
    for (int64_t i = 0; i < panelWidth; i += lanes.width)
      builder.store(b.load(builder, {start + step * panelWidth + i, 1}, lanes),
                    wide, {step * panelWidth + i, 1}, lanes);
  });
  return wide;
}

} // namespace kiln::cpu
