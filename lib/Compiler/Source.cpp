// Imports ONNX or parses MLIR, and applies the user's weights and shapes.

#include "Source.h"
#include "kiln/Compiler/Pipelines.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/Ops.h"
#include "kiln/Graph/Passes.h"
#include "kiln/Import/Onnx.h"
#include "kiln/Runtime/Format.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/SourceMgr.h"

namespace kiln {

/// Fixes or names the dynamic dimensions of an entry point's argument.
static llvm::Error setShape(func::FuncOp entry, BlockArgument argument,
                            ArrayRef<std::string> dims) {
  auto type = dyn_cast<RankedTensorType>(argument.getType());
  if (!type || type.getRank() != std::ssize(dims))
    return llvm::createStringError(
        llvm::formatv("it is {0}, but the given shape has {1} dimensions",
                      argument.getType(), dims.size()));
  SmallVector<int64_t> sizes;
  SmallVector<StringRef> names;
  for (auto [stated, dim] : llvm::zip_equal(type.getShape(), dims)) {
    bool isName = !dim.empty() && (llvm::isAlpha(dim[0]) || dim[0] == '_');
    int64_t size = ShapedType::kDynamic;
    if (!isName && (!llvm::to_integer(dim, size, 10) || size < 0))
      return llvm::createStringError("'" + dim + "' is not a size or a name");
    if (ShapedType::isStatic(stated) && size != stated)
      return llvm::createStringError(
          llvm::formatv("the size {0} is part of its type, so it cannot be {1}",
                        stated, dim));
    sizes.push_back(size);
    names.push_back(isName ? StringRef(dim) : "");
  }
  // The cast keeps the body valid until its types are refined.
  OpBuilder builder(entry.getBody());
  argument.setType(type.clone(sizes));
  auto cast = tensor::CastOp::create(builder, entry.getLoc(), type, argument);
  argument.replaceAllUsesExcept(cast, cast);
  entry.setArgAttr(argument.getArgNumber(), kDimsAttr,
                   builder.getStrArrayAttr(names));
  entry.setType(builder.getFunctionType(entry.front().getArgumentTypes(),
                                        entry.getResultTypes()));
  return llvm::Error::success();
}

static llvm::Error setInputShape(ModuleOp module, StringRef input,
                                 ArrayRef<std::string> dims) {
  SmallVector<std::string> names;
  for (func::FuncOp entry : getEntryPoints(module))
    for (BlockArgument argument : entry.getArguments()) {
      unsigned position = argument.getArgNumber();
      auto given = entry.getArgAttrOfType<StringAttr>(position, kNameAttr);
      names.push_back(given ? given.str() : "input" + std::to_string(position));
      if (names.back() != input)
        continue;
      if (llvm::Error error = setShape(entry, argument, dims))
        return llvm::createStringError(
            "input '" + input + "': " + llvm::toString(std::move(error)));
    }
  if (llvm::is_contained(names, input))
    return llvm::Error::success();
  return llvm::createStringError(
      "a shape is given for '" + input +
      "', but the model's inputs are: " + llvm::join(names, ", "));
}

/// Fills in the constants that name one of `weights`. One of the wrong size is
/// left for the verifier to report.
static void attachWeights(ModuleOp module,
                          const decltype(ModelSource::weights) &weights) {
  module.walk([&](ConstantOp constant) {
    auto resource =
        dyn_cast_if_present<DenseResourceElementsAttr>(constant.getValueAttr());
    if (!resource)
      return;
    auto found = weights.find(resource.getRawHandle().getKey().str());
    auto type = dyn_cast<RankedTensorType>(resource.getType());
    if (found != weights.end() && type && type.hasStaticShape() &&
        std::ssize(found->second) == type.getNumElements() * getByteWidth(type))
      constant.setValueAttr(getConstantAttr(
          type, UnmanagedAsmResourceBlob::allocateInferAlign(found->second)));
  });
}

constexpr int kMaxNesting = 500;

/// A weight is one long string, so this searches for quotes alone.
static size_t findEndOfString(StringRef text, size_t from) {
  for (size_t at = from; (at = text.find('"', at)) != StringRef::npos; ++at) {
    StringRef before = text.slice(from, at);
    if ((before.size() - before.rtrim('\\').size()) % 2 == 0)
      return at;
  }
  return text.size();
}

/// MLIR's parser recurses at each bracket and each sign, until the stack ends.
static bool nestsTooDeeply(StringRef text) {
  int depth = 0, signs = 0;
  for (size_t at = 0; at < text.size() && depth + signs <= kMaxNesting; ++at) {
    char c = text[at];
    if (c == '"') {
      at = findEndOfString(text, at + 1);
    } else if (text.substr(at).starts_with("//")) {
      at = std::min(text.find('\n', at), text.size());
    } else if (text.substr(at).starts_with("->")) {
      ++at;
    } else if (StringRef("([{<").contains(c)) {
      ++depth;
    } else if (StringRef(")]}>").contains(c)) {
      depth = std::max(depth - 1, 0);
    }
    signs = c == '-' ? signs + 1 : llvm::isSpace(c) ? signs : 0;
  }
  return depth + signs > kMaxNesting;
}

static LogicalResult checkRanks(ModuleOp module) {
  WalkResult walk = module.walk([](Operation *op) -> WalkResult {
    for (Type type :
         llvm::concat<Type>(op->getOperandTypes(), op->getResultTypes()))
      if (auto tensor = dyn_cast<RankedTensorType>(type);
          tensor && tensor.getRank() > kMaxRank)
        return emitError(op->getLoc(), "a tensor's rank is above ") << kMaxRank;
    return WalkResult::advance();
  });
  return failure(walk.wasInterrupted());
}

namespace {
struct Reader {
  using Buffer = std::unique_ptr<llvm::MemoryBuffer>;

