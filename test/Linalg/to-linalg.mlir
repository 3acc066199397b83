// RUN: kiln-opt %s --kiln-to-linalg --cse --mlir-print-local-scope | FileCheck %s
// RUN: kiln-opt %s --kiln-to-linalg=expand-attention | FileCheck %s --check-prefix=EXPAND
// RUN: kiln-opt %s --kiln-to-linalg=widen-sums | FileCheck %s --check-prefix=WIDE

// CHECK-LABEL: func @broadcasts_and_splats
// CHECK-SAME:    (%[[X:.*]]: tensor<?x5xf32>, %[[ROW:.*]]: tensor<1x5xf32>)
// CHECK-NOT:     kiln.constant
// CHECK:         %[[N:.*]] = tensor.dim %[[X]]
// CHECK:         tensor.empty(%[[N]])
// CHECK:         %[[SUM:.*]] = linalg.generic {{.*}} -> (0, d1)>{{.*}} ins(%[[X]], %[[ROW]] :
// CHECK-NOT:     tensor.dim
// CHECK:         linalg.generic {{.*}} ins(%[[SUM]] :
// CHECK:           arith.constant 5.000000e-01 : f32
func.func @broadcasts_and_splats(%x: tensor<?x5xf32>, %row: tensor<1x5xf32>) -> tensor<?x5xf32> {
  %half = kiln.constant dense<0.5> : tensor<f32>
  %0 = kiln.add %x, %row : (tensor<?x5xf32>, tensor<1x5xf32>) -> tensor<?x5xf32>
  %1 = kiln.mul %0, %half : (tensor<?x5xf32>, tensor<f32>) -> tensor<?x5xf32>
  return %1 : tensor<?x5xf32>
}

// CHECK-LABEL: func @unsigned_division
// CHECK:         unrealized_conversion_cast {{.*}} : ui8 to i8
// CHECK:         %[[SAFE:.*]] = arith.select
// CHECK:         arith.divui %{{.*}}, %[[SAFE]]
// CHECK:         unrealized_conversion_cast {{.*}} : i8 to ui8
func.func @unsigned_division(%x: tensor<3xui8>, %y: tensor<3xui8>) -> tensor<3xui8> {
  %0 = kiln.div %x, %y : (tensor<3xui8>, tensor<3xui8>) -> tensor<3xui8>
  return %0 : tensor<3xui8>
}

// CHECK-LABEL: func @half_matmul
// CHECK:         linalg.fill {{.*}} -> tensor<2x3x7xf32>
// CHECK:         -> (d0, d1, d3)>, {{.*}} -> (0, d3, d2)>, {{.*}} -> (d0, d1, d2)>
// CHECK-SAME:    ["parallel", "parallel", "parallel", "reduction"]
// CHECK-COUNT-2:   arith.extf
// CHECK-NEXT:      arith.mulf
// CHECK-NEXT:      arith.addf
// CHECK:         linalg.generic
// CHECK:           arith.truncf
func.func @half_matmul(%a: tensor<2x3x5xf16>, %b: tensor<1x5x7xf16>) -> tensor<2x3x7xf16> {
  %0 = kiln.matmul %a, %b : (tensor<2x3x5xf16>, tensor<1x5x7xf16>) -> tensor<2x3x7xf16>
  return %0 : tensor<2x3x7xf16>
}

// CHECK-LABEL: func @depthwise
// CHECK:         scf.if
// CHECK:         } -> tensor<1x11x6xf32>
// CHECK:         (d0, d1, d2, d3) -> (d0, d1 * 2 + d3, d2)>, {{.*}} -> (d2, 0, d3)>
func.func @depthwise(%x: tensor<1x9x6xf32>, %w: tensor<6x1x3xf32>) -> tensor<1x5x6xf32> {
  %0 = kiln.conv %x, %w strides [2] dilations [1] pads [1, 1] groups 6 channels_last
      : (tensor<1x9x6xf32>, tensor<6x1x3xf32>) -> tensor<1x5x6xf32>
  return %0 : tensor<1x5x6xf32>
}

