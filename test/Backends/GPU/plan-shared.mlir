// RUN: kiln-opt %s --kiln-gpu-plan-shared | FileCheck %s

#rows = #block.layout<row = [128, 256, 512, 1024, 2048, 4096], column = [1, 2, 4, 8, 16, 32, 64]>
!tile = tensor<64x128xf32>
module attributes {kiln.target = "sm_89"} { module @kernels {

// Three slots fit. In the order of first use, the gap that %first leaves would be too small.
// CHECK-LABEL: @gaps
// CHECK-SAME:    kiln.shared_bytes = 98304
// CHECK-NEXT:    at 32768 : memref<1x64x128xf32>
// CHECK-NEXT:    at 0 : memref<1x64x128xf32>
// CHECK-NEXT:    at 32768 : memref<2x64x128xf32>
func.func @gaps(%task: index) attributes {tile.kernel} {
  %first = block.alloc #rows align 1024 : memref<1x64x128xf32>
  %lasting = block.alloc #rows align 1024 : memref<1x64x128xf32>
  %large = block.alloc #rows align 1024 : memref<2x64x128xf32>
  %x = arith.constant dense<0.0> : !tile
  block.store %x, %first : !tile, memref<1x64x128xf32>
  block.store %x, %lasting : !tile, memref<1x64x128xf32>
  block.store %x, %first : !tile, memref<1x64x128xf32>
  block.store %x, %large : !tile, memref<2x64x128xf32>
  block.store %x, %lasting : !tile, memref<1x64x128xf32>
  return
}
} }
