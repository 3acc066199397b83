kiln_passes(kiln/Codegen/GPU GpuCodegen)

kiln_library(KilnCodegenGPU
  AttentionNest.cpp
  BlockBuilder.cpp
  ContractionNest.cpp
  CostModel.cpp
  Decoder.cpp
  Encoding.cpp
  ExpandMath.cpp
  Functions.cpp
  GenerateKernels.cpp
  GuardAttention.cpp
  Layout.cpp
  LowerToNVVM.cpp
  MapNest.cpp
  Matrix.cpp
  Multiplier.cpp
  PagedNests.cpp
  Pipeline.cpp
  Plans.cpp
  PrepareContractions.cpp
  Ptx.cpp
  Schedules.cpp
  SearchSpace.cpp
  SequentialNests.cpp
  TileArithmetic.cpp
  TileBuilder.cpp
  VerifyEngine.cpp
  LINK KilnCodegenLoops
)
