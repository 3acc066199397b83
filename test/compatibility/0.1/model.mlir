// The source of model.kiln and gpu.kiln. make.py says the same in NumPy.

module attributes {kiln.properties = {origin = "release 0.1"}} {
  // A dense layer for up to 100 rows, and the first `count` of its columns.
  func.func @main(%x: tensor<?x12xf32> {kiln.name = "x", kiln.dims = ["batch", ""]},
                  %count: tensor<i64> {kiln.name = "count"})
      -> (tensor<?x20xf32> {kiln.name = "y"}, tensor<?x?xf32> {kiln.name = "first"}) {
    %c0 = arith.constant 0 : index
    %limit = arith.constant 100 : index
    %batch = tensor.dim %x, %c0 : tensor<?x12xf32>
    %fits = arith.cmpi sle, %batch, %limit : index
    kiln.assert %fits, "a batch of {0} is above {1}" [%batch, %limit]

    %numbers = kiln.iota [12, 20] : tensor<12x20xi64>
    %angles = kiln.cast %numbers to f32 : (tensor<12x20xi64>) -> tensor<12x20xf32>
    %w = kiln.math sin %angles : tensor<12x20xf32>
    %product = kiln.matmul %x, %w : (tensor<?x12xf32>, tensor<12x20xf32>) -> tensor<?x20xf32> loc("dense")
    %y = kiln.relu %product : tensor<?x20xf32> loc("rectify")

    %value = tensor.extract %count[] : tensor<i64>
    %columns = arith.index_cast %value : i64 to index
    %first = kiln.slice %y offsets [0, 0] sizes [%batch, %columns] strides [1, 1]
        : tensor<?x20xf32> -> tensor<?x?xf32> loc("cut")
    return %y, %first : tensor<?x20xf32>, tensor<?x?xf32>
  }

  // The sum of all inputs so far.
  func.func @accumulate(%x: tensor<3xi32> {kiln.name = "terms"},
                        %old: tensor<3xi32> {kiln.name = "sum", kiln.state})
      -> (tensor<3xi32> {kiln.name = "total"}, tensor<3xi32> {kiln.name = "sum", kiln.state}) {
    %new = kiln.add %old, %x : (tensor<3xi32>, tensor<3xi32>) -> tensor<3xi32>
    return %new, %new : tensor<3xi32>, tensor<3xi32>
  }
}
