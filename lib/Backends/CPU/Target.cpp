// A CPU as a target: the passes of each stage, and the way to its code.

#include "kiln/Backends/CPU/Target.h"
#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Backends/LLVM/Passes.h"
#include "kiln/Linalg/Passes.h"
#include "kiln/Target/CpuTarget.h"

#include "mlir/Dialect/AMX/AMXDialect.h"
#include "mlir/Transforms/Passes.h"

namespace kiln {
namespace {

class Cpu final : public Target {
public:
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
      manager.addPass(createSequentialLoopsPass({.vectorize = false}));
      break;
    case Stage::LLVM:
      manager.addPass(createVerifyKernelsPass());
      manager.addPass(createLowerToLLVMPass());
      break;
    default:
      break;
    }
  }
};

} // namespace

static std::unique_ptr<Target> createCpu(StringRef name) {
  if (!llvm::expectedToOptional(lookupCpuTarget(name)))
    return nullptr;
  return std::make_unique<Cpu>();
}

static void registerCpuDialects(DialectRegistry &registry) {
  registry.insert<amx::AMXDialect>();
}

void registerCpuTargets(TargetRegistry &registry) {
  registry.add({.name = "cpu",
                .targets = {"native", "avx2", "avx512", "neon"},
                .create = createCpu,
                .registerDialects = registerCpuDialects,
                .registerPasses = registerCpuPasses});
}

} // namespace kiln
