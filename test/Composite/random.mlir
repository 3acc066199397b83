// RUN: kiln-opt %s --kiln-stage-import --cse --split-input-file --verify-diagnostics | FileCheck %s

// The seed and the run are hashed once. Each node then has a key and a draw of its own.
// CHECK-LABEL:   @equal_nodes
// CHECK-SAME:    tensor<2xui64> {kiln.name = "kiln.random", kiln.state}
// CHECK-NOT:     composite.
// CHECK-COUNT-5: linalg.generic
// CHECK-NOT:     linalg.generic
func.func @equal_nodes(%x: tensor<?xf32>) -> (tensor<?x3xf16>, tensor<?x3xf16>) {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %a = func.call @noise(%n) : (index) -> tensor<?x3xf16>
  %b = func.call @noise(%n) : (index) -> tensor<?x3xf16>
  return %a, %b : tensor<?x3xf16>, tensor<?x3xf16>
}

func.func private @noise(%n: index) -> tensor<?x3xf16> {
  %key = composite.random_key : () -> tensor<ui64>
  %z = composite.random_normal %key, %n : (tensor<ui64>, index) -> tensor<?x3xf16>
  return %z : tensor<?x3xf16>
}

// CHECK-LABEL: @no_draws
// CHECK-NOT:   kiln.random
// CHECK:       return
func.func @no_draws(%x: tensor<2xf32>) -> tensor<2xf32> {
  return %x : tensor<2xf32>
}

// -----

// A loop that draws is made to count its iterations.
// CHECK-LABEL: @loop
// CHECK:       scf.while {{.*}} : (tensor<i1>, index) -> (tensor<i1>, index)
// CHECK:       ^bb0(%{{.*}}: tensor<i1>, %[[ITERATION:.*]]: index)
// CHECK:       kiln.sizes [%[[ITERATION]]]
// CHECK:       arith.addi %[[ITERATION]]
func.func @loop(%start: tensor<i1>) -> tensor<i1> {
  %half = kiln.constant dense<0.5> : tensor<f32>
  %last = scf.while (%more = %start) : (tensor<i1>) -> tensor<i1> {
    %holds = tensor.extract %more[] : tensor<i1>
    scf.condition(%holds) %more : tensor<i1>
  } do {
  ^bb0(%more: tensor<i1>):
    %key = composite.random_key {seed = 3} : () -> tensor<ui64>
    %u = composite.random_uniform %key : (tensor<ui64>) -> tensor<f32>
    %next = kiln.compare lt %u, %half : (tensor<f32>, tensor<f32>) -> tensor<i1>
    scf.yield %next : tensor<i1>
  }
  return %last : tensor<i1>
}

// -----

func.func @bad_operands(%key: tensor<ui64>, %p: tensor<2x3xf32>, %row: tensor<3xf32>) -> tensor<ui64> {
  %c4 = arith.constant 4 : index
  // expected-error @+1 {{random_bits: each dynamic size of the result needs one operand}}
  %a = composite.random_bits %key : (tensor<ui64>) -> tensor<?xui64>
  // expected-error @+1 {{random_normal: the type must be a float}}
  %b = composite.random_normal %key : (tensor<ui64>) -> tensor<2xi32>
  // expected-error @+1 {{random_uniform: the bounds must be finite, and the lower one come first}}
  %c = composite.random_uniform %key {low = 2.0} : (tensor<ui64>) -> tensor<2xf32>
  // expected-error @+1 {{multinomial: cannot draw 4 of 3 positions without replacement}}
  %d = composite.multinomial %key, %p, %c4 {replaces = false} : (tensor<ui64>, tensor<2x3xf32>, index) -> tensor<2x4xi64>
  // expected-error @+1 {{multinomial: the weights must be a matrix}}
  %e = composite.multinomial %key, %row, %c4 {replaces = true} : (tensor<ui64>, tensor<3xf32>, index) -> tensor<4xi64>
  return %key : tensor<ui64>
}
