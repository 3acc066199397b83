// RUN: kiln-opt %s --kiln-decompose --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @nearest
// CHECK: kiln.gather {{.*}} axis 3 {{.*}} -> tensor<1x3x4x10xi8>
// CHECK: kiln.gather {{.*}} axis 2 {{.*}} -> tensor<1x3x8x10xi8>
func.func @nearest(%x: tensor<1x3x4x5xi8>) -> tensor<1x3x8x10xi8> {
  %h = arith.constant 8 : index
  %w = arith.constant 10 : index
  %two = kiln.constant dense<2.0> : tensor<f64>
  %y = composite.resize %x to [%h, %w] scales [%two, %two] {mode = "nearest"}
      : (tensor<1x3x4x5xi8>, index, index, tensor<f64>, tensor<f64>) -> tensor<1x3x8x10xi8>
  return %y : tensor<1x3x8x10xi8>
}

// -----

// The filter widens fourfold, and the axis that keeps its size is left alone.
// CHECK-LABEL: @antialiased
// CHECK: kiln.gather {{.*}} -> tensor<1x3x4x5x8xf32>
// CHECK: kiln.reduce sum {{.*}} axes [4]
// CHECK-NOT: kiln.gather
func.func @antialiased(%x: tensor<1x3x4x20xf32>) -> tensor<1x3x4x5xf32> {
  %h = arith.constant 4 : index
  %w = arith.constant 5 : index
  %y = composite.resize %x to [%h, %w] {mode = "linear", antialias} : (tensor<1x3x4x20xf32>, index, index) -> tensor<1x3x4x5xf32>
  return %y : tensor<1x3x4x5xf32>
}

// -----

// CHECK-LABEL: @warp
// CHECK-COUNT-4: kiln.gather {{.*}} (tensor<64x3xf32>, tensor<1x?x?xi64>)
// CHECK-NOT: kiln.gather
func.func @warp(%x: tensor<1x3x8x8xf32>, %theta: tensor<1x2x3xf32>, %like: tensor<?xf32>) -> tensor<1x3x?x?xf32> {
  %zero = arith.constant 0 : index
  %n = tensor.dim %like, %zero : tensor<?xf32>
  %grid = composite.affine_grid %theta, %n, %n : (tensor<1x2x3xf32>, index, index) -> tensor<1x?x?x2xf32>
  %y = composite.grid_sample %x, %grid {mode = "linear", padding = "border", like_pytorch}
      : (tensor<1x3x8x8xf32>, tensor<1x?x?x2xf32>) -> tensor<1x3x?x?xf32>
  return %y : tensor<1x3x?x?xf32>
}

// -----

func.func @bad_operands(%x: tensor<1x1x4xi32>, %y: tensor<1x2x3xf32>) {
  %n = arith.constant 8 : index
  // expected-error @+1 {{only floats and uint8 can be blended}}
  %a = composite.resize %x to [%n] {mode = "linear"} : (tensor<1x1x4xi32>, index) -> tensor<1x1x8xi32>
  // expected-error @+1 {{each spatial dimension needs a size}}
  %b = composite.resize %x to [%n, %n] {mode = "nearest"} : (tensor<1x1x4xi32>, index, index) -> tensor<1x8x8xi32>
  // expected-error @+1 {{the grid has 3 coordinates for 1 spatial dimensions}}
  %c = composite.grid_sample %y, %y {mode = "linear", padding = "zeros"} : (tensor<1x2x3xf32>, tensor<1x2x3xf32>) -> tensor<1x2x2xf32>
  // expected-error @+1 {{a grid has 2 or 3 dimensions}}
  %d = composite.affine_grid %y, %n : (tensor<1x2x3xf32>, index) -> tensor<1x8x1xf32>
  return
}
