// What attention does in each step of keys, and what it does once.

// RUN: kiln compile %s --target sm_80 --stop-after tile -o %t.mlir
// RUN: kiln-opt %t.mlir --cse --kiln-gpu-normalize-loops --kiln-gpu-stage-operands --kiln-gpu-assign-layouts | FileCheck %s
// RUN: kiln compile %t.mlir --emit ptx -o - | FileCheck %s --check-prefix=PTX

// The queries are scaled once. Keys are copied, though the values give their length. Each of the four lanes in a row keeps its
// own part of the sum.
// CHECK:      block.store {{.*}}xbf16>
// CHECK:      scf.for {{.*}} -> (tensor<16x1xf32>, tensor<16x4xf32>, tensor<16x16xf32>)
// CHECK-COUNT-2: block.copy
// CHECK-NOT:    block.store
// CHECK:        block.fold <add> {{.*}} to tensor<16x4xf32>
// CHECK-NOT:    block.store
// CHECK:        scf.yield
// CHECK:      block.fold <add> {{.*}} : tensor<16x4xf32> to tensor<16x1xf32>

// PTX: .pragma "nounroll"

#blocks = #kiln.schedule<attention, tile = [16, 32], task = [16, 32], instruction = mma, stages = 2>
!x = tensor<1x1x?x16xbf16>
func.func @main(%q: !x, %k: !x, %v: !x) -> !x {
  %y = kiln.attention %q, %k, %v scale 0.25 {kiln.schedule = #blocks} : (!x, !x, !x) -> !x
  return %y : !x
}
