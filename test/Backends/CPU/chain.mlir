// RUN: kiln-opt %s --split-input-file --kiln-fuse --kiln-to-linalg --kiln-select-schedule --kiln-pack-operands \
// RUN:   --kiln-cpu-chain --kiln-verify-tiles | FileCheck %s

// The hidden layer exists only as a band of 50 rows.
// CHECK-LABEL: func.func @mlp
// CHECK-NOT:     3200x130xf32>
// CHECK:         kiln.launch @kernels::@matmul_relu_then_matmul(
// CHECK-NEXT:    return
// CHECK:       func.func @matmul_relu_then_matmul({{.*}}kiln.chain = ["matmul_relu", "matmul"]
// CHECK:         %[[BAND:.*]] = tile.alloc %c6500
// CHECK:         tile.dot
// CHECK:         tile.view %[[BAND]]
// CHECK:         tile.store
// CHECK:         tile.view %[[BAND]]
// CHECK:         tile.dot
module attributes {kiln.target = "avx2"} {
  func.func @mlp(%x: tensor<3200x21xf32>) -> tensor<3200x9xf32> {
    %up = kiln.constant dense<0.5> : tensor<21x130xf32>
    %down = kiln.constant dense<0.25> : tensor<130x9xf32>
    %0 = kiln.matmul %x, %up : (tensor<3200x21xf32>, tensor<21x130xf32>) -> tensor<3200x130xf32>
    %1 = kiln.relu %0 : tensor<3200x130xf32>
    %2 = kiln.matmul %1, %down : (tensor<3200x130xf32>, tensor<130x9xf32>) -> tensor<3200x9xf32>
    return %2 : tensor<3200x9xf32>
  }
}

// -----

// One tensor fits the cache, and the other has a second reader.
// CHECK-LABEL: func.func @apart
// CHECK-NOT:   _then_
module attributes {kiln.target = "avx2"} {
  func.func @apart(%few: tensor<99x64xf32>, %many: tensor<9000x64xf32>)
      -> (tensor<99x64xf32>, tensor<9000x64xf32>, tensor<9000x64xf32>) {
    %w = kiln.constant dense<0.5> : tensor<64x64xf32>
    %0 = kiln.matmul %few, %w : (tensor<99x64xf32>, tensor<64x64xf32>) -> tensor<99x64xf32>
    %1 = kiln.matmul %0, %w : (tensor<99x64xf32>, tensor<64x64xf32>) -> tensor<99x64xf32>
    %2 = kiln.matmul %many, %w : (tensor<9000x64xf32>, tensor<64x64xf32>) -> tensor<9000x64xf32>
    %3 = kiln.matmul %2, %w : (tensor<9000x64xf32>, tensor<64x64xf32>) -> tensor<9000x64xf32>
    return %1, %2, %3 : tensor<99x64xf32>, tensor<9000x64xf32>, tensor<9000x64xf32>
  }
}
