// Replaces each tile kernel by the code of one thread, and says how it is to be
// launched.

#include "KernelAttributes.h"
#include "Lowering.h"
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
#define GEN_PASS_DEF_GPULOWERTILESPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using namespace gpu;

/// Gives `function` one more operand, which `getSize` computes for each launch.
static Value appendSize(func::FuncOp function, ArrayRef<LaunchOp> launches,
                        function_ref<Value(LaunchOp)> getSize) {
  unsigned index = LaunchOp(launches.front()).getArguments().size();
  (void)function.insertArgument(index, IndexType::get(function.getContext()),
                                {}, function.getLoc());
  for (LaunchOp launch : launches)
    launch.getArgumentsMutable().append(getSize(launch));
  return function.getArgument(index);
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

  /// Must come before any operand is added or erased.
  void addOperands(ArrayRef<TensorMap> maps) {
    for (const TensorMap &map : maps) {
      kept.push_back(getBuffer(map));
      for (const Dim &size : llvm::concat<const Dim>(
               ArrayRef(map.offsetBytes), map.sizes, map.strideBytes))
        if (!size.isConstant() && !llvm::is_contained(sizes, size))
          sizes.push_back(size);
    }
    DenseMap<Operation *, Values> values;
    for (LaunchOp launch : launches)
      for (const Dim &size : sizes)
        values[launch].push_back(materializeAt(launch, size, shapes));
    for (size_t index : llvm::seq(sizes.size()))
      arguments.push_back(appendSize(function, launches, [&](LaunchOp launch) {
        return values[launch][index];
      }));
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
    return kernel.operands[cast<BlockArgument>(map.buffer).getArgNumber()];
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

/// A launch has one scratch, so each of its blocks takes a part of what the
/// kernel allocates.
static void giveEachBlockItsMemory(const BufferKernel &kernel,
                                   ArrayRef<LaunchOp> launches) {
  func::FuncOp function = kernel.function;
  Value tasks;
  function.walk([&](tile::AllocOp alloc) {
    if (!tasks)
      tasks = appendSize(function, launches, [](LaunchOp launch) -> Value {
        OpBuilder host(launch);
        return launch.getTasks()
                   ? Value(launch.getTasks())
                   : Dim(1).materializeValue(host, launch.getLoc());
      });
    OpBuilder b(alloc);
    Dim bytes = roundUp(toDim(alloc.getCount()), GpuTarget::kAccessBytes);
    auto times = [&](Value count) {
      return (bytes * toDim(count)).materializeValue(b, alloc.getLoc());
    };
    alloc.getCountMutable().assign(times(tasks));
    for (Operation *user : alloc->getUsers())
      cast<memref::ViewOp>(user).getByteShiftMutable().assign(
          times(kernel.task));
  });
}

/// Settles the operands of a kernel on buffers, and describes its launches.
static void finishKernel(BlockBuilder &b, BufferKernel kernel,
                         ArrayRef<LaunchOp> launches, ShapeAnalysis &shapes) {
  func::FuncOp function = kernel.function;
  function->setAttr(kThreadsAttr, b.getI64IntegerAttr(b.threads));
  if (launches.empty())
    return;
  LaunchOp first = launches.front();
  kernel.operands.truncate(first.getArguments().size());
  for (auto [index, operand] : llvm::enumerate(kernel.operands))
    if (isa<MemRefType>(operand.getType()) && index >= countUpdated(first))
      function.setArgAttr(index, LLVM::LLVMDialect::getReadonlyAttrName(),
                          b.getUnitAttr());
  RecipeWriter recipes(kernel, launches, shapes);
  recipes.addOperands(b.tensorMaps);
  giveEachBlockItsMemory(kernel, launches);
  eraseUnusedOperands(kernel, launches, recipes.kept);

  auto getBlocks = [](LaunchOp launch) -> std::optional<int64_t> {
    return launch.getTasks() ? getConstantIntValue(launch.getTasks()) : 1;
  };
  if (getBlocks(first) && llvm::all_equal(llvm::map_range(launches, getBlocks)))
    function->setAttr(kBlocksAttr, b.getI64IntegerAttr(*getBlocks(first)));
  if (!b.tensorMaps.empty())
    function->setAttr(kTensorMapsAttr,
                      b.getArrayAttr(llvm::map_to_vector(
                          b.tensorMaps, [&](const TensorMap &map) {
                            return recipes.describe(map);
                          })));
}

/// x + c < y  ->  c < y - x, for indices. A thread's elements differ only in c,
/// so they then share one register, and LLVM has none for each to hoist.
static void compareWithConstant(arith::CmpIOp compare) {
  auto sum = compare.getLhs().getDefiningOp<arith::AddIOp>();
  if (!sum || !sum.getType().isIndex() || !getConstantIntValue(sum.getRhs()) ||
      compare.getPredicate() != arith::CmpIPredicate::slt)
    return;
  OpBuilder b(compare);
  compare->setOperands(
      {sum.getRhs(), arith::SubIOp::create(b, compare.getLoc(),
                                           compare.getRhs(), sum.getLhs())});
}

static LogicalResult lowerTiles(func::FuncOp kernel,
                                ArrayRef<LaunchOp> launches,
                                const GpuTarget &target,
                                ShapeAnalysis &shapes) {
  if (!kernel->hasAttr(kWarpsAttr))
    return emitError(kernel.getLoc(), "kiln-gpu-assign-layouts must run first");
  KernelAnalysis analysis(kernel);
  BufferKernel buffers = createLoweredKernel(kernel);
  buffers.function->removeAttr(kWarpsAttr);
  BlockBuilder b(analysis, buffers, target);
  if (failed(ThreadLowering(b).run())) {
    buffers.function.erase();
    return failure();
  }
  buffers.function.walk(compareWithConstant);
  finishKernel(b, buffers, launches, shapes);
  kernel.erase();
  return success();
}

namespace {
struct GpuLowerTilesPass : impl::GpuLowerTilesPassBase<GpuLowerTilesPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    ShapeAnalysis shapes;
    if (failed(forEachKernel<getTileKernels>(module, getGpuTarget(module),
                                             lowerTiles, shapes)))
      return signalPassFailure();
    llvm::for_each(getEntryPoints(module), eraseDeadOps);
  }
};
} // namespace

} // namespace kiln
