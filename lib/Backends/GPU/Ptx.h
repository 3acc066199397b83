// Turns kernels in the LLVM and NVVM dialects into PTX. Each function reports
// its errors as diagnostics.

#pragma once

#include "kiln/Backends/GPU/GpuTarget.h"
#include "kiln/Target/Target.h"

#include "mlir/IR/BuiltinOps.h"

namespace kiln {
using namespace mlir;

/// Prints the kernels' LLVM IR, as it goes to the NVPTX back end.
LogicalResult printLLVMIR(ModuleOp kernels, const GpuTarget &target,
                          raw_ostream &os);

/// Prints one module of PTX.
LogicalResult printAssembly(ModuleOp kernels, const GpuTarget &target,
                            raw_ostream &os);

/// One optimised LLVM module as PTX and as code for the emulator, and how to
/// launch its kernels.
FailureOr<TargetCode> compileGpuKernels(ModuleOp kernels,
                                        const GpuTarget &target);

} // namespace kiln
