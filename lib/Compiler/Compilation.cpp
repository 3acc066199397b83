// Runs the stages that a model has not been through, and repeats a compile
// that failed internally to find the pass at fault.

#include "Compilation.h"
#include "Probe.h"
#include "Source.h"
#include "TuningRecords.h"
#include "kiln/Backends/LLVM/Parallel.h"
#include "kiln/Compiler/Errors.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/InternalErrors.h"
#include "kiln/Dialect/Ops.h"
#include "kiln/Graph/Passes.h"
#include "kiln/Graph/Quantization.h"

#include "mlir/IR/Action.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Pass/PassInstrumentation.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CrashRecoveryContext.h"
#include "llvm/Support/FormatVariadic.h"

#include <cerrno>
#include <cstdlib>

namespace kiln {

static bool isSwitchedOn(const char *variable) {
  return StringRef(std::getenv(variable)) == "1";
}

static Stage getNext(Stage stage) {
  return static_cast<Stage>(static_cast<int>(stage) + 1);
}

bool emitsMLIR(const CompileOptions &options) {
  return options.emit == "mlir" || !options.stopAfter.empty();
}

namespace {
/// Fails the next pass of a compile that has been cancelled.
struct StopWhenCancelled : PassInstrumentation {
  explicit StopWhenCancelled(const CompileOptions &options)
      : options(options) {}

  void runBeforePass(Pass *pass, Operation *) override {
    if (options.isCancelled())
      signalPassFailure(pass);
  }

