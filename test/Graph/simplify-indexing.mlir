// RUN: kiln-opt %s --kiln-simplify | FileCheck %s
// RUN: kiln-opt %s --kiln-check-shapes --kiln-simplify | FileCheck %s --check-prefix=CHECKED

!table = tensor<9x4xf32>

// CHECK-LABEL: @constant_indices
// CHECK: kiln.slice %{{.*}} offsets [32] sizes [4]
// CHECK: kiln.slice %arg0 offsets [7, 0] sizes [3, 4] strides [-3, 1]
// CHECK-NOT: kiln.gather
func.func @constant_indices(%x: !table) -> (tensor<4xf32>, tensor<3x4xf32>) {
  %last = kiln.constant dense<-1> : tensor<i64>
  %spaced = kiln.constant dense<[7, 4, 1]> : tensor<3xi32>
  %0 = kiln.gather %x, %last axis 0 : (!table, tensor<i64>) -> tensor<4xf32>
  %1 = kiln.gather %x, %spaced axis 0 : (!table, tensor<3xi32>) -> tensor<3x4xf32>
  return %0, %1 : tensor<4xf32>, tensor<3x4xf32>
}

// CHECK-LABEL: @not_a_slice
// CHECK-COUNT-3: kiln.gather
func.func @not_a_slice(%x: !table) -> (tensor<3x4xf32>, tensor<3x4xf32>, tensor<3x4xf32>) {
  %uneven = kiln.constant dense<[0, 1, 3]> : tensor<3xi64>
  %wraps = kiln.constant dense<[-1, 0, 1]> : tensor<3xi64>
  %outside = kiln.constant dense<[7, 8, 9]> : tensor<3xi64>
  %0 = kiln.gather %x, %uneven axis 0 : (!table, tensor<3xi64>) -> tensor<3x4xf32>
  %1 = kiln.gather %x, %wraps axis 0 : (!table, tensor<3xi64>) -> tensor<3x4xf32>
  %2 = kiln.gather %x, %outside axis 0 : (!table, tensor<3xi64>) -> tensor<3x4xf32>
  return %0, %1, %2 : tensor<3x4xf32>, tensor<3x4xf32>, tensor<3x4xf32>
}

// The length is still checked, but by the host alone.
// CHECK-LABEL: @positions
// CHECK: kiln.slice %{{.*}} offsets [0, 0, 0] sizes [1, %{{.*}}, 4]
// CHECK-NEXT: return
// CHECKED-LABEL: @positions
// CHECKED-NOT: kiln.reduce
// CHECKED: kiln.assert {{.*}} out of range
// CHECKED-NOT: kiln.gather
// CHECKED: return
func.func @positions(%x: !table, %ids: tensor<?xi64>) -> tensor<1x?x4xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %ids, %c0 : tensor<?xi64>
  %i = kiln.iota [1, %n] : tensor<1x?xi64>
  %0 = kiln.gather %x, %i axis 0 : (!table, tensor<1x?xi64>) -> tensor<1x?x4xf32>
  return %0 : tensor<1x?x4xf32>
}

// mask[batch, position], by way of a flat index.
// CHECK-LABEL: @padding_mask
// CHECK-NOT: kiln.
// CHECK: kiln.reshape %arg0 to [%{{.*}}, 1, %{{.*}}]
// CHECK-NEXT: return
func.func @padding_mask(%mask: tensor<?x?xi1>) -> tensor<?x1x?xi1> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %b = tensor.dim %mask, %c0 : tensor<?x?xi1>
  %s = tensor.dim %mask, %c1 : tensor<?x?xi1>
  %count = arith.muli %b, %s : index
  %flat = kiln.reshape %mask to [%count] : tensor<?x?xi1> -> tensor<?xi1>
  %rows = kiln.iota [%b, 1, 1] : tensor<?x1x1xi64>
  %columns = kiln.iota [%s] : tensor<?xi64>
  %width = kiln.sizes [%s] : tensor<1xi64>
  %starts = kiln.mul %rows, %width : (tensor<?x1x1xi64>, tensor<1xi64>) -> tensor<?x1x1xi64>
  %i = kiln.add %starts, %columns : (tensor<?x1x1xi64>, tensor<?xi64>) -> tensor<?x1x?xi64>
  %0 = kiln.gather %flat, %i axis 0 : (tensor<?xi1>, tensor<?x1x?xi64>) -> tensor<?x1x?xi1>
  return %0 : tensor<?x1x?xi1>
}

// CHECK-LABEL: @comparisons
// CHECK: kiln.constant dense<true>
// CHECK: kiln.constant dense<false>
// CHECK-NOT: kiln.compare ge
// CHECK: kiln.compare gt
func.func @comparisons(%x: tensor<?xf32>) -> (tensor<?xi1>, tensor<?xi1>, tensor<?xi1>) {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %i = kiln.iota [%n] : tensor<?xi64>
  %zero = kiln.constant dense<0> : tensor<i64>
  %size = kiln.sizes [%n] : tensor<1xi64>
  %0 = kiln.compare ge %i, %zero : (tensor<?xi64>, tensor<i64>) -> tensor<?xi1>
  %1 = kiln.compare ge %i, %size : (tensor<?xi64>, tensor<1xi64>) -> tensor<?xi1>
  %2 = kiln.compare gt %i, %zero : (tensor<?xi64>, tensor<i64>) -> tensor<?xi1>
  return %0, %1, %2 : tensor<?xi1>, tensor<?xi1>, tensor<?xi1>
}

// CHECK-LABEL: @lookup_in_a_linear_table
// CHECK:       kiln.select
// CHECK:       kiln.mul
// CHECK-NOT:   kiln.gather
// CHECK:       return
func.func @lookup_in_a_linear_table(%i: tensor<5xi32>) -> tensor<5xi64> {
  %table = kiln.constant dense<[0, 7, 14]> : tensor<3xi64>
  %y = kiln.gather %table, %i axis 0 : (tensor<3xi64>, tensor<5xi32>) -> tensor<5xi64>
  return %y : tensor<5xi64>
}
