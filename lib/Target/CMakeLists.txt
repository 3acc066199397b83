kiln_library(KilnTarget CpuTarget.cpp LINK KilnRuntime)
