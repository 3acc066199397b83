// RUN: kiln-opt %s --kiln-simplify | FileCheck %s

// CHECK-LABEL: @heads_of_a_slice
// CHECK: %[[X:.*]] = kiln.reshape %arg0 to [%{{.*}}, 6, 4]
// CHECK: kiln.slice %[[X]] offsets [0, 2, 0] sizes [%{{.*}}, 2, 4]
func.func @heads_of_a_slice(%x: tensor<?x24xf32>) -> tensor<?x2x4xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?x24xf32>
  %0 = kiln.slice %x offsets [0, 8] sizes [%n, 8] strides [1, 1] : tensor<?x24xf32> -> tensor<?x8xf32>
  %1 = kiln.reshape %0 to [%n, 2, 4] : tensor<?x8xf32> -> tensor<?x2x4xf32>
  return %1 : tensor<?x2x4xf32>
}

// CHECK-LABEL: @slices_that_stay
// CHECK: kiln.slice %arg0 offsets [0, 6]
// CHECK: kiln.slice %arg0 offsets [0, 8] sizes [3, 8] strides [1, 2]
// CHECK: kiln.slice %arg0 offsets [0, 16]
// CHECK: %[[EXP:.*]] = kiln.exp
// CHECK: kiln.slice %[[EXP]]
func.func @slices_that_stay(%x: tensor<3x24xf32>) -> (tensor<3x2x4xf32>, tensor<3x2x4xf32>, tensor<6x4xf32>, tensor<3x2x4xf32>) {
  // Starts within a head.
  %0 = kiln.slice %x offsets [0, 6] sizes [3, 8] strides [1, 1] : tensor<3x24xf32> -> tensor<3x8xf32>
  %1 = kiln.reshape %0 to [3, 2, 4] : tensor<3x8xf32> -> tensor<3x2x4xf32>
  // Skips elements.
  %2 = kiln.slice %x offsets [0, 8] sizes [3, 8] strides [1, 2] : tensor<3x24xf32> -> tensor<3x8xf32>
  %3 = kiln.reshape %2 to [3, 2, 4] : tensor<3x8xf32> -> tensor<3x2x4xf32>
  // Is merged with the axis before it.
  %4 = kiln.slice %x offsets [0, 16] sizes [3, 8] strides [1, 1] : tensor<3x24xf32> -> tensor<3x8xf32>
  %5 = kiln.reshape %4 to [6, 4] : tensor<3x8xf32> -> tensor<6x4xf32>
  // Is all that is computed.
  %6 = kiln.exp %x : tensor<3x24xf32>
  %7 = kiln.slice %6 offsets [0, 8] sizes [3, 8] strides [1, 1] : tensor<3x24xf32> -> tensor<3x8xf32>
  %8 = kiln.reshape %7 to [3, 2, 4] : tensor<3x8xf32> -> tensor<3x2x4xf32>
  return %1, %3, %5, %8 : tensor<3x2x4xf32>, tensor<3x2x4xf32>, tensor<6x4xf32>, tensor<3x2x4xf32>
}

// CHECK-LABEL: @one_of_three
// CHECK: %[[X:.*]] = kiln.reshape %arg0 to [5, 6, 4]
// CHECK: %[[PART:.*]] = kiln.slice %[[X]] offsets [0, 2, 0] sizes [5, 2, 4]
// CHECK: kiln.transpose %[[PART]] [1, 0, 2]
func.func @one_of_three(%x: tensor<5x3x2x4xf32>) -> tensor<2x5x4xf32> {
  %0 = kiln.transpose %x [1, 2, 0, 3] : (tensor<5x3x2x4xf32>) -> tensor<3x2x5x4xf32>
  %1 = kiln.slice %0 offsets [1, 0, 0, 0] sizes [1, 2, 5, 4] strides [1, 1, 1, 1] : tensor<3x2x5x4xf32> -> tensor<1x2x5x4xf32>
  %2 = kiln.reshape %1 to [2, 5, 4] : tensor<1x2x5x4xf32> -> tensor<2x5x4xf32>
  return %2 : tensor<2x5x4xf32>
}

// CHECK-LABEL: @two_of_three
// CHECK: %[[T:.*]] = kiln.transpose %arg0
// CHECK: kiln.slice %[[T]]
func.func @two_of_three(%x: tensor<5x3x2x4xf32>) -> tensor<4x5x4xf32> {
  %0 = kiln.transpose %x [1, 2, 0, 3] : (tensor<5x3x2x4xf32>) -> tensor<3x2x5x4xf32>
  %1 = kiln.slice %0 offsets [1, 0, 0, 0] sizes [2, 2, 5, 4] strides [1, 1, 1, 1] : tensor<3x2x5x4xf32> -> tensor<2x2x5x4xf32>
  %2 = kiln.reshape %1 to [4, 5, 4] : tensor<2x2x5x4xf32> -> tensor<4x5x4xf32>
  return %2 : tensor<4x5x4xf32>
}

