// RUN: kiln-opt %s --kiln-fuse --kiln-to-linalg --kiln-gpu-select-schedule --kiln-gpu-guard-attention --kiln-gpu-guard-attention --kiln-gpu-select-schedule | FileCheck %s

!long = tensor<?x2x?x64xf16>
!short = tensor<1x2x8x64xf16>
module attributes {kiln.target = "sm_80"} {

// CHECK-LABEL: func.func @causal
// CHECK:         %[[G:.*]] = kiln.launch @kernels::@[[GUARD:guard_[a-z_0-9]*]]({{.*}} -> tensor<?x2xf32>
// CHECK-NEXT:    kiln.launch @kernels::@[[ATTENTION:att[a-z_0-9]*]]({{.*}}, %[[G]])
func.func @causal(%x: !long) -> !long {
  %0 = kiln.attention %x, %x, %x scale 0.1 causal : (!long, !long, !long) -> !long
  return %0 : !long
}

// CHECK-LABEL: func.func @nothing_to_skip
// CHECK-NOT:     @guard_
// CHECK:         return
func.func @nothing_to_skip(%x: !long, %y: !short) -> (!long, !short) {
  %0 = kiln.attention %x, %x, %x scale 0.1 : (!long, !long, !long) -> !long
  %1 = kiln.attention %y, %y, %y scale 0.1 causal : (!short, !short, !short) -> !short
  return %0, %1 : !long, !short
}

// CHECK:       func.func {{.*}}@[[GUARD]]({{.*}}#kiln.schedule<map
// CHECK:         arith.mulf
// CHECK:       func.func {{.*}}@[[ATTENTION]](
// CHECK:         kiln.attention {{.*}} causal {guard = 1 : i64}
}
