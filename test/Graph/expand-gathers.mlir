// RUN: kiln-opt %s --kiln-expand-gathers --split-input-file | FileCheck %s

// CHECK-LABEL: func @repeated
// CHECK:       %[[X:.*]] = kiln.reshape %{{.*}} to [%{{.*}}, 3, 1]
// CHECK:       %[[BOTH:.*]] = kiln.concat %[[X]], %[[X]] axis 2
// CHECK:       kiln.reshape %[[BOTH]] to [%{{.*}}, 6]
func.func @repeated(%x: tensor<?x3xf32>) -> tensor<?x6xf32> {
  %i = kiln.constant dense<[0, 0, 1, 1, 2, 2]> : tensor<6xi64>
  %y = kiln.gather %x, %i axis 1 : (tensor<?x3xf32>, tensor<6xi64>) -> tensor<?x6xf32>
  return %y : tensor<?x6xf32>
}

// CHECK-LABEL: func @mirrored
// CHECK:       %[[LOW:.*]] = kiln.gather {{.*}} -> tensor<5x2xf32>
// CHECK:       %[[MIDDLE:.*]] = kiln.slice {{.*}} -> tensor<5x17xf32>
// CHECK:       %[[HIGH:.*]] = kiln.gather {{.*}} -> tensor<5x1xf32>
// CHECK:       kiln.concat %[[LOW]], %[[MIDDLE]], %[[HIGH]] axis 1
func.func @mirrored(%x: tensor<5x17xf32>) -> tensor<5x20xf32> {
  %i = kiln.constant dense<[2, 1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 15]> : tensor<20xi64>
  %y = kiln.gather %x, %i axis 1 : (tensor<5x17xf32>, tensor<20xi64>) -> tensor<5x20xf32>
  return %y : tensor<5x20xf32>
}

// CHECK-LABEL: func @whole_rows_or_no_pattern
// CHECK-NOT:   kiln.concat
func.func @whole_rows_or_no_pattern(%x: tensor<3x3xf32>) -> (tensor<6x3xf32>, tensor<3x6xf32>) {
  %i = kiln.constant dense<[0, 0, 1, 1, 2, 2]> : tensor<6xi64>
  %rows = kiln.gather %x, %i axis 0 : (tensor<3x3xf32>, tensor<6xi64>) -> tensor<6x3xf32>
  %j = kiln.constant dense<[0, 0, 1, 2, 2, 2]> : tensor<6xi64>
  %y = kiln.gather %x, %j axis 1 : (tensor<3x3xf32>, tensor<6xi64>) -> tensor<3x6xf32>
  return %rows, %y : tensor<6x3xf32>, tensor<3x6xf32>
}

// -----

// CHECK-LABEL: func @on_a_gpu
// CHECK-NOT:   kiln.concat
module attributes {kiln.target = "sm_80"} {
  func.func @on_a_gpu(%x: tensor<4x2xf32>) -> tensor<4x4xf32> {
    %i = kiln.constant dense<[0, 0, 1, 1]> : tensor<4xi64>
    %y = kiln.gather %x, %i axis 1 : (tensor<4x2xf32>, tensor<4xi64>) -> tensor<4x4xf32>
    return %y : tensor<4x4xf32>
  }
}
