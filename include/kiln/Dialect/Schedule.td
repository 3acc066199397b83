// The attribute that says how a kernel's loops are to be arranged.

include "kiln/Dialect/Base.td"

def Kiln_SideParameter : EnumParameter<Kiln_Side> {
  let defaultValue = "Side::Rows";
}

def Kiln_InstructionParameter : EnumParameter<Kiln_Instruction> {
  let defaultValue = "Instruction::Fma";
}

def Kiln_ScheduleAttr : AttrDef<Kiln_Dialect, "Schedule"> {
  let mnemonic = "schedule";
  let summary = "How a kernel is cut into tasks and register tiles";
  let description = [{
    A kernel's result is seen as a matrix: its columns are the dimension that
    runs along the vector lanes, and its rows are the other dimensions.
    docs/code-generation.md explains each parameter, and docs/gpu.md what they
    mean on a GPU, where `instruction`, `stages`, `slices` and `tma` apply.

    ```mlir
    #kiln.schedule<contraction, tile = [6, 16], task = [132, 64], depth = 768,
                   unroll = 4, outer = columns, split = columns, pack = true>
    #kiln.schedule<contraction, tile = [64, 256], task = [128, 256], depth = 64,
                   instruction = wgmma, stages = 4, tma = true>
    #kiln.schedule<contraction, tile = [4, 16], task = [64, 64], pack = true,
                   instruction = dot4, bits = 4>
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
    DefaultValuedParameter<"bool", "false">:$stage,
    Kiln_InstructionParameter:$instruction,
    DefaultValuedParameter<"int64_t", "0">:$stages,
    DefaultValuedParameter<"int64_t", "1">:$slices,
    DefaultValuedParameter<"bool", "false">:$tma,
    DefaultValuedParameter<"int64_t", "0">:$bits,
    DefaultValuedParameter<"int64_t", "0">:$sparse);
  let assemblyFormat = [{
    `<` $strategy `,`
    struct($tile, $task, $depth, $unroll, $outer, $split, $pack, $prefetch,
           $stage, $instruction, $stages, $slices, $tma, $bits, $sparse) `>`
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
