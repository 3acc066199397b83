kiln_library(KilnBackend
  AxisKernel.cpp
  ElementEmitter.cpp
  KernelBuilder.cpp
  Lanes.cpp
  LongSum.cpp
  PagedCache.cpp
  Reductions.cpp
  LINK KilnLinalg KilnTarget
)
