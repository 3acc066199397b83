// RUN: kiln-opt %s --kiln-stage-import --kiln-stage-graph --kiln-stage-fusion | FileCheck %s

// Ops fuse within a block and never across its edge. Checks stay in their branch, and constants fold.
// CHECK-LABEL: func @main
// CHECK-NOT:   kiln.assert
// CHECK:       kiln.launch @kernels::@exp(
// CHECK:       scf.if
// CHECK:         kiln.assert {{.*}} "operands do not broadcast
// CHECK:         kiln.launch @kernels::@add_tanh(
// CHECK-NEXT:    scf.yield
// CHECK-NEXT:  } else {
// CHECK-NOT:     kiln.launch
// CHECK:       }
// CHECK:       kiln.launch @kernels::@neg(
func.func @main(%c: tensor<i1>, %x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
  %holds = tensor.extract %c[] : tensor<i1>
  %w = kiln.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %e = kiln.exp %x : tensor<?xf32>
  %z = scf.if %holds -> tensor<?xf32> {
    %sum = kiln.add %e, %y : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
    %t = kiln.tanh %sum : tensor<?xf32>
    scf.yield %t : tensor<?xf32>
  } else {
    %n = kiln.neg %w : tensor<2xf32>
    %any = tensor.cast %n : tensor<2xf32> to tensor<?xf32>
    scf.yield %any : tensor<?xf32>
  }
  %r = kiln.neg %z : tensor<?xf32>
  return %r : tensor<?xf32>
}
