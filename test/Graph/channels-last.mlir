// RUN: kiln-opt %s --kiln-channels-last | FileCheck %s --implicit-check-not=kiln.transpose

!first = tensor<?x4x7xf32>
!last = tensor<?x7x4xf32>
!w = tensor<4x4x1xf32>

// CHECK-LABEL: @residual_block
// CHECK: %[[X:.*]] = kiln.transpose %arg0 [0, 2, 1]
// CHECK: kiln.conv %[[X]], %arg1 {{.*}} channels_last
// CHECK: kiln.constant {{.*}} : tensor<1x1x4xf32>
// CHECK: kiln.add %{{.*}}, %[[X]]
// CHECK: kiln.pool max {{.*}} channels_last
// CHECK: %[[Y:.*]] = kiln.relu
// CHECK: kiln.transpose %[[Y]] [0, 2, 1]
func.func @residual_block(%x: !first, %w: !w) -> !first {
  %b = kiln.constant dense<[[1.0], [2.0], [3.0], [4.0]]> : tensor<4x1xf32>
  %0 = kiln.conv %x, %w strides [1] dilations [1] pads [0, 0] : (!first, !w) -> !first
  %1 = kiln.add %0, %b : (!first, tensor<4x1xf32>) -> !first
  %2 = kiln.add %1, %x : (!first, !first) -> !first
  %3 = kiln.pool max %2 window [3] strides [1] dilations [1] pads [1, 1] : (!first) -> !first
  %4 = kiln.relu %3 : !first
  return %4 : !first
}

// CHECK-LABEL: @ops_with_axes
// CHECK: kiln.pad {{.*}} low [0, 2, 1] high [0, 0, 0]
// CHECK: kiln.slice {{.*}} offsets [0, 8, 1] sizes [%arg3, 7, 2] strides [1, -1, 2]
// CHECK: kiln.concat {{.*}} axis 2
// CHECK: kiln.gather {{.*}} axis 1
// CHECK: kiln.softmax {{.*}} axis 2
// CHECK: kiln.layer_norm {{.*}} axes [1]
// CHECK: kiln.reduce sum {{.*}} axes [0, 1]
// CHECK: kiln.broadcast {{.*}} to [%arg3, 7, 4]
func.func @ops_with_axes(%x: !last, %w: !w, %i: tensor<7xi64>, %n: index) -> !last {
  %t = kiln.transpose %x [0, 2, 1] : (!last) -> !first
  %0 = kiln.conv %t, %w strides [1] dilations [1] pads [0, 0] : (!first, !w) -> !first
  %1 = kiln.pad %0 low [0, 1, 2] high [0, 0, 0] value(1.0 : f32) : !first -> tensor<?x5x9xf32>
  %2 = kiln.slice %1 offsets [0, 1, 8] sizes [%n, 2, 7] strides [1, 2, -1] : tensor<?x5x9xf32> -> tensor<?x2x7xf32>
  %3 = kiln.concat %2, %2 axis 1 : (tensor<?x2x7xf32>, tensor<?x2x7xf32>) -> !first
  %4 = kiln.gather %3, %i axis 2 : (!first, tensor<7xi64>) -> !first
  %5 = kiln.softmax %4 axis 1 : !first
  %6 = kiln.layer_norm %5 axes [2] epsilon 1.0 : !first
  %7 = kiln.reduce sum %6 axes [0, 2] : (!first) -> tensor<1x4x1xf32>
  %8 = kiln.broadcast %7 to [%n, 4, 7] : tensor<1x4x1xf32> -> !first
  %9 = kiln.transpose %8 [0, 2, 1] : (!first) -> !last
  return %9 : !last
}

// Moving the concat would transpose two more inputs and a larger result.
// CHECK-LABEL: @cheaper_to_stay
// CHECK: kiln.transpose %arg0
// CHECK: %[[CONV:.*]] = kiln.conv
// CHECK: %[[BACK:.*]] = kiln.transpose %[[CONV]]
// CHECK: kiln.concat %[[BACK]], %arg2, %arg3 axis 1
func.func @cheaper_to_stay(%x: !first, %w: !w, %y: !first, %z: !first) -> tensor<?x12x7xf32> {
  %0 = kiln.conv %x, %w strides [1] dilations [1] pads [0, 0] : (!first, !w) -> !first
  %1 = kiln.concat %0, %y, %z axis 1 : (!first, !first, !first) -> tensor<?x12x7xf32>
  return %1 : tensor<?x12x7xf32>
}

// CHECK-LABEL: @no_convolution
// CHECK-NEXT: kiln.transpose %arg0
// CHECK-NEXT: kiln.exp %{{.*}} : tensor<?x4x7xf32>
// CHECK-NEXT: kiln.transpose
func.func @no_convolution(%x: !last) -> !last {
  %0 = kiln.transpose %x [0, 2, 1] : (!last) -> !first
  %1 = kiln.exp %0 : !first
  %2 = kiln.transpose %1 [0, 2, 1] : (!first) -> !last
  return %2 : !last
}

// The shuffle's own copy can give either layout, so the slice follows its user.
// CHECK-LABEL: @after_a_shuffle
// CHECK: kiln.transpose %arg0
// CHECK: kiln.transpose
// CHECK: kiln.slice {{.*}} sizes [1, 7, 4]
func.func @after_a_shuffle(%x: tensor<1x4x2x5xf32>, %w: !w) -> tensor<1x7x4xf32> {
  %0 = kiln.transpose %x [0, 1, 3, 2] : (tensor<1x4x2x5xf32>) -> tensor<1x4x5x2xf32>
  %1 = kiln.reshape %0 to [1, 4, 10] : tensor<1x4x5x2xf32> -> tensor<1x4x10xf32>
  %2 = kiln.slice %1 offsets [0, 0, 1] sizes [1, 4, 7] strides [1, 1, 1] : tensor<1x4x10xf32> -> tensor<1x4x7xf32>
  %3 = kiln.conv %2, %w strides [1] dilations [1] pads [0, 0] : (tensor<1x4x7xf32>, !w) -> tensor<1x4x7xf32>
  %4 = kiln.transpose %3 [0, 2, 1] : (tensor<1x4x7xf32>) -> tensor<1x7x4xf32>
  return %4 : tensor<1x7x4xf32>
}
