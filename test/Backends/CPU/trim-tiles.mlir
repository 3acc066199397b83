// RUN: kiln-opt %s --kiln-cpu-trim-tiles | FileCheck %s

!row = tensor<1x128xf32>
!one = tensor<1x1xf32>

module attributes {kiln.target = "avx2"} {
module @kernels {
  // The 28 zeros beyond the load count as exp(0) each.
  // CHECK-LABEL: func.func @sum
  // CHECK:         %[[TERMS:.*]] = math.exp %{{.*}} : tensor<1x128xf32>
  // CHECK:         %[[TAIL:.*]] = math.exp %{{.*}} : f32
  // CHECK:         %[[COUNT:.*]] = arith.constant 2.8{{0*}}e+01
  // CHECK:         arith.mulf %[[TAIL]], %[[COUNT]]
  // CHECK:         tile.reduce <add> %[[TERMS]] axis 1 length %c100
  func.func @sum(%x: memref<100xf32>, %y: memref<1xf32>, %task: index) attributes {tile.kernel} {
    %in = tile.view %x offset 0 axes [], [100 : 1] : memref<100xf32> -> !tile.view<f32>
    %out = tile.view %y offset 0 axes [], [] : memref<1xf32> -> !tile.view<f32>
    %row = tile.load %in[0, 0] : !row
    %terms = math.exp %row : !row
    %sum = tile.reduce <add> %terms axis 1 : !row to !one
    tile.store %sum, %out[0, 0] : !one
    return
  }

  // A mask hides what a whole load has there, and a maximum takes the rest once.
  // CHECK-LABEL: func.func @masked
  // CHECK:         %[[HEAD:.*]] = tile.reduce <maxnumf> %{{.*}} axis 1 length
  // CHECK:         %[[ALL:.*]] = arith.maxnumf %[[HEAD]]
  // CHECK:         arith.select %{{.*}}, %[[ALL]], %[[HEAD]]
  func.func @masked(%x: memref<128xf32>, %n: index, %y: memref<1xf32>, %task: index) attributes {tile.kernel} {
    %in = tile.view %x offset 0 axes [], [128 : 1] : memref<128xf32> -> !tile.view<f32>
    %out = tile.view %y offset 0 axes [], [] : memref<1xf32> -> !tile.view<f32>
    %columns = tile.iota axis 1 : tensor<1x128xindex>
    %end = tile.broadcast %n : index to tensor<1x128xindex>
    %exists = arith.cmpi slt, %columns, %end : tensor<1x128xindex>
    %row = tile.load %in[0, 0] : !row
    %other = arith.constant dense<7.0> : !row
    %terms = arith.select %exists, %row, %other : tensor<1x128xi1>, !row
    %most = tile.reduce <maxnumf> %terms axis 1 : !row to !one
    tile.store %most, %out[0, 0] : !one
    return
  }

  // The second load goes on where the first ends.
  // CHECK-LABEL: func.func @uneven
  // CHECK-NOT:     length
  // CHECK:         return
  func.func @uneven(%x: memref<128xf32>, %y: memref<1xf32>, %task: index) attributes {tile.kernel} {
    %in = tile.view %x offset 0 axes [], [128 : 1] : memref<128xf32> -> !tile.view<f32>
    %out = tile.view %y offset 0 axes [], [] : memref<1xf32> -> !tile.view<f32>
    %short = tile.load %in[0, 0] extent [1, 100] : !row
    %whole = tile.load %in[0, 0] : !row
    %terms = arith.addf %short, %whole : !row
    %sum = tile.reduce <add> %terms axis 1 : !row to !one
    tile.store %sum, %out[0, 0] : !one
    return
  }

  // CHECK-LABEL: func.func @late_extent
  // CHECK:         %[[EXTENT:.*]] = arith.minsi
  // CHECK:         scf.for
  // CHECK:         tile.store {{.*}} extent [1, %[[EXTENT]]]
  func.func @late_extent(%n: index, %y: memref<128xf32>, %task: index) attributes {tile.kernel} {
    %c1 = arith.constant 1 : index
    %zeros = arith.constant dense<0.0> : !row
    %row = scf.for %i = %c1 to %n step %c1 iter_args(%before = %zeros) -> !row {
      %next = math.exp %before : !row
      scf.yield %next : !row
    }
    %c128 = arith.constant 128 : index
    %extent = arith.minsi %n, %c128 : index
    %out = tile.view %y offset 0 axes [], [128 : 1] : memref<128xf32> -> !tile.view<f32>
    tile.store %row, %out[0, 0] extent [1, %extent] : !row
    return
  }
}
}
