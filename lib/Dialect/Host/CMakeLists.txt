kiln_tablegen(kiln/Dialect/Host/Ops.td Dialect.h.inc -gen-dialect-decls -dialect=host)
kiln_tablegen(kiln/Dialect/Host/Ops.td Dialect.cpp.inc -gen-dialect-defs -dialect=host)
kiln_tablegen(kiln/Dialect/Host/Ops.td Types.h.inc -gen-typedef-decls -typedefs-dialect=host)
kiln_tablegen(kiln/Dialect/Host/Ops.td Types.cpp.inc -gen-typedef-defs -typedefs-dialect=host)
kiln_tablegen(kiln/Dialect/Host/Ops.td Ops.h.inc -gen-op-decls)
kiln_tablegen(kiln/Dialect/Host/Ops.td Ops.cpp.inc -gen-op-defs)
kiln_tablegen(kiln/Dialect/Host/Ops.td Ops.md -gen-dialect-doc -dialect=host)

kiln_library(KilnHostDialect
  Ops.cpp
  LINK KilnDialect
)
