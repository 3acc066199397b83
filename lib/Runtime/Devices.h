// Opens a device by its name.

#pragma once

#include "kiln/Runtime/Device.h"

#include <memory>
#include <string>
#include <string_view>

namespace kiln::runtime {

/// `name` is "cpu", "cuda", "cuda:N" or "emulator".
kiln_status openDevice(std::string_view name, std::unique_ptr<Device> &device);

/// Asks the driver about the GPU, which stays untouched until `Device::load`.
kiln_status openCuda(int ordinal, std::unique_ptr<Device> &device);

} // namespace kiln::runtime
