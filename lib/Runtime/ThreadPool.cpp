// The thread pool, and the number of threads that it has by default.

#include "kiln/Runtime/ThreadPool.h"

#include "kiln/Runtime/Cancellation.h"
#include "kiln/Runtime/Support.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstring>
#include <fstream>
#include <vector>

using namespace kiln::runtime;
using namespace std::chrono_literals;

/// Two cache lines, since x86 prefetches them in pairs.
static constexpr size_t sharingDistance = 128;

/// Changes in the child of each fork, where the workers no longer exist.
static unsigned getForkCount() {
  static std::atomic<unsigned> count = 0;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count.load(std::memory_order_relaxed);
}

static void relaxCpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

static bool mustStop(const Job &job) {
  return job.cancellation && job.cancellation->poll();
}

static kiln_status getStatus(const Job &job) {
  return job.cancellation ? job.cancellation->getStatus() : KILN_OK;
}

namespace {

/// Lets one thread wait for a condition: spinning at first, since the next
/// launch is usually microseconds away, and then asleep.
class Waiter {
public:
  template <typename Condition>
  void waitUntil(Condition isReady) {
    while (!spinUntil(isReady)) {
      parked.store(1, std::memory_order_relaxed);
      std::atomic_thread_fence(std::memory_order_seq_cst);
      if (!isReady())
        syscall(SYS_futex, &parked, FUTEX_WAIT_PRIVATE, 1, nullptr);
      parked.store(0, std::memory_order_relaxed);
    }
  }

  /// Make the condition true and issue a sequentially consistent fence first.
  void wake() {
    if (parked.load(std::memory_order_relaxed) && parked.exchange(0))
      syscall(SYS_futex, &parked, FUTEX_WAKE_PRIVATE, 1);
  }

private:
  template <typename Condition>
  static bool spinUntil(Condition isReady) {
    using Clock = std::chrono::steady_clock;
    std::optional<Clock::time_point> start;
    while (true) {
      for (int i = 0; i < 128; ++i) {
        if (isReady())
          return true;
        relaxCpu();
      }
      Clock::time_point now = Clock::now();
      start = start.value_or(now);
      if (now - *start > 1ms)
        return false;
      // With more threads than CPUs, the one we wait for may need ours.
      if (now - *start > 50us)
        sched_yield();
    }
  }

  std::atomic<uint32_t> parked = 0;
};

/// The tasks that one thread owns and nobody has taken yet.
class Share {
public:
  void assign(uint32_t begin, uint32_t end) {
    range.store({begin, end}, std::memory_order_release);
  }

  bool isEmpty() const {
    Range current = range.load(std::memory_order_relaxed);
    return current.begin == current.end;
  }

  struct alignas(uint64_t) Range {
    uint32_t begin, end;
  };

  /// Of very many tasks it takes several, since an atomic waits for all the
  /// stores of the task before it.
  std::optional<Range> take(bool fromFront) {
    constexpr uint32_t parts = 32;
    Range old = range.load(std::memory_order_relaxed);
    while (old.begin != old.end) {
      uint32_t count = std::max((old.end - old.begin) / parts, 1U);
      uint32_t cut = fromFront ? old.begin + count : old.end - count;
      Range front{old.begin, cut}, back{cut, old.end};
      if (range.compare_exchange_weak(old, fromFront ? back : front,
                                      std::memory_order_acquire,
                                      std::memory_order_relaxed))
        return fromFront ? front : back;
    }
    return std::nullopt;
  }

private:
  std::atomic<Range> range = Range{0, 0};
};

} // namespace

/// The workers of one process, and what they share.
///
/// A thread reads the job only after it has taken a task, and the job cannot
/// end before that task is reported. So a late worker needs no generation
/// count: whatever it manages to take belongs to the current job.
class ThreadPool::Team {
public:
  explicit Team(int threads) : members(threads) {}
  Team(const Team &) = delete;
  Team &operator=(const Team &) = delete;

  ~Team() {
    if (isInherited())
      return;
    stopping.store(true, std::memory_order_relaxed);
    wakeWorkers(started);
    for (size_t i = 1; i < started; ++i)
      pthread_join(members[i].thread, nullptr);
  }

  bool isInherited() const { return forkCount != getForkCount(); }

  /// Returns an errno value.
  int start() {
    for (; started < members.size(); ++started) {
      Member &member = members[started];
      member.team = this;
      if (int error = pthread_create(&member.thread, nullptr, serve, &member))
        return error;
    }
    return 0;
  }

  void run(const Job &newJob, int64_t first, uint32_t count) {
    assign(newJob, first, count);
    wakeWorkers(active);

    uint32_t done = drain(members[0].share, 0);
    report(done + steal(0));
    members[0].waiter.waitUntil(
        [&] { return pending.load(std::memory_order_acquire) == 0; });
  }

  /// Runs a job with the calls of `loop` as the team's members.
  void runOn(kiln_parallel_loop loop, void *loopData, const Job &newJob,
             int64_t first, uint32_t count) {
    assign(newJob, first, count);
    auto body = [](void *work, int self) {
      Team &team = *static_cast<Team *>(work);
      team.drain(team.members[self].share, self);
      team.steal(self);
    };
    loop(loopData, static_cast<int>(members.size()), body, this);
  }

private:
  struct alignas(sharingDistance) Member {
    Share share;
    Waiter waiter;
    Team *team = nullptr;
    pthread_t thread = {};
  };

