// The GPUs that Kiln compiles for.

#include "kiln/Target/GpuTarget.h"
#include "kiln/Target/CpuTarget.h"

#include "mlir/IR/BuiltinAttributes.h"

namespace kiln {
using namespace mlir;

/// The multiprocessors are those of an A100, an RTX 4090 and an H100 SXM.
constexpr GpuTarget kGpuTargets[] = {
    {"sm_80", 80, 108, 163 << 10, /*hasWgmma=*/false, /*hasFP8=*/false},
    {"sm_89", 89, 128, 99 << 10, /*hasWgmma=*/false, /*hasFP8=*/true},
    {"sm_90a", 90, 132, 227 << 10, /*hasWgmma=*/true, /*hasFP8=*/true}};

llvm::Expected<GpuTarget> lookupGpuTarget(StringRef name) {
  for (const GpuTarget &target : kGpuTargets)
    if (target.name == name)
      return target;
  return llvm::createStringError("unknown GPU target '" + name +
                                 "'; use sm_80, sm_89 or sm_90a");
}

bool targetsGpu(Operation *op) { return isGpuName(getTargetName(op)); }

FailureOr<GpuTarget> getGpuTarget(Operation *op) {
  if (!targetsGpu(op))
    return emitError(op->getLoc(), "the module names no GPU in ")
           << kTargetAttr;
  llvm::Expected<GpuTarget> target = lookupGpuTarget(getTargetName(op));
  if (!target)
    return emitError(op->getLoc(), llvm::toString(target.takeError()));
  return *target;
}

} // namespace kiln
