// Polls an event behind each piece of work, from a thread of its own, since the
// caller may be waiting anywhere: in a copy, or in another library.

#include "CudaWatchdog.h"

#include "kiln/Runtime/Support.h"

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

namespace kiln::runtime::cuda {

kiln_status Watchdog::create(const CudaDevice &device,
                             std::unique_ptr<Watchdog> &watchdog) {
  const char *setting = std::getenv("KILN_KERNEL_TIMEOUT");
  if (!setting || !*setting)
    return KILN_OK;
  std::string_view text = setting;
  int seconds = 0;
  if (std::from_chars(text.begin(), text.end(), seconds).ptr != text.end() ||
      seconds < 1)
    return fail(KILN_INVALID_ARGUMENT,
                "KILN_KERNEL_TIMEOUT must be a whole number of seconds, 1 or "
                "more, not '",
                text, "'");
  watchdog = std::make_unique<Watchdog>(device, seconds);
  return KILN_OK;
}

Watchdog::Watchdog(const CudaDevice &device, int seconds)
    : device(device), limit(seconds), thread([this] { patrol(); }) {}

Watchdog::~Watchdog() {
  {
    std::scoped_lock lock(mutex);
    isStopping = true;
  }
  wakeUp.notify_one();
  thread.join();
  ContextScope scope(device);
  for (const Work &work : unfinished)
    device.getDriver().cuEventDestroy(work.end);
}

kiln_status Watchdog::watch(Stream stream, std::string name) {
  const Driver &driver = device.getDriver();
  Event end = nullptr;
  if (Result result = driver.cuEventCreate(&end, eventDisableTiming))
    return device.check(result, concat("watch ", name));
  Result result = driver.cuEventRecord(end, stream);
  std::scoped_lock lock(mutex);
  unfinished.push_back({end, std::move(name)});
  return device.check(result, concat("watch ", unfinished.back().name));
}

void Watchdog::patrol() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds interval(100);
  const Driver &driver = device.getDriver();
  Clock::time_point lastProgress = Clock::now();
  std::unique_lock lock(mutex);
  while (!wakeUp.wait_for(lock, interval, [&] { return isStopping; })) {
    ContextScope scope(device);
    // A fault also ends the work, and the caller's next call reports it.
    while (!unfinished.empty() &&
           driver.cuEventQuery(unfinished.front().end) != errorNotReady) {
      driver.cuEventDestroy(unfinished.front().end);
      unfinished.pop_front();
      lastProgress = Clock::now();
    }
    if (unfinished.empty())
      lastProgress = Clock::now();
    if (Clock::now() - lastProgress < limit)
      continue;
    std::string message =
        concat("kiln: error: ", device.getName(), ": ", unfinished.front().name,
               " has not finished after ", limit.count(),
               " s (KILN_KERNEL_TIMEOUT), so the process ends\n");
    std::fputs(message.c_str(), stderr);
    std::_Exit(EXIT_FAILURE);
  }
}

} // namespace kiln::runtime::cuda
