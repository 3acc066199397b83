// RUN: kiln-opt %s --kiln-merge-projections | FileCheck %s

!x = tensor<3x1xf32>
!w = tensor<1x4xf32>
!y = tensor<3x4xf32>
!heads = tensor<3x2x2xf32>

// CHECK-LABEL: @one_bias
// CHECK: %[[W:.*]] = kiln.constant dense<{{.*}}1.0{{.*}}4.0{{.*}}5.0{{.*}}8.0{{.*}}> : tensor<1x8xf32>
// CHECK: %[[Y:.*]] = kiln.matmul %arg0, %[[W]]
// CHECK: %[[B:.*]] = kiln.constant dense<[-0.0{{.*}}9.0{{.*}}]> : tensor<8xf32>
// CHECK: %[[SUM:.*]] = kiln.add %[[Y]], %[[B]]
// CHECK-NOT: kiln.matmul
// CHECK: kiln.slice %[[SUM]] offsets [0, 0] sizes [3, 4]
// CHECK-NOT: kiln.matmul
// CHECK: kiln.slice %[[SUM]] offsets [0, 4] sizes [3, 4]
func.func @one_bias(%x: !x) -> !heads {
  %a = kiln.constant dense<[[1.0, 2.0, 3.0, 4.0]]> : !w
  %0 = kiln.matmul %x, %a : (!x, !w) -> !y
  %1 = kiln.reshape %0 to [3, 2, 2] : !y -> !heads
  %b = kiln.constant dense<[[5.0, 6.0, 7.0, 8.0]]> : !w
  %bias = kiln.constant dense<9.0> : tensor<4xf32>
  %2 = kiln.matmul %x, %b : (!x, !w) -> !y
  %3 = kiln.add %bias, %2 : (tensor<4xf32>, !y) -> !y
  %4 = kiln.reshape %3 to [3, 2, 2] : !y -> !heads
  %5 = kiln.concat %1, %4 axis 0 : (!heads, !heads) -> tensor<6x2x2xf32>
  %6 = kiln.slice %5 offsets [1, 0, 0] sizes [3, 2, 2] strides [1, 1, 1] : tensor<6x2x2xf32> -> !heads
  return %6 : !heads
}

// The product is an epilogue of one of the two.
// CHECK-LABEL: @gate_and_up
// CHECK-COUNT-2: kiln.matmul
func.func @gate_and_up(%x: !x) -> !y {
  %a = kiln.constant dense<1.0> : !w
  %b = kiln.constant dense<2.0> : !w
  %0 = kiln.matmul %x, %a : (!x, !w) -> !y
  %1 = kiln.matmul %x, %b : (!x, !w) -> !y
  %2 = kiln.mul %0, %1 : (!y, !y) -> !y
  return %2 : !y
}

// CHECK-LABEL: @shared_weight
// CHECK-COUNT-2: kiln.matmul
func.func @shared_weight(%x: !x) -> (!heads, !w) {
  %a = kiln.constant dense<1.0> : !w
  %b = kiln.constant dense<2.0> : !w
  %0 = kiln.matmul %x, %a : (!x, !w) -> !y
  %1 = kiln.reshape %0 to [3, 2, 2] : !y -> !heads
  %2 = kiln.matmul %x, %b : (!x, !w) -> !y
  %3 = kiln.reshape %2 to [3, 2, 2] : !y -> !heads
  %4 = kiln.mul %1, %3 : (!heads, !heads) -> !heads
  return %4, %b : !heads, !w
}

// CHECK-LABEL: @attention_between
// CHECK-COUNT-2: kiln.matmul
func.func @attention_between(%x: !x) -> !heads {
  %a = kiln.constant dense<1.0> : !w
  %b = kiln.constant dense<2.0> : !w
  %0 = kiln.matmul %x, %a : (!x, !w) -> !y
  %1 = kiln.reshape %0 to [3, 2, 2] : !y -> !heads
  %2 = kiln.softmax %1 axis 2 : !heads
  %3 = kiln.matmul %x, %b : (!x, !w) -> !y
  %4 = kiln.reshape %3 to [3, 2, 2] : !y -> !heads
  %5 = kiln.mul %2, %4 : (!heads, !heads) -> !heads
  return %5 : !heads
}

