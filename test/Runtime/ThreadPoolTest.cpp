// Tests the thread pool. Given folders, it prints the CPU quota under each.

#include "kiln/Runtime/ThreadPool.h"

#include "Harness.h"

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>
#include <vector>

using namespace kiln::runtime;

/// Every task runs once per job, and sees what the job before it wrote.
static void testEachTaskRunsOnce(ThreadPool &pool) {
  for (int64_t tasks : {0, 1, 2, 3, 7, 64, 1001}) {
    std::vector<int> counts(tasks);
    void *buffer = counts.data();
    Job job{[](void *const *buffers, const int64_t *, void *, int64_t task) {
              ++static_cast<int *>(buffers[0])[task];
            },
            &buffer};
    for (int round = 0; round < 2000; ++round)
      EXPECT(pool.run(job, tasks) == KILN_OK);
    EXPECT(counts == std::vector<int>(tasks, 2000));
  }
}

/// Ends only if all threads hold a task at once, each with its own scratch.
static void gatherAllThreads(ThreadPool &pool) {
  int64_t threads = pool.getThreadCount();
  std::atomic<int64_t> arrived = 0;
  std::vector<int64_t> scratch(threads);
  void *buffer = &arrived;
  auto kernel = [](void *const *buffers, const int64_t *sizes, void *scratch,
                   int64_t task) {
    auto &arrived = *static_cast<std::atomic<int64_t> *>(buffers[0]);
    ++*static_cast<int64_t *>(scratch);
    for (++arrived; arrived < sizes[0];)
      std::this_thread::yield();
    // Long enough for the caller to fall asleep.
    if (task != 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
  };
  Job job{kernel, &buffer, &threads, reinterpret_cast<char *>(scratch.data()),
          sizeof(int64_t)};
  EXPECT(pool.run(job, threads) == KILN_OK);
  EXPECT(scratch == std::vector<int64_t>(threads, 1));
}

static void testSleepingWorkersWake() {
  ThreadPool pool(4);
  for (int round = 0; round < 10; ++round) {
    gatherAllThreads(pool);
    std::this_thread::sleep_for(std::chrono::milliseconds(round));
  }
}

/// The first task of share `stuck` waits for every other task, so the rest of
/// that share has to be stolen.
static void testStealing(int64_t stuck) {
  ThreadPool pool(2);
  std::atomic<int> finished = 0;
  void *buffer = &finished;
  auto kernel = [](void *const *buffers, const int64_t *sizes, void *,
                   int64_t task) {
    auto &finished = *static_cast<std::atomic<int> *>(buffers[0]);
    while (task == sizes[0] * 8 && finished < 15)
      std::this_thread::yield();
    ++finished;
  };
  EXPECT(pool.run({kernel, &buffer, &stuck}, 16) == KILN_OK);
  EXPECT(finished == 16);
}

static void testFork() {
  auto pool = std::make_unique<ThreadPool>(3);
  gatherAllThreads(*pool);
  pid_t child = fork();
  if (child == 0) {
    gatherAllThreads(*pool);
    pool.reset();
    _exit(0);
  }
  int status = -1;
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
  gatherAllThreads(*pool);
}

static void testBorrowedThreads() {
  ThreadPool pool(3);
  int loops = 0;
  auto backwards = [](void *loops, int count, void (*body)(void *, int),
                      void *work) {
    ++*static_cast<int *>(loops);
    while (count > 0)
      body(work, --count);
  };
  pool.setParallelLoop(backwards, &loops);
  testEachTaskRunsOnce(pool);
  EXPECT(loops > 0);

  auto together = [](void *, int count, void (*body)(void *, int), void *work) {
    std::vector<std::jthread> threads(count);
    for (int i = 0; i < count; ++i)
      threads[i] = std::jthread(body, work, i);
  };
  pool.setParallelLoop(together, nullptr);
  gatherAllThreads(pool);
  pool.setParallelLoop(nullptr, nullptr);
  gatherAllThreads(pool);
}

static void testAffinityLimitsThreads() {
  cpu_set_t one = {};
  CPU_SET(sched_getcpu(), &one);
  EXPECT(sched_setaffinity(0, sizeof(one), &one) == 0);
  EXPECT(kiln_default_threads() == 1);
}

int main(int argc, char **argv) {
  for (int i = 1; i < argc; ++i)
    std::printf("%s: %d\n", argv[i], readCpuQuota(argv[i]).value_or(0));
  if (argc > 1)
    return 0;

  for (int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    testEachTaskRunsOnce(pool);
  }
  testBorrowedThreads();
  testSleepingWorkersWake();
  testStealing(0);
  testStealing(1);
  testFork();
  testAffinityLimitsThreads();
}
