// RUN: kiln-opt %s --kiln-cpu-pipeline=target=avx512 | FileCheck %s --check-prefix=FAST
// RUN: kiln-opt %s --kiln-plain-pipeline | FileCheck %s --check-prefix=PLAIN
// RUN: kiln-opt %s --kiln-stage-graph --kiln-stage-fusion | FileCheck %s --check-prefix=FUSED
// RUN: kiln-opt %s --kiln-stage-fusion=plain | FileCheck %s --check-prefix=SPLIT

// FAST:       kiln.stage = "llvm", kiln.target = "avx512"
// FAST:       host.entry @main
// FAST-NOT:   llvm.intr.exp
// FAST:       llvm.intr.fma{{.*}} -> vector<64xf32>

// PLAIN:      kiln.plain, kiln.stage = "llvm"
// PLAIN-NOT:  vector<
// PLAIN:      llvm.intr.exp

// FUSED:      kiln.stage = "fusion"
// FUSED:      kiln.launch
// FUSED-NEXT: return

// SPLIT-COUNT-2: kiln.launch
func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
  %0 = kiln.exp %x : tensor<64xf32>
  %1 = kiln.add %0, %x : (tensor<64xf32>, tensor<64xf32>) -> tensor<64xf32>
  return %1 : tensor<64xf32>
}
