// RUN: kiln-opt %s --split-input-file --verify-diagnostics --kiln-fuse | FileCheck %s

// A kernel's sizes are computed from the entry point's. `%y` shares a name with `%x`.
// CHECK-LABEL: func.func @derived
// CHECK:       func.func @relu({{[^ ]*}} tensor<?x4xf32> {kiln.dims = ["d0", ""], kiln.typical = [4096, 0]})
func.func @derived(%y: tensor<?x?x4xf32> {kiln.dims = ["batch", "seq", ""]},
                   %x: tensor<?x?xf32> {kiln.dims = ["batch", "seq"], kiln.typical = [8, 512]}) -> tensor<?x4xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %batch = tensor.dim %y, %c0 : tensor<?x?x4xf32>
  %seq = tensor.dim %y, %c1 : tensor<?x?x4xf32>
  %rows = arith.muli %batch, %seq : index
  %0 = kiln.reshape %y to [%rows, 4] : tensor<?x?x4xf32> -> tensor<?x4xf32>
  %1 = kiln.relu %0 : tensor<?x4xf32>
  return %1 : tensor<?x4xf32>
}

// -----

// Launches still share a kernel, which follows the largest. An unknown size stays so.
// CHECK-LABEL: func.func @shared
// CHECK:       func.func @relu({{.*}} kiln.typical = [900, 0]})
// CHECK-NOT:   func.func
func.func @shared(%a: tensor<?x?xf32> {kiln.typical = [3, 0]}, %b: tensor<?x?xf32> {kiln.typical = [900, 0]})
    -> (tensor<?x?xf32>, tensor<?x?xf32>) {
  %0 = kiln.relu %a : tensor<?x?xf32>
  %1 = kiln.relu %b : tensor<?x?xf32>
  return %0, %1 : tensor<?x?xf32>, tensor<?x?xf32>
}

// -----

// expected-error @+1 {{kiln.typical of argument 0 must hold a size, or 0, for each dimension}}
func.func @too_few(%a: tensor<?x?xf32> {kiln.typical = [3]}) -> tensor<?x?xf32> {
  return %a : tensor<?x?xf32>
}

// -----

// expected-error @+1 {{kiln.typical of argument 0 must hold a size, or 0, for each dimension}}
func.func @negative(%a: tensor<?xf32> {kiln.typical = [-3]}) -> tensor<?xf32> {
  return %a : tensor<?xf32>
}
