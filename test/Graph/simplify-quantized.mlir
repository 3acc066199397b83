// RUN: kiln-opt %s --kiln-simplify | FileCheck %s

!s = tensor<f32>
!z = tensor<ui8>
!q = tensor<1x2x5x5xui8>
!x = tensor<1x2x5x5xf32>

// CHECK-LABEL: @pool_between_conversions
// CHECK-NEXT: %[[POOL:.*]] = kiln.pool max %arg0
// CHECK-NEXT: return %[[POOL]]
func.func @pool_between_conversions(%q: !q) -> !q {
  %s = kiln.constant dense<0.3> : !s
  %z = kiln.constant dense<7> : !z
  %0 = kiln.dequantize %q scale %s zero %z : (!q, !s, !z) -> !x
  %1 = kiln.pool max %0 window [3, 3] strides [1, 1] dilations [1, 1] pads [1, 1, 1, 1] : (!x) -> !x
  %2 = kiln.quantize %1 scale %s zero %z to ui8 : (!x, !s, !z) -> !q
  return %2 : !q
}

// A negative scale turns the greatest level into the least value.
// CHECK-LABEL: @negative_scale
// CHECK: kiln.dequantize
// CHECK: kiln.pool
func.func @negative_scale(%q: !q) -> !x {
  %s = kiln.constant dense<-0.3> : !s
  %0 = kiln.dequantize %q scale %s : (!q, !s) -> !x
  %1 = kiln.pool max %0 window [3, 3] strides [1, 1] dilations [1, 1] pads [1, 1, 1, 1] : (!x) -> !x
  return %1 : !x
}

// CHECK-LABEL: @another_zero_point
// CHECK: kiln.dequantize
// CHECK: kiln.relu
// CHECK: kiln.quantize
func.func @another_zero_point(%q: !q) -> !q {
  %s = kiln.constant dense<0.3> : !s
  %z = kiln.constant dense<7> : !z
  %0 = kiln.dequantize %q scale %s : (!q, !s) -> !x
  %1 = kiln.relu %0 : !x
  %2 = kiln.quantize %1 scale %s zero %z to ui8 : (!x, !s, !z) -> !q
  return %2 : !q
}

// CHECK-LABEL: @saturation_rectifies
// CHECK: kiln.quantize %arg0
func.func @saturation_rectifies(%x: !x) -> !q {
  %s = kiln.constant dense<0.3> : !s
  %0 = kiln.relu %x : !x
  %1 = kiln.quantize %0 scale %s to ui8 : (!x, !s) -> !q
  return %1 : !q
}

// CHECK-LABEL: @pad_and_concat
// CHECK: %[[PAD:.*]] = kiln.pad %arg0 {{.*}} value(7 : ui8)
// CHECK: %[[REST:.*]] = kiln.quantize %arg1
// CHECK: kiln.concat %[[PAD]], %[[REST]]
func.func @pad_and_concat(%q: tensor<3xui8>, %x: tensor<2xf32>) -> tensor<6xui8> {
  %s = kiln.constant dense<0.3> : !s
  %z = kiln.constant dense<7> : !z
  %0 = kiln.dequantize %q scale %s zero %z : (tensor<3xui8>, !s, !z) -> tensor<3xf32>
  %1 = kiln.pad %0 low [1] high [0] value(0.0 : f32) : tensor<3xf32> -> tensor<4xf32>
  %2 = kiln.concat %1, %x axis 0 : (tensor<4xf32>, tensor<2xf32>) -> tensor<6xf32>
  %3 = kiln.quantize %2 scale %s zero %z to ui8 : (tensor<6xf32>, !s, !z) -> tensor<6xui8>
  return %3 : tensor<6xui8>
}

// CHECK-LABEL: @table
// CHECK-DAG: %[[ROWS:.*]] = kiln.gather {{.*}} -> tensor<?x2xi8>
// CHECK-DAG: %[[SCALES:.*]] = kiln.gather {{.*}} -> tensor<?x1xf32>
// CHECK: kiln.dequantize %[[ROWS]] scale %[[SCALES]]
func.func @table(%ids: tensor<?xi64>) -> tensor<?x2xf32> {
  %q = kiln.constant dense<[[1, 2], [3, 4]]> : tensor<2x2xi8>
  %s = kiln.constant dense<[[0.5], [2.0]]> : tensor<2x1xf32>
  %0 = kiln.dequantize %q scale %s : (tensor<2x2xi8>, tensor<2x1xf32>) -> tensor<2x2xf32>
  %1 = kiln.gather %0, %ids axis 0 : (tensor<2x2xf32>, tensor<?xi64>) -> tensor<?x2xf32>
  return %1 : tensor<?x2xf32>
}

// CHECK-LABEL: @constants
// CHECK-NEXT: kiln.constant dense<[-3.5{{.*}}, 1.0{{.*}}, 1.24{{0*}}e+02]>
// CHECK-NEXT: return
func.func @constants() -> tensor<3xf32> {
  %x = kiln.constant dense<[-9.0, 1.25, 500.0]> : tensor<3xf32>
  %s = kiln.constant dense<0.5> : !s
  %z = kiln.constant dense<7> : !z
  %0 = kiln.quantize %x scale %s zero %z to ui8 : (tensor<3xf32>, !s, !z) -> tensor<3xui8>
  %1 = kiln.dequantize %0 scale %s zero %z : (tensor<3xui8>, !s, !z) -> tensor<3xf32>
  return %1 : tensor<3xf32>
}
