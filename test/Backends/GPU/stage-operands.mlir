// RUN: kiln-opt %s --kiln-gpu-stage-operands --kiln-gpu-specialize-warps | FileCheck %s

#hopper = #kiln.schedule<contraction, tile = [64, 64], task = [64, 64], depth = 64, stages = 3, instruction = wgmma, tma = true>
!tile = tensor<64x64xf16>
!sums = tensor<64x64xf32>
module attributes {kiln.target = "sm_90a"} { module @kernels {

// The left operand is stored once, if the loop runs. The right one changes.
// CHECK-LABEL: @computed
// CHECK:         scf.if
// CHECK:           arith.mulf
// CHECK-NEXT:      block.store
// CHECK-NEXT:      block.barrier
// CHECK-NEXT:    }
// CHECK-NEXT:    scf.for
// CHECK-NOT:       arith.mulf
// CHECK:           arith.negf
// CHECK:           block.store
// CHECK:           block.dot
func.func @computed(%a: memref<?x64xf16>, %steps: index, %y: memref<64x64xf32>, %task: index) attributes {tile.kernel} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %in = tile.view %a offset 0 axes [512 : 64], [64 : 1] : memref<?x64xf16> -> !tile.view<f16>
  %zeros = arith.constant dense<0.0> : !sums
  %sums = scf.for %i = %c0 to %steps step %c1 iter_args(%before = %zeros) -> !sums {
    %same = tile.load %in[0, 0] : !tile
    %lhs = arith.mulf %same, %same : !tile
    %next = tile.load %in[%i, 0] : !tile
    %rhs = arith.negf %next : !tile
    %after = tile.dot %lhs, %rhs, %before : !tile, !tile -> !sums
    scf.yield %after : !sums
  }
  %out = tile.view %y offset 0 axes [64 : 64], [64 : 1] : memref<64x64xf32> -> !tile.view<f32>
  tile.store %sums, %out[0, 0] : !sums
  return
}

// What the kernel writes may change from step to step.
// CHECK-LABEL: @written
// CHECK-NOT:     block.store
// CHECK:         scf.for
// CHECK-COUNT-2:   block.store
func.func @written(%y: memref<64x64xf32>, %task: index) attributes {tile.kernel} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %out = tile.view %y offset 0 axes [64 : 64], [64 : 1] : memref<64x64xf32> -> !tile.view<f32>
  scf.for %i = %c0 to %c3 step %c1 {
    %x = tile.load %out[0, 0] : !sums
    %next = tile.dot %x, %x, %x : !sums, !sums -> !sums
    tile.store %next, %out[0, 0] : !sums
  }
  return
}

// A load with an extent is a copy from a view that ends there.
// CHECK-LABEL: @extent
// CHECK:         tile.view {{.*}} axes [40 : 64], [64 : 1]
// CHECK:         block.copy
// CHECK-NOT:     block.store
func.func @extent(%a: memref<64x64xf16>, %y: memref<64x64xf32>, %task: index) attributes {tile.kernel} {
  %in = tile.view %a offset 0 axes [64 : 64], [64 : 1] : memref<64x64xf16> -> !tile.view<f16>
  %out = tile.view %y offset 0 axes [64 : 64], [64 : 1] : memref<64x64xf32> -> !tile.view<f32>
  %zeros = arith.constant dense<0.0> : !sums
  %x = tile.load %in[0, 0] extent [40, 64] : !tile
  %sums = tile.dot %x, %x, %zeros {kiln.schedule = #hopper} : !tile, !tile -> !sums
  tile.store %sums, %out[0, 0] : !sums
  return
}

// TMA fills one slot, which nothing has to release.
// CHECK-LABEL: @single_step
// CHECK:         block.specialize {{.*}} : memref<1x1x2xi64> producer {
// CHECK:           block.acquire {{.*}} {bytes = 16384
// CHECK-COUNT-2:   block.copy {{.*}} signal
// CHECK:         } consumer {
// CHECK-NOT:       block.{{copy|wait}}
// CHECK:           block.receive
// CHECK:           block.dot
// CHECK-NOT:       block.release
func.func @single_step(%a: memref<64x64xf16>, %y: memref<64x64xf32>, %task: index) attributes {tile.kernel} {
  %in = tile.view %a offset 0 axes [64 : 64], [64 : 1] : memref<64x64xf16> -> !tile.view<f16>
  %out = tile.view %y offset 0 axes [64 : 64], [64 : 1] : memref<64x64xf32> -> !tile.view<f32>
  %zeros = arith.constant dense<0.0> : !sums
  %x = tile.load %in[0, 0] : !tile
  %sums = tile.dot %x, %x, %zeros {kiln.schedule = #hopper} : !tile, !tile -> !sums
  tile.store %sums, %out[0, 0] : !sums
  return
}
} }
