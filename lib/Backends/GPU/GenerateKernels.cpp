// Replaces each kernel on tensors by the code of one thread, and says how it is
// to be launched.

#include "Engine.h"
#include "KernelAttributes.h"
#include "Nests.h"
#include "kiln/Linalg/Launches.h"

#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Dialect/Program.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln {
#define GEN_PASS_DEF_GPUGENERATEKERNELSPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using namespace gpu;

static bool isPrepared(func::FuncOp kernel) {
  ScheduleAttr schedule = getSchedule(kernel);
  if (!schedule || schedule.getStrategy() != Strategy::Contraction)
    return true;
  return schedule.getSlices() == 1 &&
         (!schedule.getPack() ||
          KernelAnalysis(kernel).matchContraction()->panelWidth);
}

static Dim emitNest(BlockBuilder &b, ScheduleAttr schedule) {
  if (llvm::is_contained(
          b.analysis.getShape(b.analysis.getComputedResults()[0]), 0))
    return 0;
  if (Operation *op = getSequentialOp(b.analysis.kernel))
    return emitSequential(b, op);
  switch (schedule.getStrategy()) {
  case Strategy::Map:
    return emitMap(b, *b.analysis.matchMap(), schedule);
  case Strategy::Contraction:
    return emitContraction(b, *b.analysis.matchContraction(), schedule);
  case Strategy::Attention:
    return emitAttention(b, *b.analysis.matchAttention(), schedule);
  default:
    llvm_unreachable("the schedule has been verified");
  }
}

/// Emits the kernel's body, and returns its number of blocks. The border of a
/// padded result gets blocks of its own, the last.
static Dim emitBlocks(BlockBuilder &b, ScheduleAttr schedule) {
  auto pads = b.analysis.kernel.getOps<tensor::PadOp>();
  if (pads.empty())
    return emitNest(b, schedule);
  // The condition is only known once the nest is built.
  Value unknown = b.make<arith::ConstantOp>(b.getBoolAttr(true));
  auto branch = scf::IfOp::create(b, unknown, /*withElseRegion=*/true);
  Dim block = b.task;
  b.setInsertionPointToStart(branch.thenBlock());
  Dim interior = emitNest(b, schedule);
  b.setInsertionPoint(branch);
  branch.getConditionMutable().assign(b.isLess(block, interior));
  b.setInsertionPointToStart(branch.elseBlock());
  return interior + emitBorder(b, *pads.begin(), block - interior);
}

namespace {
/// Describes a kernel's tensor maps in terms of its launches' operands. Each
/// size that is no constant is computed by the host, and passed as one more.
class RecipeWriter {
public:
  RecipeWriter(const BufferKernel &kernel, ArrayRef<LaunchOp> launches,
               ShapeAnalysis &shapes)
      : kernel(kernel), function(kernel.function), launches(launches),
        shapes(shapes), builder(function) {}

  /// Must come before any operand is erased.
  void addOperands(const TensorMap &map) {
    kept.push_back(getBuffer(map));
    for (const Dim &size : llvm::concat<const Dim>(
             ArrayRef(map.offsetBytes), map.sizes, map.strideBytes)) {
      if (size.isConstant() || llvm::is_contained(sizes, size))
        continue;
      unsigned index = kernel.operands.size() + sizes.size();
      (void)function.insertArgument(index, builder.getIndexType(), {},
                                    function.getLoc());
      sizes.push_back(size);
      arguments.push_back(function.getArgument(index));
      for (LaunchOp launch : launches) {
        OpBuilder host(launch);
        launch.getArgumentsMutable().append(
            getSizeAt(launch, size, shapes)
                .materializeValue(host, launch.getLoc()));
      }
    }
  }

  Attribute describe(const TensorMap &map) {
    auto describeAll = [&](ArrayRef<Dim> list) {
      return builder.getArrayAttr(llvm::map_to_vector(
          list, [&](const Dim &size) { return describe(size); }));
    };
    Value buffer = getBuffer(map);
    int64_t index =
        llvm::count_if(getTypesBefore(buffer), llvm::IsaPred<MemRefType>);
    return builder.getDictionaryAttr(
        {{"buffer", builder.getI64IntegerAttr(index)},
         {"type", TypeAttr::get(getElementTypeOrSelf(buffer))},
         {"offset", describe(map.offsetBytes)},
         {"dims", describeAll(map.sizes)},
         {"strides", describeAll(map.strideBytes)},
         {"box", builder.getDenseI64ArrayAttr(map.box)},
         {"steps", builder.getDenseI64ArrayAttr(map.steps)},
         {"swizzle", builder.getI64IntegerAttr(map.swizzleBytes)}});
  }

