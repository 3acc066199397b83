// Turns a kernel's memory accesses, NVVM intrinsics and inline assembly into
// calls of the emulator, and follows the registers that wgmma writes late.

#include "Instrument.h"

#include "llvm/ADT/PostOrderIterator.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/Analysis/ValueTracking.h"
#include "llvm/IR/DebugInfoMetadata.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/InstVisitor.h"
#include "llvm/IR/IntrinsicInst.h"
#include "llvm/IR/Module.h"

#include <cstddef>

namespace kiln::recompile {
using emulator::Services;
using emulator::Site;
using emulator::ThreadHeader;
using llvm::ArrayRef;
using llvm::CallInst;
using llvm::cast;
using llvm::cast_if_present;
using llvm::Constant;
using llvm::dyn_cast;
using llvm::Function;
using llvm::GlobalVariable;
using llvm::Instruction;
using llvm::isa;
using llvm::SmallVector;
using llvm::StringRef;
using llvm::Type;
using llvm::Value;

/// PTX has no wider access.
constexpr llvm::Align kMaxAlignment = llvm::Align::Constant<16>();

static const llvm::InlineAsm *getAssembly(const Value *value) {
  const auto *call = dyn_cast<CallInst>(value);
  return call ? dyn_cast<llvm::InlineAsm>(call->getCalledOperand()) : nullptr;
}

static bool isWgmma(const Value *value) {
  const llvm::InlineAsm *assembly = getAssembly(value);
  return assembly && assembly->getAsmString().contains("wgmma.mma_async");
}

static SmallVector<Type *> getResultTypes(const CallInst &call) {
  if (auto *fields = dyn_cast<llvm::StructType>(call.getType()))
    return llvm::to_vector(fields->elements());
  if (call.getType()->isVoidTy())
    return {};
  return {call.getType()};
}

/// For each argument, the result that shares its register, or -1.
static SmallVector<int> getTiedResults(const CallInst &call) {
  SmallVector<int> tied(call.arg_size(), -1);
  const llvm::InlineAsm *assembly = getAssembly(&call);
  if (!assembly)
    return tied;
  size_t results = getResultTypes(call).size();
  for (auto [index, constraint] : llvm::enumerate(assembly->ParseConstraints()))
    if (constraint.hasMatchingInput())
      tied[constraint.MatchingInput - results] = index;
  return tied;
}

static void replaceResults(CallInst &call, ArrayRef<Value *> results) {
  // Aggregates are slow to compile, so build one only if it is needed whole.
  for (llvm::User *user : llvm::make_early_inc_range(call.users()))
    if (auto *extract = dyn_cast<llvm::ExtractValueInst>(user)) {
      extract->replaceAllUsesWith(results[extract->getIndices().front()]);
      extract->eraseFromParent();
    }
  if (!call.use_empty() && call.getType()->isStructTy()) {
    llvm::IRBuilder<> builder(&call);
    Value *whole = llvm::PoisonValue::get(call.getType());
    for (auto [index, result] : llvm::enumerate(results))
      whole = builder.CreateInsertValue(whole, result, index);
    call.replaceAllUsesWith(whole);
  } else if (!call.use_empty()) {
    call.replaceAllUsesWith(results.front());
  }
  call.eraseFromParent();
}

/// Empty assembly only keeps the optimiser from moving things across it.
static void removeEmptyAssembly(Function &function) {
  SmallVector<CallInst *> calls;
  for (Instruction &instruction : instructions(function))
    if (const llvm::InlineAsm *assembly = getAssembly(&instruction);
        assembly && assembly->getAsmString().trim().empty())
      calls.push_back(cast<CallInst>(&instruction));
  for (CallInst *call : calls) {
    SmallVector<Value *> results;
    for (Type *type : getResultTypes(*call))
      results.push_back(llvm::PoisonValue::get(type));
    for (auto [argument, result] :
         llvm::zip(call->args(), getTiedResults(*call)))
      if (result >= 0)
        results[result] = argument;
    replaceResults(*call, results);
  }
}

static uint64_t countFlops(const Instruction &instruction) {
  auto *vector = dyn_cast<llvm::FixedVectorType>(instruction.getType());
  uint64_t lanes = vector ? vector->getNumElements() : 1;
  if (const auto *call = dyn_cast<llvm::IntrinsicInst>(&instruction))
    return llvm::is_contained({llvm::Intrinsic::fma, llvm::Intrinsic::fmuladd},
                              call->getIntrinsicID())
               ? 2 * lanes
               : 0;
  return isa<llvm::BinaryOperator>(instruction) &&
                 instruction.getType()->isFPOrFPVectorTy()
             ? lanes
             : 0;
}

namespace {
class Instrumenter : public llvm::InstVisitor<Instrumenter> {
public:
  Instrumenter(Function &host, GlobalVariable &services)
      : host(host), services(services), layout(host.getDataLayout()),
        builder(host.getContext()), thread(host.getArg(0)) {}

