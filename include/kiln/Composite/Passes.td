// The passes that replace composite ops.

include "mlir/Pass/PassBase.td"

def DecomposePass : Pass<"kiln-decompose", "::mlir::ModuleOp"> {
  let summary = "Replaces composite ops by kiln ops";
  let description = [{
    Each op of the `composite` dialect becomes the kiln ops, branches and loops
    that compute it. An op whose operands or result types do not suit it is an
    error. The ONNX importer calls the same decompositions as it reads a node,
    since it needs the sizes of their results at once.
  }];
  let dependentDialects = ["KilnDialect", "::mlir::linalg::LinalgDialect",
                           "::mlir::scf::SCFDialect"];
}

def DeriveKeysPass : Pass<"kiln-derive-keys", "::mlir::ModuleOp"> {
  let summary = "Computes the key of each random draw";
  let description = [{
    An entry point that holds a `composite.random_key` gets the state
    `kiln.random`, in which the runtime gives each run the seed and the run's
    number. Each key becomes a hash of those two, of its position in the module
    and of the iteration of each loop around it. Calls must have been inlined.
  }];
  let dependentDialects = ["KilnDialect", "::mlir::linalg::LinalgDialect"];
}
