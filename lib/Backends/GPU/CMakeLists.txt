kiln_tablegen(kiln/Backends/GPU/Ops.td Dialect.h.inc -gen-dialect-decls -dialect=block)
kiln_tablegen(kiln/Backends/GPU/Ops.td Dialect.cpp.inc -gen-dialect-defs -dialect=block)
kiln_tablegen(kiln/Backends/GPU/Ops.td Attributes.h.inc -gen-attrdef-decls -attrdefs-dialect=block)
kiln_tablegen(kiln/Backends/GPU/Ops.td Attributes.cpp.inc -gen-attrdef-defs -attrdefs-dialect=block)
kiln_tablegen(kiln/Backends/GPU/Ops.td Ops.h.inc -gen-op-decls)
kiln_tablegen(kiln/Backends/GPU/Ops.td Ops.cpp.inc -gen-op-defs)
kiln_passes(kiln/Backends/GPU Gpu)

kiln_library(KilnBackendGPU
  AssignLayouts.cpp
  BlockBuilder.cpp
  Boxes.cpp
  Copies.cpp
  CostModel.cpp
  Decoder.cpp
  DotSchedule.cpp
  DropChecks.cpp
  Encoding.cpp
  ExpandMath.cpp
  GpuTarget.cpp
  Hoisting.cpp
  Layout.cpp
  LongSums.cpp
  LowerBlockOps.cpp
  LowerControls.cpp
  LowerCopies.cpp
  LowerExtents.cpp
  LowerTiles.cpp
  LowerToNVVM.cpp
  Lowering.cpp
  MapSchedule.cpp
  Matrix.cpp
  Multiplier.cpp
  NormalizeLoops.cpp
  Ops.cpp
  Pipelining.cpp
  PlanShared.cpp
  Plans.cpp
  PrepareContractions.cpp
  Ptx.cpp
  Ptxas.cpp
  Recompile/Instrument.cpp
  Recompile/Recompile.cpp
  Recompile/SourceLines.cpp
  ReuseLoads.cpp
  Schedules.cpp
  SearchSpace.cpp
  SequentialTilings.cpp
  SharedOperands.cpp
  SplitReductions.cpp
  StageOperands.cpp
  Target.cpp
  Tiles.cpp
  Tilings.cpp
  VerifyEngine.cpp
  WarpArithmetic.cpp
  WarpBuilder.cpp
  LINK KilnBackend KilnBackendLLVM KilnRuntime
)
