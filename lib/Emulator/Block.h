// One block of a launch: its threads, which are fibers, and what they share.

#pragma once

#include "Clock.h"
#include "Fiber.h"
#include "GlobalMemory.h"
#include "Program.h"
#include "SharedMemory.h"
#include "Traffic.h"
#include "kiln/Emulator/Counters.h"
#include "kiln/Runtime/Device.h"
#include "kiln/Runtime/Support.h"

#include <bit>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace kiln::emulator {

constexpr uint32_t warpSize = 32, warpgroupSize = 128, allLanes = ~0U;

/// The global memory that a parameter points to. Other parameters have none.
struct Region {
  bool contains(uint64_t address, uint64_t size) const {
    return address - start <= bytes && size <= bytes - (address - start);
  }

  uint64_t start = 0, bytes = 0;
  uint64_t elementBytes = 1;
};

/// What the blocks of a launch have in common.
struct Grid {
  const Program &program;
  const runtime::KernelCall &call;
  std::vector<uint64_t> parameters = {};
  std::vector<Region> regions = {};
  bool isCounted = false;
  /// Null unless races between blocks are looked for.
  GlobalMemory *global = nullptr;
};

/// Asynchronous operations, which complete in the groups that were committed.
struct Groups {
  void commit() { ends.push_back(issued); }
  /// Completes all but the latest `pending` groups, and updates `done`.
  void wait(size_t pending, uint32_t &done) {
    if (ends.size() <= pending)
      return;
    done = ends[ends.size() - 1 - pending];
    ends.erase(ends.begin(), ends.end() - pending);
  }

  uint32_t issued = 0;
  std::vector<uint32_t> ends;
};

class Block;

struct Thread : ThreadHeader {
  enum State : uint8_t { Ready, Waiting, Polling, Exited };

  uint32_t getLane() const { return id % warpSize; }
  uint32_t getWarp() const { return id / warpSize; }

  /// The operands of the statement that the thread is in.
  uint64_t get64(const Operand &operand) const {
    return (operand.slot < 0 ? 0 : frame[operand.slot]) + operand.constant;
  }
  uint64_t get64(size_t i) const { return get64(statement->operands[i]); }
  uint32_t get(size_t i) const { return get64(i); }
  float getFloat(size_t i) const { return std::bit_cast<float>(get(i)); }
  void set(size_t i, uint64_t value) {
    if (int32_t slot = statement->operands[i].slot; slot >= 0)
      frame[slot] = value;
  }
  void setFloat(size_t i, float value) {
    set(i, std::bit_cast<uint32_t>(value));
  }

  Block *block = nullptr;
  void *stack = nullptr;
  uint64_t *frame = nullptr;
  const Statement *statement = nullptr;
  uint32_t id = 0, site = 0;
  State state = Ready;
  bool isAtBarrier = false;
  /// Whether a wgmma.fence has come since the last wait for a wgmma.
  bool hasWgmmaFence = false;
  /// Volatile loads since another thread last ran.
  uint32_t spins = 0;

  AgentIds agents = {};
  /// `fenced` is what a proxy fence has made visible to TMA and wgmma.
  Knowledge seen, fenced;
  Groups copies, wgmmas;
};

/// What the threads that have arrived somewhere know.
struct Arrivals {
  /// Starts a new epoch of `thread`.
  void add(Thread &thread) {
    seen.add(thread.seen, thread.agents);
    fenced.add(thread.fenced, thread.agents);
    ++thread.seen.own[ByThread];
  }

  Join seen, fenced;
};

struct MBarrier {
  uint16_t agent = 0;
  uint32_t phase = 0;
  int64_t expected = 0, pending = 0, bytesDue = 0;
  /// The phase of each copy that nobody has waited for.
  std::vector<uint32_t> copies = {};
  Arrivals arrivals = {};
  /// What the completed phases tell a thread that waits.
  Merger seen = {}, fenced = {};
  std::vector<Thread *> waiters = {};
};

/// Runs one block after another, on one thread of the host.
class Block {
public:
  /// Makes room for the blocks of `grid`.
  kiln_status prepare(const Grid &grid);
  /// Returns the report of the block's first fault, or nothing.
  std::string run(uint32_t index);

  static void fillServices(Services &services);

