// RUN: kiln-opt %s --kiln-decompose --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @any_length
// CHECK-NOT: composite.
// CHECK: scf.while
// CHECK: kiln.math log1p
// CHECK: kiln.cast {{.*}} to f16
func.func @any_length(%x: tensor<4x?xf16>) -> tensor<4x?xf16> {
  %y = composite.log_cum_sum_exp %x {axis = 1} : (tensor<4x?xf16>) -> tensor<4x?xf16>
  return %y : tensor<4x?xf16>
}

// -----

// CHECK-LABEL: @declares_more_than_is_known
// CHECK: kiln.assert {{.*}} "the result has size {0}, not {1}"
// CHECK: kiln.reshape {{.*}} to [5]
func.func @declares_more_than_is_known(%x: tensor<?xf32>) -> tensor<5xf32> {
  %y = composite.log_cum_sum_exp %x {axis = 0} : (tensor<?xf32>) -> tensor<5xf32>
  return %y : tensor<5xf32>
}

// -----

func.func @bad_axis(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{log_cum_sum_exp: the axis is out of range}}
  %y = composite.log_cum_sum_exp %x {axis = 1} : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @bad_result(%x: tensor<4xf32>) -> tensor<3xf32> {
  // expected-error @+1 {{the result is tensor<4xf32>, not tensor<3xf32>}}
  %y = composite.log_cum_sum_exp %x {axis = 0} : (tensor<4xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}
