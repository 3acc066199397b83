// What the compiler needs of the thing that it compiles for. Code outside a
// target's folder asks this interface, and never which target it has.

#pragma once

#include "kiln/Target/Stage.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/PassManager.h"

namespace kiln {

class Target {
public:
  virtual ~Target() = default;

  /// Adds the target's passes for `stage`, which follow those that all targets
  /// share. `schedule`, `tile`, `loops` and `llvm` have only the target's.
  virtual void buildStage(mlir::OpPassManager &manager, Stage stage) const = 0;
  /// The same for `-O0`.
  virtual void buildPlainStage(mlir::OpPassManager &manager,
                               Stage stage) const = 0;
};

} // namespace kiln
