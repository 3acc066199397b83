// The GPUs that Kiln compiles for.

#include "kiln/Backends/GPU/GpuTarget.h"
#include "kiln/Target/Registry.h"

namespace kiln {
using namespace mlir;

/// The multiprocessors are those of an A100, an RTX 4090 and an H100 SXM.
constexpr GpuTarget kGpuTargets[] = {
    {"sm_80", 80, 108, 163 << 10, /*hasWgmma=*/false, /*hasFP8=*/false, 64, 32},
    {"sm_89", 89, 128, 99 << 10, /*hasWgmma=*/false, /*hasFP8=*/true, 48, 24},
    {"sm_90a", 90, 132, 227 << 10, /*hasWgmma=*/true, /*hasFP8=*/true, 64, 32}};

ArrayRef<GpuTarget> listGpuTargets() { return kGpuTargets; }

const GpuTarget *lookupGpuTarget(StringRef name) {
  for (const GpuTarget &target : kGpuTargets)
    if (target.name == name)
      return &target;
  return nullptr;
}

FailureOr<GpuTarget> getGpuTarget(Operation *op) {
  return getTargetDescription<GpuTarget>(op, "GPU");
}

} // namespace kiln
