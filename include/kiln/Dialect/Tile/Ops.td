// The tile dialect: one task of a kernel, as ops on small static tiles.

include "mlir/Dialect/Arith/IR/ArithBase.td"
include "mlir/Dialect/Vector/IR/VectorAttributes.td"
include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::kiln::tile";
  let summary = "One task of a kernel, as ops on small static tiles";
  let description = [{
    A tile is a `tensor` of static shape. Elementwise work on tiles is `arith`
    and `math`, and control flow is `scf` on scalars. Nothing
    here says whether a task is a CPU's thread or a GPU's block.

    A tile kernel is a function marked `tile.kernel`. It takes a `memref` or an
    `index` for each operand of its launches, a `memref` for each result, and the
    number of its task. [Tiles](tiles.md) has a whole one.
  }];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::vector::VectorDialect"
  ];
  let useDefaultTypePrinterParser = 1;
}

def Tile_View : TypeDef<Tile_Dialect, "View"> {
  let mnemonic = "view";
  let summary = "A buffer, seen as an array";
  let parameters = (ins "::mlir::Type":$elementType);
  let assemblyFormat = "`<` $elementType `>`";
}

defvar Tile_Element = [AnySignlessInteger, AnyFloat, Index];
def Tile_Tile : StaticShapeTensorOf<Tile_Element>;
def Tile_Mask : StaticShapeTensorOf<[I1]>;
def Tile_Indices : StaticShapeTensorOf<[Index]>;
def Tile_Buffer : MemRefOf<[AnySignlessInteger, AnyFloat]>;

class Tile_Op<string mnemonic, list<Trait> traits = []>
    : Op<Tile_Dialect, mnemonic, traits>;

class Tile_ShapedLikeTile<string name, string elementType>
    : OptionalTypesMatchWith<name # " has the shape of the tile", "tile", name,
          "::llvm::cast<::mlir::RankedTensorType>($_self).clone(" # elementType # ")">;

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

def Tile_AllocOp : Tile_Op<"alloc"> {
  let summary = "Memory that only this task uses";
  let description = [{
    It starts with any contents. `kiln-plan-scratch` gives it a place, so its size
    must follow from the sizes of the kernel's arguments.

    With `shared`, a GPU puts it in a block's shared memory. It is then one or more
    matrices, and every access is to a whole one, through a dense view of
    `[slots, rows, columns]`.

    ```mlir
    %panels = tile.alloc %count : memref<?xf32>
    %ring = tile.alloc shared %c6144 : memref<?xf16>
    ```
  }];
  let arguments = (ins Index:$count, UnitAttr:$shared);
  let results = (outs Res<MemRefRankOf<[AnySignlessInteger, AnyFloat], [1]>, "",
                          [MemAlloc]>:$buffer);
  let assemblyFormat = "(`shared` $shared^)? $count attr-dict `:` type($buffer)";
}

def Tile_ReinterpretOp : Tile_Op<"reinterpret", [Pure]> {
  let summary = "The same memory, with another type of element";
  let description = [{
    ```mlir
    %bits = tile.reinterpret %buffer : memref<?xf32> to memref<?xi32>
    ```
  }];
  let arguments = (ins MemRefRankOf<[AnySignlessInteger, AnyFloat], [1]>:$source);
  let results = (outs MemRefRankOf<[AnySignlessInteger, AnyFloat], [1]>:$buffer);
  let assemblyFormat = "$source attr-dict `:` type($source) `to` type($buffer)";
  let hasVerifier = 1;
}