// A result of the model is a buffer of its own, so its slice would be copied.
// CHECK-LABEL: @returned
// CHECK-COUNT-2: kiln.matmul
func.func @returned(%x: !x) -> (!heads, !heads) {
  %a = kiln.constant dense<1.0> : !w
  %b = kiln.constant dense<2.0> : !w
  %0 = kiln.matmul %x, %a : (!x, !w) -> !y
  %1 = kiln.reshape %0 to [3, 2, 2] : !y -> !heads
  %2 = kiln.matmul %x, %b : (!x, !w) -> !y
  %3 = kiln.reshape %2 to [3, 2, 2] : !y -> !heads
  return %1, %3 : !heads, !heads
}

// CHECK-LABEL: @quantized
// CHECK-DAG: %[[LEVELS:.*]] = kiln.constant {{.*}} : tensor<1x8xi8>
// CHECK-DAG: %[[SCALES:.*]] = kiln.constant dense<{{\[\[}}2.0{{.*}}3.0{{.*}}> : tensor<1x8xf32>
// CHECK: kiln.dequantize %[[LEVELS]] scale %[[SCALES]]
// CHECK: kiln.matmul {{.*}} -> tensor<3x8xf32>
// Unsigned levels cannot be stored with signed ones.
// CHECK: kiln.matmul {{.*}} -> tensor<3x4xf32>
func.func @quantized(%x: !x) -> !heads {
  %a = kiln.constant dense<[[1, 2, 3, 4]]> : tensor<1x4xi8>
  %b = kiln.constant dense<[[5, 6, 7, 8]]> : tensor<1x4xi8>
  %c = kiln.constant dense<[[5, 6, 7, 200]]> : tensor<1x4xui8>
  %two = kiln.constant dense<2.0> : tensor<f32>
  %three = kiln.constant dense<3.0> : tensor<f32>
  %wa = kiln.dequantize %a scale %two : (tensor<1x4xi8>, tensor<f32>) -> !w
  %wb = kiln.dequantize %b scale %three : (tensor<1x4xi8>, tensor<f32>) -> !w
  %wc = kiln.dequantize %c scale %three : (tensor<1x4xui8>, tensor<f32>) -> !w
  %0 = kiln.matmul %x, %wa : (!x, !w) -> !y
  %1 = kiln.reshape %0 to [3, 2, 2] : !y -> !heads
  %2 = kiln.matmul %x, %wb : (!x, !w) -> !y
  %3 = kiln.reshape %2 to [3, 2, 2] : !y -> !heads
  %4 = kiln.matmul %x, %wc : (!x, !w) -> !y
  %5 = kiln.reshape %4 to [3, 2, 2] : !y -> !heads
  %6 = kiln.add %1, %3 : (!heads, !heads) -> !heads
  %7 = kiln.add %6, %5 : (!heads, !heads) -> !heads
  return %7 : !heads
}

// CHECK-LABEL: @sequences_of_one_token
// CHECK: kiln.matmul {{.*}} -> tensor<3x8xf32>
// CHECK-NOT: kiln.matmul
func.func @sequences_of_one_token(%x: !x) -> (tensor<3x2x1x2xf32>, !heads) {
  %a = kiln.constant dense<[[1.0, 2.0, 3.0, 4.0]]> : !w
  %0 = kiln.matmul %x, %a : (!x, !w) -> !y
  %1 = kiln.reshape %0 to [3, 2, 1, 2] : !y -> tensor<3x2x1x2xf32>
  %b = kiln.constant dense<[[5.0, 6.0, 7.0, 8.0]]> : !w
  %2 = kiln.matmul %x, %b : (!x, !w) -> !y
  %3 = kiln.reshape %2 to [3, 2, 2] : !y -> !heads
  %4 = kiln.neg %1 : tensor<3x2x1x2xf32>
  %5 = kiln.neg %3 : !heads
  return %4, %5 : tensor<3x2x1x2xf32>, !heads
}
