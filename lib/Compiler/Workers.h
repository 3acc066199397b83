// The threads of a compile. LLVM's own pool ends the process when the system
// refuses it a thread. This one carries on with those that it has, if need be
// with only the thread that waits.

#pragma once

#include "llvm/ADT/DenseMap.h"
#include "llvm/Support/ThreadPool.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <vector>

#include <pthread.h>

namespace kiln {

class Workers final : public llvm::ThreadPoolInterface {
public:
  ~Workers() override;

  void wait() override;
  void wait(llvm::ThreadPoolTaskGroup &group) override;
  unsigned getMaxConcurrency() const override { return concurrency; }

private:
  void asyncEnqueue(llvm::unique_function<void()> work,
                    llvm::ThreadPoolTaskGroup *group) override;
  void workUntil(llvm::function_ref<bool()> isDone);

  struct Task {
    llvm::unique_function<void()> work;
    llvm::ThreadPoolTaskGroup *group;
  };

  /// Counts the thread that waits.
  unsigned concurrency = llvm::hardware_concurrency().compute_thread_count();
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Task> queue;
  /// The number of tasks, for each group that has any queued or running.
  llvm::DenseMap<llvm::ThreadPoolTaskGroup *, unsigned> unfinished;
  std::vector<pthread_t> threads;
  bool isStopping = false;
};

} // namespace kiln
