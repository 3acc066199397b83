// RUN: kiln-opt %s --kiln-cpu-sum-in-loops | FileCheck %s

!rows = tensor<2x128xf32>
!sums = tensor<2x1xf32>

module attributes {kiln.target = "avx2"} {
module @kernels {
  // CHECK-LABEL: func.func @added
  // CHECK:         %[[SUMS:.*]] = scf.for {{.*}} iter_args(%[[BEFORE:.*]] = %{{.*}}) -> (tensor<2x1xf32>)
  // CHECK:           %[[TERMS:.*]] = tile.load
  // CHECK:           %[[STEP:.*]] = tile.reduce <add> %[[TERMS]] axis 1
  // CHECK:           arith.addf %[[BEFORE]], %[[STEP]]
  // CHECK:         tile.store %[[SUMS]]
  func.func @added(%x: memref<2x300xf32>, %y: memref<2xf32>, %task: index) attributes {tile.kernel} {
    %c0 = arith.constant 0 : index
    %c128 = arith.constant 128 : index
    %c300 = arith.constant 300 : index
    %zeros = arith.constant dense<0.0> : !rows
    %in = tile.view %x offset 0 axes [2 : 300], [300 : 1] : memref<2x300xf32> -> !tile.view<f32>
    %out = tile.view %y offset 0 axes [2 : 1], [] : memref<2xf32> -> !tile.view<f32>
    %all = scf.for %first = %c0 to %c300 step %c128 iter_args(%before = %zeros) -> !rows {
      %terms = tile.load %in[0, %first] : !rows
      %next = arith.addf %terms, %before : !rows
      scf.yield %next : !rows
    }
    %sums = tile.reduce <add> %all axis 1 : !rows to !sums
    tile.store %sums, %out[0, 0] : !sums
    return
  }

  // The terms need each element so far.
  // CHECK-LABEL: func.func @fed_back
  // CHECK:         %[[ALL:.*]] = scf.for {{.*}} -> (tensor<2x128xf32>)
  // CHECK:         tile.reduce <add> %[[ALL]]
  func.func @fed_back(%n: index, %y: memref<2xf32>, %task: index) attributes {tile.kernel} {
    %c1 = arith.constant 1 : index
    %zeros = arith.constant dense<0.0> : !rows
    %out = tile.view %y offset 0 axes [2 : 1], [] : memref<2xf32> -> !tile.view<f32>
    %all = scf.for %i = %c1 to %n step %c1 iter_args(%before = %zeros) -> !rows {
      %terms = math.exp %before : !rows
      %next = arith.addf %before, %terms : !rows
      scf.yield %next : !rows
    }
    %sums = tile.reduce <add> %all axis 1 : !rows to !sums
    tile.store %sums, %out[0, 0] : !sums
    return
  }
}
}
