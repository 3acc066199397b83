// Turns the tensors inside a model into its outputs, for `kiln check`.

#pragma once

#include "kiln/Compiler/Compiler.h"

#include "mlir/IR/BuiltinOps.h"

#include <vector>

namespace kiln {

/// Rewrites a newly imported `module` as `probe` asks. Returns the tensors that
/// `probe.output` depends on, in the model's order.
std::vector<NodeTensor> applyProbe(mlir::ModuleOp module, const Probe &probe);

} // namespace kiln
