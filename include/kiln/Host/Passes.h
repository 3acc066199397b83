// The pass that turns entry points into host programs.

#pragma once

#include "kiln/Dialect/Host/Ops.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace kiln {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kiln/Host/Passes.h.inc"

} // namespace kiln
