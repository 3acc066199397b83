// DEFINE: %{select} = kiln-opt --kiln-fuse --kiln-to-linalg --kiln-select-schedule
// RUN: %{select} %s | FileCheck %s
// RUN: sed 's/"sapphirerapids"/"icelake-server"/' %s | %{select} | FileCheck %s --check-prefix=VNNI
// RUN: %{select} %s --kiln-pack-operands --kiln-generate-loops | FileCheck %s --check-prefix=LOOPS

// VNNI-NOT: amx
module attributes {kiln.target = "sapphirerapids"} {

// The last of the 40 columns' panels takes one register of weights.
// CHECK: func.func @quantized_matmul({{.*}} tile = [32, 32], {{.*}} instruction = amx, bits = 8>
// LOOPS-LABEL: func.func @quantized_matmul(
// LOOPS-COUNT-4: amx.tile_muli %{{.*}} zext, %{{[0-9]+}}, %
// LOOPS-COUNT-4: amx.tile_store
// LOOPS-COUNT-2: amx.tile_muli
// LOOPS-NOT: amx.tile_muli
// LOOPS-COUNT-2: amx.tile_store
func.func @many(%x: tensor<60x300xui8>) -> tensor<60x40xi32> {
  %w = kiln.constant dense<100> : tensor<300x40xi8>
  %y = kiln.quantized_matmul %x, %w : (tensor<60x300xui8>, tensor<300x40xi8>) -> tensor<60x40xi32>
  return %y : tensor<60x40xi32>
}

// One row would leave most of each register idle, and so would a short depth.
// CHECK: func.func @quantized_matmul_1({{.*}} instruction = dot4
func.func @row(%x: tensor<1x256xui8>) -> tensor<1x64xi32> {
  %w = kiln.constant dense<100> : tensor<256x64xi8>
  %y = kiln.quantized_matmul %x, %w : (tensor<1x256xui8>, tensor<256x64xi8>) -> tensor<1x64xi32>
  return %y : tensor<1x64xi32>
}

// CHECK: func.func @quantized_matmul_2({{.*}} instruction = dot4
func.func @shallow(%x: tensor<600x8xui8>) -> tensor<600x64xi32> {
  %w = kiln.constant dense<100> : tensor<8x64xi8>
  %y = kiln.quantized_matmul %x, %w : (tensor<600x8xui8>, tensor<8x64xi8>) -> tensor<600x64xi32>
  return %y : tensor<600x64xi32>
}
}
