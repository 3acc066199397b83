// cp.async, mbarriers and TMA. Data moves at once, but counts as written only
// for threads that have waited for it.

#include "Block.h"
#include "Swizzle.h"

#include <algorithm>
#include <cstring>

using namespace kiln::runtime;

namespace kiln::emulator {
namespace {

const Site &getSite(const Thread &thread) {
  return thread.block->grid->program.image.sites[thread.site];
}

//===----------------------------------------------------------------------===//
// cp.async
//===----------------------------------------------------------------------===//

/// cp.async [to], [from], size{, sourceSize}. Zeros make up the difference.
void copyAsync(Thread &thread, const Statement &statement) {
  Block &block = *thread.block;
  uint32_t to = thread.get(0), size = thread.get(2);
  uint32_t taken = statement.operands.size() > 3 ? thread.get(3) : size;
  uint64_t from = thread.get64(1);
  bool allowsSmall = statement.choices[0] == 0;
  if (taken > size ||
      (size != 16 && !(allowsSmall && (size == 4 || size == 8))))
    block.fault(thread, "invalid instruction", "copies ", taken, " of ", size,
                " bytes with ", statement.opcode);
  if (taken != 0)
    block.checkGlobal(thread, "reads, by cp.async,", from, taken, size,
                      getSite(thread).parameter);
  Stamp stamp{++thread.copies.issued, thread.agents[ByCopy], ByCopy};
  char *host = block.shared.access({{&thread, 1}, stamp, true}, to, size, size);
  std::memset(host, 0, size);
  if (taken != 0)
    std::memcpy(host, reinterpret_cast<const void *>(from), taken);
  ++block.copiesInFlight;
  if (!block.grid->isCounted)
    return;
  block.traffic.add(thread.id, thread.site, true, true, to, size, size);
  if (taken != 0)
    block.traffic.add(thread.id, thread.site, false, false, from, size, size);
}

void waitForCopies(Thread &thread, const Statement &statement) {
  bool waitsForAll = statement.operands.empty();
  if (waitsForAll)
    thread.copies.commit();
  uint32_t &done = thread.seen.own[ByCopy], before = done;
  thread.copies.wait(waitsForAll ? 0 : thread.get(0), done);
  thread.block->copiesInFlight -= done - before;
}

void fenceProxy(Thread &thread, const Statement &) {
  thread.fenced = thread.seen;
  ++thread.seen.own[ByThread];
}

//===----------------------------------------------------------------------===//
// mbarrier
//===----------------------------------------------------------------------===//

constexpr uint32_t mbarrierBytes = 8;
constexpr int64_t maxCount = (1 << 20) - 1;

void writeMBarrier(Thread &thread, uint32_t address) {
  Stamp stamp{thread.seen.own[ByThread], thread.agents[ByThread], ByThread};
  thread.block->shared.access({{&thread, 1}, stamp, true}, address,
                              mbarrierBytes, mbarrierBytes);
}

void initialize(Thread &thread, const Statement &) {
  Block &block = *thread.block;
  uint32_t address = thread.get(0), count = thread.get(1);
  if (count == 0 || count > maxCount)
    block.fault(thread, "invalid instruction", "gives an mbarrier a count of ",
                count);
  writeMBarrier(thread, address);
  if (!block.mbarriers.try_emplace(address).second)
    block.fault(thread, "invalid instruction",
                "initialises an mbarrier that is in use");
  block.mbarriers[address] = {block.addAgent(), 0, count, count};
}

/// Its initialisation must happen before.
MBarrier &getMBarrier(Thread &thread, uint32_t address) {
  Block &block = *thread.block;
  block.shared.access({{&thread, 1}, {}}, address, mbarrierBytes,
                      mbarrierBytes);
  auto found = block.mbarriers.find(address);
  if (found == block.mbarriers.end())
    block.fault(thread, "invalid instruction", "runs ",
                thread.statement->opcode, " on memory that is no mbarrier");
  return found->second;
}

void tryToComplete(Thread &thread, MBarrier &barrier) {
  Block &block = *thread.block;
  block.noteProgress();
  if (barrier.pending < 0 || std::abs(barrier.bytesDue) > maxCount)
    block.fault(thread, "invalid instruction",
                "takes a count of an mbarrier out of its range with ",
                thread.statement->opcode);
  if (barrier.pending != 0 || barrier.bytesDue != 0)
    return;
  barrier.pending = barrier.expected;
  barrier.arrivals.seen.add(barrier.agent, ++barrier.phase);
  barrier.seen = barrier.arrivals.seen.getClock();
  barrier.fenced = barrier.arrivals.fenced.getClock();
  for (Thread *waiter : barrier.waiters)
    block.wake(*waiter);
  barrier.waiters.clear();
}

/// mbarrier.arrive state, [address]{, count}, where with .expect_tx the count
/// is of bytes.
void arrive(Thread &thread, const Statement &statement) {
  MBarrier &barrier = getMBarrier(thread, thread.get(1));
  bool expectsBytes = statement.choices[0];
  uint32_t count = statement.operands.size() > 2 ? thread.get(2) : 1;
  barrier.bytesDue += expectsBytes ? count : 0;
  barrier.pending -= expectsBytes ? 1 : count;
  barrier.arrivals.add(thread);
  thread.set(0, barrier.phase);
  tryToComplete(thread, barrier);
}

/// mbarrier.try_wait.parity done, [address], parity{, timeLimit}.
void waitForPhase(Thread &thread, const Statement &) {
  Block &block = *thread.block;
  MBarrier &barrier = getMBarrier(thread, thread.get(1));
  auto isOver = [&] { return barrier.phase % 2 != thread.get(2) % 2; };
  if (!isOver()) {
    barrier.waiters.push_back(&thread);
    block.suspend(thread, Thread::Polling);
  }
  bool succeeds = isOver();
  thread.set(0, succeeds);
  if (!succeeds)
    return;
  barrier.seen.mergeInto(thread.seen.clock);
  barrier.fenced.mergeInto(thread.fenced.clock);
  block.copiesInFlight -= std::erase_if(
      barrier.copies, [&](uint32_t phase) { return phase < barrier.phase; });
}

//===----------------------------------------------------------------------===//
// TMA
//===----------------------------------------------------------------------===//

/// The emulator passes a kernel the address of each `TensorMap` itself.
const TensorMap &getTensorMap(Thread &thread, uint64_t address, size_t rank) {
  for (const TensorMap &map : thread.block->grid->call.tensorMaps)
    if (address == reinterpret_cast<uint64_t>(&map) && map.address &&
        map.recipe->box.size() == rank)
      return map;
  thread.block->fault(thread, "invalid instruction",
                      "copies through something that is no tensor map of rank ",
                      rank);
}

/// Copies the box of a tensor, a row of its innermost dimension at a time.
class BoxCopy {
public:
  BoxCopy(Thread &thread, const TensorMap &map, Stamp stamp)
      : thread(thread), block(*thread.block), map(map), recipe(*map.recipe),
        stamp(stamp), to(thread.get(0)),
        elementBytes(kiln_dtype_size(static_cast<kiln_dtype>(recipe.dtype))) {}

