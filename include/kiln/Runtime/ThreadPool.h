// Runs the tasks of one launch on several threads, with about a microsecond
// between launches.
//
// Each thread owns a contiguous share of the task range, so that a core meets
// the same data from one kernel to the next. It takes tasks from the front of
// its share, then steals from the back of the others. Nobody waits for a worker
// that has not taken a task, so a sleeping one costs only its help.

#pragma once

#include "kiln/Runtime/kiln.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace kiln::runtime {

class Cancellation;

/// The ABI of every kernel.
using Kernel = void (*)(void *const *buffers, const int64_t *sizes,
                        void *scratch, int64_t task);

struct Job {
  Kernel kernel = nullptr;
  void *const *buffers = nullptr;
  const int64_t *sizes = nullptr;
  /// Thread `i` is given `scratch + i * scratchStride`. Unless the stride is 0,
  /// its first 8 bytes are zero when the thread begins its first task.
  char *scratch = nullptr;
  size_t scratchStride = 0;
  /// Unless null, it is polled before each task.
  Cancellation *cancellation = nullptr;
};

/// Serves one calling thread at a time, which counts as thread 0. Workers start
/// with the first job that can use them, and again in a forked child.
class ThreadPool {
public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool &) = delete;
  ThreadPool &operator=(const ThreadPool &) = delete;
  ~ThreadPool();

  int getThreadCount() const { return threads; }

  /// Runs tasks 0 to `tasks - 1`. Fails only if workers cannot be started, or
  /// if the job is cancelled.
  kiln_status run(const Job &job, int64_t tasks);

  /// Borrows the threads of `loop` in place of workers, unless it is null.
  void setParallelLoop(kiln_parallel_loop newLoop, void *userData);

private:
  class Team;

  int threads;
  std::unique_ptr<Team> team;
  kiln_parallel_loop loop = nullptr;
  void *loopData = nullptr;
};

/// The whole CPUs that the tightest cgroup (v1 or v2) quota on this process
/// pays for, at least 1. /proc and /sys are looked up under `root`.
std::optional<int> readCpuQuota(const std::string &root = "");

} // namespace kiln::runtime
