// The stages of a compile, as pass pipelines.

#pragma once

#include "mlir/Pass/PassManager.h"

#include <optional>

namespace kiln {

/// On the module: the last stage that ran.
constexpr llvm::StringLiteral kStageAttr = "kiln.stage";
/// On the module: present if its stages were those of `-O0`.
constexpr llvm::StringLiteral kPlainAttr = "kiln.plain";

enum class Stage : uint8_t {
  Import,
  Graph,
  Fusion,
  Linalg,
  Schedule,
  Loops,
  Host,
  LLVM
};

llvm::StringRef getStageName(Stage stage);
std::optional<Stage> parseStage(llvm::StringRef name);

/// Adds the passes of one stage, and one that records the stage on the module.
/// The `import` stage is what a hand-written model needs once it is parsed.
void buildStage(mlir::OpPassManager &manager, Stage stage, bool optimize,
                bool forGpu);

/// Registers the dialects that a model may hold at any stage.
void registerDialects(mlir::DialectRegistry &registry);

/// Makes Kiln's passes and pipelines, and the upstream passes that they use,
/// available by name.
void registerPassesAndPipelines();

} // namespace kiln
