// RUN: kiln compile %s -o %t.kiln
// RUN: kiln-run-from-c %t.kiln product | FileCheck %s --match-full-lines --check-prefix=PRODUCT
// RUN: kiln-run-from-c %t.kiln scale | FileCheck %s --match-full-lines --check-prefix=SCALE
// RUN: not kiln-run-from-c %t.kiln main 2>&1 | FileCheck %s

// CHECK: the model has no entry point 'main'; it has 'product', 'scale'

// PRODUCT:      y =
// PRODUCT-NEXT: y = -190
// PRODUCT-NEXT: y = -190 -370
func.func @product(%x: tensor<?x2xf32> {kiln.name = "x"}) -> (tensor<?x1xf32> {kiln.name = "y"}) {
  %w = kiln.constant dense<[[10.0], [100.0]]> : tensor<2x1xf32>
  %y = kiln.matmul %x, %w : (tensor<?x2xf32>, tensor<2x1xf32>) -> tensor<?x1xf32>
  return %y : tensor<?x1xf32>
}

// SCALE:      z =
// SCALE-NEXT: z = 10 -200
// SCALE-NEXT: z = 10 -200 30 -400
func.func @scale(%x: tensor<?x2xf32> {kiln.name = "x"}) -> (tensor<?x2xf32> {kiln.name = "z"}) {
  %w = kiln.constant dense<[10.0, 100.0]> : tensor<2xf32>
  %z = kiln.mul %x, %w : (tensor<?x2xf32>, tensor<2xf32>) -> tensor<?x2xf32>
  return %z : tensor<?x2xf32>
}
