// Makes a kernel that runs before another, on the same arguments, and computes
// one more for it.

#pragma once

#include "kiln/Linalg/Launches.h"

namespace kiln::codegen {

inline func::FuncOp cloneKernel(func::FuncOp kernel, StringRef prefix) {
  func::FuncOp first = kernel.clone();
  first.setName((prefix + kernel.getName()).str());
  SymbolTable(kernel->getParentOp()).insert(first, kernel->getIterator());
  return first;
}

/// Launches `first` before `launch`, which is passed the result. `shape` is
/// that result's, over the arguments of either kernel.
inline LaunchOp launchFirst(func::FuncOp first, ArrayRef<Dim> shape,
                            LaunchOp launch) {
  ImplicitLocOpBuilder b(launch.getLoc(), launch);
  ShapeAnalysis shapes;
  SmallVector<Value> sizes;
  for (const Dim &size : shape)
    if (!size.isConstant())
      sizes.push_back(
          getSizeAt(launch, size, shapes).materializeValue(b, b.getLoc()));
  auto earlier =
      LaunchOp::create(b, first.getResultTypes(), getKernelSymbol(first),
                       launch.getArguments(), sizes);
  launch.getArgumentsMutable().append(earlier.getResults());
  return earlier;
}

} // namespace kiln::codegen
