// `kiln tune`.

#pragma once

#include "Options.h"

#include "llvm/Support/Error.h"

namespace kiln::cli {

/// Searches for faster schedules until the budget is spent. The records are
/// saved after every round, so the process may be ended at any time.
llvm::Error tune(const Options &options);

} // namespace kiln::cli