// CHECK-LABEL: func @grouped_in_entry
// CHECK-NOT:     scf.if
// CHECK:         -> (d0, d1 * 3 + d5, d3 + d4 * 2)>, {{.*}} -> (d1 * 5 + d2, d5, d4)>
// CHECK:         kiln.reshape
func.func @grouped_in_entry(%x: tensor<1x6x9xf32>, %w: tensor<10x3x2xf32>) -> tensor<1x10x7xf32> {
  %0 = kiln.conv %x, %w strides [1] dilations [2] pads [0, 0] groups 2
      : (tensor<1x6x9xf32>, tensor<10x3x2xf32>) -> tensor<1x10x7xf32>
  return %0 : tensor<1x10x7xf32>
}

// CHECK-LABEL: func @slices
// CHECK:         affine_map<(d0) -> (d0 * -2 + 6)>
// CHECK-NOT:     tensor.extract
// CHECK:         linalg.yield
// A prefix has no indexing map.
// CHECK:         tensor.extract
func.func @slices(%x: tensor<7xf32>) -> (tensor<3xf32>, tensor<3xf32>) {
  %0 = kiln.slice %x offsets [6] sizes [3] strides [-2] : tensor<7xf32> -> tensor<3xf32>
  %1 = kiln.slice %x offsets [0] sizes [3] strides [1] : tensor<7xf32> -> tensor<3xf32>
  return %0, %1 : tensor<3xf32>, tensor<3xf32>
}

// CHECK-LABEL:  func @attention
// CHECK-NEXT:     kiln.attention
// EXPAND-LABEL: func @attention
// EXPAND-NOT:     kiln.attention
// EXPAND:         math.exp
func.func @attention(%x: tensor<1x2x3x5xf32>) -> tensor<1x2x3x5xf32> {
  %0 = kiln.attention %x, %x, %x scale 0.5 causal
      : (tensor<1x2x3x5xf32>, tensor<1x2x3x5xf32>, tensor<1x2x3x5xf32>) -> tensor<1x2x3x5xf32>
  return %0 : tensor<1x2x3x5xf32>
}

module @kernels {
  // CHECK-LABEL: func @grouped_in_kernel
  // CHECK:         tensor.collapse_shape {{.*}}[0], [1, 2], [3]]
  func.func @grouped_in_kernel(%x: tensor<1x6x9xf32>, %w: tensor<10x3x2xf32>) -> tensor<1x10x8xf32> {
    %0 = kiln.conv %x, %w strides [1] dilations [1] pads [0, 0] groups 2
        : (tensor<1x6x9xf32>, tensor<10x3x2xf32>) -> tensor<1x10x8xf32>
    return %0 : tensor<1x10x8xf32>
  }

  // CHECK-LABEL: func @pad_in_place
  // CHECK:         tensor.pad
  func.func @pad_in_place(%x: tensor<3xf32>) -> tensor<6xf32> {
    %0 = kiln.relu %x : tensor<3xf32>
    %1 = kiln.pad %0 low [1] high [2] value(0.0 : f32) : tensor<3xf32> -> tensor<6xf32>
    return %1 : tensor<6xf32>
  }

  // CHECK-LABEL: func @pad_inside_kernel
  // CHECK-NOT:     tensor.pad
  // CHECK:         scf.if
  func.func @pad_inside_kernel(%x: tensor<3xf32>) -> tensor<6xf32> {
    %0 = kiln.pad %x low [1] high [2] value(0.0 : f32) : tensor<3xf32> -> tensor<6xf32>
    %1 = kiln.exp %0 : tensor<6xf32>
    return %1 : tensor<6xf32>
  }
}

// WIDE-LABEL: func @sum_and_maximum
// WIDE:         arith.addf {{.*}} : f64
// WIDE:         arith.truncf {{.*}} : f64 to f32
// WIDE:         arith.maximumf {{.*}} : f32
func.func @sum_and_maximum(%x: tensor<9xf32>) -> (tensor<1xf32>, tensor<1xf32>) {
  %0 = kiln.reduce sum %x axes [0] : (tensor<9xf32>) -> tensor<1xf32>
  %1 = kiln.reduce max %x axes [0] : (tensor<9xf32>) -> tensor<1xf32>
  return %0, %1 : tensor<1xf32>, tensor<1xf32>
}
