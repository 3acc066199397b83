// RUN: kiln-opt %s --kiln-decompose --split-input-file --verify-diagnostics | FileCheck %s

// All inputs are projected before the loop, which has one product of its own.
// CHECK-LABEL: @gru
// CHECK: kiln.matmul {{.*}} (tensor<?x8xf32>, tensor<8x48xf32>)
// CHECK: scf.while
// CHECK: kiln.matmul {{.*}} (tensor<2x16xf32>, tensor<16x48xf32>)
// CHECK-NOT: kiln.matmul
// CHECK: kiln.append
func.func @gru(%x: tensor<?x2x8xf32>, %w: tensor<48x8xf32>, %r: tensor<48x16xf32>, %h0: tensor<2x16xf32>, %b: tensor<48xf32>)
    -> (tensor<?x2x16xf32>, tensor<2x16xf32>) {
  %y, %h = composite.recurrence %x, %w, %r from(%h0) input_bias %b {cell = "gru"}
      : (tensor<?x2x8xf32>, tensor<48x8xf32>, tensor<48x16xf32>, tensor<2x16xf32>, tensor<48xf32>)
      -> (tensor<?x2x16xf32>, tensor<2x16xf32>)
  return %y, %h : tensor<?x2x16xf32>, tensor<2x16xf32>
}

// -----

// CHECK-LABEL: @one_step_with_a_projection
// CHECK-NOT: scf.while
// CHECK: kiln.matmul {{.*}} (tensor<2x5xf32>, tensor<5x3xf32>)
// CHECK: kiln.cast {{.*}} to f16
func.func @one_step_with_a_projection(%x: tensor<1x2x8xf16>, %w: tensor<20x8xf16>, %r: tensor<20x3xf16>,
    %h0: tensor<2x3xf16>, %c0: tensor<2x5xf16>, %p: tensor<3x5xf16>) -> tensor<1x2x3xf16> {
  %y, %h, %c = composite.recurrence %x, %w, %r from(%h0, %c0) projection %p {cell = "lstm", reverse}
      : (tensor<1x2x8xf16>, tensor<20x8xf16>, tensor<20x3xf16>, tensor<2x3xf16>, tensor<2x5xf16>, tensor<3x5xf16>)
      -> (tensor<1x2x3xf16>, tensor<2x3xf16>, tensor<2x5xf16>)
  return %y : tensor<1x2x3xf16>
}

// -----

func.func @too_few_gates(%x: tensor<3x4x4xf32>, %m: tensor<4x4xf32>) {
  // expected-error @+1 {{dimension 0 of the recurrence is 4, but must be 12}}
  %y, %h = composite.recurrence %x, %m, %m from(%m) {cell = "gru"}
      : (tensor<3x4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>) -> (tensor<3x4x4xf32>, tensor<4x4xf32>)
  return
}

// -----

func.func @no_memory(%x: tensor<3x4x4xf32>, %m: tensor<4x4xf32>) {
  // expected-error @+1 {{an LSTM has two states}}
  %y, %h = composite.recurrence %x, %m, %m from(%m) {cell = "lstm"}
      : (tensor<3x4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>) -> (tensor<3x4x4xf32>, tensor<4x4xf32>)
  return
}
