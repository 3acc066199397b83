// RUN: kiln-opt %s | kiln-opt | FileCheck %s
// RUN: kiln-opt %s --mlir-print-op-generic | kiln-opt | FileCheck %s

// CHECK-LABEL: func.func @memory
func.func @memory(%buffer: memref<?x8xf32>, %n: index, %mask: tensor<4x8xi1>) {
  // CHECK: tile.view %arg0 offset %arg1 axes [], [%arg1 : 80, 8 : 8], [24 : 1] : memref<?x8xf32> -> !tile.view<f32>
  %view = tile.view %buffer offset %n axes [], [%n : 80, 8 : 8], [24 : 1] : memref<?x8xf32> -> !tile.view<f32>
  // CHECK: tile.load %0[0, %arg1, 8] extent [%arg1, 8] mask %arg2 : tensor<4x8xf32>
  %0 = tile.load %view[0, %n, 8] extent [%n, 8] mask %mask : tensor<4x8xf32>
  // CHECK: tile.alloc %arg1 : memref<?xf32>
  %own = tile.alloc %n : memref<?xf32>
  // CHECK:      tile.cached %arg1 {
  // CHECK-NEXT:   tile.store %1, %0[0, 0, 0] : tensor<4x8xf32>
  tile.cached %n {
    tile.store %0, %view[0, 0, 0] : tensor<4x8xf32>
  }
  // CHECK: %[[IOTA:.*]] = tile.iota axis 1 : tensor<4x8xindex>
  %indices = tile.iota axis 1 : tensor<4x8xindex>
  // CHECK:      tile.where %arg2 : tensor<4x8xi1> -> tensor<4x8xf32> {
  // CHECK-NEXT:   tile.gather %2[%[[IOTA]]] : memref<?xf32>, tensor<4x8xf32>
  // CHECK:      } else {
  %1 = tile.where %mask : tensor<4x8xi1> -> tensor<4x8xf32> {
    %found = tile.gather %own[%indices] : memref<?xf32>, tensor<4x8xf32>
    tile.yield %found : tensor<4x8xf32>
  } else {
    tile.yield %0 : tensor<4x8xf32>
  }
  return
}

// CHECK-LABEL: func.func @arithmetic
func.func @arithmetic(%a: tensor<4x8xf16>, %x: f32, %n: index) {
  // CHECK: tile.transpose %arg0 : tensor<4x8xf16> to tensor<8x4xf16>
  %b = tile.transpose %a : tensor<4x8xf16> to tensor<8x4xf16>
  // CHECK: tile.broadcast %arg1 : f32 to tensor<4x4xf32>
  %c = tile.broadcast %x : f32 to tensor<4x4xf32>
  // CHECK: tile.dot %arg0, %0, %1 depth %arg2 : tensor<4x8xf16>, tensor<8x4xf16> -> tensor<4x4xf32>
  %0 = tile.dot %a, %b, %c depth %n : tensor<4x8xf16>, tensor<8x4xf16> -> tensor<4x4xf32>
  // CHECK: tile.reduce <maxnumf> %2 axis 1 length %arg2 : tensor<4x4xf32> to tensor<4x1xf32>
  %1 = tile.reduce <maxnumf> %0 axis 1 length %n : tensor<4x4xf32> to tensor<4x1xf32>
  return
}

// CHECK-LABEL: func.func @sequential
func.func @sequential(%b: memref<?xi32>, %x: tensor<4x8xi32>, %at: tensor<4x8xindex>, %n: index) {
  // CHECK: tile.prefetch %arg0[%arg3] count 64 : memref<?xi32>
  tile.prefetch %b[%n] count 64 : memref<?xi32>
  // CHECK: tile.scan <maxsi> %arg1 : tensor<4x8xi32> to tensor<4x1xi32>
  %running, %total = tile.scan <maxsi> %x : tensor<4x8xi32> to tensor<4x1xi32>
  // CHECK: tile.scatter %{{.*}}, %arg0[%arg2] extent [%arg3, 8] : memref<?xi32>, tensor<4x8xi32>
  tile.scatter %running, %b[%at] extent [%n, 8] : memref<?xi32>, tensor<4x8xi32>
  return
}

// CHECK-LABEL: func.func @atomics
func.func @atomics(%b: memref<?xi32>, %x: tensor<8xi32>, %at: tensor<8xindex>, %m: tensor<8xi1>) {
  // CHECK: tile.atomic addi %arg1, %arg0[%arg2] mask %arg3 : memref<?xi32>, tensor<8xi32>
  %0 = tile.atomic addi %x, %b[%at] mask %m : memref<?xi32>, tensor<8xi32>
  // CHECK: tile.atomic assign %arg1, %arg0[%arg2] expected %0 : memref<?xi32>, tensor<8xi32>
  %1 = tile.atomic assign %x, %b[%at] expected %0 : memref<?xi32>, tensor<8xi32>
  // CHECK: tile.exit
  tile.exit
  return
}

// CHECK-LABEL: func.func @controls
func.func @controls(%n: index, %x: tensor<8x8xf32>) {
  // CHECK: tile.alloc shared %arg0 : memref<?xf32>
  %b = tile.alloc shared %n : memref<?xf32>
  // CHECK: tile.reinterpret %0 : memref<?xf32> to memref<?xi32>
  %bits = tile.reinterpret %b : memref<?xf32> to memref<?xi32>
  %v = tile.view %b offset 0 axes [8 : 8], [8 : 1] : memref<?xf32> -> !tile.view<f32>
  // CHECK: tile.arrange %arg1 elements [1, 2] lanes [8, 4] warps [1, 1] : tensor<8x8xf32>
  %y = tile.arrange %x elements [1, 2] lanes [8, 4] warps [1, 1] : tensor<8x8xf32>
  // CHECK: tile.store async %3, %2[0, 0] : tensor<8x8xf32>
  tile.store async %y, %v[0, 0] : tensor<8x8xf32>
  // CHECK: tile.wait 1
  tile.wait 1
  return
}
