// RUN: kiln-opt %s --kiln-fold-constants | FileCheck %s

!v = tensor<4xi8>

// CHECK-LABEL: @subgraph
// CHECK-NEXT: kiln.constant dense<{{\[\[}}70, 100], [150, 220]]>
// CHECK-NEXT: return
func.func @subgraph() -> tensor<2x2xi32> {
  %blob = kiln.constant dense_resource<dead> : !v
  %ten = kiln.constant dense<10> : tensor<i32>
  %0 = kiln.cast %blob to i32 : (!v) -> tensor<4xi32>
  %1 = kiln.reshape %0 to [2, 2] : tensor<4xi32> -> tensor<2x2xi32>
  %2 = kiln.matmul %1, %1 : (tensor<2x2xi32>, tensor<2x2xi32>) -> tensor<2x2xi32>
  %3 = kiln.mul %2, %ten : (tensor<2x2xi32>, tensor<i32>) -> tensor<2x2xi32>
  return %3 : tensor<2x2xi32>
}

// CHECK-LABEL: @reshape_shares_bytes
// CHECK-NEXT: kiln.constant dense_resource<shared> : tensor<2x2xi8>
func.func @reshape_shares_bytes() -> tensor<2x2xi8> {
  %blob = kiln.constant dense_resource<shared> : !v
  %0 = kiln.reshape %blob to [2, 2] : !v -> tensor<2x2xi8>
  return %0 : tensor<2x2xi8>
}

// CHECK-LABEL: @integer_corners
// CHECK-NEXT: dense<[-128, 0, -3, -42]>
// CHECK-NEXT: dense<[0, 0, -1, -1]>
// CHECK-NEXT: dense<[-1, 7, -2, -16]>
// CHECK-NEXT: dense<[0, 127, -128, -1]>
func.func @integer_corners() -> (!v, !v, !v, !v) {
  %a = kiln.constant dense<[-128, 7, -7, -127]> : !v
  %b = kiln.constant dense<[-1, 0, 2, 3]> : !v
  %f = kiln.constant dense<[0x7FC00000, 1.0e10, 0xFF800000, -1.9]> : tensor<4xf32>
  %0 = kiln.div %a, %b : (!v, !v) -> !v
  %1 = kiln.rem %a, %b : (!v, !v) -> !v
  %2 = kiln.bitwise shr %a, %b : (!v, !v) -> !v
  %3 = kiln.cast %f to i8 : (tensor<4xf32>) -> !v
  return %0, %1, %2, %3 : !v, !v, !v, !v
}

// CHECK-LABEL: @index_out_of_range
// CHECK: kiln.gather
func.func @index_out_of_range() -> tensor<i8> {
  %a = kiln.constant dense<[1, 2, 3, 4]> : !v
  %i = kiln.constant dense<-5> : tensor<i64>
  %0 = kiln.gather %a, %i axis 0 : (!v, tensor<i64>) -> tensor<i8>
  return %0 : tensor<i8>
}

!huge = tensor<1000000x1000000xf32>

// CHECK-LABEL: @splats_stay_splats
// CHECK-NEXT: kiln.constant dense<4.000000e+00> : tensor<1000000x1000000xf32>
func.func @splats_stay_splats() -> !huge {
  %two = kiln.constant dense<2.0> : tensor<f32>
  %0 = kiln.broadcast %two to [1000000, 1000000] : tensor<f32> -> !huge
  %1 = kiln.transpose %0 [1, 0] : (!huge) -> !huge
  %2 = kiln.add %0, %1 : (!huge, !huge) -> !huge
  return %2 : !huge
}

!grid = tensor<100x100xi64>

// CHECK-LABEL: @no_inflation
// CHECK-NEXT: kiln.iota
// CHECK-NEXT: kiln.neg
func.func @no_inflation() -> !grid {
  %0 = kiln.iota [100, 100] : !grid
  %1 = kiln.neg %0 : !grid
  return %1 : !grid
}

// CHECK-LABEL: @through_a_large_intermediate
// CHECK-NEXT: kiln.constant dense<-49995000>
// CHECK-NEXT: return
func.func @through_a_large_intermediate() -> tensor<1x1xi64> {
  %0 = kiln.iota [100, 100] : !grid
  %1 = kiln.neg %0 : !grid
  %2 = kiln.reduce sum %1 axes [0, 1] : (!grid) -> tensor<1x1xi64>
  return %2 : tensor<1x1xi64>
}

