// RUN: kiln-opt %s --kiln-drop-controls | FileCheck %s

module { module @kernels {
// CHECK-LABEL: @controls
// CHECK:         %[[X:.*]] = tile.load
// CHECK-NEXT:    tile.store async %[[X]],
// CHECK-NEXT:    return
func.func @controls(%y: memref<64xf32>, %task: index) attributes {tile.kernel} {
  %view = tile.view %y offset 0 axes [8 : 8], [8 : 1] : memref<64xf32> -> !tile.view<f32>
  %x = tile.load %view[0, 0] : tensor<8x8xf32>
  %arranged = tile.arrange %x elements [1, 2] lanes [8, 4] warps [1, 1] : tensor<8x8xf32>
  tile.store async %arranged, %view[0, 0] : tensor<8x8xf32>
  tile.wait 0
  return
}
} }
