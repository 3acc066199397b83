// A stage finds its target in the module.
// RUN: kiln-opt %s --kiln-stage-graph --kiln-stage-fusion --kiln-stage-linalg --kiln-stage-schedule \
// RUN:   --kiln-stage-tile --kiln-stage-loops --kiln-stage-host --kiln-stage-llvm | FileCheck %s --check-prefix=GPU
// RUN: kiln-opt %s --kiln-gpu-pipeline | FileCheck %s --check-prefix=GPU
// RUN: kiln-opt %s --kiln-plain-pipeline | FileCheck %s --check-prefix=GPU
// RUN: kiln-opt %s --kiln-pipeline=target=neon | FileCheck %s --check-prefix=CPU
// GPU:     kiln.stage = "llvm", kiln.target = "sm_80"
// GPU:     nvvm.kernel
// CPU:     kiln.stage = "llvm", kiln.target = "neon"
// CPU-NOT: nvvm

// A family's pipeline and passes take only its own targets.
// RUN: not kiln-opt %s --kiln-gpu-pipeline=target=avx2 2>&1 | FileCheck %s --check-prefix=FAMILY
// RUN: not kiln-opt %s --kiln-select-schedule 2>&1 | FileCheck %s --check-prefix=PASS
// FAMILY: error: unknown target 'avx2'; use sm_80, sm_89 or sm_90a
// PASS:   error: the module names no CPU in kiln.target

// A plug-in brings a target, a pipeline and a pass.
// RUN: not kiln-opt %s --kiln-pipeline=target=toy 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: kiln-opt %s --kiln-toy-pipeline=target=toy --target-plugin %lib/libToyTarget.so | FileCheck %s --check-prefix=TOY
// RUN: kiln-opt %s --target-plugin=%lib/libToyTarget.so --toy-check-types -o /dev/null
// RUN: not kiln-opt %s --target-plugin=%lib/libToyDriver.so 2>&1 | FileCheck %s --check-prefix=OTHER
// UNKNOWN: error: unknown target 'toy'; use native, avx2
// TOY:     kiln.stage = "llvm", kiln.target = "toy"
// TOY:     llvm.func @kiln_
// OTHER:   libToyDriver.so: it is no target plug-in
module attributes {kiln.target = "sm_80"} {
  func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
    %0 = kiln.exp %x : tensor<64xf32>
    return %0 : tensor<64xf32>
  }
}
