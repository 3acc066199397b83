// Ops that make tensors, or move their elements without changing them.

include "kiln/Dialect/Base.td"

def Kiln_ConstantOp : Kiln_Op<"constant", [
    ConstantLike, Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "Constant tensor";
  let description = [{
    Small values are `dense` attributes; weights are `dense_resource` blobs.

    ```mlir
    %half = kiln.constant dense<0.5> : tensor<f32>
    ```
  }];
  let arguments = (ins ElementsAttr:$value);
  let results = (outs Kiln_Tensor:$result);
  let assemblyFormat = "attr-dict $value";
  let hasFolder = 1;
  let hasVerifier = 1;
}

// An op with a list of sizes, each a constant or an index operand.
class Kiln_SizedOp<string mnemonic, list<Trait> traits = []>
    : Kiln_TensorOp<mnemonic, traits> {
  dag sizeList = (ins Variadic<Index>:$sizes, DenseI64ArrayAttr:$static_sizes);
  code sizeFormat = " custom<DynamicIndexList>($sizes, $static_sizes) ";
  code sizeAccessor = [{
    SmallVector<OpFoldResult> getMixedSizes() {
      return getMixedValues(getStaticSizes(), getSizes(), getContext());
    }
  }];
  let members = sizeAccessor;
}

class Kiln_ToShapeOp<string mnemonic> : Kiln_SizedOp<mnemonic> {
  let arguments = !con((ins Kiln_Tensor:$input), sizeList);
  let builders = [OpBuilder<(ins "Value":$input, "ArrayRef<OpFoldResult>":$sizes), [{
    auto [constants, values] = decomposeMixedValues(sizes);
    build($_builder, $_state, input, values, constants);
  }]>];
  let assemblyFormat = "$input `to`" # sizeFormat #
                       "attr-dict `:` type($input) `->` type($result)";
}

class Kiln_FromSizesOp<string mnemonic> : Kiln_SizedOp<mnemonic> {
  let arguments = sizeList;
  let builders = [OpBuilder<(ins "ArrayRef<OpFoldResult>":$sizes), [{
    auto [constants, values] = decomposeMixedValues(sizes);
    build($_builder, $_state, values, $_builder.getDenseI64ArrayAttr(constants));
  }]>];
  let assemblyFormat = sizeFormat # "attr-dict `:` type($result)";
}

def Kiln_IotaOp : Kiln_FromSizesOp<"iota"> {
  let summary = "The integers 0, 1, 2, ... in a given shape, in row-major order";
  let description = [{
    ```mlir
    %positions = kiln.iota [1, %seq] : tensor<1x?xi64>
    ```
  }];
}

def Kiln_SizesOp : Kiln_FromSizesOp<"sizes"> {
  let summary = "Index values as the elements of a tensor";
  let description = [{
    ```mlir
    %shape = kiln.sizes [%batch, 768] : tensor<2xi64>
    ```
  }];
}

def Kiln_ReshapeOp : Kiln_ToShapeOp<"reshape"> {
  let summary = "The same elements, in row-major order, in another shape";
  let description = [{
    ```mlir
    %y = kiln.reshape %x to [%seq, 12, 64] : tensor<?x768xf32> -> tensor<?x12x64xf32>
    ```
  }];
}

def Kiln_BroadcastOp : Kiln_ToShapeOp<"broadcast"> {
  let summary = "Repetition along new leading dimensions and those of size 1";
  let description = [{
    Unlike the implicit broadcasting of elementwise ops, this also stretches a
    dynamic dimension that turns out to be 1.
  }];
}

def Kiln_TransposeOp : Kiln_TensorOp<"transpose"> {
  let summary = "Reordering of dimensions";
  let description = [{
    Dimension `i` of the result is dimension `permutation[i]` of `input`.

    ```mlir
    %y = kiln.transpose %x [0, 2, 1] : (tensor<2x3x5xf32>) -> tensor<2x5x3xf32>
    ```
  }];
  let arguments = (ins Kiln_Tensor:$input, DenseI64ArrayAttr:$permutation);
  let assemblyFormat = "$input $permutation" # signature;
}

