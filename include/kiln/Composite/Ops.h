// The composite dialect and its ops. docs/dialect.md is their reference.

#pragma once

#include "kiln/Composite/Tensor.h"

#include "kiln/Composite/Dialect.h.inc"
#include "kiln/Composite/Interfaces.h.inc"
#define GET_OP_CLASSES
#include "kiln/Composite/Ops.h.inc"