def Tile_ViewOp : Tile_Op<"view", [Pure]> {
  let summary = "A buffer as an array, with any strides";
  let description = [{
    Each axis is a list of modes, `size : stride`, from the outermost. An index
    along the axis counts through them like the digits of a number. So the windows of
    a convolution are a matrix, and so are weights in panels. Strides count
    elements from the buffer's start, whatever its shape. A view of `i1` reads bytes.

    ```mlir
    // Every 3x3 window of a 10x10 image with 8 channels, as 64 rows of 72.
    %windows = tile.view %image offset 0 axes [8 : 80, 8 : 8], [3 : 80, 24 : 1]
        : memref<10x10x8xf32> -> !tile.view<f32>
    ```
  }];
  let arguments = (ins
    Tile_Buffer:$buffer, Variadic<Index>:$dynamic_numbers,
    // The offset, and then each mode's size and stride.
    DenseI64ArrayAttr:$static_numbers, DenseI64ArrayAttr:$mode_counts);
  let results = (outs Tile_View:$view);
  let assemblyFormat = [{
    $buffer custom<Axes>($dynamic_numbers, $static_numbers, $mode_counts) attr-dict
    `:` type($buffer) `->` qualified(type($view))
  }];
  let hasVerifier = 1;
}

class Tile_AccessOp<string mnemonic, list<Trait> traits> : Tile_Op<mnemonic, traits # [
    AttrSizedOperandSegments,
    Tile_ShapedLikeTile<"mask", "::mlir::IntegerType::get($_ctxt, 1)">]> {
  dag bounds = (ins Variadic<Index>:$extents, DenseI64ArrayAttr:$static_extents,
                    Optional<Tile_Mask>:$mask);
  code boundsFormat = [{
    `` custom<Extents>($extents, $static_extents) (`mask` $mask^)? attr-dict `:`
  }];
  let hasVerifier = 1;
}

class Tile_ViewAccessOp<string mnemonic> : Tile_AccessOp<mnemonic, [
    TypesMatchWith<"the view has the elements of the tile", "tile", "view",
                   "ViewType::get($_ctxt, ::mlir::getElementTypeOrSelf($_self))">]> {
  dag origin = (ins Variadic<Index>:$origin, DenseI64ArrayAttr:$static_origin);
  code sliceFormat = "$view `` custom<DynamicIndexList>($origin, $static_origin)";
}

class Tile_IndexedAccessOp<string mnemonic> : Tile_AccessOp<mnemonic, [
    Tile_ShapedLikeTile<"indices", "::mlir::IndexType::get($_ctxt)">]>;

def Tile_LoadOp : Tile_ViewAccessOp<"load"> {
  let summary = "A tile of a view";
  let description = [{
    The indices give the tile's first element, which must be in the view. The tile
    runs along the view's last axes. An element is zero, and is not read, if it lies
    beyond the view, beyond `extent` or where `mask` is false. An `extent` must
    not reach beyond the view.

    ```mlir
    %a = tile.load %matrices[%batch, %row, 0] : tensor<64x32xf16>
    %b = tile.load %matrix[%row, 0] extent [%rows, 32] : tensor<64x32xf16>
    ```
  }];
  let arguments = !con((ins Arg<Tile_View, "", [MemRead]>:$view), origin, bounds);
  let results = (outs Tile_Tile:$tile);
  let assemblyFormat = sliceFormat # boundsFormat # "type($tile)";
}

def Tile_StoreOp : Tile_ViewAccessOp<"store"> {
  let summary = "Writes the elements that the same `tile.load` would read";
  let description = [{
    An `async` store may end at any time up to a `tile.wait`, and nothing may touch its
    elements until then. On a GPU, that of a load to shared memory is a copy that takes no
    registers.

    ```mlir
    tile.store async %loaded, %ring[%slot, 0, 0] : tensor<64x32xf16>
    ```
  }];
  let arguments = !con(
      (ins Tile_Tile:$tile, Arg<Tile_View, "", [MemWrite]>:$view), origin, bounds,
      (ins UnitAttr:$async));
  let assemblyFormat =
      "(`async` $async^)? $tile `,`" # sliceFormat # boundsFormat # "type($tile)";
}

