kiln_library(KilnCheck Check.cpp LINK KilnSession)
