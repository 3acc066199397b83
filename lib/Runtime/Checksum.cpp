// Computes the checksum forwards, and compares it from both ends of each piece.

#include "kiln/Runtime/Checksum.h"

#include "kiln/Runtime/Parallel.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <utility>

using namespace kiln::runtime;

static constexpr size_t wordBytes = sizeof(uint64_t);
static constexpr uint64_t factor = 0x9e3779b97f4a7c15;
static constexpr uint64_t inverseFactor = 0xf1de83e19937733d;
static_assert(factor * inverseFactor == 1);
static constexpr int rotation = 29;

static uint64_t mix(uint64_t sum, uint64_t word) {
  return std::rotl((sum ^ word) * factor, rotation);
}

static uint64_t unmix(uint64_t sum, uint64_t word) {
  return (std::rotr(sum, rotation) * inverseFactor) ^ word;
}

static uint64_t readWord(const char *at, size_t bytes = wordBytes) {
  uint64_t word = 0;
  std::memcpy(&word, at, bytes);
  return word;
}

void Checksum::add(std::span<const char> bytes) {
  while (!bytes.empty()) {
    size_t inWord = position % wordBytes;
    size_t inPiece = position % checkpointInterval;
    if (inPiece == 0 && position != 0)
      checkpoints.push_back(sum);
    size_t taken = std::min(bytes.size(), wordBytes - inWord);
    if (taken == wordBytes) {
      taken = std::min(bytes.size(), checkpointInterval - inPiece);
      taken -= taken % wordBytes;
      uint64_t running = sum;
      for (size_t at = 0; at < taken; at += wordBytes)
        running = mix(running, readWord(&bytes[at]));
      sum = running;
    } else {
      word |= readWord(bytes.data(), taken) << 8 * inWord;
      if (inWord + taken == wordBytes)
        sum = mix(sum, std::exchange(word, 0));
    }
    position += taken;
    bytes = bytes.subspan(taken);
  }
}

uint64_t Checksum::get() const {
  return position % wordBytes ? mix(sum, word) : sum;
}

/// Whether `bytes` take the sum from `first` to `last`.
static bool connects(std::span<const char> bytes, uint64_t first,
                     uint64_t last) {
  size_t rest = bytes.size() % wordBytes;
  size_t front = 0, back = bytes.size() - rest;
  if (rest != 0)
    last = unmix(last, readWord(&bytes[back], rest));
  for (; back - front > wordBytes; front += wordBytes, back -= wordBytes) {
    first = mix(first, readWord(&bytes[front]));
    last = unmix(last, readWord(&bytes[back - wordBytes]));
  }
  return last == (front == back ? first : mix(first, readWord(&bytes[front])));
}

bool kiln::runtime::matchesChecksum(std::span<const char> bytes, uint64_t sum,
                                    std::span<const uint64_t> checkpoints) {
  std::atomic<bool> matches = true;
  forEachInParallel(checkpoints.size() + 1, [&](size_t index) {
    bool isLast = index == checkpoints.size();
    std::span<const char> rest = bytes.subspan(index * checkpointInterval);
    if (!connects(isLast ? rest : rest.first(checkpointInterval),
                  index == 0 ? 0 : checkpoints[index - 1],
                  isLast ? sum : checkpoints[index]))
      matches = false;
  });
  return matches;
}
