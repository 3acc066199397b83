// RUN: kiln-opt %s --kiln-simplify | FileCheck %s

!image = tensor<1x2x3xf32>
!padded = tensor<1x2x6xf32>
!w = tensor<2x2x1xf32>
!c = tensor<2xf32>

// CHECK-LABEL: @pads
// CHECK-NEXT: kiln.conv %arg0, %arg1 {{.*}} pads [2, 2]
// CHECK-NEXT: kiln.pool mean %arg0 {{.*}} pads [1, 2]
func.func @pads(%x: !image, %w: !w) -> (tensor<1x2x7xf32>, !padded) {
  %p = kiln.pad %x low [0, 0, 1] high [0, 0, 2] value(0.0 : f32) : !image -> !padded
  %0 = kiln.conv %p, %w strides [1] dilations [1] pads [1, 0] : (!padded, !w) -> tensor<1x2x7xf32>
  %1 = kiln.pool mean %p window [1] strides [1] dilations [1] pads [0, 0] : (!padded) -> !padded
  return %0, %1 : tensor<1x2x7xf32>, !padded
}

// CHECK-LABEL: @pads_that_stay
// CHECK: %[[ZEROS:.*]] = kiln.pad %arg0
// CHECK: kiln.pool max %[[ZEROS]]
// CHECK: %[[BATCH:.*]] = kiln.pad %arg0
// CHECK: kiln.conv %[[BATCH]]
func.func @pads_that_stay(%x: !image, %w: !w) -> (!padded, tensor<2x2x3xf32>) {
  %p = kiln.pad %x low [0, 0, 1] high [0, 0, 2] value(0.0 : f32) : !image -> !padded
  %0 = kiln.pool max %p window [1] strides [1] dilations [1] pads [0, 0] : (!padded) -> !padded
  %q = kiln.pad %x low [1, 0, 0] high [0, 0, 0] value(0.0 : f32) : !image -> tensor<2x2x3xf32>
  %1 = kiln.conv %q, %w strides [1] dilations [1] pads [0, 0] : (tensor<2x2x3xf32>, !w) -> tensor<2x2x3xf32>
  return %0, %1 : !padded, tensor<2x2x3xf32>
}

// CHECK-LABEL: @batch_norm_with_shared_weight
// CHECK-DAG: %[[OLD:.*]] = kiln.constant dense<{{.*}}1.0{{.*}}2.0{{.*}}3.0{{.*}}4.0{{.*}}> : tensor<2x2x1xf32>
// CHECK-DAG: %[[NEW:.*]] = kiln.constant dense<{{.*}}2.0{{.*}}4.0{{.*}}9.0{{.*}}1.2{{.*}}> : tensor<2x2x1xf32>
// CHECK-DAG: %[[BIAS:.*]] = kiln.constant dense<{{.*}}-2.0{{.*}}-9.0{{.*}}> : tensor<2x1xf32>
// CHECK-DAG: %[[CONV:.*]] = kiln.conv %arg0, %[[NEW]]
// CHECK: kiln.add %[[CONV]], %[[BIAS]]
// CHECK-NEXT: kiln.conv %arg1, %[[OLD]]
func.func @batch_norm_with_shared_weight(%x: !image, %y: !image) -> (!image, !image) {
  %w = kiln.constant dense<[[[1.0], [2.0]], [[3.0], [4.0]]]> : !w
  %b = kiln.constant dense<[[1.0], [1.0]]> : tensor<2x1xf32>
  %p = kiln.constant dense<[4.0, 6.0]> : !c
  %v = kiln.constant dense<3.0> : !c
  %0 = kiln.conv %x, %w strides [1] dilations [1] pads [0, 0] : (!image, !w) -> !image
  %1 = kiln.add %0, %b : (!image, tensor<2x1xf32>) -> !image
  %2 = kiln.batch_norm %1 scale %p bias %p mean %p variance %v epsilon 1.0 : (!image, !c, !c, !c, !c) -> !image
  %3 = kiln.conv %y, %w strides [1] dilations [1] pads [0, 0] : (!image, !w) -> !image
  return %2, %3 : !image, !image
}

// CHECK-LABEL: @batch_norm_of_a_result
// CHECK: %[[CONV:.*]] = kiln.conv
// CHECK-NOT: kiln.{{conv|sub}}
// CHECK: %[[SCALED:.*]] = kiln.mul %[[CONV]]
// CHECK-NEXT: kiln.add %[[SCALED]]
func.func @batch_norm_of_a_result(%x: !image) -> (!image, !image) {
  %w = kiln.constant dense<2.0> : !w
  %p = kiln.constant dense<[4.0, 6.0]> : !c
  %0 = kiln.conv %x, %w strides [1] dilations [1] pads [0, 0] : (!image, !w) -> !image
  %1 = kiln.batch_norm %0 scale %p bias %p mean %p variance %p epsilon 1.0 : (!image, !c, !c, !c, !c) -> !image
  return %0, %1 : !image, !image
}

