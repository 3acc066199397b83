// A CPU as a target: the passes of each stage, and the way to its code.

#include "kiln/Backends/CPU/Target.h"
#include "ObjectCode.h"
#include "Schedules.h"
#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Backends/LLVM/Passes.h"
#include "kiln/Linalg/Passes.h"
#include "kiln/Tile/Passes.h"

#include "mlir/Dialect/AMX/AMXDialect.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/TargetParser/Triple.h"

namespace kiln {

static TargetInfo describeCpu(const CpuTarget &cpu) {
  std::string requirements = cpu.triple + " " + cpu.features;
  return {.name = cpu.name == "native" ? cpu.cpu : cpu.name,
          .processor = cpu.cpu,
          // The rest of the description follows from these.
          .fingerprint =
              llvm::formatv("{0} {1} {2} {3} {4}", requirements, cpu.cpu,
                            cpu.l1Bytes, cpu.l2Bytes, cpu.l3Bytes),
          .requirements = requirements,
          .rank = {0, cpu.vectorBytes, std::ssize(cpu.getFeatureNames())},
          .forms = {"llvm", "asm"},
          .hostDevice = "cpu",
          .properties = {.dotsBytes = cpu.hasFeature("avxvnni") ||
                                      cpu.hasFeature("avx512vnni") ||
                                      cpu.hasFeature("dotprod"),
                         .packsRightOperands = true,
                         .attentionParallelism = 24,
                         .vectorRegisters = cpu.vectorRegisters,
                         .vectorBytes = cpu.vectorBytes,
                         .hasFma = cpu.hasFma,
                         .hasLibm = true,
                         .convertsF16 =
                             cpu.hasFeature("f16c") || cpu.hasFeature("neon"),
                         .hasNanMaximum = !cpu.hasFeature("sse2")},
          .description = cpu};
}

static void buildTileLowering(OpPassManager &manager) {
  manager.addPass(createVerifyTilesPass());
  manager.addPass(createDropControlsPass());
  manager.addPass(createCpuSumInLoopsPass());
  manager.addPass(createCpuTrimTilesPass());
  manager.addPass(createCpuPrefetchRowsPass());
  manager.addPass(createCpuStageOperandsPass());
  manager.addPass(createCpuFuseEpiloguePass());
  manager.addPass(createCpuLowerTilesPass());
  manager.addPass(createPlanScratchPass());
}

namespace {

class Cpu final : public Target {
public:
  explicit Cpu(const CpuTarget &cpu) : Target(describeCpu(cpu)), cpu(cpu) {}

  void buildStage(OpPassManager &manager, Stage stage) const override {
    switch (stage) {
    case Stage::Linalg:
      manager.addPass(createSeparateSparsePass());
      manager.addPass(createAddVariantsPass());
      break;
    case Stage::Schedule:
      manager.addPass(createSelectSchedulePass());
      manager.addPass(createVerifySchedulePass());
      break;
    case Stage::Tile:
      manager.addPass(createCpuGuardAttentionPass());
      manager.addPass(createSelectSchedulePass());
      manager.addPass(createPackOperandsPass());
      manager.addPass(createCountWorkPass());
      manager.addPass(createCpuChainPass());
      manager.addPass(createCpuTilePass());
      manager.addPass(createCpuTileSequentialPass());
      manager.addPass(createCSEPass());
      break;
    case Stage::Loops:
      buildTileLowering(manager);
      manager.addPass(createCSEPass());
      break;
    case Stage::LLVM:
      manager.addPass(createVerifyKernelsPass());
      manager.addPass(createApproximateMathPass());
      manager.addPass(createLowerToLLVMPass());
      break;
    default:
      break;
    }
  }

  void buildPlainStage(OpPassManager &manager, Stage stage) const override {
    switch (stage) {
    case Stage::Loops:
      manager.addPass(createCountWorkPass());
      manager.addPass(createPlainLoopsPass());
      manager.addPass(createPlainSequentialPass());
      // For the tile kernels that the model brought along.
      buildTileLowering(manager);
      break;
    case Stage::LLVM:
      manager.addPass(createVerifyKernelsPass());
      manager.addPass(createLowerToLLVMPass());
      break;
    default:
      break;
    }
  }

  SearchSpaces listSearchSpaces(ModuleOp module) const override {
    return kiln::cpu::listSearchSpaces(module, cpu);
  }

  ScheduledWork getScheduledWork(func::FuncOp kernel) const override {
    return kiln::cpu::getScheduledWork(kernel);
  }

  std::optional<Costs> countCosts(func::FuncOp kernel) const override {
    return kiln::cpu::countCosts(kernel, cpu);
  }

  LogicalResult print(ModuleOp kernels, StringRef form,
                      raw_ostream &os) const override {
    return createBackend(cpu).print(kernels, form, os);
  }

  FailureOr<TargetCode> generateCode(ModuleOp kernels) const override {
    CpuTarget used = dropUnusedAmx(kernels, cpu);
    FailureOr<std::string> library = createSharedObject(kernels, used);
    if (failed(library))
      return failure();
    runtime::Code header{std::string(runtime::cpuCodeKind),
                         llvm::Triple(used.triple).getArchName().str(),
                         used.cpu};
    for (StringRef feature : used.getFeatureNames())
      header.features.push_back(feature.str());
    return TargetCode{{{std::move(header), std::move(*library)}}};
  }

private:
  CpuTarget cpu;
};

struct SequentialOptions : PassPipelineOptions<SequentialOptions> {
  Option<bool> vectorize{*this, "vectorize",
                         llvm::cl::desc("Go through tiles, to vectors"),
                         llvm::cl::init(true)};
};

} // namespace

static std::unique_ptr<Target> createCpu(StringRef name) {
  std::optional<CpuTarget> cpu = lookupCpuTarget(name);
  return cpu ? std::make_unique<Cpu>(*cpu) : nullptr;
}

static void registerCpuDialects(DialectRegistry &registry) {
  registry.insert<amx::AMXDialect>();
}

static void registerCpuPipelines() {
  registerCpuPasses();
  PassPipelineRegistration<>(
      "kiln-generate-loops",
      "Takes scheduled kernels through tiles to loops over vectors",
      [](OpPassManager &manager) {
        manager.addPass(createCpuTilePass());
        buildTileLowering(manager);
      });
  PassPipelineRegistration<SequentialOptions>(
      "kiln-sequential-loops",
      "Takes scatters, scans, sorts and the ops on a paged cache to loops",
      [](OpPassManager &manager, const SequentialOptions &options) {
        if (!options.vectorize)
          return manager.addPass(createPlainSequentialPass());
        manager.addPass(createCpuTileSequentialPass());
        buildTileLowering(manager);
      });
}

TargetFamily getCpuFamily() {
  return {.name = "cpu",
          .targets = {"native", "avx2", "avx512", "neon"},
          .otherTargets = "LLVM's name for an x86-64 or AArch64 CPU",
          .create = createCpu,
          .registerDialects = registerCpuDialects,
          .registerPasses = registerCpuPipelines};
}

} // namespace kiln
