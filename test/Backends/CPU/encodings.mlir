// DEFINE: %{lower} = kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-separate-sparse --kiln-select-schedule
// RUN: %{lower} | FileCheck %s --check-prefix=AVX2
// RUN: sed 's/"avx2"/"cascadelake"/' %s | kiln-opt --kiln-fuse --kiln-to-linalg --kiln-select-schedule \
// RUN:   | FileCheck %s --check-prefix=VNNI
// RUN: %{lower} --kiln-pack-operands | FileCheck %s --check-prefix=PACKED
// RUN: %{lower} --kiln-pack-operands --kiln-generate-loops | FileCheck %s --check-prefix=LOOPS

module attributes {kiln.target = "avx2"} {

// Four parts share each byte. The lane of a column holds 1 + 2 in the first
// plane of its first three bytes, and nothing beyond the depth.
// PACKED-LABEL: func.func @ternary
// PACKED: kiln.constant dense<{{\[\[}}3, 3, 3, 0, 3, 3, 3, 0, 0, 0,
// AVX2: func.func @quantized_matmul({{.*}} instruction = dot4, bits = 2>
// VNNI: func.func @quantized_matmul({{.*}} instruction = dot4, bits = 2>
// LOOPS-LABEL: func.func @quantized_matmul(
// LOOPS: arith.andi
// LOOPS: "llvm.x86.avx2.pmadd.ub.sw"
func.func @ternary(%x: tensor<4x3xi8>) -> tensor<4x2xi32> {
  %w = kiln.constant dense<1> : tensor<3x2xi8>
  %y = kiln.quantized_matmul %x, %w {kiln.schedule = #kiln.schedule<contraction, tile = [4, 16], task = [4, 16],
      depth = 16, pack = true, instruction = dot4, bits = 2>} : (tensor<4x3xi8>, tensor<3x2xi8>) -> tensor<4x2xi32>
  return %y : tensor<4x2xi32>
}

// Any two of these would saturate vpmaddubsw, but not VNNI's dot product.
// AVX2: func.func @quantized_matmul_1({{.*}} instruction = dot2, bits = 8>
// VNNI: func.func @quantized_matmul_1({{.*}} instruction = dot4, bits = 8>
// LOOPS-LABEL: func.func @quantized_matmul_1(
// LOOPS-NOT: pmadd.ub.sw
// LOOPS: "llvm.x86.avx2.pmadd.wd"
func.func @large(%x: tensor<60x256xui8>) -> tensor<60x64xi32> {
  %w = kiln.constant dense<100> : tensor<256x64xi8>
  %y = kiln.quantized_matmul %x, %w : (tensor<60x256xui8>, tensor<256x64xi8>) -> tensor<60x64xi32>
  return %y : tensor<60x64xi32>
}

// AVX2: func.func @quantized_matmul_2({{.*}} depth = 4, {{.*}} instruction = dot4, bits = 8>
func.func @modest(%x: tensor<61x256xui8>) -> tensor<61x64xi32> {
  %w = kiln.constant dense<60> : tensor<256x64xi8>
  %y = kiln.quantized_matmul %x, %w : (tensor<61x256xui8>, tensor<256x64xi8>) -> tensor<61x64xi32>
  return %y : tensor<61x64xi32>
}

// Weights that are not known cannot be encoded.
// AVX2: func.func @quantized_matmul_3({{.*}} instruction = dot2>
func.func @fed(%x: tensor<62x256xui8>, %w: tensor<256x64xi8>) -> tensor<62x64xi32> {
  %y = kiln.quantized_matmul %x, %w : (tensor<62x256xui8>, tensor<256x64xi8>) -> tensor<62x64xi32>
  return %y : tensor<62x64xi32>
}

// AVX2: func.func @grouped_matmul({{.*}} depth = 32, {{.*}} instruction = dot4, bits = 4>
func.func @grouped(%x: tensor<?x8x32xi8>, %s: tensor<?x8x1xf32>) -> tensor<?x64xf32> {
  %w = kiln.constant dense<-8> : tensor<8x32x64xi8>
  %y = kiln.grouped_matmul %x scale %s, %w
      : (tensor<?x8x32xi8>, tensor<?x8x1xf32>, tensor<8x32x64xi8>) -> tensor<?x64xf32>
  return %y : tensor<?x64xf32>
}

// Beside floats, a step is one word of weights.
// AVX2: func.func @grouped_matmul_1({{.*}} depth = 8, {{.*}} prefetch = true, bits = 4>
// LOOPS-LABEL: func.func @grouped_matmul_1(
// LOOPS: arith.xori
// LOOPS: arith.subf
// LOOPS: vector.fma
func.func @weights_alone(%x: tensor<?x8x32xf32>) -> tensor<?x64xf32> {
  %w = kiln.constant dense<-8> : tensor<8x32x64xi8>
  %y = kiln.grouped_matmul %x, %w : (tensor<?x8x32xf32>, tensor<8x32x64xi8>) -> tensor<?x64xf32>
  return %y : tensor<?x64xf32>
}

// Two launches of one kernel part ways.
// AVX2: func.func @matmul(
// AVX2-NOT: sparse
// AVX2: func.func @matmul_0({{.*}} sparse =
func.func @sparse(%x: tensor<12x256xf32>) -> (tensor<12x64xf32>, tensor<12x64xf32>) {
  %ones = kiln.constant dense<1.0> : tensor<256x64xf32>
  %zeros = kiln.constant dense<0.0> : tensor<256x64xf32>
  %a = kiln.matmul %x, %ones : (tensor<12x256xf32>, tensor<256x64xf32>) -> tensor<12x64xf32>
  %b = kiln.matmul %x, %zeros : (tensor<12x256xf32>, tensor<256x64xf32>) -> tensor<12x64xf32>
  return %a, %b : tensor<12x64xf32>, tensor<12x64xf32>
}
}