// CHECK-LABEL: @transposed_shuffle
// CHECK: %[[T:.*]] = kiln.transpose %arg0 [0, 2, 1]
// CHECK: %[[Y:.*]] = kiln.reshape %[[T]] to [10, 3]
// CHECK: return %[[Y]]
func.func @transposed_shuffle(%x: tensor<5x3x2xf32>) -> tensor<10x3xf32> {
  %0 = kiln.transpose %x [1, 0, 2] : (tensor<5x3x2xf32>) -> tensor<3x5x2xf32>
  %1 = kiln.reshape %0 to [3, 10] : tensor<3x5x2xf32> -> tensor<3x10xf32>
  %2 = kiln.transpose %1 [1, 0] : (tensor<3x10xf32>) -> tensor<10x3xf32>
  return %2 : tensor<10x3xf32>
}

// CHECK-LABEL: @shuffle_with_two_users
// CHECK: kiln.transpose %arg0 [1, 0, 2]
// CHECK: kiln.transpose %{{.*}} [1, 0]
func.func @shuffle_with_two_users(%x: tensor<5x3x2xf32>) -> (tensor<3x10xf32>, tensor<10x3xf32>) {
  %0 = kiln.transpose %x [1, 0, 2] : (tensor<5x3x2xf32>) -> tensor<3x5x2xf32>
  %1 = kiln.reshape %0 to [3, 10] : tensor<3x5x2xf32> -> tensor<3x10xf32>
  %2 = kiln.transpose %1 [1, 0] : (tensor<3x10xf32>) -> tensor<10x3xf32>
  return %1, %2 : tensor<3x10xf32>, tensor<10x3xf32>
}

// CHECK-LABEL: @shuffle_into_short_rows
// CHECK: kiln.transpose %arg0 [1, 0, 2]
// CHECK: kiln.transpose %{{.*}} [1, 0]
func.func @shuffle_into_short_rows(%x: tensor<2x3x5xf32>) -> tensor<5x6xf32> {
  %0 = kiln.transpose %x [1, 0, 2] : (tensor<2x3x5xf32>) -> tensor<3x2x5xf32>
  %1 = kiln.reshape %0 to [6, 5] : tensor<3x2x5xf32> -> tensor<6x5xf32>
  %2 = kiln.transpose %1 [1, 0] : (tensor<6x5xf32>) -> tensor<5x6xf32>
  return %2 : tensor<5x6xf32>
}

!x = tensor<2x5x2xi32>
!y = tensor<2x5x6xi32>

// CHECK-LABEL: @filters_in_order
// CHECK: kiln.constant dense<{{\[\[\[}}0], [0]], {{\[\[}}2], [0]], {{\[\[}}4], [0]], {{\[\[}}1], [0]], {{\[\[}}3], [0]], {{\[\[}}5], [0]]]>
// CHECK: kiln.constant dense<[10, 12, 14, 11, 13, 15]>
// CHECK: %[[SPLIT:.*]] = kiln.reshape %{{.*}} to [2, 5, 2, 3]
// CHECK: return %[[SPLIT]]
func.func @filters_in_order(%x: !x) -> tensor<2x5x2x3xi32> {
  %w = kiln.constant dense<[[[0], [0]], [[1], [0]], [[2], [0]], [[3], [0]], [[4], [0]], [[5], [0]]]> : tensor<6x2x1xi32>
  %b = kiln.constant dense<[10, 11, 12, 13, 14, 15]> : tensor<6xi32>
  %0 = kiln.conv %x, %w strides [1] dilations [1] pads [0, 0] channels_last : (!x, tensor<6x2x1xi32>) -> !y
  %1 = kiln.add %0, %b : (!y, tensor<6xi32>) -> !y
  %2 = kiln.reshape %1 to [2, 5, 3, 2] : !y -> tensor<2x5x3x2xi32>
  %3 = kiln.transpose %2 [0, 1, 3, 2] : (tensor<2x5x3x2xi32>) -> tensor<2x5x2x3xi32>
  return %3 : tensor<2x5x2x3xi32>
}

// CHECK-LABEL: @filters_in_groups
// CHECK: kiln.transpose %{{.*}} [0, 1, 3, 2]
func.func @filters_in_groups(%x: !x) -> tensor<2x5x2x3xi32> {
  %w = kiln.constant dense<[[[0]], [[1]], [[2]], [[3]], [[4]], [[5]]]> : tensor<6x1x1xi32>
  %0 = kiln.conv %x, %w strides [1] dilations [1] pads [0, 0] groups 2 channels_last : (!x, tensor<6x1x1xi32>) -> !y
  %1 = kiln.reshape %0 to [2, 5, 3, 2] : !y -> tensor<2x5x3x2xi32>
  %2 = kiln.transpose %1 [0, 1, 3, 2] : (tensor<2x5x3x2xi32>) -> tensor<2x5x2x3xi32>
  return %2 : tensor<2x5x2x3xi32>
}
