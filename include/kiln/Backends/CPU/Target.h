// x86-64 and AArch64 CPUs as targets.

#pragma once

#include "kiln/Target/Registry.h"

namespace kiln {

void registerCpuTargets(TargetRegistry &registry);

} // namespace kiln
