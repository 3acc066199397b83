// RUN: kiln-opt %s --kiln-check-shapes | FileCheck %s --implicit-check-not=kiln.assert

!v = tensor<?xf32>

// CHECK-LABEL: @each_condition_once
// CHECK: kiln.assert {{.*}} "operands do not broadcast
func.func @each_condition_once(%x: !v, %y: !v) -> !v {
  %0 = kiln.add %x, %y : (!v, !v) -> !v
  %1 = kiln.mul %0, %y : (!v, !v) -> !v
  return %1 : !v
}

// CHECK-LABEL: @equal_names
func.func @equal_names(%x: !v {kiln.dims = ["n"]}, %y: !v {kiln.dims = ["n"]}) -> !v {
  %0 = kiln.add %x, %y : (!v, !v) -> !v
  return %0 : !v
}

// CHECK-LABEL: @moves
// CHECK: kiln.assert {{.*}} "cannot reshape
// CHECK: kiln.assert {{.*}} "the slice needs
// CHECK: arith.ori
// CHECK: kiln.assert {{.*}} "cannot broadcast
func.func @moves(%x: !v) -> (tensor<2x3xf32>, tensor<4xf32>, tensor<5xf32>) {
  %0 = kiln.reshape %x to [2, 3] : !v -> tensor<2x3xf32>
  %1 = kiln.slice %x offsets [1] sizes [4] strides [2] : !v -> tensor<4xf32>
  %2 = kiln.broadcast %x to [5] : !v -> tensor<5xf32>
  return %0, %1, %2 : tensor<2x3xf32>, tensor<4xf32>, tensor<5xf32>
}

// CHECK-LABEL: @window
// CHECK: kiln.assert {{.*}} "the window spans
func.func @window(%x: tensor<1x2x?xf32>) -> tensor<1x2x?xf32> {
  %0 = kiln.pool max %x window [3] strides [1] dilations [1] pads [0, 0] : (tensor<1x2x?xf32>) -> tensor<1x2x?xf32>
  return %0 : tensor<1x2x?xf32>
}

// CHECK-LABEL: @fed_indices
// CHECK: kiln.assert {{.*}} "index {0} is out of range
// CHECK-NEXT: kiln.gather
func.func @fed_indices(%x: tensor<9xf32>, %i: tensor<?xi64>) -> !v {
  %0 = kiln.gather %x, %i axis 0 : (tensor<9xf32>, tensor<?xi64>) -> !v
  return %0 : !v
}

// CHECK-LABEL: @constant_indices_in_range
func.func @constant_indices_in_range(%x: tensor<9xf32>) -> tensor<2xf32> {
  %i = kiln.constant dense<[-9, 8]> : tensor<2xi64>
  %0 = kiln.gather %x, %i axis 0 : (tensor<9xf32>, tensor<2xi64>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}

// Positions that a sort gives are in range, and so are rows that start at them.
// CHECK-LABEL: @indices_known_to_be_in_range
func.func @indices_known_to_be_in_range(%x: tensor<7xf32>, %table: tensor<21xf32>) -> tensor<7xf32> {
  %three = kiln.constant dense<3> : tensor<i64>
  %order = kiln.argsort %x axis 0 first [7] : tensor<7xf32> -> tensor<7xi64>
  %starts = kiln.mul %order, %three : (tensor<7xi64>, tensor<i64>) -> tensor<7xi64>
  %y = kiln.gather %table, %starts axis 0 : (tensor<21xf32>, tensor<7xi64>) -> tensor<7xf32>
  return %y : tensor<7xf32>
}

// CHECK-LABEL: @clamped_on_one_side
// CHECK: kiln.assert {{.*}} "index {0} is out of range
func.func @clamped_on_one_side(%i: tensor<7xi64>, %table: tensor<21xf32>) -> tensor<7xf32> {
  %last = kiln.constant dense<20> : tensor<i64>
  %low = kiln.min %i, %last : (tensor<7xi64>, tensor<i64>) -> tensor<7xi64>
  %y = kiln.gather %table, %low axis 0 : (tensor<21xf32>, tensor<7xi64>) -> tensor<7xf32>
  return %y : tensor<7xf32>
}
