// The passes on tile kernels that all targets share.

include "mlir/Pass/PassBase.td"

def VerifyTilesPass : Pass<"kiln-verify-tiles", "::mlir::ModuleOp"> {
  let summary = "Checks that each tile kernel can be lowered and suits its launches";
  let description = [{
    A tile kernel holds `tile`, `arith` and `math` ops, `memref.dim` of its
    arguments, `tensor.extract`, `scf.if`, and `scf.for` with a constant step.
    Its constant tiles are splats, and it writes only its results and its own memory.
  }];
}

def DropControlsPass : Pass<"kiln-drop-controls", "::mlir::ModuleOp"> {
  let summary = "Erases each `tile.wait` and `tile.arrange`";
  let description = [{
    For a target whose task is one thread: its stores end at once, and it has no layouts.
  }];
}

def PlanScratchPass : Pass<"kiln-plan-scratch", "::mlir::ModuleOp"> {
  let summary = "Gives each `tile.alloc` a place in its kernel's scratch";
  let description = [{
    Runs on kernels on buffers, and gives each launch its scratch size. Places start
    at cache lines, and the two sides of a branch share theirs. An allocation marked
    `cleared` gets the first 8 bytes, which are zero in a worker's first task.
  }];
  let dependentDialects = ["::mlir::memref::MemRefDialect"];
}
