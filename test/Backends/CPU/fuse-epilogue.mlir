// RUN: kiln-opt %s --kiln-cpu-fuse-epilogue | FileCheck %s

!sums = tensor<12x32xf32>

module attributes {kiln.target = "avx2"} {
module @kernels {
  // CHECK-LABEL: func.func @short
  // CHECK:         tile.alloc
  // CHECK-NOT:     iter_args
  // CHECK:         %[[BEFORE:.*]] = tile.load {{.*}} mask
  // CHECK:         %[[SUMS:.*]] = tile.dot %{{.*}}, %{{.*}}, %[[BEFORE]]
  // CHECK:         %[[RESULT:.*]] = arith.negf %[[SUMS]]
  // CHECK:         tile.store %[[SUMS]], {{.*}} mask
  // CHECK:         tile.store %[[RESULT]], {{.*}} mask
  func.func @short(%a: memref<11x40xf32>, %b: memref<40x21xf32>, %y: memref<11x21xf32>, %task: index)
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

  // A long chain is faster in a pass of its own.
  // CHECK-LABEL: func.func @long
  // CHECK:         %[[SUMS:.*]] = scf.for {{.*}} iter_args
  // CHECK:         math.tanh %[[SUMS]]
  func.func @long(%a: memref<11x40xf32>, %b: memref<40x21xf32>, %y: memref<11x21xf32>, %task: index)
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
    %result = math.tanh %sums : !sums
    tile.store %result, %out[0, 0] : !sums
    return
  }
}
}
