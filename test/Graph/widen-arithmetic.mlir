// RUN: kiln-opt %s --kiln-widen-arithmetic | FileCheck %s
// RUN: kiln-opt %s --kiln-widen-arithmetic --kiln-fuse --kiln-to-linalg | FileCheck %s --check-prefix=KERNEL

!x = tensor<?x3xf16>
!wide = tensor<?x3xf32>
!w = tensor<3x3xf16>

// The bias is widened where it is read, and the one kernel rounds only once.
// CHECK-LABEL: @biased_product
// CHECK-NEXT: %[[SUMS:.*]] = kiln.matmul {{.*}} -> tensor<?x3xf16>
// CHECK-NEXT: %[[WIDE:.*]] = kiln.cast %[[SUMS]] to f32
// CHECK-NEXT: %[[BIAS:.*]] = kiln.cast %arg2 to f32
// CHECK-NEXT: %[[Y:.*]] = kiln.add %[[WIDE]], %[[BIAS]]
// CHECK-NEXT: kiln.cast %[[Y]] to f16
// KERNEL: module @kernels
// KERNEL-NEXT: func @matmul_cast_add
// KERNEL: arith.truncf
// KERNEL-NOT: arith.truncf
// KERNEL: return
func.func @biased_product(%x: !x, %w: !w, %b: tensor<3xf16>) -> !x {
  %0 = kiln.matmul %x, %w : (!x, !w) -> !x
  %1 = kiln.add %0, %b : (!x, tensor<3xf16>) -> !x
  return %1 : !x
}

// CHECK-LABEL: @through_moves_and_choices
// CHECK: kiln.exp {{.*}} : tensor<?x3xf32>
// CHECK: kiln.pad {{.*}} value(1.000000e+00 : f32)
// CHECK: kiln.reduce max {{.*}} -> tensor<?x1xf32>
// CHECK: kiln.log {{.*}} : tensor<?x1xf32>
func.func @through_moves_and_choices(%x: !x) -> tensor<?x1xf16> {
  %0 = kiln.exp %x : !x
  %1 = kiln.pad %0 low [0, 0] high [0, 1] value(1.0 : f16) : !x -> tensor<?x4xf16>
  %2 = kiln.reduce max %1 axes [1] : (tensor<?x4xf16>) -> tensor<?x1xf16>
  %3 = kiln.log %2 : tensor<?x1xf16>
  return %3 : tensor<?x1xf16>
}

// CHECK-LABEL: @rounded_for_one_is_rounded_for_all
// CHECK-NOT: f32
// CHECK: return
func.func @rounded_for_one_is_rounded_for_all(%x: !x) -> (!x, tensor<?x1xf16>) {
  %0 = kiln.exp %x : !x
  %1 = kiln.reduce max %0 axes [1] : (!x) -> tensor<?x1xf16>
  %2 = kiln.sub %0, %1 : (!x, tensor<?x1xf16>) -> !x
  return %2, %1 : !x, tensor<?x1xf16>
}

// CHECK-LABEL: @only_optional_casts_go
// CHECK: %[[ROUNDED:.*]] = kiln.cast %arg1 to f16
// CHECK: %[[WIDE:.*]] = kiln.cast %[[ROUNDED]] to f32
// CHECK: kiln.add %arg0, %[[WIDE]]
func.func @only_optional_casts_go(%a: !wide, %b: !wide) -> !x {
  %0 = kiln.cast %a to f16 {optional} : (!wide) -> !x
  %1 = kiln.cast %b to f16 : (!wide) -> !x
  %2 = kiln.add %0, %1 : (!x, !x) -> !x
  return %2 : !x
}

// CHECK-LABEL: @scatters
// CHECK: kiln.scatter {{.*}} combine sum {{.*}} -> tensor<5xf64>
// CHECK: kiln.scatter {{.*}} combine max {{.*}} -> tensor<5xf32>
// CHECK: kiln.scatter {{.*}} combine sum {{.*}} -> tensor<5xf32>
func.func @scatters(%x: tensor<5xf32>, %many: tensor<?xi64>, %u: tensor<?xf32>, %few: tensor<5xi64>) -> tensor<5xf32> {
  %0 = kiln.scatter %x, %many, %u axis 0 combine sum : (tensor<5xf32>, tensor<?xi64>, tensor<?xf32>) -> tensor<5xf32>
  %1 = kiln.scatter %0, %many, %u axis 0 combine max : (tensor<5xf32>, tensor<?xi64>, tensor<?xf32>) -> tensor<5xf32>
  %2 = kiln.scatter %1, %few, %x axis 0 combine sum : (tensor<5xf32>, tensor<5xi64>, tensor<5xf32>) -> tensor<5xf32>
  return %2 : tensor<5xf32>
}
