// Replaces each tile kernel by loops over vectors.

#include "Lowering.h"

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Linalg/Launches.h"

#include "mlir/Dialect/AMX/AMXDialect.h"

namespace kiln {
#define GEN_PASS_DEF_CPULOWERTILESPASS
#include "kiln/Backends/CPU/Passes.h.inc"

using namespace cpu;

namespace {
struct CpuLowerTilesPass : impl::CpuLowerTilesPassBase<CpuLowerTilesPass> {
  void runOnOperation() override {
    auto lower = [](func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                    const CpuTarget &target) {
      KernelAnalysis analysis(kernel);
      BufferKernel buffers = createLoweredKernel(kernel);
      KernelBuilder b(analysis, buffers, target.vectorBytes);
      if (failed(Lowering(b, target).run())) {
        buffers.function.erase();
        return failure();
      }
      kernel.erase();
      eraseUnusedOperands(buffers, launches);
      return success();
    };
    if (failed(forEachKernel<getTileKernels>(
            getOperation(), getCpuTarget(getOperation()), lower)))
      return signalPassFailure();
    for (func::FuncOp entry : getEntryPoints(getOperation()))
      eraseDeadOps(entry);
  }
};
} // namespace

} // namespace kiln
