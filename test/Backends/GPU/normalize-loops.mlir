// RUN: kiln-opt %s --kiln-gpu-normalize-loops --cse | FileCheck %s

!tile = tensor<16x16xf32>
module attributes {kiln.target = "sm_80"} { module @kernels {

// The pointer is no longer carried, and the count that doubles still is.
// CHECK-LABEL: @pointer
// CHECK:         scf.for %[[STEP:.*]] = %c0 to %{{.*}} step %c1 iter_args(%{{.*}}, %{{.*}}) -> (index, tensor<16x16xf32>)
// CHECK:           %[[WAY:.*]] = arith.muli %[[STEP]], %{{.*}}
// CHECK-NEXT:      %[[AT:.*]] = arith.addi %arg1, %[[WAY]]
// CHECK:           tile.view %arg0 offset %[[AT]]
func.func @pointer(%a: memref<?xf32>, %n: index, %y: memref<256xf32>, %task: index) attributes {tile.kernel} {
  %c8 = arith.constant 8 : index
  %c16 = arith.constant 16 : index
  %zeros = arith.constant dense<0.0> : !tile
  %end:3 = scf.for %k = %c8 to %n step %c16 iter_args(%at = %n, %count = %c8, %sums = %zeros) -> (index, index, !tile) {
    %in = tile.view %a offset %at axes [16 : %count], [16 : 1] : memref<?xf32> -> !tile.view<f32>
    %x = tile.load %in[0, 0] : !tile
    %after = tile.dot %x, %x, %sums : !tile, !tile -> !tile
    %stride = arith.muli %n, %c16 : index
    %beyond = arith.addi %stride, %at : index
    %next = arith.subi %beyond, %c8 : index
    %twice = arith.addi %count, %count : index
    scf.yield %next, %twice, %after : index, index, !tile
  }
  %out = tile.view %y offset 0 axes [16 : 16], [16 : 1] : memref<256xf32> -> !tile.view<f32>
  tile.store %end#2, %out[0, 0] : !tile
  return
}

// CHECK-LABEL: @no_product
// CHECK:         scf.for {{.*}} = %c8 to %arg0 step %c8
func.func @no_product(%n: index, %y: memref<?xf32>, %task: index) attributes {tile.kernel} {
  %c8 = arith.constant 8 : index
  %zeros = arith.constant dense<0.0> : tensor<8xf32>
  %out = tile.view %y offset 0 axes [%n : 1] : memref<?xf32> -> !tile.view<f32>
  scf.for %k = %c8 to %n step %c8 {
    tile.store %zeros, %out[%k] : tensor<8xf32>
  }
  return
}
} }
