// A padded 3x3 convolution with stride 2, then ReLU, on a batch of any size.
//
//   build/bin/kiln inspect examples/convolution.mlir

func.func @main(%image: tensor<?x16x28x28xf32> {kiln.name = "image", kiln.dims = ["batch", "", "", ""]},
                %filters: tensor<32x16x3x3xf32> {kiln.name = "filters"})
    -> (tensor<?x32x14x14xf32> {kiln.name = "features"}) {
  %sums = kiln.conv %image, %filters strides [2, 2] dilations [1, 1] pads [1, 1, 1, 1]
      : (tensor<?x16x28x28xf32>, tensor<32x16x3x3xf32>) -> tensor<?x32x14x14xf32>
  %features = kiln.relu %sums : tensor<?x32x14x14xf32>
  return %features : tensor<?x32x14x14xf32>
}
