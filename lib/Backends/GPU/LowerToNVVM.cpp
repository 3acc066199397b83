// Puts each kernel on buffers behind the GPU's kernel ABI, lowers it to the
// LLVM and NVVM dialects, and checks that nothing is left over.

#include "KernelAttributes.h"
#include "kiln/Backends/LLVM/Lowering.h"

#include "kiln/Backends/GPU/GpuTarget.h"
#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Runtime/Format.h"

#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Conversion/NVVMToLLVM/NVVMToLLVM.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Dialect/Vector/Transforms/VectorRewritePatterns.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "llvm/ADT/StringExtras.h"

namespace kiln {
#define GEN_PASS_DEF_LOWERTONVVMPASS
#define GEN_PASS_DEF_VERIFYNVVMPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using namespace gpu;
using LLVM::LLVMDialect;
using NVVM::NVVMDialect;

void registerGpuDialects(DialectRegistry &registry) {
  registry.insert<block::BlockDialect, mlir::gpu::GPUDialect, NVVMDialect>();
  registerNVVMDialectTranslation(registry);
}

static int64_t getCount(Operation *kernel, StringRef name, int64_t otherwise) {
  auto count = kernel->getAttrOfType<IntegerAttr>(name);
  return count ? count.getInt() : otherwise;
}

static size_t countTensorMaps(func::FuncOp kernel) {
  auto maps = kernel->getAttrOfType<ArrayAttr>(kTensorMapsAttr);
  return maps ? maps.size() : 0;
}

namespace {
/// Replaces a kernel by an entry whose parameters are its buffers, its sizes,
/// the scratch and its tensor maps.
class EntryBuilder {
public:
  EntryBuilder(func::FuncOp kernel, const LLVMTypeConverter &converter)
      : kernel(kernel), converter(converter), b(kernel.getLoc(), kernel),
        global(b.getType<LLVM::LLVMPointerType>(kGlobalSpace)),
        generic(b.getType<LLVM::LLVMPointerType>()),
        tensorMaps(countTensorMaps(kernel)),
        operands(kernel.getNumArguments() - tensorMaps - 2) {}

  void run() {
    LLVM::LLVMFuncOp entry = createEntry();
    Block *block = entry.addEntryBlock(b);
    b.setInsertionPointToStart(block);
    SmallVector<Value> arguments = unpack(entry);
    for (auto [argument, value] :
         llvm::zip_equal(kernel.getArguments(), arguments))
      argument.replaceAllUsesWith(value);
    block->getOperations().splice(block->end(), kernel.front().getOperations());
    entry.getBlocks().splice(entry.end(), kernel.getBlocks(),
                             std::next(kernel.begin()), kernel.end());
    kernel.erase();
  }

private:
  LLVM::LLVMFuncOp createEntry() {
    SmallVector<Attribute> bufferBytes;
    int64_t sizes = 0;
    for (Type type : kernel.getArgumentTypes().take_front(operands)) {
      auto buffer = dyn_cast<MemRefType>(type);
      if (!buffer) {
        ++sizes;
        continue;
      }
      SmallVector<int64_t> bytes{getByteWidth(buffer.getElementType())};
      for (int64_t size : buffer.getShape())
        if (ShapedType::isStatic(size))
          bytes[0] *= size;
        else
          bytes.push_back(sizes++);
      bufferBytes.push_back(b.getDenseI64ArrayAttr(bytes));
    }
    buffers = bufferBytes.size();
    SmallVector<Type> types(buffers, global);
    types.append(sizes, b.getI64Type());
    types.push_back(global);
    types.append(tensorMaps, generic);

    auto entry = LLVM::LLVMFuncOp::create(
        b, (StringRef(runtime::kernelSymbolPrefix) + kernel.getName()).str(),
        LLVM::LLVMFunctionType::get(b.getType<LLVM::LLVMVoidType>(), types));
    entry.setNoUnwind(true);
    entry.setConvergent(true);
    for (StringRef name : {kThreadsAttr, kSharedBytesAttr, kTensorMapsAttr})
      if (Attribute value = kernel->getAttr(name))
        entry->setAttr(name, value);
    entry->setAttr(kBufferBytesAttr, b.getArrayAttr(bufferBytes));
    entry->setAttr(NVVMDialect::getKernelFuncAttrName(), b.getUnitAttr());
    auto threads = static_cast<int32_t>(getCount(kernel, kThreadsAttr, 1));
    entry->setAttr(NVVMDialect::getMaxntidAttrName(),
                   b.getDenseI32ArrayAttr({threads, 1, 1}));
    // Or ptxas would spill a tile's registers to make room for one more block.
    if (kernel->hasAttr(kSharedBytesAttr))
      entry->setAttr(NVVMDialect::getMinctasmAttrName(),
                     b.getI32IntegerAttr(1));
    kernel.walk([&](mlir::gpu::ThreadIdOp id) {
      id.setUpperBoundAttr(b.getIndexAttr(threads));
    });
    return entry;
  }

