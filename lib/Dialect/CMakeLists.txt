kiln_tablegen(kiln/Dialect/Ops.td Dialect.h.inc -gen-dialect-decls -dialect=kiln)
kiln_tablegen(kiln/Dialect/Ops.td Dialect.cpp.inc -gen-dialect-defs -dialect=kiln)
kiln_tablegen(kiln/Dialect/Ops.td Ops.h.inc -gen-op-decls)
kiln_tablegen(kiln/Dialect/Ops.td Ops.cpp.inc -gen-op-defs)
kiln_tablegen(kiln/Dialect/Ops.td Ops.md -gen-dialect-doc -dialect=kiln)
kiln_tablegen(kiln/Dialect/Schedule.td Schedule.h.inc -gen-attrdef-decls -attrdefs-dialect=kiln)
kiln_tablegen(kiln/Dialect/Schedule.td Schedule.cpp.inc -gen-attrdef-defs -attrdefs-dialect=kiln)
kiln_tablegen(kiln/Dialect/Base.td Enums.h.inc -gen-enum-decls)
kiln_tablegen(kiln/Dialect/Base.td Enums.cpp.inc -gen-enum-defs)
kiln_tablegen(kiln/Dialect/Base.td Interfaces.h.inc -gen-op-interface-decls)
kiln_tablegen(kiln/Dialect/Base.td Interfaces.cpp.inc -gen-op-interface-defs)

kiln_library(KilnDialect
  Constants.cpp
  Dim.cpp
  EntryPoint.cpp
  Evaluate.cpp
  EvaluateLayers.cpp
  EvaluatePointwise.cpp
  LayerShapes.cpp
  LongSums.cpp
  Ops.cpp
  PagedShapes.cpp
  Rounding.cpp
  Schedule.cpp
  ShapeFunctions.cpp
  Shapes.cpp
  TypicalSizes.cpp
)
