// Schedules a block's threads, brings them together, and answers the calls of
// recompiled code.

#include "Block.h"

#include "Floats.h"

#include <algorithm>

using namespace kiln::runtime;

namespace kiln::emulator {

/// Threads that poll this often, with nothing else happening, never stop.
constexpr uint32_t maxIdleRounds = 1000, maxSpins = 1 << 24;

//===----------------------------------------------------------------------===//
// Scheduling
//===----------------------------------------------------------------------===//

kiln_status Block::prepare(const Grid &newGrid) {
  grid = &newGrid;
  const Image &image = grid->program.image;
  const KernelInfo &kernel = grid->call.kernel;
  // Room for the emulator's own calls. The odd cache lines keep the tops of the
  // stacks from competing for one set.
  stackBytes = alignUp(image.stackBytes, 4096) + (128 << 10) + 7 * 64;
  if (kiln_status status = stacks.reserve(stackBytes * kernel.threads))
    return status;
  threads.resize(kernel.threads);
  traffic.prepare(grid->program);
  shared.resize(image.sharedStart,
                image.dynamicSharedStart + kernel.sharedBytes);
  return KILN_OK;
}

void Block::reset() {
  uint32_t count = threads.size();
  liveWarps = (count + warpSize - 1) / warpSize;
  warps.assign(liveWarps, {});
  warpgroups.assign((count + warpgroupSize - 1) / warpgroupSize, {});
  agentCount = 2 * count + warps.size() + warpgroups.size();
  barriers = {};
  mbarriers.clear();
  shared.reset();
  traffic.reset(warps.size());
  ready.clear();
  report.clear();
  copiesInFlight = idleRounds = 0;
  isStopped = false;

  for (uint32_t id = count; id-- > 0;) {
    Thread &thread = threads[id] = {};
    thread.block = this;
    thread.id = id;
    thread.agents[ByThread] = id;
    thread.agents[ByCopy] = count + id;
    thread.agents[ByWarp] = 2 * count + thread.getWarp();
    thread.agents[ByWgmma] = 2 * count + warps.size() + id / warpgroupSize;
    thread.seen.own[ByThread] = 1;
    thread.stack = makeFiber(stacks.data() + (id + 1) * stackBytes, start);
    warps[thread.getWarp()].live |= 1U << thread.getLane();
    ready.push_back(&thread);
  }
}

uint32_t Block::getOwner(Stamp stamp) const {
  return stamp.agent - threads.front().agents[stamp.kind];
}

std::string Block::run(uint32_t newIndex) {
  index = newIndex;
  reset();
  if (grid->global)
    grid->global->startBlock();
  while (!ready.empty() && !isStopped) {
    switchFrom(hostStack);
    if (++idleRounds < maxIdleRounds)
      for (Thread &thread : threads)
        if (thread.state == Thread::Polling)
          wake(thread);
  }
  if (grid->global)
    grid->global->settle(*this);
  if (!isStopped)
    liveWarps != 0 ? reportDeadlock() : checkEnd();
  ++counters.blocks;
  return report;
}

void Block::addLine(const char *word, uint16_t line) {
  if (line != 0)
    report += concat("\n  ", word, " ", grid->program.lines[line]);
}

void Block::start(void *argument) {
  auto *thread = static_cast<Thread *>(argument);
  const Grid &grid = *thread->block->grid;
  grid.program.image.run(thread, grid.parameters.data());
  thread->block->exit(*thread);
}

void Block::switchFrom(void *&stack) {
  if (ready.empty())
    return kilnSwitchFiber(&stack, hostStack, nullptr);
  Thread *next = ready.back();
  ready.pop_back();
  kilnSwitchFiber(&stack, next->stack, next);
}

void Block::suspend(Thread &thread, Thread::State state) {
  thread.state = state;
  thread.spins = 0;
  switchFrom(thread.stack);
}

void Block::wake(Thread &thread) {
  if (thread.state != Thread::Waiting && thread.state != Thread::Polling)
    return;
  thread.state = Thread::Ready;
  ready.push_back(&thread);
}

void Block::stop() {
  isStopped = true;
  void *abandoned = nullptr;
  kilnSwitchFiber(&abandoned, hostStack, nullptr);
  __builtin_unreachable();
}

void Block::exit(Thread &thread) {
  counters.scalarFlops += thread.flops;
  copiesInFlight -= thread.copies.issued - thread.seen.own[ByCopy];
  noteProgress();
  // Nobody waits for a thread that has exited.
  Warp &warp = warps[thread.getWarp()];
  warp.live &= ~(1U << thread.getLane());
  forEachLane(warp.arrived, [&](int lane) { wake(getWarp(thread)[lane]); });
  if (warp.live == 0) {
    traffic.flush(thread.getWarp());
    --liveWarps;
    for (Barrier &barrier : barriers)
      tryToOpen(barrier);
  }
  suspend(thread, Thread::Exited);
  __builtin_unreachable();
}

void Block::reportDeadlock() {
  // The first thread at each instruction where any waits.
  std::map<uint32_t, const Thread *> firsts;
  for (const Thread &thread : threads)
    if (thread.state != Thread::Exited)
      firsts.emplace(thread.site, &thread);
  std::string others;
  const Thread &first = *firsts.extract(firsts.begin()).mapped();
  for (auto [site, thread] : firsts)
    others += concat(", and thread ", thread->id, " at another ",
                     thread->statement->opcode);
  note(first, "deadlock", "waits for ever at ", first.statement->opcode,
       others);
}

void Block::checkEnd() {
  for (const auto &[address, barrier] : mbarriers)
    if (!barrier.copies.empty())
      note(threads.front(), "missing wait",
           "and all others exit while a TMA copy may still write shared "
           "memory; nobody waited on the mbarrier at ",
           address);
}

//===----------------------------------------------------------------------===//
// Meetings
//===----------------------------------------------------------------------===//

std::span<Thread> Block::getWarp(const Thread &thread) {
  size_t first = thread.id - thread.getLane();
  return std::span(threads).subspan(
      first, std::min<size_t>(warpSize, threads.size() - first));
}

uint32_t Block::meetLanes(Thread &thread, uint32_t mask, bool isAligned) {
  Warp &warp = warps[thread.getWarp()];
  uint32_t self = 1U << thread.getLane();
  if (!(mask & self))
    fault(thread, "invalid instruction", "is not in the mask of its ",
          thread.statement->opcode);
  warp.arrived |= self;
  while (mask & warp.live & ~warp.arrived) {
    suspend(thread);
    if (!(warp.arrived & self))
      return 0;
  }
  uint32_t lanes = mask & warp.live;
  warp.arrived &= ~lanes;
  std::span<Thread> members = getWarp(thread);
  forEachLane(lanes, [&](int lane) {
    Thread &other = members[lane];
    if (other.site != thread.site &&
        (isAligned || other.statement->opcode != thread.statement->opcode))
      fault(thread, "deadlock", "waits for its warp at ",
            thread.statement->opcode, ", but thread ", other.id,
            " waits at another ", other.statement->opcode);
    wake(other);
  });
  if (grid->isCounted && lanes == warp.live)
    traffic.flush(thread.getWarp());
  return lanes;
}

std::span<Thread> Block::meetWarp(Thread &thread) {
  uint32_t lanes = meetLanes(thread, allLanes, /*isAligned=*/true);
  if (lanes == 0)
    return {};
  if (lanes != allLanes)
    fault(thread, "invalid instruction", "runs ", thread.statement->opcode,
          " in a warp of only ", std::popcount(lanes), " threads");
  return getWarp(thread);
}

std::span<Thread> Block::meetWarpgroup(Thread &thread) {
  Warpgroup &group = warpgroups[thread.id / warpgroupSize];
  if (++group.arrived < warpgroupSize) {
    for (uint32_t meeting = group.meetings; meeting == group.meetings;)
      suspend(thread);
    return {};
  }
  group = {0, group.meetings + 1};
  std::span<Thread> members = std::span(threads).subspan(
      thread.id / warpgroupSize * warpgroupSize, warpgroupSize);
  for (Thread &other : members) {
    if (other.site != thread.site)
      fault(thread, "deadlock", "waits for its warpgroup at ",
            thread.statement->opcode, ", but thread ", other.id,
            " waits at another ", other.statement->opcode);
    wake(other);
  }
  return members;
}

void Block::arriveAtBarrier(Thread &thread, uint32_t id, uint32_t count,
                            bool waits, bool isAligned) {
  if (id >= barriers.size() || count % warpSize != 0)
    fault(thread, "invalid instruction", "names barrier ", id, " and ", count,
          " threads, but there are 16 barriers, and they count whole warps");
  Barrier &barrier = barriers[id];
  thread.isAtBarrier = waits;
  if (uint32_t lanes = meetLanes(thread, allLanes, isAligned)) {
    if (barrier.warps++ != 0 && barrier.count != count)
      fault(thread, "invalid instruction",
            "disagrees with others on the number of threads at barrier ", id);
    barrier.count = count;
    forEachLane(lanes, [&](int lane) {
      Thread &member = getWarp(thread)[lane];
      barrier.arrivals.add(member);
      if (waits)
        barrier.waiters.push_back(&member);
    });
    tryToOpen(barrier);
  }
  while (thread.isAtBarrier)
    suspend(thread);
}

void Block::tryToOpen(Barrier &barrier) {
  if (barrier.warps == 0 ||
      barrier.warps < (barrier.count ? barrier.count / warpSize : liveWarps))
    return;
  Clock seen = barrier.arrivals.seen.getClock();
  Clock fenced = barrier.arrivals.fenced.getClock();
  for (Thread *waiter : barrier.waiters) {
    waiter->seen.clock = seen;
    waiter->fenced.clock = fenced;
    waiter->isAtBarrier = false;
    wake(*waiter);
  }
  barrier = {};
  noteProgress();
}

//===----------------------------------------------------------------------===//
// Calls from recompiled code
//===----------------------------------------------------------------------===//

void Block::checkGlobal(Thread &thread, const char *action, uint64_t address,
                        uint64_t bytes, uint32_t alignment, int32_t parameter) {
  const std::vector<Region> &regions = grid->regions;
  if (parameter < 0) {
    if (std::ranges::none_of(regions, [&](const Region &region) {
          return region.contains(address, bytes);
        }))
      fault(thread, "out-of-bounds access", action, " ", bytes,
            " bytes of global memory outside the launch's buffers");
  } else if (const Region &region = regions[parameter];
             !region.contains(address, bytes)) {
    auto offset = static_cast<int64_t>(address - region.start);
    if (std::string_view name = grid->program.names[parameter]; !name.empty()) {
      auto size = static_cast<int64_t>(region.elementBytes);
      auto length = static_cast<int64_t>(region.bytes) / size;
      fault(thread, "out-of-bounds access", action, " '", name, "' at element ",
            offset < 0 ? offset / size : std::max(offset / size, length),
            ", but it has ", length);
    }
    fault(thread, "out-of-bounds access", action, " ", bytes,
          " bytes at offset ", offset, " of parameter ", parameter,
          ", which has ", region.bytes);
  }
  if (address & (alignment - 1))
    fault(thread, "misaligned access", action, " ", bytes,
          " bytes of global memory at an address that is not a multiple of ",
          alignment);
  if (grid->global)
    grid->global->access(*this, thread, address, bytes);
}

static const char *getAction(const Site &site) {
  return site.kind == Site::Load ? "reads" : "writes";
}

void *Block::access(ThreadHeader *header, uint32_t siteIndex,
                    uint64_t address) {
  auto &thread = static_cast<Thread &>(*header);
  Block &block = *thread.block;
  const Site &site = block.grid->program.image.sites[siteIndex];
  thread.site = siteIndex;
  if (site.isVolatile && site.kind == Site::Load && ++thread.spins == maxSpins)
    block.fault(thread, "deadlock", "spins on memory that nobody changes");

  bool isShared = site.isShared || address >> 32 == sharedWindow >> 32;
  void *host = reinterpret_cast<void *>(address);
  if (isShared) {
    address = static_cast<uint32_t>(address);
    Stamp stamp{thread.seen.own[ByThread], thread.agents[ByThread], ByThread};
    // Atomics do not race with each other, which makes them like loads.
    host = block.shared.access({{&thread, 1}, stamp, site.kind == Site::Store},
                               address, site.size, site.alignment);
  } else {
    char *stack = block.stacks.data() + thread.id * block.stackBytes;
    if (Region{reinterpret_cast<uint64_t>(stack), block.stackBytes}.contains(
            address, site.size))
      return host;
    block.checkGlobal(thread, getAction(site), address, site.size,
                      site.alignment, site.parameter);
  }
  if (block.grid->isCounted)
    block.traffic.add(thread.id, siteIndex, isShared, site.kind != Site::Load,
                      address, site.size, site.alignment);
  return host;
}

static void checkOffset(ThreadHeader *header, uint32_t siteIndex,
                        int64_t offset, int64_t size) {
  auto &thread = static_cast<Thread &>(*header);
  const Site &site = thread.block->grid->program.image.sites[siteIndex];
  thread.site = siteIndex;
  if (offset < 0 || offset > size - site.size)
    thread.block->fault(thread, "out-of-bounds access", getAction(site), " ",
                        site.size, " bytes at offset ", offset,
                        " of a variable that has ", size);
  if (offset % site.alignment != 0)
    thread.block->fault(thread, "misaligned access", getAction(site), " ",
                        site.size, " bytes at offset ", offset,
                        " of a variable");
}

static void execute(ThreadHeader *header, uint32_t site, uint64_t *frame) {
  auto &thread = static_cast<Thread &>(*header);
  thread.site = site;
  thread.frame = frame;
  std::span<const Statement> statements =
      thread.block->grid->program.statements[site];
  for (size_t next = 0; next < statements.size();) {
    const Statement &statement = statements[next++];
    if ((thread.get64(statement.guard) != 0) == statement.isGuardInverted)
      continue;
    thread.statement = &statement;
    if (statement.run)
      statement.run(thread, statement);
    else
      next = statement.target;
  }
}

static void useWgmma(ThreadHeader *header, uint64_t number) {
  auto &thread = static_cast<Thread &>(*header);
  if (number > thread.seen.own[ByWgmma])
    thread.block->fault(thread, "missing wait",
                        "uses the result of a wgmma before a "
                        "wgmma.wait_group has completed it");
}

void Block::fillServices(Services &services) {
  services = {access,     checkOffset, execute,      useWgmma,
              extendHalf, roundToHalf, roundToBFloat};
}

} // namespace kiln::emulator
