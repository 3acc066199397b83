// Compiles a model into a shared library that holds the runtime too, and needs
// only the system's C and C++ libraries.

#pragma once

#include "kiln/Compiler/Compiler.h"

namespace kiln {

/// Whether `prefix` can start the names in a library: it is a C identifier,
/// and not the runtime's own.
bool isLibraryPrefix(llvm::StringRef prefix);

/// The prefix that goes with a file name: "digits" for "out/libdigits.so".
std::string getDefaultPrefix(llvm::StringRef path);

/// `PREFIX.h`, beside the library at `path`.
std::string getHeaderPath(llvm::StringRef path, llvm::StringRef prefix);

/// Writes the library to `path`, and its header. They offer the
/// runtime's C API with `prefix` in place of "kiln", and `PREFIX_load`. A
/// header that Kiln did not write is never replaced.
llvm::Error compileToLibrary(const ModelSource &source,
                             const CompileOptions &options,
                             llvm::StringRef path, llvm::StringRef prefix);

} // namespace kiln
