// Checks kernels on buffers, puts each behind the kernel ABI, and lowers it to
// the LLVM dialect.

#include "Arithmetic.h"
#include "kiln/Backends/LLVM/Lowering.h"
#include "kiln/Backends/LLVM/Parallel.h"

#include "kiln/Backends/LLVM/Passes.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/InternalErrors.h"
#include "kiln/Dialect/Tile/Ops.h"
#include "kiln/Runtime/Format.h"

#include "mlir/Conversion/AffineToStandard/AffineToStandard.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/FuncToLLVM/ConvertFuncToLLVM.h"
#include "mlir/Conversion/LLVMCommon/MemRefBuilder.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/MathToLibm/MathToLibm.h"
#include "mlir/Conversion/MemRefToLLVM/MemRefToLLVM.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/AMX/Transforms.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Dialect/Vector/Transforms/LoweringPatterns.h"
#include "mlir/Dialect/Vector/Transforms/VectorRewritePatterns.h"
#include "mlir/Transforms/DialectConversion.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "mlir/Transforms/RegionUtils.h"
#include "llvm/ADT/StringSet.h"

namespace kiln {
#define GEN_PASS_DEF_LOWERTOLLVMPASS
#define GEN_PASS_DEF_VERIFYKERNELSPASS
#include "kiln/Backends/LLVM/Passes.h.inc"

//===----------------------------------------------------------------------===//
// The kernel ABI
//===----------------------------------------------------------------------===//

static bool isDenseBuffer(Type type) {
  auto buffer = dyn_cast<MemRefType>(type);
  return buffer && buffer.getLayout().isIdentity();
}

static LogicalResult verifySignature(func::FuncOp kernel, size_t extra = 0) {
  ArrayRef<Type> types = kernel.getArgumentTypes();
  types = types.drop_back(std::min(extra, types.size()));
  Type scratch =
      MemRefType::get({ShapedType::kDynamic}, Builder(kernel).getI8Type());
  if (!kernel.isExternal() && kernel.getNumResults() == 0 &&
      types.size() >= 2 && types.back().isIndex() &&
      types.end()[-2] == scratch && llvm::all_of(types, [](Type type) {
        return type.isIndex() || isDenseBuffer(type);
      }))
    return success();
  return emitError(kernel.getLoc(), "kernel '")
         << kernel.getName()
         << "' must take dense buffers and sizes, then the scratch and the "
            "task, and return nothing";
}

static LogicalResult verifyBody(func::FuncOp kernel) {
  WalkResult result = kernel.walk([&](Operation *op) -> WalkResult {
    StringRef offence;
    if (isa<memref::AllocOp, memref::ReallocOp, memref::DeallocOp>(op))
      offence = "uses the heap; it must use its scratch";
    else if (isa<memref::CopyOp>(op))
      offence = "makes a copy that no schedule planned";
    else if (isa<CallOpInterface>(op))
      offence = "calls a function";
    else
      return WalkResult::advance();
    return emitError(op->getLoc(), "kernel '")
           << kernel.getName() << "' " << offence;
  });
  return failure(result.wasInterrupted());
}

LogicalResult verifyKernel(func::FuncOp kernel, size_t extra) {
  return failure(failed(verifySignature(kernel, extra)) ||
                 failed(verifyBody(kernel)));
}

Value packBuffer(ImplicitLocOpBuilder &b, const LLVMTypeConverter &converter,
                 MemRefType type, Value address,
                 function_ref<Value()> getNextSize) {
  auto constant = [&](int64_t value) -> Value {
    return LLVM::ConstantOp::create(b, b.getI64Type(), value);
  };
  SmallVector<Value> sizes;
  for (int64_t size : type.getShape())
    sizes.push_back(ShapedType::isStatic(size) ? constant(size)
                    : getNextSize              ? getNextSize()
                                               : constant(0));
  SmallVector<Value> strides(sizes.size(), constant(1));
  for (int64_t i = type.getRank() - 2; i >= 0; --i)
    strides[i] = LLVM::MulOp::create(b, strides[i + 1], sizes[i + 1]);
  SmallVector<Value> fields{address, address, constant(0)};
  llvm::append_range(fields, sizes);
  llvm::append_range(fields, strides);
  return MemRefDescriptor::pack(b, b.getLoc(), converter, type, fields);
}

namespace {
/// Replaces a kernel by two LLVM functions: its body, which takes each pointer
/// and size on its own so that pointers can be `noalias`, and the entry that
/// unpacks them.
class AbiBuilder {
public:
  AbiBuilder(func::FuncOp kernel, const LLVMTypeConverter &converter)
      : kernel(kernel), converter(converter), b(kernel.getLoc(), kernel),
        pointer(b.getType<LLVM::LLVMPointerType>()), integer(b.getI64Type()) {}