  /// The kernel's arguments, from the entry's parameters.
  SmallVector<Value> unpack(LLVM::LLVMFuncOp entry) {
    unsigned nextBuffer = 0, next = buffers;
    auto getNext = [&]() -> Value { return entry.getArgument(next++); };
    auto mark = [&](unsigned index, StringRef name, Attribute value = {}) {
      entry.setArgAttr(index, name, value ? value : b.getUnitAttr());
    };
    auto getBuffer = [&](unsigned index, Type type,
                         function_ref<Value()> getNextSize) {
      mark(index, LLVMDialect::getAlignAttrName(),
           b.getI64IntegerAttr(GpuTarget::kAccessBytes));
      Value address =
          LLVM::AddrSpaceCastOp::create(b, generic, entry.getArgument(index));
      return packBuffer(b, converter, cast<MemRefType>(type), address,
                        getNextSize);
    };

    SmallVector<Value> arguments;
    for (unsigned i : llvm::seq(operands + 1)) {
      Type type = kernel.getArgumentTypes()[i];
      // Only what no thread writes may be `noalias`: LLVM takes that to mean
      // that a barrier cannot change it.
      if (kernel.getArgAttr(i, LLVMDialect::getReadonlyAttrName())) {
        mark(nextBuffer, LLVMDialect::getReadonlyAttrName());
        mark(nextBuffer, LLVMDialect::getNoAliasAttrName());
      }
      if (i < operands && !type.isIndex())
        entry.getArgument(nextBuffer).setLoc(kernel.getArgument(i).getLoc());
      Value lowered = i == operands    ? getBuffer(next++, type, nullptr)
                      : type.isIndex() ? getNext()
                                       : getBuffer(nextBuffer++, type, getNext);
      arguments.push_back(
          UnrealizedConversionCastOp::create(b, type, lowered).getResult(0));
    }
    // A known bound lets LLVM divide in 32 bits.
    int64_t blocks = getCount(kernel, kBlocksAttr, INT32_MAX);
    arguments.push_back(mlir::gpu::BlockIdOp::create(
        b, mlir::gpu::Dimension::x,
        b.getIndexAttr(std::clamp<int64_t>(blocks, 1, INT32_MAX))));

    constexpr int64_t kMapBytes = 128, kMapAlignment = 64;
    while (next < entry.getNumArguments()) {
      mark(next, LLVMDialect::getByValAttrName(),
           TypeAttr::get(LLVM::LLVMArrayType::get(b.getI8Type(), kMapBytes)));
      mark(next, LLVMDialect::getAlignAttrName(),
           b.getI64IntegerAttr(kMapAlignment));
      mark(next, NVVMDialect::getGridConstantAttrName());
      arguments.push_back(getNext());
    }
    return arguments;
  }