def Tile_WaitOp : Tile_Op<"wait"> {
  let summary = "Waits for all but the last `pending` of the task's `async` stores";
  let arguments = (ins ConfinedAttr<I64Attr, [IntNonNegative, IntMaxValue<63>]>:$pending);
  let assemblyFormat = "$pending attr-dict";
}

def Tile_GatherOp : Tile_IndexedAccessOp<"gather"> {
  let summary = "A tile from any places in a buffer";
  let description = [{
    `indices` count elements from the buffer's start. `extent` and `mask` are as for
    `tile.load`. Indices that are seen to be neighbours are read as vectors.

    ```mlir
    %rows = tile.gather %table[%indices] mask %exists : memref<1000x64xf32>, tensor<8x64xf32>
    ```
  }];
  let arguments = !con(
      (ins Arg<Tile_Buffer, "", [MemRead]>:$buffer, Tile_Indices:$indices), bounds);
  let results = (outs Tile_Tile:$tile);
  let assemblyFormat =
      "$buffer `[` $indices `]`" # boundsFormat # "type($buffer) `,` type($tile)";
}

def Tile_ScatterOp : Tile_IndexedAccessOp<"scatter"> {
  let summary = "Writes the elements that the same `tile.gather` would read";
  let description = [{
    Of the elements that have one index, any one is kept.

    ```mlir
    tile.scatter %values, %list[%places] mask %isKept : memref<?xf32>, tensor<1x64xf32>
    ```
  }];
  let arguments = !con(
      (ins Tile_Tile:$tile, Arg<Tile_Buffer, "", [MemWrite]>:$buffer,
           Tile_Indices:$indices), bounds);
  let assemblyFormat =
      "$tile `,` $buffer `[` $indices `]`" # boundsFormat # "type($buffer) `,` type($tile)";
}

def Tile_AtomicOp : Tile_Op<"atomic", [
    AttrSizedOperandSegments, AllTypesMatch<["tile", "old"]>,
    Tile_ShapedLikeTile<"indices", "::mlir::IndexType::get($_ctxt)">,
    Tile_ShapedLikeTile<"mask", "::mlir::IntegerType::get($_ctxt, 1)">,
    Tile_ShapedLikeTile<"expected", "::mlir::getElementTypeOrSelf($_self)">]> {
  let summary = "Combines elements with those in a buffer, atomically, and gives the old ones";
  let description = [{
    Where `mask` is false nothing is touched, and the result is 0. With `expected`, an
    `assign` of integers happens only where the buffer holds that. Elements have 32 or 64
    bits, or 16 for that and for `addf`.
    An atomic of one element also orders the task's other accesses, so it can be a lock.

    ```mlir
    %before = tile.atomic addi %ones, %counts[%bins] mask %exists : memref<?xi32>, tensor<1x64xi32>
    ```
  }];
  let arguments = (ins
    AtomicRMWKindAttr:$kind, Tile_Tile:$tile,
    Arg<Tile_Buffer, "", [MemRead, MemWrite]>:$buffer, Tile_Indices:$indices,
    Optional<Tile_Tile>:$expected, Optional<Tile_Mask>:$mask);
  let results = (outs Tile_Tile:$old);
  let assemblyFormat = [{
    $kind $tile `,` $buffer `[` $indices `]` (`expected` $expected^)? (`mask` $mask^)?
    attr-dict `:` type($buffer) `,` type($tile)
  }];
  let hasVerifier = 1;
}

def Tile_ExitOp : Tile_Op<"exit", [MemoryEffects<[MemWrite]>]> {
  let summary = "Ends the task at once, from any depth of loops and branches";
  let assemblyFormat = "attr-dict";
}

