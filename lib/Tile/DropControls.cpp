// Erases the ops that only say how the threads of a task work together.

#include "kiln/Tile/Passes.h"
#include "kiln/Tile/Slices.h"

namespace kiln {
#define GEN_PASS_DEF_DROPCONTROLSPASS
#include "kiln/Tile/Passes.h.inc"

namespace {
struct DropControlsPass : impl::DropControlsPassBase<DropControlsPass> {
  void runOnOperation() override {
    for (func::FuncOp kernel : codegen::getTileKernels(getOperation()))
      kernel.walk([](Operation *op) {
        if (!isa<tile::ArrangeOp, tile::WaitOp>(op))
          return;
        op->replaceAllUsesWith(op->getOperands());
        op->erase();
      });
  }
};
} // namespace

} // namespace kiln
