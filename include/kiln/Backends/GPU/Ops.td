// The block dialect: what a tile kernel gains on its way to a block of threads.

include "mlir/Dialect/Vector/IR/VectorAttributes.td"
include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Block_Dialect : Dialect {
  let name = "block";
  let cppNamespace = "::kiln::block";
  let summary = "Shared memory, layouts and pipelines for a tile kernel on a GPU";
  let description = [{
    Passes add these ops to a tile kernel, whose task is then a block of threads.
    `%buffer[%step]` is slot `step` of a buffer, modulo its number of slots.
  }];
  let dependentDialects = ["::kiln::tile::TileDialect"];
  let useDefaultAttributePrinterParser = 1;
}

def Block_LayoutAttr : AttrDef<Block_Dialect, "Layout"> {
  let mnemonic = "layout";
  let summary = "The image of each bit of each input; see Layout.h";
  let description = [{
    ```mlir
    // The `[row, column]` that a thread holds in a register.
    #block.layout<register = [[0, 1], [8, 0]], lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]>
    // The offset of an element in shared memory.
    #block.layout<row = [16, 32, 72], column = [1, 2, 4, 8]>
    ```
  }];
  let parameters = (ins "::kiln::gpu::Layout":$value);
  let hasCustomAssemblyFormat = 1;
}

def Block_Tile : StaticShapeTensorOf<[AnySignlessInteger, AnyFloat, Index]>;
def Block_Buffer : MemRefRankOf<[AnySignlessInteger, AnyFloat, Index], [3]>;

class Block_Op<string mnemonic, list<Trait> traits = []>
    : Op<Block_Dialect, mnemonic, traits>;

class Block_BufferOp<string mnemonic, list<Trait> traits = []>
    : Block_Op<mnemonic, traits # [
        PredOpTrait<"its buffer is a block.alloc",
                    CPred<"getBuffer().getDefiningOp<AllocOp>()">>]>;

//===----------------------------------------------------------------------===//
// Shared memory
//===----------------------------------------------------------------------===//

def Block_AllocOp : Block_Op<"alloc"> {
  let summary = "Shared memory for `[slots, rows, columns]`";
  let description = [{
    A `declared` buffer is one that the kernel's author uses at will. Any two steps may
    name one slot, and what it holds lasts from one round of a loop to the next.
  }];
  let arguments = (ins Block_LayoutAttr:$layout, I64Attr:$alignment,
                       OptionalAttr<I64Attr>:$offset, UnitAttr:$declared);
  let results = (outs Res<Block_Buffer, "", [MemAlloc]>:$buffer);
  let assemblyFormat = [{
    (`declared` $declared^)? qualified($layout) `align` $alignment (`at` $offset^)? attr-dict
    `:` type($buffer)
  }];
}

def Block_StoreOp : Block_BufferOp<"store"> {
  let summary = "Computes a tile into a slot, by default the first";
  let arguments = (ins Block_Tile:$tile, Block_Buffer:$buffer, Optional<Index>:$step);
  let assemblyFormat =
      "$tile `,` $buffer (`[` $step^ `]`)? attr-dict `:` type($tile) `,` type($buffer)";
}

def Block_LoadOp : Block_BufferOp<"load"> {
  let summary = "The tile at `origin` in a slot, which is read where it is used";
  let arguments = (ins Arg<Block_Buffer, "", [MemRead]>:$buffer, Index:$step,
                       ConfinedAttr<DenseI64ArrayAttr, [DenseArrayCount<2>]>:$origin);
  let results = (outs Block_Tile:$tile);
  let assemblyFormat =
      "$buffer `[` $step `]` $origin attr-dict `:` type($buffer) `->` type($tile)";
}

def Block_KeepOp : Block_Op<"keep", [SameOperandsAndResultType]> {
  let summary = "Puts a tile in registers, here";
  let arguments = (ins Block_Tile:$source);
  let results = (outs Block_Tile:$tile);
  let assemblyFormat = "$source attr-dict `:` type($tile)";
}

def Block_BarrierOp : Block_Op<"barrier"> {
  let summary = "Waits for the warps that compute, and orders their accesses";
  let assemblyFormat = "attr-dict";
}

def Block_CopyOp : Block_BufferOp<"copy"> {
  let summary = "Starts to copy what a load or a gather reads to a slot";
  let description = [{
    The tile may also be a transposition of those, or an `scf.if` that chooses between them.
    It must take nothing from registers.

    All threads share the work, as part of their next group of copies. With `signal`,
    one thread has TMA do it, for the `block.receive` of that step. Outside a producer,
    that holds only for a tile that turns out to be a box, so the step needs both waits.
  }];
  let arguments = (ins Block_Tile:$tile, Block_Buffer:$buffer, Index:$step,
                       Optional<Block_Buffer>:$signal);
  let assemblyFormat = [{
    $tile `,` $buffer `[` $step `]` (`signal` $signal^ `:` type($signal))? attr-dict
    `from` type($tile) `to` type($buffer)
  }];
}

def Block_CommitOp : Block_Op<"commit"> {
  let summary = "Ends a group of copies, which may be empty";
  let assemblyFormat = "attr-dict";
}

def Block_WaitOp : Block_Op<"wait"> {
  let summary = "A barrier after which only the last `pending` groups may be in flight";
  let arguments = (ins I64Attr:$pending);
  let assemblyFormat = "$pending attr-dict";
}

