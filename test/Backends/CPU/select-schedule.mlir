// DEFINE: %{select} = --kiln-fuse --kiln-to-linalg --kiln-select-schedule --kiln-verify-schedule
// RUN: sed 's/TARGET/"avx2"/' %s | kiln-opt %{select} | FileCheck %s --check-prefixes=CHECK,AVX2
// RUN: sed 's/TARGET/"avx512"/' %s | kiln-opt %{select} | FileCheck %s --check-prefixes=CHECK,AVX512
// RUN: sed 's/TARGET/"avx2", kiln.no_winograd/' %s | kiln-opt %{select} | FileCheck %s --check-prefix=DIRECT

!image = tensor<1x30x30x64xf32>
!filters = tensor<64x64x3x3xf32>
!heads = tensor<1x2x?x64xf32>
module attributes {kiln.target = TARGET} {

// Large weights stream past a block of rows, in slices.
// AVX2:        func.func @matmul({{.*}}<contraction, tile = [6, 16], {{.*}} depth = {{.*}} outer = columns, pack = true, prefetch = true, stage = true>
// AVX512:      func.func @matmul({{.*}}<contraction, tile = [{{6, 64|8, 48}}],
func.func @large(%a: tensor<131x4096xf32>, %b: tensor<4096x768xf32>) -> tensor<131x768xf32> {
  %0 = kiln.matmul %a, %b : (tensor<131x4096xf32>, tensor<4096x768xf32>) -> tensor<131x768xf32>
  return %0 : tensor<131x768xf32>
}

// One row takes a wide tile, and reads an operand that is no constant in place.
// CHECK:       func.func @matmul_1({{.*}}<contraction, tile = [1, {{[0-9][0-9]+}}], {{.*}} outer = columns>
func.func @one_row(%a: tensor<1x999xf32>, %b: tensor<999x1024xf32>) -> tensor<1x1024xf32> {
  %0 = kiln.matmul %a, %b : (tensor<1x999xf32>, tensor<999x1024xf32>) -> tensor<1x1024xf32>
  return %0 : tensor<1x1024xf32>
}

// A matrix times a vector is a set of dot products.
// CHECK:       func.func @matmul_2({{.*}}<map,
func.func @one_column(%a: tensor<50x999xf32>, %b: tensor<999x1xf32>) -> tensor<50x1xf32> {
  %0 = kiln.matmul %a, %b : (tensor<50x999xf32>, tensor<999x1xf32>) -> tensor<50x1xf32>
  return %0 : tensor<50x1xf32>
}

// With wide vectors, a short depth leaves no time for prefetches.
// AVX2:        func.func @matmul_3({{.*}} pack = true, prefetch = true>
// AVX512:      func.func @matmul_3({{.*}} pack = true>
func.func @shallow(%a: tensor<900x16xf32>, %b: tensor<16x96xf32>) -> tensor<900x96xf32> {
  %0 = kiln.matmul %a, %b : (tensor<900x16xf32>, tensor<16x96xf32>) -> tensor<900x96xf32>
  return %0 : tensor<900x96xf32>
}

// A lone tile of several rows fetches the next panel while it multiplies.
// CHECK:       func.func @matmul_4({{.*}} tile = [4, {{.*}} outer = columns, pack = true, prefetch = true>
func.func @few_rows(%a: tensor<4x512xf32>) -> tensor<4x1024xf32> {
  %b = kiln.constant dense<0.5> : tensor<512x1024xf32>
  %0 = kiln.matmul %a, %b : (tensor<4x512xf32>, tensor<512x1024xf32>) -> tensor<4x1024xf32>
  return %0 : tensor<4x1024xf32>
}

// Winograd needs constant weights.
// AVX2:        func.func @conv({{.*}}<winograd4, tile = [{{[1-8]}},
// AVX512:      func.func @conv({{.*}}<winograd4, tile = [13, 32],
// DIRECT:      func.func @conv({{.*}}<contraction,
// CHECK:       func.func @conv_relu({{.*}}<contraction,
func.func @windows(%x: !image, %fed: !filters) -> (tensor<1x28x28x64xf32>, tensor<1x28x28x64xf32>) {
  %w = kiln.constant dense<0.5> : !filters
  %0 = kiln.conv %x, %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] channels_last
      : (!image, !filters) -> tensor<1x28x28x64xf32>
  %1 = kiln.conv %x, %fed strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] channels_last
      : (!image, !filters) -> tensor<1x28x28x64xf32>
  %2 = kiln.relu %1 : tensor<1x28x28x64xf32>
  return %0, %2 : tensor<1x28x28x64xf32>, tensor<1x28x28x64xf32>
}

// CHECK:       func.func @attention({{.*}}<attention,
// A schedule that the user wrote stays.
// CHECK:       func.func @exp({{.*}}<map, tile = [1, 2], task = [3, 5]>
func.func @others(%x: !heads) -> (!heads, !heads) {
  %0 = kiln.attention %x, %x, %x scale 1.0 : (!heads, !heads, !heads) -> !heads
  %1 = kiln.exp %x {kiln.schedule = #kiln.schedule<map, tile = [1, 2], task = [3, 5]>} : !heads
  return %0, %1 : !heads, !heads
}
}
