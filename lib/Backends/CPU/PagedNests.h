// The loops of the kernels on a paged cache.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"

namespace kiln::cpu {

/// Emits the body of one task, and returns the number of tasks. `op` writes to
/// a cache, attends to one, or merges the parts of such an attention.
Dim emitPaged(codegen::KernelBuilder &b, Operation *op, int64_t width,
              int64_t registers);

} // namespace kiln::cpu
