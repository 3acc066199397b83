// One product, after each pass that moves its operands.

// RUN: kiln-opt %s --kiln-gpu-normalize-loops --kiln-gpu-stage-operands -o %t.staged
// RUN: kiln-opt %t.staged --kiln-gpu-specialize-warps --kiln-gpu-pipeline-loops -o %t.rings
// RUN: kiln-opt %t.rings --kiln-gpu-widen-long-sums | FileCheck %s --check-prefix=LONG
// RUN: kiln-opt %t.rings --kiln-gpu-assign-layouts --kiln-gpu-plan-shared --kiln-gpu-place-barriers \
// RUN:   | kiln-opt | FileCheck %s --check-prefix=PLACE
// RUN: FileCheck %s --check-prefix=STAGE < %t.staged
// RUN: FileCheck %s --check-prefix=RING < %t.rings

#ampere = #kiln.schedule<contraction, tile = [32, 32], task = [64, 64], depth = 32, stages = 3, instruction = mma>
#hopper = #kiln.schedule<contraction, tile = [64, 64], task = [64, 64], depth = 32, stages = 3, instruction = wgmma, tma = true>
!sums = tensor<64x64xf32>
module attributes {kiln.target = "sm_90a"} { module @kernels {

// STAGE-LABEL: @all_threads
// STAGE:         %[[A:.*]] = block.alloc {{.*}} : memref<1x64x32xf16>
// STAGE:         scf.for
// STAGE:           block.copy %{{.*}}, %[[A]]
// STAGE:           block.copy
// STAGE-NEXT:      block.commit
// STAGE-NEXT:      block.wait 0
// STAGE:           block.dot {{.*}} : tensor<64x32xf16>, tensor<64x32xf16> -> tensor<64x64xf32>

// RING-LABEL: @all_threads
// RING-COUNT-2: block.alloc {{.*}} : memref<3x64x32xf16>
// RING:         scf.for {{.*}} to %c2
// RING-COUNT-2:   block.copy
// RING:           block.commit
// RING:         scf.for %[[STEP:[a-z0-9]*]]
// RING-NEXT:      block.wait 1
// RING:           %[[AHEAD:.*]] = arith.addi %[[STEP]], %c2
// RING:           block.copy {{.*}}[%[[AHEAD]]]
// RING:           block.commit
// RING:           block.load %{{.*}}[%[[STEP]]]
// RING:         block.wait 0

// LONG-LABEL: @all_threads
// LONG-NOT:     f64

// The sums are exchanged where the ring was, and its last wait is the barrier.
// PLACE-LABEL: @all_threads
// PLACE-SAME:    kiln.shared_bytes = 24576
// PLACE-NEXT:    block.alloc {{.*}} at 0 : memref<3x64x32xf16>
// PLACE-NEXT:    block.alloc {{.*}} at 12288 : memref<3x64x32xf16>
// PLACE-NEXT:    block.alloc {{.*}} at 0 : memref<1x64x64xf32>
// PLACE-NOT:     block.barrier
// PLACE:         block.store
// PLACE-NEXT:    block.barrier
func.func @all_threads(%a: memref<?x200xf16>, %y: memref<64x64xf32>, %task: index) attributes {tile.kernel} {
  %c0 = arith.constant 0 : index
  %c32 = arith.constant 32 : index
  %depth = arith.constant 200 : index
  %in = tile.view %a offset 0 axes [64 : 200], [200 : 1] : memref<?x200xf16> -> !tile.view<f16>
  %zeros = arith.constant dense<0.0> : !sums
  %sums = scf.for %k = %c0 to %depth step %c32 iter_args(%before = %zeros) -> !sums {
    %lhs = tile.load %in[0, %k] : tensor<64x32xf16>
    %rhs = tile.transpose %lhs : tensor<64x32xf16> to tensor<32x64xf16>
    %after = tile.dot %lhs, %rhs, %before {kiln.schedule = #ampere} : tensor<64x32xf16>, tensor<32x64xf16> -> !sums
    scf.yield %after : !sums
  }
  %out = tile.view %y offset 0 axes [64 : 64], [64 : 1] : memref<64x64xf32> -> !tile.view<f32>
  tile.store %sums, %out[0, 0] : !sums
  return
}

// A slot is released one step after its product began.
// RING-LABEL: @producer
// RING:         block.specialize %[[BARRIERS:.*]] : memref<3x1x2xi64> producer {
// RING:           block.acquire %[[BARRIERS]]{{.*}} {bytes = 8192
// RING-COUNT-2:   block.copy {{.*}} signal %[[BARRIERS]]
// RING:         } consumer {
// RING:           block.receive
// RING:           block.dot async
// RING-NEXT:      block.wait_dots 1
// RING:           arith.subi
// RING-NEXT:      block.release
// RING:           block.await

// LONG-LABEL: @producer
// LONG:         tile.alloc {{.*}} : memref<?xf64>
// LONG:         block.dot async
// LONG:         scf.if
// LONG:           block.await
// LONG:           tile.store {{.*}} : tensor<64x64xf64>
// LONG:         block.wait_dots 1
// LONG:         arith.truncf

// PLACE-LABEL: @producer
// PLACE:         block.barrier
// PLACE-NEXT:    block.store
func.func @producer(%a: memref<?x40000xf16>, %y: memref<64x64xf32>, %task: index) attributes {tile.kernel} {
  %c0 = arith.constant 0 : index
  %c32 = arith.constant 32 : index
  %depth = arith.constant 40000 : index
  %in = tile.view %a offset 0 axes [64 : 40000], [40000 : 1] : memref<?x40000xf16> -> !tile.view<f16>
  %zeros = arith.constant dense<0.0> : !sums
  %sums = scf.for %k = %c0 to %depth step %c32 iter_args(%before = %zeros) -> !sums {
    %lhs = tile.load %in[0, %k] : tensor<64x32xf16>
    %rhs = tile.transpose %lhs : tensor<64x32xf16> to tensor<32x64xf16>
    %after = tile.dot %lhs, %rhs, %before {kiln.schedule = #hopper} : tensor<64x32xf16>, tensor<32x64xf16> -> !sums
    scf.yield %after : !sums
  }
  %out = tile.view %y offset 0 axes [64 : 64], [64 : 1] : memref<64x64xf32> -> !tile.view<f32>
  tile.store %sums, %out[0, 0] : !sums
  return
}
} }
