kiln_library(KilnTarget CpuTarget.cpp GpuTarget.cpp LINK KilnRuntime)
