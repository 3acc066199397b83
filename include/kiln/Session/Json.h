// What reports share to write JSON.

#pragma once

#include "llvm/Support/JSON.h"

#include <cmath>

namespace kiln::tools {

/// Names come from the model's file, so they may be any bytes.
inline llvm::json::Value jsonText(llvm::StringRef text) {
  return llvm::json::isUTF8(text) ? text.str() : llvm::json::fixUTF8(text);
}

/// JSON has no NaN or infinity.
inline llvm::json::Value jsonNumber(double value) {
  return std::isfinite(value) ? llvm::json::Value(value) : nullptr;
}

} // namespace kiln::tools
