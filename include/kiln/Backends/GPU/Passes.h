// The passes that turn kernels in linalg into the threads of a GPU.

#pragma once

#include "kiln/Backends/GPU/Ops.h"
#include "kiln/Dialect/Ops.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace kiln {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kiln/Backends/GPU/Passes.h.inc"

/// Registers the block, gpu and nvvm dialects, and the way to LLVM IR.
void registerGpuDialects(DialectRegistry &registry);

} // namespace kiln
