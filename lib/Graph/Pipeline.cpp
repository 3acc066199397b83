// The order of the graph passes.

#include "kiln/Graph/Passes.h"

#include "mlir/Pass/PassManager.h"

namespace kiln {

void buildGraphPipeline(OpPassManager &manager) {
  manager.addNestedPass<func::FuncOp>(createCheckShapesPass());
  manager.addPass(createFoldConstantsPass());
  // Recognition wants the model's formulas tidy, but still in one piece.
  manager.addPass(createSimplifyPass({.forFusion = false}));
  manager.addPass(createFoldConstantsPass());
  manager.addNestedPass<func::FuncOp>(createRecognizePass());
  manager.addPass(createSplitImageNormsPass());
  manager.addPass(createSimplifyPass());
  manager.addPass(createChannelsLastPass());
  manager.addPass(createExpandGathersPass());
  manager.addPass(createMergeProjectionsPass());
  manager.addPass(createSplitContextsPass());
  manager.addPass(createSwapOperandsPass());
  manager.addPass(createSimplifyPass());
  manager.addPass(createFoldConstantsPass());
  // Last, so that weights are folded in f32 and then rounded once.
  manager.addPass(createQuantizePass());
  manager.addPass(createNarrowContractionsPass());
  manager.addPass(createWidenArithmeticPass());
  manager.addPass(createConvertPrecisionPass());
}

} // namespace kiln
