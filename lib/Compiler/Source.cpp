// Imports ONNX or parses MLIR, and applies the user's weights and shapes.

#include "Source.h"
#include "Definitions.h"
#include "Hints.h"
#include "kiln/Compiler/Pipelines.h"
#include "kiln/Compiler/Snapshot.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/Ops.h"
#include "kiln/Graph/Passes.h"
#include "kiln/Import/Onnx.h"
#include "kiln/Import/SharedDims.h"
#include "kiln/Runtime/Format.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/SourceMgr.h"

namespace kiln {

static void retype(func::FuncOp entry, BlockArgument argument,
                   ArrayRef<int64_t> sizes, ArrayRef<StringRef> names) {
  // The cast keeps the body valid until its types are refined.
  OpBuilder builder(entry.getBody());
  auto type = cast<RankedTensorType>(argument.getType());
  argument.setType(type.clone(sizes));
  auto cast = tensor::CastOp::create(builder, entry.getLoc(), type, argument);
  argument.replaceAllUsesExcept(cast, cast);
  entry.setArgAttr(argument.getArgNumber(), kDimsAttr,
                   builder.getStrArrayAttr(names));
  entry.setType(builder.getFunctionType(entry.front().getArgumentTypes(),
                                        entry.getResultTypes()));
}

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
  retype(entry, argument, sizes, names);
  return llvm::Error::success();
}

static SmallVector<StringRef> getDimNames(func::FuncOp entry,
                                          BlockArgument argument) {
  auto names =
      entry.getArgAttrOfType<ArrayAttr>(argument.getArgNumber(), kDimsAttr);
  return names ? llvm::to_vector(names.getAsValueRange<StringAttr>())
               : SmallVector<StringRef>();
}

static void followSharedDims(func::FuncOp entry, BlockArgument argument,
                             const SharedDims &shared) {
  SmallVector<StringRef> names = getDimNames(entry, argument);
  if (llvm::none_of(names, [&](StringRef name) { return shared.lookup(name); }))
    return;
  auto sizes = llvm::to_vector(cast<ShapedType>(argument.getType()).getShape());
  for (auto [size, name] : llvm::zip_equal(sizes, names))
    if (auto given = shared.lookup(name); given && ShapedType::isDynamic(size))
      name = llvm::to_integer(*given, size, 10) ? "" : *given;
  retype(entry, argument, sizes, names);
}

static llvm::Error setShapes(ModuleOp module,
                             const decltype(CompileOptions::shapes) &shapes) {
  SmallVector<std::string> inputs;
  for (func::FuncOp entry : getEntryPoints(module)) {
    SharedDims shared;
    SmallVector<BlockArgument> others;
    for (BlockArgument argument : entry.getArguments()) {
      auto given = shapes.find(inputs.emplace_back(getInputName(argument)));
      if (given == shapes.end()) {
        others.push_back(argument);
        continue;
      }
      for (auto [name, dim] :
           llvm::zip(getDimNames(entry, argument), given->second))
        shared.replace(name, dim);
      if (llvm::Error error = setShape(entry, argument, given->second))
        return llvm::createStringError("input '" + given->first + "': " +
                                       llvm::toString(std::move(error)));
    }
    for (BlockArgument argument : others)
      followSharedDims(entry, argument, shared);
  }
  for (const std::string &name : llvm::make_first_range(shapes))
    if (!llvm::is_contained(inputs, name))
      return llvm::createStringError(
          "a shape is given for '" + name +
          "', but the model's inputs are: " + llvm::join(inputs, ", "));
  return llvm::Error::success();
}

/// The one of `weights` that `value` names, or else `value`. One of the wrong
/// size is left for the verifier to report.
static Attribute findWeight(Attribute value, const Snapshot::Arrays &weights) {
  auto resource = dyn_cast_if_present<DenseResourceElementsAttr>(value);
  if (!resource)
    return value;
  auto found = weights.find(resource.getRawHandle().getKey().str());
  auto type = dyn_cast<RankedTensorType>(resource.getType());
  if (found == weights.end() || !type || !type.hasStaticShape())
    return value;
  ArrayRef bytes(found->second->getBufferStart(),
                 found->second->getBufferEnd());
  if (std::ssize(bytes) != type.getNumElements() * getByteWidth(type))
    return value;
  auto release = [owner = found->second](void *, size_t, size_t) {};
  return getConstantAttr(type, AsmResourceBlob(bytes, /*dataAlignment=*/1,
                                               std::move(release),
                                               /*dataIsMutable=*/false));
}