// CHECK-LABEL: @weight_is_stored
// CHECK-NEXT: kiln.constant dense_resource
// CHECK-NEXT: kiln.matmul
func.func @weight_is_stored(%x: !grid) -> !grid {
  %w = kiln.iota [100, 100] : !grid
  %0 = kiln.matmul %x, %w : (!grid, !grid) -> !grid
  return %0 : !grid
}

// CHECK-LABEL: @transposed_weight
// CHECK: %[[RIGHT:.*]] = kiln.transpose
// CHECK: kiln.matmul %arg0, %[[RIGHT]]
// CHECK-NOT: kiln.transpose
// CHECK: return
func.func @transposed_weight(%x: !grid) -> (!grid, !grid) {
  %i = kiln.iota [100, 100] : !grid
  %w = kiln.abs %i : !grid
  %right = kiln.transpose %w [1, 0] : (!grid) -> !grid
  %0 = kiln.matmul %x, %right : (!grid, !grid) -> !grid
  %left = kiln.transpose %w [1, 0] : (!grid) -> !grid
  %1 = kiln.matmul %left, %x : (!grid, !grid) -> !grid
  return %0, %1 : !grid, !grid
}

// CHECK-LABEL: @sizes
// CHECK-SAME: -> (tensor<?x6xi64>, tensor<?xi64>)
// CHECK-NOT: kiln.{{exp|sizes}}
// CHECK: %[[N:.*]] = tensor.dim %arg0
// CHECK: kiln.iota [%[[N]], 6]
// CHECK: tensor.extract %arg1
func.func @sizes(%x: tensor<?x4xf32>, %data: tensor<i64>) -> (tensor<?x?xi64>, tensor<?xi64>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %e = kiln.exp %x : tensor<?x4xf32>
  %n = tensor.dim %e, %c0 : tensor<?x4xf32>
  %list = kiln.sizes [3, %n] : tensor<2xi64>
  %known = kiln.constant dense<[5, 6]> : tensor<2xi64>
  %a = tensor.extract %list[%c1] : tensor<2xi64>
  %b = tensor.extract %known[%c1] : tensor<2xi64>
  %rows = arith.index_cast %a : i64 to index
  %columns = arith.index_cast %b : i64 to index
  %0 = kiln.iota [%rows, %columns] : tensor<?x?xi64>
  %d = tensor.extract %data[] : tensor<i64>
  %count = arith.index_cast %d : i64 to index
  %1 = kiln.iota [%count] : tensor<?xi64>
  return %0, %1 : tensor<?x?xi64>, tensor<?xi64>
}

// The first window is folded. The second would need gigabytes of padding, and
// the product minutes.
// CHECK-LABEL: @too_much_work
// CHECK-NOT: window [3]
// CHECK: kiln.pool max {{.*}} window [2000000001]
// CHECK: kiln.matmul
!row = tensor<1x1x2xf32>
!square = tensor<4096x4096xf32>
func.func @too_much_work() -> (!row, !row, !square) {
  %x = kiln.constant dense<[[[1.0, 2.0]]]> : !row
  %0 = kiln.pool max %x window [3] strides [1] dilations [1] pads [1, 1] : (!row) -> !row
  %1 = kiln.pool max %x window [2000000001] strides [1] dilations [1] pads [1000000000, 1000000000] : (!row) -> !row
  %ones = kiln.constant dense<1.0> : !square
  %2 = kiln.matmul %ones, %ones : (!square, !square) -> !square
  return %0, %1, %2 : !row, !row, !square
}

// CHECK-LABEL: @assertions
// CHECK-NOT: "holds"
// CHECK: "may fail"
func.func @assertions(%x: tensor<?xf32>) {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %0 = arith.cmpi sle, %c0, %n : index
  kiln.assert %0, "holds"
  %1 = arith.cmpi slt, %c0, %n : index
  kiln.assert %1, "may fail"
  return
}

// CHECK: dialect_resources
// CHECK-NOT: dead
{-#
  dialect_resources: {builtin: {dead: "0x0100000001020304", shared: "0x0100000005060708"}}
#-}
