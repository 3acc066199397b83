// RUN: kiln-opt %s --kiln-simplify | FileCheck %s
// RUN: kiln-opt %s --kiln-simplify=for-fusion=false | FileCheck %s --check-prefix=EARLY
// RUN: kiln-opt %s --kiln-simplify --mlir-print-debuginfo --mlir-print-local-scope | FileCheck %s --check-prefix=NAMES

!v = tensor<?x6xf32>
!m = tensor<4x6xf32>

// CHECK-LABEL: @no_ops
// CHECK-NEXT: return %arg0
func.func @no_ops(%x: !v, %empty: tensor<?x0xf32>) -> !v {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : !v
  %0 = kiln.reshape %x to [%n, 6] : !v -> !v
  %1 = kiln.broadcast %0 to [%n, 6] : !v -> !v
  %2 = kiln.transpose %1 [0, 1] : (!v) -> !v
  %3 = kiln.slice %2 offsets [0, 0] sizes [%n, 6] strides [1, 1] : !v -> !v
  %4 = kiln.pad %3 low [0, 0] high [0, 0] value(1.0 : f32) : !v -> !v
  %5 = kiln.concat %4, %empty axis 1 : (!v, tensor<?x0xf32>) -> !v
  return %5 : !v
}

// CHECK-LABEL: @same_type_other_elements
// CHECK: kiln.slice
// CHECK: kiln.broadcast
// CHECK: kiln.pad
// CHECK: kiln.concat
func.func @same_type_other_elements(%x: !v, %y: !v) -> !v {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : !v
  %m = tensor.dim %y, %c0 : !v
  %0 = kiln.slice %x offsets [0, 5] sizes [%n, 6] strides [1, -1] : !v -> !v
  %1 = kiln.broadcast %0 to [%m, 6] : !v -> !v
  %2 = kiln.pad %1 low [1, 0] high [0, 0] value(1.0 : f32) : !v -> !v
  %3 = kiln.concat %2, %y axis 0 : (!v, !v) -> !v
  return %3 : !v
}

// CHECK-LABEL: @reshapes
// CHECK-NEXT: kiln.reshape %arg0 to [3, 8]
// CHECK-NEXT: return
// NAMES: kiln.reshape {{.*}} loc(fused["flatten", "split"])
func.func @reshapes(%x: !m) -> tensor<3x8xf32> {
  %0 = kiln.reshape %x to [24] : !m -> tensor<24xf32> loc("flatten")
  %1 = kiln.reshape %0 to [3, 8] : tensor<24xf32> -> tensor<3x8xf32> loc("split")
  return %1 : tensor<3x8xf32>
}

// CHECK-LABEL: @transposes
// CHECK-NEXT: %[[T:.*]] = kiln.transpose %arg0 [2, 1, 0]
// CHECK-NEXT: return %arg0, %[[T]]
func.func @transposes(%x: tensor<2x3x5xf32>) -> (tensor<2x3x5xf32>, tensor<5x3x2xf32>) {
  %0 = kiln.transpose %x [1, 2, 0] : (tensor<2x3x5xf32>) -> tensor<3x5x2xf32>
  %1 = kiln.transpose %0 [2, 0, 1] : (tensor<3x5x2xf32>) -> tensor<2x3x5xf32>
  %2 = kiln.transpose %0 [1, 0, 2] : (tensor<3x5x2xf32>) -> tensor<5x3x2xf32>
  return %1, %2 : tensor<2x3x5xf32>, tensor<5x3x2xf32>
}

// CHECK-LABEL: @unit_transposes
// CHECK: kiln.reshape %arg0
// CHECK: kiln.transpose %arg0 [2, 1, 0]
func.func @unit_transposes(%x: tensor<?x1x5xf32>) -> (tensor<?x5x1xf32>, tensor<5x1x?xf32>) {
  %0 = kiln.transpose %x [0, 2, 1] : (tensor<?x1x5xf32>) -> tensor<?x5x1xf32>
  %1 = kiln.transpose %x [2, 1, 0] : (tensor<?x1x5xf32>) -> tensor<5x1x?xf32>
  return %0, %1 : tensor<?x5x1xf32>, tensor<5x1x?xf32>
}

