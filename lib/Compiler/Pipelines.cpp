// Lists the passes that all targets share, for optimised builds and for the
// plain path, and joins them with a target's own.

#include "kiln/Compiler/Pipelines.h"
#include "kiln/Backends/CPU/Target.h"
#include "kiln/Backends/GPU/Target.h"
#include "kiln/Backends/LLVM/Backend.h"
#include "kiln/Backends/LLVM/Passes.h"
#include "kiln/Composite/Passes.h"
#include "kiln/Dialect/Tile/Ops.h"
#include "kiln/Graph/Passes.h"
#include "kiln/Host/Passes.h"
#include "kiln/Linalg/Passes.h"
#include "kiln/Tile/Passes.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Transforms/Passes.h"

namespace kiln {

const TargetRegistry &getBuiltinTargets() {
  static const TargetRegistry builtin = [] {
    TargetRegistry targets;
    llvm::cantFail(targets.add(getCpuFamily()));
    llvm::cantFail(targets.add(getGpuFamily()));
    return targets;
  }();
  return builtin;
}

static void buildOptimizedStage(OpPassManager &manager, Stage stage) {
  switch (stage) {
  case Stage::Graph:
    buildGraphPipeline(manager);
    break;
  case Stage::Fusion:
    manager.addPass(createFusePass());
    manager.addPass(createCSEPass());
    break;
  case Stage::Linalg:
    manager.addPass(createToLinalgPass());
    manager.addPass(createCSEPass());
    break;
  case Stage::Host:
    manager.addPass(createPlanMemoryPass());
    break;
  default:
    break;
  }
}

/// Kernels are cut from linalg ops here, so `fusion` does the work of `linalg`.
static void buildPlainStage(OpPassManager &manager, Stage stage) {
  switch (stage) {
  case Stage::Graph:
    manager.addNestedPass<func::FuncOp>(createCheckShapesPass());
    manager.addPass(createWidenArithmeticPass());
    manager.addPass(createConvertPrecisionPass());
    break;
  case Stage::Fusion:
    manager.addPass(
        createToLinalgPass({.expandAttention = true, .widenSums = true}));
    manager.addPass(createFusePass({.fuse = false}));
    manager.addPass(createCSEPass());
    break;
  case Stage::Host:
    manager.addPass(createPlanMemoryPass());
    break;
  default:
    break;
  }
}

namespace {
/// Records on the module what a later compile needs to resume from it.
struct RecordPass : PassWrapper<RecordPass, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(RecordPass)

  RecordPass(StringRef name, StringRef value) : name(name), value(value) {}

  StringRef getName() const override { return "RecordPass"; }

  void runOnOperation() override {
    Builder builder(&getContext());
    getOperation()->setAttr(name, value.empty()
                                      ? Attribute(builder.getUnitAttr())
                                      : builder.getStringAttr(value));
    markAllAnalysesPreserved();
  }

  std::string name, value;
};

/// Runs a stage for the target that the module names.
struct StagePass : PassWrapper<StagePass, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(StagePass)

  StagePass(TargetRegistry targets, Stage stage, bool optimize)
      : targets(std::move(targets)), stage(stage), optimize(optimize) {}

  StringRef getName() const override { return getStageName(stage); }

  OpPassManager build(const Target &target) const {
    OpPassManager manager(ModuleOp::getOperationName());
    // Tiling leaves tile kernels as they are, and `loops` cannot do without it.
    if (stage == Stage::Loops)
      buildStage(manager, Stage::Tile, target, optimize);
    buildStage(manager, stage, target, optimize);
    return manager;
  }

  /// MLIR asks before there is a module, so any target may be the one.
  void getDependentDialects(DialectRegistry &registry) const override {
    for (const TargetFamily &family : targets.getFamilies())
      for (const std::string &name : family.targets)
        if (std::unique_ptr<Target> target = family.create(name))
          build(*target).getDependentDialects(registry);
  }

  void runOnOperation() override {
    std::unique_ptr<Target> target = targets.createFor(getOperation());
    if (!target)
      return signalPassFailure();
    OpPassManager manager = build(*target);
    if (failed(runPipeline(manager, getOperation())))
      signalPassFailure();
  }

