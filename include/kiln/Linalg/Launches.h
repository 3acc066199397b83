// Connects a kernel to the places that launch it.

#pragma once

#include "kiln/Linalg/Analysis.h"

#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/Program.h"
#include "kiln/Dialect/Schedule.h"
#include "kiln/Linalg/KernelSignature.h"

namespace kiln::codegen {

/// The launches of each kernel, by its name.
inline DenseMap<StringAttr, SmallVector<LaunchOp>>
findLaunches(ModuleOp module) {
  DenseMap<StringAttr, SmallVector<LaunchOp>> launches;
  module.walk([&](LaunchOp launch) {
    launches[launch.getKernel().getLeafReference()].push_back(launch);
  });
  return launches;
}

/// Calls `visit` with each kernel that `List` gives, its launches, the target
/// and `rest`, even after it has failed for one, so that every error is
/// reported.
template <auto List = getLinalgKernels, typename Target, typename Visit,
          typename... Rest>
LogicalResult forEachKernel(ModuleOp module, const FailureOr<Target> &target,
                            Visit visit, Rest &...rest) {
  if (failed(target))
    return failure();
  auto launches = findLaunches(module);
  bool isGood = true;
  for (func::FuncOp kernel : List(module))
    isGood &= succeeded(
        visit(kernel, launches[kernel.getNameAttr()], *target, rest...));
  return success(isGood);
}

/// Null if `kernel` has none.
inline ScheduleAttr getSchedule(func::FuncOp kernel) {
  return kernel->getAttrOfType<ScheduleAttr>(ScheduleAttr::kName);
}

inline Value getOperandAt(const Reading &reading, LaunchOp launch) {
  auto argument = cast<BlockArgument>(reading.memory.buffer);
  return launch.getArguments()[argument.getArgNumber()];
}

inline Value getOperandB(const Contraction &contraction, LaunchOp launch) {
  return getOperandAt(contraction.b, launch);
}

inline bool hasConstantB(const Contraction &contraction,
                         ArrayRef<LaunchOp> launches) {
  return llvm::all_of(launches, [&](LaunchOp launch) {
    return getOperandB(contraction, launch).getDefiningOp<ConstantOp>();
  });
}

/// A size over a kernel's arguments, as one over the caller's symbols. On
/// buffers, the results follow the operands.
inline Dim getSizeAt(LaunchOp launch, const Dim &size, ShapeAnalysis &shapes) {
  return size.substitute([&](DimSymbol symbol) {
    size_t index = cast<BlockArgument>(symbol.value).getArgNumber();
    ValueRange operands = launch.getArguments();
    Value value = index < operands.size()
                      ? operands[index]
                      : launch.getResult(index - operands.size());
    return value.getType().isIndex() ? shapes.getIndex(value)
                                     : shapes.getDim(value, symbol.axis);
  });
}

/// Computes such a size, just before `launch`.
inline Value materializeAt(LaunchOp launch, const Dim &size,
                           ShapeAnalysis &shapes) {
  OpBuilder host(launch);
  return getSizeAt(launch, size, shapes)
      .materializeValue(host, launch.getLoc());
}

inline void setTasks(LaunchOp launch, const Dim &tasks, ShapeAnalysis &shapes) {
  launch.getTasksMutable().assign(materializeAt(launch, tasks, shapes));
}

/// The first operands, which are what the results start as.
inline size_t countUpdated(LaunchOp launch) {
  return launch.getUpdates() ? launch.getNumResults() : 0;
}

/// Stops passing what the loops do not read, such as weights that were packed.
inline void eraseUnusedOperands(const BufferKernel &kernel,
                                ArrayRef<LaunchOp> launches,
                                ArrayRef<Value> kept = {}) {
  func::FuncOp function = kernel.function;
  eraseDeadOps(function);
  size_t count =
      launches.empty() ? 0 : LaunchOp(launches[0]).getArguments().size();
  for (unsigned index :
       llvm::reverse(llvm::seq(std::min(count, kernel.operands.size())))) {
    Value operand = kernel.operands[index];
    bool isUpdated = llvm::any_of(launches, [&](LaunchOp launch) {
      return index < countUpdated(launch);
    });
    if (!operand.use_empty() || isUpdated || llvm::is_contained(kept, operand))
      continue;
    (void)function.eraseArgument(index);
    for (LaunchOp launch : launches)
      launch.getArgumentsMutable().erase(index);
  }
}

} // namespace kiln::codegen
