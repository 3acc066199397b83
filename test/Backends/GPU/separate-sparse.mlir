// RUN: kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-gpu-separate-sparse | FileCheck %s

!x = tensor<16x64xf16>
module attributes {kiln.target = "sm_80"} {
// CHECK: kiln.launch @kernels::@matmul(
// CHECK: kiln.launch @kernels::@matmul_0(
// CHECK: kiln.launch @kernels::@matmul(
func.func @main(%x: !x) -> !x {
  %ones = kiln.constant dense<1.0> : tensor<64x64xf16>
  %zeros = kiln.constant dense<0.0> : tensor<64x64xf16>
  %a = kiln.matmul %x, %ones : (!x, tensor<64x64xf16>) -> !x
  %b = kiln.matmul %a, %zeros : (!x, tensor<64x64xf16>) -> !x
  %c = kiln.matmul %b, %ones : (!x, tensor<64x64xf16>) -> !x
  return %c : !x
}
}
