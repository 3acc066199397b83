kiln_passes(kiln/Codegen/GPU GpuCodegen)

kiln_library(KilnCodegenGPU
  BlockBuilder.cpp
  ExpandMath.cpp
  Functions.cpp
  GenerateKernels.cpp
  LowerToNVVM.cpp
  MapNest.cpp
  Ptx.cpp
  Schedules.cpp
  SequentialNests.cpp
  LINK KilnCodegenLoops
)
