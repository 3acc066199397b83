// The `#kiln.schedule` attribute.

#pragma once

#include "kiln/Dialect/Ops.h"

#define GET_ATTRDEF_CLASSES
#include "kiln/Dialect/Schedule.h.inc"
