// NVIDIA's GPUs as targets.

#pragma once

#include "kiln/Target/Registry.h"

namespace kiln {

void registerGpuTargets(TargetRegistry &registry);

} // namespace kiln
