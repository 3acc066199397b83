// Counts bank conflicts and global sectors, which depend on what the lanes of a
// warp access together.

#pragma once

#include "Program.h"
#include "kiln/Emulator/Counters.h"

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace kiln::emulator {

constexpr uint64_t sectorBytes = 32;

/// Lanes run one at a time here, so their accesses are logged until they meet.
/// The nth access of each lane at a site is then taken to be one request.
class Traffic {
public:
  /// Starts the counts of a launch.
  void prepare(const Program &program);
  void reset(size_t warps);
  /// An access wider than its alignment is several, as it is in PTX.
  void add(uint32_t thread, uint32_t site, bool isShared, bool isWrite,
           uint64_t address, uint32_t bytes, uint32_t alignment);
  void flush(uint32_t warp);

  /// For each of `Program::lines`.
  std::vector<Counters> lines;

private:
  struct Entry {
    uint64_t address;
    uint32_t site;
    /// Which piece of the access it is, and which execution of the site.
    uint16_t piece;
    uint32_t turn;
    uint8_t lane, bytes;
    bool isShared, isWrite;
  };

  void countShared(std::span<const Entry> request);
  void countGlobal(std::span<const Entry> request);

  std::span<const uint16_t> siteLines;
  std::vector<std::vector<Entry>> logs;
  std::vector<uint64_t> units;
};

} // namespace kiln::emulator
