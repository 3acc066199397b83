kiln_library(KilnBackend
  AxisKernel.cpp
  Demand.cpp
  Evaluator.cpp
  KernelBuilder.cpp
  Lanes.cpp
  LongSum.cpp
  PagedCache.cpp
  TileLowering.cpp
  TilePlan.cpp
  LINK KilnTile KilnTarget
)
