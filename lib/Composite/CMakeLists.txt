kiln_tablegen(kiln/Composite/Base.td Dialect.h.inc -gen-dialect-decls -dialect=composite)
kiln_tablegen(kiln/Composite/Base.td Dialect.cpp.inc -gen-dialect-defs -dialect=composite)
kiln_tablegen(kiln/Composite/Base.td Interfaces.h.inc -gen-op-interface-decls)
kiln_tablegen(kiln/Composite/Base.td Interfaces.cpp.inc -gen-op-interface-defs)
kiln_tablegen(kiln/Composite/Ops.td Ops.h.inc -gen-op-decls)
kiln_tablegen(kiln/Composite/Ops.td Ops.cpp.inc -gen-op-defs)
kiln_tablegen(kiln/Composite/Ops.td Ops.md -gen-dialect-doc -dialect=composite)
kiln_passes(kiln/Composite Composite)

kiln_library(KilnComposite
  Calls.cpp
  ControlFlow.cpp
  Convolution.cpp
  Decompose.cpp
  Fourier.cpp
  FourierTables.cpp
  Grids.cpp
  Narrow.cpp
  Ops.cpp
  Pooling.cpp
  Random.cpp
  RandomKeys.cpp
  Recurrent.cpp
  Regions.cpp
  Resize.cpp
  Sampling.cpp
  Scans.cpp
  Searches.cpp
  Signals.cpp
  Sizes.cpp
  Suppression.cpp
  Tensor.cpp
  Threefry.cpp
  LINK KilnDialect
)
