// Loops, branches and vector memory accesses over symbolic indices.

#include "kiln/Backends/Common/KernelBuilder.h"

#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Tile/Ops.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln::codegen {

Lanes::Lanes(Value value) {
  if (value.getType().isIndex())
    base = toDim(value);
  else
    this->value = value;
}

int64_t Buffer::getLineLength() const {
  return kCacheLineBytes / getByteWidth(elementType);
}

KernelBuilder::KernelBuilder(KernelAnalysis &analysis,
                             const BufferKernel &target, int64_t vectorBytes)
    : LoopBuilder(analysis, target.function, target.operands.size()),
      task(DimSymbol{target.task}), target(target), vectorBytes(vectorBytes) {
  prefersAffine = true;
  for (auto [operand, argument] :
       llvm::zip_first(target.operands, analysis.kernel.getArguments()))
    if (isa<ShapedType>(argument.getType()))
      buffers[argument] = flatten(operand, argument);
  for (auto [tensor, result] :
       llvm::zip_equal(analysis.kernel.front().getTerminator()->getOperands(),
                       target.results))
    buffers[result] = flatten(result, tensor);
}

//===----------------------------------------------------------------------===//
// Indices and lanes
//===----------------------------------------------------------------------===//

void KernelBuilder::delinearize(Dim index, ArrayRef<Loop> loops,
                                MutableArrayRef<Lanes> positions) {
  if (loops.empty())
    return;
  for (const Loop &loop : llvm::reverse(loops.drop_front()))
    std::tie(index, positions[loop.position].base) = divide(index, loop.size);
  positions[loops.front().position].base = index;
}

static bool isInside(Block *block, Block *outer) {
  while (block && block != outer)
    block = block->getParentOp()->getBlock();
  return block != nullptr;
}

std::pair<Dim, Dim> KernelBuilder::split(const Dim &index, const Dim &divisor) {
  if (Dim quotient = Dim::floorDiv(index, divisor);
      divisor.isConstant() && divisor != 0 &&
      (index - quotient * divisor).isConstant())
    return {quotient, index - quotient * divisor};
  constexpr size_t kRemembered = 48;
  for (const Division &earlier :
       llvm::reverse(ArrayRef(divisions).take_back(kRemembered)))
    if (earlier.index == index && earlier.divisor == divisor &&
        isInside(getBlock(), earlier.block))
      return earlier.parts;
  divisions.push_back({index, divisor, getBlock(), divide(index, divisor)});
  return divisions.back().parts;
}

std::pair<Lanes, Lanes>
KernelBuilder::divide(const Lanes &index, const Dim &divisor, LaneSet lanes) {
  if (index.isUniform())
    return split(index.base, divisor);
  // Lanes within an aligned run have one quotient.
  constexpr int64_t kLongestRun = 64;
  if (index.isLinear() && index.step == 1)
    for (int64_t run = lanes.width; run <= std::max(lanes.width, kLongestRun);
         run = static_cast<int64_t>(llvm::NextPowerOf2(run))) {
      if (!isMultiple(index.base, run) || !isMultiple(divisor, run))
        continue;
      auto [quotient, rest] =
          split(Dim::floorDiv(index.base, run), Dim::floorDiv(divisor, run));
      return {quotient, {rest * run, 1}};
    }
  return {combine<arith::DivUIOp>(index, divisor, lanes),
          combine<arith::RemUIOp>(index, divisor, lanes)};
}

LaneSet KernelBuilder::getFirstLanes(const Dim &count, int64_t width) {
  // A narrower vector is cheaper than a mask, above all for AVX2's stores.
  if (std::optional<int64_t> constant = count.getConstant())
    return {std::min(*constant, width)};
  return {width, make<vector::CreateMaskOp>(VectorType::get(width, getI1Type()),
                                            materialize(count))};
}

