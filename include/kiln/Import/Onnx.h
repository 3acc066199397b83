// Translates an ONNX model into the kiln dialect.

#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/MemoryBuffer.h"

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace kiln {

/// On a result that `ImportOptions::exposesTensors` added: its node's name.
constexpr llvm::StringLiteral kNodeAttr = "onnx.node";

struct Definitions;

struct ImportOptions {
  /// The folder that holds the model's external weight files. If it is empty,
  /// a model that has any is refused.
  std::string folder;
  /// Gives the bytes of such a file from an offset, up to a length.
  std::function<llvm::Expected<std::unique_ptr<llvm::MemoryBuffer>>(
      llvm::StringRef path, uint64_t offset, uint64_t length)>
      readFile;
  /// Replaces the dimensions that the model declares for an input. Each entry
  /// is a size, such as "3", or the name of a symbol, such as "batch".
  /// The other inputs follow where they share a dimension's name.
  llvm::StringMap<std::vector<std::string>> shapes;
  /// Adds a result for each output of each node in the main graph.
  bool exposesTensors = false;
  /// The user's own operators. An import uses them up.
  Definitions *definitions = nullptr;
};

/// Builds a module whose one entry point, `@main`, computes the model. Weights
/// are not copied: they point into `model` and keep it alive. On failure,
/// returns null after emitting one error, with no location, that lists every
/// node that cannot be compiled.
mlir::OwningOpRef<mlir::ModuleOp>
importOnnx(std::unique_ptr<llvm::MemoryBuffer> model,
           mlir::MLIRContext *context, const ImportOptions &options = {});

/// The locations of the external files that the model names, used or not. A
/// damaged model names none.
std::vector<std::string>
listExternalFiles(std::unique_ptr<llvm::MemoryBuffer> model);

struct OnnxTensor {
  std::string name;
  mlir::ElementsAttr value;
  /// What the elements of `value` stand for.
  mlir::Type elementType;
};

/// Reads a `TensorProto`, as ONNX's test data has them.
llvm::Expected<OnnxTensor>
readOnnxTensor(std::unique_ptr<llvm::MemoryBuffer> file,
               mlir::MLIRContext *context);

} // namespace kiln
