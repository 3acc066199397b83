// Writes a planned module and its compiled kernels as a `.kiln` file.

#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"

#include <string>
#include <vector>

namespace kiln {

/// A module's kernels, compiled for one CPU.
struct CompiledCode {
  /// As in a target triple: "x86_64", "aarch64".
  std::string arch;
  /// The LLVM CPU name.
  std::string cpu;
  /// The LLVM names, without "+", of the features that the code needs. Each
  /// must be one of `runtime::getCheckableFeatures(arch)`.
  std::vector<std::string> features;
  /// An ELF shared object that exports each kernel as "kiln_" + its name. May
  /// be empty if nothing is launched.
  std::string sharedObject;
};

/// Writes the artifact for `planned`, a module that has been through the `host`
/// stage; its kernels are not looked at. Weights go straight from their blobs
/// to `os`, which need not be seekable. The caller checks `os` for I/O errors.
llvm::Error writeArtifact(mlir::ModuleOp planned, const CompiledCode &code,
                          llvm::raw_ostream &os);

} // namespace kiln
