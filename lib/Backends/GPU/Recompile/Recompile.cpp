// Makes a host module of a GPU module, with an image for each kernel, and
// compiles it with as little work as LLVM allows.

#include "kiln/Backends/GPU/Recompile.h"

#include "Instrument.h"
#include "kiln/Backends/LLVM/Backend.h"
#include "kiln/Runtime/CpuFeatures.h"

#include "llvm/Analysis/TargetTransformInfo.h"
#include "llvm/IR/DebugInfo.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/IntrinsicInst.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/ReplaceConstant.h"
#include "llvm/IR/Verifier.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/Transforms/Utils/Cloning.h"
#include "llvm/Transforms/Utils/LowerMemIntrinsics.h"

#include <cstddef>

namespace kiln::recompile {
using emulator::Services;
using llvm::ArrayRef;
using llvm::cast;
using llvm::Constant;
using llvm::dyn_cast;
using llvm::Function;
using llvm::GlobalVariable;
using llvm::Instruction;
using llvm::Module;
using llvm::SmallVector;
using llvm::StringRef;
using llvm::Type;
using llvm::Value;

static bool isKernel(const Function &function) {
  return function.getCallingConv() == llvm::CallingConv::PTX_Kernel &&
         !function.isDeclaration();
}

/// Leaves kernels with no calls of other functions of the module, and with
/// loads and stores as their only accesses, as the NVPTX back end does.
static void flatten(Module &module) {
  for (Function &function : module)
    if (!function.isDeclaration() && !isKernel(function)) {
      function.removeFnAttr(llvm::Attribute::NoInline);
      function.addFnAttr(llvm::Attribute::AlwaysInline);
    }
  runLLVMPasses(module,
                "always-inline,"
                "function(scalarize-masked-mem-intrin,unreachableblockelim)",
                /*machine=*/nullptr);

  llvm::TargetTransformInfo anyTarget(module.getDataLayout());
  for (Function &function : module)
    for (llvm::User *user : llvm::make_early_inc_range(function.users())) {
      if (auto *copy = dyn_cast<llvm::MemCpyInst>(user))
        expandMemCpyAsLoop(copy, anyTarget);
      else if (auto *fill = dyn_cast<llvm::MemSetInst>(user))
        expandMemSetAsLoop(fill);
      else if (auto *move = dyn_cast<llvm::MemMoveInst>(user);
               !move || !expandMemMoveAsLoop(move, anyTarget))
        continue;
      cast<Instruction>(user)->eraseFromParent();
    }
}

/// Gives addresses to the shared variables that `kernel` uses. The first has
/// the alignment that it declares and no more, so that a kernel which needs
/// more is caught.
static void placeSharedVariables(Function &kernel,
                                 ArrayRef<Constant *> variables,
                                 emulator::Image &image) {
  const llvm::DataLayout &layout = kernel.getDataLayout();
  auto isInKernel = [&](llvm::Use &use) {
    auto *instruction = dyn_cast<Instruction>(use.getUser());
    return instruction && instruction->getFunction() == &kernel;
  };
  SmallVector<GlobalVariable *> fixed, dynamic;
  llvm::Align dynamicAlignment(16);
  for (Constant *constant : variables) {
    auto *variable = cast<GlobalVariable>(constant);
    if (none_of(variable->uses(), isInKernel))
      continue;
    bool isDynamic = variable->isDeclaration() ||
                     layout.getTypeAllocSize(variable->getValueType()) == 0;
    (isDynamic ? dynamic : fixed).push_back(variable);
    if (isDynamic)
      dynamicAlignment =
          std::max(dynamicAlignment, variable->getAlign().valueOrOne());
  }
  auto place = [&](GlobalVariable *variable, uint64_t address) {
    Constant *pointer = llvm::ConstantExpr::getIntToPtr(
        llvm::ConstantInt::get(Type::getInt64Ty(kernel.getContext()), address),
        variable->getType());
    variable->replaceUsesWithIf(pointer, isInKernel);
  };
  uint64_t end = 16;
  for (GlobalVariable *variable : fixed) {
    end = alignTo(end, layout.getValueOrABITypeAlignment(
                           variable->getAlign(), variable->getValueType()));
    if (variable == fixed.front())
      image.sharedStart = end;
    place(variable, end);
    end += layout.getTypeAllocSize(variable->getValueType());
  }
  if (!dynamic.empty())
    end = alignTo(end, dynamicAlignment);
  for (GlobalVariable *variable : dynamic)
    place(variable, end);
  image.dynamicSharedStart = end;
  if (fixed.empty())
    image.sharedStart = end;
}

/// As if every value were spilled, with the widest elements.
static uint64_t boundStack(const Function &function) {
  const llvm::DataLayout &layout = function.getDataLayout();
  uint64_t bytes = 0;
  for (const Instruction &instruction : instructions(function)) {
    Type *type = instruction.getType();
    if (const auto *local = dyn_cast<llvm::AllocaInst>(&instruction))
      bytes +=
          local->getAllocationSize(layout).value_or(llvm::TypeSize::getZero()) +
          local->getAlign().value();
    else if (auto *vector = dyn_cast<llvm::FixedVectorType>(type))
      bytes += 64 * vector->getNumElements();
    else if (type->isSized())
      bytes += 32 + 8 * layout.getTypeAllocSize(type);
  }
  return bytes;
}

static GlobalVariable *addGlobal(Module &module, Constant *value) {
  return new GlobalVariable(module, value->getType(), /*isConstant=*/true,
                            llvm::GlobalValue::PrivateLinkage, value);
}

/// Both `Image` and `Site` are some pointers and then some 32-bit integers.
static Constant *getRecord(ArrayRef<Constant *> pointers,
                           ArrayRef<uint32_t> integers) {
  SmallVector<Constant *> fields(pointers);
  fields.push_back(
      llvm::ConstantDataArray::get(fields[0]->getContext(), integers));
  return llvm::ConstantStruct::getAnon(fields);
}

static Constant *addSiteTable(Module &module, ArrayRef<SiteRecord> records) {
  llvm::LLVMContext &context = module.getContext();
  llvm::StringMap<Constant *> texts;
  SmallVector<Constant *> rows;
  for (const auto &[site, text] : records) {
    Constant *&string = texts[text];
    if (!string)
      string =
          addGlobal(module, llvm::ConstantDataArray::getString(context, text));
    rows.push_back(getRecord(string, {site.kind, site.size, site.alignment,
                                      site.isShared, site.isVolatile,
                                      static_cast<uint32_t>(site.parameter)}));
  }
  return addGlobal(module, llvm::ConstantStruct::getAnon(context, rows));
}

/// Adds the image of `kernel`, which takes its name and its body.
static void addImage(Function &kernel, ArrayRef<Constant *> sharedVariables,
                     GlobalVariable &services) {
  Module &module = *kernel.getParent();
  llvm::IRBuilder<> builder(module.getContext());
  emulator::Image image = {};
  placeSharedVariables(kernel, sharedVariables, image);
  Function *host = Function::Create(
      llvm::FunctionType::get(builder.getVoidTy(),
                              {builder.getPtrTy(), builder.getPtrTy()}, false),
      llvm::GlobalValue::InternalLinkage, kernel.getName() + ".run", module);
  host->setDoesNotThrow();
  std::vector<SiteRecord> sites = instrument(kernel, *host, services);
  GlobalVariable *record = addGlobal(
      module, getRecord({host, &services, addSiteTable(module, sites)},
                        {static_cast<uint32_t>(sites.size()),
                         static_cast<uint32_t>(kernel.arg_size()),
                         static_cast<uint32_t>(boundStack(*host)),
                         image.sharedStart, image.dynamicSharedStart}));
  record->takeName(&kernel);
  record->setLinkage(llvm::GlobalValue::ExternalLinkage);
  record->setDSOLocal(false);
}

/// Defines a conversion that the back end expects of the compiler's library.
static void addConversion(GlobalVariable &services, StringRef name, Type *from,
                          Type *to, size_t service) {
  llvm::IRBuilder<> builder(services.getContext());
  Function *function = Function::Create(
      llvm::FunctionType::get(to, from, false),
      llvm::GlobalValue::ExternalLinkage, name, services.getParent());
  function->setVisibility(llvm::GlobalValue::HiddenVisibility);
  builder.SetInsertPoint(
      llvm::BasicBlock::Create(services.getContext(), "", function));
  Value *callee = builder.CreateLoad(
      builder.getPtrTy(),
      builder.CreateConstGEP1_64(builder.getInt8Ty(), &services, service));
  auto call = [&](Type *result, Value *value) {
    return builder.CreateCall(
        llvm::FunctionType::get(result, value->getType(), false), callee,
        value);
  };
  Type *i16 = builder.getInt16Ty(), *i32 = builder.getInt32Ty();
  Value *value = function->getArg(0);
  if (from->is16bitFPTy()) {
    value = builder.CreateZExt(builder.CreateBitCast(value, i16), i32);
    value = builder.CreateFPExt(call(builder.getFloatTy(), value), to);
  } else {
    value = call(i32, builder.CreateFPExt(value, builder.getDoubleTy()));
    value = builder.CreateBitCast(builder.CreateTrunc(value, i16), to);
  }
  builder.CreateRet(value);
}

static GlobalVariable &addServices(Module &module) {
  llvm::IRBuilder<> builder(module.getContext());
  auto *type = llvm::ArrayType::get(builder.getPtrTy(),
                                    sizeof(Services) / sizeof(void *));
  GlobalVariable &services = *addGlobal(module, Constant::getNullValue(type));
  services.setConstant(false);
  Type *f16 = builder.getHalfTy(), *bf16 = builder.getBFloatTy();
  for (auto [wide, code] : {std::pair(builder.getFloatTy(), "sf"),
                            std::pair(builder.getDoubleTy(), "df")}) {
    std::string mode = code;
    addConversion(services, "__extendhf" + mode + "2", f16, wide,
                  offsetof(Services, extendHalf));
    addConversion(services, "__trunc" + mode + "hf2", wide, f16,
                  offsetof(Services, roundToHalf));
    addConversion(services, "__trunc" + mode + "bf2", wide, bf16,
                  offsetof(Services, roundToBFloat));
  }
  return services;
}

static void convertToHost(Module &module) {
  flatten(module);
  SmallVector<Constant *> shared;
  for (GlobalVariable &variable : module.globals())
    if (variable.getAddressSpace() == kSharedAddressSpace)
      shared.push_back(&variable);
  convertUsersOfConstantsToInstructions(shared);

  SmallVector<Function *> functions(llvm::make_pointer_range(module));
  GlobalVariable &services = addServices(module);
  for (Function *function : functions)
    if (isKernel(*function))
      addImage(*function, shared, services);
    else if (!function->isDeclaration())
      function->deleteBody();
  for (Function *function : functions)
    if (function->use_empty())
      function->eraseFromParent();
  for (Constant *variable : shared)
    if (variable->use_empty())
      cast<GlobalVariable>(variable)->eraseFromParent();
  StripDebugInfo(module);
}

} // namespace kiln::recompile

llvm::Expected<std::string>
kiln::recompileForEmulator(const llvm::Module &module) {
  // Most of a run's time is spent in the emulator, so optimising would not pay.
  Machine machine =
      createCpuMachine(getCpuTriple(runtime::getHostArch()),
                       /*features=*/"", {}, llvm::CodeGenOptLevel::None);
  std::unique_ptr<llvm::Module> host = CloneModule(module);
  llvm::Module empty("", module.getContext());
  setTarget(*host, *machine);
  setTarget(empty, *machine);
  recompile::convertToHost(*host);
  std::string error;
  llvm::raw_string_ostream os(error);
  if (verifyModule(*host, &os))
    return llvm::createStringError("failed to recompile for the emulator: " +
                                   error);
  auto emit = [&](llvm::Module &each) {
    return emitCode(each, *machine, llvm::CodeGenFileType::ObjectFile);
  };
  return linkSharedObject({emit(*host), emit(empty)});
}
