// RUN: kiln-opt %s --kiln-cpu-prefetch-rows | FileCheck %s

!row = tensor<1x128xf32>
!buffer = memref<?xf32>

module attributes {kiln.target = "avx2"} {
module @kernels {
  // Every task reads the same gains.
  // CHECK-LABEL: func.func @by_task
  // CHECK-SAME:    (%[[X:.*]]: memref<?xf32>, %{{.*}}: memref<?xf32>, %[[STRIDE:.*]]: index, %[[Y:.*]]: memref<?xf32>, %[[TASK:.*]]: index)
  // CHECK:         %[[NEXT:.*]] = arith.addi %[[TASK]], %c1
  // CHECK-NEXT:    %[[FIRST:.*]] = arith.muli %[[NEXT]], %[[STRIDE]]
  // CHECK-NEXT:    tile.prefetch %[[X]][%[[FIRST]]] count 128
  // CHECK-NEXT:    tile.prefetch %[[Y]][%[[FIRST]]] count 128
  // CHECK-NEXT:    tile.store
  func.func @by_task(%x: !buffer, %g: !buffer, %stride: index, %y: !buffer, %task: index) attributes {tile.kernel} {
    %first = arith.muli %task, %stride : index
    %in = tile.view %x offset %first axes [], [128 : 1] : !buffer -> !tile.view<f32>
    %all = tile.view %g offset 0 axes [], [128 : 1] : !buffer -> !tile.view<f32>
    %out = tile.view %y offset %first axes [], [128 : 1] : !buffer -> !tile.view<f32>
    %row = tile.load %in[0, 0] : !row
    %gains = tile.load %all[0, 0] : !row
    %sum = tile.reduce <add> %row axis 1 : !row to tensor<1x1xf32>
    %sums = tile.broadcast %sum : tensor<1x1xf32> to !row
    %result = arith.mulf %sums, %gains : !row
    tile.store %result, %out[0, 0] : !row
    return
  }

  // CHECK-LABEL: func.func @by_step
  // CHECK:         scf.for %[[FIRST:.*]] = %{{.*}} step %[[STEP:.*]] {
  // CHECK:           %[[NEXT:.*]] = arith.addi %[[FIRST]], %[[STEP]]
  // CHECK-NEXT:      tile.prefetch %{{.*}}[%[[NEXT]]]
  // CHECK-NEXT:      tile.store
  func.func @by_step(%n: index, %y: !buffer, %task: index) attributes {tile.kernel} {
    %c500 = arith.constant 500 : index
    scf.for %first = %task to %n step %c500 {
      %view = tile.view %y offset %first axes [], [128 : 1] : !buffer -> !tile.view<f32>
      %row = tile.load %view[0, 0] : !row
      %sum = tile.reduce <add> %row axis 1 : !row to tensor<1x1xf32>
      %sums = tile.broadcast %sum : tensor<1x1xf32> to !row
      tile.store %sums, %view[0, 0] : !row
    }
    return
  }

  // Short rows share their cache lines and pages.
  // CHECK-LABEL: func.func @short
  // CHECK-NOT:     tile.prefetch
  func.func @short(%x: !buffer, %y: !buffer, %task: index) attributes {tile.kernel} {
    %in = tile.view %x offset %task axes [], [16 : 1] : !buffer -> !tile.view<f32>
    %out = tile.view %y offset %task axes [], [16 : 1] : !buffer -> !tile.view<f32>
    %row = tile.load %in[0, 0] : tensor<1x16xf32>
    tile.store %row, %out[0, 0] : tensor<1x16xf32>
    return
  }
}
}