  const CompileOptions &options;
};

/// In place of the pass manager's own verifier, whose errors have no tag.
struct VerifyAfterPass : PassInstrumentation {
  void runAfterPass(Pass *pass, Operation *op) override {
    InternalErrorScope scope(op->getContext());
    // What has no argument only runs other passes or records the stage.
    if (failed(verify(op, /*verifyRecursively=*/!pass->getArgument().empty())))
      signalPassFailure(pass);
  }
};
} // namespace

Compilation::Compilation(const ModelSource &source,
                         const CompileOptions &options, StringRef targetName)
    : source(source), options(options), targetName(targetName),
      optimize(options.optimize) {
  DialectRegistry registry;
  registerDialects(registry, options.getTargets());
  context.appendDialectRegistry(registry);
  context.loadDialect<KilnDialect>();
  context.setThreadPool(workers);
  context.registerActionHandler(
      [this](function_ref<void()> work, const tracing::Action &action) {
        if (!this->options.isCancelled() || action.getTag() != kKernelGroupTag)
          work();
      });
  context.printOpOnDiagnostic(false);
  context.getDiagEngine().registerHandler(
      [this](Diagnostic &diagnostic) { record(diagnostic); });
  timer.setEnabled(isSwitchedOn("KILN_TIMING"));
  timing = timer.getRootScope();
}

Compilation::Owner Compilation::create(const ModelSource &source,
                                       const CompileOptions &options,
                                       StringRef targetName) {
  return Owner(new Compilation(source, options, targetName));
}

void Compilation::DeleteUnlessCrashed::operator()(
    Compilation *compilation) const {
  if (!compilation->hasCrashed)
    delete compilation;
}

//===----------------------------------------------------------------------===//
// Errors
//===----------------------------------------------------------------------===//

/// Notes are left out, as they quote IR.
void Compilation::record(Diagnostic &diagnostic) {
  if (diagnostic.getSeverity() != DiagnosticSeverity::Error)
    return;
  Location loc = diagnostic.getLocation();
  std::string message;
  llvm::raw_string_ostream os(message);
  auto place = loc->findInstanceOf<FileLineColLoc>();
  bool isInPython = place && place.getFilename().strref().ends_with(".py");
  os << (isInPython ? place.getFilename().strref() : source.path);
  if (place && place.getLine() > 0)
    os << ':' << place.getLine() << ':' << place.getColumn();
  os << ": error: ";
  if (SmallVector<StringRef> nodes = getNodeNames(loc); !nodes.empty())
    os << llvm::join(nodes, ", ") << ": ";
  std::string text = StringRef(diagnostic.str()).rtrim().str();
  os << text;
  if (internalError.empty() && isInternal(diagnostic))
    internalError = StringRef(text).split('\n').first;
  if (!llvm::is_contained(errors, message))
    errors.push_back(std::move(message));
}

bool Compilation::survives(Step step) {
  bool isDone = false;
  hasCrashed = !llvm::CrashRecoveryContext().RunSafely(
      [&] { isDone = succeeded(step(*this)); });
  return isDone;
}

llvm::Error Compilation::attempt(Step step) {
  errno = 0;
  bool isDone = survives(step);
  // MLIR does not check its calls of malloc.
  if (hasCrashed && errno == ENOMEM)
    return errorIn(source.path, "out of memory");
  if (options.isCancelled())
    return errorIn(source.path, "the compile was cancelled");
  if (isDone)
    return llvm::Error::success();
  if (!hasCrashed && !errors.empty() && internalError.empty())
    return llvm::createStringError(llvm::join(errors, "\n"));
  // Watching each pass is slow, so only a second attempt does it.
  return create(source, options, targetName)->diagnose(step);
}

llvm::Error Compilation::diagnose(Step step) {
  context.disableMultithreading();
  reproducer = std::make_unique<Reproducer>();
  std::string message = source.path + ": error: internal failure";
  if (survives(step))
    return llvm::createStringError(message + " that did not happen again");
  message += " in " + reproducer->getCulprit().str() + ": ";
  if (hasCrashed)
    message += "it crashed";
  else
    message += internalError.empty() ? "it gave no reason" : internalError;
  return llvm::createStringError(message +
                                 "\nThis is a bug in Kiln; please report it. " +
                                 reproducer->save());
}

//===----------------------------------------------------------------------===//
// Stages
//===----------------------------------------------------------------------===//

FailureOr<Stage> Compilation::findStage(StringRef name) {
  if (std::optional<Stage> stage = parseStage(name))
    return *stage;
  return fail() << "unknown stage '" << name << "'; the stages are "
                << llvm::join(getStageNames(), ", ");
}

LogicalResult Compilation::load(Stage last) {
  TimingScope scope = time("Read the model");
  module = readSource(source, options, &context);
  if (!module)
    return failure();
  auto done = (*module)->getAttrOfType<StringAttr>(kStageAttr);
  if (done && failed(resumeAfter(done, last)))
    return failure();
  if (options.seed)
    (*module)->setAttr(kSeedAttr,
                       Builder(&context).getI64IntegerAttr(*options.seed));
  return probe();
}

LogicalResult Compilation::resumeAfter(StringRef name, Stage last) {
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
    return fail() << "the model is partly optimised, so -O0 is too late, and a "
                     "check needs expected outputs";
  return success();
}

LogicalResult Compilation::probe() {
  if (!options.probe)
    return success();
  if (next > Stage::Graph)
    return fail() << "the model is past the 'import' stage, so its nodes "
                     "are gone";
  probed = applyProbe(*module, *options.probe);
  return success();
}

LogicalResult Compilation::chooseTarget() {
  auto recorded = (*module)->getAttrOfType<StringAttr>(kTargetAttr);
  bool isRequested = options.target != CompileOptions().target;
  if (recorded && isRequested && recorded != targetName && next > Stage::Graph)
    return fail() << "the model is partly compiled for '" << recorded.getValue()
                  << "', not for '" << targetName << "'";
  StringRef name = recorded && !isRequested ? recorded.getValue() : targetName;
  if (llvm::Error error = options.getTargets().create(name).moveInto(target))
    return fail() << llvm::toString(std::move(error));
  (*module)->setAttr(kTargetAttr, StringAttr::get(&context, name));
  if (options.trial)
    (*module)->setAttr(kNoChainsAttr, UnitAttr::get(&context));
  if (!options.winograd)
    (*module)->setAttr(kNoWinogradAttr, UnitAttr::get(&context));
  if (!optimize)
    (*module)->setAttr(kPlainAttr, UnitAttr::get(&context));
  return checkForm();
}

LogicalResult Compilation::checkForm() {
  auto printsForm = [&](const TargetInfo &info) {
    return llvm::is_contained(info.forms, options.emit);
  };
  if (options.emit == "kiln" || emitsMLIR(options) || printsForm(target->info))
    return success();
  InFlightDiagnostic error = fail() << "the target '" << getTargetName(*module)
                                    << "' has no code in the form '"
                                    << options.emit << "'";
  if (auto others = options.getTargets().listNames(printsForm); !others.empty())
    error << "; give a target such as " << others.front();
  return error;
}

LogicalResult Compilation::choosePrecision() {
  if (options.precision.empty())
    return success();
  auto wanted = StringAttr::get(&context, options.precision);
  if (next > Stage::Graph && (*module)->getAttr(kPrecisionAttr) != wanted)
    return fail() << "the model is past the 'graph' stage, so it is too late "
                     "to choose its precision";
  (*module)->setAttr(kPrecisionAttr, wanted);
  return success();
}

LogicalResult Compilation::chooseQuantization() {
  const QuantizationOptions &wanted = options.quantization;
  if (wanted.scheme.empty())
    return success();
  if (next > Stage::Graph)
    return fail() << "the model is past the 'graph' stage, so it is too late "
                     "to quantise it";
  Builder builder(&context);
  (*module)->setAttr(kQuantizeAttr, builder.getStringAttr(wanted.scheme));
  QuantizationPlan plan = wanted.plan.value_or(QuantizationPlan());
  if (plan.observes)
    (*module)->setAttr(kObserveAttr, builder.getUnitAttr());
  else if (failed(getScheme(*module)))
    return failure();
  if (!plan.ranges.empty())
    (*module)->setAttr(kRangesAttr, builder.getDenseF32ArrayAttr(plan.ranges));
  if (!plan.schemes.empty())
    (*module)->setAttr(
        kLayerSchemesAttr,
        builder.getStrArrayAttr(llvm::to_vector_of<StringRef>(plan.schemes)));
  return success();
}

void Compilation::reportQuantization() {
  auto found =
      dyn_cast_if_present<ArrayAttr>((*module)->removeAttr(kLayersAttr));
  if (!found)
    return;
  std::vector<QuantizedLayer> layers;
  for (DictionaryAttr layer : found.getAsRange<DictionaryAttr>())
    layers.push_back(
        {layer.getAs<StringAttr>("name").str(),
         layer.getAs<StringAttr>("scheme").str(),
         layer.getAs<IntegerAttr>("weights").getInt(),
         layer.getAs<IntegerAttr>("float_bytes").getInt(),
         layer.getAs<IntegerAttr>("bytes").getInt(),
         layer.getAs<FloatAttr>("weight_error").getValueAsDouble(),
         layer.getAs<FloatAttr>("input_error").getValueAsDouble()});
  if (layers.empty() && options.warn)
    options.warn(source.path + ": warning: nothing is quantised, as no matrix "
                               "product or convolution has constant float "
                               "weights");
  if (options.quantization.report)
    options.quantization.report(layers);
}

LogicalResult Compilation::applyTuning() {
  llvm::Error error = kiln::applyTuning(*this, options);
  if (!error)
    return success();
  errors.push_back(llvm::toString(std::move(error)));
  return failure();
}

LogicalResult Compilation::runStage(Stage stage) {
  TimingScope scope = time(getStageName(stage));
  options.reportProgress(
      llvm::formatv("compiling for {0}: stage {1} of {2}, {3}", targetName,
                    static_cast<int>(stage) + 1, getStageNames().size(),
                    getStageName(stage)));
  if (stage == Stage::Schedule && optimize && failed(applyTuning()))
    return failure();
  PassManager manager(&context, ModuleOp::getOperationName());
  manager.enableVerifier(false);
  manager.enableTiming(scope);
  if (stage == Stage::Import || reproducer || isSwitchedOn("KILN_VERIFY"))
    manager.addInstrumentation(std::make_unique<VerifyAfterPass>());
  manager.addInstrumentation(std::make_unique<StopWhenCancelled>(options));
  if (reproducer)
    reproducer->watch(manager);
  // The quantiser needs folded weights, even on the plain path.
  bool quantizes = stage == Stage::Graph && (*module)->hasAttr(kQuantizeAttr);
  buildStage(manager, stage, *target, optimize || quantizes);
  if (failed(manager.run(*module)))
    return failure();
  if (quantizes)
    reportQuantization();
  // These two replace weights, by folding and by packing.
  if (stage == Stage::Graph || stage == Stage::Loops)
    releaseDeadBlobs(*module);
  return success();
}

/// Runs the stages up to `until`, in a compile that is to end after `last`.
LogicalResult Compilation::runStages(Stage until, Stage last) {
  if (!module)
    options.reportProgress("reading the model");
  if (!module && (failed(load(last)) || failed(chooseTarget()) ||
                  failed(choosePrecision()) || failed(chooseQuantization())))
    return failure();
  for (; next <= until; next = getNext(next))
    if (failed(runStage(next)))
      return failure();
  return success();
}

FailureOr<ModuleOp> Compilation::lowerKernels() {
  if (failed(runStages(Stage::LLVM)))
    return failure();
  options.reportProgress("compiling for " + targetName + ": machine code");
  if (reproducer)
    reproducer->enter("the generation of machine code", *module);
  if (auto kernels = module->lookupSymbol<ModuleOp>(kKernelsModule))
    return kernels;
  return fail() << "there is no module @" << kKernelsModule;
}

//===----------------------------------------------------------------------===//
// Results
//===----------------------------------------------------------------------===//

LogicalResult Compilation::printMLIR(raw_ostream &os) {
  FailureOr<Stage> last =
      options.stopAfter.empty() ? Stage::Loops : findStage(options.stopAfter);
  if (failed(last) || failed(runStages(*last, *last)))
    return failure();
  // Node names must survive for a resumed compile's messages. Line numbers
  // would only point into another file.
  WalkResult named = module->walk([](Operation *op) {
    return getNodeNames(op->getLoc()).empty() ? WalkResult::advance()
                                              : WalkResult::interrupt();
  });
  module->print(os, OpPrintingFlags().enableDebugInfo(named.wasInterrupted()));
  return success();
}

LogicalResult Compilation::printCode(raw_ostream &os) {
  FailureOr<ModuleOp> kernels = lowerKernels();
  if (failed(kernels))
    return failure();
  return target->print(*kernels, options.emit, os);
}

llvm::Error Compilation::print(raw_ostream &os) {
  return attempt([&](Compilation &self) {
    raw_ostream &sink = self.reproducer ? llvm::nulls() : os;
    return emitsMLIR(options) ? self.printMLIR(sink) : self.printCode(sink);
  });
}

llvm::Expected<std::vector<NodeTensor>> Compilation::listTensors() {
  if (llvm::Error error =
          attempt([](Compilation &self) { return self.load(Stage::LLVM); }))
    return error;
  return std::move(probed);
}

llvm::Error Compilation::optimizeGraph() {
  return attempt(
      [](Compilation &self) { return self.runStages(Stage::Graph); });
}

llvm::Error Compilation::findKernels() {
  return attempt([](Compilation &self) -> LogicalResult {
    if (failed(self.runStages(Stage::Linalg, Stage::Linalg)))
      return failure();
    if (!self.optimize)
      return self.fail() << "the model is on the plain path, which has no "
                            "schedules";
    return success();
  });
}

llvm::Error Compilation::schedule() {
  return attempt(
      [](Compilation &self) { return self.runStages(Stage::Schedule); });
}

llvm::Error Compilation::planMemory() {
  return attempt([](Compilation &self) { return self.runStages(Stage::Host); });
}

LogicalResult Compilation::generateCode(CompiledCode &code) {
  FailureOr<ModuleOp> kernels = lowerKernels();
  if (failed(kernels))
    return failure();
  TimingScope scope = time("Generate machine code");
  FailureOr<TargetCode> generated = target->generateCode(*kernels);
  if (failed(generated))
    return failure();
  code = {*module, target->info.name, std::move(*generated)};
  return success();
}

llvm::Expected<CompiledCode> Compilation::generateCode() {
  CompiledCode code;
  if (llvm::Error error =
          attempt([&](Compilation &self) { return self.generateCode(code); }))
    return error;
  return code;
}

} // namespace kiln
