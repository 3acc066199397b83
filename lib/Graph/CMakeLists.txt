kiln_passes(kiln/Graph Graph)

kiln_library(KilnGraph
  ChannelsLast.cpp
  CheckShapes.cpp
  ExpandGathers.cpp
  FoldConstants.cpp
  Fuse.cpp
  FusionGroups.cpp
  GraphRewriter.cpp
  IndexBounds.cpp
  Layers.cpp
  MergeProjections.cpp
  NarrowContractions.cpp
  Padding.cpp
  Pipeline.cpp
  Precision.cpp
  Quantize.cpp
  Quantized.cpp
  Recognize.cpp
  RecognizeAttention.cpp
  RecognizeFormulas.cpp
  RecognizeMasks.cpp
  Simplify.cpp
  SimplifyIndexing.cpp
  SimplifyLayers.cpp
  SimplifyQuantized.cpp
  SimplifyShapes.cpp
  SimplifyViews.cpp
  SplitContexts.cpp
  SplitImageNorms.cpp
  SwapOperands.cpp
  Weights.cpp
  WidenArithmetic.cpp
  LINK KilnDialect KilnTarget
)
