// RUN: kiln-opt %s --split-input-file --kiln-gpu-lower-controls --verify-diagnostics | FileCheck %s

!tile = tensor<16x16xf32>
module attributes {kiln.target = "sm_80"} { module @kernels {

// The product reads the buffer in place. The sum must not see the later store.
// CHECK-LABEL: @controls
// CHECK-NEXT:    %[[RING:.*]] = block.alloc declared {{.*}} : memref<2x16x16xf32>
// CHECK:         block.copy %{{.*}}, %[[RING]][%arg1]
// CHECK-NEXT:    block.commit
// CHECK-NEXT:    block.wait 1
// CHECK:         %[[HELD:.*]] = block.load %[[RING]]
// CHECK-NEXT:    %[[KEPT:.*]] = block.keep %[[HELD]] :
// CHECK-NEXT:    %[[SUMS:.*]] = tile.dot %[[HELD]], %[[HELD]]
// CHECK:         block.store %[[SUMS]], %[[RING]][
// CHECK-NEXT:    block.barrier
// CHECK-NEXT:    block.wait 0
// CHECK-NEXT:    arith.addf %[[KEPT]]
// CHECK-NEXT:    block.keep {{.*}}<register = {{\[}}[0, 1], [8, 0]], lane = {{\[}}[0, 2], [0, 4], [0, 8], [0, 0], [1, 0]], warp = {{\[}}[2, 0], [4, 0]]>
func.func @controls(%a: memref<256xf32>, %slot: index, %y: memref<256xf32>, %task: index) attributes {tile.kernel} {
  %c512 = arith.constant 512 : index
  %memory = tile.alloc shared %c512 : memref<?xf32>
  %ring = tile.view %memory offset 0 axes [2 : 256], [16 : 16], [16 : 1] : memref<?xf32> -> !tile.view<f32>
  %in = tile.view %a offset 0 axes [16 : 16], [16 : 1] : memref<256xf32> -> !tile.view<f32>
  %out = tile.view %y offset 0 axes [16 : 16], [16 : 1] : memref<256xf32> -> !tile.view<f32>
  %x = tile.load %in[0, 0] : !tile
  tile.store async %x, %ring[%slot, 0, 0] : !tile
  tile.wait 1
  %held = tile.load %ring[0, 0, 0] : !tile
  %sums = tile.dot %held, %held, %x : !tile, !tile -> !tile
  tile.store %sums, %ring[0, 0, 0] : !tile
  %both = arith.addf %held, %sums : !tile
  %arranged = tile.arrange %both elements [1, 2] lanes [2, 16] warps [4, 1] : !tile
  tile.store %arranged, %out[0, 0] : !tile
  return
}
} }

// -----

module attributes {kiln.target = "sm_80"} { module @kernels {
func.func @part(%x: tensor<4x4xf32>, %task: index) attributes {tile.kernel} {
  %c64 = arith.constant 64 : index
  %memory = tile.alloc shared %c64 : memref<?xf32>
  %ring = tile.view %memory offset 0 axes [1 : 64], [8 : 8], [8 : 1] : memref<?xf32> -> !tile.view<f32>
  // expected-error @+1 {{every access to a shared buffer must be to a whole matrix}}
  tile.store %x, %ring[0, 4, 4] : tensor<4x4xf32>
  return
}

func.func @lanes(%x: tensor<4x4xf32>, %task: index) attributes {tile.kernel} {
  // expected-error @+1 {{a warp has 32 lanes, but this layout has 16}}
  %y = tile.arrange %x elements [1, 1] lanes [4, 4] warps [1, 1] : tensor<4x4xf32>
  return
}
} }