void KernelBuilder::forEachVector(
    const Dim &count, int64_t width, int64_t unroll,
    function_ref<void(const Dim &, LaneSet)> body) {
  forEachVector(count, width, unroll, {},
                [&](const Dim &first, LaneSet lanes, ValueRange) {
                  body(first, lanes);
                  return Values();
                });
}

Values KernelBuilder::forEachVector(
    const Dim &count, int64_t width, int64_t unroll, ValueRange carried,
    function_ref<Values(const Dim &, LaneSet, ValueRange)> body) {
  auto [vectors, left] = isMultiple(count, width)
                             ? std::pair(Dim::floorDiv(count, width), Dim(0))
                             : divide(count, width);
  Values whole = unrolledLoop(vectors, unroll, carried,
                              [&](const Dim &i, int64_t, ValueRange in) {
                                return body(i * width, {width}, in);
                              });
  return branch(
      isLess(0, left),
      [&] { return body(vectors * width, getFirstLanes(left, width), whole); },
      [&] { return whole; });
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

Buffer KernelBuilder::flatten(Value memref, Value tensor) {
  Value count = materialize(Dim::product(analysis.getShape(tensor)));
  auto type =
      MemRefType::get(ShapedType::kDynamic, getElementTypeOrSelf(memref));
  OpFoldResult zero = getIndexAttr(0), one = getIndexAttr(1);
  return {memref::ReinterpretCastOp::create(*this, type, memref, zero,
                                            OpFoldResult(count), one),
          getElementTypeOrSelf(tensor)};
}

Buffer KernelBuilder::getArgument(Value tensor) { return buffers.at(tensor); }

Buffer KernelBuilder::getResult(unsigned index) {
  return buffers.at(target.results[index]);
}

Buffer KernelBuilder::allocateScratch(Type elementType, const Dim &count) {
  Value bytes = tile::AllocOp::create(
      *this, MemRefType::get(ShapedType::kDynamic, getI8Type()),
      materialize(count * getByteWidth(elementType)));
  return {memref::ViewOp::create(*this,
                                 MemRefType::get(ShapedType::kDynamic,
                                                 getStorageType(elementType)),
                                 bytes, materialize(0), materialize(count)),
          elementType};
}

Buffer KernelBuilder::viewAs(Buffer scratch, Type elementType) {
  auto view = scratch.memref.getDefiningOp<memref::ViewOp>();
  Dim bytes = toDim(view.getSizes()[0]) * getByteWidth(scratch.elementType);
  return {memref::ViewOp::create(
              *this, MemRefType::get(ShapedType::kDynamic, elementType),
              view.getSource(), view.getByteShift(),
              materialize(Dim::floorDiv(bytes, getByteWidth(elementType)))),
          elementType};
}

/// Every other element, or a run backwards, from whole vectors. The two for a
/// step of 2 overlap, so that nothing is read beyond the last lane's element.
static Value loadAndShuffle(KernelBuilder &b, Buffer buffer,
                            const Lanes &address, int64_t width) {
  auto loadAt = [&](int64_t offset) {
    return b.load(buffer, {address.base + offset, 1}, {width});
  };
  bool isReversed = address.step == -1;
  Value first = loadAt(isReversed ? 1 - width : 0);
  return b.make<vector::ShuffleOp>(
      first, isReversed ? first : loadAt(width - 1),
      llvm::map_to_vector(llvm::seq(width), [&](int64_t lane) {
        return isReversed ? width - 1 - lane : 2 * lane + (2 * lane >= width);
      }));
}

/// For a step that is 0 or 1, as along a size that may turn out to broadcast.
static Value loadOrRepeat(KernelBuilder &b, Buffer buffer, const Lanes &address,
                          LaneSet lanes) {
  auto loadFrom = [&](const Lanes &at) {
    return Values{b.toVector(b.load(buffer, at, lanes), lanes.width)};
  };
  return b.branch(
      b.isLess(0, address.step), [&] { return loadFrom({address.base, 1}); },
      [&] {
        return loadFrom(lanes.mask
                            ? Lanes(b.toVector(address.base, lanes.width))
                            : address.base);
      })[0];
}

Value KernelBuilder::load(Buffer buffer, const Lanes &address, LaneSet lanes) {
  if (address.isLinear() && !address.step.isConstant() &&
      Dim(0).isAtMost(address.step) && address.step.isAtMost(1))
    return loadOrRepeat(*this, buffer, address, lanes);
  if (address.isLinear() && !lanes.mask && lanes.width > 2 &&
      (address.step == 2 || address.step == -1))
    return loadAndShuffle(*this, buffer, address, lanes.width);

  auto loadScalar = [&](const Dim &at) {
    return make<memref::LoadOp>(buffer.memref, materialize(at));
  };
  Type stored = getElementTypeOrSelf(buffer.memref);
  auto type = VectorType::get(lanes.width, stored);
  bool isContiguous = address.isLinear() && address.step == 1;
  Value value;
  if (address.isUniform()) {
    value = loadScalar(address.base);
  } else if (isContiguous && !lanes.mask) {
    value =
        make<vector::LoadOp>(type, buffer.memref, materialize(address.base));
  } else if (isContiguous) {
    value = make<vector::MaskedLoadOp>(type, buffer.memref,
                                       materialize(address.base), lanes.mask,
                                       createSplat(stored, 0, lanes.width));
  } else if (address.isLinear() && !lanes.mask) {
    // Separate loads beat a gather instruction on most CPUs.
    Dim first = pin(address.base);
    value = make<vector::FromElementsOp>(
        type, llvm::map_to_vector(llvm::seq(lanes.width), [&](int64_t lane) {
          return loadScalar(first + address.step * lane);
        }));
  } else {
    value = make<vector::GatherOp>(
        type, buffer.memref, materialize(0), toVector(address, lanes.width),
        lanes.mask ? lanes.mask : createSplat(getI1Type(), 1, lanes.width),
        createSplat(stored, 0, lanes.width));
  }
  return fromStorage(*this, getLoc(), value, buffer.elementType);
}

Dim KernelBuilder::loadIndex(Buffer buffer, const Dim &address) {
  return toDim(
      make<arith::IndexCastOp>(getIndexType(), load(buffer, address, {})));
}

void KernelBuilder::store(Value value, Buffer buffer, const Lanes &address,
                          LaneSet lanes) {
  value = toStorage(*this, getLoc(), value);
  if (address.isUniform() && !isa<VectorType>(value.getType())) {
    memref::StoreOp::create(*this, value, buffer.memref,
                            materialize(address.base));
    return;
  }
  value = toVector(value, lanes.width);
  Value first = materialize(address.base);
  if (!address.isLinear()) {
    vector::ScatterOp::create(
        *this, Type(), buffer.memref, first, address.value,
        lanes.mask ? lanes.mask : createSplat(getI1Type(), 1, lanes.width),
        value);
  } else if (address.step == 1 && !lanes.mask) {
    vector::StoreOp::create(*this, value, buffer.memref, first);
  } else if (address.step == 1) {
    vector::MaskedStoreOp::create(*this, buffer.memref, first, lanes.mask,
                                  value);
  } else if (!lanes.mask) {
    for (int64_t lane : llvm::seq(lanes.width))
      memref::StoreOp::create(*this, make<vector::ExtractOp>(value, lane),
                              buffer.memref,
                              materialize(toDim(first) + address.step * lane));
  } else {
    vector::ScatterOp::create(*this, Type(), buffer.memref, first,
                              toVector({0, address.step}, lanes.width),
                              lanes.mask, value);
  }
}

void KernelBuilder::prefetch(Buffer buffer, const Dim &start, int64_t count) {
  constexpr unsigned kIntoSecondLevel = 2;
  for (int64_t offset = 0; offset < count; offset += buffer.getLineLength())
    memref::PrefetchOp::create(*this, buffer.memref,
                               materialize(start + offset), /*isWrite=*/false,
                               kIntoSecondLevel, /*isDataCache=*/true);
}

} // namespace kiln::codegen