  TargetRegistry targets;
  Stage stage;
  bool optimize;
};

struct PipelineOptions : PassPipelineOptions<PipelineOptions> {
  Option<std::string> target{
      *this, "target",
      llvm::cl::desc("The target; by default the module's, or else native")};
};

struct StageOptions : PassPipelineOptions<StageOptions> {
  Option<bool> plain{*this, "plain",
                     llvm::cl::desc("Run the stage as -O0 does")};
  Option<bool> gpu{*this, "gpu",
                   llvm::cl::desc("Not needed: the module names its target")};
};
} // namespace

static void recordStage(OpPassManager &manager, Stage stage, bool optimize) {
  if (!optimize)
    manager.addPass(std::make_unique<RecordPass>(kPlainAttr, ""));
  manager.addPass(
      std::make_unique<RecordPass>(kStageAttr, getStageName(stage)));
}

void buildImportStage(OpPassManager &manager, bool optimize) {
  manager.addPass(composite::createDecomposePass());
  manager.addPass(createNormalizePass());
  manager.addPass(composite::createDeriveKeysPass());
  recordStage(manager, Stage::Import, optimize);
}

void buildStage(OpPassManager &manager, Stage stage, const Target &target,
                bool optimize) {
  if (stage == Stage::Import)
    return buildImportStage(manager, optimize);
  if (optimize) {
    buildOptimizedStage(manager, stage);
    target.buildStage(manager, stage);
  } else {
    buildPlainStage(manager, stage);
    target.buildPlainStage(manager, stage);
  }
  recordStage(manager, stage, optimize);
}

void registerDialects(DialectRegistry &registry,
                      const TargetRegistry &targets) {
  registry.insert<KilnDialect, host::HostDialect, tile::TileDialect,
                  affine::AffineDialect, arith::ArithDialect, func::FuncDialect,
                  linalg::LinalgDialect, LLVM::LLVMDialect, math::MathDialect,
                  memref::MemRefDialect, scf::SCFDialect, tensor::TensorDialect,
                  ub::UBDialect, vector::VectorDialect>();
  composite::registerDialect(registry);
  registerLLVMTranslations(registry);
  targets.attachTo(registry);
}

static void registerPipeline(StringRef name, StringRef summary,
                             const TargetRegistry &targets, bool optimize) {
  PassPipelineRegistration<PipelineOptions>(
      name, summary,
      [=](OpPassManager &manager, const PipelineOptions &options) {
        if (!options.target.empty())
          manager.addPass(
              std::make_unique<RecordPass>(kTargetAttr, options.target));
        for (StringRef stage : getStageNames())
          manager.addPass(std::make_unique<StagePass>(
              targets, *parseStage(stage), optimize));
      });
}

void registerPassesAndPipelines(const TargetRegistry &targets) {
  registerCanonicalizerPass();
  registerCSEPass();
  registerLinalgPasses();
  registerTilePasses();
  registerLLVMBackendPasses();
  composite::registerCompositePasses();
  registerGraphPasses();
  registerHostPasses();

  for (StringRef name : getStageNames())
    PassPipelineRegistration<StageOptions>(
        ("kiln-stage-" + name).str(), ("Runs the " + name + " stage").str(),
        [=](OpPassManager &manager, const StageOptions &options) {
          manager.addPass(std::make_unique<StagePass>(
              targets, *parseStage(name), !options.plain));
        });
  registerPipeline("kiln-pipeline", "Runs every stage", targets,
                   /*optimize=*/true);
  registerPipeline("kiln-plain-pipeline", "Runs every stage as -O0 does",
                   targets, /*optimize=*/false);
  for (const TargetFamily &family : targets.getFamilies()) {
    if (family.registerPasses)
      family.registerPasses();
    TargetRegistry own;
    llvm::cantFail(own.add(family));
    registerPipeline("kiln-" + family.name + "-pipeline",
                     "Runs every stage for a " + family.name + " target", own,
                     /*optimize=*/true);
  }
}

} // namespace kiln
