// A driver opens the devices that run one kind of code. The CPU's and CUDA's
// are part of the runtime. Others register themselves, or come from a plug-in.
//
// The list of drivers belongs to the process, since the C API names a device by
// a string alone. It only ever grows.

#pragma once

#include "kiln/Runtime/Device.h"

namespace kiln::runtime {

/// Changes whenever this header or Device.h does.
constexpr uint32_t driverInterfaceVersion = 1;

/// A plug-in exports one, which must last as long as the process:
///
///   extern "C" const Driver kilnDriverPlugin = {.name = "npu", ...};
struct Driver {
  uint32_t version = driverInterfaceVersion;
  /// Of the device. With `isNumbered`, NAME:N is device N and NAME is NAME:0.
  std::string_view name;
  bool isNumbered = false;
  /// The `Code::kind` that its devices run.
  std::string_view codeKind;
  /// A target that writes such code, for messages.
  std::string_view exampleTarget;
  kiln_status (*open)(int ordinal, std::unique_ptr<Device> &device) = nullptr;
  /// A plug-in has its own copy of the runtime, and so of `fail`'s message.
  const char *(*getLastError)() = kiln_last_error;
};

/// Fails if another driver has the name. Safe on any thread, and before `main`.
kiln_status registerDriver(const Driver &driver);

/// The first that was registered for `codeKind`, or null.
const Driver *findDriverFor(std::string_view codeKind);

/// One device of one driver, which need not be on this machine.
struct DeviceId {
  const Driver *driver = nullptr;
  int ordinal = 0;

  /// "cpu" or "cuda:0".
  std::string getName() const;
  kiln_status open(std::unique_ptr<Device> &device) const;
};

kiln_status parseDeviceName(std::string_view name, DeviceId &id);

/// Parses and opens.
kiln_status openDevice(std::string_view name, std::unique_ptr<Device> &device);

} // namespace kiln::runtime
