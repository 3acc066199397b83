// The passes that turn kernels in linalg into tiled vector loops for a CPU.

#pragma once

#include "kiln/Dialect/Ops.h"
#include "kiln/Dialect/Tile/Ops.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace kiln {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kiln/Backends/CPU/Passes.h.inc"

} // namespace kiln
