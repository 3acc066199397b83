// DEFINE: %{select} = kiln-opt --kiln-fuse --kiln-to-linalg --kiln-select-schedule
// DEFINE: %{lower} = %{select} --kiln-pack-operands --kiln-generate-loops
// RUN: %{select} %s | FileCheck %s --check-prefix=AMX
// RUN: sed 's/"sapphirerapids"/"znver4"/' %s | %{select} | FileCheck %s --check-prefix=DOT
// RUN: sed 's/"sapphirerapids"/"neoverse-v1"/' %s | %{select} | FileCheck %s --check-prefix=DOT
// RUN: sed 's/"sapphirerapids"/"cooperlake"/' %s | %{select} | FileCheck %s --check-prefix=FMA
// RUN: %{lower} %s | FileCheck %s --check-prefix=LOOPS
// RUN: %{lower} %s --kiln-cpu-spell-out | FileCheck %s --check-prefix=SPELLED --implicit-check-not=amx.

// FMA-NOT: instruction
// LOOPS: amx.tile_mulf
// SPELLED: memref.alloca
// SPELLED: vector.fma
module attributes {kiln.target = "sapphirerapids"} {

// AMX: func.func @matmul({{.*}} instruction = amx_bf16, bits = 16>
// DOT: func.func @matmul({{.*}} instruction = bfdot, bits = 16>
func.func @weights(%x: tensor<61x301xbf16>) -> tensor<61x70xbf16> {
  %w = kiln.constant dense<1.5> : tensor<301x70xbf16>
  %y = kiln.matmul %x, %w : (tensor<61x301xbf16>, tensor<301x70xbf16>) -> tensor<61x70xbf16>
  return %y : tensor<61x70xbf16>
}

// AMX: func.func @matmul_1({{.*}} instruction = amx_bf16>
// DOT: func.func @matmul_1({{.*}} instruction = bfdot>
func.func @inputs(%x: tensor<61x?xbf16>, %w: tensor<?x70xbf16>) -> tensor<61x70xbf16> {
  %y = kiln.matmul %x, %w : (tensor<61x?xbf16>, tensor<?x70xbf16>) -> tensor<61x70xbf16>
  return %y : tensor<61x70xbf16>
}

// So few rows would not repay the pairing of an input.
// AMX: func.func @matmul_2(
// AMX-NOT: instruction
func.func @few(%x: tensor<3x64xbf16>, %w: tensor<64x64xbf16>) -> tensor<3x64xbf16> {
  %y = kiln.matmul %x, %w : (tensor<3x64xbf16>, tensor<64x64xbf16>) -> tensor<3x64xbf16>
  return %y : tensor<3x64xbf16>
}
}
