// The typical sizes that a user gives, as in `batch~8`, on their way to the
// entry points.

#pragma once

#include "kiln/Compiler/Compiler.h"

#include "mlir/IR/BuiltinOps.h"

namespace kiln {

/// The shapes of a compile, taken apart.
struct ShapeHints {
  static llvm::Expected<ShapeHints> parse(const CompileOptions &options);

  /// Gives `kTypicalAttr` to the inputs of `module`, which has `shapes`.
  void applyTo(mlir::ModuleOp module) const;

  /// The sizes and names alone.
  decltype(CompileOptions::shapes) shapes;
  /// What follows each `~`, or 0.
  std::map<std::string, std::vector<int64_t>> stated;
  decltype(CompileOptions::exampleShapes) examples;
};

/// What users call an argument of an entry point.
std::string getInputName(mlir::BlockArgument argument);

} // namespace kiln
