// The convolutions and the pooling that `kiln.conv` and `kiln.pool` lack.

include "kiln/Composite/Base.td"

def Composite_ConvolutionOp : Composite_Op<"conv"> {
  let summary = "`kiln.conv`, whose weight may be dynamic even with groups";
  let arguments = (ins
    Kiln_NumberTensor:$input, Kiln_NumberTensor:$weight,
    DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$dilations,
    DenseI64ArrayAttr:$pads, DefaultValuedAttr<I64Attr, "1">:$groups);
  let decomposition = [{
    Tensor x(b, getInput());
    Window window = Window::read(x, Ints(getStrides().size(), 1), getStrides(),
                                 getDilations(), getPads());
    return {convolve(x, {b, getWeight()}, window, getGroups())};
  }];
}

def Composite_ConvTransposeOp : Composite_Op<"conv_transpose"> {
  let summary = "Transposed convolution";
  let description = [{
    `input` is `[N, C, spatial...]` and `weight` is `[C, F / groups, window...]`.
    The result grows by `output_padding` at the end of each spatial dimension,
    and then loses `pads`, which are listed as for `kiln.conv`. No work is done
    on the zeros that a stride implies, unless the window's size is dynamic.

    ```mlir
    %y = composite.conv_transpose %x, %w {strides = array<i64: 8>, dilations = array<i64: 1>,
        pads = array<i64: 4, 4>, output_padding = array<i64: 0>}
        : (tensor<1x256x?xf32>, tensor<256x128x16xf32>) -> tensor<1x128x?xf32>
    ```
  }];
  let arguments = (ins
    Kiln_NumberTensor:$input, Kiln_NumberTensor:$weight,
    DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$dilations,
    DenseI64ArrayAttr:$pads, DenseI64ArrayAttr:$output_padding,
    DefaultValuedAttr<I64Attr, "1">:$groups);
  let decomposition = [{
    Tensor x(b, getInput());
    Window window = Window::read(x, Ints(getStrides().size(), 1), getStrides(),
                                 getDilations(), getPads());
    return {convolveTransposed(x, {b, getWeight()}, window, getOutputPadding(),
                               getGroups())};
  }];
}

defvar Composite_PoolArguments = (ins
  Kiln_NumberTensor:$input, DenseI64ArrayAttr:$window,
  DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$dilations,
  DenseI64ArrayAttr:$pads, UnitAttr:$ceil_mode);

def Composite_MaxPoolOp : Composite_Op<"max_pool"> {
  let summary = "Maximum of each window, and where it lies";
  let description = [{
    Geometry is that of `kiln.pool`. With `ceil_mode`, a last window may overhang
    the padding, if it starts before the input ends. `indices` has the row-major
    position in its plane of each window's last NaN, or else its first maximum.

    ```mlir
    %y, %at = composite.max_pool %x {window = array<i64: 2>, strides = array<i64: 2>,
        dilations = array<i64: 1>, pads = array<i64: 0, 0>, ceil_mode}
        : (tensor<1x8x5xf32>) -> (tensor<1x8x3xf32>, tensor<1x8x3xi64>)
    ```
  }];
  let arguments = Composite_PoolArguments;
  let results = (outs Kiln_NumberTensor:$maxima, Optional<Kiln_IndexTensor>:$indices);
  let decomposition = [{
    Tensor x(b, getInput());
    Window window =
        Window::read(x, getWindow(), getStrides(), getDilations(), getPads());
    if (getCeilMode())
      window = allowOverhang(x, window);
    Tensor maxima = pool(ReduceKind::Max, x, window);
    if (!getIndices())
      return {maxima};
    return {maxima, findMaxima(x, maxima, window)};
  }];
}

def Composite_AveragePoolOp : Composite_Op<"average_pool"> {
  let summary = "Mean of each window";
  let description = [{
    Geometry is that of `composite.max_pool`. Each sum is divided by `divisor`,
    or else by the number of elements in its window, among which the padding
    counts only with `count_padding`.
  }];
  let arguments = !con(Composite_PoolArguments, (ins
    UnitAttr:$count_padding, DefaultValuedAttr<I64Attr, "0">:$divisor));
  let decomposition = [{
    Tensor x(b, getInput());
    Window window =
        Window::read(x, getWindow(), getStrides(), getDilations(), getPads());
    return {poolAverage(x, window, {getCeilMode(), getCountPadding(),
                                    static_cast<int64_t>(getDivisor())})};
  }];
}

def Composite_AdaptiveMaxPoolOp : Composite_Op<"adaptive_max_pool"> {
  let summary = "Maxima of a given number of windows, and where they lie";
  let description = [{
    Along a spatial dimension of size `n`, window `i` of `count` reaches from
    `floor(i * n / count)` up to `ceil((i + 1) * n / count)`. `indices` is that of
    `composite.max_pool`.
  }];
  let arguments = (ins Kiln_NumberTensor:$input, DenseI64ArrayAttr:$counts);
  let results = (outs Kiln_NumberTensor:$maxima, Kiln_IndexTensor:$indices);
  let decomposition = "return poolAdaptiveMaxima({b, getInput()}, getCounts());";
}
