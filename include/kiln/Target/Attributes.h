// What the outermost module records of its target, and asks of any target.

#pragma once

#include "mlir/IR/Operation.h"

namespace kiln {

/// The name of the target.
constexpr llvm::StringLiteral kTargetAttr = "kiln.target";
/// Present if f32 contractions may round their operands to TF32.
constexpr llvm::StringLiteral kTF32Attr = "kiln.tf32";
/// Present if no schedule is to use Winograd's or Strassen's algorithm unasked.
constexpr llvm::StringLiteral kNoWinogradAttr = "kiln.no_winograd";
/// Present if each kernel is to keep its own launch, as the tuner times those.
constexpr llvm::StringLiteral kNoChainsAttr = "kiln.no_chains";

/// The target that the modules around `op` name, or `native` if none does.
llvm::StringRef getTargetName(mlir::Operation *op);

} // namespace kiln
