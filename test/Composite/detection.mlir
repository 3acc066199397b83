// RUN: kiln-opt %s --kiln-decompose --split-input-file --verify-diagnostics | FileCheck %s

// One loop over blocks, around one that settles a block. No tensor pairs all the boxes.
// CHECK-LABEL: @suppresses_by_blocks
// CHECK-NOT: 30000x30000
// CHECK: kiln.argsort {{.*}} descending
// CHECK-COUNT-2: scf.while
// CHECK-NOT: scf.while
// CHECK-NOT: 30000x30000
// CHECK: return
func.func @suppresses_by_blocks(%boxes: tensor<1x30000x4xf32>, %scores: tensor<1x80x30000xf32>, %iou: tensor<f32>) -> tensor<?x3xi64> {
  %kept = composite.nms %boxes, %scores, %iou : (tensor<1x30000x4xf32>, tensor<1x80x30000xf32>, tensor<f32>) -> tensor<?x3xi64>
  return %kept : tensor<?x3xi64>
}

// -----

// CHECK-LABEL: @sorts_only_what_a_limit_needs
// CHECK: scf.while
// CHECK: kiln.argsort {{.*}} axis 1 first [%
// CHECK-COUNT-2: scf.while
func.func @sorts_only_what_a_limit_needs(%boxes: tensor<?x?x4xf16>, %scores: tensor<?x?x?xf16>, %x: tensor<f32>, %n: tensor<i64>) -> tensor<?x3xi64> {
  %kept = composite.nms %boxes, %scores, %x above %x limit %n
      : (tensor<?x?x4xf16>, tensor<?x?x?xf16>, tensor<f32>, tensor<f32>, tensor<i64>) -> tensor<?x3xi64>
  return %kept : tensor<?x3xi64>
}

// -----

// CHECK-LABEL: @by_label
// CHECK: kiln.scan sum
// CHECK-COUNT-2: scf.while
func.func @by_label(%boxes: tensor<?x4xf32>, %scores: tensor<?xf32>, %labels: tensor<?xi32>, %iou: tensor<f32>) -> tensor<?xi64> {
  %kept = composite.labelled_nms %boxes, %scores, %labels, %iou : (tensor<?x4xf32>, tensor<?xf32>, tensor<?xi32>, tensor<f32>) -> tensor<?xi64>
  return %kept : tensor<?xi64>
}

// -----

// CHECK-LABEL: @fixed_samples
// CHECK-NOT: scf.while
// CHECK: kiln.gather {{.*}} -> tensor<?x7x5x16x8xf32>
// CHECK: kiln.reduce sum {{.*}} axes [3]
func.func @fixed_samples(%x: tensor<2x8x?x?xf32>, %corners: tensor<?x4xf32>, %images: tensor<?xi64>) -> tensor<?x8x7x5xf32> {
  %y = composite.roi_align %x, %corners, %images {scale = 0.25, rows = 7, columns = 5, samples = 2, aligned}
      : (tensor<2x8x?x?xf32>, tensor<?x4xf32>, tensor<?xi64>) -> tensor<?x8x7x5xf32>
  return %y : tensor<?x8x7x5xf32>
}

// -----

// CHECK-LABEL: @pools_regions_of_like_size_together
// CHECK: kiln.argsort
// CHECK: scf.while
// CHECK: kiln.reduce max {{.*}} axes [3]
func.func @pools_regions_of_like_size_together(%x: tensor<2x8x9x9xf32>, %corners: tensor<?x4xf32>, %images: tensor<?xi32>) -> tensor<?x8x2x2xf32> {
  %y = composite.roi_pool %x, %corners, %images {scale = 1.0, rows = 2, columns = 2}
      : (tensor<2x8x9x9xf32>, tensor<?x4xf32>, tensor<?xi32>) -> tensor<?x8x2x2xf32>
  return %y : tensor<?x8x2x2xf32>
}

// -----

// CHECK-LABEL: @deformed
// CHECK: kiln.gather {{.*}} -> tensor<1x400x9x2x4x4xf32>
// CHECK: kiln.matmul {{.*}} (tensor<1x400x72xf32>, tensor<1x72x16xf32>)
func.func @deformed(%x: tensor<1x8x20x20xf32>, %w: tensor<16x8x3x3xf32>, %offsets: tensor<1x36x20x20xf32>) -> tensor<1x16x20x20xf32> {
  %y = composite.deform_conv %x, %w, %offsets {strides = array<i64: 1, 1>, dilations = array<i64: 1, 1>, pads = array<i64: 1, 1, 1, 1>, groups = 1, offset_groups = 2}
      : (tensor<1x8x20x20xf32>, tensor<16x8x3x3xf32>, tensor<1x36x20x20xf32>) -> tensor<1x16x20x20xf32>
  return %y : tensor<1x16x20x20xf32>
}

// -----

func.func @bad_operands(%x: tensor<1x8x4x4xf32>, %w: tensor<2x8x1x1xf32>, %boxes: tensor<1x5x4xf32>, %corners: tensor<3x4xf32>, %images: tensor<3xi64>, %iou: tensor<f32>) {
  // expected-error @+1 {{nms: the scores must have 3 dimensions, not 2}}
  %0 = composite.nms %boxes, %corners, %iou : (tensor<1x5x4xf32>, tensor<3x4xf32>, tensor<f32>) -> tensor<?x3xi64>
  // expected-error @+1 {{nms: dimension 1 of the boxes is 5, but must be 4}}
  %1 = composite.nms %boxes, %boxes, %iou : (tensor<1x5x4xf32>, tensor<1x5x4xf32>, tensor<f32>) -> tensor<?x3xi64>
  // expected-error @+1 {{roi_align: the input must have 4 dimensions, not 3}}
  %2 = composite.roi_align %boxes, %corners, %images {scale = 1.0, rows = 2, columns = 2, samples = 0} : (tensor<1x5x4xf32>, tensor<3x4xf32>, tensor<3xi64>) -> tensor<3x5x2x2xf32>
  // expected-error @+1 {{roi_pool: the output must be at least 1x1, but a side is 0}}
  %3 = composite.roi_pool %x, %corners, %images {scale = 1.0, rows = 0, columns = 2} : (tensor<1x8x4x4xf32>, tensor<3x4xf32>, tensor<3xi64>) -> tensor<3x8x0x2xf32>
  // expected-error @+1 {{deform_conv: dimension 1 of the offsets is 8, but must be 2}}
  %4 = composite.deform_conv %x, %w, %x {strides = array<i64: 1, 1>, dilations = array<i64: 1, 1>, pads = array<i64: 0, 0, 0, 0>, groups = 1, offset_groups = 1} : (tensor<1x8x4x4xf32>, tensor<2x8x1x1xf32>, tensor<1x8x4x4xf32>) -> tensor<1x2x4x4xf32>
  // expected-error @+1 {{deform_conv: each spatial axis needs a positive stride and dilation}}
  %5 = composite.deform_conv %x, %w, %x {strides = array<i64: 0, 1>, dilations = array<i64: 1, 1>, pads = array<i64: 0, 0, 0, 0>, groups = 1, offset_groups = 4} : (tensor<1x8x4x4xf32>, tensor<2x8x1x1xf32>, tensor<1x8x4x4xf32>) -> tensor<1x2x4x4xf32>
  return
}
