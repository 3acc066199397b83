// RUN: kiln-opt %s --kiln-simplify | FileCheck %s

!v = tensor<?x5xf32>
!b = tensor<?x5xi1>
!s = tensor<f32>

// CHECK-LABEL: @neutral
// CHECK-NEXT: return %arg0
func.func @neutral(%x: !v) -> !v {
  %zero = kiln.constant dense<0.0> : tensor<5xf32>
  %one = kiln.constant dense<1.0> : !s
  %lowest = kiln.constant dense<0xFF800000> : !s
  %0 = kiln.add %zero, %x : (tensor<5xf32>, !v) -> !v
  %1 = kiln.sub %0, %zero : (!v, tensor<5xf32>) -> !v
  %2 = kiln.mul %1, %one : (!v, !s) -> !v
  %3 = kiln.div %2, %one : (!v, !s) -> !v
  %4 = kiln.pow %3, %one : (!v, !s) -> !v
  %5 = kiln.max %4, %lowest : (!v, !s) -> !v
  return %5 : !v
}

// CHECK-LABEL: @neutral_operand_widens
// CHECK-NEXT: kiln.broadcast %arg0 to [3, 5]
func.func @neutral_operand_widens(%x: tensor<5xf32>) -> tensor<3x5xf32> {
  %zero = kiln.constant dense<0.0> : tensor<3x1xf32>
  %0 = kiln.add %x, %zero : (tensor<5xf32>, tensor<3x1xf32>) -> tensor<3x5xf32>
  return %0 : tensor<3x5xf32>
}

// CHECK-LABEL: @not_neutral
// CHECK: kiln.mul
// CHECK: kiln.sub
// CHECK: kiln.div
// CHECK: kiln.sub
func.func @not_neutral(%x: !v) -> !v {
  %zero = kiln.constant dense<0.0> : !s
  %one = kiln.constant dense<1.0> : !s
  %0 = kiln.mul %x, %zero : (!v, !s) -> !v
  %1 = kiln.sub %zero, %0 : (!s, !v) -> !v
  %2 = kiln.div %one, %1 : (!s, !v) -> !v
  %3 = kiln.sub %2, %2 : (!v, !v) -> !v
  return %3 : !v
}

// CHECK-LABEL: @logic
// CHECK: %[[FALSE:.*]] = kiln.constant dense<false>
// CHECK: %[[NONE:.*]] = kiln.broadcast %[[FALSE]]
// CHECK: %[[NOT:.*]] = kiln.bitwise xor %arg0
// CHECK: return %arg0, %arg0, %[[NONE]], %[[NOT]]
func.func @logic(%m: !b) -> (!b, !b, !b, !b) {
  %true = kiln.constant dense<true> : tensor<i1>
  %false = kiln.constant dense<false> : tensor<i1>
  %0 = kiln.bitwise and %true, %m : (tensor<i1>, !b) -> !b
  %1 = kiln.bitwise or %m, %false : (!b, tensor<i1>) -> !b
  %2 = kiln.bitwise and %m, %false : (!b, tensor<i1>) -> !b
  %3 = kiln.bitwise xor %m, %true : (!b, tensor<i1>) -> !b
  return %0, %1, %2, %3 : !b, !b, !b, !b
}

// CHECK-LABEL: @one_is_not_every_bit
// CHECK: kiln.bitwise and
func.func @one_is_not_every_bit(%x: tensor<5xi32>) -> tensor<5xi32> {
  %one = kiln.constant dense<1> : tensor<i32>
  %0 = kiln.bitwise and %x, %one : (tensor<5xi32>, tensor<i32>) -> tensor<5xi32>
  return %0 : tensor<5xi32>
}

// CHECK-LABEL: @select
// CHECK: %[[MIXED:.*]] = kiln.select
// CHECK-NEXT: return %arg1, %[[MIXED]]
func.func @select(%x: !v, %y: !v) -> (!v, !v) {
  %false = kiln.constant dense<false> : tensor<5xi1>
  %mixed = kiln.constant dense<[true, false, true, true, true]> : tensor<5xi1>
  %0 = kiln.select %false, %x, %y : (tensor<5xi1>, !v, !v) -> !v
  %1 = kiln.select %mixed, %x, %y : (tensor<5xi1>, !v, !v) -> !v
  return %0, %1 : !v, !v
}

// CHECK-LABEL: @casts
// CHECK-NEXT: %[[HALF:.*]] = kiln.cast %arg0 to f16
// CHECK-NEXT: %[[ROUNDED:.*]] = kiln.cast %[[HALF]] to f32
// CHECK-NEXT: return %arg0, %[[ROUNDED]]
func.func @casts(%x: !v) -> (!v, !v) {
  %wide = kiln.cast %x to f64 : (!v) -> tensor<?x5xf64>
  %0 = kiln.cast %wide to f32 : (tensor<?x5xf64>) -> !v
  %half = kiln.cast %x to f16 : (!v) -> tensor<?x5xf16>
  %1 = kiln.cast %half to f32 : (tensor<?x5xf16>) -> !v
  return %0, %1 : !v, !v
}

// CHECK-LABEL: @division
// CHECK: %[[EIGHTH:.*]] = kiln.constant dense<1.250000e-01>
// CHECK: kiln.mul %arg0, %[[EIGHTH]]
// CHECK: kiln.div %arg0
func.func @division(%x: !v) -> (!v, !v) {
  %eight = kiln.constant dense<8.0> : !s
  %three = kiln.constant dense<3.0> : !s
  %0 = kiln.div %x, %eight : (!v, !s) -> !v
  %1 = kiln.div %x, %three : (!v, !s) -> !v
  return %0, %1 : !v, !v
}

// CHECK-LABEL: @powers
// CHECK: %[[SQUARE:.*]] = kiln.mul %arg0, %arg0
// CHECK: kiln.mul %[[SQUARE]], %arg0
// CHECK: kiln.sqrt %[[SQUARE]]
// CHECK-NOT: kiln.select
// CHECK: kiln.div %{{.*}}, %arg0
// CHECK: kiln.pow
func.func @powers(%x: !v) -> (!v, !v, !v, !v) {
  %two = kiln.constant dense<2.0> : !s
  %three = kiln.constant dense<3.0> : !s
  %half = kiln.constant dense<0.5> : !s
  %inverse = kiln.constant dense<-1.0> : !s
  %other = kiln.constant dense<2.5> : !s
  %square = kiln.pow %x, %two : (!v, !s) -> !v
  %0 = kiln.pow %x, %three : (!v, !s) -> !v
  %1 = kiln.pow %square, %half : (!v, !s) -> !v
  %2 = kiln.pow %x, %inverse : (!v, !s) -> !v
  %3 = kiln.pow %x, %other : (!v, !s) -> !v
  return %0, %1, %2, %3 : !v, !v, !v, !v
}

// pow(-inf, 0.5) is inf, but sqrt(-inf) is NaN.
// CHECK-LABEL: @root_of_any_sign
// CHECK: kiln.sqrt
// CHECK: kiln.select
func.func @root_of_any_sign(%x: !v) -> !v {
  %half = kiln.constant dense<0.5> : !s
  %0 = kiln.pow %x, %half : (!v, !s) -> !v
  return %0 : !v
}
