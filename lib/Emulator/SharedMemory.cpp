// Finds races, missing waits and fences, and reads of unwritten shared memory.

#include "SharedMemory.h"

#include "Block.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace kiln::emulator {

constexpr uint8_t chunkShift = 4;
constexpr uint32_t chunkBytes = 1 << chunkShift;

static bool comesAfter(const Access &access, Stamp stamp,
                       Knowledge Thread::*knowledge = &Thread::seen) {
  return std::ranges::any_of(access.threads, [&](const Thread &thread) {
    return (thread.*knowledge).includes(stamp, thread.agents);
  });
}

static const char *getAction(const Access &access) {
  switch (access.stamp.kind) {
  case ByThread:
    return access.isWrite ? "writes" : "reads";
  case ByCopy:
    return "writes, by cp.async,";
  case ByWarp:
    return access.isWrite ? "writes, by stmatrix," : "reads, by ldmatrix,";
  case ByWgmma:
    return "reads, by wgmma,";
  case ByTma:
    return "writes, by TMA,";
  }
  return "";
}

void SharedMemory::resize(uint32_t newStart, uint32_t newEnd) {
  start = newStart;
  end = newEnd;
  chunks.resize((end + chunkBytes - 1) / chunkBytes);
  if (cells.size() < chunks.size() * chunkBytes)
    cells.resize(chunks.size() * chunkBytes);
}

void SharedMemory::reset() {
  std::ranges::fill(chunks, Chunk());
  shifts.assign(chunks.size(), chunkShift);
  std::fill_n(cells.begin(), chunks.size(), Cell());
  reads.resize(1);
  freeReads = 0;
}

char *SharedMemory::access(Access access, uint32_t address, uint32_t bytes,
                           uint32_t alignment) {
  Thread &thread = access.threads.front();
  access.stamp.line = block.getLine(thread);
  if (address < start || address > end || bytes > end - address)
    block.fault(thread, "out-of-bounds access", getAction(access), " ", bytes,
                " bytes at offset ", static_cast<int32_t>(address - start),
                " of shared memory, which has ", end - start);
  if (address & (alignment - 1))
    block.fault(thread, "misaligned access", getAction(access), " ", bytes,
                " bytes of shared memory at address ", address,
                ", which is not a multiple of ", alignment);

  auto shift =
      static_cast<uint8_t>(std::countr_zero(address | bytes | chunkBytes));
  for (uint32_t at = address; at < address + bytes;) {
    uint32_t chunk = at / chunkBytes;
    if (shifts[chunk] > shift)
      split(chunk, shift);
    Cell &cell = getCell(chunk, at % chunkBytes >> shifts[chunk]);
    access.isWrite ? write(access, cell, at) : read(access, cell, at);
    at += 1 << shifts[chunk];
  }
  // One cell will do again.
  if (access.isWrite && shift == chunkShift)
    std::fill_n(shifts.begin() + address / chunkBytes, bytes / chunkBytes,
                chunkShift);
  return reinterpret_cast<char *>(chunks.data()) + address;
}

void SharedMemory::split(uint32_t chunk, uint8_t shift) {
  uint32_t ratio = 1 << (shifts[chunk] - shift);
  for (uint32_t part = chunkBytes >> shift; part-- > 0;) {
    Cell cell = getCell(chunk, part / ratio);
    if (part % ratio != 0) {
      uint32_t list = std::exchange(cell.reads, 0);
      for (; list != 0; list = reads[list].next)
        cell.reads = addRead(reads[list].stamp, cell.reads);
    }
    getCell(chunk, part) = cell;
  }
  shifts[chunk] = shift;
}

uint32_t SharedMemory::addRead(Stamp stamp, uint32_t next) {
  if (freeReads == 0) {
    reads.push_back({stamp, next});
    return reads.size() - 1;
  }
  uint32_t index = std::exchange(freeReads, reads[freeReads].next);
  reads[index] = {stamp, next};
  return index;
}

void SharedMemory::dropRead(uint32_t &list) {
  uint32_t first = list;
  list = std::exchange(reads[first].next, freeReads);
  freeReads = first;
}

void SharedMemory::read(const Access &access, Cell &cell, uint32_t address) {
  Thread &thread = access.threads.front();
  if (cell.write.epoch == 0)
    // The block goes on, since a write that races with this says more.
    block.note(thread, "read of unwritten shared memory", getAction(access),
               " offset ", address - start);
  else if (!comesAfter(access, cell.write))
    reportRace(access, address, cell.write, /*otherWrites=*/true);
  else if (access.stamp.kind == ByWgmma && cell.write.kind != ByTma &&
           !comesAfter(access, cell.write, &Thread::fenced))
    block.fault(thread, "missing proxy fence", getAction(access), " offset ",
                address - start,
                " of shared memory, with no fence.proxy.async after its write");
  if (access.stamp.epoch == 0)
    return;
  // Whatever comes after this read comes after those before it too.
  auto isImplied = [&](Stamp earlier) {
    return earlier.agent == access.stamp.agent ||
           thread.seen.includes(earlier, thread.agents);
  };
  while (cell.reads != 0 && isImplied(reads[cell.reads].stamp))
    dropRead(cell.reads);
  cell.reads = addRead(access.stamp, cell.reads);
}

void SharedMemory::write(const Access &access, Cell &cell, uint32_t address) {
  for (; cell.reads != 0; dropRead(cell.reads))
    if (!comesAfter(access, reads[cell.reads].stamp))
      reportRace(access, address, reads[cell.reads].stamp,
                 /*otherWrites=*/false);
  if (cell.write.epoch != 0 && !comesAfter(access, cell.write))
    reportRace(access, address, cell.write, /*otherWrites=*/true);
  cell.write = access.stamp;
}

void SharedMemory::reportRace(const Access &access, uint32_t address,
                              Stamp other, bool otherWrites) {
  auto report = [&](const char *kind, const auto &...parts) {
    block.forgetFault();
    block.note(access.threads.front(), kind, getAction(access), " offset ",
               address - start, " of shared memory, which ", parts...);
    block.addLine("and", other.line);
    block.stop();
  };
  const char *verb = otherWrites ? " writes" : " reads";
  if (other.kind == ByTma)
    report("missing wait", "a TMA copy may still be writing; wait on its "
                           "mbarrier first");
  uint32_t owner = block.getOwner(other);
  if (other.kind == ByCopy &&
      block.threads[owner].seen.own[ByCopy] < other.epoch)
    report("missing wait", "a cp.async of thread ", owner,
           " may still be writing");
  if (other.kind == ByWgmma &&
      block.threads[owner * warpgroupSize].seen.own[ByWgmma] < other.epoch)
    report("missing wait", "a wgmma of warpgroup ", owner,
           " may still be reading");
  constexpr const char *owners[] = {"thread ", "a cp.async of thread ", "warp ",
                                    "a wgmma of warpgroup "};
  report("shared-memory race", owners[other.kind], owner, verb,
         " with no barrier between");
  __builtin_unreachable();
}

} // namespace kiln::emulator
