// Finds the pass behind an internal failure, and saves what it was given.

#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "mlir/Pass/PassManager.h"

#include <string>

namespace kiln {

/// Follows a compile that is being repeated, on one thread, because it failed.
class Reproducer {
public:
  /// Keeps the input of each pass of `manager`.
  void watch(mlir::PassManager &manager);
  /// Keeps the input of a step that is not a pass.
  void enter(llvm::StringRef step, mlir::ModuleOp module);

  /// The pass or step that began last.
  llvm::StringRef getCulprit() const { return culprit; }
  /// Writes the culprit's input to a temporary file, and returns a sentence
  /// that says how to run it. It is empty if there was no input.
  std::string save();

private:
  class Watcher;

  std::string culprit = "the importer";
  /// The culprit as a pass pipeline, if it is a pass.
  std::string pipeline;
  mlir::OwningOpRef<mlir::ModuleOp> input;
};

} // namespace kiln
