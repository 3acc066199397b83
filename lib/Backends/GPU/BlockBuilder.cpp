// Aligned accesses, shared memory and the exchange of values between threads.

#include "BlockBuilder.h"
#include "KernelAttributes.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln::gpu {

BlockBuilder::BlockBuilder(KernelAnalysis &analysis, const BufferKernel &kernel,
                           const GpuTarget &gpu)
    : KernelBuilder(analysis, kernel, GpuTarget::kAccessBytes), gpu(gpu),
      thread(toDim(make<mlir::gpu::ThreadIdOp>(mlir::gpu::Dimension::x))) {}

void BlockBuilder::hoist(ArrayRef<Dim> needs, function_ref<void()> build) {
  InsertionGuard guard(*this);
  for (Operation *op = getBlock()->getParentOp(); op != target.function;
       op = op->getParentOp()) {
    bool isInvariant = isa<LoopLikeOpInterface>(op);
    for (const Dim &index : needs)
      index.substitute([&](DimSymbol symbol) {
        isInvariant &=
            !op->isAncestor(symbol.value.getParentBlock()->getParentOp());
        return 1;
      });
    if (isInvariant)
      setInsertionPoint(op);
  }
  build();
}

//===----------------------------------------------------------------------===//
// Global memory
//===----------------------------------------------------------------------===//

Values BlockBuilder::accessLanes(Buffer buffer, const Lanes &address,
                                 LaneSet lanes,
                                 function_ref<Values(llvm::Align)> whole,
                                 function_ref<Values()> apart) {
  if (!address.isLinear() || address.step != 1 || lanes.width == 1 ||
      !llvm::isPowerOf2_64(lanes.width))
    return apart();
  int64_t run = std::min(lanes.width, getVectorWidth(buffer.elementType));
  Value isWhole = isLess(
      isMultiple(address.base, run) ? 0 : divide(address.base, run).second, 1);
  for (int64_t lane : llvm::seq(lanes.mask ? lanes.width : 0))
    isWhole =
        make<arith::AndIOp>(isWhole, make<vector::ExtractOp>(lanes.mask, lane));
  llvm::Align alignment(run * getByteWidth(buffer.elementType));
  return branch(isWhole, [&] { return whole(alignment); }, apart);
}

void BlockBuilder::forEachLane(
    const Lanes &address, LaneSet lanes,
    function_ref<void(int64_t, const Dim &, Value)> body) {
  Dim first = pin(address.base);
  for (int64_t lane : llvm::seq(lanes.width))
    body(lane,
         address.isLinear()
             ? first + address.step * lane
             : toDim(make<vector::ExtractOp>(address.value, lane)),
         lanes.mask ? make<vector::ExtractOp>(lanes.mask, lane)
                    : make<arith::ConstantOp>(getBoolAttr(true)));
}

Value BlockBuilder::load(Buffer buffer, const Lanes &address, LaneSet lanes) {
  if (address.isUniform())
    return KernelBuilder::load(buffer, address, lanes);
  Type stored = getElementTypeOrSelf(buffer.memref);
  auto type = VectorType::get(lanes.width, stored);
  auto whole = [&](llvm::Align alignment) {
    return Values{make<vector::LoadOp>(type, buffer.memref,
                                       materialize(address.base),
                                       /*nontemporal=*/false, alignment)};
  };
  auto apart = [&] {
    Values elements;
    forEachLane(address, lanes, [&](int64_t, const Dim &at, Value isOn) {
      elements.append(branch(
          isOn,
          [&] {
            return Values{make<memref::LoadOp>(buffer.memref, materialize(at))};
          },
          [&] {
            return Values{make<arith::ConstantOp>(getZeroAttr(stored))};
          }));
    });
    return Values{make<vector::FromElementsOp>(type, elements)};
  };
  return fromStorage(*this, getLoc(),
                     accessLanes(buffer, address, lanes, whole, apart)[0],
                     buffer.elementType);
}

void BlockBuilder::store(Value value, Buffer buffer, const Lanes &address,
                         LaneSet lanes) {
  if (address.isUniform() && !isa<VectorType>(value.getType()))
    return KernelBuilder::store(value, buffer, address, lanes);
  value = toVector(toStorage(*this, getLoc(), value), lanes.width);
  auto whole = [&](llvm::Align alignment) {
    vector::StoreOp::create(*this, value, buffer.memref,
                            materialize(address.base), /*nontemporal=*/false,
                            alignment);
    return Values();
  };
  auto apart = [&] {
    forEachLane(address, lanes, [&](int64_t lane, const Dim &at, Value isOn) {
      when(isOn, [&] {
        memref::StoreOp::create(*this, make<vector::ExtractOp>(value, lane),
                                buffer.memref, materialize(at));
      });
    });
    return Values();
  };
  accessLanes(buffer, address, lanes, whole, apart);
}

