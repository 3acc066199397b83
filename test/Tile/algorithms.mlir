// RUN: kiln-opt %s --split-input-file --kiln-fuse --kiln-to-linalg --kiln-select-schedule --kiln-pack-operands \
// RUN:   --kiln-cpu-tile --kiln-verify-tiles | kiln-opt --split-input-file \
// RUN:   | FileCheck %s --implicit-check-not=linalg --implicit-check-not=vector.

// The depth is cut into two steps, and the ReLU follows their loop.
// CHECK-LABEL: func.func @matmul_relu
// CHECK-SAME:    tile.kernel
// CHECK:         %[[SUMS:.*]] = scf.for
// CHECK:           tile.dot {{.*}} : tensor<6x20xf32>, tensor<20x16xf32> -> tensor<6x16xf32>
// CHECK:         arith.maximumf %[[SUMS]]
// CHECK:         tile.store
module attributes {kiln.target = "avx2"} {
  func.func @main(%a: tensor<11x40xf32>, %b: tensor<40x21xf32>) -> tensor<11x21xf32> {
    %0 = kiln.matmul %a, %b {kiln.schedule = #kiln.schedule<contraction, tile = [3, 16], task = [6, 16], depth = 20>}
        : (tensor<11x40xf32>, tensor<40x21xf32>) -> tensor<11x21xf32>
    %1 = kiln.relu %0 : tensor<11x21xf32>
    return %1 : tensor<11x21xf32>
  }
}

// -----

// Attention is two products around an online softmax.
// CHECK-LABEL: func.func @attention
// CHECK:         %[[KEYS:.*]] = tile.transpose
// CHECK:         tile.dot %{{.*}}, %[[KEYS]],
// CHECK:         tile.reduce <maxnumf>
// CHECK:         tile.reduce <add>
// CHECK:         tile.dot
!heads = tensor<1x2x?x24xf32>
module attributes {kiln.target = "avx2"} {
  func.func @main(%x: !heads) -> !heads {
    %0 = kiln.attention %x, %x, %x scale 1.0 : (!heads, !heads, !heads) -> !heads
    return %0 : !heads
  }
}

// -----

// A map needs no product.
// CHECK-LABEL: func.func @softmax
// CHECK-NOT:     tile.dot
// CHECK:         tile.reduce <max{{.*}}> {{.*}} : tensor<1x8xf32> to tensor<1x1xf32>
// CHECK:         math.exp
// CHECK:         tile.reduce <add>
// CHECK-NOT:     tile.dot
module attributes {kiln.target = "avx2"} {
  func.func @main(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
    %0 = kiln.softmax %x axis 1 : tensor<?x?xf32>
    return %0 : tensor<?x?xf32>
  }
}
