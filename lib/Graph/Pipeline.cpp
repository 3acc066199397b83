// The order of the graph passes.

#include "kiln/Graph/Passes.h"

#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"

namespace kiln {

void buildGraphPipeline(OpPassManager &manager) {
  manager.addNestedPass<func::FuncOp>(createCheckShapesPass());
  manager.addPass(createCSEPass());
}

} // namespace kiln