  std::vector<SiteRecord> run(Function &kernel) {
    source = kernel.getSubprogram();
    takeBody(kernel);
    removeEmptyAssembly(host);
    // Rewriting a call erases the instructions that take its result apart.
    SmallVector<llvm::WeakVH> original;
    for (Instruction &instruction :
         llvm::drop_begin(instructions(host), prologue))
      original.push_back(&instruction);
    addFlopCounts();
    followAccumulators();
    for (Value *value : original)
      if (auto *instruction = cast_if_present<Instruction>(value)) {
        builder.SetInsertPoint(instruction);
        visit(instruction);
      }
    frame->setOperand(0, builder.getInt32(frameSlots + emulator::spareSlots));
    return std::move(sites);
  }

  void visitLoadInst(llvm::LoadInst &load) {
    checkAccess(load, Site::Load, load.getType());
  }
  void visitStoreInst(llvm::StoreInst &store) {
    checkAccess(store, Site::Store, store.getValueOperand()->getType());
  }
  void visitAtomicRMWInst(llvm::AtomicRMWInst &atomic) {
    checkAccess(atomic, Site::Atomic, atomic.getType());
  }
  void visitAtomicCmpXchgInst(llvm::AtomicCmpXchgInst &atomic) {
    checkAccess(atomic, Site::Atomic, atomic.getNewValOperand()->getType());
  }
  void visitFenceInst(llvm::FenceInst &fence) {
    fence.setSyncScopeID(llvm::SyncScope::System);
  }
  void visitUnreachableInst(llvm::UnreachableInst &) { execute("trap;"); }
  void visitAddrSpaceCastInst(llvm::AddrSpaceCastInst &cast);
  void visitBinaryOperator(llvm::BinaryOperator &operation);
  void visitCallInst(CallInst &call);

private:
  void takeBody(Function &kernel);
  void noteLine();
  void addFlopCounts();
  void followAccumulators();
  template <typename Access>
  void checkAccess(Access &access, Site::Kind kind, Type *type);
  std::optional<uint64_t> getVariableSize(const Value *object) const;
  int findParameter(const Value *pointer) const;

  Value *getField(Value *base, size_t offset) {
    return builder.CreateConstGEP1_64(builder.getInt8Ty(), base, offset);
  }
  Value *getSlot(size_t index) {
    return getField(frame, index * sizeof(uint64_t));
  }
  Value *addSite(Site site, StringRef text = "") {
    noteLine();
    sites.push_back({site, text.str()});
    return builder.getInt32(sites.size() - 1);
  }
  Value *callService(size_t offset, Type *result, ArrayRef<Value *> arguments) {
    SmallVector<Value *> all{thread};
    llvm::append_range(all, arguments);
    auto types =
        llvm::map_to_vector(all, [](Value *v) { return v->getType(); });
    return builder.CreateCall(
        llvm::FunctionType::get(result, types, /*isVarArg=*/false),
        builder.CreateLoad(builder.getPtrTy(), getField(&services, offset)),
        all);
  }
  void execute(StringRef text, Site::Kind kind = Site::Assembly,
               uint32_t slots = 0, int parameter = -1) {
    frameSlots = std::max(frameSlots, slots);
    callService(
        offsetof(Services, execute), builder.getVoidTy(),
        {addSite({nullptr, kind, slots, 0, 0, 0, parameter}, text), frame});
  }