  /// Returns the bytes that it wrote, which include those out of bounds.
  uint32_t run() {
    if (to % 128 != 0)
      block.fault(thread, "misaligned access", "copies by TMA to address ", to,
                  " of shared memory, which is not a multiple of 128");
    if (getCorner(0) * elementBytes % atomBytes != 0)
      block.fault(thread, "misaligned access", "copies by TMA from element ",
                  getCorner(0),
                  " of a row, which is not at a multiple of 16 "
                  "bytes");
    if (recipe.swizzleBytes != 0 &&
        recipe.swizzleBytes != recipe.box[0] * elementBytes)
      block.fault(thread, "unknown instruction",
                  "copies by TMA rows that are narrower than their swizzle");
    uint32_t start = to;
    copy(recipe.box.size() - 1, reinterpret_cast<uint64_t>(map.address), true);
    return to - start;
  }

private:
  int64_t getCorner(size_t dim) const {
    return static_cast<int32_t>(thread.get(2 + dim));
  }

  void copy(size_t dim, uint64_t from, bool isInside) {
    if (dim == 0)
      return copyRow(from, isInside);
    uint32_t step = recipe.steps.empty() ? 1 : recipe.steps[dim];
    for (uint32_t i = 0; i < recipe.box[dim]; i += step) {
      uint64_t position = getCorner(dim) + i;
      copy(dim - 1, from + position * map.strides[dim - 1],
           isInside && position < map.dims[dim]);
    }
  }

