// Takes one model through the stages for one target, and words any error for
// the user.

#pragma once

#include "Reproducer.h"
#include "Workers.h"
#include "kiln/Compiler/ArtifactWriter.h"
#include "kiln/Compiler/Compiler.h"
#include "kiln/Compiler/Pipelines.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Support/Timing.h"

#include <memory>
#include <string>
#include <vector>

namespace kiln {
using namespace mlir;

/// Each step first runs the stages that it needs and that have not run yet.
/// After a step has failed, no other may follow.
class Compilation {
public:
  /// After a crash the state is unknown, so the object must not be destroyed.
  struct DeleteUnlessCrashed {
    void operator()(Compilation *compilation) const;
  };
  using Owner = std::unique_ptr<Compilation, DeleteUnlessCrashed>;

  /// `targetName` is one of the names in `options.target`. Any quantisation
  /// must have been planned.
  static Owner create(const ModelSource &source, const CompileOptions &options,
                      StringRef targetName);

  llvm::Expected<std::vector<NodeTensor>> listTensors();
  /// Writes the MLIR, LLVM IR or assembly that the options ask for.
  llvm::Error print(raw_ostream &os);
  /// Stops after the `graph` stage.
  llvm::Error optimizeGraph();
  /// Stops where the kernels are known, and their schedules are still open.
  llvm::Error findKernels();
  /// Makes every choice. Later stages read only the module and the target.
  llvm::Error schedule();
  /// Stops after the `host` stage.
  llvm::Error planMemory();
  /// The result refers to this object's module.
  llvm::Expected<CompiledCode> generateCode();

  ModuleOp getModule() const { return *module; }
  const Target &getTarget() const { return *target; }
  /// Adds a row to the report of `KILN_TIMING`.
  TimingScope time(StringRef name) { return timing.nest(name); }

private:
  Compilation(const ModelSource &source, const CompileOptions &options,
              StringRef targetName);

  using Step = function_ref<LogicalResult(Compilation &)>;
  llvm::Error attempt(Step step);
  bool survives(Step step);
  llvm::Error diagnose(Step step);
  InFlightDiagnostic fail() { return emitError(UnknownLoc::get(&context)); }
  void record(Diagnostic &diagnostic);

  FailureOr<Stage> findStage(StringRef name);
  LogicalResult load(Stage last);
  LogicalResult resumeAfter(StringRef name, Stage last);
  LogicalResult probe();
  LogicalResult chooseTarget();
  LogicalResult checkForm();
  LogicalResult choosePrecision();
  LogicalResult chooseQuantization();
  void reportQuantization();
  LogicalResult applyTuning();
  LogicalResult runStage(Stage stage);
  LogicalResult runStages(Stage until, Stage last = Stage::LLVM);
  FailureOr<ModuleOp> lowerKernels();
  LogicalResult generateCode(CompiledCode &code);
  LogicalResult printMLIR(raw_ostream &os);
  LogicalResult printCode(raw_ostream &os);

  const ModelSource &source;
  const CompileOptions &options;
  std::string targetName;
  bool optimize;
  std::unique_ptr<Target> target;
  Stage next = Stage::Import;
  std::vector<std::string> errors;
  /// The first error that is the compiler's fault and not the model's.
  std::string internalError;
  bool hasCrashed = false;
  std::vector<NodeTensor> probed;
  DefaultTimingManager timer;
  TimingScope timing;
  Workers workers;
  MLIRContext context{MLIRContext::Threading::DISABLED};
  OwningOpRef<ModuleOp> module;
  std::unique_ptr<Reproducer> reproducer;
};

/// Whether `options` ask for MLIR.
bool emitsMLIR(const CompileOptions &options);

} // namespace kiln