  InFlightDiagnostic fail() { return emitError(UnknownLoc::get(context)); }

  LogicalResult read() {
    if (source.onnxBytes)
      return readOnnx(
          llvm::MemoryBuffer::getMemBuffer(*source.onnxBytes, source.path,
                                           /*RequiresNullTerminator=*/false),
          /*folder=*/"");
    if (source.mlirText)
      return readMLIR(
          llvm::MemoryBuffer::getMemBufferCopy(*source.mlirText, source.path));
    std::string extension = llvm::sys::path::extension(source.path).lower();
    bool isText = extension == ".mlir";
    auto file = llvm::MemoryBuffer::getFile(source.path, /*IsText=*/false,
                                            /*RequiresNullTerminator=*/isText);
    if (!file)
      return fail() << "cannot read the file: " << file.getError().message();
    if (const char *foreign =
            runtime::describeForeignFile((*file)->getBuffer()))
      return fail() << foreign;
    if (isText)
      return readMLIR(std::move(*file));
    if (extension != ".onnx")
      return fail() << "only .onnx and .mlir files can be compiled";
    StringRef folder = llvm::sys::path::parent_path(source.path);
    return readOnnx(std::move(*file), folder.empty() ? "." : folder);
  }

  LogicalResult readOnnx(Buffer file, StringRef folder) {
    ImportOptions importOptions{folder.str(), {}, options.probe.has_value()};
    importOptions.shapes.insert(options.shapes.begin(), options.shapes.end());
    module = importOnnx(std::move(file), context, importOptions);
    if (!module)
      return failure();
    (*module)->setAttr(kStageAttr,
                       StringAttr::get(context, getStageName(Stage::Import)));
    return verify(*module);
  }

  LogicalResult readMLIR(Buffer file) {
    StringRef text = file->getBuffer();
    if (text.consume_front("\xef\xbb\xbf"))
      file = llvm::MemoryBuffer::getMemBufferCopy(text,
                                                  file->getBufferIdentifier());
    if (nestsTooDeeply(file->getBuffer()))
      return fail() << "brackets nest more than " << kMaxNesting << " deep";
    auto sources = std::make_shared<llvm::SourceMgr>();
    sources->AddNewSourceBuffer(std::move(file), SMLoc());
    module = parseSourceFile<ModuleOp>(
        sources, ParserConfig(context, /*verifyAfterParse=*/false));
    if (!module || failed(checkRanks(*module)))
      return failure();
    attachWeights(*module, source.weights);
    if (failed(verify(*module)))
      return failure();
    return options.shapes.empty() ? success() : applyShapes();
  }

  LogicalResult applyShapes() {
    auto done = (*module)->getAttrOfType<StringAttr>(kStageAttr);
    if (done && done != getStageName(Stage::Import))
      return fail() << "shapes cannot change after the 'import' stage";
    for (const auto &[name, dims] : options.shapes)
      if (llvm::Error error = setInputShape(*module, name, dims))
        return fail() << llvm::toString(std::move(error));
    PassManager manager(context, ModuleOp::getOperationName());
    buildStage(manager, Stage::Import, options.optimize, /*forGpu=*/false);
    manager.addPass(createRefineShapesPass());
    return manager.run(*module);
  }

  const ModelSource &source;
  const CompileOptions &options;
  MLIRContext *context;
  OwningOpRef<ModuleOp> module = nullptr;
};
} // namespace

OwningOpRef<ModuleOp> readSource(const ModelSource &source,
                                 const CompileOptions &options,
                                 MLIRContext *context) {
  Reader reader{source, options, context};
  return succeeded(reader.read()) ? std::move(reader.module) : nullptr;
}

} // namespace kiln
