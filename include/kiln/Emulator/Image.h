// What a GPU kernel that was recompiled for the host and the emulator know of
// each other. It is part of the artifact format.
//
// The recompiler knows no instruction's meaning. It records each one's text in
// a site, and passes its operands in a frame of 64-bit slots: the results
// first, then the inputs, as inline assembly numbers them.

#pragma once

#include <cstdint>

namespace kiln::emulator {

/// The generic address of shared memory. No host pointer is like it, and its
/// low half is zero, so that half of a generic address is the shared address.
constexpr uint64_t sharedWindow = uint64_t{0x7e} << 56;

/// The slots after a frame's operands, for registers that assembly declares.
constexpr uint32_t spareSlots = 8;

/// The start of each of the emulator's threads.
struct ThreadHeader {
  /// Floating-point operations outside the tensor cores.
  uint64_t flops = 0;
  /// The number of the latest wgmma, from 1.
  uint64_t lastWgmma = 0;
  /// The wgmma that gave the next one its accumulators, or 0.
  uint64_t chainedWgmma = 0;
};

/// A place in a kernel that calls the emulator. A kernel from Python also has
/// sites that only describe: the `Line` of those that follow, and the `Name` of
/// a parameter.
struct Site {
  enum Kind : uint32_t { Load, Store, Atomic, Call, Assembly, Line, Name };

  /// The callee's name, the assembly, "file:line" or the parameter's name.
  const char *text;
  Kind kind;
  /// The bytes of an access, or the operand slots of a frame.
  uint32_t size;
  uint32_t alignment;
  /// Whether the address is of shared memory, and not generic or global.
  uint32_t isShared;
  /// Whether another thread may change the value between two loads.
  uint32_t isVolatile;
  /// The parameter that the global address derives from, or -1 if unknown.
  int32_t parameter;
};

/// The emulator's functions, which it fills in when it loads the code.
struct Services {
  /// Checks an access, and gives the host's address for it.
  void *(*access)(ThreadHeader *, uint32_t site, uint64_t address);
  /// Checks an access to a local variable or a table of `size` bytes.
  void (*checkOffset)(ThreadHeader *, uint32_t site, int64_t offset,
                      int64_t size);
  void (*execute)(ThreadHeader *, uint32_t site, uint64_t *frame);
  /// Checks that a wgmma is complete, since its results are about to be used.
  void (*useWgmma)(ThreadHeader *, uint64_t number);
  // Not every CPU converts 16-bit floats, and libm does not either.
  float (*extendHalf)(uint32_t bits);
  uint32_t (*roundToHalf)(double value);
  uint32_t (*roundToBFloat)(double value);
};

/// One kernel.
struct Image {
  /// Runs a thread. A parameter that is passed by value is given by address.
  void (*run)(ThreadHeader *, const uint64_t *parameters);
  Services *services;
  const Site *sites;
  uint32_t siteCount;
  uint32_t parameterCount;
  /// An upper bound on the frame of `run`.
  uint32_t stackBytes;
  /// Shared variables lie between these addresses, and dynamic shared memory
  /// follows them.
  uint32_t sharedStart;
  uint32_t dynamicSharedStart;
};

} // namespace kiln::emulator
