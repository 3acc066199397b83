// Drives one compile: reads the model, runs the stages that it has not been
// through, writes the result, and words any error for the user.

#include "kiln/Compiler/Compiler.h"
#include "Probe.h"
#include "Reproducer.h"
#include "kiln/Codegen/CPU/Passes.h"
#include "kiln/Codegen/ObjectCode.h"
#include "kiln/Compiler/ArtifactWriter.h"
#include "kiln/Compiler/Files.h"
#include "kiln/Compiler/Pipelines.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/Ops.h"
#include "kiln/Graph/Passes.h"
#include "kiln/Import/Onnx.h"
#include "kiln/Target/CpuTarget.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Support/Timing.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CrashRecoveryContext.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/TargetParser/Triple.h"

#include <cstdlib>

#include <sys/mman.h>
#include <unistd.h>

namespace kiln {

using Emit = CompileOptions::Emit;

static bool isSwitchedOn(const char *variable) {
  return StringRef(std::getenv(variable)) == "1";
}

static Stage getNext(Stage stage) {
  return static_cast<Stage>(static_cast<int>(stage) + 1);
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

namespace {
class Compilation {
public:
  Compilation(const ModelSource &source, const CompileOptions &options)
      : source(source), options(options), optimize(options.optimize) {
    DialectRegistry registry;
    registerDialects(registry);
    context.appendDialectRegistry(registry);
    context.loadDialect<KilnDialect>();
    context.printOpOnDiagnostic(false);
    context.getDiagEngine().registerHandler(
        [this](Diagnostic &diagnostic) { record(diagnostic); });
    timer.setEnabled(isSwitchedOn("KILN_TIMING"));
    timing = timer.getRootScope();
  }

  LogicalResult run(raw_ostream &os) {
    bool isDone = false;
    hasCrashed = !llvm::CrashRecoveryContext().RunSafely([&] {
      isDone = succeeded(chooseLastStage()) && succeeded(load()) &&
               succeeded(probe()) && succeeded(chooseTarget()) &&
               succeeded(runStages()) && succeeded(write(os));
    });
    return success(isDone);
  }

  llvm::Expected<std::vector<NodeTensor>> listTensors() {
    if (failed(load()) || failed(probe()))
      return getErrors();
    return std::move(probed);
  }

  llvm::Error getErrors() const {
    return llvm::createStringError(llvm::join(errors, "\n"));
  }

  /// After a crash the state is unknown, so this object must not be destroyed.
  bool crashed() const { return hasCrashed; }
  bool failedInternally() const {
    return hasCrashed || errors.empty() || !internalError.empty();
  }

  /// Repeats a compile that failed internally, to find where.
  llvm::Error diagnose() {
    context.disableMultithreading();
    reproducer = std::make_unique<Reproducer>();
    std::string message = source.path + ": error: internal failure";
    if (succeeded(run(llvm::nulls())))
      return llvm::createStringError(message + " that did not happen again");
    message += " in " + reproducer->getCulprit().str() + ": ";
    if (hasCrashed)
      message += "it crashed";
    else
      message += internalError.empty() ? "it gave no reason" : internalError;
    return llvm::createStringError(
        message + "\nThis is a bug in Kiln; please report it. " +
        reproducer->save());
  }

private:
  InFlightDiagnostic fail() { return emitError(UnknownLoc::get(&context)); }

  /// Notes are left out, as they quote IR.
  void record(Diagnostic &diagnostic) {
    if (diagnostic.getSeverity() != DiagnosticSeverity::Error)
      return;
    Location loc = diagnostic.getLocation();
    std::string message;
    llvm::raw_string_ostream os(message);
    os << source.path;
    if (auto place = loc->findInstanceOf<FileLineColLoc>();
        place && place.getLine() > 0)
      os << ':' << place.getLine() << ':' << place.getColumn();
    os << ": error: ";
    if (SmallVector<StringRef> nodes = getNodeNames(loc); !nodes.empty())
      os << llvm::join(nodes, ", ") << ": ";
    std::string text = StringRef(diagnostic.str()).rtrim().str();
    os << text;
    if (isLoaded && internalError.empty() && speaksOfIR(text))
      internalError = StringRef(text).split('\n').first;
    if (!llvm::is_contained(errors, message))
      errors.push_back(std::move(message));
  }

  bool writesMLIR() const {
    return options.emit == Emit::MLIR || !options.stopAfter.empty();
  }

  FailureOr<Stage> findStage(StringRef name) {
    if (std::optional<Stage> stage = parseStage(name))
      return *stage;
    return fail() << "unknown stage '" << name << "'; the stages are "
                  << llvm::join(getStageNames(), ", ");
  }

  LogicalResult chooseLastStage() {
    if (options.stopAfter.empty()) {
      last = writesMLIR() ? Stage::Loops : Stage::LLVM;
      return success();
    }
    FailureOr<Stage> stage = findStage(options.stopAfter);
    last = stage.value_or(last);
    return stage;
  }

  LogicalResult load() {
    TimingScope scope = timing.nest("Read the model");
    if (source.onnxBytes)
      return loadOnnx(
          llvm::MemoryBuffer::getMemBuffer(*source.onnxBytes, source.path,
                                           /*RequiresNullTerminator=*/false),
          /*folder=*/"");
    if (source.mlirText)
      return loadMLIR(
          llvm::MemoryBuffer::getMemBufferCopy(*source.mlirText, source.path));
    std::string extension = llvm::sys::path::extension(source.path).lower();
    bool isText = extension == ".mlir";
    auto file = llvm::MemoryBuffer::getFile(source.path, /*IsText=*/false,
                                            /*RequiresNullTerminator=*/isText);
    if (!file)
      return fail() << "cannot read the file: " << file.getError().message();
    if (isText)
      return loadMLIR(std::move(*file));
    if (extension != ".onnx")
      return fail() << "only .onnx and .mlir files can be compiled";
    StringRef folder = llvm::sys::path::parent_path(source.path);
    return loadOnnx(std::move(*file), folder.empty() ? "." : folder);
  }

  LogicalResult loadOnnx(std::unique_ptr<llvm::MemoryBuffer> file,
                         StringRef folder) {
    ImportOptions importOptions{folder.str(), {}, options.probe.has_value()};
    importOptions.shapes.insert(options.shapes.begin(), options.shapes.end());
    module = importOnnx(std::move(file), &context, importOptions);
    if (!module)
      return failure();
    (*module)->setAttr(kStageAttr,
                       StringAttr::get(&context, getStageName(Stage::Import)));
    next = Stage::Graph;
    return verify(*module);
  }

  LogicalResult loadMLIR(std::unique_ptr<llvm::MemoryBuffer> file) {
    auto sources = std::make_shared<llvm::SourceMgr>();
    sources->AddNewSourceBuffer(std::move(file), SMLoc());
    module = parseSourceFile<ModuleOp>(
        sources, ParserConfig(&context, /*verifyAfterParse=*/false));
    if (!module)
      return failure();
    attachWeights(*module, source.weights);
    if (failed(verify(*module)))
      return failure();
    auto done = (*module)->getAttrOfType<StringAttr>(kStageAttr);
    if (done && failed(resumeAfter(done)))
      return failure();
    return options.shapes.empty() ? success() : applyShapes();
  }

  LogicalResult applyShapes() {
    if (next > Stage::Graph)
      return fail() << "shapes cannot change after the 'import' stage";
    for (const auto &[name, dims] : options.shapes)
      if (llvm::Error error = setInputShape(*module, name, dims))
        return fail() << llvm::toString(std::move(error));
    PassManager manager(&context, ModuleOp::getOperationName());
    buildStage(manager, Stage::Import, optimize);
    manager.addPass(createRefineShapesPass());
    next = Stage::Graph;
    return manager.run(*module);
  }

  LogicalResult resumeAfter(StringRef name) {
    FailureOr<Stage> done = findStage(name);
    if (failed(done))
      return failure();
    if (*done > last)
      return fail() << "the model is already past the '" << getStageName(last)
                    << "' stage";
    for (func::FuncOp kernel : getKernels(*module))
      if (kernel.isExternal())
        return emitError(kernel.getLoc(), "kernel '")
               << kernel.getName() << "' has no body";
    next = getNext(*done);
    if ((*module)->hasAttr(kPlainAttr))
      optimize = false;
    else if (*done > Stage::Import && !optimize)
      return fail() << "the model is partly optimised, so -O0 is too late";
    return success();
  }

  LogicalResult probe() {
    isLoaded = true;
    if (!options.probe)
      return success();
    if (next > Stage::Graph)
      return fail() << "the model is past the 'import' stage, so its nodes "
                       "are gone";
    probed = applyProbe(*module, *options.probe);
    return success();
  }

  LogicalResult chooseTarget() {
    auto recorded = (*module)->getAttrOfType<StringAttr>(kTargetAttr);
    bool isRequested = options.target != CompileOptions().target;
    if (recorded && isRequested && recorded != options.target &&
        next > Stage::Graph)
      return fail() << "the model is partly compiled for '"
                    << recorded.getValue() << "', not for '" << options.target
                    << "'";
    StringRef name =
        recorded && !isRequested ? recorded.getValue() : options.target;
    llvm::Expected<CpuTarget> found = lookupCpuTarget(name);
    if (!found)
      return fail() << llvm::toString(found.takeError());
    target = std::move(*found);
    (*module)->setAttr(kTargetAttr, StringAttr::get(&context, name));
    if (!options.winograd)
      (*module)->setAttr(kNoWinogradAttr, UnitAttr::get(&context));
    if (!optimize)
      (*module)->setAttr(kPlainAttr, UnitAttr::get(&context));
    return success();
  }

  LogicalResult runStage(Stage stage) {
    TimingScope scope = timing.nest(getStageName(stage));
    PassManager manager(&context, ModuleOp::getOperationName());
    manager.enableVerifier(stage == Stage::Import ||
                           isSwitchedOn("KILN_VERIFY"));
    manager.enableTiming(scope);
    if (reproducer)
      reproducer->watch(manager);
    buildStage(manager, stage, optimize);
    if (failed(manager.run(*module)))
      return failure();
    // These two replace weights, by folding and by packing.
    if (stage == Stage::Graph || stage == Stage::Loops)
      releaseDeadBlobs(*module);
    return success();
  }

  LogicalResult runStages() {
    for (; next <= last; next = getNext(next))
      if (failed(runStage(next)))
        return failure();
    return success();
  }

  void writeMLIR(raw_ostream &os) {
    // Node names must survive for a resumed compile's messages. Line numbers
    // would only point into another file.
    WalkResult named = module->walk([](Operation *op) {
      return getNodeNames(op->getLoc()).empty() ? WalkResult::advance()
                                                : WalkResult::interrupt();
    });
    module->print(os,
                  OpPrintingFlags().enableDebugInfo(named.wasInterrupted()));
  }

  LogicalResult writeKiln(ModuleOp kernels, raw_ostream &os) {
    TimingScope scope = timing.nest("Generate machine code");
    FailureOr<std::string> library = createSharedObject(kernels, target);
    if (failed(library))
      return failure();
    SmallVector<StringRef> features = target.getFeatureNames();
    CompiledCode code{llvm::Triple(target.triple).getArchName().str(),
                      target.cpu,
                      {features.begin(), features.end()},
                      std::move(*library)};
    scope = timing.nest("Write the artifact");
    if (llvm::Error error = writeArtifact(*module, code, os))
      return fail() << llvm::toString(std::move(error));
    return success();
  }

  LogicalResult write(raw_ostream &os) {
    if (writesMLIR()) {
      writeMLIR(os);
      return success();
    }
    if (reproducer)
      reproducer->enter("the generation of machine code", *module);
    auto kernels = module->lookupSymbol<ModuleOp>(kKernelsModule);
    if (!kernels)
      return fail() << "there is no module @" << kKernelsModule;
    if (options.emit == Emit::LLVM)
      return printLLVMIR(kernels, target, os);
    if (options.emit == Emit::Asm)
      return printAssembly(kernels, target, os);
    return writeKiln(kernels, os);
  }

  const ModelSource &source;
  const CompileOptions &options;
  bool optimize;
  CpuTarget target;
  Stage next = Stage::Import, last = Stage::LLVM;
  std::vector<std::string> errors;
  /// The first error that is the compiler's fault and not the model's.
  std::string internalError;
  bool isLoaded = false, hasCrashed = false;
  std::vector<NodeTensor> probed;
  DefaultTimingManager timer;
  TimingScope timing;
  MLIRContext context;
  OwningOpRef<ModuleOp> module;
  std::unique_ptr<Reproducer> reproducer;
};

struct DeleteUnlessCrashed {
  void operator()(Compilation *compilation) const {
    if (!compilation->crashed())
      delete compilation;
  }
};
} // namespace

llvm::Error compile(const ModelSource &source, const CompileOptions &options,
                    raw_ostream &os) {
  using Owner = std::unique_ptr<Compilation, DeleteUnlessCrashed>;
  Owner compilation(new Compilation(source, options));
  if (succeeded(compilation->run(os)))
    return llvm::Error::success();
  if (!compilation->failedInternally())
    return compilation->getErrors();
  // Watching each pass is slow, so only a second attempt does it.
  compilation.reset(new Compilation(source, options));
  return compilation->diagnose();
}

llvm::Expected<std::vector<NodeTensor>>
listTensors(const ModelSource &source, const CompileOptions &options) {
  return Compilation(source, options).listTensors();
}

llvm::Expected<int> compileToMemoryFile(const ModelSource &source,
                                        const CompileOptions &options) {
  int fd = memfd_create("kiln", MFD_CLOEXEC);
  if (fd < 0)
    return llvm::createStringError(source.path +
                                   ": error: cannot write the output: " +
                                   llvm::errnoAsErrorCode().message());
  llvm::raw_fd_ostream os(fd, /*shouldClose=*/false);
  if (llvm::Error error = writeAndFlush(os, source.path, [&](raw_ostream &) {
        return compile(source, options, os);
      })) {
    close(fd);
    return std::move(error);
  }
  return fd;
}

llvm::Error compileToFile(const ModelSource &source,
                          const CompileOptions &options, StringRef path) {
  return writeFileAtomically(
      path, [&](raw_ostream &os) { return compile(source, options, os); });
}

} // namespace kiln
