// Vector clocks, which say whether one access to shared memory must happen
// before another, whatever order the emulator happened to run them in.
//
// Every access is made by an agent, in one of that agent's epochs. Work that
// goes on in the background has agents of its own, so a thread learns of its
// own cp.async only by waiting for it, and other threads only by synchronising
// with that thread afterwards. A missing wait is then a race like any other.

#pragma once

#include "Program.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <vector>

namespace kiln::emulator {

enum Agent : uint16_t {
  /// A thread's own loads and stores.
  ByThread,
  /// A thread's cp.async.
  ByCopy,
  /// A warp's ldmatrix and stmatrix.
  ByWarp,
  /// A warpgroup's wgmma.
  ByWgmma,
  /// The TMA copies of an mbarrier. Its epochs are the barrier's phases.
  ByTma
};

/// The kinds of agent that a thread is part of.
constexpr int ownAgents = ByTma;

/// Who made an access, and when. Epoch 0 means no access.
struct Stamp {
  uint32_t epoch = 0;
  uint16_t agent = 0;
  Agent kind : 3 = ByThread;
  /// Which of `Program::lines`.
  uint16_t line : lineBits = 0;
};

/// For each agent, the latest epoch that is known to be over. Threads that have
/// synchronised share one. Null, and entries beyond the end, stand for zeros.
using Clock = std::shared_ptr<const std::vector<uint32_t>>;

using AgentIds = std::array<uint16_t, ownAgents>;

/// The accesses that happen before a thread's next instruction.
struct Knowledge {
  bool includes(Stamp stamp, const AgentIds &ids) const {
    if (stamp.kind < ownAgents && ids[stamp.kind] == stamp.agent &&
        own[stamp.kind] >= stamp.epoch)
      return true;
    return clock && stamp.agent < clock->size() &&
           (*clock)[stamp.agent] >= stamp.epoch;
  }

  Clock clock;
  /// Kept apart, so that the thread moves on without a clock of its own.
  std::array<uint32_t, ownAgents> own = {};
};

/// Collects what several threads know.
class Join {
public:
  void add(size_t agent, uint32_t epoch) {
    if (epoch == 0)
      return;
    if (agent >= epochs.size())
      epochs.resize(agent + 1);
    epochs[agent] = std::max(epochs[agent], epoch);
  }

  void add(const Clock &clock) {
    if (!clock || clock == last)
      return;
    last = clock;
    epochs.resize(std::max(epochs.size(), clock->size()));
    std::transform(clock->begin(), clock->end(), epochs.begin(), epochs.begin(),
                   [](uint32_t a, uint32_t b) { return std::max(a, b); });
  }

  void add(const Knowledge &knowledge, const AgentIds &ids) {
    add(knowledge.clock);
    for (int kind = 0; kind < ownAgents; ++kind)
      add(ids[kind], knowledge.own[kind]);
  }

  Clock getClock() const {
    return epochs.empty() ? nullptr
                          : std::make_shared<std::vector<uint32_t>>(epochs);
  }

private:
  std::vector<uint32_t> epochs;
  Clock last;
};

/// Adds one clock to those of many threads, which mostly share theirs.
class Merger {
public:
  Merger(Clock added = {}) : added(added), after(std::move(added)) {}

  void mergeInto(Clock &clock) {
    if (!added || clock == after)
      return;
    if (clock != before) {
      Join join;
      join.add(added);
      join.add(clock);
      before = clock;
      after = join.getClock();
    }
    clock = after;
  }

private:
  Clock added, before, after;
};

} // namespace kiln::emulator