def Tile_PrefetchOp : Tile_Op<"prefetch"> {
  let summary = "A hint that `count` elements from `first` on will soon be read";
  let description = [{
    They need not exist. A target may fetch them during the next `tile.dot` or `tile.store`,
    or not at all.

    ```mlir
    tile.prefetch %cache[%next] count 2048 : memref<?x4096xf16>
    ```
  }];
  let arguments = (ins Tile_Buffer:$buffer, Index:$first,
                       ConfinedAttr<I32Attr, [IntPositive, IntMaxValue<1048576>]>:$count);
  let assemblyFormat = "$buffer `[` $first `]` `count` $count attr-dict `:` type($buffer)";
}

def Tile_CachedOp : Tile_Op<"cached", [
    NoTerminator, SingleBlock, NoRegionArguments, RecursiveMemoryEffects]> {
  let summary = "Fills memory that the next task may find still filled";
  let description = [{
    A target whose workers keep the memory of `tile.alloc` from one task of a launch
    to the next may skip the body, if the worker last ran it with the same `key`. That is not negative.

    ```mlir
    tile.cached %head {
      tile.store %keys, %panels[0, 0] : tensor<64x512xf32>
    }
    ```
  }];
  let arguments = (ins Index:$key);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$key $region attr-dict";
}

//===----------------------------------------------------------------------===//
// Shapes
//===----------------------------------------------------------------------===//

def Tile_IotaOp : Tile_Op<"iota", [Pure]> {
  let summary = "Each element's index along one axis";
  let arguments = (ins I64Attr:$axis);
  let results = (outs Tile_Indices:$tile);
  let assemblyFormat = "`axis` $axis attr-dict `:` type($tile)";
  let hasVerifier = 1;
}

