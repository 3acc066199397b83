// The passes that rewrite a model's graph and cut it into kernels.

include "mlir/Pass/PassBase.td"

def CheckShapesPass : Pass<"kiln-check-shapes", "::mlir::func::FuncOp"> {
  let summary = "Has the run check what shapes alone cannot prove";
  let description = [{
    Adds a `kiln.assert` for each condition on sizes that an op needs and that
    the symbolic shapes leave open, and a range check for the indices of each
    `kiln.gather`. Later passes rely on these conditions, and no kernel reads
    outside its buffers because of them.
  }];
  let dependentDialects = ["KilnDialect"];
}
