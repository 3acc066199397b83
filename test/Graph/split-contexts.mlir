// RUN: kiln-opt %s --kiln-split-contexts | FileCheck %s

!cache = tensor<64x2x16x32xf32>
!one = tensor<1xi32>

// One token and 1024 keys.
// CHECK-LABEL: func @long_context
// CHECK:       %[[N:.*]] = arith.constant 8 : index
// CHECK:       %[[PARTS:.*]] = kiln.paged_attention {{.*}} parts %[[N]] scale {{.*}} -> tensor<1x4x?x9xf32>
// CHECK:       kiln.merge_attention %[[PARTS]]
func.func @long_context(%q: tensor<1x4x8xf32>, %cache: !cache, %table: tensor<1x32xi32>, %at: !one) -> tensor<1x4x8xf32> {
  %y = kiln.paged_attention %q, %cache at %table, %at, %at scale 1.0
      : (tensor<1x4x8xf32>, !cache, tensor<1x32xi32>, !one, !one) -> tensor<1x4x8xf32>
  return %y : tensor<1x4x8xf32>
}

// CHECK-LABEL: func @dynamic
// CHECK:       tensor.dim
// CHECK:       kiln.paged_attention {{.*}} parts
// CHECK:       kiln.merge_attention
func.func @dynamic(%q: tensor<?x4x8xf32>, %cache: !cache, %table: tensor<?x?xi32>, %at: tensor<?xi32>) -> tensor<?x4x8xf32> {
  %y = kiln.paged_attention %q, %cache at %table, %at, %at scale 1.0
      : (tensor<?x4x8xf32>, !cache, tensor<?x?xi32>, tensor<?xi32>, tensor<?xi32>) -> tensor<?x4x8xf32>
  return %y : tensor<?x4x8xf32>
}

// CHECK-LABEL: func @short_window
// CHECK-NOT:   parts
func.func @short_window(%q: tensor<1x4x8xf32>, %cache: !cache, %table: tensor<1x32xi32>, %at: !one) -> tensor<1x4x8xf32> {
  %y = kiln.paged_attention %q, %cache at %table, %at, %at scale 1.0 window 200
      : (tensor<1x4x8xf32>, !cache, tensor<1x32xi32>, !one, !one) -> tensor<1x4x8xf32>
  return %y : tensor<1x4x8xf32>
}

// CHECK-LABEL: func @many_tokens
// CHECK-NOT:   parts
func.func @many_tokens(%q: tensor<99x4x8xf32>, %cache: !cache, %table: tensor<1x32xi32>, %at: tensor<99xi32>) -> tensor<99x4x8xf32> {
  %y = kiln.paged_attention %q, %cache at %table, %at, %at scale 1.0
      : (tensor<99x4x8xf32>, !cache, tensor<1x32xi32>, tensor<99xi32>, tensor<99xi32>) -> tensor<99x4x8xf32>
  return %y : tensor<99x4x8xf32>
}
