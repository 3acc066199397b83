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

namespace {
/// Bytes that should take the sum from `first` to `last`. Each step consumes a
/// word at either end, and the two sums must meet in the middle.
class Piece {
public:
  Piece() = default;
  Piece(std::span<const char> bytes, uint64_t first, uint64_t last)
      : front(bytes.data()), back(front + bytes.size()), first(first),
        last(last) {
    if (size_t rest = bytes.size() % wordBytes) {
      back -= rest;
      this->last = unmix(last, readWord(back, rest));
    }
  }

  size_t countSteps() const { return (back - front) / (2 * wordBytes); }

  void step() {
    first = mix(first, readWord(front));
    front += wordBytes;
    back -= wordBytes;
    last = unmix(last, readWord(back));
  }

  bool finish() {
    for (size_t left = countSteps(); left != 0; --left)
      step();
    return last == (front == back ? first : mix(first, readWord(front)));
  }

private:
  const char *front = nullptr, *back = nullptr;
  uint64_t first = 0, last = 0;
};
} // namespace

bool kiln::runtime::matchesChecksum(std::span<const char> bytes, uint64_t sum,
                                    std::span<const uint64_t> checkpoints) {
  auto getPiece = [&](size_t index) -> Piece {
    if (index > checkpoints.size())
      return {};
    std::span<const char> rest = bytes.subspan(index * checkpointInterval);
    uint64_t first = index == 0 ? 0 : checkpoints[index - 1];
    if (index == checkpoints.size())
      return {rest, first, sum};
    return {rest.first(checkpointInterval), first, checkpoints[index]};
  };
  std::atomic<bool> matches = true;
  // Two pieces are four independent chains, which keep a core's multiplier
  // busy.
  forEachInParallel(checkpoints.size() / 2 + 1, [&](size_t pair) {
    Piece a = getPiece(2 * pair), b = getPiece(2 * pair + 1);
    for (size_t left = std::min(a.countSteps(), b.countSteps()); left != 0;
         --left) {
      a.step();
      b.step();
    }
    if (!a.finish() || !b.finish())
      matches = false;
  });
  return matches;
}
