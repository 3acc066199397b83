// The ops with which an entry point checks sizes and calls kernels.

include "kiln/Dialect/Base.td"
include "mlir/IR/SymbolInterfaces.td"

def Kiln_AssertOp : Kiln_Op<"assert", [MemoryEffects<[MemWrite]>]> {
  let summary = "Check that ends the run with an error";
  let description = [{
    If `condition` is false the run fails with `message`, in which `{0}`, `{1}`
    and so on stand for `values`.

    ```mlir
    kiln.assert %fits, "length {0} is above {1}" [%seq, %limit]
    ```
  }];
  let arguments = (ins I1:$condition, StrAttr:$message, Variadic<Index>:$values);
  let assemblyFormat = "$condition `,` $message (` ` `[` $values^ `]`)? attr-dict";
  let hasCanonicalizeMethod = 1;
}

def Kiln_LaunchOp : Kiln_Op<"launch", [
    Pure, AttrSizedOperandSegments,
    DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Call of a kernel";
  let description = [{
    `sizes` lists the dynamic dimensions of the results, in order. Once the
    kernel is cut into tasks, `tasks` gives their number (otherwise 1) and
    `scratch` the bytes of scratch that each thread needs (otherwise 0). `work`
    is what `kiln-count-work` found, for profiles. With `updates`, the kernel
    may write only part of its results, which start as its first operands.

    ```mlir
    %y = kiln.launch @kernels::@matmul(%x, %w) sizes(%seq) tasks(%n)
        : (tensor<?x768xf32>, tensor<768x64xf32>) -> tensor<?x64xf32>
    ```
  }];
  let arguments = (ins
    SymbolRefAttr:$kernel, Variadic<AnyTypeOf<[Kiln_Tensor, Index]>>:$arguments,
    Variadic<Index>:$sizes, Optional<Index>:$tasks, Optional<Index>:$scratch,
    Variadic<Index>:$work, UnitAttr:$updates);
  let results = (outs Variadic<Kiln_Tensor>:$results);
  let builders = [
    OpBuilder<(ins "::mlir::TypeRange":$results, "::mlir::SymbolRefAttr":$kernel,
                   "::mlir::ValueRange":$arguments, "::mlir::ValueRange":$sizes), [{
      build($_builder, $_state, results, kernel, arguments, sizes, Value(),
            Value(), ValueRange());
    }]>
  ];
  let extraClassDeclaration = [{
    /// The size of a dynamic dimension of a result.
    Value getResultSize(unsigned result, int64_t axis);
  }];
  let assemblyFormat = [{
    $kernel `(` $arguments `)` (`sizes` `(` $sizes^ `)`)?
    (`tasks` `(` $tasks^ `)`)? (`scratch` `(` $scratch^ `)`)?
    (`work` `(` $work^ `)`)? (`updates` $updates^)?
    attr-dict `:` functional-type($arguments, $results)
  }];
  let hasVerifier = 1;
}
