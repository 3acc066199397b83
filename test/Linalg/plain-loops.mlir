// RUN: kiln-opt %s --kiln-plain-loops --split-input-file --verify-diagnostics --canonicalize | FileCheck %s

#identity = affine_map<(i) -> (i)>
#window = affine_map<(i, k) -> (i + k)>

module { module @kernels {
  // Booleans are stored as bytes, and an init that is read is copied first.
  // CHECK-LABEL: func @toggle
  // CHECK-SAME:    (%[[X:.*]]: memref<?xi8>, %[[OUT:.*]]: memref<?xi8>, %{{.*}}: memref<?xi8>, %{{.*}}: index) {
  // CHECK:         affine.load %[[X]]
  // CHECK-NEXT:    affine.store %{{.*}}, %[[OUT]]
  // CHECK:         affine.load %[[OUT]]
  // CHECK:         arith.extui %{{.*}} : i1 to i8
  func.func @toggle(%x: tensor<?xi1>) -> tensor<?xi1> {
    %true = arith.constant true
    %0 = linalg.generic {indexing_maps = [#identity], iterator_types = ["parallel"]} outs(%x : tensor<?xi1>) {
    ^bb0(%old: i1):
      %new = arith.xori %old, %true : i1
      linalg.yield %new : i1
    } -> tensor<?xi1>
    return %0 : tensor<?xi1>
  }

  // An operand that only gives a shape takes no memory.
  // CHECK-LABEL: func @pool
  // CHECK-NOT:     memref.{{alloc|view}}
  // CHECK:         affine.for %{{.*}} = 0 to 5
  // CHECK-NEXT:      affine.store
  // CHECK:         affine.for %{{.*}} = 0 to 5
  // CHECK-NEXT:      affine.for %{{.*}} = 0 to 3
  // CHECK-COUNT-2:     affine.load
  // CHECK-NEXT:        arith.addf
  func.func @pool(%x: tensor<7xf32>) -> tensor<5xf32> {
    %zero = arith.constant 0.0 : f32
    %extent = tensor.empty() : tensor<3xf32>
    %empty = tensor.empty() : tensor<5xf32>
    %init = linalg.fill ins(%zero : f32) outs(%empty : tensor<5xf32>) -> tensor<5xf32>
    %0 = linalg.generic {
        indexing_maps = [#window, affine_map<(i, k) -> (k)>, affine_map<(i, k) -> (i)>],
        iterator_types = ["parallel", "reduction"]}
        ins(%x, %extent : tensor<7xf32>, tensor<3xf32>) outs(%init : tensor<5xf32>) {
    ^bb0(%value: f32, %unused: f32, %sum: f32):
      %next = arith.addf %sum, %value : f32
      linalg.yield %next : f32
    } -> tensor<5xf32>
    return %0 : tensor<5xf32>
  }
} }

// -----

module { module @kernels {
  // expected-error @+1 {{kernel 'relu' must hold exactly one linalg.generic}}
  func.func @relu(%x: tensor<3xf32>) -> tensor<3xf32> {
    %0 = kiln.relu %x : tensor<3xf32>
    return %0 : tensor<3xf32>
  }
} }
