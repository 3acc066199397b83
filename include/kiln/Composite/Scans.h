// Running reductions that `kiln.scan` lacks.

#pragma once

#include "kiln/Composite/Tensor.h"

namespace kiln::composite {

/// log(cumsum(exp(x))) along `axis`, for elements of any magnitude.
Tensor logCumSumExp(Tensor x, int64_t axis);

} // namespace kiln::composite
