// Conversions of the floating-point formats that C++ lacks.

#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace kiln::emulator {

inline float extendHalf(uint32_t bits) {
  uint32_t magnitude = bits & 0x7fff;
  uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  uint32_t wide = magnitude < 0x400
                      ? std::bit_cast<uint32_t>(magnitude * 0x1p-24F)
                      : (magnitude << 13) + (rebias << 23);
  return std::bit_cast<float>(wide | (bits & 0x8000) << 16);
}

inline float extendBFloat(uint32_t bits) {
  return std::bit_cast<float>(bits << 16);
}

/// It has no infinity, and only its largest magnitude is a NaN.
inline float extendE4M3(uint32_t bits) {
  // As an f16, it would be 2^8 times too small.
  uint32_t magnitude = (bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x7f) << 7;
  return extendHalf(magnitude | (bits & 0x80) << 8) * 0x1p8F;
}

/// Rounds to the nearest 16-bit float, and ties to even.
template <int FractionBits>
uint32_t roundTo16Bits(double value) {
  constexpr int bias = (1 << (14 - FractionBits)) - 1;
  constexpr uint64_t infinity = 0x7fff >> FractionBits << FractionBits;
  constexpr uint64_t one = 1;
  if (value != value)
    return 0x7fff;
  auto bits = std::bit_cast<uint64_t>(value);
  int exponent = static_cast<int>(bits >> 52 & 0x7ff) - 1023 + bias;
  uint64_t significand = (bits & ((one << 52) - 1)) | one << 52;
  // A subnormal result keeps fewer bits.
  int dropped = std::min(52 - FractionBits + std::max(1 - exponent, 0), 60);
  uint64_t bump = (one << (dropped - 1)) - 1 + (significand >> dropped & 1);
  // The leading bit adds 1 to the exponent, and so may a carry.
  uint64_t magnitude =
      (static_cast<uint64_t>(std::max(exponent, 1) - 1) << FractionBits) +
      ((significand + bump) >> dropped);
  return std::min(magnitude, infinity) | (bits >> 63) << 15;
}

constexpr auto roundToHalf = roundTo16Bits<10>;
constexpr auto roundToBFloat = roundTo16Bits<7>;

} // namespace kiln::emulator
