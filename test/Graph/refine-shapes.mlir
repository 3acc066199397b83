// RUN: kiln-opt %s --kiln-refine-shapes --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @kiln_and_linalg
// CHECK-SAME: -> tensor<15xf32>
// CHECK: kiln.exp %arg0 : tensor<3x5xf32>
// CHECK: tensor.empty() : tensor<3x5xf32>
// CHECK: linalg.abs {{.*}} -> tensor<3x5xf32>
// CHECK: kiln.reshape %{{.*}} to [15]
func.func @kiln_and_linalg(%static: tensor<3x5xf32>) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %c5 = arith.constant 5 : index
  %x = tensor.cast %static : tensor<3x5xf32> to tensor<?x5xf32>
  %0 = kiln.exp %x : tensor<?x5xf32>
  %n = tensor.dim %0, %c0 : tensor<?x5xf32>
  %init = tensor.empty(%n) : tensor<?x5xf32>
  %1 = linalg.abs ins(%0 : tensor<?x5xf32>) outs(%init : tensor<?x5xf32>) -> tensor<?x5xf32>
  %count = arith.muli %n, %c5 : index
  %2 = kiln.reshape %1 to [%count] : tensor<?x5xf32> -> tensor<?xf32>
  return %2 : tensor<?xf32>
}

// -----

// CHECK-LABEL: @callee
// CHECK-SAME: -> tensor<?xi64>
// CHECK: kiln.iota [4]
// CHECK: tensor.cast
func.func private @callee() -> tensor<?xi64> {
  %c4 = arith.constant 4 : index
  %0 = kiln.iota [%c4] : tensor<?xi64>
  return %0 : tensor<?xi64>
}

func.func @caller() -> tensor<?xi64> {
  %0 = call @callee() : () -> tensor<?xi64>
  return %0 : tensor<?xi64>
}

// -----

func.func @no_longer_fits(%static: tensor<3x5xf32>, %w: tensor<4x2xf32>) -> tensor<3x2xf32> {
  %x = tensor.cast %static : tensor<3x5xf32> to tensor<3x?xf32>
  // expected-error @+1 {{the left operand has 5 columns but the right one has 4 rows}}
  %0 = kiln.matmul %x, %w : (tensor<3x?xf32>, tensor<4x2xf32>) -> tensor<3x2xf32>
  return %0 : tensor<3x2xf32>
}
