// All of the kiln dialect.

include "kiln/Dialect/ElementwiseOps.td"
include "kiln/Dialect/LayerOps.td"
include "kiln/Dialect/PagedOps.td"
include "kiln/Dialect/ProgramOps.td"
include "kiln/Dialect/QuantizedOps.td"
include "kiln/Dialect/Schedule.td"
include "kiln/Dialect/SequentialOps.td"
include "kiln/Dialect/ShapeOps.td"
