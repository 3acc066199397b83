// What the list of drivers needs from the rest of the runtime.

#pragma once

#include "kiln/Runtime/Driver.h"

namespace kiln::runtime {

extern const Driver cpuDriver, cudaDriver;

/// Opens a device of a plug-in, so that its messages reach this runtime.
kiln_status openInPlugin(const DeviceId &id, std::unique_ptr<Device> &device);

} // namespace kiln::runtime
