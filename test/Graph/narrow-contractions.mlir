// RUN: kiln-opt %s --split-input-file --kiln-narrow-contractions | FileCheck %s

!s = tensor<f32>
!z = tensor<ui8>
!q = tensor<?x3xui8>
!x = tensor<?x3xf32>
!levels = tensor<3x2xi8>
!w = tensor<3x2xf32>
!row = tensor<2xf32>
!y = tensor<?x2xf32>

// The bias and the zero point's correction are one sum of integers.
// CHECK-LABEL: @requantized
// CHECK-DAG: %[[FACTOR:.*]] = kiln.constant dense<[5.0{{0*}}e-01, 1.0{{.*}}]>
// CHECK-DAG: %[[OFFSET:.*]] = kiln.constant dense<[-82, -124]>
// CHECK-DAG: %[[SUMS:.*]] = kiln.quantized_matmul %arg0
// CHECK: kiln.add %[[SUMS]], %[[OFFSET]]
// CHECK: %[[REAL:.*]] = kiln.mul %{{.*}}, %[[FACTOR]]
// CHECK: %[[ONE:.*]] = kiln.constant dense<1.0{{0*}}e+00>
// CHECK: kiln.quantize %[[REAL]] scale %[[ONE]]
func.func @requantized(%q: !q) -> tensor<?x2xui8> {
  %s = kiln.constant dense<0.5> : !s
  %z = kiln.constant dense<10> : !z
  %levels = kiln.constant dense<[[1, 2], [3, 4], [5, 6]]> : !levels
  %scales = kiln.constant dense<[0.5, 1.0]> : !row
  %bias = kiln.constant dense<[2.0, -2.0]> : !row
  %x = kiln.dequantize %q scale %s zero %z : (!q, !s, !z) -> !x
  %w = kiln.dequantize %levels scale %scales : (!levels, !row) -> !w
  %0 = kiln.matmul %x, %w : (!x, !w) -> !y
  %1 = kiln.add %0, %bias : (!y, !row) -> !y
  %2 = kiln.quantize %1 scale %s zero %z to ui8 : (!y, !s, !z) -> tensor<?x2xui8>
  return %2 : tensor<?x2xui8>
}

// CHECK-LABEL: @padded_with_the_zero_point
// CHECK: kiln.constant dense<{{.*}}-200, 55{{.*}}> : tensor<1x1x2xi16>
// CHECK: kiln.quantized_conv %arg0, {{.*}} border 10
func.func @padded_with_the_zero_point(%q: tensor<1x1x4xui8>) -> tensor<1x1x5xf32> {
  %s = kiln.constant dense<0.5> : !s
  %z = kiln.constant dense<10> : !z
  %levels = kiln.constant dense<[[[0, 255]]]> : tensor<1x1x2xui8>
  %middle = kiln.constant dense<200> : !z
  %x = kiln.dequantize %q scale %s zero %z : (tensor<1x1x4xui8>, !s, !z) -> tensor<1x1x4xf32>
  %w = kiln.dequantize %levels scale %s zero %middle : (tensor<1x1x2xui8>, !s, !z) -> tensor<1x1x2xf32>
  %0 = kiln.conv %x, %w strides [1] dilations [1] pads [1, 1] : (tensor<1x1x4xf32>, tensor<1x1x2xf32>) -> tensor<1x1x5xf32>
  return %0 : tensor<1x1x5xf32>
}

// Unless the weight allows more, the input only makes room for the integers.
// CHECK-LABEL: @float_input
// CHECK: %[[ROOM:.*]] = kiln.constant dense<1.52587891E-5>
// CHECK: %[[X:.*]] = kiln.mul %arg0, %[[ROOM]]
// CHECK: kiln.quantized_matmul %[[X]], {{.*}} (tensor<?x3xf32>, tensor<3x2xi8>)
func.func @float_input(%x: !x) -> !y {
  %levels = kiln.constant dense<[[1, 2], [3, 4], [5, 6]]> : !levels
  %s = kiln.constant dense<0.5> : !s
  %w = kiln.dequantize %levels scale %s : (!levels, !s) -> !w
  %0 = kiln.matmul %x, %w : (!x, !w) -> !y
  return %0 : !y
}

// CHECK-LABEL: @fp8_weights_alone
// CHECK-NOT: kiln.quantize
// CHECK: kiln.matmul %arg0
func.func @fp8_weights_alone(%x: !x) -> !y {
  %levels = kiln.constant dense<1.5> : tensor<3x2xf8E4M3FN>
  %s = kiln.constant dense<0.5> : !s
  %w = kiln.dequantize %levels scale %s : (tensor<3x2xf8E4M3FN>, !s) -> !w
  %0 = kiln.matmul %x, %w : (!x, !w) -> !y
  return %0 : !y
}

