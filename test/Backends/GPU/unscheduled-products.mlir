// Products with no schedule, as kernels written in Python have them.

// RUN: kiln-opt %s --kiln-gpu-stage-operands --kiln-gpu-specialize-warps --kiln-gpu-pipeline-loops \
// RUN:   | kiln-opt | FileCheck %s

!tile = tensor<64x64xf16>
!sums = tensor<64x64xf32>
module attributes {kiln.target = "sm_90a"} { module @kernels {

// One copy serves both sides, and takes the branch with it. A ring within
// another loop is rewound.
// CHECK-LABEL: @guarded
// CHECK-NEXT:    block.alloc {{.*}} : memref<5x64x64xf16>
// CHECK-NEXT:    %[[BARRIERS:.*]] = block.alloc {{.*}} : memref<5x1x2xi64>
// CHECK-NEXT:    block.open %[[BARRIERS]] {copies = 1
// CHECK:         block.wait 2
// CHECK-NEXT:    block.receive %[[BARRIERS]]
// CHECK:         block.dot async {{.*}}instruction = wgmma
// CHECK:           tile.gather
// CHECK:         block.copy {{.*}} signal %[[BARRIERS]]
// CHECK:         block.wait 0
// CHECK-NEXT:    block.rewind %[[BARRIERS]][%arg1]
func.func @guarded(%a: memref<?xf16>, %n: index, %y: memref<64x64xf32>, %task: index)
    attributes {tile.kernel, block.warps = 4, tile.stages = 2} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zeros = arith.constant dense<0.0> : !sums
  %places = tile.iota axis 1 : tensor<64x64xindex>
  %out = tile.view %y offset 0 axes [64 : 64], [64 : 1] : memref<64x64xf32> -> !tile.view<f32>
  scf.for %round = %c0 to %n step %c1 {
    %sums = scf.for %i = %c0 to %n step %c1 iter_args(%before = %zeros) -> !sums {
      %isPlain = arith.cmpi slt, %i, %task : index
      %x = scf.if %isPlain -> !tile {
        %in = tile.view %a offset %i axes [64 : %n], [64 : 1] : memref<?xf16> -> !tile.view<f16>
        %loaded = tile.load %in[0, 0] : !tile
        scf.yield %loaded : !tile
      } else {
        %gathered = tile.gather %a[%places] : memref<?xf16>, !tile
        scf.yield %gathered : !tile
      }
      %after = tile.dot %x, %x, %before : !tile, !tile -> !sums
      scf.yield %after : !sums
    } {tile.stages = 5}
    tile.store %sums, %out[0, 0] : !sums
  }
  return
}

// Only three slots of 64 KiB fit.
// CHECK-LABEL: @room
// CHECK-NEXT:    block.alloc {{.*}} : memref<3x128x128xf32>
// CHECK:         block.dot {{.*}}tile = [64, 64]{{.*}}instruction = mma
func.func @room(%a: memref<?xf32>, %n: index, %y: memref<?xf32>, %task: index)
    attributes {tile.kernel, block.warps = 4, tile.stages = 8} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %out = tile.view %y offset 0 axes [128 : 128], [128 : 1] : memref<?xf32> -> !tile.view<f32>
  %zeros = arith.constant dense<0.0> : tensor<128x128xf32>
  scf.for %i = %c0 to %n step %c1 {
    %in = tile.view %a offset %i axes [128 : %n], [128 : 1] : memref<?xf32> -> !tile.view<f32>
    %x = tile.load %in[0, 0] : tensor<128x128xf32>
    %sums = tile.dot %x, %x, %zeros {kiln.tf32} : tensor<128x128xf32>, tensor<128x128xf32> -> tensor<128x128xf32>
    tile.store %sums, %out[0, 0] : tensor<128x128xf32>
  }
  return
}

// CHECK-LABEL: @small
// CHECK:         block.dot {{.*}} : tensor<2x2xf32>, tensor<2x2xf32> -> tensor<2x2xf32>
func.func @small(%a: memref<4xf16>, %y: memref<4xf32>, %task: index) attributes {tile.kernel} {
  %in = tile.view %a offset 0 axes [2 : 2], [2 : 1] : memref<4xf16> -> !tile.view<f16>
  %out = tile.view %y offset 0 axes [2 : 2], [2 : 1] : memref<4xf32> -> !tile.view<f32>
  %zeros = arith.constant dense<0.0> : tensor<2x2xf32>
  %x = tile.load %in[0, 0] : tensor<2x2xf16>
  %sums = tile.dot %x, %x, %zeros : tensor<2x2xf16>, tensor<2x2xf16> -> tensor<2x2xf32>
  tile.store %sums, %out[0, 0] : tensor<2x2xf32>
  return
}
} }
