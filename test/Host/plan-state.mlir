// RUN: kiln-opt %s --split-input-file --verify-diagnostics --kiln-plan-memory | kiln-opt --split-input-file | FileCheck %s

module @kernels {
  func.func private @k()
}

!rows = tensor<?x4xf32>
!pair = tensor<2xf32>

// CHECK-LABEL: host.entry @in_place
// CHECK:       %[[STATE:[a-z0-9_]*]], %[[ROWS:.*]] = host.state "s" : tensor<?x4xf32> -> index
// CHECK-NOT:   host.copy
// CHECK:       host.launch "k"(%[[STATE]], %x, %[[STATE]]) sizes(%[[ROWS]], %[[ROWS]])
// CHECK-NEXT:  host.launch "k"(%[[STATE]], %output1)
// CHECK-NEXT:  }
func.func @in_place(%old: !rows {kiln.name = "s", kiln.state}, %x: !pair {kiln.name = "x"})
    -> (!rows {kiln.name = "s", kiln.state}, !pair {kiln.name = "output1"}) {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %old, %c0 : !rows
  %new = kiln.launch @kernels::@k(%old, %x) sizes(%n) updates : (!rows, !pair) -> !rows
  %y = kiln.launch @kernels::@k(%new) : (!rows) -> !pair
  return %new, %y : !rows, !pair
}

// The old value is still needed, so the update has a copy, which becomes the state last of all.
// CHECK-LABEL: host.entry @read_afterwards
// CHECK:       %[[STATE:.*]] = host.state "s"
// CHECK:       host.copy %[[STATE]] to %[[NEW:.*]] bytes
// CHECK-NEXT:  host.launch "k"(%[[STATE]], %[[NEW]])
// CHECK-NEXT:  host.copy %[[STATE]] to %output0
// CHECK-NEXT:  host.copy %[[NEW]] to %[[STATE]]
func.func @read_afterwards(%old: !pair {kiln.name = "s", kiln.state}) -> (!pair {kiln.name = "s", kiln.state}, !pair) {
  %new = kiln.launch @kernels::@k(%old) updates : (!pair) -> !pair
  return %new, %old : !pair, !pair
}

// A caller's input is never changed.
// CHECK-LABEL: host.entry @input
// CHECK:       host.copy %input0 to %output0
// CHECK-NEXT:  host.launch "k"(%input0, %output0)
func.func @input(%old: !pair) -> !pair {
  %new = kiln.launch @kernels::@k(%old) updates : (!pair) -> !pair
  return %new : !pair
}

// -----

// expected-error @+1 {{an initial value must have the argument's type}}
func.func @rows(%s: tensor<?xf32> {kiln.name = "s", kiln.state = dense<1.0> : tensor<2xf32>}) -> tensor<?xf32> {
  return %s : tensor<?xf32>
}

// -----

// expected-error @+1 {{only the first dimension of state 's' may be dynamic}}
func.func @columns(%s: tensor<2x?xf32> {kiln.name = "s", kiln.state}) -> tensor<2x?xf32> {
  return %s : tensor<2x?xf32>
}

// -----

// expected-error @+1 {{result 0 is a state, but no state of its name and type is an argument}}
func.func @unknown(%x: tensor<2xf32>) -> (tensor<2xf32> {kiln.name = "s", kiln.state}) {
  return %x : tensor<2xf32>
}

// -----

// Both old values are put aside before either state changes.
// CHECK-LABEL: host.entry @swap
// CHECK:       %[[A:.*]] = host.state "a" {initial = dense<2.000000e+00> : tensor<f32>}
// CHECK:       %[[B:.*]] = host.state "b" :
// CHECK:       host.copy %[[B]] to %[[OLD_B:.*]] bytes
// CHECK:       host.copy %[[A]] to %[[OLD_A:.*]] bytes
// CHECK-NEXT:  host.copy %[[OLD_B]] to %[[A]]
// CHECK-NEXT:  host.copy %[[OLD_A]] to %[[B]]
func.func @swap(%a: tensor<f32> {kiln.name = "a", kiln.state = dense<2.0> : tensor<f32>},
                %b: tensor<f32> {kiln.name = "b", kiln.state})
    -> (tensor<f32> {kiln.name = "a", kiln.state}, tensor<f32> {kiln.name = "b", kiln.state}) {
  return %b, %a : tensor<f32>, tensor<f32>
}
