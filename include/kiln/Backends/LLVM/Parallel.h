// Compiles groups of kernels on all cores.

#pragma once

#include "kiln/Dialect/InternalErrors.h"

#include "mlir/IR/Action.h"
#include "mlir/IR/Diagnostics.h"
#include "mlir/IR/Threading.h"
#include "llvm/Support/CrashRecoveryContext.h"

namespace kiln {

/// The tag of the MLIR action that lowers or compiles one group of kernels. If
/// a context's handler skips it, the group has failed.
constexpr llvm::StringLiteral kKernelGroupTag = "compile-kernel-group";

/// Kernels are dealt into at most this many groups whatever the machine, so the
/// result is the same on all.
constexpr size_t kMaxKernelGroups = 16;

struct KernelGroupAction : mlir::tracing::ActionImpl<KernelGroupAction> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(KernelGroupAction)
  using ActionImpl::ActionImpl;
  static constexpr llvm::StringLiteral tag = kKernelGroupTag;
};

/// Calls `compile` for each group from 0 to `count - 1`. A crash is a failure.
inline mlir::LogicalResult
compileInParallel(mlir::MLIRContext *context, size_t count,
                  llvm::function_ref<mlir::LogicalResult(size_t)> compile) {
  return mlir::failableParallelForEachN(context, 0, count, [&](size_t group) {
    // Recovery from a crash covers only the thread that asks for it.
    mlir::LogicalResult result = mlir::failure();
    if (!llvm::CrashRecoveryContext().RunSafely([&] {
          context->executeAction<KernelGroupAction>(
              [&] { result = compile(group); }, {});
        }))
      emitInternalError(mlir::UnknownLoc::get(context)) << "LLVM crashed";
    return result;
  });
}

} // namespace kiln
