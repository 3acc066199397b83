// Ops that read an image between its pixels.

include "kiln/Composite/Base.td"

def Composite_ResizeOp : Composite_Op<"resize", [AttrSizedOperandSegments]> {
  let summary = "An image at other sizes, as PyTorch's `interpolate` gives it";
  let description = [{
    `input` is `[N, C, spatial...]`, and `sizes` replaces its spatial dimensions.
    `scales` is empty, or has an `f64` scalar for each of them. A positive one
    takes the place of the ratio of the sizes when pixels are located.

    The pixels are those that PyTorch reads on a CPU. For `nearest` they depend
    on its layout, which `channels_last` states; `input` is not transposed. Only
    floats and `ui8` can be blended.

    ```mlir
    %y = composite.resize %x to [%h, %w] {mode = "cubic", antialias}
        : (tensor<1x3x?x?xf32>, index, index) -> tensor<1x3x?x?xf32>
    ```
  }];
  let arguments = (ins
    Kiln_Tensor:$input, Variadic<Index>:$sizes, Variadic<0DTensorOf<[F64]>>:$scales,
    Composite_Choice<["nearest", "nearest_exact", "linear", "cubic", "lanczos"]>:$mode,
    UnitAttr:$align_corners, UnitAttr:$antialias, UnitAttr:$channels_last);
  let assemblyFormat =
      "$input `to` `[` $sizes `]` (`scales` `[` $scales^ `]`)?" # signature;
  let decomposition = [{
    Resizing resizing{getMode(), getAlignCorners(), getAntialias(),
                      getChannelsLast()};
    return {resizing.apply({b, getInput()}, getSizes(), getScales())};
  }];
}

def Composite_GridSampleOp : Composite_Op<"grid_sample"> {
  let summary = "An image, sampled at the points of a grid";
  let description = [{
    `input` is `[N, C, spatial...]`, with 1 to 3 spatial dimensions, and `grid` is
    `[N, sizes..., rank]`. A point lists its innermost coordinate first, and
    spans the image from -1 to 1. The result is `[N, C, sizes...]`.

    `padding` applies to each pixel that is read outside the image. With
    `like_pytorch` it moves the point itself, unless the mode is `cubic`, and in a
    plane a point that stays infinite blends to NaN rather than 0.

    ```mlir
    %y = composite.grid_sample %x, %grid {mode = "linear", padding = "zeros"}
        : (tensor<1x3x8x8xf32>, tensor<1x4x5x2xf32>) -> tensor<1x3x4x5xf32>
    ```
  }];
  let arguments = (ins
    Kiln_FloatTensor:$input, Kiln_FloatTensor:$grid,
    Composite_Choice<["nearest", "linear", "cubic"]>:$mode,
    Composite_Choice<["zeros", "border", "reflection"]>:$padding,
    UnitAttr:$align_corners, UnitAttr:$like_pytorch);
  let decomposition = [{
    GridSampling sampling{Filter::parse(getMode()), getPadding(),
                          getAlignCorners(), getLikePytorch()};
    return {sampling.apply({b, getInput()}, {b, getGrid()})};
  }];
}

def Composite_AffineGridOp : Composite_Op<"affine_grid"> {
  let summary = "The grid of an affine map, for `composite.grid_sample`";
  let description = [{
    `theta` is `[N, rank, rank + 1]`, for 2 or 3 `sizes`.

    ```mlir
    %grid = composite.affine_grid %theta, %h, %w : (tensor<1x2x3xf32>, index, index) -> tensor<1x?x?x2xf32>
    ```
  }];
  let arguments = (ins Kiln_FloatTensor:$theta, Variadic<Index>:$sizes,
                       UnitAttr:$align_corners);
  let decomposition = [{
    return {makeAffineGrid({b, getTheta()}, getIndexSizes(b, getSizes()),
                           getAlignCorners())};
  }];
}
