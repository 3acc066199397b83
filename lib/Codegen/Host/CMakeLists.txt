kiln_tablegen(kiln/Codegen/Host/Ops.td Dialect.h.inc -gen-dialect-decls -dialect=host)
kiln_tablegen(kiln/Codegen/Host/Ops.td Dialect.cpp.inc -gen-dialect-defs -dialect=host)
kiln_tablegen(kiln/Codegen/Host/Ops.td Types.h.inc -gen-typedef-decls -typedefs-dialect=host)
kiln_tablegen(kiln/Codegen/Host/Ops.td Types.cpp.inc -gen-typedef-defs -typedefs-dialect=host)
kiln_tablegen(kiln/Codegen/Host/Ops.td Ops.h.inc -gen-op-decls)
kiln_tablegen(kiln/Codegen/Host/Ops.td Ops.cpp.inc -gen-op-defs)
kiln_tablegen(kiln/Codegen/Host/Ops.td Ops.md -gen-dialect-doc -dialect=host)
kiln_passes(kiln/Codegen/Host Host)

kiln_library(KilnHost
  Ops.cpp
  Placement.cpp
  PlanControlFlow.cpp
  PlanMemory.cpp
  PlanState.cpp
  ProgramBuilder.cpp
  LINK KilnDialect
)
