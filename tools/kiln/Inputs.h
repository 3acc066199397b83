// The inputs that a command line gives.

#pragma once

#include "Options.h"

namespace kiln::cli {

/// Those of `--input`, or else random ones, of which the user gets a note.
llvm::Expected<std::vector<tools::Tensor>>
readInputs(const kiln_entry_info &entry, const Options &options);

/// The shapes in the files of `--input`, before the model's inputs are known.
decltype(CompileOptions::exampleShapes) peekAtInputs(const Options &options);

} // namespace kiln::cli
