// The stages of a compile, as pass pipelines.

#pragma once

#include "kiln/Target/Registry.h"

#include "mlir/Pass/PassManager.h"

namespace kiln {

/// On the module: the last stage that ran.
constexpr llvm::StringLiteral kStageAttr = "kiln.stage";
/// On the module: present if its stages were those of `-O0`.
constexpr llvm::StringLiteral kPlainAttr = "kiln.plain";

/// The targets that are part of Kiln.
const TargetRegistry &getBuiltinTargets();

/// Adds the passes of one stage, and one that records the stage on the module.
void buildStage(mlir::OpPassManager &manager, Stage stage, const Target &target,
                bool optimize);

/// The same for `import`, which needs no target. It is what a hand-written
/// model needs once it is parsed.
void buildImportStage(mlir::OpPassManager &manager, bool optimize = true);

/// Registers the dialects that a model may hold at any stage, and `targets`.
void registerDialects(mlir::DialectRegistry &registry,
                      const TargetRegistry &targets = getBuiltinTargets());

/// Makes Kiln's passes and pipelines, those of `targets`, and the upstream
/// passes that they use, available by name.
void registerPassesAndPipelines(
    const TargetRegistry &targets = getBuiltinTargets());

} // namespace kiln