/// Fills in the constants and initial states that name one of `weights`.
static void attachWeights(ModuleOp module, const Snapshot::Arrays &weights) {
  module.walk([&](ConstantOp constant) {
    constant.setValueAttr(cast_if_present<ElementsAttr>(
        findWeight(constant.getValueAttr(), weights)));
  });
  AttrTypeReplacer replacer;
  replacer.addReplacement([&](DenseResourceElementsAttr resource) {
    return findWeight(resource, weights);
  });
  module.walk([&](func::FuncOp function) {
    if (ArrayAttr attributes = function.getArgAttrsAttr())
      function.setArgAttrsAttr(cast<ArrayAttr>(replacer.replace(attributes)));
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

/// By the extension, or else by the bytes: the tags and lengths of protobuf are
/// control characters.
static bool isText(StringRef path, StringRef contents) {
  if (path.ends_with_insensitive(".mlir"))
    return true;
  return !path.ends_with_insensitive(".onnx") && !contents.empty() &&
         llvm::none_of(contents.take_front(4096), [](unsigned char c) {
           return c < ' ' && !llvm::isSpace(c);
         });
}

StringRef getFolder(StringRef path) {
  StringRef folder = llvm::sys::path::parent_path(path);
  return folder.empty() ? "." : folder;
}

ModelSource ModelSource::withSnapshot() const {
  ModelSource source = *this;
  if (!snapshot)
    source.snapshot = std::make_shared<Snapshot>();
  return source;
}

std::vector<std::string> listSourceFiles(const ModelSource &source) {
  std::vector<std::string> paths;
  for (const OperatorSource &given : llvm::make_second_range(source.operators))
    llvm::append_range(paths, listSourceFiles(getSource(given, source)));
  if (source.onnxBytes || source.mlirText)
    return paths;
  paths.push_back(source.path);
  auto file = llvm::expectedToOptional(
      source.withSnapshot().snapshot->read(source.path));
  if (file && !isText(source.path, (*file)->getBuffer()))
    for (const std::string &location : listExternalFiles(std::move(*file)))
      paths.push_back((getFolder(source.path) + "/" + location).str());
  return paths;
}

namespace {
struct Reader {
  using Buffer = std::unique_ptr<llvm::MemoryBuffer>;

  InFlightDiagnostic fail() { return emitError(UnknownLoc::get(context)); }

  LogicalResult read() {
    if (llvm::Error error = ShapeHints::parse(options).moveInto(hints))
      return fail() << llvm::toString(std::move(error));
    if (failed(readModule()))
      return failure();
    if (!isPastImport())
      hints.applyTo(*module);
    return success();
  }

  bool isPastImport() {
    auto done = (*module)->getAttrOfType<StringAttr>(kStageAttr);
    return done && done != getStageName(Stage::Import);
  }

  LogicalResult readModule() {
    if (source.onnxBytes)
      return readOnnx(
          llvm::MemoryBuffer::getMemBuffer(*source.onnxBytes, source.path,
                                           /*RequiresNullTerminator=*/false),
          /*folder=*/"");
    if (source.mlirText)
      return readMLIR(
          llvm::MemoryBuffer::getMemBufferCopy(*source.mlirText, source.path));
    llvm::Expected<Buffer> file = source.snapshot->read(source.path);
    if (!file)
      return fail() << "cannot read the file: "
                    << llvm::toString(file.takeError());
    StringRef contents = (*file)->getBuffer();
    if (const char *foreign = runtime::describeForeignFile(contents))
      return fail() << foreign;
    if (runtime::startsLikeArtifact(contents))
      return fail() << "the model is already compiled; load it, or give its "
                       "source to compile it again";
    if (isText(source.path, contents))
      return readMLIR(std::move(*file));
    return readOnnx(std::move(*file), getFolder(source.path));
  }

  LogicalResult readOnnx(Buffer file, StringRef folder) {
    llvm::Expected<Definitions> definitions = readDefinitions(source, context);
    if (!definitions)
      return fail() << llvm::toString(definitions.takeError());
    // Kernels need their final names before their launches are inlined.
    OwningOpRef<ModuleOp> holder = ModuleOp::create(UnknownLoc::get(context));
    moveKernels(*definitions, *holder);
    ImportOptions importOptions;
    importOptions.definitions = &*definitions;
    importOptions.folder = folder;
    importOptions.readFile = [&](StringRef path, uint64_t at, uint64_t length) {
      return source.snapshot->read(path, at, length);
    };
    importOptions.exposesTensors = options.probe.has_value();
    importOptions.shapes.insert(hints.shapes.begin(), hints.shapes.end());
    module = importOnnx(std::move(file), context, importOptions);
    if (!module)
      return failure();
    if (Operation *kernels = holder->lookupSymbol(kKernelsModule))
      kernels->moveBefore(module->getBody(), module->getBody()->end());
    if (llvm::Error error = source.snapshot->checkFilesAgree())
      return fail() << llvm::toString(std::move(error));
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
    const Snapshot::Arrays &weights = source.snapshot->copy(source.weights);
    if (llvm::is_contained(llvm::make_second_range(weights), nullptr))
      return fail() << "out of memory for a copy of the weights";
    attachWeights(*module, weights);
    if (failed(verify(*module)))
      return failure();
    llvm::Expected<Definitions> definitions = readDefinitions(source, context);
    if (llvm::Error error = definitions ? link(std::move(*definitions), *module)
                                        : definitions.takeError())
      return fail() << llvm::toString(std::move(error));
    return options.shapes.empty() ? success() : applyShapes();
  }

  LogicalResult applyShapes() {
    if (isPastImport())
      return fail() << "shapes cannot change after the 'import' stage";
    if (llvm::Error error = setShapes(*module, hints.shapes))
      return fail() << llvm::toString(std::move(error));
    PassManager manager(context, ModuleOp::getOperationName());
    buildImportStage(manager, options.optimize);
    manager.addPass(createRefineShapesPass());
    return manager.run(*module);
  }

  ModelSource source;
  const CompileOptions &options;
  MLIRContext *context;
  OwningOpRef<ModuleOp> module = nullptr;
  ShapeHints hints = {};
};
} // namespace

OwningOpRef<ModuleOp> readSource(const ModelSource &source,
                                 const CompileOptions &options,
                                 MLIRContext *context) {
  Reader reader{source.withSnapshot(), options, context};
  return succeeded(reader.read()) ? std::move(reader.module) : nullptr;
}

} // namespace kiln
