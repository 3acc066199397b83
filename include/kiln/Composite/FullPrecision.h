// The mark of a matmul that is arithmetic, and no layer of the model.

#pragma once

#include "llvm/ADT/StringRef.h"

namespace kiln {

/// On a matmul, and later on its kernel: it is neither quantised nor rounded to
/// 16 bits or TF32, whatever the options ask of the model's layers.
constexpr llvm::StringLiteral kFullPrecisionAttr = "kiln.full_precision";

} // namespace kiln
