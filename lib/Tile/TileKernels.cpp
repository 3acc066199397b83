// Replaces each kernel on tensors by one task's tiles, and tells its launches
// how many tasks there are.

#include "Algorithms.h"

#include "kiln/Linalg/KernelSignature.h"
#include "kiln/Linalg/Launches.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace kiln::codegen {

static Dim buildAlgorithm(TileBuilder &b, const Tiling &tiling,
                          const Dim &task) {
  if (llvm::is_contained(
          b.analysis.getShape(b.analysis.getComputedResults()[0]), 0))
    return 0;
  return std::visit(
      [&](const auto &algorithm) { return buildTask(b, algorithm, task); },
      tiling.algorithm);
}

/// A border has one task that loops, and so goes first, or many short ones,
/// which go last.
Dim buildWithBorder(TileBuilder &b, const Tiling &tiling, const Dim &task,
                    function_ref<Dim(const Dim &)> buildInterior) {
  auto pads = b.analysis.kernel.getOps<tensor::PadOp>();
  if (pads.empty())
    return buildInterior(task);
  auto build = [&](bool isBorder, const Dim &own) {
    return isBorder ? buildBorder(b, *pads.begin(), tiling.border, own)
                    : buildInterior(own);
  };
  bool bordersFirst = tiling.border.task.has_value();
  // The condition is only known once the first side is built.
  auto branch = scf::IfOp::create(b, b.isLess(0, 1), /*withElseRegion=*/true);
  b.setInsertionPointToStart(branch.thenBlock());
  Dim first = build(bordersFirst, task);
  b.setInsertionPoint(branch);
  branch.getConditionMutable().assign(b.isLess(task, first));
  b.setInsertionPointToStart(branch.elseBlock());
  return first + build(!bordersFirst, b.pin(task - first));
}

static void tileKernel(KernelAnalysis &analysis, const Tiling &tiling,
                       ArrayRef<LaunchOp> launches, ShapeAnalysis &shapes) {
  func::FuncOp kernel = analysis.kernel;
  BufferKernel buffers = createBufferKernel(kernel);
  func::FuncOp function = buffers.function;
  (void)function.eraseArgument(function.getNumArguments() - 2);
  function->setAttr(tile::kKernelAttr, UnitAttr::get(kernel.getContext()));
  for (unsigned index : llvm::seq(kernel.getNumArguments()))
    function.setArgAttrs(index, kernel.getArgAttrDict(index));

  TileBuilder b(analysis, function);
  Dim tasks =
      buildWithBorder(b, tiling, toDim(buffers.task), [&](const Dim &task) {
        return buildAlgorithm(b, tiling, task);
      });
  for (LaunchOp launch : launches) {
    setTasks(launch, tasks, shapes);
    if (Attribute schedule = getSchedule(kernel))
      launch->setAttr(ScheduleAttr::kName, schedule);
  }
  kernel.erase();
  eraseDeadOps(function);
}

static void tileAll(ModuleOp module, ArrayRef<func::FuncOp> kernels,
                    GetTiling getTiling) {
  auto launches = findLaunches(module);
  ShapeAnalysis shapes;
  for (func::FuncOp kernel : kernels) {
    KernelAnalysis analysis(kernel);
    if (std::optional<Tiling> tiling = getTiling(analysis))
      tileKernel(analysis, *tiling, launches[kernel.getNameAttr()], shapes);
  }
}

void tileKernels(ModuleOp module, GetTiling getTiling) {
  tileAll(module, getLinalgKernels(module), getTiling);
}

void tileSequentialKernels(ModuleOp module, GetTiling getTiling) {
  tileAll(module, getSequentialKernels(module), getTiling);
}

} // namespace kiln::codegen
