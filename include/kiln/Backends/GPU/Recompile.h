// Recompiles GPU kernels for the host, so that the emulator can run them.

#pragma once

#include "llvm/Support/Error.h"

#include <string>

namespace llvm {
class Module;
} // namespace llvm

namespace mlir {
class ModuleOp;
} // namespace mlir

namespace kiln {

/// Has the lines and the buffers' names of each kernel from Python survive its
/// translation to LLVM, for the emulator's reports. The PTX holds neither.
void keepSourceLines(mlir::ModuleOp kernels);

/// Makes an ELF shared object from the optimised module that goes to the NVPTX
/// back end. It runs on any CPU of this machine's architecture, and exports an
/// `emulator::Image` under the name of each `ptx_kernel` function.
///
/// NVVM intrinsics and inline assembly become calls of the emulator, which
/// also checks every memory access. One that the emulator does not know is no
/// error until its kernel is launched there.
llvm::Expected<std::string> recompileForEmulator(const llvm::Module &module);

} // namespace kiln
