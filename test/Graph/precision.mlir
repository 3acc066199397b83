// RUN: kiln-opt %s --split-input-file --kiln-convert-precision --verify-diagnostics | FileCheck %s

!x = tensor<?x2xf32>
!w = tensor<2x2xf32>

module attributes {kiln.precision = "f16"} {
// The bias stays in f32. The residual sum reads what the second product reads.
// CHECK-LABEL: @block(%arg0: tensor<?x2xf32>) -> tensor<?x2xf32>
// CHECK-DAG: %[[X:.*]] = kiln.cast %arg0 to f16
// CHECK-DAG: %[[W:.*]] = kiln.constant {{.*}} : tensor<2x2xf16>
// CHECK-DAG: kiln.constant dense<1.000000e+05> : tensor<f32>
// CHECK: kiln.matmul %[[X]], %[[W]]
// CHECK: kiln.add {{.*}} -> tensor<?x2xf32>
// CHECK: %[[TANH:.*]] = kiln.tanh
// CHECK: %[[H:.*]] = kiln.cast %[[TANH]] to f16
// CHECK: kiln.matmul %[[H]], %[[W]]
// CHECK: %[[WIDE:.*]] = kiln.cast %[[H]] to f32
// CHECK: kiln.add {{.*}}%[[WIDE]]
func.func @block(%x: !x) -> !x {
  %w = kiln.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : !w
  %b = kiln.constant dense<1.0e5> : tensor<f32>
  %0 = kiln.matmul %x, %w : (!x, !w) -> !x
  %1 = kiln.add %0, %b : (!x, tensor<f32>) -> !x
  %2 = kiln.tanh %1 : !x
  %3 = kiln.matmul %2, %w : (!x, !w) -> !x
  %4 = kiln.add %3, %2 : (!x, !x) -> !x
  return %4 : !x
}

// CHECK-LABEL: @views_move_16_bits
// CHECK: kiln.exp
// CHECK: kiln.transpose {{.*}} -> tensor<2x2xf16>
// CHECK: kiln.pad {{.*}} value(1.000000e+00 : f16)
func.func @views_move_16_bits(%x: !w) -> tensor<3x2xf32> {
  %0 = kiln.exp %x : !w
  %1 = kiln.transpose %0 [1, 0] : (!w) -> !w
  %2 = kiln.pad %1 low [0, 0] high [1, 0] value(1.0 : f32) : !w -> tensor<3x2xf32>
  %3 = kiln.matmul %2, %x : (tensor<3x2xf32>, !w) -> tensor<3x2xf32>
  return %3 : tensor<3x2xf32>
}

// CHECK-LABEL: @outputs_are_not_rounded
// CHECK: %[[EXP:.*]] = kiln.exp
// CHECK: return %[[EXP]],
func.func @outputs_are_not_rounded(%x: !w) -> (!w, !w) {
  %0 = kiln.exp %x : !w
  %1 = kiln.matmul %0, %0 : (!w, !w) -> !w
  return %0, %1 : !w, !w
}

// CHECK-LABEL: @masks_keep_their_meaning
// CHECK: kiln.constant dense<[0.000000e+00, -6.550400e+04, 0xFC00]> : tensor<3xf16>
func.func @masks_keep_their_meaning(%x: tensor<1x1x3x8xf32>) -> tensor<1x1x3x8xf32> {
  %mask = kiln.constant dense<[0.0, -3.0e38, 0xFF800000]> : tensor<3xf32>
  %0 = kiln.attention %x, %x, %x mask %mask scale 1.0
      : (tensor<1x1x3x8xf32>, tensor<1x1x3x8xf32>, tensor<1x1x3x8xf32>, tensor<3xf32>) -> tensor<1x1x3x8xf32>
  return %0 : tensor<1x1x3x8xf32>
}

// CHECK-LABEL: @weights_out_of_range
// CHECK-NOT: f16
func.func @weights_out_of_range(%x: !x) -> (!x, !x) {
  %large = kiln.constant dense<7.0e4> : !w
  %small = kiln.constant dense<1.0e-6> : !w
  %0 = kiln.matmul %x, %large : (!x, !w) -> !x
  %1 = kiln.matmul %x, %small : (!x, !w) -> !x
  return %0, %1 : !x, !x
}

// CHECK-LABEL: @positions_and_indices
// CHECK-NOT: f16
// CHECK: return
func.func @positions_and_indices(%x: !x, %w: !w) -> (!x, tensor<?x2xi64>) {
  %0 = kiln.matmul %x, %w : (!x, !w) -> !x
  %1 = kiln.neg %0 : !x
  %2 = kiln.math sin %1 : !x
  %3 = kiln.matmul %x, %w : (!x, !w) -> !x
  %4 = kiln.cast %3 to i64 : (!x) -> tensor<?x2xi64>
  return %2, %4 : !x, tensor<?x2xi64>
}
}

// -----

// CHECK: module attributes {kiln.precision = "tf32", kiln.tf32}
// CHECK-NOT: kiln.cast
// CHECK: return
module attributes {kiln.precision = "tf32"} {
func.func @main(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
  %0 = kiln.matmul %x, %x : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %0 : tensor<2x2xf32>
}
}

// -----

// expected-error @below {{unknown precision 'f8'}}
module attributes {kiln.precision = "f8"} {}
