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

def FusePass : Pass<"kiln-fuse", "::mlir::ModuleOp"> {
  let summary = "Groups ops into kernels";
  let description = [{
    Moves every op that computes a tensor into a function of `module @kernels`
    and calls that with `kiln.launch`. Equal kernels are kept once. A kernel
    holds at most one matmul, convolution, pooling, attention, norm, softmax or
    reduction, and around it:

    - the pointwise ops that consume its result (bias, activation, residual),
      unless something else also needs a value in between;
    - the transposes, slices and broadcasts of its operands;
    - for a norm, softmax or reduction, the ops that produce its input;
    - the padding that the next convolution or pooling needs, marked `in_place`.

    Chains of pointwise and shape ops form kernels of their own. An op is never
    fused into a user that would compute its elements more than once.
  }];
  let options = [
    Option<"fuse", "fuse", "bool", "true",
           "Whether a kernel may hold more than one op">
  ];
  let dependentDialects = ["KilnDialect"];
}

def RecognizePass : Pass<"kiln-recognize", "::mlir::func::FuncOp"> {
  let summary = "Finds attention, GELU, norms and softmax spelled in primitives";
  let description = [{
    Expects folded constants and no common subexpressions. Operands may come in
    either order and products in any association. A constant of a formula must
    be exact up to the rounding of its element type, and a layer is left alone
    if its intermediate results have other uses.

    Attention takes its scale from the scores, the query and the key. Added
    masks are summed. A `kiln.select` of the scores becomes a boolean mask if
    it fills in -inf, or if it is the only mask and fills in -1e9 or less; in
    that case a row without visible keys still averages the values. Repeated
    key and value heads become grouped heads, and a mask that hides nothing is
    dropped.

    A mask that hides exactly the later keys becomes `causal`. Hidden keys are
    then skipped, so a NaN among them no longer reaches the earlier queries.
  }];
  let dependentDialects = ["KilnDialect"];
}