  void run() {
    LLVM::LLVMFuncOp body = createBody();
    b.setInsertionPoint(body);
    createEntry(body);
    kernel.erase();
  }

private:
  LLVM::LLVMFuncOp createFunction(const Twine &name, ArrayRef<Type> types,
                                  LLVM::Linkage linkage) {
    auto type =
        LLVM::LLVMFunctionType::get(b.getType<LLVM::LLVMVoidType>(), types);
    auto function = LLVM::LLVMFuncOp::create(b, name.str(), type, linkage);
    function.setNoUnwind(true);
    return function;
  }

  /// Rebuilds a kernel's argument from new arguments of `block`.
  Value unpack(Block &block, Type type, bool isScratch) {
    auto addSize = [&]() -> Value {
      return block.addArgument(integer, b.getLoc());
    };
    auto buffer = dyn_cast<MemRefType>(type);
    if (!buffer)
      return addSize();
    return packBuffer(b, converter, buffer,
                      block.addArgument(pointer, b.getLoc()),
                      isScratch ? nullptr : function_ref<Value()>(addSize));
  }

  LLVM::LLVMFuncOp createBody() {
    Block &block = kernel.front();
    unsigned count = block.getNumArguments();
    b.setInsertionPointToStart(&block);
    for (unsigned i : llvm::seq(count)) {
      Type type = block.getArgument(i).getType();
      Value lowered = unpack(block, type, /*isScratch=*/i == count - 2);
      block.getArgument(i).replaceAllUsesWith(
          UnrealizedConversionCastOp::create(b, type, lowered).getResult(0));
    }
    block.eraseArguments(0, count);

    // The suffix keeps a kernel named `erf` apart from libm's function.
    b.setInsertionPoint(kernel);
    LLVM::LLVMFuncOp body = createFunction(
        kernel.getName() + ".body", llvm::to_vector(block.getArgumentTypes()),
        LLVM::Linkage::Internal);
    body.getBody().takeBody(kernel.getBody());
    body.setAlwaysInline(true);
    for (BlockArgument argument : body.getArguments())
      if (argument.getType() == pointer)
        body.setArgAttr(argument.getArgNumber(),
                        LLVM::LLVMDialect::getNoAliasAttrName(),
                        b.getUnitAttr());
    return body;
  }

  void createEntry(LLVM::LLVMFuncOp body) {
    LLVM::LLVMFuncOp entry = createFunction(
        StringRef(runtime::kernelSymbolPrefix) + kernel.getName(),
        {pointer, pointer, pointer, integer}, LLVM::Linkage::External);
    b.setInsertionPointToStart(entry.addEntryBlock(b));
    SmallVector<Value> arguments;
    int32_t nextBuffer = 0, nextSize = 0;
    for (Type type : body.getArgumentTypes().drop_back(2)) {
      bool isBuffer = type == pointer;
      Value slot = LLVM::GEPOp::create(
          b, pointer, type, entry.getArgument(isBuffer ? 0 : 1),
          ArrayRef<LLVM::GEPArg>{isBuffer ? nextBuffer++ : nextSize++});
      arguments.push_back(LLVM::LoadOp::create(b, type, slot));
    }
    llvm::append_range(arguments, entry.getArguments().take_back(2));
    LLVM::CallOp::create(b, body, arguments);
    LLVM::ReturnOp::create(b, ValueRange());
  }

