kiln_passes(kiln/Backends/CPU Cpu)

kiln_library(KilnBackendCPU
  AmxTile.cpp
  ChooseEncoding.cpp
  CostModel.cpp
  CpuTarget.cpp
  Dot.cpp
  DotOperands.cpp
  EncodedOperands.cpp
  EncodeWeights.cpp
  Encoding.cpp
  FuseEpilogue.cpp
  Lowering.cpp
  LowerTiles.cpp
  Multiplier.cpp
  ObjectCode.cpp
  OperandCache.cpp
  PackOperands.cpp
  Prefetch.cpp
  PrefetchRows.cpp
  Reductions.cpp
  RegisterTile.cpp
  RowTiles.cpp
  Schedules.cpp
  SearchSpace.cpp
  SequentialTilings.cpp
  Sinks.cpp
  StageOperands.cpp
  StrengthReduction.cpp
  SumInLoops.cpp
  Target.cpp
  Tilings.cpp
  TrimTiles.cpp
  Variants.cpp
  LINK KilnBackend KilnBackendLLVM KilnRuntime
)
