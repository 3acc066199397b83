// The passes that take kernels from loops to the LLVM dialect.

#pragma once

#include "kiln/Dialect/Ops.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace kiln {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kiln/Backends/LLVM/Passes.h.inc"

} // namespace kiln
