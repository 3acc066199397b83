kiln_passes(kiln/Graph Graph)

kiln_library(KilnGraph
  CheckShapes.cpp
  Pipeline.cpp
  LINK KilnDialect
)
