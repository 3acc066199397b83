// RUN: kiln-opt %s --kiln-normalize --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT:   func.func private
// CHECK-LABEL: func @named_op
// CHECK:         kiln.constant dense<2.000000e+00>
// CHECK:         kiln.assert {{.*}}operands give one loop the sizes
// CHECK:         linalg.generic
func.func private @product(%a: tensor<?xf32>, %b: tensor<3xf32>) -> tensor<3xf32> {
  %empty = tensor.empty() : tensor<3xf32>
  %0 = linalg.mul ins(%a, %b : tensor<?xf32>, tensor<3xf32>) outs(%empty : tensor<3xf32>) -> tensor<3xf32>
  return %0 : tensor<3xf32>
}
func.func @named_op(%x: tensor<?xf32>) -> tensor<3xf32> {
  %two = arith.constant dense<2.0> : tensor<3xf32>
  %0 = call @product(%x, %two) : (tensor<?xf32>, tensor<3xf32>) -> tensor<3xf32>
  return %0 : tensor<3xf32>
}

// -----

// CHECK-LABEL: func @provably_equal
// CHECK-NOT:     kiln.assert
// CHECK:         linalg.fill
// CHECK-NOT:     kiln.assert
// CHECK:         linalg.generic
func.func @provably_equal(%x: tensor<?xf32> {kiln.dims = ["n"]}, %y: tensor<?xf32> {kiln.dims = ["n"]}) -> tensor<f32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<f32>
  %init = linalg.fill ins(%zero : f32) outs(%empty : tensor<f32>) -> tensor<f32>
  %0 = linalg.dot ins(%x, %y : tensor<?xf32>, tensor<?xf32>) outs(%init : tensor<f32>) -> tensor<f32>
  return %0 : tensor<f32>
}

// -----

// CHECK-LABEL: func @window
// CHECK:         kiln.assert {{.*}}the loops need {0} elements
func.func @window(%x: tensor<?xf32>, %w: tensor<3xf32>, %init: tensor<5xf32>) -> tensor<5xf32> {
  %0 = linalg.conv_1d ins(%x, %w : tensor<?xf32>, tensor<3xf32>) outs(%init : tensor<5xf32>) -> tensor<5xf32>
  return %0 : tensor<5xf32>
}

// -----

// CHECK-LABEL: func @rank_reducing_slice
// CHECK:         kiln.slice {{.*}} offsets [2, 1] sizes [1, 3] strides [1, 2]
// CHECK:         kiln.reshape {{.*}} to [3]
func.func @rank_reducing_slice(%x: tensor<4x7xf32>) -> tensor<3xf32> {
  %0 = tensor.extract_slice %x[2, 1] [1, 3] [1, 2] : tensor<4x7xf32> to tensor<3xf32>
  return %0 : tensor<3xf32>
}

// -----

// expected-error @+1 {{@scalar takes or returns 'f32'; use ranked tensors}}
func.func @scalar(%x: f32) -> f32 {
  return %x : f32
}

// -----

// expected-error @+1 {{@endless calls itself}}
func.func @endless(%x: tensor<3xf32>) -> tensor<3xf32> {
  %0 = call @endless(%x) : (tensor<3xf32>) -> tensor<3xf32>
  return %0 : tensor<3xf32>
}

// -----

func.func @unsupported(%x: tensor<3xf32>, %y: tensor<5xf32>) -> tensor<5xf32> {
  // expected-error @+1 {{'arith.addf' is not supported on tensors}}
  %0 = arith.addf %x, %x : tensor<3xf32>
  // expected-error @+1 {{'tensor.insert_slice' is not supported}}
  %1 = tensor.insert_slice %0 into %y[1] [3] [1] : tensor<3xf32> into tensor<5xf32>
  return %1 : tensor<5xf32>
}

// -----

func.func @narrow(%x: tensor<3xf32>) -> tensor<3xf32> {
  // expected-error @+1 {{'tensor.empty' gives 'tensor<3xi4>', which is not supported}}
  %0 = tensor.empty() : tensor<3xi4>
  return %x : tensor<3xf32>
}

// -----

// CHECK-LABEL: func @affine_index
// CHECK-NOT:     affine.apply
// CHECK:         arith.muli
func.func @affine_index(%x: tensor<3xi64>) -> tensor<3xi64> {
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      outs(%x : tensor<3xi64>) {
  ^bb0(%unused: i64):
    %i = linalg.index 0 : index
    %j = affine.apply affine_map<(i) -> (i * 5)>(%i)
    %value = arith.index_cast %j : index to i64
    linalg.yield %value : i64
  } -> tensor<3xi64>
  return %0 : tensor<3xi64>
}

// -----

func.func @carries_a_float(%x: tensor<2xf32>, %c: tensor<i1>) -> tensor<2xf32> {
  %holds = tensor.extract %c[] : tensor<i1>
  %one = arith.constant 1.0 : f32
  // expected-error @+1 {{'scf.if' can only carry tensors and index values}}
  %scale = scf.if %holds -> f32 {
    scf.yield %one : f32
  } else {
    scf.yield %one : f32
  }
  return %x : tensor<2xf32>
}
