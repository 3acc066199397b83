// Works out which files a command line names, and keeps its outputs off them.

#pragma once

#include "Options.h"

#include "llvm/ADT/SmallVector.h"

namespace kiln::cli {

/// By the file's first bytes, or else by its extension, so that a damaged or
/// missing artifact gets the loader's message.
bool isArtifact(llvm::StringRef path);

struct InputArgument {
  /// May be empty.
  llvm::StringRef name;
  llvm::StringRef path;
};

/// Splits the value of `--input`, where both a name and a path may hold '='.
/// `names` are the model's inputs.
InputArgument splitInput(llvm::StringRef argument,
                         llvm::ArrayRef<llvm::StringRef> names);

/// Fails if the command would write to a file that it reads, or twice to one.
llvm::Error checkOutputs(const Options &options);

} // namespace kiln::cli