def Tile_BroadcastOp : Tile_Op<"broadcast", [Pure, SameOperandsAndResultElementType]> {
  let summary = "Repeats a scalar, or a tile along its axes of size 1";
  let arguments = (ins AnyTypeOf<Tile_Element # [Tile_Tile]>:$source);
  let results = (outs Tile_Tile:$tile);
  let assemblyFormat = "$source attr-dict `:` type($source) `to` type($tile)";
  let hasVerifier = 1;
}

def Tile_TransposeOp : Tile_Op<"transpose", [Pure, SameOperandsAndResultElementType]> {
  let summary = "Swaps the rows and columns of a matrix";
  let arguments = (ins Tile_Tile:$source);
  let results = (outs Tile_Tile:$tile);
  let assemblyFormat = "$source attr-dict `:` type($source) `to` type($tile)";
  let hasVerifier = 1;
}

def Tile_ArrangeOp : Tile_Op<"arrange", [Pure, AllTypesMatch<["source", "tile"]>]> {
  let summary = "The same matrix, in a chosen layout";
  let description = [{
    On a GPU, each thread holds `elements` neighbours, along the rows and the columns. The
    `lanes` of a warp lie side by side, and so do the `warps`. That pattern repeats to fill
    the tile. A CPU has no layouts.

    ```mlir
    %y = tile.arrange %x elements [1, 8] lanes [4, 8] warps [4, 1] : tensor<64x64xf16>
    ```
  }];
  let arguments = (ins Tile_Tile:$source, DenseI64ArrayAttr:$elements,
                       DenseI64ArrayAttr:$lanes, DenseI64ArrayAttr:$warps);
  let results = (outs Tile_Tile:$tile);
  let assemblyFormat = [{
    $source `elements` $elements `lanes` $lanes `warps` $warps attr-dict `:` type($tile)
  }];
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Arithmetic
//===----------------------------------------------------------------------===//

def Tile_DotOp : Tile_Op<"dot", [Pure, AllTypesMatch<["accumulator", "tile"]>]> {
  let summary = "accumulator + lhs * rhs, for matrices";
  let description = [{
    `lhs` is `[M, K]` and `rhs` is `[K, N]`. They have the accumulator's elements, or
    narrower floats. With `depth`, only that many of the `K` terms count. An `lhs` of
    `[M, K, N]` has other factors for each column, as in a depthwise convolution.

    Ops that widen, scale or shift the operands are part of the product: a target
    multiplies the stored integers where it has an instruction for them.

    ```mlir
    %sums = tile.dot %a, %b, %before : tensor<64x32xf16>, tensor<32x128xf16> -> tensor<64x128xf32>
    ```
  }];
  let arguments = (ins Tile_Tile:$lhs, Tile_Tile:$rhs, Tile_Tile:$accumulator,
                       Optional<Index>:$depth);
  let results = (outs Tile_Tile:$tile);
  let assemblyFormat = [{
    $lhs `,` $rhs `,` $accumulator (`depth` $depth^)? attr-dict
    `:` type($lhs) `,` type($rhs) `->` type($tile)
  }];
  let hasVerifier = 1;
}

def Tile_ReduceOp : Tile_Op<"reduce", [Pure]> {
  let summary = "Reduction along an axis, which stays with size 1";
  let description = [{
    Combines the kind's identity with the elements, or with the first `length` of
    them, in any order.

    ```mlir
    %greatest = tile.reduce <maxnumf> %scores axis 1 : tensor<64x128xf32> to tensor<64x1xf32>
    ```
  }];
  let arguments = (ins Vector_CombiningKindAttr:$kind, Tile_Tile:$source,
                       I64Attr:$axis, Optional<Index>:$length);
  let results = (outs Tile_Tile:$tile);
  let assemblyFormat = [{
    $kind $source `axis` $axis (`length` $length^)? attr-dict
    `:` type($source) `to` type($tile)
  }];
  let extraClassDeclaration = "::mlir::TypedAttr getIdentity();";
  let hasVerifier = 1;
}

def Tile_ScanOp : Tile_Op<"scan", [Pure, AllTypesMatch<["source", "tile"]>]> {
  let summary = "Running reduction along the last axis, and its last element";
  let description = [{
    Each element is combined with all those before it, grouped in any way. The kinds
    that ignore NaN, `minnumf` and `maxnumf`, are refused.

    ```mlir
    %ranks, %count = tile.scan <add> %ones : tensor<4x128xi32> to tensor<4x1xi32>
    ```
  }];
  let arguments = (ins Vector_CombiningKindAttr:$kind, Tile_Tile:$source);
  let results = (outs Tile_Tile:$tile, Tile_Tile:$total);
  let assemblyFormat = "$kind $source attr-dict `:` type($source) `to` type($total)";
  let hasVerifier = 1;
}

def Tile_WhereOp : Tile_Op<"where", [
    SingleBlock, NoRegionArguments, RecursiveMemoryEffects]> {
  let summary = "A choice for each element, which computes only the chosen side";
  let description = [{
    The sides may load, but not store, reduce or multiply matrices. An element of a
    side is only computed where it is chosen, so a load may be out of bounds elsewhere.

    ```mlir
    %y = tile.where %isInside : tensor<1x16xi1> -> tensor<1x16xf32> {
      %x = tile.gather %image[%indices] : memref<64xf32>, tensor<1x16xf32>
      tile.yield %x : tensor<1x16xf32>
    } else {
      tile.yield %zeros : tensor<1x16xf32>
    }
    ```
  }];
  let arguments = (ins Tile_Mask:$condition);
  let results = (outs Variadic<Tile_Tile>:$tiles);
  let regions = (region SizedRegion<1>:$then_region, SizedRegion<1>:$else_region);
  let assemblyFormat = [{
    $condition `:` type($condition) `->` type($tiles) $then_region `else` $else_region attr-dict
  }];
  let hasRegionVerifier = 1;
}

def Tile_YieldOp : Tile_Op<"yield", [Pure, Terminator, HasParent<"WhereOp">]> {
  let summary = "The values of one side of a `tile.where`";
  let arguments = (ins Variadic<Tile_Tile>:$tiles);
  let assemblyFormat = "$tiles attr-dict `:` type($tiles)";
}
