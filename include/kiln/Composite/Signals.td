// Fourier transforms, and the frames and windows around them.

include "kiln/Composite/Base.td"

def Composite_DftOp : Composite_Op<"dft"> {
  let summary = "Discrete Fourier transform along the last axis";
  let description = [{
    The signal is cut or padded with zeros to `length`, and the sums are divided
    by `length` to the power of `norm`. The result is `[..., bins, 2]`, where the
    last axis holds a real and an imaginary part. There are `length` bins, or
    with `onesided`, which needs a real signal, `length / 2 + 1`.

    ```mlir
    %y = composite.dft %n, %x {onesided = true} : (index, tensor<?x400xf32>) -> tensor<?x201x2xf32>
    ```
  }];
  let arguments = (ins Index:$length, Kiln_FloatTensor:$real,
      Optional<Kiln_FloatTensor>:$imaginary,
      DefaultValuedAttr<BoolAttr, "false">:$inverse,
      DefaultValuedAttr<BoolAttr, "false">:$onesided,
      DefaultValuedAttr<F64Attr, "0.0">:$norm);
  let decomposition = [{
    return {dft({{b, getReal()}, {b, getImaginary()}}, b.getIndex(getLength()),
                getInverse() ? Direction::Inverse : Direction::Forward,
                getOnesided(), getNorm().convertToDouble())};
  }];
}

def Composite_InverseRealDftOp : Composite_Op<"inverse_real_dft"> {
  let summary = "The real signal that has a one-sided spectrum";
  let description = [{
    The spectrum is cut or padded with zeros to `length / 2 + 1` bins. `norm` is
    as in `composite.dft`, and the result is `[..., length]`.

    ```mlir
    %x = composite.inverse_real_dft %n, %re, %im {norm = 1.0}
        : (index, tensor<?x201xf32>, tensor<?x201xf32>) -> tensor<?x400xf32>
    ```
  }];
  let arguments = (ins Index:$length, Kiln_FloatTensor:$real,
      Optional<Kiln_FloatTensor>:$imaginary,
      DefaultValuedAttr<F64Attr, "0.0">:$norm);
  let decomposition = [{
    return {inverseRealDft({{b, getReal()}, {b, getImaginary()}},
                           b.getIndex(getLength()), getNorm().convertToDouble())};
  }];
}

def Composite_FramesOp : Composite_Op<"frames"> {
  let summary = "Overlapping runs of the last axis, times a window";
  let description = [{
    The result is `[..., (size - length) / step + 1, length]`.

    ```mlir
    %y = composite.frames %length, %step, %x, %window
        : (index, index, tensor<1x?xf32>, tensor<400xf32>) -> tensor<1x?x400xf32>
    ```
  }];
  let arguments = (ins Index:$length, Index:$step, Kiln_FloatTensor:$input,
      Optional<Kiln_FloatTensor>:$window);
  let decomposition = [{
    return {cutFrames({b, getInput()}, b.getIndex(getLength()),
                      b.getIndex(getStep()), {b, getWindow()})};
  }];
}

def Composite_OverlapAddOp : Composite_Op<"overlap_add"> {
  let summary = "The sum of frames that start `step` apart";
  let description = [{
    `[..., frames, length]` becomes `[..., (frames - 1) * step + length]`.

    ```mlir
    %y = composite.overlap_add %step, %x : (index, tensor<1x?x400xf32>) -> tensor<1x?xf32>
    ```
  }];
  let arguments = (ins Index:$step, Kiln_FloatTensor:$frames);
  let decomposition =
      "return {overlapAdd({b, getFrames()}, b.getIndex(getStep()))};";
}

def Composite_CosineWindowOp : Composite_Op<"cosine_window"> {
  let summary = "A window that is a sum of cosines, as Hann's is";
  let description = [{
    Element `i` is the sum over `k` of `coefficients[k] * cos(2 pi k i / period)`.
    The period is `size` with `periodic`, and otherwise one less.

    ```mlir
    %hann = composite.cosine_window %size {coefficients = [0.5, -0.5], periodic = true}
        : (index) -> tensor<400xf32>
    ```
  }];
  let arguments = (ins Index:$size, F64ArrayAttr:$coefficients,
      DefaultValuedAttr<BoolAttr, "false">:$periodic);
  let decomposition = [{
    auto coefficients = llvm::map_to_vector(
        getCoefficients().getAsValueRange<FloatAttr>(),
        [](const APFloat &value) { return value.convertToDouble(); });
    return {cosineWindow(b, b.getIndex(getSize()), getPeriodic(), coefficients)
                .cast(getType().getElementType())};
  }];
}