  Function &host;
  GlobalVariable &services;
  const llvm::DataLayout &layout;
  llvm::IRBuilder<> builder;
  Value *thread;
  llvm::AllocaInst *frame = nullptr;
  uint32_t frameSlots = 0;
  /// The number of instructions before the kernel's own.
  size_t prologue = 0;
  llvm::DenseMap<const Value *, int> parameters;
  std::vector<SiteRecord> sites;
  /// Null unless the kernel has lines. The latest site is on `line`.
  const llvm::DISubprogram *source = nullptr;
  std::string line;
};
} // namespace

void Instrumenter::takeBody(Function &kernel) {
  host.splice(host.end(), &kernel);
  Instruction &first = host.front().front();
  builder.SetInsertPoint(&first);
  frame = builder.CreateAlloca(builder.getInt64Ty());
  for (llvm::Argument &argument : kernel.args()) {
    Value *value = builder.CreateLoad(
        argument.getType(),
        getField(host.getArg(1), argument.getArgNo() * sizeof(uint64_t)));
    argument.replaceAllUsesWith(value);
    int number = parameters[value] = argument.getArgNo();
    if (llvm::Attribute name =
            kernel.getFnAttribute((kParameterName + llvm::Twine(number)).str());
        name.isValid())
      sites.push_back({{nullptr, Site::Name, 0, 0, 0, 0, number},
                       name.getValueAsString().str()});
  }
  prologue = std::distance(host.front().begin(), first.getIterator());
}

/// What LLVM has merged or hoisted has no line, and gets the kernel's first.
void Instrumenter::noteLine() {
  if (!source)
    return;
  const llvm::DILocation *place = builder.getCurrentDebugLocation();
  bool isKnown = place && place->getLine() != 0;
  std::string own =
      ((isKnown ? place->getFilename() : source->getFilename()) + ":" +
       llvm::Twine(isKnown ? place->getLine() : source->getLine()))
          .str();
  if (std::exchange(line, own) != own)
    sites.push_back({{nullptr, Site::Line, 0, 0, 0, 0, -1}, own});
}

void Instrumenter::addFlopCounts() {
  for (llvm::BasicBlock &block : host) {
    uint64_t flops =
        llvm::sum_of(llvm::map_range(block, countFlops), uint64_t{0});
    if (flops == 0)
      continue;
    builder.SetInsertPoint(block.getTerminator());
    Value *counter = getField(thread, offsetof(ThreadHeader, flops));
    builder.CreateStore(
        builder.CreateAdd(builder.CreateLoad(builder.getInt64Ty(), counter),
                          builder.getInt64(flops)),
        counter);
  }
}

//===----------------------------------------------------------------------===//
// Accumulators
//===----------------------------------------------------------------------===//

/// Whether `value` only gives registers another name.
static bool isRenaming(const Value *value) {
  return isa<llvm::PHINode, llvm::ExtractValueInst, llvm::InsertValueInst,
             llvm::ExtractElementInst, llvm::InsertElementInst,
             llvm::ShuffleVectorInst, llvm::BitCastInst, llvm::FreezeInst>(
      value);
}

/// In LLVM IR a wgmma gives its results at once, but on a GPU they arrive only
/// by the wait. So each value that renames them is accompanied by the number of
/// its wgmma, which is checked where anything else uses the value.
void Instrumenter::followAccumulators() {
  llvm::SetVector<Value *> results;
  for (Instruction &instruction : instructions(host))
    if (isWgmma(&instruction))
      results.insert(&instruction);
  if (results.empty())
    return;
  for (size_t i = 0; i < results.size(); ++i)
    for (llvm::User *user : results[i]->users())
      if (isRenaming(user))
        results.insert(user);

  Type *i64 = builder.getInt64Ty();
  llvm::DenseMap<Value *, Value *> numbers;
  auto getNumber = [&](Value *value) {
    return numbers.lookup_or(value, builder.getInt64(0));
  };
  for (llvm::BasicBlock *block : llvm::ReversePostOrderTraversal(&host)) {
    llvm::SmallPtrSet<Value *, 8> checked;
    for (Instruction &instruction : llvm::make_early_inc_range(*block)) {
      builder.SetInsertPoint(&instruction);
      if (isa<llvm::PHINode>(instruction)) {
        if (results.contains(&instruction))
          numbers[&instruction] = builder.CreatePHI(i64, 2);
        continue;
      }
      SmallVector<int> tied;
      if (isWgmma(&instruction))
        tied = getTiedResults(cast<CallInst>(instruction));
      Value *latest = nullptr;
      for (auto [index, operand] : llvm::enumerate(instruction.operands())) {
        Value *number = numbers.lookup(operand);
        if (!number || number == latest)
          continue;
        if (index < tied.size() && tied[index] >= 0)
          latest = number;
        else if (isRenaming(&instruction))
          latest = latest ? builder.CreateBinaryIntrinsic(llvm::Intrinsic::umax,
                                                          latest, number)
                          : number;
        else if (checked.insert(number).second)
          callService(offsetof(Services, useWgmma), builder.getVoidTy(),
                      number);
      }
      if (isWgmma(&instruction)) {
        builder.CreateStore(
            latest ? latest : builder.getInt64(0),
            getField(thread, offsetof(ThreadHeader, chainedWgmma)));
        builder.SetInsertPoint(instruction.getNextNode());
        latest = builder.CreateLoad(
            i64, getField(thread, offsetof(ThreadHeader, lastWgmma)));
      }
      if (latest)
        numbers[&instruction] = latest;
    }
  }
  for (Value *result : results)
    if (auto *phi = dyn_cast<llvm::PHINode>(result))
      for (auto [value, block] :
           llvm::zip(phi->incoming_values(), phi->blocks()))
        cast<llvm::PHINode>(numbers[phi])->addIncoming(getNumber(value), block);
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

int Instrumenter::findParameter(const Value *pointer) const {
  SmallVector<const Value *> objects;
  getUnderlyingObjects(pointer, objects, /*LI=*/nullptr, /*MaxLookup=*/0);
  return objects.size() == 1 ? parameters.lookup_or(objects.front(), -1) : -1;
}

std::optional<uint64_t>
Instrumenter::getVariableSize(const Value *object) const {
  if (const auto *local = dyn_cast<llvm::AllocaInst>(object))
    return local->getAllocationSize(layout);
  if (const auto *table = dyn_cast<GlobalVariable>(object))
    return layout.getTypeAllocSize(table->getValueType());
  return std::nullopt;
}

template <typename Access>
void Instrumenter::checkAccess(Access &access, Site::Kind kind, Type *type) {
  llvm::Use &pointer = access.getOperandUse(Access::getPointerOperandIndex());
  access.setAlignment(std::min(access.getAlign(), kMaxAlignment));
  access.setSyncScopeID(llvm::SyncScope::System);
  Value *site = addSite(
      {nullptr, kind, static_cast<uint32_t>(layout.getTypeStoreSize(type)),
       static_cast<uint32_t>(access.getAlign().value()),
       access.getPointerAddressSpace() == kSharedAddressSpace,
       access.isVolatile() || access.isAtomic(), findParameter(pointer)});
  Type *i64 = builder.getInt64Ty();
  Value *address = builder.CreatePtrToInt(pointer, i64);
  Value *object = getUnderlyingObject(pointer, /*MaxLookup=*/0);
  if (std::optional<uint64_t> size = getVariableSize(object))
    callService(
        offsetof(Services, checkOffset), builder.getVoidTy(),
        {site, builder.CreateSub(address, builder.CreatePtrToInt(object, i64)),
         builder.getInt64(*size)});
  else
    pointer = callService(offsetof(Services, access), builder.getPtrTy(),
                          {site, address});
}

void Instrumenter::visitAddrSpaceCastInst(llvm::AddrSpaceCastInst &cast) {
  bool fromShared = cast.getSrcAddressSpace() == kSharedAddressSpace;
  if (!fromShared && cast.getDestAddressSpace() != kSharedAddressSpace)
    return;
  Value *address = builder.CreateAnd(
      builder.CreatePtrToInt(cast.getPointerOperand(), builder.getInt64Ty()),
      UINT32_MAX);
  if (fromShared)
    address = builder.CreateOr(address, emulator::sharedWindow);
  cast.replaceAllUsesWith(builder.CreateIntToPtr(address, cast.getType()));
  cast.eraseFromParent();
}

//===----------------------------------------------------------------------===//
// Other instructions
//===----------------------------------------------------------------------===//

/// A division that has no result gives a GPU some value, but stops an x86.
void Instrumenter::visitBinaryOperator(llvm::BinaryOperator &operation) {
  Value *divisor = operation.getOperand(1);
  if (!operation.isIntDivRem() || isSafeToSpeculativelyExecute(&operation))
    return;
  Type *type = operation.getType();
  Value *traps = builder.CreateIsNull(divisor);
  if (llvm::is_contained({Instruction::SDiv, Instruction::SRem},
                         operation.getOpcode())) {
    Constant *least = llvm::ConstantInt::get(
        type, llvm::APInt::getSignedMinValue(type->getScalarSizeInBits()));
    traps = builder.CreateOr(
        traps,
        builder.CreateAnd(
            builder.CreateICmpEQ(operation.getOperand(0), least),
            builder.CreateICmpEQ(divisor, Constant::getAllOnesValue(type))));
  }
  operation.setOperand(
      1, builder.CreateSelect(traps, llvm::ConstantInt::get(type, 1), divisor));
}

void Instrumenter::visitCallInst(CallInst &call) {
  llvm::Intrinsic::ID intrinsic = call.getIntrinsicID();
  if (intrinsic == llvm::Intrinsic::fmuladd)
    return call.setCalledFunction(llvm::Intrinsic::getOrInsertDeclaration(
        host.getParent(), llvm::Intrinsic::fma, call.getType()));
  if (intrinsic && intrinsic != llvm::Intrinsic::trap &&
      !llvm::Intrinsic::isTargetIntrinsic(intrinsic))
    return;

  SmallVector<Type *> resultTypes = getResultTypes(call);
  uint32_t slots = resultTypes.size();
  int parameter = -1;
  for (auto [use, result] : llvm::zip(call.args(), getTiedResults(call))) {
    Value *value = use;
    if (value->getType()->isIntegerTy())
      value = builder.CreateZExtOrTrunc(value, builder.getInt64Ty());
    else if (value->getType()->isPointerTy() && parameter < 0)
      parameter = findParameter(value);
    builder.CreateAlignedStore(value, getSlot(result < 0 ? slots : result),
                               llvm::Align::Of<uint64_t>());
    ++slots;
  }
  if (const llvm::InlineAsm *assembly = getAssembly(&call))
    execute(assembly->getAsmString(), Site::Assembly, slots, parameter);
  else
    execute(call.getCalledOperand()->getName(), Site::Call, slots, parameter);

  SmallVector<Value *> results;
  for (auto [index, resultType] : llvm::enumerate(resultTypes))
    results.push_back(builder.CreateAlignedLoad(resultType, getSlot(index),
                                                llvm::Align::Of<uint64_t>()));
  replaceResults(call, results);
}

std::vector<SiteRecord> instrument(Function &kernel, Function &host,
                                   GlobalVariable &services) {
  return Instrumenter(host, services).run(kernel);
}

} // namespace kiln::recompile