/// The cast cancels with the lowering of the memref. An address that went
/// through an integer would hide from LLVM which buffer it points into.
Value BlockBuilder::getGlobalPointer(Buffer buffer) {
  Type pointer = getType<LLVM::LLVMPointerType>(), integer = getI64Type();
  Type sizes = LLVM::LLVMArrayType::get(integer, 1);
  Type descriptor = LLVM::LLVMStructType::getLiteral(
      getContext(), {pointer, pointer, integer, sizes, sizes});
  Value fields =
      UnrealizedConversionCastOp::create(*this, descriptor, buffer.memref)
          .getResult(0);
  return make<LLVM::AddrSpaceCastOp>(
      getType<LLVM::LLVMPointerType>(kGlobalSpace),
      make<LLVM::ExtractValueOp>(fields, ArrayRef<int64_t>{1}));
}

Value BlockBuilder::addTensorMap(TensorMap map) {
  func::FuncOp function = target.function;
  // The maps are the last parameters.
  if (const auto *same = llvm::find(tensorMaps, map); same != tensorMaps.end())
    return function.getArguments().end()[same - tensorMaps.end()];
  tensorMaps.push_back(std::move(map));
  (void)function.insertArgument(function.getNumArguments(),
                                getType<LLVM::LLVMPointerType>(), {}, getLoc());
  return function.getArguments().back();
}

//===----------------------------------------------------------------------===//
// Between threads
//===----------------------------------------------------------------------===//

Value BlockBuilder::getSharedMemory() {
  auto kernels = target.function->getParentOfType<ModuleOp>();
  if (!kernels.lookupSymbol(kSharedMemory)) {
    InsertionGuard guard(*this);
    setInsertionPointToStart(kernels.getBody());
    LLVM::GlobalOp::create(*this, LLVM::LLVMArrayType::get(getI8Type(), 0),
                           /*isConstant=*/false, LLVM::Linkage::External,
                           kSharedMemory, Attribute(), kSharedAlignment,
                           kSharedSpace);
  }
  return LLVM::AddressOfOp::create(
      *this, getType<LLVM::LLVMPointerType>(kSharedSpace), kSharedMemory);
}

void BlockBuilder::barrier() { mlir::gpu::BarrierOp::create(*this); }

Value BlockBuilder::shuffle(Value value, int64_t mask) {
  Type type = value.getType();
  auto shuffleAs = [&](Value other) { return shuffle(other, mask); };
  if (auto vector = dyn_cast<VectorType>(type))
    return make<vector::FromElementsOp>(
        vector, llvm::map_to_vector(
                    llvm::seq(vector.getNumElements()), [&](int64_t lane) {
                      return shuffleAs(make<vector::ExtractOp>(value, lane));
                    }));

  // The instruction moves 32 bits.
  unsigned bits = type.getIntOrFloatBitWidth();
  if (bits != 32 && isa<FloatType>(type))
    return make<arith::BitcastOp>(
        type, shuffleAs(make<arith::BitcastOp>(getIntegerType(bits), value)));
  if (bits < 32)
    return make<arith::TruncIOp>(
        type, shuffleAs(make<arith::ExtUIOp>(getI32Type(), value)));
  if (bits > 32) {
    Value halves = make<vector::BitCastOp>(VectorType::get(2, getI32Type()),
                                           toVector(value, 1));
    return make<vector::ExtractOp>(
        make<vector::BitCastOp>(VectorType::get(1, type), shuffleAs(halves)),
        0);
  }
  return mlir::gpu::ShuffleOp::create(*this, value, mask, gpu.warpLanes,
                                      mlir::gpu::ShuffleMode::XOR)
      .getShuffleResult();
}

Value BlockBuilder::reduceThreads(Value value, int64_t mask, Combiner combine) {
  for (int64_t distance = 1; distance < gpu.warpLanes; distance *= 2)
    if (mask & distance)
      value = combine(value, shuffle(value, distance));
  return value;
}

} // namespace kiln::gpu
