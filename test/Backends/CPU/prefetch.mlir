// RUN: kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-select-schedule --kiln-pack-operands \
// RUN:   --kiln-generate-loops | FileCheck %s

// A task of dynamic rows may have just one tile, which must then fetch the whole
// next panel: 8 cache lines in a round. Staging the rows does not change that.
// CHECK:         iter_args
// CHECK-COUNT-8:   memref.prefetch
// CHECK:           vector.fma
#staged = #kiln.schedule<contraction, tile = [6, 16], task = [240, 16], unroll = 8, outer = columns,
                         pack = true, prefetch = true, stage = true>
module attributes {kiln.target = "avx2"} {
  func.func @main(%x: tensor<?x64xf32>) -> tensor<?x64xf32> {
    %w = kiln.constant dense<1.5> : tensor<64x64xf32>
    %y = kiln.matmul %x, %w {kiln.schedule = #staged} : (tensor<?x64xf32>, tensor<64x64xf32>) -> tensor<?x64xf32>
    return %y : tensor<?x64xf32>
  }
}
