// Starts threads as tasks call for them. A thread that waits takes tasks too.

#include "Workers.h"

namespace kiln {

Workers::~Workers() {
  {
    std::scoped_lock lock(mutex);
    isStopping = true;
  }
  changed.notify_all();
  for (pthread_t thread : threads)
    pthread_join(thread, nullptr);
}

void Workers::wait() {
  workUntil([&] { return unfinished.empty(); });
}

void Workers::wait(llvm::ThreadPoolTaskGroup &group) {
  workUntil([&] { return !unfinished.contains(&group); });
}

void Workers::asyncEnqueue(llvm::unique_function<void()> work,
                           llvm::ThreadPoolTaskGroup *group) {
  auto serve = [](void *pool) -> void * {
    auto &self = *static_cast<Workers *>(pool);
    self.workUntil([&] { return self.isStopping; });
    return nullptr;
  };
  std::scoped_lock lock(mutex);
  queue.push_back({std::move(work), group});
  unsigned wanted = std::min(++unfinished[group], concurrency);
  if (pthread_t thread; threads.size() + 1 < wanted &&
                        pthread_create(&thread, nullptr, serve, this) == 0)
    threads.push_back(thread);
  changed.notify_one();
}

void Workers::workUntil(llvm::function_ref<bool()> isDone) {
  std::unique_lock lock(mutex);
  while (!isDone()) {
    if (queue.empty()) {
      changed.wait(lock);
      continue;
    }
    Task task = std::move(queue.front());
    queue.pop_front();
    lock.unlock();
    task.work();
    lock.lock();
    if (--unfinished[task.group] == 0) {
      unfinished.erase(task.group);
      changed.notify_all();
    }
  }
}

} // namespace kiln
