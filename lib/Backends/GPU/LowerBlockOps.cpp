// Lowers the ops of the block dialect: shared memory, rings and products.

#include "Decoder.h"
#include "Lowering.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace kiln::gpu {

using enum Axis;

bool ThreadLowering::lowerEffect(Operation *op) {
  if (!isa<block::BlockDialect>(op->getDialect()) ||
      llvm::any_of(op->getResults(), tile::isTile))
    return false;
  llvm::TypeSwitch<Operation *>(op)
      .Case([&](block::AllocOp alloc) {
        if (!alloc.getOffset())
          refuse(op) << "kiln-gpu-plan-shared must run first";
      })
      .Case([&](block::StoreOp write) { storeShared(write); })
      .Case([&](block::BarrierOp) { t.synchronize(); })
      .Case([&](block::CopyOp write) { copy(write); })
      .Case([&](block::CommitOp) { t.commitCopies(); })
      .Case([&](block::WaitOp wait) {
        t.waitForCopies(wait.getPending());
        if (usesWgmma)
          t.fenceAsyncProxy();
        t.synchronize();
      })
      .Case([&](block::WaitDotsOp wait) { t.waitForWgmma(wait.getPending()); })
      .Case([&](block::SpecializeOp roles) { specialize(roles); })
      .Case([&](block::OpenOp ring) { open(ring); })
      .Case([&](block::RewindOp ring) { rewind(ring); })
      .Case([&](block::AcquireOp ring) {
        // A new barrier counts as having just finished an odd phase.
        t.waitForPhase(
            getBarrier(ring.getBuffer(), getStep(ring.getStep()), false),
            getParity(ring.getBuffer(), getStep(ring.getStep()), 1));
        t.arriveExpecting(
            getBarrier(ring.getBuffer(), getStep(ring.getStep()), true),
            ring.getBytes());
      })
      .Case([&](block::ReceiveOp ring) {
        t.waitForPhase(
            getBarrier(ring.getBuffer(), getStep(ring.getStep()), true),
            getParity(ring.getBuffer(), getStep(ring.getStep())));
      })
      .Case([&](block::ReleaseOp ring) {
        t.when(t.isEqual(t.lane, 0), [&] {
          t.arrive(
              getBarrier(ring.getBuffer(), getStep(ring.getStep()), false));
        });
      });
  return true;
}

//===----------------------------------------------------------------------===//
// Shared memory
//===----------------------------------------------------------------------===//

static int64_t countSlots(Value buffer) {
  return cast<MemRefType>(buffer.getType()).getDimSize(0);
}

Dim ThreadLowering::getStep(Value step) {
  return step ? findScalar(step)->base : 0;
}

/// The first byte of the slot of `step`.
Value ThreadLowering::getSlot(Value buffer, const Dim &step) {
  auto alloc = buffer.getDefiningOp<block::AllocOp>();
  Value start = t.getInt(alloc.getOffset().value_or(0));
  if (step == 0)
    return start;
  Value slot =
      b.make<arith::RemUIOp>(t.toInt(step), t.getInt(countSlots(buffer)));
  return b.make<arith::AddIOp>(
      b.make<arith::MulIOp>(slot, t.getInt(getSlotBytes(alloc))), start);
}

/// How shared memory holds an element of `type`.
static Type getSharedType(Type type) {
  if (!type.isIndex() && type.getIntOrFloatBitWidth() > 8)
    return type;
  return IntegerType::get(type.getContext(), type.isIndex() ? 64 : 8);
}

SharedTile ThreadLowering::getSharedTile(Value buffer, Value step) {
  auto alloc = buffer.getDefiningOp<block::AllocOp>();
  return {getMatrixShape(alloc), alloc.getLayout().getValue(),
          getSharedType(getElementTypeOrSelf(buffer)),
          getSlot(buffer, getStep(step))};
}

/// Between an element and its form in shared memory, either way.
static Value reinterpret(KernelBuilder &b, Value element, Type to) {
  Type from = element.getType();
  if (from == to)
    return element;
  if (from.isIndex() || to.isIndex())
    return b.make<arith::IndexCastOp>(to, element);
  if (from.isInteger(1))
    return toStorage(b, b.getLoc(), element);
  return to.isInteger(1) ? fromStorage(b, b.getLoc(), element, to)
                         : b.make<arith::BitcastOp>(to, element);
}

Lanes ThreadLowering::readShared(Value tile, const Position &at,
                                 LaneSet lanes) {
  const SharedTile &from = shared.at(tile);
  ArrayRef<int64_t> origin = tile.getDefiningOp<block::LoadOp>().getOrigin();
  std::array<Dim, 2> first{origin[0], origin[1]};
  // The lanes are an aligned run, so they are a fragment like any other.
  Layout run;
  for (auto [axis, index] : llvm::enumerate(at)) {
    Axis side = getSide(tile, axis);
    first[side == Column] = first[side == Column] + index.base;
    if (!index.isUniform())
      run = Layout::identity(Register, llvm::PowerOf2Ceil(lanes.width), side);
  }
  Values elements =
      WarpBuilder::Locator(t, from, run, first[0], first[1]).load();
  for (Value &element : elements)
    element = reinterpret(b, element, getElementTypeOrSelf(tile));
  if (isUniform(at))
    return elements.front();
  return b.make<vector::FromElementsOp>(
      VectorType::get(lanes.width, getElementTypeOrSelf(tile)),
      ArrayRef(elements).take_front(lanes.width));
}

void ThreadLowering::storeShared(block::StoreOp op) {
  Layout layout = getLayout(op.getOperation());
  SharedTile to = getSharedTile(op.getBuffer(), op.getStep());
  Values elements = evaluate(op.getTile(), layout)[0];
  for (Value &element : elements)
    element = reinterpret(b, element, to.type);
  t.store(elements, to, layout);
  if (usesWgmma && to.shape.elementBytes == 2)
    t.fenceAsyncProxy();
}

