// Keeps the last accesses to each element, and the order that atomics make.

#include "GlobalMemory.h"

#include "Block.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace kiln::emulator {

static bool isGlobalAccess(const Site &site) {
  return site.kind <= Site::Atomic && !site.isShared;
}

static uint64_t readBits(uint64_t address, uint64_t bytes) {
  uint64_t bits = 0;
  std::memcpy(&bits, reinterpret_cast<const void *>(address), bytes);
  return bits;
}

void GlobalMemory::findKinds(const Grid &grid) {
  const Program &program = grid.program;
  std::span sites(program.image.sites, program.image.siteCount);
  // LLVM makes some atomics of a load, and then a loop that compares and swaps.
  std::set<std::pair<uint16_t, int32_t>> updated;
  for (size_t i = 0; i < sites.size(); ++i)
    if (sites[i].kind == Site::Atomic)
      updated.emplace(program.siteLines[i], sites[i].parameter);
  for (size_t i = 0; i < sites.size(); ++i) {
    const Site &site = sites[i];
    if (site.kind == Site::Store || site.kind == Site::Atomic)
      kinds.push_back(site.kind == Site::Atomic || site.isVolatile ? Update
                                                                   : Write);
    else
      kinds.push_back(site.isVolatile || updated.contains({program.siteLines[i],
                                                           site.parameter})
                          ? Poll
                          : Read);
  }
}

kiln_status GlobalMemory::prepare(const Grid &grid) {
  findKinds(grid);
  const Program &program = grid.program;
  for (int32_t i = 0; i < std::ssize(grid.regions); ++i) {
    const Region &region = grid.regions[i];
    uint64_t cellBytes = std::min(region.elementBytes, sizeof(uint64_t));
    bool isWritten = false;
    for (const Site &site :
         std::span(program.image.sites, program.image.siteCount))
      if (isGlobalAccess(site) && site.kind != Site::Load &&
          (site.parameter == i || site.parameter < 0)) {
        isWritten = true;
        cellBytes = std::min<uint64_t>(cellBytes, site.alignment);
      }
    if (!isWritten || program.names[i].empty())
      continue;
    Buffer &buffer = buffers.emplace_back();
    buffer.name = program.names[i];
    buffer.start = region.start;
    buffer.bytes = region.bytes;
    buffer.elementBytes = region.elementBytes;
    buffer.cellBytes = cellBytes;
    if (kiln_status status = buffer.cells.reserve(
            region.bytes / cellBytes * sizeof(Cell), "the search for races"))
      return status;
  }
  return KILN_OK;
}

void GlobalMemory::startBlock() {
  edges.emplace_back();
  epoch = 0;
  hasReleased = false;
  firstEvent = events.size();
  known.clear();
  unexplored.clear();
}

//===----------------------------------------------------------------------===//
// Order
//===----------------------------------------------------------------------===//

/// An epoch is some plain accesses, and then the atomics that publish them.
uint32_t GlobalMemory::getEvent(uint16_t line, Kind kind) {
  if (kind == Update) {
    hasReleased = true;
  } else if (kind != Poll && std::exchange(hasReleased, false)) {
    ++epoch;
    firstEvent = events.size();
  }
  for (size_t i = firstEvent; i < events.size(); ++i)
    if (events[i].line == line && events[i].kind == kind)
      return i;
  events.push_back(
      {static_cast<uint32_t>(edges.size() - 1), epoch, line, kind});
  return events.size() - 1;
}

/// Returns whether it is news that the present block comes after `event`.
bool GlobalMemory::learn(uint32_t event) {
  const Event &source = events[event];
  if (event == 0 || source.block == edges.size() - 1)
    return false;
  auto [latest, isNew] = known.try_emplace(source.block, source.epoch);
  if (!isNew && latest->second >= source.epoch)
    return false;
  latest->second = source.epoch;
  unexplored.insert(source.block);
  return true;
}

bool GlobalMemory::isBefore(uint32_t event) {
  const Event &other = events[event];
  if (event == 0 || other.block == edges.size() - 1)
    return true;
  while (true) {
    if (auto found = known.find(other.block);
        found != known.end() && found->second >= other.epoch)
      return true;
    // Edges lead only to lower blocks.
    if (unexplored.empty() || *unexplored.rbegin() <= other.block)
      return false;
    uint32_t next = unexplored.extract(*unexplored.rbegin()).value();
    for (Edge edge : edges[next])
      if (edge.epoch <= known[next])
        learn(edge.source);
  }
}

//===----------------------------------------------------------------------===//
// Accesses
//===----------------------------------------------------------------------===//

void GlobalMemory::access(Block &block, const Thread &thread, uint64_t address,
                          uint64_t bytes) {
  settle(block);
  for (const Buffer &buffer : buffers) {
    if (address - buffer.start >= buffer.bytes)
      continue;
    uint32_t event = getEvent(block.getLine(thread), kinds[thread.site]);
    auto *cells = reinterpret_cast<Cell *>(buffer.cells.data());
    uint64_t offset = address - buffer.start, size = buffer.cellBytes;
    for (uint64_t i = offset / size; i * size < offset + bytes; ++i)
      visit(block, {&buffer, buffer.start + i * size, event, thread.id},
            cells[i]);
  }
}

void GlobalMemory::visit(Block &block, const Touch &touch, Cell &cell) {
  auto follow = [&](uint32_t other) {
    if (!isBefore(other))
      report(block, touch, other);
  };
  auto acquire = [&] {
    if (learn(cell.update))
      edges.back().push_back({epoch, cell.update});
  };
  switch (events[touch.event].kind) {
  case Read:
    follow(cell.write);
    follow(cell.update);
    // What would race with a read of the block's own write races with that.
    if (cell.write < firstEvent && isBefore(cell.read))
      cell.read = touch.event;
    break;
  case Write:
    follow(cell.read);
    follow(cell.update);
    if (!isBefore(cell.write))
      rewrites.push_back({touch, cell.write,
                          readBits(touch.address, touch.buffer->cellBytes)});
    cell.read = 0;
    cell.write = touch.event;
    break;
  case Update:
    follow(cell.read);
    follow(cell.write);
    acquire();
    cell.update = touch.event;
    break;
  case Poll:
    acquire();
  }
}

void GlobalMemory::settle(Block &block) {
  for (const auto &[touch, other, oldBits] : rewrites)
    if (readBits(touch.address, touch.buffer->cellBytes) != oldBits)
      report(block, touch, other);
  rewrites.clear();
}

void GlobalMemory::report(Block &block, const Touch &touch, uint32_t other) {
  if (block.hasFault())
    return;
  constexpr const char *verbs[] = {"reads", "writes", "updates"};
  const Buffer &buffer = *touch.buffer;
  const Event &first = events[other], &second = events[touch.event];
  block.noteAt(touch.thread, second.line, "global-memory race",
               verbs[second.kind], " '", buffer.name, "' at element ",
               (touch.address - buffer.start) / buffer.elementBytes,
               ", which block ", first.block, " ", verbs[first.kind],
               first.kind == second.kind ? " too" : "",
               ", with no lock between");
  block.addLine("and", first.line);
}

} // namespace kiln::emulator
