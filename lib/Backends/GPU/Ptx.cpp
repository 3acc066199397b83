// Optimises GPU kernels with LLVM, and hands the result to the NVPTX back end
// and to the emulator's recompiler.

#include "Ptx.h"
#include "KernelAttributes.h"

#include "kiln/Backends/GPU/Recompile.h"
#include "kiln/Runtime/CpuFeatures.h"
#include "kiln/Runtime/kiln.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/Analysis/LoopInfo.h"
#include "llvm/IR/Dominators.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Instructions.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

#include <mutex>

namespace kiln {

using namespace gpu;

/// PTX 8.0, of CUDA 12.0, is the first with `wgmma`; copies by TMA into a
/// block's own shared memory need 8.6, and `mma.sync` on 8-bit floats 8.4.
static StringRef getPtxFeature(const GpuTarget &target) {
  return target.hasWgmma ? "+ptx86" : target.hasFP8 ? "+ptx84" : "+ptx80";
}

/// Loops arrive unrolled. A thread's lanes become scalars, but for its loads
/// and stores; bounds on the thread and block narrow its index arithmetic; and
/// a row that a norm reads three times stays in registers.
constexpr llvm::StringLiteral kPipeline =
    "function(sroa,early-cse<memssa>,instcombine<no-verify-fixpoint>,"
    "infer-address-spaces,scalarizer,simplifycfg,correlated-propagation,"
    "instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(loop-rotate,licm),"
    "gvn<no-pre;no-load-pre>,instcombine<no-verify-fixpoint>,simplifycfg,adce)";

/// Whole warps must reach assembly such as `wgmma` together.
static void makeAssemblyConvergent(llvm::Function &function) {
  for (llvm::Instruction &instruction : llvm::instructions(function))
    if (auto *call = dyn_cast<llvm::CallInst>(&instruction);
        call && call->isInlineAsm())
      call->setConvergent();
}

/// ptxas would unroll the steps of a ring, and keep the addresses of each slot
/// in registers of their own. It gains nothing, as every step starts by
/// waiting.
static void keepRingsRolled(llvm::Function &function) {
  auto isStep = [](const llvm::Instruction &instruction) {
    const auto *call = dyn_cast<llvm::CallInst>(&instruction);
    return call && llvm::is_contained(
                       {llvm::Intrinsic::nvvm_cp_async_wait_group,
                        llvm::Intrinsic::nvvm_wgmma_commit_group_sync_aligned},
                       call->getIntrinsicID());
  };
  llvm::DominatorTree dominators(function);
  llvm::LoopInfo loops(dominators);
  for (llvm::BasicBlock &block : function)
    if (llvm::Loop *loop = loops.getLoopFor(&block);
        loop && llvm::any_of(block, isStep))
      loop->setLoopAlreadyUnrolled();
}

static void prepareKernel(llvm::Function &function) {
  makeAssemblyConvergent(function);
  keepRingsRolled(function);
}

Backend createBackend(const GpuTarget &target) {
  static std::once_flag once;
  std::call_once(once, [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
  });
  llvm::Triple triple("nvptx64-nvidia-cuda");
  std::string error;
  Machine machine(llvm::TargetRegistry::lookupTarget(triple, error)
                      ->createTargetMachine(triple, target.name,
                                            getPtxFeature(target), {}, {}));
  return {std::move(machine), kPipeline, prepareKernel};
}

//===----------------------------------------------------------------------===//
// The kernel table
//===----------------------------------------------------------------------===//

static std::vector<uint32_t> readList(ArrayRef<int64_t> list) {
  return {list.begin(), list.end()};
}

static runtime::SizeProduct readSize(Attribute size) {
  ArrayRef<int64_t> parts = cast<DenseI64ArrayAttr>(size);
  return {parts.front(), readList(parts.drop_front())};
}

static std::vector<runtime::SizeProduct> readSizes(ArrayAttr list) {
  std::vector<runtime::SizeProduct> sizes;
  if (list)
    llvm::append_range(sizes, llvm::map_range(list, readSize));
  return sizes;
}

static runtime::TensorMapRecipe readRecipe(DictionaryAttr map) {
  Type type = map.getAs<TypeAttr>("type").getValue();
  assert((type.isF16() || type.isBF16() || type.isF32()) &&
         "only tensor cores are fed by TMA");
  runtime::TensorMapRecipe recipe;
  recipe.buffer = map.getAs<IntegerAttr>("buffer").getInt();
  recipe.dtype = type.isF16() ? KILN_F16 : type.isBF16() ? KILN_BF16 : KILN_F32;
  recipe.offset = readSize(map.get("offset"));
  recipe.dims = readSizes(map.getAs<ArrayAttr>("dims"));
  recipe.strides = readSizes(map.getAs<ArrayAttr>("strides"));
  recipe.box = readList(map.getAs<DenseI64ArrayAttr>("box"));
  recipe.steps = readList(map.getAs<DenseI64ArrayAttr>("steps"));
  recipe.swizzleBytes = map.getAs<IntegerAttr>("swizzle").getInt();
  return recipe;
}

static runtime::KernelInfo describe(LLVM::LLVMFuncOp entry) {
  runtime::KernelInfo info;
  info.name = entry.getName().substr(runtime::kernelSymbolPrefix.size());
  auto threads = entry->getAttrOfType<IntegerAttr>(kThreadsAttr);
  info.threads = threads ? threads.getInt() : 1;
  if (auto bytes = entry->getAttrOfType<IntegerAttr>(kSharedBytesAttr))
    info.sharedBytes = bytes.getInt();
  info.bufferBytes =
      readSizes(entry->getAttrOfType<ArrayAttr>(kBufferBytesAttr));
  if (auto maps = entry->getAttrOfType<ArrayAttr>(kTensorMapsAttr))
    for (DictionaryAttr map : maps.getAsRange<DictionaryAttr>())
      info.tensorMaps.push_back(readRecipe(map));
  return info;
}

FailureOr<TargetCode> compileGpuKernels(ModuleOp kernels,
                                        const GpuTarget &target) {
  Backend backend = createBackend(target);
  keepSourceLines(kernels);
  if (failed(backend.load(kernels)))
    return failure();
  TargetCode::Blob emulated{{std::string(runtime::emulatorCodeKind),
                             std::string(runtime::getHostArch())},
                            ""};
  if (llvm::Error error =
          recompileForEmulator(backend.getModule()).moveInto(emulated.bytes))
    return emitError(UnknownLoc::get(kernels.getContext()),
                     "cannot compile the kernels for the emulator: ")
           << llvm::toString(std::move(error));
  TargetCode::Blob ptx{
      {std::string(runtime::ptxCodeKind), "nvptx64", target.name.str()},
      backend.emit(llvm::CodeGenFileType::AssemblyFile)};
  TargetCode code{{std::move(ptx), std::move(emulated)}};
  for (auto entry : kernels.getOps<LLVM::LLVMFuncOp>())
    code.kernels.push_back(describe(entry));
  return code;
}

} // namespace kiln
