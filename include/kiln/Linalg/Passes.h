// The passes that take kernels from kiln ops to linalg, and on to plain loops.

#pragma once

#include "kiln/Dialect/Ops.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace kiln {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kiln/Linalg/Passes.h.inc"

} // namespace kiln
