// The swizzle that TMA and wgmma apply to addresses of shared memory.

#pragma once

#include <cstdint>

namespace kiln::emulator {

/// The bytes that a swizzle moves together.
constexpr uint32_t atomBytes = 16;

/// Permutes the atoms in each `span` bytes by the number of the address's
/// 128-byte line. `span` is 32, 64 or 128, or 16 for no swizzle.
inline uint32_t swizzle(uint32_t address, uint32_t span) {
  return address ^ (address / 128 % (span / atomBytes) * atomBytes);
}

} // namespace kiln::emulator
