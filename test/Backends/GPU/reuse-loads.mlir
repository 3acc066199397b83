// RUN: kiln-opt %s --kiln-gpu-reuse-loads | FileCheck %s

// CHECK:      %[[X:.*]] = tile.load %{{.*}}[0]
// CHECK-NEXT: tile.load
// CHECK-NEXT: tile.store %[[X]]
// CHECK-NEXT: %[[NEXT:.*]] = tile.load %{{.*}}[1]
// CHECK-NEXT: %[[Y:.*]] = tile.load
// CHECK-NEXT: math.fma %[[X]], %[[NEXT]], %[[Y]]
module @top { module @kernels {
func.func @twice(%x: memref<99xf32>, %y: memref<99xf32>, %task: index) attributes {tile.kernel} {
  %in = tile.view %x offset 0 axes [99 : 1] : memref<99xf32> -> !tile.view<f32>
  %out = tile.view %y offset 0 axes [99 : 1] : memref<99xf32> -> !tile.view<f32>
  %first = tile.load %in[0] : tensor<128xf32>
  %old = tile.load %out[0] : tensor<128xf32>
  tile.store %first, %out[0] : tensor<128xf32>
  %again = tile.load %in[0] : tensor<128xf32>
  %next = tile.load %in[1] : tensor<128xf32>
  %new = tile.load %out[0] : tensor<128xf32>
  %sum = math.fma %again, %next, %new : tensor<128xf32>
  tile.store %sum, %out[0] : tensor<128xf32>
  return
} } }
