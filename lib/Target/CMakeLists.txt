kiln_library(KilnTarget CpuTarget.cpp GpuTarget.cpp SearchSpace.cpp LINK KilnDialect KilnRuntime)
