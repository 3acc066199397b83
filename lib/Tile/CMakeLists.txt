kiln_passes(kiln/Tile Tile)

kiln_library(KilnTile
  Attention.cpp
  Blocks.cpp
  Chains.cpp
  ChainTask.cpp
  Contraction.cpp
  DropControls.cpp
  GuardAttention.cpp
  LoopBuilder.cpp
  Map.cpp
  OnlineSoftmax.cpp
  PagedAttention.cpp
  PlanScratch.cpp
  Product.cpp
  Reductions.cpp
  Sequential.cpp
  Slices.cpp
  Sort.cpp
  Strassen.cpp
  StrassenWeights.cpp
  Sweeps.cpp
  TileBuilder.cpp
  TileEmitter.cpp
  TileKernels.cpp
  VerifyTiles.cpp
  Winograd.cpp
  WinogradGuard.cpp
  WinogradWeights.cpp
  LINK KilnLinalg KilnTileDialect
)