// CHECK-LABEL: @batch_norm_with_large_mean
// CHECK: kiln.sub %arg0
func.func @batch_norm_with_large_mean(%x: !image) -> !image {
  %p = kiln.constant dense<[4.0, 6.0]> : !c
  %mean = kiln.constant dense<1.0e6> : !c
  %0 = kiln.batch_norm %x scale %p bias %p mean %mean variance %p epsilon 1.0 : (!image, !c, !c, !c, !c) -> !image
  return %0 : !image
}

!m = tensor<2x2xf32>

// CHECK-LABEL: @chain
// CHECK-NOT: kiln.{{mul|sub|add}}
// CHECK: %[[PRODUCT:.*]] = kiln.matmul
// CHECK-NOT: kiln.{{mul|sub}}
// CHECK: %[[SUM:.*]] = kiln.add %[[PRODUCT]]
// CHECK-NEXT: return %[[SUM]]
func.func @chain(%x: !m) -> !m {
  %w = kiln.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : !m
  %c = kiln.constant dense<[4.0, 6.0]> : !c
  %0 = kiln.matmul %x, %w : (!m, !m) -> !m
  %1 = kiln.add %c, %0 : (!c, !m) -> !m
  %2 = kiln.mul %1, %c : (!m, !c) -> !m
  %3 = kiln.sub %2, %c : (!m, !c) -> !m
  %4 = kiln.mul %3, %c : (!m, !c) -> !m
  return %4 : !m
}

// CHECK-LABEL: @scales_that_stay
// CHECK-COUNT-2: kiln.mul
func.func @scales_that_stay(%x: !m, %y: !m) -> (!m, !m) {
  %w = kiln.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : !m
  %rows = kiln.constant dense<[[4.0], [6.0]]> : tensor<2x1xf32>
  %infinity = kiln.constant dense<0x7F800000> : tensor<f32>
  %0 = kiln.matmul %x, %w : (!m, !m) -> !m
  %1 = kiln.mul %0, %rows : (!m, tensor<2x1xf32>) -> !m
  %2 = kiln.matmul %y, %w : (!m, !m) -> !m
  %3 = kiln.mul %2, %infinity : (!m, tensor<f32>) -> !m
  return %1, %3 : !m, !m
}

// CHECK-LABEL: @rounding_by_a_large_sum
// CHECK-COUNT-2: kiln.add
func.func @rounding_by_a_large_sum(%x: !m) -> !m {
  %magic = kiln.constant dense<12582912.0> : tensor<f32>
  %0 = kiln.matmul %x, %x : (!m, !m) -> !m
  %1 = kiln.add %0, %magic : (!m, tensor<f32>) -> !m
  %2 = kiln.sub %1, %magic : (!m, tensor<f32>) -> !m
  return %2 : !m
}

!gate = tensor<2x1x3xf32>

// CHECK-LABEL: @gate_into_weights
// CHECK: %[[W:.*]] = kiln.mul {{.*}} -> tensor<2x3x2xf32>
// CHECK: kiln.matmul %arg0, %[[W]]
func.func @gate_into_weights(%x: tensor<2x9x3xf32>, %gate: !gate) -> (tensor<2x9x2xf32>, tensor<2x9x3xf32>) {
  %w = kiln.constant dense<[[[1.0], [2.0], [3.0]], [[4.0], [5.0], [6.0]]]> : tensor<2x3x1xf32>
  %0 = kiln.mul %gate, %x : (!gate, tensor<2x9x3xf32>) -> tensor<2x9x3xf32>
  %1 = kiln.conv %0, %w strides [1] dilations [1] pads [0, 0] channels_last : (tensor<2x9x3xf32>, tensor<2x3x1xf32>) -> tensor<2x9x2xf32>
  return %1, %x : tensor<2x9x2xf32>, tensor<2x9x3xf32>
}

// CHECK-LABEL: @gate_of_few_pixels
// CHECK: kiln.mul %arg1, %arg0
// CHECK: kiln.conv
func.func @gate_of_few_pixels(%x: tensor<2x4x3xf32>, %gate: !gate) -> (tensor<2x4x2xf32>, tensor<2x4x3xf32>) {
  %w = kiln.constant dense<[[[1.0], [2.0], [3.0]], [[4.0], [5.0], [6.0]]]> : tensor<2x3x1xf32>
  %0 = kiln.mul %gate, %x : (!gate, tensor<2x4x3xf32>) -> tensor<2x4x3xf32>
  %1 = kiln.conv %0, %w strides [1] dilations [1] pads [0, 0] channels_last : (tensor<2x4x3xf32>, tensor<2x3x1xf32>) -> tensor<2x4x2xf32>
  return %1, %x : tensor<2x4x2xf32>, tensor<2x4x3xf32>
}
