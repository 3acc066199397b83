// The list of drivers, and the names of their devices.

#include "Drivers.h"

#include "kiln/Runtime/Support.h"

#include <array>
#include <atomic>
#include <charconv>
#include <vector>

namespace kiln::runtime {

/// Filled from the front. With no constructor and no lock, it is ready for any
/// static initialiser, and survives a fork.
static constinit std::array<std::atomic<const Driver *>, 32> driverSlots = {
    &cpuDriver, &cudaDriver};

static std::vector<const Driver *> listDrivers() {
  std::vector<const Driver *> drivers;
  for (const Driver *driver : driverSlots)
    if (driver)
      drivers.push_back(driver);
  return drivers;
}

kiln_status registerDriver(const Driver &driver) {
  if (driver.version != driverInterfaceVersion)
    return fail(KILN_UNSUPPORTED, "the driver was built for another version "
                                  "of Kiln; build it again");
  if (driver.name.empty() || driver.name.find(':') != std::string_view::npos ||
      driver.codeKind.empty() || !driver.open)
    return fail(KILN_INVALID_ARGUMENT,
                "a driver needs a name with no colon, a kind of code, and a "
                "function that opens a device");
  for (std::atomic<const Driver *> &slot : driverSlots) {
    const Driver *holder = nullptr;
    if (slot.compare_exchange_strong(holder, &driver) || holder == &driver)
      return KILN_OK;
    if (holder->name == driver.name)
      return fail(KILN_INVALID_ARGUMENT, "there already is a device named '",
                  driver.name, "'");
  }
  return fail(KILN_UNSUPPORTED, "a process can have only ", driverSlots.size(),
              " drivers");
}

const Driver *findDriverFor(std::string_view codeKind) {
  for (const Driver *driver : listDrivers())
    if (driver->codeKind == codeKind)
      return driver;
  return nullptr;
}

std::string DeviceId::getName() const {
  return driver->isNumbered ? concat(driver->name, ":", ordinal)
                            : std::string(driver->name);
}

kiln_status DeviceId::open(std::unique_ptr<Device> &device) const {
  return driver->getLastError == kiln_last_error ? driver->open(ordinal, device)
                                                 : openInPlugin(*this, device);
}

/// Negative unless `name` is that of one of the driver's devices.
static int parseOrdinal(std::string_view name, const Driver &driver) {
  if (name == driver.name)
    return 0;
  if (!driver.isNumbered || !name.starts_with(concat(driver.name, ":")))
    return -1;
  int ordinal = -1;
  const char *end = name.data() + name.size();
  auto parsed =
      std::from_chars(name.data() + driver.name.size() + 1, end, ordinal);
  return parsed.ptr == end ? ordinal : -1;
}

kiln_status parseDeviceName(std::string_view name, DeviceId &id) {
  std::vector<std::string> known;
  for (const Driver *driver : listDrivers()) {
    if (int ordinal = parseOrdinal(name, *driver); ordinal >= 0) {
      id = {driver, ordinal};
      return KILN_OK;
    }
    known.push_back(concat("'", driver->name, "'"));
    if (driver->isNumbered)
      known.push_back(concat("'", driver->name, ":N'"));
  }
  std::string list = known.front();
  for (size_t i = 1; i < known.size(); ++i)
    list += concat(i + 1 == known.size() ? " and " : ", ", known[i]);
  return fail(KILN_INVALID_ARGUMENT, "unknown device '", name,
              "'; the devices are ", list);
}

kiln_status openDevice(std::string_view name, std::unique_ptr<Device> &device) {
  DeviceId id;
  kiln_status status = parseDeviceName(name, id);
  return status ? status : id.open(device);
}

} // namespace kiln::runtime

kiln_status kiln_device_check_name(const char *device) {
  kiln::runtime::DeviceId id;
  return device ? parseDeviceName(device, id) : KILN_OK;
}
