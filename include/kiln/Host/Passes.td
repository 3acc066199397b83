// The pass that turns entry points into host programs.

include "mlir/Pass/PassBase.td"

def PlanMemoryPass : Pass<"kiln-plan-memory", "::mlir::ModuleOp"> {
  let summary = "Gives every tensor of an entry point its memory";
  let description = [{
    Rewrites each entry point, which by now only computes sizes and launches
    kernels, as a `host.entry`.

    - Kernels write outputs straight into the caller's buffers. Only an output
      that is an input, a constant or a repeat of another is copied.
    - Intermediate tensors share one arena according to their lifetimes. The
      order in which they are stacked is chosen here, once, and offsets follow
      from it for any shape.
    - A tensor whose size depends on `tensor.extract` gets a growable slot.
    - So does each result of an `scf.if` and each tensor that an `scf.while`
      carries, which is copied there. `kiln.append` extends such a slot in place.
    - Whatever depends on the shapes of the inputs alone moves to the front,
      unless it is inside a branch or loop.
  }];
  let dependentDialects = ["host::HostDialect"];
}
