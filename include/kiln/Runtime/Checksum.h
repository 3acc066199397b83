// The checksum of `.kiln` files, and how to compare it on many cores.
//
// The sum is a chain, `sum = mix(sum, word)`, which one core follows at a
// fraction of the speed of memory. But each step can be undone, so the bytes
// between two known sums are checked from both ends at once. And a file stores
// the sum at checkpoints, so its pieces are checked side by side.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kiln::runtime {

constexpr uint64_t checkpointInterval = 2 << 20;

constexpr uint64_t countCheckpoints(uint64_t bytes) {
  return bytes == 0 ? 0 : (bytes - 1) / checkpointInterval;
}

/// Sums bytes, however they are cut into pieces. Every step is a bijection, so
/// a change within one 64-bit word is always found.
class Checksum {
public:
  void add(std::span<const char> bytes);
  /// A last word that is incomplete is filled with zeros.
  uint64_t get() const;
  /// The sum after each `checkpointInterval` bytes that more bytes follow.
  const std::vector<uint64_t> &getCheckpoints() const { return checkpoints; }

private:
  uint64_t sum = 0, word = 0, position = 0;
  std::vector<uint64_t> checkpoints;
};

/// Whether `bytes` sum to `sum`. `checkpoints` holds all of theirs, or none.
bool matchesChecksum(std::span<const char> bytes, uint64_t sum,
                     std::span<const uint64_t> checkpoints = {});

} // namespace kiln::runtime
