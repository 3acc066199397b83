// Imports the nodes whose operators the user has defined.

#pragma once

#include "Graph.h"
#include "kiln/Import/Definitions.h"

namespace kiln::onnx {

class UserOperators {
public:
  UserOperators(GraphImporter &importer, const ImportOptions &options);

  /// Reads the ONNX functions, and checks that the model uses each definition.
  llvm::Error prepare();
  bool defines(StringRef name) const;
  void import(StringRef name, Node &node);

private:
  /// A function in another file than the model.
  struct Library {
    std::unique_ptr<ModelFile> file;
    std::unique_ptr<GraphImporter> importer;
    const proto::FunctionProto *function = nullptr;
  };

  llvm::Error open(Definition::OnnxFunction &source, Library &library);
  void callOnnx(const Library &library, Node &node);
  void callMlir(ModuleOp module, Node &node, bool isGeneric);
  std::string describe(StringRef name, Node &node);

  GraphImporter &importer;
  GraphBuilder &b;
  const ImportOptions &options;
  llvm::StringMap<Library> libraries;
};

} // namespace kiln::onnx
