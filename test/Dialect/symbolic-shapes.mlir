// Sizes that shape inference proves constant become static types.
// RUN: kiln-opt %s --kiln-fold-constants | FileCheck %s

// CHECK-LABEL: @reshape_with_a_quotient
// CHECK-SAME: -> tensor<?x?x12x32xf32>
func.func @reshape_with_a_quotient(%x: tensor<?x?x384xf32>) -> tensor<?x?x?x32xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c32 = arith.constant 32 : index
  %c384 = arith.constant 384 : index
  %b = tensor.dim %x, %c0 : tensor<?x?x384xf32>
  %s = tensor.dim %x, %c1 : tensor<?x?x384xf32>
  %bs = arith.muli %b, %s : index
  %sb = arith.muli %s, %b : index
  %all = arith.muli %bs, %c384 : index
  %rest = arith.muli %c32, %sb : index
  %heads = arith.floordivsi %all, %rest : index
  %0 = kiln.reshape %x to [%b, %s, %heads, 32] : tensor<?x?x384xf32> -> tensor<?x?x?x32xf32>
  return %0 : tensor<?x?x?x32xf32>
}

!image = tensor<1x2x?xf32>

// (2n + 3 - 3) / 2 + 1 - n
// CHECK-LABEL: @concat_pad_and_window
// CHECK-NEXT: arith.constant 1 : index
// CHECK-NEXT: return
func.func @concat_pad_and_window(%x: !image, %w: tensor<2x2x3xf32>) -> index {
  %c2 = arith.constant 2 : index
  %0 = kiln.concat %x, %x axis 2 : (!image, !image) -> !image
  %1 = kiln.pad %0 low [0, 0, 1] high [0, 0, 0] value(0.0 : f32) : !image -> !image
  %2 = kiln.conv %1, %w strides [2] dilations [1] pads [1, 1] : (!image, tensor<2x2x3xf32>) -> !image
  %after = tensor.dim %2, %c2 : !image
  %before = tensor.dim %x, %c2 : !image
  %difference = arith.subi %after, %before : index
  return %difference : index
}

!m = tensor<?x?xf32>

// CHECK-LABEL: @names
// CHECK: %[[ZERO:.*]] = arith.constant 0 : index
// CHECK: return %[[ZERO]], %{{.*}} : index, index
// CHECK-NOT: kiln.
func.func @names(%x: !m {kiln.dims = ["n", ""]}, %y: !m {kiln.dims = ["", "n"]}) -> (index, index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %0 = kiln.matmul %x, %y : (!m, !m) -> !m
  %rows = tensor.dim %0, %c0 : !m
  %columns = tensor.dim %0, %c1 : !m
  %depth = tensor.dim %x, %c1 : !m
  %zero = arith.subi %rows, %columns : index
  %unknown = arith.subi %rows, %depth : index
  return %zero, %unknown : index, index
}
