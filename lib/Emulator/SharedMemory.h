// A block's shared memory, with a record of who last wrote and read each byte.

#pragma once

#include "Clock.h"

#include <cstdint>
#include <span>
#include <vector>

namespace kiln::emulator {

class Block;
struct Thread;

struct Access {
  /// The threads that make it together. It comes after all that any one knows.
  std::span<Thread> threads;
  Stamp stamp;
  bool isWrite = false;
};

class SharedMemory {
public:
  explicit SharedMemory(Block &block) : block(block) {}

  /// Sets the addresses that a kernel may use.
  void resize(uint32_t newStart, uint32_t newEnd);
  /// Makes every byte unwritten.
  void reset();

  /// Checks and records an access, and gives the host's address for it. A read
  /// whose stamp is empty is not recorded.
  char *access(Access access, uint32_t address, uint32_t bytes,
               uint32_t alignment);

private:
  /// Records are kept for whole chunks, until an access needs smaller parts.
  struct alignas(16) Chunk {
    char bytes[16];
  };
  /// The last write to some bytes, and a list of the reads since.
  struct Cell {
    Stamp write;
    uint32_t reads = 0;
  };
  struct Read {
    Stamp stamp;
    uint32_t next = 0;
  };

  Cell &getCell(uint32_t chunk, uint32_t part) {
    return cells[part * chunks.size() + chunk];
  }
  void split(uint32_t chunk, uint8_t shift);
  void read(const Access &access, Cell &cell, uint32_t address);
  void write(const Access &access, Cell &cell, uint32_t address);
  uint32_t addRead(Stamp stamp, uint32_t next);
  void dropRead(uint32_t &list);
  [[noreturn]] void reportRace(const Access &access, uint32_t address,
                               Stamp other, bool otherWrites);

  Block &block;
  uint32_t start = 0, end = 0;
  std::vector<Chunk> chunks;
  /// For each chunk, the logarithm of the bytes that one cell covers.
  std::vector<uint8_t> shifts;
  std::vector<Cell> cells;
  /// Element 0 ends a list.
  std::vector<Read> reads;
  uint32_t freeReads = 0;
};

} // namespace kiln::emulator
