// The operators that a user defines, once their files have been read.

#pragma once

#include "kiln/Import/Onnx.h"

#include <map>

namespace kiln {

/// With neither member set, the caller makes a definition for each distinct
/// node on request. The import then fails, and gives `kRequest` and the name to
/// define as the reason for each node that still lacks one.
struct Definition {
  /// Public functions past the `import` stage, of which the first that fits a
  /// node is inlined.
  mlir::OwningOpRef<mlir::ModuleOp> functions;

  /// One of an ONNX model's own functions.
  struct OnnxFunction {
    std::unique_ptr<llvm::MemoryBuffer> model;
    std::string name;
    /// As in `ImportOptions`.
    std::string folder;
  };
  std::optional<OnnxFunction> onnx;
};

/// By the operator's name, which starts with any domain but the standard one.
struct Definitions : std::map<std::string, Definition> {};

constexpr llvm::StringLiteral kRequest = "needs a definition named ";

} // namespace kiln