def Kiln_SliceOp : Kiln_SizedOp<"slice", [AttrSizedOperandSegments]> {
  let summary = "Evenly spaced elements of each dimension";
  let description = [{
    Element `i` of the result is element `offset + i * stride` of `input`, and
    must lie within it. A stride may be negative.

    ```mlir
    %y = kiln.slice %x offsets [0, 8] sizes [%n, 3] strides [1, -3] : tensor<?x11xf32> -> tensor<?x3xf32>
    ```
  }];
  let arguments = !con(
      (ins Kiln_Tensor:$input, Variadic<Index>:$offsets,
           DenseI64ArrayAttr:$static_offsets),
      sizeList, (ins DenseI64ArrayAttr:$strides));
  let builders = [OpBuilder<(ins "Value":$input, "ArrayRef<OpFoldResult>":$offsets,
                                 "ArrayRef<OpFoldResult>":$sizes,
                                 "ArrayRef<int64_t>":$strides), [{
    auto [staticOffsets, offsetValues] = decomposeMixedValues(offsets);
    auto [staticSizes, sizeValues] = decomposeMixedValues(sizes);
    build($_builder, $_state, input, offsetValues, staticOffsets, sizeValues,
          staticSizes, strides);
  }]>];
  let members = sizeAccessor # [{
    SmallVector<OpFoldResult> getMixedOffsets() {
      return getMixedValues(getStaticOffsets(), getOffsets(), getContext());
    }
  }];
  let assemblyFormat = [{
    $input `offsets` custom<DynamicIndexList>($offsets, $static_offsets) `sizes`
  }] # sizeFormat # [{
    `strides` $strides attr-dict `:` type($input) `->` type($result)
  }];
}

def Kiln_PadOp : Kiln_TensorOp<"pad", [AttrSizedOperandSegments]> {
  let summary = "A border of one value around a tensor";
  let description = [{
    ```mlir
    %y = kiln.pad %x low [0, 1] high [0, %n] value(0.0 : f32) : tensor<4x6xf32> -> tensor<4x?xf32>
    ```
  }];
  let arguments = (ins
    Kiln_Tensor:$input, Variadic<Index>:$low, DenseI64ArrayAttr:$static_low,
    Variadic<Index>:$high, DenseI64ArrayAttr:$static_high,
    TypedAttrInterface:$value);
  let builders = [OpBuilder<(ins "Value":$input, "ArrayRef<OpFoldResult>":$low,
                                 "ArrayRef<OpFoldResult>":$high,
                                 "TypedAttr":$value), [{
    auto [staticLow, lowValues] = decomposeMixedValues(low);
    auto [staticHigh, highValues] = decomposeMixedValues(high);
    build($_builder, $_state, input, lowValues, staticLow, highValues,
          staticHigh, value);
  }]>];
  let members = [{
    SmallVector<OpFoldResult> getMixedLow() {
      return getMixedValues(getStaticLow(), getLow(), getContext());
    }
    SmallVector<OpFoldResult> getMixedHigh() {
      return getMixedValues(getStaticHigh(), getHigh(), getContext());
    }
  }];
  let assemblyFormat = [{
    $input `low` custom<DynamicIndexList>($low, $static_low)
    `high` custom<DynamicIndexList>($high, $static_high)
    `value` `(` $value `)` attr-dict `:` type($input) `->` type($result)
  }];
}

def Kiln_ConcatOp : Kiln_TensorOp<"concat"> {
  let summary = "Tensors joined along one axis";
  let arguments = (ins Variadic<Kiln_Tensor>:$inputs, I64Attr:$axis);
  let assemblyFormat = "$inputs `axis` $axis" # signature;
}

def Kiln_GatherOp : Kiln_TensorOp<"gather"> {
  let summary = "Look-up along one axis";
  let description = [{
    The shape of `indices` takes the place of dimension `axis`. A negative index
    counts from the end, and one out of range is an error when the model runs.

    ```mlir
    %y = kiln.gather %table, %ids axis 0 : (tensor<30522x384xf32>, tensor<?x?xi64>) -> tensor<?x?x384xf32>
    ```
  }];
  let arguments = (ins Kiln_Tensor:$input, Kiln_IndexTensor:$indices,
                       I64Attr:$axis);
  let assemblyFormat = "$input `,` $indices `axis` $axis" # signature;
}
