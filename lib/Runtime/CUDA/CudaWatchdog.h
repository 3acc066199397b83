// Names a kernel that does not finish. CUDA stops such a kernel only when its
// process ends, so the watchdog ends the process, and runs only on request.

#pragma once

#include "CudaDevice.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

namespace kiln::runtime::cuda {

class Watchdog {
public:
  /// Leaves `watchdog` null unless KILN_KERNEL_TIMEOUT is set.
  static kiln_status create(const CudaDevice &device,
                            std::unique_ptr<Watchdog> &watchdog);

  Watchdog(const CudaDevice &device, int seconds);
  Watchdog(const Watchdog &) = delete;
  Watchdog &operator=(const Watchdog &) = delete;
  ~Watchdog();

  /// Watches the work that was last put on `stream`. `name` is "kernel 'a'".
  kiln_status watch(Stream stream, std::string name);

private:
  struct Work {
    Event end;
    std::string name;
  };

  void patrol();

  const CudaDevice &device;
  std::chrono::seconds limit;
  std::mutex mutex;
  std::condition_variable wakeUp;
  bool isStopping = false;
  /// The oldest first.
  std::deque<Work> unfinished;
  std::thread thread;
};

} // namespace kiln::runtime::cuda
