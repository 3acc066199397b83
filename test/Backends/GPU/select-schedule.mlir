// RUN: kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-gpu-select-schedule --mlir-print-local-scope \
// RUN:   | FileCheck %s --implicit-check-not=kiln.attention

!heads = tensor<1x2x16x8xf64>
module attributes {kiln.target = "sm_80"} {
// CHECK-LABEL: module @kernels

// A thread takes 16 bytes.
// CHECK: @relu({{.*}}<map, tile = [1, 8], task = [256, 1]>
func.func @halves(%x: tensor<1024x1023xf16>) -> tensor<1024x1023xf16> {
  %y = kiln.relu %x : tensor<1024x1023xf16>
  return %y : tensor<1024x1023xf16>
}

// Rows of 6 would leave every other vector of 4 misaligned.
// CHECK: @add({{.*}}<map, tile = [1, 2], task = [32, 1]>
func.func @odd(%x: tensor<9x6xf32>, %bias: tensor<6xf32>) -> tensor<9x6xf32> {
  %y = kiln.add %x, %bias : (tensor<9x6xf32>, tensor<6xf32>) -> tensor<9x6xf32>
  return %y : tensor<9x6xf32>
}

// A warp takes a short row, and a block a long one.
// CHECK: @layer_norm({{.*}}<map, tile = [1, 4], task = [8, 32], unroll = 6>
// CHECK: @softmax({{.*}}<map, tile = [1, 4], task = [1, 512], unroll = 4>
func.func @rows(%x: tensor<4096x768xf32>, %z: tensor<2x32000xf32>) -> (tensor<4096x768xf32>, tensor<2x32000xf32>) {
  %0 = kiln.layer_norm %x axes [1] epsilon 0.01 : tensor<4096x768xf32>
  %1 = kiln.softmax %z axis 1 : tensor<2x32000xf32>
  return %0, %1 : tensor<4096x768xf32>, tensor<2x32000xf32>
}

// CHECK: @exp({{.*}}<map, tile = [1, 1], task = [64, 1]>
func.func @given(%x: tensor<64xf32>) -> tensor<64xf32> {
  %y = kiln.exp %x {kiln.schedule = #kiln.schedule<map, tile = [1, 1], task = [64, 1]>} : tensor<64xf32>
  return %y : tensor<64xf32>
}

// CHECK: @attention({{.*}}<map, tile = [1, 2]
// CHECK:   math.exp
func.func @doubles(%q: !heads, %k: !heads) -> !heads {
  %y = kiln.attention %q, %k, %k scale 0.5 : (!heads, !heads, !heads) -> !heads
  return %y : !heads
}
}
