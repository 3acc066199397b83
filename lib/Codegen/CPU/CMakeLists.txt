kiln_passes(kiln/Codegen/CPU CpuCodegen)

kiln_library(KilnCodegenCPU
  Analysis.cpp
  AttentionNest.cpp
  ContractionNest.cpp
  CostModel.cpp
  ElementEmitter.cpp
  GenerateLoops.cpp
  KernelBuilder.cpp
  MapNest.cpp
  PackOperands.cpp
  RegisterTile.cpp
  Schedules.cpp
  LINK KilnCodegen
)
