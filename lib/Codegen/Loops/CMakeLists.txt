kiln_library(KilnCodegenLoops
  Access.cpp
  Analysis.cpp
  AxisKernel.cpp
  Contraction.cpp
  ElementEmitter.cpp
  Factor.cpp
  Footprint.cpp
  KernelBuilder.cpp
  Lanes.cpp
  LongSum.cpp
  Packing.cpp
  PagedCache.cpp
  Reductions.cpp
  LINK KilnCodegen
)
# Only the back ends include these headers, as "Loops/...".
target_include_directories(KilnCodegenLoops INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/lib/Codegen>)
