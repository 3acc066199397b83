// RUN: kiln-opt %s --kiln-plan-memory --split-input-file --verify-diagnostics

func.func @unfused(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{'kiln.neg' cannot run between kernels}}
  %y = kiln.neg %x : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// expected-error @+1 {{expected a ranked tensor of numbers, not 'f32'}}
func.func @scalar(%x: f32) {
  return
}

// -----

// expected-error @+1 {{is too large for any memory}}
func.func @huge(%x: tensor<4000000000x4000000000xf32>) {
  return
}

// -----

// expected-error @+1 {{two inputs are named 'x'}}
func.func @twins(%a: tensor<f32> {kiln.name = "x"}, %b: tensor<f32> {kiln.name = "x"}) {
  return
}

// -----

// expected-error @+1 {{needs exactly one 'host.arena'}}
host.entry @no_arena {
  %c0 = arith.constant 0 : index
}

// -----

host.entry @early_load {
  %c0 = arith.constant 0 : index
  %x = host.input "x" [] : tensor<i64>
  // expected-error @+1 {{must come after 'host.arena'}}
  %n = host.load %x[%c0] : i64
  %arena = host.arena %c0
}

// -----

// expected-error @+1 {{must number its outputs from 0, each once}}
host.entry @skipped_output {
  %c0 = arith.constant 0 : index
  %y = host.output 1 "y" : tensor<f32>
  %arena = host.arena %c0
}
