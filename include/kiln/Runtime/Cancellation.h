// A context's request to stop its run. The run looks for one before each task
// and each turn of a loop.

#pragma once

#include "kiln/Runtime/Support.h"
#include "kiln/Runtime/kiln.h"

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <ctime>

namespace kiln::runtime {

class Cancellation {
public:
  /// Safe on any thread, and in a signal handler.
  void request() { isRequested.store(true, std::memory_order_relaxed); }
  /// Not during a run, which relies on a request to last.
  void clear() { isRequested.store(false, std::memory_order_relaxed); }

  void setPollHook(kiln_poll_hook newHook, void *userData) {
    hook = newHook;
    hookData = userData;
  }

  /// Makes this the thread that calls the hook, from one period on.
  void beginRun() {
    runner = pthread_self();
    nextPoll = readMilliseconds() + pollMilliseconds;
  }

  /// Whether the run must stop. Any of its threads may ask.
  bool poll() {
    if (hook && pthread_equal(runner, pthread_self()) && !isSet() &&
        readMilliseconds() >= nextPoll) {
      hook(hookData);
      nextPoll = readMilliseconds() + pollMilliseconds;
    }
    return isSet();
  }

  /// Fails if there is a request, whether or not a poll has seen it.
  kiln_status getStatus() const {
    return isSet() ? fail(KILN_CANCELLED, "the run was cancelled") : KILN_OK;
  }

private:
  static constexpr int64_t pollMilliseconds = 100;

  bool isSet() const { return isRequested.load(std::memory_order_relaxed); }

  /// The coarse clock is a load from memory, where the exact one reads a timer.
  static int64_t readMilliseconds() {
    timespec now = {};
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
  }

  // Every worker reads these, so no launch may write beside them.
  alignas(128) std::atomic<bool> isRequested = false;
  kiln_poll_hook hook = nullptr;
  void *hookData = nullptr;
  pthread_t runner = {};
  int64_t nextPoll = 0;
};

} // namespace kiln::runtime
