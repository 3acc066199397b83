// relu(a @ b), written by hand as a tile kernel. It runs on CPUs and GPUs:
//
//   kiln compile examples/tiles/matmul.mlir -o matmul.kiln
//   kiln compile examples/tiles/matmul.mlir --target sm_80 -o matmul.kiln
//
// A task takes 64 by 64 of the result. No size is a multiple of a tile: a load
// gives zeros beyond its view, and a store leaves them out.

module attributes {kiln.stage = "tile"} {
  func.func @main(%a: tensor<100x200xf32> {kiln.name = "a"}, %b: tensor<200x150xf32> {kiln.name = "b"})
      -> (tensor<100x150xf32> {kiln.name = "y"}) {
    %tasks = arith.constant 6 : index
    %y = kiln.launch @kernels::@matmul(%a, %b) tasks(%tasks)
        : (tensor<100x200xf32>, tensor<200x150xf32>) -> tensor<100x150xf32>
    return %y : tensor<100x150xf32>
  }

  module @kernels {
    func.func @matmul(%a: memref<100x200xf32>, %b: memref<200x150xf32>, %y: memref<100x150xf32>,
                      %task: index) attributes {tile.kernel} {
      %c0 = arith.constant 0 : index
      %c3 = arith.constant 3 : index
      %c32 = arith.constant 32 : index
      %c64 = arith.constant 64 : index
      %c200 = arith.constant 200 : index
      %down = arith.divui %task, %c3 : index
      %across = arith.remui %task, %c3 : index
      %m = arith.muli %down, %c64 : index
      %n = arith.muli %across, %c64 : index

      %lhs = tile.view %a offset 0 axes [100 : 200], [200 : 1] : memref<100x200xf32> -> !tile.view<f32>
      %rhs = tile.view %b offset 0 axes [200 : 150], [150 : 1] : memref<200x150xf32> -> !tile.view<f32>
      %zeros = arith.constant dense<0.0> : tensor<64x64xf32>
      %sums = scf.for %k = %c0 to %c200 step %c32 iter_args(%before = %zeros) -> tensor<64x64xf32> {
        %x = tile.load %lhs[%m, %k] : tensor<64x32xf32>
        %w = tile.load %rhs[%k, %n] : tensor<32x64xf32>
        %after = tile.dot %x, %w, %before : tensor<64x32xf32>, tensor<32x64xf32> -> tensor<64x64xf32>
        scf.yield %after : tensor<64x64xf32>
      }

      %relu = arith.maximumf %sums, %zeros : tensor<64x64xf32>
      %result = tile.view %y offset 0 axes [100 : 150], [150 : 1] : memref<100x150xf32> -> !tile.view<f32>
      tile.store %relu, %result[%m, %n] : tensor<64x64xf32>
      return
    }
  }
}
