// RUN: kiln-opt %s --kiln-swap-operands --split-input-file | FileCheck %s

!w = tensor<301x97xf32>
!wt = tensor<97x301xf32>

// CHECK-LABEL: func @few_rows
// CHECK-SAME:    (%[[X:.*]]: tensor<2x5x97xf32>, %[[W:.*]]: tensor
// CHECK:       %[[ROWS:.*]] = kiln.reshape %[[X]] to [10, 97]
// CHECK:       %[[COLUMNS:.*]] = kiln.transpose %[[ROWS]] [1, 0]
// CHECK:       %[[Y:.*]] = kiln.matmul %[[W]], %[[COLUMNS]] {{.*}} -> tensor<301x10xf32>
// CHECK:       kiln.transpose %[[Y]] [1, 0]
func.func @few_rows(%x: tensor<2x5x97xf32>, %w: !w) -> tensor<2x5x301xf32> {
  %t = kiln.transpose %w [1, 0] : (!w) -> !wt
  %y = kiln.matmul %x, %t : (tensor<2x5x97xf32>, !wt) -> tensor<2x5x301xf32>
  return %y : tensor<2x5x301xf32>
}

// CHECK-LABEL: func @one_row_or_many_or_unknown
// CHECK-COUNT-3: kiln.matmul {{.*}} tensor<97x301xf32>)
func.func @one_row_or_many_or_unknown(%a: tensor<1x97xf32>, %b: tensor<99x97xf32>, %c: tensor<?x97xf32>, %w: !w)
    -> (tensor<1x301xf32>, tensor<99x301xf32>, tensor<?x301xf32>) {
  %t = kiln.transpose %w [1, 0] : (!w) -> !wt
  %0 = kiln.matmul %a, %t : (tensor<1x97xf32>, !wt) -> tensor<1x301xf32>
  %1 = kiln.matmul %b, %t : (tensor<99x97xf32>, !wt) -> tensor<99x301xf32>
  %2 = kiln.matmul %c, %t : (tensor<?x97xf32>, !wt) -> tensor<?x301xf32>
  return %0, %1, %2 : tensor<1x301xf32>, tensor<99x301xf32>, tensor<?x301xf32>
}

// -----

// CHECK-LABEL: func @a_gpu_packs_nothing
// CHECK:       kiln.matmul {{.*}} -> tensor<10x301xf32>
module attributes {kiln.target = "sm_80"} {
  func.func @a_gpu_packs_nothing(%x: tensor<10x97xf32>, %w: tensor<301x97xf32>) -> tensor<10x301xf32> {
    %t = kiln.transpose %w [1, 0] : (tensor<301x97xf32>) -> tensor<97x301xf32>
    %y = kiln.matmul %x, %t : (tensor<10x97xf32>, tensor<97x301xf32>) -> tensor<10x301xf32>
    return %y : tensor<10x301xf32>
  }
}