// CHECK-LABEL: @slices
// CHECK-NEXT: kiln.slice %arg0 offsets [16] sizes [3] strides [-6]
// CHECK-NEXT: kiln.slice %arg0 offsets [1] sizes [6] strides [3]
// CHECK-NEXT: kiln.slice %{{.*}} offsets [%arg1]
func.func @slices(%x: tensor<20xf32>, %i: index) -> (tensor<3xf32>, tensor<3xf32>) {
  %0 = kiln.slice %x offsets [1] sizes [6] strides [3] : tensor<20xf32> -> tensor<6xf32>
  %1 = kiln.slice %0 offsets [5] sizes [3] strides [-2] : tensor<6xf32> -> tensor<3xf32>
  %same = kiln.slice %x offsets [1] sizes [6] strides [3] : tensor<20xf32> -> tensor<6xf32>
  %2 = kiln.slice %same offsets [%i] sizes [3] strides [1] : tensor<6xf32> -> tensor<3xf32>
  return %1, %2 : tensor<3xf32>, tensor<3xf32>
}

// CHECK-LABEL: @reshape_between_transposes
// CHECK-NEXT: kiln.reshape %arg0 to [2, 15, 7]
// CHECK-NEXT: return
func.func @reshape_between_transposes(%x: tensor<2x3x5x7xf32>) -> tensor<2x15x7xf32> {
  %0 = kiln.transpose %x [0, 3, 1, 2] : (tensor<2x3x5x7xf32>) -> tensor<2x7x3x5xf32>
  %1 = kiln.reshape %0 to [2, 7, 15] : tensor<2x7x3x5xf32> -> tensor<2x7x15xf32>
  %2 = kiln.transpose %1 [0, 2, 1] : (tensor<2x7x15xf32>) -> tensor<2x15x7xf32>
  return %2 : tensor<2x15x7xf32>
}

// CHECK-LABEL: @reshape_merges_reordered_axes
// CHECK-NEXT: kiln.transpose
// CHECK-NEXT: kiln.reshape
func.func @reshape_merges_reordered_axes(%x: tensor<2x3x5xf32>) -> tensor<2x15xf32> {
  %0 = kiln.transpose %x [0, 2, 1] : (tensor<2x3x5xf32>) -> tensor<2x5x3xf32>
  %1 = kiln.reshape %0 to [2, 15] : tensor<2x5x3xf32> -> tensor<2x15xf32>
  return %1 : tensor<2x15xf32>
}

// CHECK-LABEL: @broadcasts
// CHECK-NEXT: %[[EXP:.*]] = kiln.exp %arg0 : tensor<6xf32>
// CHECK-NEXT: kiln.broadcast %[[EXP]] to [2, 4, 6]
// CHECK-NEXT: kiln.add %[[EXP]], %arg1
func.func @broadcasts(%x: tensor<6xf32>, %y: !m) -> (tensor<2x4x6xf32>, !m) {
  %0 = kiln.broadcast %x to [4, 6] : tensor<6xf32> -> !m
  %1 = kiln.exp %0 : !m
  %2 = kiln.broadcast %1 to [2, 4, 6] : !m -> tensor<2x4x6xf32>
  %3 = kiln.add %1, %y : (!m, !m) -> !m
  return %2, %3 : tensor<2x4x6xf32>, !m
}

// The first dimension of %x may be 1, which an add would not stretch.
// CHECK-LABEL: @broadcast_decided_at_run_time
// CHECK-NEXT: kiln.broadcast
// CHECK-NEXT: kiln.add
func.func @broadcast_decided_at_run_time(%x: !v, %y: !m) -> !m {
  %0 = kiln.broadcast %x to [4, 6] : !v -> !m
  %1 = kiln.add %0, %y : (!m, !m) -> !m
  return %1 : !m
}

!q = tensor<2x3x8x4xf32>
!full = tensor<2x1x8x8xi1>

// CHECK-LABEL: @masks
// CHECK-NOT: kiln.broadcast
// CHECK: kiln.attention %arg0, %arg0, %arg0 mask %arg1 scale
// CHECK: kiln.attention %arg0, %arg0, %arg0 scale
// CHECK: kiln.attention %arg0, %arg0, %arg0 mask
func.func @masks(%q: !q, %mask: tensor<2x1x1x8xi1>) -> (!q, !q, !q) {
  %true = kiln.constant dense<true> : !full
  %false = kiln.constant dense<false> : !full
  %both = kiln.bitwise and %true, %mask : (!full, tensor<2x1x1x8xi1>) -> !full
  %0 = kiln.attention %q, %q, %q mask %both scale 0.5 : (!q, !q, !q, !full) -> !q
  %1 = kiln.attention %q, %q, %q mask %true scale 0.5 : (!q, !q, !q, !full) -> !q
  %2 = kiln.attention %q, %q, %q mask %false scale 0.5 : (!q, !q, !q, !full) -> !q
  return %0, %1, %2 : !q, !q, !q
}

