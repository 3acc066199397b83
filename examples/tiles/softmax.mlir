// Softmax over rows of any length, written on tiles. A task takes 4 rows, and
// walks them 64 columns at a time.
//
//   build/bin/kiln compile examples/tiles/softmax.mlir --emit asm

!block = tensor<4x64xf32>
!column = tensor<4x1xf32>

module attributes {kiln.stage = "tile"} {
  func.func @main(%x: tensor<?x?xf32> {kiln.name = "x", kiln.dims = ["rows", "columns"]})
      -> (tensor<?x?xf32> {kiln.name = "y"}) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c4 = arith.constant 4 : index
    %rows = tensor.dim %x, %c0 : tensor<?x?xf32>
    %columns = tensor.dim %x, %c1 : tensor<?x?xf32>
    %tasks = arith.ceildivsi %rows, %c4 : index
    %y = kiln.launch @kernels::@softmax(%x) sizes(%rows, %columns) tasks(%tasks)
        : (tensor<?x?xf32>) -> tensor<?x?xf32>
    return %y : tensor<?x?xf32>
  }

  module @kernels {
    func.func @softmax(%x: memref<?x?xf32>, %y: memref<?x?xf32>, %task: index)
        attributes {tile.kernel} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c4 = arith.constant 4 : index
      %c64 = arith.constant 64 : index
      %lowest = arith.constant dense<-3.4e38> : !column
      %zeros = arith.constant dense<0.0> : !column
      %rows = memref.dim %x, %c0 : memref<?x?xf32>
      %columns = memref.dim %x, %c1 : memref<?x?xf32>
      %in = tile.view %x offset 0 axes [%rows : %columns], [%columns : 1]
          : memref<?x?xf32> -> !tile.view<f32>
      %out = tile.view %y offset 0 axes [%rows : %columns], [%columns : 1]
          : memref<?x?xf32> -> !tile.view<f32>
      %row = arith.muli %task, %c4 : index

      // The sum is rescaled whenever the maximum grows.
      %max, %sum = scf.for %column = %c0 to %columns step %c64
          iter_args(%oldMax = %lowest, %oldSum = %zeros) -> (!column, !column) {
        %left = arith.subi %columns, %column : index
        %length = arith.minsi %left, %c64 : index
        %values = tile.load %in[%row, %column] : !block
        %blockMax = tile.reduce <maxnumf> %values axis 1 length %length : !block to !column
        %newMax = arith.maxnumf %oldMax, %blockMax : !column
        %shift = tile.broadcast %newMax : !column to !block
        %shifted = arith.subf %values, %shift : !block
        %exps = math.exp %shifted : !block
        %blockSum = tile.reduce <add> %exps axis 1 length %length : !block to !column
        %growth = arith.subf %oldMax, %newMax : !column
        %scale = math.exp %growth : !column
        %newSum = math.fma %oldSum, %scale, %blockSum : !column
        scf.yield %newMax, %newSum : !column, !column
      }

      %shift = tile.broadcast %max : !column to !block
      %divisor = tile.broadcast %sum : !column to !block
      scf.for %column = %c0 to %columns step %c64 {
        %values = tile.load %in[%row, %column] : !block
        %shifted = arith.subf %values, %shift : !block
        %exps = math.exp %shifted : !block
        %result = arith.divf %exps, %divisor : !block
        tile.store %result, %out[%row, %column] : !block
      }
      return
    }
  }
}