  void copyRow(uint64_t from, bool isInside) {
    int64_t begin = getCorner(0) * elementBytes;
    int64_t end = begin + recipe.box[0] * elementBytes;
    // The part of the row that the tensor has.
    int64_t first = std::max<int64_t>(begin, 0);
    int64_t last =
        isInside ? std::min<int64_t>(end, map.dims[0] * elementBytes) : first;
    if (first < last) {
      block.checkGlobal(thread, "reads, by TMA,", from + first, last - first,
                        atomBytes, recipe.buffer);
      block.counters.globalReadBytes +=
          alignUp(from + last, sectorBytes) -
          (from + first) / sectorBytes * sectorBytes;
    }
    uint32_t span = std::max(recipe.swizzleBytes, atomBytes);
    for (int64_t at = begin; at < end; at += atomBytes, to += atomBytes) {
      char *host = block.shared.access({{&thread, 1}, stamp, true},
                                       swizzle(to, span), atomBytes, atomBytes);
      std::memset(host, 0, atomBytes);
      if (at >= first && at < last)
        std::memcpy(host, reinterpret_cast<const void *>(from + at),
                    std::min<int64_t>(atomBytes, last - at));
    }
  }

  Thread &thread;
  Block &block;
  const TensorMap &map;
  const TensorMapRecipe &recipe;
  Stamp stamp;
  uint32_t to;
  int64_t elementBytes;
};

/// cp.async.bulk.tensor [to], [map, {coordinates}], [mbarrier].
void copyTensor(Thread &thread, const Statement &statement) {
  size_t rank = statement.operands.size() - 3;
  if (rank != statement.choices[0])
    thread.block->fault(thread, "invalid instruction", "gives ", rank,
                        " coordinates to ", statement.opcode);
  const TensorMap &map = getTensorMap(thread, thread.get64(1), rank);
  MBarrier &barrier = getMBarrier(thread, thread.get(2 + rank));
  barrier.bytesDue -=
      BoxCopy(thread, map, {barrier.phase + 1, barrier.agent, ByTma}).run();
  barrier.copies.push_back(barrier.phase);
  ++thread.block->copiesInFlight;
  tryToComplete(thread, barrier);
}

void doNothing(Thread &, const Statement &) {}

constexpr Instruction copyInstructions[] = {
    {"cp.async.(ca|cg).shared(|::cta).global", copyAsync, 3, 4},
    {"cp.async.commit_group",
     [](Thread &thread, const Statement &) { thread.copies.commit(); }},
    {"cp.async.wait_group", waitForCopies, 1},
    {"cp.async.wait_all", waitForCopies},
    {"fence.proxy.async(|.shared::cta)", fenceProxy},

    {"mbarrier.init(|.shared|.shared::cta).b64", initialize, 2},
    {"mbarrier.arrive(|.expect_tx)(|.shared|.shared::cta).b64", arrive, 2, 3},
    {"mbarrier.(try|test)_wait.parity(|.shared|.shared::cta).b64", waitForPhase,
     3, 4},
    // A cluster is one block here, whose barriers order the initialisation.
    {"fence.mbarrier_init.release.cluster", doNothing},

    {"cp.async.bulk.tensor.#d.shared::(cta|cluster).global(|.tile)"
     ".mbarrier::complete_tx::bytes",
     copyTensor, 4, 3 + maxTensorMapRank},
    {"prefetch.tensormap", doNothing, 1},
};

} // namespace

std::span<const Instruction> getCopyInstructions() { return copyInstructions; }

} // namespace kiln::emulator