// CHECK-LABEL: @matmul_broadcasts
// CHECK-NEXT: kiln.matmul %arg0, %arg1
// CHECK-NEXT: kiln.broadcast %arg2
func.func @matmul_broadcasts(%x: tensor<2x3x4xf32>, %w: !m, %row: tensor<1x6xf32>)
    -> (tensor<2x3x6xf32>, tensor<2x3x6xf32>) {
  %batch = kiln.broadcast %w to [2, 4, 6] : !m -> tensor<2x4x6xf32>
  %0 = kiln.matmul %x, %batch : (tensor<2x3x4xf32>, tensor<2x4x6xf32>) -> tensor<2x3x6xf32>
  %rows = kiln.broadcast %row to [4, 6] : tensor<1x6xf32> -> !m
  %1 = kiln.matmul %x, %rows : (tensor<2x3x4xf32>, !m) -> tensor<2x3x6xf32>
  return %0, %1 : tensor<2x3x6xf32>, tensor<2x3x6xf32>
}

!split = tensor<2x2x6xf32>

// CHECK-LABEL: @epilogue_after_reshape
// CHECK: %[[PRODUCT:.*]] = kiln.matmul
// CHECK: kiln.add %[[PRODUCT]]
// CHECK: %[[RELU:.*]] = kiln.relu
// CHECK-NEXT: kiln.reshape %[[RELU]] to [2, 2, 6]
// EARLY-LABEL: @epilogue_after_reshape
// EARLY: kiln.matmul
// EARLY-NEXT: kiln.reshape
// EARLY-NEXT: kiln.add
func.func @epilogue_after_reshape(%x: tensor<4x4xf32>, %w: !m, %bias: tensor<6xf32>) -> !split {
  %0 = kiln.matmul %x, %w : (tensor<4x4xf32>, !m) -> !m
  %1 = kiln.reshape %0 to [2, 2, 6] : !m -> !split
  %2 = kiln.add %1, %bias : (!split, tensor<6xf32>) -> !split
  %3 = kiln.relu %2 : !split
  return %3 : !split
}

// CHECK-LABEL: @operand_spans_half_a_group
// CHECK-NEXT: kiln.matmul
// CHECK-NEXT: kiln.reshape
// CHECK-NEXT: kiln.add
func.func @operand_spans_half_a_group(%x: tensor<4x4xf32>, %w: !m, %bias: tensor<2x6xf32>) -> !split {
  %0 = kiln.matmul %x, %w : (tensor<4x4xf32>, !m) -> !m
  %1 = kiln.reshape %0 to [2, 2, 6] : !m -> !split
  %2 = kiln.add %1, %bias : (!split, tensor<2x6xf32>) -> !split
  return %2 : !split
}

// CHECK-LABEL: @producer_of_a_reduction
// CHECK-NEXT: kiln.reshape %arg0
// CHECK-NEXT: kiln.exp
// CHECK-NEXT: kiln.reduce
func.func @producer_of_a_reduction(%x: !m) -> tensor<2x1x6xf32> {
  %0 = kiln.exp %x : !m
  %1 = kiln.reshape %0 to [2, 2, 6] : !m -> !split
  %2 = kiln.reduce sum %1 axes [1] : (!split) -> tensor<2x1x6xf32>
  return %2 : tensor<2x1x6xf32>
}

// CHECK-LABEL: @epilogue_stays_with_its_product
// CHECK-NEXT: kiln.matmul
// CHECK-NEXT: kiln.exp
// CHECK-NEXT: kiln.reshape
func.func @epilogue_stays_with_its_product(%x: tensor<4x4xf32>, %w: !m) -> tensor<2x1x6xf32> {
  %0 = kiln.matmul %x, %w : (tensor<4x4xf32>, !m) -> !m
  %1 = kiln.exp %0 : !m
  %2 = kiln.reshape %1 to [2, 2, 6] : !m -> !split
  %3 = kiln.reduce sum %2 axes [1] : (!split) -> tensor<2x1x6xf32>
  return %3 : tensor<2x1x6xf32>
}
