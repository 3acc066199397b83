// DEFINE: %{pack} = kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-select-schedule --kiln-pack-operands
// RUN: %{pack} | FileCheck %s --check-prefix=PACKED
// RUN: %{pack} --kiln-generate-loops | FileCheck %s

module attributes {kiln.target = "avx2"} {

// Winograd gets each channel's gain and the plain weights, besides the transformed ones.
// The gains are 9 and 12, times 2^24.
// PACKED-LABEL: func.func @guarded
// PACKED: kiln.constant dense<[0x4D100000, 0x4D400000]>
// PACKED: func.func @conv({{.*}}: tensor<2xf32>, {{.*}}: tensor<1x3x3x2x8xf32>, {{.*}}: tensor<1x4x4x2x8xf32>)
// CHECK-LABEL: func.func @conv(
// CHECK: arith.cmpf ugt
func.func @guarded(%x: tensor<1x6x6x2xf32>) -> tensor<1x4x4x2xf32> {
  %w = kiln.constant dense<[[[[3.0, 3.0, 3.0], [3.0, 3.0, 3.0], [3.0, 3.0, 3.0]], [[4.0, 4.0, 4.0], [4.0, 4.0, 4.0], [4.0, 4.0, 4.0]]],
                            [[[0.0, 0.0, 0.0], [0.0, 3.0, 0.0], [0.0, 0.0, 0.0]], [[0.0, 0.0, 0.0], [0.0, 4.0, 0.0], [0.0, 0.0, 0.0]]]]>
      : tensor<2x2x3x3xf32>
  %y = kiln.conv %x, %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] channels_last
      {kiln.schedule = #kiln.schedule<winograd2, tile = [4, 8], task = [4, 8], pack = true>}
      : (tensor<1x6x6x2xf32>, tensor<2x2x3x3xf32>) -> tensor<1x4x4x2xf32>
  return %y : tensor<1x4x4x2xf32>
}

// Only a long sum has totals in f64.
// CHECK-LABEL: func.func @matmul(
// CHECK-NOT: f64
func.func @short(%a: tensor<1x2048xf32>, %b: tensor<2048x8xf32>) -> tensor<1x8xf32> {
  %y = kiln.matmul %a, %b : (tensor<1x2048xf32>, tensor<2048x8xf32>) -> tensor<1x8xf32>
  return %y : tensor<1x8xf32>
}

// CHECK-LABEL: func.func @matmul_1(
// CHECK: affine.for {{.*}} = 0 to 2049 step 1024
// CHECK: arith.addf {{.*}} : vector<8xf64>
func.func @long(%a: tensor<1x2049xf32>, %b: tensor<2049x8xf32>) -> tensor<1x8xf32> {
  %y = kiln.matmul %a, %b : (tensor<1x2049xf32>, tensor<2049x8xf32>) -> tensor<1x8xf32>
  return %y : tensor<1x8xf32>
}
}