  static void *serve(void *argument) {
    Member &self = *static_cast<Member *>(argument);
    Team &team = *self.team;
    size_t index = &self - team.members.data();
    auto isStopping = [&] {
      return team.stopping.load(std::memory_order_relaxed);
    };
    while (!isStopping()) {
      self.waiter.waitUntil(
          [&] { return !self.share.isEmpty() || isStopping(); });
      // Unreported tasks keep the job open, so stealing cannot stray into the
      // next job ahead of this thread's own share of it.
      if (uint32_t done = team.drain(self.share, index))
        team.report(done + team.steal(index));
    }
    return nullptr;
  }

  void assign(const Job &newJob, int64_t first, uint32_t count) {
    job = newJob;
    firstTask = first;
    active = std::min<size_t>(members.size(), count);
    pending.store(count, std::memory_order_relaxed);
    auto boundary = [&](uint64_t i) { return i * count / active; };
    for (size_t i = 0; i < active; ++i)
      members[i].share.assign(boundary(i), boundary(i + 1));
  }

  void wakeWorkers(size_t end) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (size_t i = 1; i < end; ++i)
      members[i].waiter.wake();
  }

  /// Runs what is left of `share` on thread `self`, and counts it. The tasks
  /// of a cancelled job are only counted.
  uint32_t drain(Share &share, size_t self) {
    bool isOwn = &share == &members[self].share;
    uint32_t done = 0;
    while (std::optional<Share::Range> tasks = share.take(isOwn)) {
      for (uint32_t task = tasks->begin; task < tasks->end && !mustStop(job);
           ++task)
        job.kernel(job.buffers, job.sizes,
                   job.scratch + self * job.scratchStride, firstTask + task);
      done += tasks->end - tasks->begin;
    }
    return done;
  }

  uint32_t steal(size_t self) {
    uint32_t done = 0;
    for (size_t step = 1; step < active; ++step)
      done += drain(members[(self + step) % active].share, self);
    return done;
  }

  void report(uint32_t done) {
    if (pending.fetch_sub(done, std::memory_order_release) != done)
      return;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    members[0].waiter.wake();
  }

  // Idle workers poll these, so nothing that a job writes lies beside them.
  std::vector<Member> members;
  std::atomic<bool> stopping = false;
  size_t started = 1;
  unsigned forkCount = getForkCount();

  alignas(sharingDistance) Job job;
  int64_t firstTask = 0;
  size_t active = 0;

  alignas(sharingDistance) std::atomic<uint32_t> pending = 0;
};

ThreadPool::ThreadPool(int threads) : threads(threads) {}

ThreadPool::~ThreadPool() = default;

kiln_status ThreadPool::run(const Job &job, int64_t tasks) {
  for (int i = 0; job.scratchStride != 0 && i < threads; ++i)
    std::memset(job.scratch + i * job.scratchStride, 0, sizeof(int64_t));
  if (tasks <= 1 || threads == 1) {
    for (int64_t task = 0; task < tasks && !mustStop(job); ++task)
      job.kernel(job.buffers, job.sizes, job.scratch, task);
    return getStatus(job);
  }

  if (!team || team->isInherited()) {
    team = std::make_unique<Team>(threads);
    if (int error = loop ? 0 : team->start()) {
      team.reset();
      return failSystemCall(concat("cannot start ", threads, " threads"),
                            error);
    }
  }
  // A share counts in 32 bits.
  for (int64_t first = 0; first < tasks; first += UINT32_MAX) {
    uint32_t count = std::min<int64_t>(tasks - first, UINT32_MAX);
    if (loop)
      team->runOn(loop, loopData, job, first, count);
    else
      team->run(job, first, count);
  }
  return getStatus(job);
}

void ThreadPool::setParallelLoop(kiln_parallel_loop newLoop, void *userData) {
  team.reset();
  loop = newLoop;
  loopData = userData;
}

//===----------------------------------------------------------------------===//
// The default thread count
//===----------------------------------------------------------------------===//

static std::optional<int> readGroupQuota(const std::string &folder, bool isV2) {
  // "No limit" is spelled "max" or -1, and neither reads as a positive number.
  int64_t quota = 0;
  int64_t period = 0;
  if (isV2) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0)
    return std::nullopt;
  // Rounding up would have the whole process throttled in every period.
  return std::clamp<int64_t>(quota / period, 1, INT_MAX);
}

std::optional<int> kiln::runtime::readCpuQuota(const std::string &root) {
  std::optional<int> tightest;
  std::ifstream groups(root + "/proc/self/cgroup");
  std::string id, controllers, group;
  while (std::getline(groups, id, ':') &&
         std::getline(groups, controllers, ':') &&
         std::getline(groups, group)) {
    bool isV2 = controllers.empty();
    if (!isV2 &&
        concat(",", controllers, ",").find(",cpu,") == std::string::npos)
      continue;
    // Ancestors limit a group too, and a container often sees its own group at
    // the mount point, whatever its path is said to be.
    std::string mount = concat(root, "/sys/fs/cgroup", isV2 ? "" : "/cpu");
    while (true) {
      if (std::optional<int> quota = readGroupQuota(mount + group, isV2))
        tightest = std::min(*quota, tightest.value_or(INT_MAX));
      size_t slash = group.rfind('/');
      if (slash == std::string::npos)
        break;
      group.resize(slash);
    }
  }
  return tightest;
}

int kiln_default_threads() {
  // One cpu_set_t is too small for the largest machines.
  std::array<cpu_set_t, 8> mask = {};
  int cpus = sched_getaffinity(0, sizeof(mask), mask.data()) == 0
                 ? CPU_COUNT_S(sizeof(mask), mask.data())
                 : static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  return std::max(1, std::min(cpus, readCpuQuota().value_or(cpus)));
}
