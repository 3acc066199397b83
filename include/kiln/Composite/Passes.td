// The pass that decomposes composite ops.

include "mlir/Pass/PassBase.td"

def DecomposePass : Pass<"kiln-decompose", "::mlir::ModuleOp"> {
  let summary = "Replaces composite ops by kiln ops";
  let description = [{
    Each op of the `composite` dialect becomes the kiln ops, branches and loops
    that compute it. An op whose operands or result types do not suit it is an
    error. The ONNX importer calls the same decompositions as it reads a node,
    since it needs the sizes of their results at once.
  }];
  let dependentDialects = ["KilnDialect", "::mlir::scf::SCFDialect"];
}
