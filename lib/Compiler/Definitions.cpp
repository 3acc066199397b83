// A definition is read as a model of its own, whose entry points are the
// candidates for each call. Only an ONNX function has to wait for its node,
// since it has no types.

#include "Definitions.h"
#include "Raising.h"
#include "Source.h"
#include "kiln/Compiler/Pipelines.h"
#include "kiln/Compiler/Snapshot.h"
#include "kiln/Composite/Calls.h"
#include "kiln/Composite/NarrowTypes.h"
#include "kiln/Composite/Ops.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/Ops.h"
#include "kiln/Dialect/Program.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"

namespace kiln {

using llvm::createStringError;
using llvm::Expected;

/// "ops.mlir:mish" is a file and a function, but "a:b.mlir" only a file.
static std::pair<StringRef, StringRef> splitFunction(StringRef path) {
  auto [file, function] = path.rsplit(':');
  if (function.contains('/') || !(file.ends_with_insensitive(".mlir") ||
                                  file.ends_with_insensitive(".onnx")))
    return {path, ""};
  function.consume_front("@");
  return {file, function};
}

ModelSource getSource(const OperatorSource &given, const ModelSource &model) {
  // A snapshot holds the weights of one source only.
  return {.path = splitFunction(given.path).first.str(),
          .onnxBytes = given.onnxBytes,
          .mlirText = given.mlirText,
          .weights = given.weights,
          .snapshot = given.weights.empty() ? model.snapshot : nullptr};
}

static Expected<Definition> readOnnxFunction(const ModelSource &source,
                                             StringRef name) {
  Definition definition;
  auto &[model, function, folder] = definition.onnx.emplace();
  function = name;
  if (source.onnxBytes) {
    model = llvm::MemoryBuffer::getMemBufferCopy(*source.onnxBytes);
    return definition;
  }
  if (llvm::Error error = source.snapshot->read(source.path).moveInto(model))
    return createStringError(source.path + ": cannot read the file: " +
                             llvm::toString(std::move(error)));
  folder = getFolder(source.path);
  return definition;
}

/// Takes `source` through the `import` stage. An error names its own file.
static Expected<OwningOpRef<ModuleOp>> readModule(const ModelSource &source,
                                                  MLIRContext *context) {
  SmallVector<std::string> errors;
  ScopedDiagnosticHandler handler(context, [&](Diagnostic &diagnostic) {
    std::string where = source.path;
    if (auto place = diagnostic.getLocation()->findInstanceOf<FileLineColLoc>())
      where += llvm::formatv(":{0}:{1}", place.getLine(), place.getColumn());
    if (diagnostic.getSeverity() == DiagnosticSeverity::Error)
      errors.push_back(where + ": " + diagnostic.str());
  });
  OwningOpRef<ModuleOp> module = readSource(source, {}, context);
  PassManager manager(context, ModuleOp::getOperationName());
  buildImportStage(manager);
  if (!module || failed(manager.run(*module)))
    return createStringError(llvm::join(errors, "\n"));
  return module;
}

static Expected<Definition>
readFunctions(const ModelSource &source, StringRef name, MLIRContext *context) {
  Definition definition;
  if (llvm::Error error =
          readModule(source, context).moveInto(definition.functions))
    return error;
  SmallVector<std::string> others;
  for (func::FuncOp function : getEntryPoints(*definition.functions)) {
    std::string spelled = "@" + function.getName().str();
    if (!name.empty() && function.getName() != name) {
      others.push_back(spelled);
      function.erase();
      continue;
    }
    for (unsigned index : llvm::seq(function.getNumArguments()))
      if (function.getArgAttr(index, kStateAttr))
        return createStringError(
            source.path +
            ": a definition cannot keep state or draw random numbers");
    for (unsigned index : llvm::seq(function.getNumResults()))
      if (function.getResultAttr(index, composite::kNarrowAttr))
        return createStringError(
            source.path + ": only an ONNX function can give a narrow type");
    raiseElementwiseOps(function);
    function->setLoc(
        NameLoc::get(StringAttr::get(context, spelled + " in " + source.path)));
  }
  if (getEntryPoints(*definition.functions).empty())
    return createStringError(source.path + " has no public function @" + name +
                             "; it has " + llvm::join(others, ", "));
  return definition;
}

static Expected<Definition> read(const OperatorSource &given,
                                 const ModelSource &model,
                                 MLIRContext *context) {
  if (given.path.empty())
    return Definition();
  auto [file, function] = splitFunction(given.path);
  ModelSource source = getSource(given, model);
  if (!function.empty() && file.ends_with_insensitive(".onnx"))
    return readOnnxFunction(source, function);
  return readFunctions(source, function, context);
}

Expected<Definitions> readDefinitions(const ModelSource &model,
                                      MLIRContext *context) {
  Definitions definitions;
  for (const auto &[name, given] : model.operators)
    if (llvm::Error error =
            read(given, model, context).moveInto(definitions[name]))
      return createStringError("operator '" + name +
                               "': " + llvm::toString(std::move(error)));
  return definitions;
}

void moveKernels(Definitions &definitions, ModuleOp model) {
  for (Definition &definition : llvm::make_second_range(definitions)) {
    if (!definition.functions || getKernels(*definition.functions).empty())
      continue;
    auto kernels = model.lookupSymbol<ModuleOp>(kKernelsModule);
    if (!kernels) {
      auto builder = OpBuilder::atBlockEnd(model.getBody());
      kernels = ModuleOp::create(builder, model.getLoc(), kKernelsModule);
    }
    SymbolTable symbols(kernels);
    DenseMap<Attribute, SymbolRefAttr> renamed;
    for (func::FuncOp kernel : getKernels(*definition.functions)) {
      SymbolRefAttr old = getKernelSymbol(kernel);
      kernel->remove();
      symbols.insert(kernel);
      renamed[old] = getKernelSymbol(kernel);
    }
    definition.functions->walk([&](LaunchOp launch) {
      launch.setKernelAttr(renamed.at(launch.getKernel()));
    });
  }
}

llvm::Error link(Definitions definitions, ModuleOp module) {
  moveKernels(definitions, module);
  llvm::StringSet<> called;
  module.walk([&](composite::CallOp call) { called.insert(call.getCallee()); });
  SymbolTable symbols(module);
  for (auto &[name, definition] : definitions) {
    if (!called.contains(name))
      return createStringError("a definition is given for '" + name +
                               "', but the model has no composite.call of it");
    if (!definition.functions)
      return createStringError("operator '" + name +
                               "': this kind of function needs an ONNX node; "
                               "give an .mlir file or a whole ONNX model");
    for (func::FuncOp function : getEntryPoints(*definition.functions)) {
      function->remove();
      function.setPrivate();
      function->setAttr(composite::kDefinesAttr,
                        StringAttr::get(module.getContext(), name));
      symbols.insert(function);
    }
  }
  return llvm::Error::success();
}

} // namespace kiln