  func::FuncOp kernel;
  const LLVMTypeConverter &converter;
  ImplicitLocOpBuilder b;
  Type global, generic;
  /// The kernel's arguments after the task and before the scratch.
  unsigned tensorMaps, operands;
  unsigned buffers = 0;
};

struct LowerToNVVMPass : impl::LowerToNVVMPassBase<LowerToNVVMPass> {
  void runOnOperation() override {
    auto kernels = getOperation().lookupSymbol<ModuleOp>(kKernelsModule);
    if (!kernels)
      return;
    LLVMTypeConverter converter(&getContext());
    for (func::FuncOp kernel : getKernels(getOperation())) {
      if (failed(verifyKernel(kernel, countTensorMaps(kernel))))
        return signalPassFailure();
      EntryBuilder(kernel, converter).run();
    }

    RewritePatternSet patterns(&getContext());
    vector::populateVectorMaskMaterializationPatterns(
        patterns, /*force32BitVectorIndices=*/false);
    // These would call libdevice even for what is one instruction.
    populateGpuToNVVMConversionPatterns(converter, patterns, /*benefit=*/0);
    populateNVVMToLLVMConversionPatterns(patterns);
    ConversionTarget target(getContext());
    target.addDynamicallyLegalDialect<NVVMDialect>([](Operation *op) {
      auto assembly = dyn_cast<NVVM::BasicPtxBuilderInterface>(op);
      return !assembly || assembly.hasIntrinsic();
    });
    if (failed(convertToLLVM(kernels, converter, std::move(patterns), target)))
      signalPassFailure();
  }
};
} // namespace

/// Whether NVPTX would call a library for `op`, or compute it only roughly.
static bool needsLibrary(Operation *op) {
  using namespace LLVM;
  return isa<ACosOp, ASinOp, ATan2Op, ATanOp, CosOp, CoshOp, Exp10Op, Exp2Op,
             ExpOp, FRemOp, Log10Op, Log2Op, LogOp, PowIOp, PowOp, SinOp,
             SincosOp, SinhOp, TanOp, TanhOp>(op);
}

static LogicalResult verifyEntry(LLVM::LLVMFuncOp entry,
                                 const GpuTarget &target) {
  StringRef name = entry.getName();
  if (entry.isExternal())
    return emitError(entry.getLoc(), "a kernel needs the external symbol '")
           << name << "', but GPU code is linked with no library";
  name.consume_front(runtime::kernelSymbolPrefix);
  auto refuse = [&](Location loc) {
    return emitError(loc, "kernel '") << name << "' ";
  };
  if (!llvm::all_of(name, [](char c) { return llvm::isAlnum(c) || c == '_'; }))
    return refuse(entry.getLoc())
           << "needs a name of letters, digits and underscores";
  if (int64_t threads = getCount(entry, kThreadsAttr, 1);
      threads < 1 || threads > GpuTarget::kMaxBlockThreads)
    return refuse(entry.getLoc())
           << "has blocks of " << threads << " threads; they must have 1 to "
           << GpuTarget::kMaxBlockThreads;
  if (int64_t bytes = getCount(entry, kSharedBytesAttr, 0);
      bytes > target.sharedBytes)
    return refuse(entry.getLoc())
           << "needs " << bytes << " bytes of shared memory, but "
           << target.name << " has " << target.sharedBytes;
  WalkResult walk = entry.walk([&](Operation *op) -> WalkResult {
    if (isa_and_present<LLVMDialect, NVVMDialect>(op->getDialect()) &&
        !needsLibrary(op))
      return WalkResult::advance();
    return refuse(op->getLoc())
           << "uses " << op->getName() << ", which cannot run on a GPU";
  });
  return failure(walk.wasInterrupted());
}

namespace {
struct VerifyNVVMPass : impl::VerifyNVVMPassBase<VerifyNVVMPass> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    FailureOr<GpuTarget> target = getGpuTarget(getOperation());
    if (failed(target))
      return signalPassFailure();
    auto kernels = getOperation().lookupSymbol<ModuleOp>(kKernelsModule);
    if (!kernels)
      return;
    for (Operation &op : kernels.getOps()) {
      if (auto entry = dyn_cast<LLVM::LLVMFuncOp>(op)) {
        if (failed(verifyEntry(entry, *target)))
          signalPassFailure();
      } else if (!isa<LLVM::GlobalOp>(op)) {
        emitError(op.getLoc()) << op.getName() << " was left unlowered";
        signalPassFailure();
      }
    }
  }
};
} // namespace

} // namespace kiln
