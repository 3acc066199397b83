kiln_passes(kiln/Backends/CPU Cpu)

kiln_library(KilnBackendCPU
  AmxTile.cpp
  AttentionNest.cpp
  AttentionOperands.cpp
  ChooseEncoding.cpp
  ContractionNest.cpp
  CostModel.cpp
  CountWork.cpp
  EncodedOperands.cpp
  EncodeWeights.cpp
  Encoding.cpp
  GenerateLoops.cpp
  MapNest.cpp
  Multiplier.cpp
  PackOperands.cpp
  PagedNests.cpp
  Prefetch.cpp
  RegisterTile.cpp
  Schedules.cpp
  SearchSpace.cpp
  SequentialLoops.cpp
  Tasks.cpp
  Variants.cpp
  Winograd.cpp
  WinogradGuard.cpp
  WinogradNest.cpp
  CpuTarget.cpp
  ObjectCode.cpp
  Target.cpp
  LINK KilnBackend KilnBackendLLVM KilnRuntime
)