  /// The buffers that only a tensor map may refer to.
  SmallVector<Value> kept;

private:
  Value getBuffer(const TensorMap &map) {
    return kernel.operands[cast<BlockArgument>(map.tensor).getArgNumber()];
  }

  ArrayRef<Type> getTypesBefore(Value argument) {
    return function.getArgumentTypes().take_front(
        cast<BlockArgument>(argument).getArgNumber());
  }

  Attribute describe(const Dim &size) {
    if (std::optional<int64_t> constant = size.getConstant())
      return builder.getDenseI64ArrayAttr(*constant);
    int64_t position = 0;
    for (Type type :
         getTypesBefore(arguments[llvm::find(sizes, size) - sizes.begin()]))
      position +=
          type.isIndex() ? 1 : cast<MemRefType>(type).getNumDynamicDims();
    return builder.getDenseI64ArrayAttr({1, position});
  }

  const BufferKernel &kernel;
  func::FuncOp function;
  ArrayRef<LaunchOp> launches;
  ShapeAnalysis &shapes;
  Builder builder;
  /// The sizes that have been added, and the argument for each.
  Shape sizes;
  SmallVector<Value> arguments;
};
} // namespace

static LogicalResult generateKernel(func::FuncOp kernel,
                                    ArrayRef<LaunchOp> launches,
                                    const GpuTarget &target,
                                    ShapeAnalysis &shapes) {
  // The plain path has already lowered all but the sequential kernels.
  if (kernel.getNumResults() == 0)
    return success();
  if (!getSequentialOp(kernel) &&
      failed(kiln::gpu::verifySchedule(kernel, launches, target)))
    return failure();
  if (!isPrepared(kernel))
    return kernel.emitError("kiln-gpu-prepare-contractions must run first");

  ScheduleAttr schedule = getSchedule(kernel);
  if (schedule && schedule.getStrategy() == Strategy::Contraction &&
      isEncoded(schedule))
    encodeWeights(kernel, schedule, launches);
  KernelAnalysis analysis(kernel);
  BufferKernel buffers = createBufferKernel(kernel);
  func::FuncOp function = buffers.function;
  BlockBuilder b(analysis, buffers, target);
  Dim blocks = emitBlocks(b, schedule);

  for (LaunchOp launch : launches) {
    setTasks(launch, blocks, shapes);
    if (schedule)
      launch->setAttr(ScheduleAttr::kName, schedule);
  }
  for (auto [index, operand] : llvm::enumerate(buffers.operands))
    if (isa<MemRefType>(operand.getType()))
      function.setArgAttr(index, LLVM::LLVMDialect::getReadonlyAttrName(),
                          b.getUnitAttr());
  RecipeWriter recipes(buffers, launches, shapes);
  for (const TensorMap &map : b.tensorMaps)
    recipes.addOperands(map);
  eraseUnusedOperands(buffers, launches, recipes.kept);

  function->setAttr(kThreadsAttr, b.getI64IntegerAttr(b.threads));
  if (std::optional<int64_t> count = blocks.getConstant())
    function->setAttr(kBlocksAttr, b.getI64IntegerAttr(*count));
  if (b.sharedBytes > 0)
    function->setAttr(kSharedBytesAttr, b.getI64IntegerAttr(b.sharedBytes));
  if (!b.tensorMaps.empty())
    function->setAttr(kTensorMapsAttr,
                      b.getArrayAttr(llvm::map_to_vector(
                          b.tensorMaps, [&](const TensorMap &map) {
                            return recipes.describe(map);
                          })));
  kernel.erase();
  return success();
}

namespace {
struct GpuGenerateKernelsPass
    : impl::GpuGenerateKernelsPassBase<GpuGenerateKernelsPass> {
  void runOnOperation() override {
    ShapeAnalysis shapes;
    if (failed(forEachKernel<getKernels>(getOperation(),
                                         getGpuTarget(getOperation()),
                                         generateKernel, shapes)))
      return signalPassFailure();
    for (func::FuncOp entry : getEntryPoints(getOperation()))
      eraseDeadOps(entry);
  }
};
} // namespace

} // namespace kiln
