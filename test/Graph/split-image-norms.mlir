// RUN: kiln-opt %s --kiln-split-image-norms | FileCheck %s
// RUN: kiln-opt %s --kiln-split-image-norms --kiln-simplify --kiln-channels-last --kiln-simplify | FileCheck %s --check-prefix=LAST

!image = tensor<2x6x5x7xf32>
!line = tensor<?x6x7xf32>
!w1 = tensor<6x6x1xf32>
!w2 = tensor<6x6x1x1xf32>

// CHECK-LABEL: @group_norm
// CHECK: %[[X:.*]] = kiln.conv
// CHECK: kiln.reduce mean %{{.*}} axes [3]
// CHECK: kiln.reduce mean %{{.*}} axes [2] : (tensor<2x6x5x1xf32>)
// CHECK: kiln.reduce mean %{{.*}} axes [2] : (tensor<2x3x2xf32>)
// CHECK: %[[D:.*]] = kiln.sub
// CHECK: %[[SQUARE:.*]] = kiln.mul %[[D]], %[[D]]
// CHECK: kiln.reduce mean %[[SQUARE]] axes [3]
// CHECK: kiln.sqrt %{{.*}} : tensor<2x3x1xf32>
// CHECK-NOT: kiln.layer_norm
// LAST-LABEL: @group_norm
// LAST: kiln.conv
// LAST-NOT: kiln.transpose
// LAST: kiln.conv
func.func @group_norm(%x: !image, %w: !w2) -> !image {
  %0 = kiln.conv %x, %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] : (!image, !w2) -> !image
  %1 = kiln.reshape %0 to [2, 3, 70] : !image -> tensor<2x3x70xf32>
  %2 = kiln.layer_norm %1 axes [2] epsilon 0.1 : tensor<2x3x70xf32>
  %3 = kiln.reshape %2 to [2, 6, 5, 7] : tensor<2x3x70xf32> -> !image
  %4 = kiln.conv %3, %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] : (!image, !w2) -> !image
  return %4 : !image
}

// CHECK-LABEL: @scale_for_each_group
// CHECK-NOT: kiln.layer_norm
// CHECK: kiln.constant dense<{{.*}}1.0{{.*}}1.0{{.*}}2.0{{.*}}2.0{{.*}}3.0{{.*}}3.0{{.*}}> : tensor<1x6x1x1xf32>
func.func @scale_for_each_group(%x: tensor<2x3x70xf32>, %w: !w2) -> !image {
  %s = kiln.constant dense<[[1.0], [2.0], [3.0]]> : tensor<3x1xf32>
  %0 = kiln.layer_norm %x axes [2] epsilon 0.1 : tensor<2x3x70xf32>
  %1 = kiln.mul %0, %s : (tensor<2x3x70xf32>, tensor<3x1xf32>) -> tensor<2x3x70xf32>
  %2 = kiln.reshape %1 to [2, 6, 5, 7] : tensor<2x3x70xf32> -> !image
  %3 = kiln.conv %2, %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] : (!image, !w2) -> !image
  return %3 : !image
}

// CHECK-LABEL: @instance_norm
// CHECK-NOT: kiln.layer_norm
// CHECK: kiln.reduce mean %{{.*}} axes [2] : (tensor<?x6x7xf32>)
func.func @instance_norm(%x: !line, %w: !w1) -> !line {
  %0 = kiln.conv %x, %w strides [1] dilations [1] pads [0, 0] : (!line, !w1) -> !line
  %1 = kiln.relu %0 : !line
  %2 = kiln.layer_norm %1 axes [2] epsilon 0.1 : !line
  return %2 : !line
}

// CHECK-LABEL: @norm_of_channels
// CHECK: kiln.layer_norm
func.func @norm_of_channels(%x: !line, %w: !w1) -> tensor<?x7x6xf32> {
  %0 = kiln.conv %x, %w strides [1] dilations [1] pads [0, 0] : (!line, !w1) -> !line
  %1 = kiln.transpose %0 [0, 2, 1] : (!line) -> tensor<?x7x6xf32>
  %2 = kiln.layer_norm %1 axes [2] epsilon 0.1 : tensor<?x7x6xf32>
  return %2 : tensor<?x7x6xf32>
}

// CHECK-LABEL: @groups_cut_a_channel
// CHECK: kiln.layer_norm
func.func @groups_cut_a_channel(%x: !image, %w: !w2) -> tensor<2x5x42xf32> {
  %0 = kiln.conv %x, %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] : (!image, !w2) -> !image
  %1 = kiln.reshape %0 to [2, 5, 42] : !image -> tensor<2x5x42xf32>
  %2 = kiln.layer_norm %1 axes [2] epsilon 0.1 : tensor<2x5x42xf32>
  return %2 : tensor<2x5x42xf32>
}

// CHECK-LABEL: @groups_span_images
// CHECK: kiln.layer_norm
func.func @groups_span_images(%x: !image, %w: !w2) -> tensor<1x3x140xf32> {
  %0 = kiln.conv %x, %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] : (!image, !w2) -> !image
  %1 = kiln.reshape %0 to [1, 3, 140] : !image -> tensor<1x3x140xf32>
  %2 = kiln.layer_norm %1 axes [2] epsilon 0.1 : tensor<1x3x140xf32>
  return %2 : tensor<1x3x140xf32>
}

// CHECK-LABEL: @no_convolution
// CHECK: kiln.layer_norm
func.func @no_convolution(%x: !image) -> !image {
  %0 = kiln.layer_norm %x axes [2, 3] epsilon 0.1 : !image
  return %0 : !image
}
