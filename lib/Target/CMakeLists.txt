kiln_library(KilnTarget CpuTarget.cpp GpuTarget.cpp Registry.cpp SearchSpace.cpp Stage.cpp
  LINK KilnDialect KilnRuntime)
