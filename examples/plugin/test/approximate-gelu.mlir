// RUN: %kiln-opt %s --load-pass-plugin=%plugin --pass-pipeline='builtin.module(approximate-gelu)' | FileCheck %s

// CHECK-LABEL: @main
// CHECK-NEXT: kiln.gelu %arg0 {approximate} : tensor<8xf32>
// CHECK-NEXT: kiln.gelu %arg1 : tensor<8xf64>
func.func @main(%x: tensor<8xf32>, %y: tensor<8xf64>) -> (tensor<8xf32>, tensor<8xf64>) {
  %a = kiln.gelu %x : tensor<8xf32>
  %b = kiln.gelu %y : tensor<8xf64>
  return %a, %b : tensor<8xf32>, tensor<8xf64>
}
