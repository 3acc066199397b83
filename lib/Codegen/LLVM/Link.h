// Links object files in this process.

#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"

#include <string>

namespace kiln {

/// The last of `objects` is empty. It becomes a stand-in for the target's libm,
/// which need not be on this machine, so that the result names the real one.
llvm::Expected<std::string>
linkSharedObject(llvm::ArrayRef<std::string> objects);

} // namespace kiln
