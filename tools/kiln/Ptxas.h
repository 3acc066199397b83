// What NVIDIA's assembler says that kernels need, and how many of their blocks
// then fit a multiprocessor.

#pragma once

#include "kiln/Runtime/Format.h"

#include "llvm/ADT/StringMap.h"
#include "llvm/Support/Error.h"

#include <cstdint>

namespace kiln::cli {

struct Resources {
  /// For each thread.
  int64_t registers = 0, spillBytes = 0;
  /// For each block, static and dynamic.
  int64_t sharedBytes = 0;
  int64_t blocksPerMultiprocessor = 0;
  /// The share of a multiprocessor's warps that those blocks fill.
  double occupancy = 0;
};

/// By kernel name. Empty if no `ptxas` is on the PATH.
llvm::Expected<llvm::StringMap<Resources>>
askPtxas(const runtime::Variant &variant, llvm::StringRef ptx);

} // namespace kiln::cli
