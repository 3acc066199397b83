// The ops that combine many elements: contractions, pooling, norms, reductions.

#ifndef KILN_DIALECT_LAYEROPS_TD
#define KILN_DIALECT_LAYEROPS_TD

include "kiln/Dialect/Base.td"

def Kiln_MatmulOp : Kiln_TensorOp<"matmul"> {
  let summary = "Batched matrix product";
  let description = [{
    Multiplies `[..., M, K]` by `[..., K, N]`. The leading dimensions broadcast.

    ```mlir
    %y = kiln.matmul %x, %w : (tensor<?x128x768xf32>, tensor<768x64xf32>) -> tensor<?x128x64xf32>
    ```
  }];
  let arguments = (ins Kiln_NumberTensor:$lhs, Kiln_NumberTensor:$rhs);
  let assemblyFormat = "$lhs `,` $rhs" # signature;
}

// An op that slides a window over the spatial dimensions of an image.
class Kiln_WindowOp<string mnemonic, list<Trait> traits = []>
    : Kiln_TensorOp<mnemonic, traits> {
  dag geometry = (ins DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$dilations,
                      DenseI64ArrayAttr:$pads);
  code geometryFormat = " `strides` $strides `dilations` $dilations `pads` $pads ";
  let members = [{
    /// What the input is padded with.
    TypedAttr getBorderValue();
    int64_t getSpatialRank() { return getType().getRank() - 2; }
    int64_t getFirstSpatialAxis() { return getChannelsLast() ? 1 : 2; }
    int64_t getChannelAxis() {
      return getChannelsLast() ? getType().getRank() - 1 : 1;
    }
  }];
}

def Kiln_ConvOp : Kiln_WindowOp<"conv"> {
  let summary = "Convolution over any number of spatial dimensions";
  let description = [{
    `input` is `[N, C, spatial...]`, or with `channels_last` `[N, spatial..., C]`,
    and the result follows it. `weight` is always `[F, C / groups, window...]`.
    `pads` lists the zeros before each spatial dimension, then those after. A
    bias is a separate `kiln.add`, which fusion joins to the convolution.

    ```mlir
    %y = kiln.conv %x, %w strides [2, 2] dilations [1, 1] pads [1, 1, 1, 1]
        : (tensor<1x3x224x224xf32>, tensor<32x3x3x3xf32>) -> tensor<1x32x112x112xf32>
    ```
  }];
  let arguments = !con(
      (ins Kiln_NumberTensor:$input, Kiln_NumberTensor:$weight), geometry,
      (ins DefaultValuedAttr<I64Attr, "1">:$groups, UnitAttr:$channels_last));
  let assemblyFormat = "$input `,` $weight" # geometryFormat # [{
    (`groups` $groups^)? (`channels_last` $channels_last^)?
  }] # signature;
}

def Kiln_PoolOp : Kiln_WindowOp<"pool"> {
  let summary = "Reduction of each window of an image";
  let description = [{
    Layout and geometry are those of `kiln.conv`, and kinds those of
    `kiln.reduce`. Padding never changes a sum, product, maximum or minimum;
    `mean` divides by the size of the whole window.

    ```mlir
    %y = kiln.pool max %x window [3, 3] strides [2, 2] dilations [1, 1] pads [1, 1, 1, 1]
        : (tensor<1x64x112x112xf32>) -> tensor<1x64x56x56xf32>
    ```
  }];
  let arguments = !con(
      (ins Kiln_ReduceKind:$kind, Kiln_NumberTensor:$input,
           DenseI64ArrayAttr:$window),
      geometry, (ins UnitAttr:$channels_last));
  let assemblyFormat = "$kind $input `window` $window" # geometryFormat #
                       "(`channels_last` $channels_last^)?" # signature;
}