// CHECK-LABEL: @rounded_input
// CHECK: kiln.reduce max {{.*}} axes [1]
// CHECK: %[[X:.*]] = kiln.quantize %arg0 {{.*}} to i16
// CHECK: kiln.quantized_matmul %[[X]]
func.func @rounded_input(%x: !x) -> !y {
  %levels = kiln.constant dense<[[1, 2], [3, 4], [5, 6]]> : !levels
  %s = kiln.constant dense<0.5> : !s
  %w = kiln.dequantize %levels scale %s {kiln.activations = "i16"} : (!levels, !s) -> !w
  %0 = kiln.matmul %x, %w : (!x, !w) -> !y
  return %0 : !y
}

// CHECK-LABEL: @ragged_group
// CHECK: kiln.pad %arg0 low [0, 0] high [0, 5]
// CHECK: kiln.grouped_matmul {{.*}} (tensor<?x1x8xi8>, tensor<?x1x1xf32>, tensor<1x8x2xi8>, tensor<1x1x2xf32>)
func.func @ragged_group(%x: !x) -> !y {
  %levels = kiln.constant dense<[[1, 2], [3, 4], [5, 6]]> : !levels
  %s = kiln.constant dense<[[0.5, 2.0]]> : tensor<1x2xf32>
  %w = kiln.dequantize_groups %levels scale %s axis 0 size 32 {kiln.activations = "i8_groups"}
      : (!levels, tensor<1x2xf32>) -> !w
  %0 = kiln.matmul %x, %w : (!x, !w) -> !y
  return %0 : !y
}

// A scale for each term cannot be taken out of the sum.
// CHECK-LABEL: @scales_along_the_depth
// CHECK-NEXT: kiln.constant {{.*}} : tensor<3x2xf32>
// CHECK-NEXT: kiln.matmul
func.func @scales_along_the_depth(%x: !x) -> !y {
  %levels = kiln.constant dense<[[1, 2], [3, 4], [5, 6]]> : !levels
  %s = kiln.constant dense<[[0.5], [1.0], [2.0]]> : tensor<3x1xf32>
  %w = kiln.dequantize %levels scale %s : (!levels, tensor<3x1xf32>) -> !w
  %0 = kiln.matmul %x, %w : (!x, !w) -> !y
  return %0 : !y
}

// -----

// CHECK-LABEL: @floats_on_a_gpu
// CHECK: %[[X:.*]] = kiln.cast %arg0 to f16
// CHECK: kiln.quantized_matmul %[[X]]
module attributes {kiln.target = "sm_80", kiln.precision = "f16"} {
  func.func @floats_on_a_gpu(%x: tensor<?x2xf32>) -> tensor<?x1xf32> {
    %levels = kiln.constant dense<[[1], [3]]> : tensor<2x1xi8>
    %s = kiln.constant dense<0.5> : tensor<f32>
    %w = kiln.dequantize %levels scale %s : (tensor<2x1xi8>, tensor<f32>) -> tensor<2x1xf32>
    %0 = kiln.matmul %x, %w : (tensor<?x2xf32>, tensor<2x1xf32>) -> tensor<?x1xf32>
    return %0 : tensor<?x1xf32>
  }
}

// -----

!one = tensor<i32>
!a = tensor<4x3xui8>
!b = tensor<3x2xi8>
!wideA = tensor<4x3xi32>
!wideB = tensor<3x2xi32>
!y = tensor<4x2xi32>

// CHECK-LABEL: @two_inputs
// CHECK: kiln.quantized_matmul %arg0, %arg1
// CHECK: kiln.reduce sum {{.*}} -> tensor<1x2xi32>
// CHECK: kiln.reduce sum {{.*}} -> tensor<4x1xi32>
func.func @two_inputs(%a: !a, %b: !b, %x: tensor<4x1xui8>, %y: tensor<2xi8>) -> !y {
  %one = kiln.constant dense<1> : !one
  %0 = kiln.dequantize %a scale %one zero %x : (!a, !one, tensor<4x1xui8>) -> !wideA
  %1 = kiln.dequantize %b scale %one zero %y : (!b, !one, tensor<2xi8>) -> !wideB
  %2 = kiln.matmul %0, %1 : (!wideA, !wideB) -> !y
  return %2 : !y
}

// CHECK-LABEL: @zero_point_along_k
// CHECK-NOT: kiln.quantized_matmul
func.func @zero_point_along_k(%a: !a, %b: !b, %x: tensor<3xui8>) -> !y {
  %one = kiln.constant dense<1> : !one
  %0 = kiln.dequantize %a scale %one zero %x : (!a, !one, tensor<3xui8>) -> !wideA
  %1 = kiln.dequantize %b scale %one : (!b, !one) -> !wideB
  %2 = kiln.matmul %0, %1 : (!wideA, !wideB) -> !y
  return %2 : !y
}
