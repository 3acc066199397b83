// What a model will do when it runs, found without making its machine code.

#pragma once

#include "kiln/Compiler/Compiler.h"

#include "llvm/Support/JSON.h"

namespace kiln {

/// The memory of `entry`, and for each of its launches the kernel, the tasks,
/// the bytes and the target's `Costs`. An empty `entry` is the default one.
/// Fails unless the sizes and the launches are the same in every run.
llvm::Expected<llvm::json::Object> listCosts(const ModelSource &source,
                                             const CompileOptions &options,
                                             llvm::StringRef entry);

} // namespace kiln
