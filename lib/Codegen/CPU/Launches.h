// Connects a kernel to the places that launch it.

#pragma once

#include "kiln/Dialect/Ops.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kiln::cpu {

/// The launches of each kernel, by its name.
inline DenseMap<StringAttr, SmallVector<LaunchOp>>
findLaunches(ModuleOp module) {
  DenseMap<StringAttr, SmallVector<LaunchOp>> launches;
  module.walk([&](LaunchOp launch) {
    launches[launch.getKernel().getLeafReference()].push_back(launch);
  });
  return launches;
}

/// A size over a kernel's arguments, as one over the caller's symbols.
inline Dim getSizeAt(LaunchOp launch, const Dim &size, ShapeAnalysis &shapes) {
  return size.substitute([&](DimSymbol symbol) {
    Value operand =
        launch.getArguments()[cast<BlockArgument>(symbol.value).getArgNumber()];
    return operand.getType().isIndex() ? shapes.getIndex(operand)
                                       : shapes.getDim(operand, symbol.axis);
  });
}

} // namespace kiln::cpu
