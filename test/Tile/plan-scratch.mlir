// RUN: kiln-opt %s --kiln-plan-scratch --cse | FileCheck %s --implicit-check-not=tile.alloc

// 3 floats take a cache line, and the larger side of the branch takes two.
// CHECK-LABEL: func.func @main
// CHECK:         kiln.launch @kernels::@k(%arg0) scratch(%c192)
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = kiln.launch @kernels::@k(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

module @kernels {
  // CHECK-LABEL: func.func @k
  // CHECK:         memref.view %arg2[%c0][%c3]
  // CHECK:         scf.if
  // CHECK:           memref.view %arg2[%c64][%c3]
  // CHECK:         } else {
  // CHECK:           memref.view %arg2[%c64][%c20]
  func.func @k(%x: memref<8xf32>, %y: memref<8xf32>, %scratch: memref<?xi8>, %task: index) {
    %c3 = arith.constant 3 : index
    %c20 = arith.constant 20 : index
    %one = arith.constant 1.0 : f32
    %outer = tile.alloc %c3 : memref<?xf32>
    memref.store %one, %outer[%task] : memref<?xf32>
    %isEarly = arith.cmpi slt, %task, %c3 : index
    scf.if %isEarly {
      %small = tile.alloc %c3 : memref<?xf32>
      memref.store %one, %small[%task] : memref<?xf32>
    } else {
      %large = tile.alloc %c20 : memref<?xf32>
      memref.store %one, %large[%task] : memref<?xf32>
    }
    return
  }
}
