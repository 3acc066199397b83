// RUN: kiln-opt %s --kiln-cpu-stage-operands | FileCheck %s

!sums = tensor<12x32xf32>
#staged = #kiln.schedule<contraction, tile = [6, 16], task = [12, 32], unroll = 4, pack = true, stage = true>

module attributes {kiln.target = "avx2"} {
module @kernels {
  // Both copies are made before the loop, which reads them in tiles and panels.
  // CHECK-LABEL: func.func @staged
  // CHECK-COUNT-2: tile.alloc
  // CHECK:         tile.cached
  // CHECK:         iter_args
  // CHECK-DAG:       tile.view {{.*}} axes [2 : 120, 6 : 4], [2 : 240, 5 : 24, 4 : 1]
  // CHECK-DAG:       tile.view {{.*}} axes [40 : 16], [2 : 640, 16 : 1]
  // CHECK:           tile.dot
  func.func @staged(%a: memref<11x40xf32>, %b: memref<40x21xf32>, %y: memref<11x21xf32>, %task: index)
      attributes {tile.kernel} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %c20 = arith.constant 20 : index
    %zeros = arith.constant dense<0.0> : !sums
    %lhs = tile.view %a offset 0 axes [11 : 40], [40 : 1] : memref<11x40xf32> -> !tile.view<f32>
    %rhs = tile.view %b offset 0 axes [40 : 21], [21 : 1] : memref<40x21xf32> -> !tile.view<f32>
    %out = tile.view %y offset 0 axes [11 : 21], [21 : 1] : memref<11x21xf32> -> !tile.view<f32>
    %sums = scf.for %step = %c0 to %c2 step %c1 iter_args(%before = %zeros) -> !sums {
      %k = arith.muli %step, %c20 : index
      %0 = tile.load %lhs[0, %k] : tensor<12x20xf32>
      %1 = tile.load %rhs[%k, 0] : tensor<20x32xf32>
      %2 = tile.dot %0, %1, %before {kiln.schedule = #staged} : tensor<12x20xf32>, tensor<20x32xf32> -> !sums
      scf.yield %2 : !sums
    }
    %result = arith.negf %sums : !sums
    tile.store %result, %out[0, 0] : !sums
    return
  }

  // CHECK-LABEL: func.func @in_place
  // CHECK-NOT:     tile.alloc
  func.func @in_place(%a: memref<11x40xf32>, %b: memref<40x21xf32>, %y: memref<11x21xf32>, %task: index)
      attributes {tile.kernel} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c2 = arith.constant 2 : index
    %c20 = arith.constant 20 : index
    %zeros = arith.constant dense<0.0> : !sums
    %lhs = tile.view %a offset 0 axes [11 : 40], [40 : 1] : memref<11x40xf32> -> !tile.view<f32>
    %rhs = tile.view %b offset 0 axes [40 : 21], [21 : 1] : memref<40x21xf32> -> !tile.view<f32>
    %out = tile.view %y offset 0 axes [11 : 21], [21 : 1] : memref<11x21xf32> -> !tile.view<f32>
    %sums = scf.for %step = %c0 to %c2 step %c1 iter_args(%before = %zeros) -> !sums {
      %k = arith.muli %step, %c20 : index
      %0 = tile.load %lhs[0, %k] : tensor<12x20xf32>
      %1 = tile.load %rhs[%k, 0] : tensor<20x32xf32>
      %2 = tile.dot %0, %1, %before : tensor<12x20xf32>, tensor<20x32xf32> -> !sums
      scf.yield %2 : !sums
    }
    %result = arith.negf %sums : !sums
    tile.store %result, %out[0, 0] : !sums
    return
  }
}
}
