// `kiln check`.

#pragma once

#include "Options.h"
#include "Session.h"

#include "llvm/Support/Error.h"

namespace kiln::cli {

/// Compares the outputs of a prepared session with their reference, and prints
/// what it finds. A mismatch is an error that names the first node to differ.
llvm::Error check(Session &session, const Options &options);

} // namespace kiln::cli
