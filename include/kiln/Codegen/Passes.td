// The passes that take kernels from kiln ops to linalg, to plain loops, and from
// any loops to the LLVM dialect.

include "mlir/Pass/PassBase.td"

def ToLinalgPass : Pass<"kiln-to-linalg"> {
  let summary = "Lowers kiln ops to linalg.generic";
  let description = [{
    Lowers every tensor op but `kiln.constant` and `kiln.reshape`, in kernels and
    entry points alike, and fuses nothing. Each generic has one result, and
    writes to a `tensor.empty` or, if it reduces, to a `linalg.fill` of one.
    Splat constants become scalars in the body. `tensor.dim` is only taken of
    function arguments.

    Transposes, static broadcasts and slices at static offsets are indexing maps.
    Other moves use `linalg.index` and `tensor.extract`, and so does a slice that
    starts at 0 and stops early, which a map cannot express. A `kiln.pad` that is
    marked `in_place`, and that a kernel returns, becomes `tensor.pad`.
  }];
  let options = [
    Option<"expandAttention", "expand-attention", "bool", "false",
           "Lower kiln.attention too, with its scores in memory">
  ];
  let dependentDialects = [
    "KilnDialect", "::mlir::linalg::LinalgDialect", "::mlir::math::MathDialect",
    "::mlir::scf::SCFDialect"
  ];
}
