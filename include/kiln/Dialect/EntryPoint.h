// The attributes and names that tie a module to the user's model.

#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"

namespace kiln {
using namespace mlir;

/// On an entry point's argument or result: its name in the model.
constexpr llvm::StringLiteral kNameAttr = "kiln.name";
/// On an entry point's argument: a name, or "", for each dimension.
constexpr llvm::StringLiteral kDimsAttr = "kiln.dims";
/// On an entry point's argument that the context keeps between runs, and on the
/// result of the same name that is its next value.
constexpr llvm::StringLiteral kStateAttr = "kiln.state";
/// On the outermost module: a dictionary of strings for the artifact to hold.
constexpr llvm::StringLiteral kPropertiesAttr = "kiln.properties";
/// The nested module that holds the kernels.
constexpr llvm::StringLiteral kKernelsModule = "kernels";

/// The public functions of a model.
SmallVector<func::FuncOp> getEntryPoints(ModuleOp module);

/// The kernels of a model; none before fusion.
SmallVector<func::FuncOp> getKernels(ModuleOp module);

/// Erases the ops whose results nothing needs, and no more than that.
void eraseDeadOps(func::FuncOp function);

/// The `kiln.dims` name of a dimension; empty unless `tensor` is a function
/// argument that gives one.
StringRef getDimName(Value tensor, int64_t axis);

/// The names of the model's nodes that a location stands for, each once.
SmallVector<StringRef> getNodeNames(Location loc);

} // namespace kiln
