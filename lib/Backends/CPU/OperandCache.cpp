// Finds an operand's tag, and emits the lookup of its slot.

#include "OperandCache.h"

#include "ScratchMemo.h"
#include "kiln/Dialect/Constants.h"

namespace kiln::cpu {

/// What the slots of one operand may take, if its kernel has one product.
constexpr int64_t kCacheBytes = 4 << 20;
constexpr int64_t kMaxSlots = 256;

/// A tile gets its slot only if the one before it was needed again, or once it
/// is itself. So tiles that are read once all go through one spare slot, which
/// stays in the CPU's cache.
enum SlotState : uint8_t { kEmptySlot, kSeenOnly, kFilledSlot, kReusedSlot };

/// The scalars on which `tile` depends, if it depends on nothing else that can
/// change during a launch.
static std::optional<Values> findTag(const TilePlan &plan, Value tile) {
  Values scalars;
  llvm::SetVector<Value> reached;
  reached.insert(tile);
  for (size_t i = 0; i < reached.size(); ++i) {
    Value next = reached[i];
    Operation *op = next.getDefiningOp();
    if (isa<MemRefType>(next.getType())) {
      if (!plan.isReadOnly(next))
        return std::nullopt;
    } else if (next.getType().isIntOrIndexOrFloat()) {
      if (!isa_and_present<arith::ConstantOp>(op))
        scalars.push_back(next);
    } else if (op && tile::isElementwise(op)) {
      op->walk([&](Operation *nested) {
        for (Value operand : nested->getOperands())
          if (!op->isAncestor(operand.getParentBlock()->getParentOp()))
            reached.insert(operand);
      });
    } else {
      return std::nullopt;
    }
  }
  return scalars;
}

static Value toWord(KernelBuilder &b, Value scalar) {
  Type type = scalar.getType();
  if (type.isIndex())
    return b.make<arith::IndexCastOp>(b.getI64Type(), scalar);
  Value bits = b.convert<arith::BitcastOp>(
      scalar, b.getIntegerType(type.getIntOrFloatBitWidth()));
  return b.convert<arith::ExtUIOp>(bits, b.getI64Type());
}

/// The number of the present step of the loop around `dot`.
static Dim countEarlierSteps(Lowering &lowering, tile::DotOp dot) {
  auto loop = dot->getParentOfType<scf::ForOp>();
  if (!loop)
    return 0;
  Dim done = lowering.findScalar(loop.getInductionVar())->base -
             lowering.findScalar(loop.getLowerBound())->base;
  return lowering.b.divide(done, *getConstantIntValue(loop.getStep())).first;
}

static int64_t countSlots(tile::DotOp dot, Value operand) {
  if (!dot->getParentOfType<scf::ForOp>())
    return 1;
  int64_t products = 0;
  dot->getParentOfType<func::FuncOp>().walk([&](tile::DotOp) { ++products; });
  auto type = cast<ShapedType>(operand.getType());
  return std::min(kCacheBytes / products /
                      (type.getNumElements() * getByteWidth(type)),
                  kMaxSlots);
}

Spilled spillThroughCache(Lowering &lowering, tile::DotOp dot, Value operand,
                          ArrayRef<Dim> extents) {
  KernelBuilder &b = lowering.b;
  std::optional<Values> scalars = findTag(lowering.plan, operand);
  if (!scalars || !lowering.launchFlags.hasRoom())
    return lowering.spill(operand, extents);
  Values tag;
  for (Value scalar : *scalars)
    tag.push_back(toWord(b, b.toValue(*lowering.findScalar(scalar), 1)));
  for (const Dim &extent : extents)
    if (!extent.isConstant())
      tag.push_back(toWord(b, b.materialize(lowering.translate(extent))));

  // A header is a state and a tag. Steps beyond the slots have the spare one.
  int64_t spare = countSlots(dot, operand), words = std::ssize(tag) + 1;
  Buffer headers = b.allocateScratch(b.getI64Type(), (spare + 1) * words);
  auto setState = [&](const Dim &slot, const Dim &state) {
    b.store(toWord(b, b.materialize(state)), headers, slot * words, {});
  };
  lowering.launchFlags.once([&] {
    b.loop(0, spare + 1, [&](const Dim &slot) { setState(slot, kEmptySlot); });
  });

  Dim step = b.pin(Dim::min(countEarlierSteps(lowering, dot), spare));
  Dim state = b.loadIndex(headers, step * words);
  Value matches = b.isLess(kEmptySlot, state);
  for (auto [index, word] : llvm::enumerate(tag)) {
    Dim address = step * words + static_cast<int64_t>(index + 1);
    Value isSame = b.make<arith::CmpIOp>(arith::CmpIPredicate::eq, word,
                                         b.load(headers, address, {}));
    matches = b.make<arith::AndIOp>(matches, isSame);
    b.store(word, headers, address, {});
  }
  Value getsSlot = b.make<arith::AndIOp>(
      b.isLess(step, spare),
      b.make<arith::OrIOp>(matches, b.isLess(kFilledSlot, state)));
  setState(step, b.select(getsSlot, b.select(matches, kReusedSlot, kFilledSlot),
                          kSeenOnly));

  Spilled copy =
      lowering.allocate(operand, spare + 1, b.select(getsSlot, step, spare));
  // The slots together may not fit the CPU's cache.
  int64_t count = copy.strides.front() * tile::getShape(operand).front();
  if (spare > 1)
    lowering.upcoming.push_back(
        {copy.buffer, copy.offset + b.select(matches, count, 0), count});
  b.when(b.make<arith::AndIOp>(matches, b.isLess(kSeenOnly, state)), nullptr,
         [&] { lowering.copy(operand, copy, extents); });
  return copy;
}

} // namespace kiln::cpu
