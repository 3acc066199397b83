kiln_passes(kiln/Graph Graph)

kiln_library(KilnGraph
  CheckShapes.cpp
  Fuse.cpp
  FusionGroups.cpp
  Padding.cpp
  Pipeline.cpp
  Recognize.cpp
  RecognizeAttention.cpp
  RecognizeFormulas.cpp
  RecognizeMasks.cpp
  LINK KilnDialect
)
