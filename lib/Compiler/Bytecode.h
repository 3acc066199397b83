// Translates the host dialect into the programs that the runtime executes.

#pragma once

#include "kiln/Dialect/Host/Ops.h"
#include "kiln/Runtime/Format.h"

#include "llvm/Support/Error.h"

namespace kiln::host {

/// Decides where the things that entry points share lie in the artifact.
struct Linkage {
  /// Gives a kernel's index.
  function_ref<uint32_t(StringAttr name)> getKernel;
  /// Gives a weight's offset and size.
  function_ref<runtime::Weight(ElementsAttr value)> getWeight;
  /// Gives a state's index.
  function_ref<uint32_t(const runtime::State &state)> getState;
};

llvm::Expected<runtime::Entry> translateToBytecode(EntryOp entry,
                                                   const Linkage &linkage);

} // namespace kiln::host
