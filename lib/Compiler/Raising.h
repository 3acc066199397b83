// Turns elementwise `linalg.generic` ops into kiln ops, which fuse with their
// neighbours. Any other generic stays a kernel of its own.

#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kiln {

void raiseElementwiseOps(mlir::func::FuncOp function);

} // namespace kiln
