// RUN: kiln compile %s -o %t.kiln
// RUN: kiln-load-test %t.kiln | FileCheck %s

// CHECK: 100000 of 100000 calls are right
// CHECK-NEXT: memory is flat

// For a row of equal elements, 64 * (1/8) * 64 * (1/32) + 1 = 17 times that row.
func.func @main(%x: tensor<?x64xf32> {kiln.name = "x"}) -> tensor<?x64xf32> {
  %up = kiln.constant dense<0.125> : tensor<64x64xf32>
  %down = kiln.constant dense<0.03125> : tensor<64x64xf32>
  %0 = kiln.matmul %x, %up : (tensor<?x64xf32>, tensor<64x64xf32>) -> tensor<?x64xf32>
  %1 = kiln.relu %0 : tensor<?x64xf32>
  %2 = kiln.matmul %1, %down : (tensor<?x64xf32>, tensor<64x64xf32>) -> tensor<?x64xf32>
  %3 = kiln.add %2, %x : (tensor<?x64xf32>, tensor<?x64xf32>) -> tensor<?x64xf32>
  return %3 : tensor<?x64xf32>
}
