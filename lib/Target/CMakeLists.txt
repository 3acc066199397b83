kiln_library(KilnTarget Registry.cpp SearchSpace.cpp Stage.cpp LINK KilnDialect ${CMAKE_DL_LIBS})
