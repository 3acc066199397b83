kiln_library(KilnBackend
  AxisKernel.cpp
  Demand.cpp
  ElementEmitter.cpp
  Evaluator.cpp
  KernelBuilder.cpp
  Lanes.cpp
  LongSum.cpp
  PagedCache.cpp
  Reductions.cpp
  TileLowering.cpp
  TilePlan.cpp
  LINK KilnTile KilnTarget
)
