// Replaces a load by an equal one before it, across any stores. A row that a
// softmax goes through three times then stays in registers.

#include "Tiles.h"

#include "kiln/Backends/GPU/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_GPUREUSELOADSPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using namespace gpu;

static void reuseLoads(func::FuncOp kernel) {
  DominanceInfo dominance;
  DenseMap<Value, SmallVector<tile::LoadOp>> loadsOfView;
  kernel.walk([&](tile::LoadOp load) {
    if (!isReadOnly(getAccessedBuffer(load)))
      return;
    SmallVector<tile::LoadOp> &earlier = loadsOfView[load.getView()];
    const auto *same = llvm::find_if(earlier, [&](tile::LoadOp other) {
      return OperationEquivalence::isEquivalentTo(
                 other, load, OperationEquivalence::IgnoreLocations) &&
             dominance.properlyDominates(other.getTile(), load);
    });
    if (same == earlier.end())
      return earlier.push_back(load);
    load->replaceAllUsesWith(same->operator->());
    load.erase();
  });
}

namespace {
struct GpuReuseLoadsPass : impl::GpuReuseLoadsPassBase<GpuReuseLoadsPass> {
  void runOnOperation() override {
    llvm::for_each(getTileKernels(getOperation()), reuseLoads);
  }
};
} // namespace

} // namespace kiln
