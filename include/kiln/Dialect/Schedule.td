// The attribute that says how a kernel's loops are to be arranged.

include "kiln/Dialect/Base.td"

def Kiln_SideParameter : EnumParameter<Kiln_Side> {
  let defaultValue = "Side::Rows";
}

def Kiln_ScheduleAttr : AttrDef<Kiln_Dialect, "Schedule"> {
  let mnemonic = "schedule";
  let summary = "How a kernel is cut into tasks and register tiles";
  let description = [{
    A kernel's result is seen as a matrix: its columns are the dimension that
    runs along the vector lanes, and its rows are the other dimensions.
    docs/code-generation.md explains each parameter.

    ```mlir
    #kiln.schedule<contraction, tile = [6, 16], task = [132, 64], depth = 768,
                   unroll = 4, outer = columns, split = columns, pack = true>
    ```
  }];
  let parameters = (ins
    EnumParameter<Kiln_Strategy>:$strategy,
    "::mlir::DenseI64ArrayAttr":$tile,
    "::mlir::DenseI64ArrayAttr":$task,
    DefaultValuedParameter<"int64_t", "0">:$depth,
    DefaultValuedParameter<"int64_t", "1">:$unroll,
    Kiln_SideParameter:$outer,
    Kiln_SideParameter:$split,
    DefaultValuedParameter<"bool", "false">:$pack,
    DefaultValuedParameter<"bool", "false">:$prefetch,
    DefaultValuedParameter<"bool", "false">:$stage);
  let assemblyFormat = [{
    `<` $strategy `,`
    struct($tile, $task, $depth, $unroll, $outer, $split, $pack, $prefetch,
           $stage) `>`
  }];
  let extraClassDeclaration = [{
    /// The name under which a kernel, or the op it comes from, holds one.
    static constexpr llvm::StringLiteral kName = "kiln.schedule";

    int64_t getTileRows() const { return getTile()[0]; }
    int64_t getTileColumns() const { return getTile()[1]; }
    int64_t getTaskRows() const { return getTask()[0]; }
    int64_t getTaskColumns() const { return getTask()[1]; }
  }];
  let genVerifyDecl = 1;
}
