// Layouts as bit arithmetic, and copies and barriers as NVVM ops.

#include "WarpBuilder.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <map>

namespace kiln::gpu {

using enum Axis;

WarpBuilder::WarpBuilder(BlockBuilder &b, int64_t warps, bool hasProducer,
                         int64_t sharedBytes)
    : b(b), warps(warps), hasProducer(hasProducer) {
  b.threads = (warps + (hasProducer ? 1 : 0)) * b.gpu.warpLanes;
  Value thread = toInt(b.thread);
  lane = b.make<arith::RemUIOp>(thread, getInt(b.gpu.warpLanes));
  warp = b.make<arith::DivUIOp>(thread, getInt(b.gpu.warpLanes));
  if (sharedBytes > 0)
    shared = b.getSharedMemory();
}

Value WarpBuilder::getInt(int64_t value) {
  return arith::ConstantIntOp::create(b, value, 32);
}

Value WarpBuilder::getFloat(double value) {
  return b.make<arith::ConstantOp>(b.getFloatAttr(b.getF32Type(), value));
}

Value WarpBuilder::toInt(const Dim &index) {
  return b.make<arith::IndexCastOp>(b.getI32Type(), b.materialize(index));
}

Dim WarpBuilder::toIndex(Value integer) {
  return toDim(b.make<arith::IndexCastUIOp>(b.getIndexType(), integer));
}

Value WarpBuilder::isEqual(Value integer, int64_t constant) {
  return b.make<arith::CmpIOp>(arith::CmpIPredicate::eq, integer,
                               getInt(constant));
}

Value WarpBuilder::isAligned(const Dim &index, int64_t run) {
  return isEqual(b.make<arith::AndIOp>(toInt(index), getInt(run - 1)), 0);
}

Value WarpBuilder::both(Value first, Value second) {
  if (!first || !second)
    return first ? first : second;
  return b.make<arith::AndIOp>(first, second);
}

void WarpBuilder::when(Value condition, function_ref<void()> body) {
  if (condition)
    b.when(condition, body);
  else
    body();
}

//===----------------------------------------------------------------------===//
// Layouts
//===----------------------------------------------------------------------===//

/// The bits that move by the same distance share one mask and one shift.
Value WarpBuilder::apply(const Layout &layout, Axis to,
                         ArrayRef<std::pair<Axis, Value>> inputs) {
  Value result = getInt(0);
  for (auto [from, input] : inputs) {
    std::map<int, int64_t> masks;
    for (auto [bit, image] : llvm::enumerate(layout.getImages(from)))
      for (uint64_t rest = image[to]; rest != 0; rest &= rest - 1)
        masks[llvm::countr_zero(rest) - static_cast<int>(bit)] |= 1 << bit;
    for (auto [distance, mask] : masks) {
      Value bits = b.make<arith::AndIOp>(input, getInt(mask));
      bits = distance >= 0 ? b.make<arith::ShLIOp>(bits, getInt(distance))
                           : b.make<arith::ShRUIOp>(bits, getInt(-distance));
      result = b.make<arith::XOrIOp>(result, bits);
    }
  }
  return result;
}

Value WarpBuilder::apply(const Layout &layout, Axis to, Value step) {
  return apply(layout, to, {{Lane, lane}, {Warp, warp}, {Step, step}});
}

Dim WarpBuilder::getCoordinate(const Layout &layout, Axis to, Value step) {
  uint64_t bits = layout.with(Register, {}).getOutputBits(to);
  if (bits == 0)
    return 0;
  int zeros = llvm::countr_zero(bits);
  return toIndex(
             b.make<arith::ShRUIOp>(apply(layout, to, step), getInt(zeros))) *
         (int64_t{1} << zeros);
}

Value WarpBuilder::isFirstHolder(const Layout &fragment) {
  Value isFirst;
  for (auto [from, input] : {std::pair(Lane, lane), {Warp, warp}})
    if (int64_t mask = fragment.getBroadcastMask(from))
      isFirst =
          both(isFirst, isEqual(b.make<arith::AndIOp>(input, getInt(mask)), 0));
  return isFirst;
}

Value WarpBuilder::isFirstThread() { return isEqual(toInt(b.thread), 0); }

WarpBuilder::Locator::Locator(WarpBuilder &t, const SharedTile &tile,
                              const Layout &fragment, Value step)
    : t(t), tile(tile), offsets(fragment.then(tile.layout)),
      base(t.apply(offsets, Offset, step)),
      baseBits(offsets.with(Register, {}).getOutputBits(Offset)) {}

/// The other bits of the row and the column stand in for those of the threads.
WarpBuilder::Locator::Locator(WarpBuilder &t, const SharedTile &tile,
                              const Layout &run, const Dim &row,
                              const Dim &column)
    : t(t), tile(tile), offsets(run.then(tile.layout)),
      base(t.apply(tile.layout, Offset,
                   {{Row, t.toInt(row)}, {Column, t.toInt(column)}})) {
  for (Axis side : {Row, Column})
    offsets = offsets.with(side, tile.layout.getImages(side).drop_front(
                                     llvm::Log2_64(run.getOutputSize(side))));
  baseBits = offsets.with(Register, {}).getOutputBits(Offset);
}

/// XOR is addition where bits do not meet, and additions cost nothing in an
/// address.
Value WarpBuilder::Locator::operator()(int64_t slot) const {
  BlockBuilder &b = t.b;
  int64_t offset = offsets({Register, slot})[Offset];
  int64_t bytes = tile.shape.elementBytes;
  Value mixed = b.make<arith::MulIOp>(
      b.make<arith::XOrIOp>(base, t.getInt(offset & baseBits)),
      t.getInt(bytes));
  Value pointer = t.getShared(b.make<arith::AddIOp>(tile.start, mixed));
  return LLVM::GEPOp::create(b, pointer.getType(), b.getI8Type(), pointer,
                             t.getInt((offset & ~baseBits) * bytes),
                             LLVM::GEPNoWrapFlags::inbounds);
}

int64_t WarpBuilder::Locator::getRun() const {
  return std::min(offsets.getRun(Register, Offset), tile.shape.getChunk());
}

Values WarpBuilder::Locator::load() const {
  int64_t run = getRun();
  Values elements;
  for (int64_t slot = 0; slot < offsets.getInputSize(Register); slot += run)
    elements.append(t.load((*this)(slot), tile.type, run));
  return elements;
}

void WarpBuilder::store(ValueRange elements, const SharedTile &tile,
                        const Layout &fragment) {
  Locator locate(*this, tile, fragment);
  int64_t run = locate.getRun();
  when(isFirstHolder(fragment), [&] {
    for (int64_t slot = 0; slot < std::ssize(elements); slot += run)
      store(elements.slice(slot, run), locate(slot));
  });
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

Value WarpBuilder::getShared(Value bytes) {
  return LLVM::GEPOp::create(b, shared.getType(), b.getI8Type(), shared, bytes,
                             LLVM::GEPNoWrapFlags::inbounds);
}

Value WarpBuilder::getPanel(const SharedTile &tile, int64_t first) {
  int64_t offset = tile.layout({tile.shape.inner, first})[Offset];
  return getShared(b.make<arith::AddIOp>(
      tile.start, getInt(offset * tile.shape.elementBytes)));
}

Value WarpBuilder::getSharedAddress(Value bytes) {
  return LLVM::PtrToIntOp::create(b, b.getI32Type(), getShared(bytes));
}

Value WarpBuilder::getGlobal(Value buffer, const Dim &address) {
  Value pointer = b.getGlobalPointer(b.getArgument(getMemory(buffer)));
  return LLVM::GEPOp::create(
      b, pointer.getType(),
      b.getIntegerType(8 * getByteWidth(buffer.getType())), pointer,
      b.make<arith::IndexCastOp>(b.getI64Type(), b.materialize(address)));
}

Values WarpBuilder::load(Value pointer, Type type, int64_t count) {
  if (getByteWidth(type) == 1)
    type = b.getI8Type();
  unsigned bytes = count * getByteWidth(type);
  if (count == 1)
    return {LLVM::LoadOp::create(b, type, pointer, bytes)};
  Value loaded =
      LLVM::LoadOp::create(b, VectorType::get(count, type), pointer, bytes);
  return llvm::map_to_vector(llvm::seq(count), [&](int64_t i) {
    return b.make<vector::ExtractOp>(loaded, i);
  });
}

void WarpBuilder::store(ValueRange elements, Value pointer) {
  Type type = elements.front().getType();
  Value stored = elements.front();
  if (elements.size() > 1)
    stored = b.make<vector::FromElementsOp>(
        VectorType::get(std::ssize(elements), type), elements);
  LLVM::StoreOp::create(b, stored, pointer,
                        elements.size() * type.getIntOrFloatBitWidth() / 8);
}

void WarpBuilder::synchronize() {
  if (!hasProducer)
    return b.barrier();
  // NVVM's op for this does not parse back once it has a location.
  LLVM::CallIntrinsicOp::create(
      b, b.getStringAttr("llvm.nvvm.barrier.cta.sync.aligned.count"),
      Values{getInt(1), getInt(warps * b.gpu.warpLanes)});
}

void WarpBuilder::fenceAsyncProxy() {
  NVVM::FenceProxyOp::create(
      b, NVVM::ProxyKind::async_shared,
      NVVM::SharedSpaceAttr::get(b.getContext(),
                                 NVVM::SharedSpace::shared_cta));
}

void WarpBuilder::copyAsync(Value shared, Value global, int64_t bytes,
                            Value isValid) {
  // Only whole chunks can bypass the first-level cache.
  NVVM::CpAsyncOp::create(
      b, shared, global, bytes,
      bytes == kChunkBytes ? NVVM::LoadCacheModifierKind::CG
                           : NVVM::LoadCacheModifierKind::CA,
      isValid ? b.make<arith::SelectOp>(isValid, getInt(bytes), getInt(0))
              : Value());
}

void WarpBuilder::commitCopies() { NVVM::CpAsyncCommitGroupOp::create(b); }

void WarpBuilder::waitForCopies(int64_t pendingGroups) {
  NVVM::CpAsyncWaitGroupOp::create(b, pendingGroups);
}

void WarpBuilder::initBarrier(Value barrier, int64_t arrivals) {
  NVVM::MBarrierInitOp::create(b, barrier, getInt(arrivals), nullptr);
}

void WarpBuilder::publishBarriers() { NVVM::FenceMbarrierInitOp::create(b); }

void WarpBuilder::arrive(Value barrier) {
  NVVM::MBarrierArriveOp::create(b, Type(), barrier, Value());
}

void WarpBuilder::arriveExpecting(Value barrier, int64_t bytes) {
  NVVM::MBarrierArriveExpectTxOp::create(b, Type(), barrier, getInt(bytes),
                                         NVVM::MemScopeKind::CTA,
                                         /*relaxed=*/false, Value());
}

void WarpBuilder::waitForPhase(Value barrier, Value parity) {
  scf::WhileOp::create(
      b, TypeRange(), ValueRange(),
      [&](OpBuilder &nested, Location loc, ValueRange) {
        Value isOver = NVVM::MBarrierTryWaitOp::create(
            nested, loc, nested.getI1Type(), barrier, parity, Value());
        Value yes = arith::ConstantIntOp::create(nested, loc, 1, 1);
        scf::ConditionOp::create(
            nested, loc, arith::XOrIOp::create(nested, loc, isOver, yes),
            ValueRange());
      },
      [](OpBuilder &nested, Location loc, ValueRange) {
        scf::YieldOp::create(nested, loc);
      });
}

Value WarpBuilder::addTensorMap(const Matrix &matrix, const MatrixShape &tile) {
  int64_t bytes = tile.elementBytes;
  TensorMapAxes axes = *matrix.getTensorMapAxes(tile);
  TensorMap map{matrix.buffer,         matrix.offset * bytes, {}, {}, {},
                tile.getSpan() * bytes};
  for (const TensorMapAxis &axis : axes) {
    map.sizes.push_back(axis.mode.size);
    map.box.push_back(axis.box);
  }
  for (const TensorMapAxis &axis : llvm::drop_begin(axes))
    map.strideBytes.push_back(axis.mode.stride * bytes);
  return b.addTensorMap(map);
}

void WarpBuilder::copyBox(Value shared, Value tensorMap, ValueRange coordinates,
                          Value barrier) {
  NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
      b, shared, tensorMap, coordinates, barrier, ValueRange(), Value(),
      Value(), NVVM::TMALoadMode::TILE, /*isCTAOnly=*/true, nullptr, Value());
}

} // namespace kiln::gpu
