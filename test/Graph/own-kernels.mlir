// RUN: kiln-opt %s --kiln-stage-import --kiln-stage-graph --kiln-stage-fusion | FileCheck %s

// A model's own tile kernel stays between the fused ones. A kernel fills in the zeros that it starts
// from, and nothing fills in the empty tensor.
// CHECK-LABEL: func.func @main
// CHECK-DAG:   %[[EMPTY:.*]] = tensor.empty
// CHECK-DAG:   %[[READ:.*]] = kiln.launch @kernels::@exp_neg(%arg0)
// CHECK-DAG:   %[[FILLED:.*]] = kiln.launch @kernels::@broadcast
// CHECK-DAG:   %[[ZEROS:.*]] = tensor.cast %[[FILLED]]
// CHECK:       %[[OWN:.*]]:2 = kiln.launch @kernels::@add(%[[ZEROS]], %[[EMPTY]], %[[READ]])
// CHECK:       kiln.launch @kernels::@add_{{[0-9]+}}(
// CHECK:       module @kernels
// CHECK-NEXT:  func.func @add({{.*}} attributes {tile.kernel}
// CHECK-NOT:   @unused
!any = tensor<?xf32>
!all = tensor<4096xf32>
func.func @main(%x: !all) -> !all {
  %n = arith.constant 4096 : index
  %exp = kiln.exp %x : !all
  %read = kiln.neg %exp : !all
  %splat = kiln.constant dense<0.0> : !all
  %zeros = tensor.cast %splat : !all to !any
  %empty = tensor.empty(%n) : !any
  %a, %b = kiln.launch @kernels::@add(%zeros, %empty, %read) sizes(%n, %n) updates
      : (!any, !any, !all) -> (!any, !any)
  %dead = kiln.launch @kernels::@unused() : () -> !all
  %first = tensor.cast %a : !any to !all
  %second = tensor.cast %b : !any to !all
  %y = kiln.add %first, %second : (!all, !all) -> !all
  return %y : !all
}

!buffer = memref<?xf32>
module @kernels {
  func.func @add(%0: !buffer, %1: !buffer, %x: memref<4096xf32>, %a: !buffer, %b: !buffer, %task: index)
      attributes {tile.kernel} {
    return
  }
  func.func @unused(%y: memref<4096xf32>, %task: index) attributes {tile.kernel} {
    return
  }
}
