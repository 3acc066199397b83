// The passes that rewrite a model's graph and cut it into kernels.

#pragma once

#include "kiln/Dialect/Ops.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/Pass.h"

namespace kiln {

/// On the module: "f16", "bf16" or "tf32", as `--precision` gave it.
constexpr llvm::StringLiteral kPrecisionAttr = "kiln.precision";

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "kiln/Graph/Passes.h.inc"

/// Adds the `graph` stage to a pipeline that runs on the module.
void buildGraphPipeline(OpPassManager &manager);

} // namespace kiln