  func::FuncOp kernel;
  const LLVMTypeConverter &converter;
  ImplicitLocOpBuilder b;
  Type pointer, integer;
};
} // namespace

//===----------------------------------------------------------------------===//
// Conversion
//===----------------------------------------------------------------------===//

/// Calls libm, a lane at a time, for the functions that have no LLVM intrinsic
/// or whose usual expansion is inaccurate near 0.
static LogicalResult callLibm(ModuleOp kernels) {
  SmallVector<Operation *> ops;
  kernels.walk([&](Operation *op) {
    if (isa<math::ErfOp, math::ErfcOp, math::AsinhOp, math::AcoshOp,
            math::AtanhOp, math::CbrtOp, math::ExpM1Op, math::Log1pOp>(op))
      ops.push_back(op);
  });
  RewritePatternSet patterns(kernels.getContext());
  populateMathToLibmConversionPatterns(patterns);
  return applyOpPatternsGreedily(
      ops, std::move(patterns),
      GreedyRewriteConfig().setStrictness(
          GreedyRewriteStrictness::ExistingAndNewOps));
}

static LogicalResult lowerExit(tile::ExitOp op, PatternRewriter &rewriter) {
  Block *block = op->getBlock();
  rewriter.splitBlock(block, op->getIterator());
  rewriter.setInsertionPointToEnd(block);
  LLVM::ReturnOp::create(rewriter, op.getLoc(), ValueRange());
  rewriter.eraseOp(op);
  return success();
}

namespace {
/// LLVM's pointers have no element type.
struct LowerReinterpret : OpConversionPattern<tile::ReinterpretOp> {
  using OpConversionPattern::OpConversionPattern;
  LogicalResult
  matchAndRewrite(tile::ReinterpretOp op, OpAdaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    rewriter.replaceOp(op, adaptor.getSource());
    return success();
  }
};
} // namespace

LogicalResult convertToLLVM(ModuleOp kernels,
                            const LLVMTypeConverter &converter,
                            RewritePatternSet patterns,
                            ConversionTarget &target) {
  patterns.add(lowerExit);
  patterns.add<LowerReinterpret>(converter, kernels.getContext());
  populateAffineToStdConversionPatterns(patterns);
  populateSCFToControlFlowConversionPatterns(patterns);
  arith::populateCeilFloorDivExpandOpsPatterns(patterns);
  vector::populateVectorBroadcastLoweringPatterns(patterns, /*benefit=*/0);
  vector::populateVectorMaskOpLoweringPatterns(patterns);
  vector::populateVectorStepLoweringPatterns(patterns);

  arith::populateArithToLLVMConversionPatterns(converter, patterns);
  cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
  populateFinalizeMemRefToLLVMConversionPatterns(converter, patterns);
  populateFuncToLLVMConversionPatterns(converter, patterns);
  populateMathToLLVMConversionPatterns(converter, patterns);
  populateVectorToLLVMConversionPatterns(converter, patterns,
                                         /*reassociateFPReductions=*/true);
  ub::populateUBToLLVMConversionPatterns(converter, patterns);

  target.addLegalDialect<LLVM::LLVMDialect>();
  target.addLegalOp<ModuleOp, UnrealizedConversionCastOp>();
  InternalErrorScope scope(kernels.getContext());
  if (failed(applyFullConversion(kernels, target, std::move(patterns))))
    return failure();

  SmallVector<UnrealizedConversionCastOp> casts;
  kernels.walk([&](UnrealizedConversionCastOp cast) { casts.push_back(cast); });
  reconcileUnrealizedCasts(casts);
  // What follows an exit.
  IRRewriter rewriter(kernels.getContext());
  (void)eraseUnreachableBlocks(rewriter, kernels->getRegions());
  return success();
}

/// A masked access or a prefetch may start outside its buffer; no other does.
static void markInBounds(LLVM::GEPOp address) {
  if (llvm::all_of(address->getUsers(),
                   llvm::IsaPred<LLVM::LoadOp, LLVM::StoreOp>))
    address.setNoWrapFlags(address.getNoWrapFlags() |
                           LLVM::GEPNoWrapFlags::inbounds);
}

static LogicalResult lowerGroup(ModuleOp kernels,
                                const TargetProperties &target) {
  // Once legalised, the floats that the target cannot convert are only moved.
  // LLVM would call a library to move them, unless they are integers.
  LLVMTypeConverter converter(kernels.getContext());
  converter.addConversion([&](Type type) -> std::optional<Type> {
    auto vector = dyn_cast<VectorType>(type);
    Type element = vector ? vector.getElementType() : type;
    if (!element.isBF16() && (!element.isF16() || target.convertsF16))
      return std::nullopt;
    Type bits = IntegerType::get(type.getContext(), 16);
    return vector ? converter.convertType(vector.clone(bits)) : bits;
  });

  for (auto kernel :
       llvm::make_early_inc_range(kernels.getOps<func::FuncOp>())) {
    if (failed(verifySignature(kernel)))
      return failure();
    legalizeArithmetic(kernel, target);
    AbiBuilder(kernel, converter).run();
  }
  RewritePatternSet patterns(kernels.getContext());
  populateAMXLegalizeForLLVMExportPatterns(converter, patterns);
  vector::populateVectorMaskMaterializationPatterns(
      patterns, /*force32BitVectorIndices=*/true);
  ConversionTarget legal(*kernels.getContext());
  if (failed(callLibm(kernels)) ||
      failed(convertToLLVM(kernels, converter, std::move(patterns), legal)))
    return failure();
  kernels.walk(markInBounds);
  return success();
}

/// A conversion adds declarations to its module, so each group of kernels is
/// lowered in a module of its own.
static LogicalResult lowerKernels(ModuleOp kernels,
                                  const TargetProperties &target) {
  auto functions = llvm::to_vector(kernels.getOps<func::FuncOp>());
  SmallVector<OwningOpRef<ModuleOp>> groups;
  size_t groupSize = llvm::divideCeil(functions.size(), kMaxKernelGroups);
  for (auto [index, function] : llvm::enumerate(functions)) {
    if (index % groupSize == 0)
      groups.push_back(ModuleOp::create(kernels.getLoc()));
    function->remove();
    groups.back()->push_back(function);
  }
  if (failed(
          compileInParallel(kernels.getContext(), groups.size(), [&](size_t i) {
            return lowerGroup(*groups[i], target);
          })))
    return failure();

  llvm::StringSet<> declared;
  for (OwningOpRef<ModuleOp> &group : groups)
    for (Operation &op : llvm::make_early_inc_range(*group->getBody())) {
      auto function = dyn_cast<LLVM::LLVMFuncOp>(op);
      if (!function || !function.isExternal() ||
          declared.insert(function.getName()).second)
        op.moveBefore(kernels.getBody(), kernels.getBody()->end());
    }
  return success();
}

namespace {
struct VerifyKernelsPass : impl::VerifyKernelsPassBase<VerifyKernelsPass> {
  void runOnOperation() override {
    for (func::FuncOp kernel : getKernels(getOperation()))
      if (failed(verifyKernel(kernel)))
        signalPassFailure();
    markAllAnalysesPreserved();
  }
};

struct LowerToLLVMPass : impl::LowerToLLVMPassBase<LowerToLLVMPass> {
  void runOnOperation() override {
    auto kernels = getOperation().lookupSymbol<ModuleOp>(kKernelsModule);
    FailureOr<TargetProperties> target = getTargetProperties(getOperation());
    if (failed(target) || (kernels && failed(lowerKernels(kernels, *target))))
      signalPassFailure();
  }
};
} // namespace

} // namespace kiln
