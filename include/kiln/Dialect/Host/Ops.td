// The host dialect: an entry point as sizes, buffers and launches.

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/BuiltinAttributeInterfaces.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Host_Dialect : Dialect {
  let name = "host";
  let cppNamespace = "::kiln::host";
  let summary = "The program that sizes buffers and launches kernels";
  let description = [{
    What an entry point does on the host, for any device. Tensors have become
    buffers, which are addresses, and sizes, which `arith` ops compute. Each op
    translates to a few instructions of the runtime's bytecode.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect"];
  let useDefaultTypePrinterParser = 1;
}

def Host_Buffer : TypeDef<Host_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "The address of a dense, row-major tensor";
}

defvar Host_TensorType = TypeAttrOf<AnyRankedTensor>;
def Host_Count : ConfinedAttr<I64Attr, [IntNonNegative]>;

class Host_Op<string mnemonic, list<Trait> traits = []>
    : Op<Host_Dialect, mnemonic, traits>;

// An op that reads or writes tensor data, or needs memory for it.
def Host_TouchesData : NativeOpTrait<"TouchesData"> {
  let cppNamespace = "::kiln::host";
}

def Host_EntryOp : Host_Op<"entry", [
    IsolatedFromAbove, NoRegionArguments, NoTerminator, SingleBlock, Symbol]> {
  let summary = "Entry point";
  let description = [{
    The body has two sections. The first ends at `host.arena`, depends on the
    shapes of the inputs alone, and runs only when those change. The second
    runs every time, and may hold `scf.if` and `scf.while`.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = "$sym_name attr-dict-with-keyword $bodyRegion";
  let hasRegionVerifier = 1;
}

def Host_InputOp : Host_Op<"input", [
    HasParent<"EntryOp">,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let summary = "The caller's next input, and its dynamic sizes";
  let description = [{
    The runtime checks that dimensions with equal names have equal sizes.

    ```mlir
    %x, %batch = host.input "x" ["batch", ""] : tensor<?x64xf32> -> index
    ```
  }];
  let arguments = (ins
    StrAttr:$tensor_name, StrArrayAttr:$dim_names, Host_TensorType:$tensor_type);
  let results = (outs Host_Buffer:$buffer, Variadic<Index>:$sizes);
  let assemblyFormat = [{
    $tensor_name $dim_names attr-dict `:` $tensor_type (`->` type($sizes)^)?
  }];
  let hasVerifier = 1;
}

def Host_StateOp : Host_Op<"state", [HasParent<"EntryOp">]> {
  let summary = "A tensor that the context keeps between runs";
  let description = [{
    Its first dimension may be dynamic, and is then what the caller gave to
    `kiln_context_reset_state`. It starts as `initial`, or else as zeros. The
    runtime itself fills the state `kiln.random`, before each run.

    ```mlir
    %cache, %blocks = host.state "cache" : tensor<?x3x128x32xf16> -> index
    ```
  }];
  let arguments = (ins StrAttr:$tensor_name, Host_TensorType:$tensor_type,
                       OptionalAttr<ElementsAttr>:$initial);
  let results = (outs Host_Buffer:$buffer, Optional<Index>:$rows);
  let assemblyFormat = "$tensor_name attr-dict `:` $tensor_type (`->` type($rows)^)?";
}

def Host_OutputOp : Host_Op<"output", [
    HasParent<"EntryOp">,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let summary = "The caller's buffer for an output of the given dynamic sizes";
  let description = [{
    ```mlir
    %y = host.output 0 "y" sizes(%batch) : tensor<?x10xf32>
    ```
  }];
  let arguments = (ins
    Host_Count:$position, StrAttr:$tensor_name, Variadic<Index>:$sizes,
    Host_TensorType:$tensor_type);
  let results = (outs Host_Buffer:$buffer);
  let assemblyFormat = [{
    $position $tensor_name (`sizes` `(` $sizes^ `)`)? attr-dict `:` $tensor_type
  }];
  let hasVerifier = 1;
}

def Host_PublishOp : Host_Op<"publish", [HasParent<"EntryOp">, Host_TouchesData]> {
  let summary = "An output whose shape depends on data, left in a slot";
  let description = [{
    ```mlir
    host.publish 1 "found" %slot sizes(%count) : tensor<?xi64>
    ```
  }];
  let arguments = (ins
    Host_Count:$position, StrAttr:$tensor_name, Host_Buffer:$buffer,
    Variadic<Index>:$sizes, Host_TensorType:$tensor_type);
  let assemblyFormat = [{
    $position $tensor_name $buffer (`sizes` `(` $sizes^ `)`)? attr-dict
    `:` $tensor_type
  }];
  let hasVerifier = 1;
}

def Host_WeightOp : Host_Op<"weight", [Pure]> {
  let summary = "A constant, in the artifact's weight pool";
  let arguments = (ins ElementsAttr:$value);
  let results = (outs Host_Buffer:$buffer);
  let assemblyFormat = "attr-dict $value";
  let hasVerifier = 1;
}

def Host_BytesOp : Host_Op<"bytes"> {
  let summary = "The size of a buffer";
  let description = [{
    Multiplies its operands, and fails the run if one of them is negative.

    ```mlir
    %bytes = host.bytes %c256, %batch, %seq
    ```
  }];
  let arguments = (ins Index:$first, Variadic<Index>:$rest);
  let results = (outs Index:$result);
  let assemblyFormat = "$first `,` $rest attr-dict";
  let hasFolder = 1;
}

def Host_ArenaOp : Host_Op<"arena", [
    HasParent<"EntryOp">,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let summary = "The memory of all intermediate tensors whose size is known";
  let description = [{
    Ends the section of an entry point that depends on shapes alone.
  }];
  let arguments = (ins Index:$bytes);
  let results = (outs Host_Buffer:$buffer);
  let assemblyFormat = "$bytes attr-dict";
}

def Host_ViewOp : Host_Op<"view", [Pure, Host_TouchesData]> {
  let summary = "The buffer that starts `offset` bytes into another";
  let arguments = (ins Host_Buffer:$base, Index:$offset);
  let results = (outs Host_Buffer:$buffer);
  let assemblyFormat = "$base `[` $offset `]` attr-dict";
}

def Host_SlotOp : Host_Op<"slot", [Host_TouchesData]> {
  let summary = "Memory for a tensor whose size depends on data";
  let description = [{
    Grows the context's slot `number` to hold `bytes`. Whatever buffer the slot
    held before is gone, unless `keep` asks for its bytes to start the new one.
  }];
  let arguments = (ins Host_Count:$number, Index:$bytes, UnitAttr:$keep);
  let results = (outs Host_Buffer:$buffer);
  let assemblyFormat = "$number `bytes` `(` $bytes `)` (`keep` $keep^)? attr-dict";
}

def Host_AssertOp : Host_Op<"assert"> {
  let summary = "Check that ends the run with an error, like `kiln.assert`";
  let arguments = (ins I1:$condition, StrAttr:$message, Variadic<Index>:$values);
  let assemblyFormat = "$condition `,` $message (` ` `[` $values^ `]`)? attr-dict";
}

def Host_LoadOp : Host_Op<"load", [Host_TouchesData]> {
  let summary = "One element of a buffer of integers";
  let arguments = (ins Host_Buffer:$buffer, Index:$element);
  let results = (outs AnyTypeOf<[I1, I8, I16, I32, I64, UI8, UI16, UI32, UI64]>:$result);
  let assemblyFormat = "$buffer `[` $element `]` attr-dict `:` type($result)";
}

def Host_CopyOp : Host_Op<"copy", [Host_TouchesData]> {
  let summary = "Copy between buffers that do not overlap";
  let arguments = (ins Host_Buffer:$source, Host_Buffer:$target, Index:$bytes);
  let assemblyFormat = "$source `to` $target `bytes` `(` $bytes `)` attr-dict";
}

def Host_LaunchOp : Host_Op<"launch", [AttrSizedOperandSegments, Host_TouchesData]> {
  let summary = "Call of each task of a kernel";
  let description = [{
    `buffers` and `sizes` are the arrays of the kernel ABI. The kernel is named
    and not referred to, since it may already have left the module as code.
    `work` is that of the `kiln.launch`.

    ```mlir
    host.launch "matmul"(%x, %w, %y) sizes(%seq, %seq) tasks(%n) scratch(%c0)
    ```
  }];
  let arguments = (ins
    StrAttr:$kernel, Variadic<Host_Buffer>:$buffers, Variadic<Index>:$sizes,
    Index:$tasks, Index:$scratch, Variadic<Index>:$work,
    OptionalAttr<StrAttr>:$schedule);
  let assemblyFormat = [{
    $kernel `(` $buffers `)` (`sizes` `(` $sizes^ `)`)? `tasks` `(` $tasks `)`
    `scratch` `(` $scratch `)` (`work` `(` $work^ `)`)?
    (`schedule` $schedule^)? attr-dict
  }];
}
