// RUN: kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-select-schedule --kiln-cpu-guard-attention | FileCheck %s

!heads = tensor<1x2x?x24xf32>
module attributes {kiln.target = "avx2"} {
  // CHECK-LABEL: func.func @causal
  // CHECK:         %[[GUARD:.*]] = kiln.launch @kernels::@guard_attention{{.*}} -> tensor<1x2xf32>
  // CHECK:         kiln.launch @kernels::@attention({{.*}}%[[GUARD]])
  func.func @causal(%x: !heads) -> !heads {
    %0 = kiln.attention %x, %x, %x scale 1.0 causal : (!heads, !heads, !heads) -> !heads
    return %0 : !heads
  }

  // CHECK-LABEL: func.func @skips_nothing
  // CHECK-NOT:     guard
  // CHECK:         return
  func.func @skips_nothing(%x: !heads) -> !heads {
    %0 = kiln.attention %x, %x, %x scale 1.0 : (!heads, !heads, !heads) -> !heads
    return %0 : !heads
  }
}
