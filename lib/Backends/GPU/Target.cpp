// A GPU as a target: the passes of each stage, and the way to its code.

#include "kiln/Backends/GPU/Target.h"
#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Backends/LLVM/Passes.h"
#include "kiln/Linalg/Passes.h"
#include "kiln/Target/GpuTarget.h"

#include "mlir/Transforms/Passes.h"

namespace kiln {
namespace {

class Gpu final : public Target {
public:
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
      break;
    case Stage::Loops:
      // The schedule may have been edited in a compile that is now resuming.
      manager.addPass(createGpuVerifySchedulePass());
      manager.addPass(createCountWorkPass());
      manager.addPass(createGpuPrepareContractionsPass());
      manager.addPass(createGpuGuardAttentionPass());
      manager.addPass(createGpuGenerateKernelsPass());
      manager.addPass(createCSEPass());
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
      manager.addPass(createGpuGenerateKernelsPass());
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
};

} // namespace

static std::unique_ptr<Target> createGpu(StringRef name) {
  if (!llvm::expectedToOptional(lookupGpuTarget(name)))
    return nullptr;
  return std::make_unique<Gpu>();
}

void registerGpuTargets(TargetRegistry &registry) {
  registry.add({.name = "gpu",
                .targets = {"sm_80", "sm_89", "sm_90a"},
                .create = createGpu,
                .registerDialects = registerGpuDialects,
                .registerPasses = registerGpuPasses});
}

} // namespace kiln
