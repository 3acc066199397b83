// RUN: kiln-opt %s --split-input-file --verify-diagnostics --kiln-plan-memory | FileCheck %s

module @kernels {
  func.func private @k()
  func.func @idle(%old: memref<2xi64>, %status: memref<2xi64>, %scratch: memref<?xi8>, %task: index) {
    return
  }
}

!four = tensor<4xf32>
!square = tensor<2x2xf32>

// A temporary is updated in place, in any shape, and an empty tensor needs no copy.
// CHECK-LABEL: host.entry @no_copies
// CHECK-NOT:   host.copy
// CHECK:       host.launch "k"(%input0, %output0)
// CHECK-NEXT:  host.launch "k"(%output0, %output1, %input0, %output0, %output1)
// CHECK-NEXT:  }
func.func @no_copies(%x: !four) -> (!four, !four) {
  %square = kiln.launch @kernels::@k(%x) : (!four) -> !square
  %old = kiln.reshape %square to [4] : !square -> !four
  %empty = tensor.empty() : !four
  %a, %b = kiln.launch @kernels::@k(%old, %empty, %x) updates : (!four, !four, !four) -> (!four, !four)
  return %a, %b : !four, !four
}

// The kernel also reads the old elements, in another shape.
// CHECK-LABEL: host.entry @still_read
// CHECK:       host.launch "k"(%input0, %[[OLD:.*]]) tasks
// CHECK-NEXT:  host.copy %[[OLD]] to %output0
// CHECK-NEXT:  host.launch "k"(%[[OLD]], %[[OLD]], %output0)
func.func @still_read(%x: !four) -> !four {
  %square = kiln.launch @kernels::@k(%x) : (!four) -> !square
  %old = kiln.reshape %square to [4] : !square -> !four
  %new = kiln.launch @kernels::@k(%old, %square) updates : (!four, !square) -> !four
  return %new : !four
}

// Of two results that start as one tensor, only the last can have its memory.
// CHECK-LABEL: host.entry @twice
// CHECK:       host.launch "k"(%input0, %output1)
// CHECK-NEXT:  host.copy %output1 to %output0
// CHECK-NEXT:  host.launch "k"(%output1, %output1, %output0, %output1)
func.func @twice(%x: !four) -> (!four, !four) {
  %old = kiln.launch @kernels::@k(%x) : (!four) -> !four
  %a, %b = kiln.launch @kernels::@k(%old, %old) updates : (!four, !four) -> (!four, !four)
  return %a, %b : !four, !four
}

// The host does not wait for a status that the kernel never writes.
// CHECK-LABEL: host.entry @untouched
// CHECK-NOT:   host.copy
// CHECK:       host.launch "idle"
// CHECK-NEXT:  host.copy %input0 to %output0
func.func @untouched(%x: !four) -> !four {
  %c0 = arith.constant 0 : index
  %fine = arith.constant 0 : i64
  %zeros = kiln.constant dense<0> : tensor<2xi64>
  %status = kiln.launch @kernels::@idle(%zeros) updates : (tensor<2xi64>) -> tensor<2xi64>
  %failed = tensor.extract %status[%c0] : tensor<2xi64>
  %holds = arith.cmpi eq, %failed, %fine : i64
  kiln.assert %holds, "it failed"
  return %x : !four
}

// -----

func.func @empty_output() -> tensor<4xf32> {
  // expected-error @+1 {{a 'tensor.empty' can only be what a launch updates}}
  %empty = tensor.empty() : tensor<4xf32>
  return %empty : tensor<4xf32>
}
