kiln_tablegen(kiln/Dialect/Tile/Ops.td Dialect.h.inc -gen-dialect-decls -dialect=tile)
kiln_tablegen(kiln/Dialect/Tile/Ops.td Dialect.cpp.inc -gen-dialect-defs -dialect=tile)
kiln_tablegen(kiln/Dialect/Tile/Ops.td Types.h.inc -gen-typedef-decls -typedefs-dialect=tile)
kiln_tablegen(kiln/Dialect/Tile/Ops.td Types.cpp.inc -gen-typedef-defs -typedefs-dialect=tile)
kiln_tablegen(kiln/Dialect/Tile/Ops.td Ops.h.inc -gen-op-decls)
kiln_tablegen(kiln/Dialect/Tile/Ops.td Ops.cpp.inc -gen-op-defs)
kiln_tablegen(kiln/Dialect/Tile/Ops.td Ops.md -gen-dialect-doc -dialect=tile)

kiln_library(KilnTileDialect
  Ops.cpp
  LINK KilnDialect
)
