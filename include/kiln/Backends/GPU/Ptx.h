// Turns kernels in the LLVM and NVVM dialects into PTX. Each function reports
// its errors as diagnostics.

#pragma once

#include "kiln/Runtime/Format.h"
#include "kiln/Target/GpuTarget.h"

#include "mlir/IR/BuiltinOps.h"

#include <string>
#include <vector>

namespace kiln {
using namespace mlir;

/// Prints the kernels' LLVM IR, as it goes to the NVPTX back end.
LogicalResult printLLVMIR(ModuleOp kernels, const GpuTarget &target,
                          raw_ostream &os);

/// Prints one module of PTX.
LogicalResult printAssembly(ModuleOp kernels, const GpuTarget &target,
                            raw_ostream &os);

/// Two forms of one optimised LLVM module, and how to launch its kernels.
struct GpuKernels {
  std::string ptx;
  /// A shared object for the emulator.
  std::string emulated;
  std::vector<runtime::KernelInfo> table;
};

FailureOr<GpuKernels> compileGpuKernels(ModuleOp kernels,
                                        const GpuTarget &target);

} // namespace kiln
