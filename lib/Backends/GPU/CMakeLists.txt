kiln_passes(kiln/Backends/GPU Gpu)

kiln_library(KilnBackendGPU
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
  MapSchedule.cpp
  Matrix.cpp
  Multiplier.cpp
  PagedNests.cpp
  Pipeline.cpp
  Plans.cpp
  PrepareContractions.cpp
  Ptx.cpp
  Recompile/Instrument.cpp
  Recompile/Recompile.cpp
  Schedules.cpp
  SearchSpace.cpp
  SequentialNests.cpp
  TileArithmetic.cpp
  TileBuilder.cpp
  VerifyEngine.cpp
  GpuTarget.cpp
  Target.cpp
  LINK KilnBackend KilnBackendCPU KilnBackendLLVM
)
