// Lists the passes of each stage, for optimised builds and for the plain path.

#include "kiln/Compiler/Pipelines.h"
#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Backends/LLVM/ObjectCode.h"
#include "kiln/Backends/LLVM/Passes.h"
#include "kiln/Compiler/Compiler.h"
#include "kiln/Compiler/Errors.h"
#include "kiln/Compiler/Files.h"
#include "kiln/Compiler/PassDriver.h"
#include "kiln/Compiler/Snapshot.h"
#include "kiln/Composite/Passes.h"
#include "kiln/Graph/Passes.h"
#include "kiln/Host/Passes.h"
#include "kiln/Linalg/Passes.h"
#include "kiln/Target/CpuTarget.h"

#include "mlir/Dialect/AMX/AMXDialect.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"

namespace kiln {

constexpr StringRef kStageNames[] = {"import",   "graph", "fusion", "linalg",
                                     "schedule", "loops", "host",   "llvm"};

ArrayRef<StringRef> getStageNames() { return kStageNames; }

StringRef getStageName(Stage stage) {
  return kStageNames[static_cast<size_t>(stage)];
}

std::optional<Stage> parseStage(StringRef name) {
  const StringRef *found = llvm::find(kStageNames, name);
  if (found == std::end(kStageNames))
    return std::nullopt;
  return static_cast<Stage>(found - kStageNames);
}

static void buildOptimizedStage(OpPassManager &manager, Stage stage) {
  switch (stage) {
  case Stage::Import:
    manager.addPass(composite::createDecomposePass());
    manager.addPass(createNormalizePass());
    manager.addPass(composite::createDeriveKeysPass());
    break;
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
    manager.addPass(createSeparateSparsePass());
    break;
  case Stage::Schedule:
    manager.addPass(createSelectSchedulePass());
    manager.addPass(createVerifySchedulePass());
    break;
  case Stage::Loops:
    // The schedule may have been edited in a compile that is now resuming.
    manager.addPass(createVerifySchedulePass());
    manager.addPass(createPackOperandsPass());
    manager.addPass(createCountWorkPass());
    manager.addPass(createGenerateLoopsPass());
    manager.addPass(createSequentialLoopsPass());
    manager.addPass(createCSEPass());
    break;
  case Stage::Host:
    manager.addPass(createPlanMemoryPass());
    break;
  case Stage::LLVM:
    manager.addPass(createVerifyKernelsPass());
    manager.addPass(createApproximateMathPass());
    manager.addPass(createLowerToLLVMPass());
    break;
  }
}

/// Kernels are cut from linalg ops here, so `fusion` does the work of `linalg`.
static void buildPlainStage(OpPassManager &manager, Stage stage) {
  switch (stage) {
  case Stage::Import:
    manager.addPass(composite::createDecomposePass());
    manager.addPass(createNormalizePass());
    manager.addPass(composite::createDeriveKeysPass());
    break;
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
  case Stage::Linalg:
  case Stage::Schedule:
    break;
  case Stage::Loops:
    manager.addPass(createCountWorkPass());
    manager.addPass(createPlainLoopsPass());
    manager.addPass(createSequentialLoopsPass({.vectorize = false}));
    break;
  case Stage::Host:
    manager.addPass(createPlanMemoryPass());
    break;
  case Stage::LLVM:
    manager.addPass(createVerifyKernelsPass());
    manager.addPass(createLowerToLLVMPass());
    break;
  }
}

/// Adds the passes of a stage that differs on a GPU, and says whether it does.
static bool buildGpuStage(OpPassManager &manager, Stage stage, bool optimize) {
  if (stage == Stage::Linalg && optimize) {
    manager.addPass(createToLinalgPass());
    manager.addPass(createCSEPass());
    manager.addPass(createGpuSeparateSparsePass());
  } else if (stage == Stage::Schedule && optimize) {
    manager.addPass(createGpuSelectSchedulePass());
    manager.addPass(createGpuVerifySchedulePass());
  } else if (stage == Stage::Loops && optimize) {
    manager.addPass(createGpuVerifySchedulePass());
    manager.addPass(createCountWorkPass());
    manager.addPass(createGpuPrepareContractionsPass());
    manager.addPass(createGpuGuardAttentionPass());
    manager.addPass(createGpuGenerateKernelsPass());
    manager.addPass(createCSEPass());
  } else if (stage == Stage::Loops) {
    manager.addPass(createCountWorkPass());
    manager.addPass(createPlainLoopsPass());
    manager.addPass(createGpuGenerateKernelsPass());
  } else if (stage == Stage::LLVM) {
    if (optimize)
      manager.addPass(createApproximateMathPass());
    manager.addPass(createGpuExpandMathPass());
    manager.addPass(createLowerToNVVMPass());
    manager.addPass(createVerifyNVVMPass());
  } else {
    return false;
  }
  return true;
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

struct PipelineOptions : PassPipelineOptions<PipelineOptions> {
  Option<std::string> target{
      *this, "target",
      llvm::cl::desc(
          "The CPU or GPU; by default the module's, or else native")};

  void record(OpPassManager &manager) const {
    if (!target.empty())
      manager.addPass(std::make_unique<RecordPass>(kTargetAttr, target));
  }
};

struct StageOptions : PassPipelineOptions<StageOptions> {
  Option<bool> plain{*this, "plain",
                     llvm::cl::desc("Run the stage as -O0 does")};
  Option<bool> gpu{*this, "gpu",
                   llvm::cl::desc("Run it for the GPU that the module names")};
};
} // namespace

void buildStage(OpPassManager &manager, Stage stage, bool optimize,
                bool forGpu) {
  if (!forGpu || !buildGpuStage(manager, stage, optimize))
    (optimize ? buildOptimizedStage : buildPlainStage)(manager, stage);
  if (!optimize)
    manager.addPass(std::make_unique<RecordPass>(kPlainAttr, ""));
  manager.addPass(
      std::make_unique<RecordPass>(kStageAttr, getStageName(stage)));
}

void registerDialects(DialectRegistry &registry) {
  registry.insert<KilnDialect, host::HostDialect, affine::AffineDialect,
                  amx::AMXDialect, arith::ArithDialect, func::FuncDialect,
                  linalg::LinalgDialect, LLVM::LLVMDialect, math::MathDialect,
                  memref::MemRefDialect, scf::SCFDialect, tensor::TensorDialect,
                  ub::UBDialect, vector::VectorDialect>();
  composite::registerDialect(registry);
  registerLLVMTranslations(registry);
  registerGpuDialects(registry);
}

static void registerPipeline(StringRef name, StringRef summary, bool optimize,
                             bool forGpu = false) {
  PassPipelineRegistration<PipelineOptions>(
      name, summary,
      [=](OpPassManager &manager, const PipelineOptions &options) {
        options.record(manager);
        for (StringRef stage : kStageNames)
          buildStage(manager, *parseStage(stage), optimize, forGpu);
      });
}

void registerPassesAndPipelines() {
  registerCanonicalizerPass();
  registerCSEPass();
  registerLinalgPasses();
  registerLLVMBackendPasses();
  registerCpuPasses();
  registerGpuPasses();
  composite::registerCompositePasses();
  registerGraphPasses();
  registerHostPasses();

  for (StringRef name : kStageNames)
    PassPipelineRegistration<StageOptions>(
        ("kiln-stage-" + name).str(), ("Runs the " + name + " stage").str(),
        [=](OpPassManager &manager, const StageOptions &options) {
          buildStage(manager, *parseStage(name), !options.plain, options.gpu);
        });
  registerPipeline("kiln-cpu-pipeline", "Runs every stage", /*optimize=*/true);
  registerPipeline("kiln-gpu-pipeline", "Runs every stage for a GPU",
                   /*optimize=*/true, /*forGpu=*/true);
  registerPipeline("kiln-plain-pipeline", "Runs every stage as -O0 does",
                   /*optimize=*/false);
}

/// MLIR's own driver takes a byte-order mark for a stray character, and empties
/// the output before it has anything to write.
static llvm::Error runOnFile(const std::string &inputPath, StringRef outputPath,
                             DialectRegistry &registry,
                             const MlirOptMainConfig &config) {
  if (llvm::Error error = checkIsNoInput(outputPath, inputPath))
    return error;
  llvm::Expected<Snapshot::Buffer> input =
      inputPath == "-" ? llvm::errorOrToExpected(llvm::MemoryBuffer::getSTDIN())
                       : readFile(inputPath);
  if (!input)
    return errorIn(inputPath, input.takeError());
  if (StringRef text = (*input)->getBuffer();
      text.consume_front("\xef\xbb\xbf"))
    *input = llvm::MemoryBuffer::getMemBufferCopy(
        text, (*input)->getBufferIdentifier());
  return writeFileAtomically(outputPath, [&](raw_ostream &os) -> llvm::Error {
    // MLIR has printed the reason.
    if (failed(MlirOptMain(os, std::move(*input), registry, config)))
      return llvm::createStringError("");
    return llvm::Error::success();
  });
}

int runPassDriver(int argc, char **argv) {
  // So far there are only libLLVM's options, which would bury Kiln's in --help.
  for (const auto &[name, option] : llvm::cl::getRegisteredOptions())
    if (!name.starts_with("help") && name != "version")
      option->setHiddenFlag(llvm::cl::Hidden);
  DialectRegistry registry;
  registerDialects(registry);
  registerPassesAndPipelines();
  auto [input, output] = registerAndParseCLIOptions(
      argc, argv,
      "Runs Kiln's passes on MLIR text.\n\n"
      "example: kiln-opt net.mlir --kiln-fuse --kiln-to-linalg\n",
      registry);
  auto config = MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return asMainReturnCode(MlirOptMain(argc, argv, input, output, registry));
  llvm::InitLLVM crashReports(argc, argv);
  llvm::Error error = runOnFile(input, output, registry, config);
  if (!error)
    return EXIT_SUCCESS;
  if (std::string message = llvm::toString(std::move(error)); !message.empty())
    llvm::errs() << message << "\n";
  return EXIT_FAILURE;
}

} // namespace kiln
