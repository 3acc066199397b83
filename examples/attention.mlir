// Causal attention over a sequence of any length, in which eight query heads
// share two key and value heads. The scores never exist as a whole matrix.
//
//   build/bin/kiln bench examples/attention.mlir --shape q=1,8,512,64

func.func @main(%q: tensor<1x8x?x64xf32> {kiln.name = "q", kiln.dims = ["", "", "seq", ""]},
                %k: tensor<1x2x?x64xf32> {kiln.name = "k", kiln.dims = ["", "", "seq", ""]},
                %v: tensor<1x2x?x64xf32> {kiln.name = "v", kiln.dims = ["", "", "seq", ""]})
    -> (tensor<1x8x?x64xf32> {kiln.name = "y"}) {
  %y = kiln.attention %q, %k, %v scale 0.125 causal
      : (tensor<1x8x?x64xf32>, tensor<1x2x?x64xf32>, tensor<1x2x?x64xf32>) -> tensor<1x8x?x64xf32>
  return %y : tensor<1x8x?x64xf32>
}
