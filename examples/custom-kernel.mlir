// A kernel of your own, as linalg.generic among kiln ops: the Manhattan distance
// from each point to each of 16 centres, then the distance to the nearest.
//
//   build/bin/kiln compile examples/custom-kernel.mlir --emit asm

func.func @main(%points: tensor<100x32xf32> {kiln.name = "points"},
                %centres: tensor<16x32xf32> {kiln.name = "centres"})
    -> (tensor<100x1xf32> {kiln.name = "nearest"}) {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<100x16xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<100x16xf32>) -> tensor<100x16xf32>
  %distances = linalg.generic {
      indexing_maps = [affine_map<(p, c, d) -> (p, d)>,
                       affine_map<(p, c, d) -> (c, d)>,
                       affine_map<(p, c, d) -> (p, c)>],
      iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%points, %centres : tensor<100x32xf32>, tensor<16x32xf32>)
      outs(%zeros : tensor<100x16xf32>) {
  ^bb0(%point: f32, %centre: f32, %sum: f32):
    %difference = arith.subf %point, %centre : f32
    %magnitude = math.absf %difference : f32
    %next = arith.addf %sum, %magnitude : f32
    linalg.yield %next : f32
  } -> tensor<100x16xf32>
  %nearest = kiln.reduce min %distances axes [1] : (tensor<100x16xf32>) -> tensor<100x1xf32>
  return %nearest : tensor<100x1xf32>
}
