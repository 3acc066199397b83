// Reads the functions that a user gives for operators.

#pragma once

#include "kiln/Compiler/Compiler.h"
#include "kiln/Import/Definitions.h"

namespace kiln {

/// The file or contents of a definition, without the function's name.
ModelSource getSource(const OperatorSource &given, const ModelSource &model);

/// Reads `model.operators`, with the model's snapshot.
llvm::Expected<Definitions> readDefinitions(const ModelSource &model,
                                            mlir::MLIRContext *context);

/// Moves the tile kernels that the functions launch into `model`, each under a
/// name of its own there.
void moveKernels(Definitions &definitions, mlir::ModuleOp model);

/// Moves the functions into `module`, for its `composite.call` ops to inline.
llvm::Error link(Definitions definitions, mlir::ModuleOp module);

} // namespace kiln
