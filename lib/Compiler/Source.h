// Reads a model's source, whichever form it has, into a module.

#pragma once

#include "kiln/Compiler/Compiler.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace kiln {

/// The folder that holds `path`, and so any external weights.
llvm::StringRef getFolder(llvm::StringRef path);

/// Reads `source` and gives its inputs the shapes in `options`. The module has
/// `kStageAttr` unless it has yet to go through the `import` stage. On failure,
/// emits an error and returns null.
mlir::OwningOpRef<mlir::ModuleOp> readSource(const ModelSource &source,
                                             const CompileOptions &options,
                                             mlir::MLIRContext *context);

} // namespace kiln
