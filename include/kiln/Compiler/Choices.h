// The tuning records of `kiln.autotune`, which does its own measuring.

#pragma once

#include "kiln/Compiler/Compiler.h"

namespace kiln {

/// What a choice is for, besides the target of the options and this machine.
struct Question {
  /// Both are kept as they are, for a reader of the file.
  std::string kernel, signature;
  /// All else that the choice depends on.
  std::string context;
};

/// Empty if no record answers `question`.
llvm::Expected<std::string> readChoice(const Question &question,
                                       const CompileOptions &options);
llvm::Error writeChoice(const Question &question, llvm::StringRef choice,
                        const CompileOptions &options);

} // namespace kiln
