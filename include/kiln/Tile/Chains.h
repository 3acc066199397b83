// Kernels that run as one, a band of rows at a time, so that the tensors
// between them stay in a core's cache: an expansion, a depthwise convolution
// and a projection; the two products of an MLP; or a norm, a gate or a
// concatenation and the product that reads it.

#pragma once

#include "kiln/Tile/Tiling.h"

namespace kiln::codegen {

/// On the kernel of a chain: the names of those that it runs.
constexpr llvm::StringLiteral kChainAttr = "kiln.chain";

/// Makes a tile kernel of each chain whose tensors are far larger than the
/// cache, and whose weights are not. `getTiling` gives none for a kernel that
/// cannot be part of one, and otherwise blocks that span all its columns.
void chainKernels(ModuleOp module, GetTiling getTiling, int64_t cacheBytes);

} // namespace kiln::codegen