//===----------------------------------------------------------------------===//
// Rings
//===----------------------------------------------------------------------===//

Value ThreadLowering::getBarrier(Value buffer, const Dim &step, bool isFull) {
  return t.getShared(b.make<arith::AddIOp>(
      getSlot(buffer, step), t.getInt(isFull ? 0 : sizeof(int64_t))));
}

/// Whether the ring has been gone round an odd number of times before `step`,
/// with some more `rounds`.
Value ThreadLowering::getParity(Value buffer, const Dim &step, int64_t rounds) {
  int64_t slots = countSlots(buffer);
  return b.make<arith::AndIOp>(
      b.make<arith::DivUIOp>(t.toInt(step + rounds * slots), t.getInt(slots)),
      t.getInt(1));
}

void ThreadLowering::open(block::OpenOp op) {
  t.when(t.isFirstThread(), [&] {
    for (int64_t slot : llvm::seq(countSlots(op.getBuffer())))
      t.initBarrier(getBarrier(op.getBuffer(), slot, true), op.getCopies());
    t.publishBarriers();
  });
}

/// Takes empty steps until the ring has been gone round an even number of
/// times.
void ThreadLowering::rewind(block::RewindOp op) {
  Value buffer = op.getBuffer();
  int64_t period = 2 * countSlots(buffer);
  Dim steps = b.pin(Dim::max(getStep(op.getStep()), 0));
  Dim end = b.divide(steps + period - 1, period).first * period;
  t.when(t.isFirstThread(), [&] {
    b.loop(steps, end, [&](const Dim &step) {
      Value barrier = getBarrier(buffer, step, true);
      for (uint64_t copy = 0; copy < op.getCopies(); ++copy)
        t.arrive(barrier);
      t.waitForPhase(barrier, getParity(buffer, step));
    });
  });
}

void ThreadLowering::specialize(block::SpecializeOp op) {
  Value isProducer = t.isEqual(t.warp, t.warps);
  Value isFirstLane = t.isEqual(t.lane, 0);
  t.when(t.both(isProducer, isFirstLane), [&] {
    // The producer fills a slot, and each other warp frees it.
    for (int64_t index : llvm::seq(2 * countSlots(op.getBuffer())))
      t.initBarrier(
          t.getShared(b.make<arith::AddIOp>(getSlot(op.getBuffer(), 0),
                                            t.getInt(index * sizeof(int64_t)))),
          index % 2 == 0 ? 1 : t.warps);
    t.publishBarriers();
    t.fenceAsyncProxy();
  });
  t.b.barrier();
  b.when(
      isProducer,
      [&] {
        t.when(isFirstLane, [&] { lowerBlock(op.getProducer().front()); });
      },
      [&] { lowerBlock(op.getConsumer().front()); });
}

//===----------------------------------------------------------------------===//
// Products
//===----------------------------------------------------------------------===//

SharedTile ThreadLowering::getOperand(Value tile) {
  auto [source, swaps] = skipTranspositions(tile);
  return swaps ? shared.at(source).transpose() : shared.at(source);
}

Values ThreadLowering::multiply(block::DotOp op, Values sums) {
  Schedule schedule = op.getSchedule();
  MatrixShape ofLhs = getMatrixShape(op.getLhs());
  std::optional<Decoder> decoder;
  if (schedule.bits != 0)
    decoder.emplace(t, WordFormat(schedule, ofLhs.elementBytes),
                    op.getRhsType(), findGlobalTile(op.getZero()),
                    findGlobalTile(op.getScale()));

  if (schedule.isGemv()) {
    GlobalTile lhs = *findGlobalTile(op.getLhs());
    GlobalTile rhs = *findGlobalTile(op.getRhs());
    Gemv gemv(lhs.shape, rhs.shape);
    Values x = t.widen(Reader(t, lhs, gemv.lhs).load(), op.getLhsType());
    Values y = Reader(t, rhs, gemv.stored).load();
    return gemv.multiply(t, x,
                         decoder
                             ? decoder->toFloats(y, gemv.stored, ofLhs.columns)
                             : t.widen(y, op.getRhsType()),
                         sums);
  }

  SharedTile rhs = getOperand(op.getRhs());
  if (!isEncoded(schedule))
    rhs.type = op.getRhsType();
  Multiplier multiplier = getMultiplier(schedule, ofLhs, rhs.shape);
  Values words;
  if (getLayouts(op).size() > 1) {
    // Pairs are rounded by one instruction.
    Layout layout = getLayout(op, 1);
    enter(layout);
    Evaluator evaluator(*this, {2});
    for (int64_t slot = 0; slot < layout.getInputSize(Register); slot += 2)
      words.push_back(t.toWord(
          b.toVector(evaluator.read(op.getLhs(),
                                    getPosition(op.getLhs(), layout, slot, 2)),
                     2)));
    return multiplier.finish(t, multiplier.multiply(t, words, rhs, sums));
  }

  SharedTile lhs = getOperand(op.getLhs());
  lhs.type = op.getLhsType();
  if (op.getPositions())
    return SparseProduct(t, multiplier, lhs.type)
        .add({lhs, rhs, shared.at(op.getPositions())}, sums);
  if (decoder)
    return decoder->multiply(multiplier, lhs, rhs, sums);
  if (op.getAsync())
    return multiplier.multiply(t, lhs, rhs, sums, op.getK());
  if (multiplier.isAsynchronous())
    sums = t.fenceOperands(sums);
  return multiplier.finish(t,
                           multiplier.multiply(t, lhs, rhs, sums, op.getK()));
}

} // namespace kiln::gpu