//===----------------------------------------------------------------------===//
// Warp specialisation
//===----------------------------------------------------------------------===//

def Block_SpecializeOp : Block_BufferOp<"specialize", [
    NoTerminator, SingleBlock, NoRegionArguments]> {
  let summary = "Runs a producer in one more warp, beside those that compute";
  let description = [{
    Each slot of `buffer` holds two mbarriers, which say when that slot of the ring is
    full and when it is free.
  }];
  let arguments = (ins Block_Buffer:$buffer);
  let regions = (region SizedRegion<1>:$producer, SizedRegion<1>:$consumer);
  let assemblyFormat =
      "$buffer `:` type($buffer) `producer` $producer `consumer` $consumer attr-dict";
}

class Block_SlotOp<string mnemonic, string what> : Block_BufferOp<mnemonic> {
  let summary = what;
  let arguments = (ins Block_Buffer:$buffer, Index:$step);
  let assemblyFormat = "$buffer `[` $step `]` attr-dict `:` type($buffer)";
}

def Block_AcquireOp : Block_SlotOp<"acquire",
    "Waits until a step's slot is free, and says how many bytes will fill it"> {
  let arguments = (ins Block_Buffer:$buffer, Index:$step, I64Attr:$bytes);
}
def Block_OpenOp : Block_BufferOp<"open"> {
  let summary = "Sets up the mbarriers of a ring with no producer, for that many `copies` a step";
  let arguments = (ins Block_Buffer:$buffer, I64Attr:$copies);
  let assemblyFormat = "$buffer attr-dict `:` type($buffer)";
}
def Block_RewindOp : Block_SlotOp<"rewind",
    "Takes such a ring back to step 0, once every thread has ended the steps before `step`"> {
  let arguments = (ins Block_Buffer:$buffer, Index:$step, I64Attr:$copies);
}
def Block_ReceiveOp : Block_SlotOp<"receive", "Waits until a step's slot is full">;
def Block_ReleaseOp : Block_SlotOp<"release", "Says that this warp has read a step's slot">;

//===----------------------------------------------------------------------===//
// Arithmetic
//===----------------------------------------------------------------------===//

def Block_Schedule : Attr<CPred<"::kiln::gpu::Schedule::find($_self)">, "schedule of a GPU"> {
  let returnType = "::kiln::gpu::Schedule";
  let convertFromStorage = "*::kiln::gpu::Schedule::find($_self)";
}

def Block_DotOp : Block_Op<"dot", [
    Pure, AttrSizedOperandSegments, AllTypesMatch<["accumulator", "tile"]>]> {
  let summary = "A `tile.dot` whose operands are where its instruction wants them";
  let description = [{
    `lhs` is `[M, K]` and `rhs` is `[N, K]`, and both are zero from `k` on. Their elements
    stand for numbers of `lhs_type` and `rhs_type`. If the schedule encodes the weights,
    `rhs` is their words, and `zero` and `scale` are loads of `[N, K]`.

    The operands are in shared memory, transposed or not, but `lhs` may be in registers. Those
    of a GEMV are loads, and its accumulator has `M` rows for each group of threads along K.

    The result of an `async` product is only for the next one, or for `block.await`.
  }];
  let arguments = (ins
    Block_Tile:$lhs, Block_Tile:$rhs, Block_Tile:$accumulator,
    Optional<Block_Tile>:$positions, Optional<Block_Tile>:$zero, Optional<Block_Tile>:$scale,
    TypeAttr:$lhs_type, TypeAttr:$rhs_type, I64Attr:$k, Block_Schedule:$schedule, UnitAttr:$async);
  let results = (outs Block_Tile:$tile);
  let assemblyFormat = [{
    (`async` $async^)? $lhs `,` $rhs `,` $accumulator
    (`positions` $positions^ `:` type($positions))?
    (`zero` $zero^ `:` type($zero))? (`scale` $scale^ `:` type($scale))? attr-dict
    `:` type($lhs) `,` type($rhs) `->` type($tile)
  }];
}

def Block_WaitDotsOp : Block_Op<"wait_dots"> {
  let summary = "Waits until only the last `pending` products may still be running";
  let arguments = (ins I64Attr:$pending);
  let assemblyFormat = "$pending attr-dict";
}

def Block_AwaitOp : Block_Op<"await", [SameOperandsAndResultType]> {
  let summary = "Hands an accumulator to `async` products, or takes it back from them";
  let arguments = (ins Block_Tile:$source);
  let results = (outs Block_Tile:$tile);
  let assemblyFormat = "$source attr-dict `:` type($tile)";
}

def Block_FoldOp : Block_Op<"fold", [Pure]> {
  let summary = "The part of a reduction that lies within each warp";
  let description = [{
    Combines the elements whose indices along `axis` differ only in `bits`. The other
    bits, in their order, are the index in the result.
  }];
  let arguments = (ins Vector_CombiningKindAttr:$kind, Block_Tile:$source,
                       I64Attr:$axis, I64Attr:$bits);
  let results = (outs Block_Tile:$tile);
  let assemblyFormat = [{
    $kind $source `axis` $axis `bits` $bits attr-dict `:` type($source) `to` type($tile)
  }];
}
