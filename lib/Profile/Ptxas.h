// What NVIDIA's assembler says that kernels need, and how many of their blocks
// then fit a multiprocessor.

#pragma once

#include "kiln/Profile/EmulatorProfile.h"
#include "kiln/Runtime/Format.h"

#include "llvm/ADT/StringMap.h"
#include "llvm/Support/Error.h"

namespace kiln::tools {

/// By kernel name. Empty if the variant has no PTX, or no `ptxas` is on the
/// PATH.
llvm::Expected<llvm::StringMap<Resources>>
askPtxas(const runtime::Artifact &artifact, const runtime::Variant &variant);

} // namespace kiln::tools
