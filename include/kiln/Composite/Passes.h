// The pass that decomposes composite ops.

#pragma once

#include "mlir/Pass/Pass.h"

namespace kiln::composite {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kiln/Composite/Passes.h.inc"

void registerDialect(mlir::DialectRegistry &registry);

} // namespace kiln::composite
