// RUN: kiln-opt %s --kiln-decompose --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @stride_divides_window
// CHECK: kiln.conv {{.*}} strides [1] {{.*}} pads [1, 1] : (tensor<1x6x?xf32>, tensor<40x6x2xf32>)
// CHECK-NOT: kiln.conv
func.func @stride_divides_window(%x: tensor<1x6x?xf32>, %w: tensor<6x5x16xf32>) -> tensor<1x5x?xf32> {
  %y = composite.conv_transpose %x, %w {strides = array<i64: 8>, dilations = array<i64: 1>,
      pads = array<i64: 4, 4>, output_padding = array<i64: 0>} : (tensor<1x6x?xf32>, tensor<6x5x16xf32>) -> tensor<1x5x?xf32>
  return %y : tensor<1x5x?xf32>
}

// -----

// One phase has three taps, and two have two.
// CHECK-LABEL: @uneven_phases
// CHECK: kiln.conv {{.*}} pads [2, 2] : (tensor<1x6x4xf32>, tensor<5x6x3xf32>)
// CHECK: kiln.conv {{.*}} pads [2, 2] : (tensor<1x6x4xf32>, tensor<10x6x2xf32>)
func.func @uneven_phases(%x: tensor<1x6x4xf32>, %w: tensor<6x5x7xf32>) -> tensor<1x5x17xf32> {
  %y = composite.conv_transpose %x, %w {strides = array<i64: 3>, dilations = array<i64: 1>,
      pads = array<i64: 0, 0>, output_padding = array<i64: 1>} : (tensor<1x6x4xf32>, tensor<6x5x7xf32>) -> tensor<1x5x17xf32>
  return %y : tensor<1x5x17xf32>
}

// -----

// CHECK-LABEL: @dynamic_groups
// CHECK-NOT: kiln.conv
// CHECK: kiln.matmul
func.func @dynamic_groups(%x: tensor<1x4x9xf32>, %w: tensor<4x2x?xf32>) -> tensor<1x4x?xf32> {
  %y = composite.conv %x, %w {strides = array<i64: 1>, dilations = array<i64: 1>, pads = array<i64: 0, 0>, groups = 2}
      : (tensor<1x4x9xf32>, tensor<4x2x?xf32>) -> tensor<1x4x?xf32>
  return %y : tensor<1x4x?xf32>
}

// -----

// CHECK-LABEL: @pools
// CHECK: kiln.pool max {{.*}} pads [0, 1]
// CHECK: kiln.reduce min {{.*}} (tensor<1x8x3x2xi64>)
// CHECK: kiln.pool mean {{.*}} pads [1, 1]
// CHECK: kiln.reduce max {{.*}} (tensor<1x8x3x3xf32>)
func.func @pools(%x: tensor<1x8x5xf32>) {
  %y, %at = composite.max_pool %x {window = array<i64: 2>, strides = array<i64: 2>, dilations = array<i64: 1>,
      pads = array<i64: 0, 0>, ceil_mode} : (tensor<1x8x5xf32>) -> (tensor<1x8x3xf32>, tensor<1x8x3xi64>)
  %mean = composite.average_pool %x {window = array<i64: 3>, strides = array<i64: 1>, dilations = array<i64: 1>,
      pads = array<i64: 1, 1>, count_padding} : (tensor<1x8x5xf32>) -> tensor<1x8x5xf32>
  %z:2 = composite.adaptive_max_pool %x {counts = array<i64: 3>} : (tensor<1x8x5xf32>) -> (tensor<1x8x3xf32>, tensor<1x8x3xi64>)
  return
}

// -----

func.func @bad_geometry(%x: tensor<1x2x4xf32>, %w: tensor<2x2x2xf32>) {
  // expected-error @+1 {{strides has an entry that is out of range}}
  %a = composite.conv_transpose %x, %w {strides = array<i64: 0>, dilations = array<i64: 1>,
      pads = array<i64: 0, 0>, output_padding = array<i64: 0>} : (tensor<1x2x4xf32>, tensor<2x2x2xf32>) -> tensor<1x2x?xf32>
  // expected-error @+1 {{pads must have 2 entries}}
  %b = composite.max_pool %x {window = array<i64: 2>, strides = array<i64: 2>, dilations = array<i64: 1>,
      pads = array<i64: 0>} : (tensor<1x2x4xf32>) -> tensor<1x2x2xf32>
  // expected-error @+1 {{each spatial dimension needs a positive count}}
  %c:2 = composite.adaptive_max_pool %x {counts = array<i64: 0>} : (tensor<1x2x4xf32>) -> (tensor<1x2x0xf32>, tensor<1x2x0xi64>)
  return
}
