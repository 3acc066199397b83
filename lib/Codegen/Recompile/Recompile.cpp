// Makes a host module of a GPU module, with an image for each kernel, and
// compiles it with as little work as LLVM allows.

#include "kiln/Codegen/Recompile.h"

#include "../LLVM/Link.h"
#include "Instrument.h"
#include "kiln/Target/CpuTarget.h"

#include "llvm/Analysis/TargetTransformInfo.h"
#include "llvm/IR/DebugInfo.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/IntrinsicInst.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/ReplaceConstant.h"
#include "llvm/IR/Verifier.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/Transforms/Utils/Cloning.h"
#include "llvm/Transforms/Utils/LowerMemIntrinsics.h"

#include <cstddef>

using namespace llvm;

namespace kiln {
using emulator::Services;

static bool isKernel(const Function &function) {
  return function.getCallingConv() == CallingConv::PTX_Kernel &&
         !function.isDeclaration();
}

/// Leaves kernels with no calls of other functions of the module, and with
/// loads and stores as their only accesses, as the NVPTX back end does.
static void flatten(Module &module) {
  for (Function &function : module)
    if (!function.isDeclaration() && !isKernel(function)) {
      function.removeFnAttr(Attribute::NoInline);
      function.addFnAttr(Attribute::AlwaysInline);
    }
  LoopAnalysisManager loops;
  FunctionAnalysisManager functions;
  CGSCCAnalysisManager components;
  ModuleAnalysisManager modules;
  PassBuilder builder;
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(components);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, components, modules);
  ModulePassManager passes;
  cantFail(builder.parsePassPipeline(
      passes, "always-inline,"
              "function(scalarize-masked-mem-intrin,unreachableblockelim)"));
  passes.run(module, modules);

