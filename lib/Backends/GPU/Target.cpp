// A GPU as a target: the passes of each stage, and the way to its code.

#include "kiln/Backends/GPU/Target.h"
#include "Engine.h"
#include "Ptx.h"
#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Backends/LLVM/Passes.h"
#include "kiln/Linalg/Passes.h"
#include "kiln/Tile/Passes.h"

#include "mlir/Pass/PassRegistry.h"
#include "mlir/Transforms/Passes.h"

namespace kiln {

static TargetInfo describeGpu(const GpuTarget &gpu) {
  std::string name = gpu.name.str();
  return {.name = name,
          .processor = name,
          .fingerprint = name,
          .requirements = name,
          .rank = {1, gpu.computeCapability},
          .forms = {"llvm", "asm", "ptx"},
          .hostDevice = "emulator",
          .properties = {.multipliesFp8 = gpu.hasFP8,
                         .decodesWeightsToFloats = true,
                         .attentionParallelism = 512,
                         .hasFma = true,
                         .convertsF16 = true},
          .description = gpu};
}

static void buildTiling(OpPassManager &manager) {
  manager.addPass(createGpuTilePass());
  manager.addPass(createGpuTileSequentialPass());
  manager.addPass(createCSEPass());
}

static void buildTileLowering(OpPassManager &manager) {
  manager.addPass(createVerifyTilesPass());
  manager.addPass(createGpuDropChecksPass());
  manager.addPass(createGpuReuseLoadsPass());
  manager.addPass(createCSEPass());
  manager.addPass(createGpuNormalizeLoopsPass());
  manager.addPass(createGpuLowerControlsPass());
  manager.addPass(createGpuStageOperandsPass());
  manager.addPass(createGpuSpecializeWarpsPass());
  manager.addPass(createGpuPipelineLoopsPass());
  manager.addPass(createGpuWidenLongSumsPass());
  manager.addPass(createGpuAssignLayoutsPass());
  manager.addPass(createGpuPlanSharedPass());
  manager.addPass(createGpuPlaceBarriersPass());
  manager.addPass(createGpuLowerTilesPass());
  manager.addPass(createPlanScratchPass());
  manager.addPass(createCSEPass());
}

namespace {

class Gpu final : public Target {
public:
  explicit Gpu(const GpuTarget &gpu) : Target(describeGpu(gpu)), gpu(gpu) {}

  void buildStage(OpPassManager &manager, Stage stage) const override {
    switch (stage) {
    case Stage::Linalg:
      manager.addPass(createGpuSeparateSparsePass());
      manager.addPass(createGpuAddVariantsPass());
      break;
    case Stage::Schedule:
      manager.addPass(createGpuSelectSchedulePass());
      manager.addPass(createGpuVerifySchedulePass());
      break;
    case Stage::Tile:
      manager.addPass(createGpuPrepareContractionsPass());
      manager.addPass(createGpuGuardAttentionPass());
      manager.addPass(createGpuSelectSchedulePass());
      manager.addPass(createCountWorkPass());
      buildTiling(manager);
      break;
    case Stage::Loops:
      buildTileLowering(manager);
      break;
    case Stage::LLVM:
      manager.addPass(createApproximateMathPass());
      buildPlainStage(manager, stage);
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
      manager.addPass(createGpuExpandMathPass());
      manager.addPass(createLowerToNVVMPass());
      manager.addPass(createVerifyNVVMPass());
      break;
    default:
      break;
    }
  }

  SearchSpaces listSearchSpaces(ModuleOp module) const override {
    return kiln::gpu::listSearchSpaces(module, gpu);
  }

  ScheduledWork getScheduledWork(func::FuncOp kernel) const override {
    return kiln::gpu::getScheduledWork(kernel);
  }

  LogicalResult print(ModuleOp kernels, StringRef form,
                      raw_ostream &os) const override {
    return createBackend(gpu).print(kernels, form, os);
  }

  FailureOr<TargetCode> generateCode(ModuleOp kernels) const override {
    return compileGpuKernels(kernels, gpu);
  }

  llvm::Expected<llvm::StringMap<KernelResources>>
  findResources(const runtime::Artifact &artifact,
                const runtime::Variant &variant) const override {
    return askPtxas(artifact, variant, gpu);
  }

private:
  GpuTarget gpu;
};

} // namespace

static std::unique_ptr<Target> createGpu(StringRef name) {
  const GpuTarget *gpu = lookupGpuTarget(name);
  return gpu ? std::make_unique<Gpu>(*gpu) : nullptr;
}

static void registerGpuPipelines() {
  registerGpuPasses();
  PassPipelineRegistration<>(
      "kiln-gpu-generate-kernels",
      "Takes scheduled kernels through tiles to the code of one thread",
      [](OpPassManager &manager) {
        buildTiling(manager);
        buildTileLowering(manager);
      });
}

TargetFamily getGpuFamily() {
  TargetFamily family{.name = "gpu",
                      .targets = {},
                      .create = createGpu,
                      .registerDialects = registerGpuDialects,
                      .registerPasses = registerGpuPipelines};
  for (const GpuTarget &gpu : listGpuTargets())
    family.targets.push_back(gpu.name.str());
  return family;
}

} // namespace kiln
