// relu(x * w + bias) for any number of rows. The three ops become one kernel.
//
//   build/bin/kiln bench examples/matmul.mlir --shape x=128,256

func.func @main(%x: tensor<?x256xf32> {kiln.name = "x", kiln.dims = ["rows", ""]},
                %w: tensor<256x64xf32> {kiln.name = "w"},
                %bias: tensor<64xf32> {kiln.name = "bias"})
    -> (tensor<?x64xf32> {kiln.name = "y"}) {
  %product = kiln.matmul %x, %w : (tensor<?x256xf32>, tensor<256x64xf32>) -> tensor<?x64xf32>
  %sum = kiln.add %product, %bias : (tensor<?x64xf32>, tensor<64xf32>) -> tensor<?x64xf32>
  %y = kiln.relu %sum : tensor<?x64xf32>
  return %y : tensor<?x64xf32>
}