  TargetTransformInfo anyTarget(module.getDataLayout());
  for (Function &function : module)
    for (User *user : make_early_inc_range(function.users())) {
      if (auto *copy = dyn_cast<MemCpyInst>(user))
        expandMemCpyAsLoop(copy, anyTarget);
      else if (auto *fill = dyn_cast<MemSetInst>(user))
        expandMemSetAsLoop(fill);
      else if (auto *move = dyn_cast<MemMoveInst>(user);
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
  const DataLayout &layout = kernel.getDataLayout();
  auto isInKernel = [&](Use &use) {
    auto *instruction = dyn_cast<Instruction>(use.getUser());
    return instruction && instruction->getFunction() == &kernel;
  };
  SmallVector<GlobalVariable *> fixed, dynamic;
  Align dynamicAlignment(16);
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
    Constant *pointer = ConstantExpr::getIntToPtr(
        ConstantInt::get(Type::getInt64Ty(kernel.getContext()), address),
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
  const DataLayout &layout = function.getDataLayout();
  uint64_t bytes = 0;
  for (const Instruction &instruction : instructions(function)) {
    Type *type = instruction.getType();
    if (const auto *local = dyn_cast<AllocaInst>(&instruction))
      bytes += local->getAllocationSize(layout).value_or(TypeSize::getZero()) +
               local->getAlign().value();
    else if (auto *vector = dyn_cast<FixedVectorType>(type))
      bytes += 64 * vector->getNumElements();
    else if (type->isSized())
      bytes += 32 + 8 * layout.getTypeAllocSize(type);
  }
  return bytes;
}

static GlobalVariable *addGlobal(Module &module, Constant *value) {
  return new GlobalVariable(module, value->getType(), /*isConstant=*/true,
                            GlobalValue::PrivateLinkage, value);
}

/// Both `Image` and `Site` are some pointers and then some 32-bit integers.
static Constant *getRecord(ArrayRef<Constant *> pointers,
                           ArrayRef<uint32_t> integers) {
  SmallVector<Constant *> fields(pointers);
  fields.push_back(ConstantDataArray::get(fields[0]->getContext(), integers));
  return ConstantStruct::getAnon(fields);
}

static Constant *addSiteTable(Module &module, ArrayRef<SiteRecord> records) {
  LLVMContext &context = module.getContext();
  StringMap<Constant *> texts;
  SmallVector<Constant *> rows;
  for (const auto &[site, text] : records) {
    Constant *&string = texts[text];
    if (!string)
      string = addGlobal(module, ConstantDataArray::getString(context, text));
    rows.push_back(getRecord(string, {site.kind, site.size, site.alignment,
                                      site.isShared, site.isVolatile,
                                      static_cast<uint32_t>(site.parameter)}));
  }
  return addGlobal(module, ConstantStruct::getAnon(context, rows));
}

/// Adds the image of `kernel`, which takes its name and its body.
static void addImage(Function &kernel, ArrayRef<Constant *> sharedVariables,
                     GlobalVariable &services) {
  Module &module = *kernel.getParent();
  IRBuilder<> builder(module.getContext());
  emulator::Image image = {};
  placeSharedVariables(kernel, sharedVariables, image);
  Function *host = Function::Create(
      FunctionType::get(builder.getVoidTy(),
                        {builder.getPtrTy(), builder.getPtrTy()}, false),
      GlobalValue::InternalLinkage, kernel.getName() + ".run", module);
  host->setDoesNotThrow();
  std::vector<SiteRecord> sites = instrument(kernel, *host, services);
  GlobalVariable *record = addGlobal(
      module, getRecord({host, &services, addSiteTable(module, sites)},
                        {static_cast<uint32_t>(sites.size()),
                         static_cast<uint32_t>(kernel.arg_size()),
                         static_cast<uint32_t>(boundStack(*host)),
                         image.sharedStart, image.dynamicSharedStart}));
  record->takeName(&kernel);
  record->setLinkage(GlobalValue::ExternalLinkage);
  record->setDSOLocal(false);
}

/// Defines a conversion that the back end expects of the compiler's library.
static void addConversion(GlobalVariable &services, StringRef name, Type *from,
                          Type *to, size_t service) {
  IRBuilder<> builder(services.getContext());
  Function *function = Function::Create(FunctionType::get(to, from, false),
                                        GlobalValue::ExternalLinkage, name,
                                        services.getParent());
  function->setVisibility(GlobalValue::HiddenVisibility);
  builder.SetInsertPoint(
      BasicBlock::Create(services.getContext(), "", function));
  Value *callee = builder.CreateLoad(
      builder.getPtrTy(),
      builder.CreateConstGEP1_64(builder.getInt8Ty(), &services, service));
  auto call = [&](Type *result, Value *value) {
    return builder.CreateCall(
        FunctionType::get(result, value->getType(), false), callee, value);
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
  IRBuilder<> builder(module.getContext());
  auto *type =
      ArrayType::get(builder.getPtrTy(), sizeof(Services) / sizeof(void *));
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
  StripDebugInfo(module);
  flatten(module);
  SmallVector<Constant *> shared;
  for (GlobalVariable &variable : module.globals())
    if (variable.getAddressSpace() == kSharedAddressSpace)
      shared.push_back(&variable);
  convertUsersOfConstantsToInstructions(shared);

  SmallVector<Function *> functions(make_pointer_range(module));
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
}

static std::string emitObject(TargetMachine &machine, Module &module) {
  SmallString<0> code;
  raw_svector_ostream os(code);
  legacy::PassManager passes;
  machine.addPassesToEmitFile(passes, os, nullptr, CodeGenFileType::ObjectFile);
  passes.run(module);
  return std::string(code);
}

Expected<std::string> recompileForEmulator(const Module &module) {
  initializeCpuBackEnds();
  Triple triple(cantFail(lookupCpuTarget("native")).triple);
  std::string error;
  // Most of a run's time is spent in the emulator, so optimising would not pay.
  std::unique_ptr<TargetMachine> machine(
      TargetRegistry::lookupTarget(triple, error)
          ->createTargetMachine(triple, triple.isX86() ? "x86-64" : "generic",
                                "", {}, Reloc::PIC_, std::nullopt,
                                CodeGenOptLevel::None));
  std::unique_ptr<Module> host = CloneModule(module);
  Module empty("", module.getContext());
  for (Module *each : {host.get(), &empty}) {
    each->setTargetTriple(triple);
    each->setDataLayout(machine->createDataLayout());
  }
  convertToHost(*host);
  raw_string_ostream os(error);
  if (verifyModule(*host, &os))
    return createStringError("failed to recompile for the emulator: " + error);
  return linkSharedObject(
      {emitObject(*machine, *host), emitObject(*machine, empty)});
}

} // namespace kiln
