// Finds races between the blocks of a launch, in the buffers that have names.
//
// Blocks run one after another, and each is one agent. An atomic puts what its
// block does next after all that preceded the last atomic on the same element,
// as taking a lock does. A clock for each element would cost the square of the
// grid, so such steps are kept as the edges of a graph, which is searched only
// when two blocks meet at an element.

#pragma once

#include "kiln/Runtime/Support.h"

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string_view>
#include <vector>

namespace kiln::emulator {

class Block;
struct Grid;
struct Thread;

class GlobalMemory {
public:
  kiln_status prepare(const Grid &grid);
  void startBlock();
  /// Checks and records the access that `thread` is about to make at its site.
  void access(Block &block, const Thread &thread, uint64_t address,
              uint64_t bytes);
  /// Looks at what the latest write has written. Two writes of one value are no
  /// race, since their order cannot matter.
  void settle(Block &block);

private:
  enum Kind : uint8_t { Read, Write, Update, Poll };
  /// The accesses of one kind and line that a block makes between two atomics.
  struct Event {
    uint32_t block = 0, epoch = 0;
    uint16_t line = 0;
    Kind kind = Read;
  };
  /// Indices into `events`, or 0 for none. Of several unordered reads, it keeps
  /// the first.
  struct Cell {
    uint32_t read, write, update;
  };
  struct Buffer {
    std::string_view name;
    uint64_t start = 0, bytes = 0, elementBytes = 0, cellBytes = 0;
    runtime::Memory cells;
  };
  /// From its `epoch` on, a block comes after `source`.
  struct Edge {
    uint32_t epoch, source;
  };
  /// An access to one cell.
  struct Touch {
    const Buffer *buffer;
    uint64_t address;
    uint32_t event, thread;
  };
  /// A write to what the event `other` of another block has written.
  struct Rewrite {
    Touch touch;
    uint32_t other;
    uint64_t oldBits;
  };

  void findKinds(const Grid &grid);
  uint32_t getEvent(uint16_t line, Kind kind);
  void visit(Block &block, const Touch &touch, Cell &cell);
  bool isBefore(uint32_t event);
  bool learn(uint32_t event);
  void report(Block &block, const Touch &touch, uint32_t other);

  /// For each site.
  std::vector<Kind> kinds;
  std::deque<Buffer> buffers;
  std::vector<Event> events = {{}};
  /// For each block so far.
  std::vector<std::vector<Edge>> edges;
  std::vector<Rewrite> rewrites;

  // Of the present block.
  uint32_t epoch = 0;
  bool hasReleased = false;
  /// Its epoch's events start here.
  size_t firstEvent = 0;
  /// The latest epoch of each other block that it is known to come after.
  std::map<uint32_t, uint32_t> known;
  /// The blocks whose edges have not been followed that far.
  std::set<uint32_t> unexplored;
};

} // namespace kiln::emulator