def Kiln_AttentionOp : Kiln_TensorOp<"attention"> {
  let summary = "Scaled dot-product attention";
  let description = [{
    `softmax(query * key^T * scale + mask) * value`, where `query` is
    `[B, H, Q, D]`, `key` is `[B, G, K, D]`, `value` is `[B, G, K, E]` and the
    result is `[B, H, Q, E]`. Each run of `H / G` query heads shares a key and
    value head.

    `mask` broadcasts to `[B, H, Q, K]`. A float mask is added to the scores; a
    boolean one is true where a key is visible. With `causal`, query `i` sees
    only keys 0 to `i`. A row that sees no key is NaN, unless `zero_rows` is
    `masked`, which makes it zero, or `nan`, which also does so for any other row
    whose softmax is NaN.

    ```mlir
    %y = kiln.attention %q, %k, %v scale 0.125 causal
        : (tensor<1x12x?x64xf32>, tensor<1x4x?x64xf32>, tensor<1x4x?x64xf32>) -> tensor<1x12x?x64xf32>
    ```
  }];
  let arguments = (ins
    Kiln_FloatTensor:$query, Kiln_FloatTensor:$key, Kiln_FloatTensor:$value,
    Optional<Kiln_Tensor>:$mask, F64Attr:$scale, UnitAttr:$causal,
    DefaultValuedAttr<Kiln_ZeroRows, "ZeroRows::None">:$zero_rows);
  let assemblyFormat = [{
    $query `,` $key `,` $value (`mask` $mask^)? `scale` $scale
    (`causal` $causal^)? (`zero_rows` $zero_rows^)?
  }] # signature;
}

def Kiln_ReduceOp : Kiln_TensorOp<"reduce"> {
  let summary = "Reduction along axes, which stay with size 1";
  let description = [{
    One of `sum`, `mean` (floats only), `prod`, `max` and `min`; the last two
    propagate NaN. Reducing no elements gives the identity, or NaN for `mean`.
    `axes` is ascending.

    ```mlir
    %y = kiln.reduce mean %x axes [2, 3] : (tensor<?x512x7x7xf32>) -> tensor<?x512x1x1xf32>
    ```
  }];
  let arguments = (ins Kiln_ReduceKind:$kind, Kiln_NumberTensor:$input,
                       DenseI64ArrayAttr:$axes);
  let assemblyFormat = "$kind $input `axes` $axes" # signature;
}

def Kiln_SoftmaxOp : Kiln_TensorOp<"softmax"> {
  let summary = "exp(x - max(x)) / sum(exp(x - max(x))) along one axis";
  let arguments = (ins Kiln_FloatTensor:$input, I64Attr:$axis);
  let assemblyFormat = "$input `axis` $axis attr-dict `:` type($input)";
}

class Kiln_NormOp<string mnemonic, string brief> : Kiln_TensorOp<mnemonic> {
  let summary = brief;
  let description = [{
    Means are taken over `axes`, which is ascending. A learned scale and bias
    are a separate `kiln.mul` and `kiln.add`, which fusion joins to the norm.
  }];
  let arguments = (ins Kiln_FloatTensor:$input, DenseI64ArrayAttr:$axes,
                       F64Attr:$epsilon);
  let assemblyFormat =
      "$input `axes` $axes `epsilon` $epsilon attr-dict `:` type($input)";
}

def Kiln_LayerNormOp : Kiln_NormOp<"layer_norm",
    "(x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon)">;
def Kiln_RmsNormOp : Kiln_NormOp<"rms_norm", "x / sqrt(mean(x^2) + epsilon)">;

def Kiln_BatchNormOp : Kiln_TensorOp<"batch_norm"> {
  let summary = "(x - mean) / sqrt(variance + epsilon) * scale + bias";
  let description = [{
    The four parameters hold one value for each channel, which is dimension 1 of
    `input`.
  }];
  let arguments = (ins
    Kiln_FloatTensor:$input, Kiln_FloatTensor:$scale, Kiln_FloatTensor:$bias,
    Kiln_FloatTensor:$mean, Kiln_FloatTensor:$variance, F64Attr:$epsilon);
  let assemblyFormat = [{
    $input `scale` $scale `bias` $bias `mean` $mean `variance` $variance
    `epsilon` $epsilon
  }] # signature;
}

#endif // KILN_DIALECT_LAYEROPS_TD