  // The rest is for instructions, which run on their threads' fibers.

  /// Ends the block. Nothing on any fiber's stack is destroyed.
  template <typename... Parts>
  [[noreturn, gnu::cold]] void fault(const Thread &thread, const char *kind,
                                     const Parts &...parts) {
    note(thread, kind, parts...);
    stop();
  }
  /// Records a fault, unless there is one, and goes on.
  template <typename... Parts>
  [[gnu::cold]] void note(const Thread &thread, const char *kind,
                          const Parts &...parts) {
    noteAt(thread.id, getLine(thread), kind, parts...);
  }
  template <typename... Parts>
  [[gnu::cold]] void noteAt(uint32_t thread, uint16_t line, const char *kind,
                            const Parts &...parts) {
    if (hasFault())
      return;
    report = runtime::concat(kind, " in block ", index, ": thread ", thread,
                             " ", parts...);
    addLine("at", line);
  }
  bool hasFault() const { return !report.empty(); }
  /// Adds one of `Program::lines` to the report.
  void addLine(const char *word, uint16_t line);
  uint16_t getLine(const Thread &thread) const {
    return grid->program.siteLines[thread.site];
  }
  void forgetFault() { report.clear(); }
  [[noreturn]] void stop();

  [[noreturn]] void exit(Thread &thread);
  /// Runs other threads until `wake`. One that is `Polling` also goes on when
  /// no other can.
  void suspend(Thread &thread, Thread::State state = Thread::Waiting);
  void wake(Thread &thread);
  void noteProgress() { idleRounds = 0; }

  std::span<Thread> getWarp(const Thread &thread);
  /// Waits for the lanes in `mask` that have not exited. For the last of them
  /// to arrive, which acts for all, it returns those lanes; for the others, 0.
  /// Lanes must meet at the same site if `isAligned`.
  uint32_t meetLanes(Thread &thread, uint32_t mask, bool isAligned);
  /// The same for all 32 lanes, or all 128 threads of a warpgroup. Empty for
  /// all but the last to arrive.
  std::span<Thread> meetWarp(Thread &thread);
  std::span<Thread> meetWarpgroup(Thread &thread);
  /// `count` is 0 for all threads of the block.
  void arriveAtBarrier(Thread &thread, uint32_t id, uint32_t count, bool waits,
                       bool isAligned);

  /// Checks an access against the parameter that it derives from or, if that is
  /// -1, against all of them.
  void checkGlobal(Thread &thread, const char *action, uint64_t address,
                   uint64_t bytes, uint32_t alignment, int32_t parameter);
  /// The next of the agents that mbarriers take.
  uint16_t addAgent() { return agentCount++; }
  /// Names an agent in a report.
  uint32_t getOwner(Stamp stamp) const;

  const Grid *grid = nullptr;
  uint32_t index = 0;
  std::vector<Thread> threads;
  SharedMemory shared{*this};
  std::map<uint32_t, MBarrier> mbarriers;
  int64_t copiesInFlight = 0;
  Counters counters;
  Traffic traffic;

private:
  struct Warp {
    uint32_t live = 0, arrived = 0;
  };
  struct Warpgroup {
    uint32_t arrived = 0, meetings = 0;
  };
  struct Barrier {
    uint32_t warps = 0, count = 0;
    Arrivals arrivals;
    std::vector<Thread *> waiters;
  };

  [[noreturn]] static void start(void *argument);
  static void *access(ThreadHeader *header, uint32_t site, uint64_t address);
  void reset();
  void switchFrom(void *&stack);
  void tryToOpen(Barrier &barrier);
  void reportDeadlock();
  void checkEnd();

  Stacks stacks;
  size_t stackBytes = 0;
  void *hostStack = nullptr;
  /// The last one runs next, so a warp goes on until it must wait for another.
  std::vector<Thread *> ready;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::array<Barrier, 16> barriers;
  uint32_t liveWarps = 0, idleRounds = 0;
  uint16_t agentCount = 0;
  bool isStopped = false;
  std::string report;
};

/// Calls `visit` with the number of each lane in `lanes`.
template <typename Visit>
void forEachLane(uint32_t lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1)
    visit(std::countr_zero(lanes));
}

} // namespace kiln::emulator
