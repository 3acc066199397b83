// Ops on narrow numbers. Front ends and the quantiser write the conversions, and
// the graph stage turns the float contractions between them into these.

include "kiln/Dialect/Base.td"
include "kiln/Dialect/LayerOps.td"

// Is never computed at compile time, so that narrow weights stay narrow.
def Kiln_Quantized : NativeOpTrait<"Quantized"> { let cppNamespace = "::kiln"; }

def Kiln_QuantizeOp
    : Kiln_TensorOp<"quantize", [Kiln_Pointwise, Kiln_Quantized]> {
  let summary = "round(x / scale) + zero, saturated";
  let description = [{
    Ties round to even, and NaN becomes the least integer. `scale` and `zero`
    broadcast, so they hold one value for the tensor or one for each channel.
    `zero` has the result's element type. An 8-bit float takes no `zero`.

    ```mlir
    %q = kiln.quantize %x scale %s zero %z to ui8
        : (tensor<?x64xf32>, tensor<f32>, tensor<ui8>) -> tensor<?x64xui8>
    ```
  }];
  let arguments = (ins Kiln_FloatTensor:$input, Kiln_FloatTensor:$scale,
                       Optional<Kiln_QuantizedTensor>:$zero, TypeAttr:$to);
  let assemblyFormat =
      "$input `scale` $scale (`zero` $zero^)? `to` $to" # signature;
}

def Kiln_DequantizeOp
    : Kiln_TensorOp<"dequantize", [Kiln_Pointwise, Kiln_Quantized]> {
  let summary = "(x - zero) * scale";
  let description = [{
    `scale` and `zero` broadcast. The result has the element type of `scale`,
    which is a float or, for exact sums, `i32`.

    ```mlir
    %w = kiln.dequantize %q scale %s
        : (tensor<768x64xi8>, tensor<64xf32>) -> tensor<768x64xf32>
    ```
  }];
  let arguments = (ins Kiln_QuantizedTensor:$input, Kiln_NumberTensor:$scale,
                       Optional<Kiln_QuantizedTensor>:$zero);
  let assemblyFormat = "$input `scale` $scale (`zero` $zero^)?" # signature;
}

def Kiln_DequantizeGroupsOp
    : Kiln_TensorOp<"dequantize_groups", [Kiln_Quantized]> {
  let summary = "(x - zero) * scale, with parameters for each run of elements";
  let description = [{
    `scale` and `zero` have the shape of `input`, except that along `axis` they
    hold one value for every `size` elements. The last group may be shorter.
    Weights of fewer than 8 bits are `i8` or `ui8` with small values; they are
    packed when their kernel is scheduled.

    ```mlir
    %w = kiln.dequantize_groups %q scale %s zero %z axis 0 size 32
        : (tensor<100x64xui8>, tensor<4x64xf32>, tensor<4x64xui8>) -> tensor<100x64xf32>
    ```
  }];
  let arguments = (ins Kiln_QuantizedTensor:$input, Kiln_FloatTensor:$scale,
                       Optional<Kiln_QuantizedTensor>:$zero, I64Attr:$axis,
                       I64Attr:$size);
  let assemblyFormat = [{
    $input `scale` $scale (`zero` $zero^)? `axis` $axis `size` $size
  }] # signature;
}

def Kiln_QuantizedMatmulOp
    : Kiln_TensorOp<"quantized_matmul", [Kiln_Quantized]> {
  let summary = "Matrix product of narrow numbers, with wide sums";
  let description = [{
    Shapes are those of `kiln.matmul`, but the element types may differ. The
    result is `i32`, and wraps, if both are integers, and otherwise `f32`. A
    boolean stands for 1 if true and -1 if false.

    ```mlir
    %y = kiln.quantized_matmul %x, %w
        : (tensor<?x768xui8>, tensor<768x64xi8>) -> tensor<?x64xi32>
    ```
  }];
  let arguments = (ins Kiln_FactorTensor:$lhs, Kiln_FactorTensor:$rhs);
  let assemblyFormat = "$lhs `,` $rhs" # signature;
}

def Kiln_QuantizedConvOp : Kiln_WindowOp<"quantized_conv", [Kiln_Quantized]> {
  let summary = "Convolution of narrow numbers, with wide sums";
  let description = [{
    Layout and geometry are those of `kiln.conv`, and element types those of
    `kiln.quantized_matmul`. The input is padded with `border`, its zero point.

    ```mlir
    %y = kiln.quantized_conv %x, %w strides [1, 1] dilations [1, 1] pads [1, 1, 1, 1] border 128 channels_last
        : (tensor<1x56x56x64xui8>, tensor<32x64x3x3xi8>) -> tensor<1x56x56x32xi32>
    ```
  }];
  let arguments = !con(
      (ins Kiln_FactorTensor:$input, Kiln_FactorTensor:$weight), geometry,
      (ins DefaultValuedAttr<I64Attr, "1">:$groups, UnitAttr:$channels_last,
           DefaultValuedAttr<I64Attr, "0">:$border));
  let assemblyFormat = "$input `,` $weight" # geometryFormat # [{
    (`groups` $groups^)? (`border` $border^)? (`channels_last` $channels_last^)?
  }] # signature;
}

def Kiln_GroupedMatmulOp : Kiln_TensorOp<"grouped_matmul",
    [AttrSizedOperandSegments, Kiln_Quantized]> {
  let summary = "Matrix product whose operands have a scale for each group";
  let description = [{
    The sum, over groups and their elements, of
    `lhs * lhs_scale * (rhs - rhs_zero) * rhs_scale`, in `f32`. `lhs` is
    `[..., G, K]` and its scale `[..., G, 1]`. `rhs` is `[G, K, N]`, and its
    scale and zero point are `[G, 1, N]`. The result is `[..., N]`.

    ```mlir
    %y = kiln.grouped_matmul %x scale %sx, %w scale %sw
        : (tensor<?x24x32xi8>, tensor<?x24x1xf32>, tensor<24x32x64xi8>, tensor<24x1x64xf16>) -> tensor<?x64xf32>
    ```
  }];
  let arguments = (ins
    Kiln_FactorTensor:$lhs, Optional<Kiln_FloatTensor>:$lhs_scale,
    RankedTensorOf<[I8, UI8]>:$rhs, Optional<Kiln_FloatTensor>:$rhs_scale,
    Optional<RankedTensorOf<[I8, UI8]>>:$rhs_zero);
  let assemblyFormat = [{
    $lhs (`scale` $lhs_scale^)? `,`
    $rhs (`scale` $rhs_scale^)? (`zero` $rhs_zero^)?
  }] # signature;
}
