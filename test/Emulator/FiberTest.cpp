// Switches between fibers while each has values in every register that a call
// preserves. It is built for AArch64, whose switch no other test runs.

#include "../../lib/Emulator/Fiber.h"
#include "Harness.h"

#include <array>
#include <cstdint>
#include <utility>

using namespace kiln::emulator;

namespace {
struct Fiber {
  void *stack = nullptr;
  Fiber *next = nullptr;
  int64_t seed = 0;
  double result = 0;
};
} // namespace

/// Keeps two sets of recurrences going across calls of `pause`.
template <size_t... I>
static double compute(int64_t seed, auto pause, std::index_sequence<I...>) {
  std::array integers{static_cast<int64_t>(seed + I)...};
  std::array floats{static_cast<double>(seed * I)...};
  for (int step = 0; step < 5; ++step) {
    pause();
    ((integers[I] = 3 * integers[I] + step), ...);
    ((floats[I] = 2 * floats[I] + integers[I]), ...);
  }
  return (floats[I] + ...);
}

constexpr std::make_index_sequence<12> registers;

static void takeTurns(Fiber &fiber) {
  auto pause = [&] {
    kilnSwitchFiber(&fiber.stack, fiber.next->stack, fiber.next);
  };
  fiber.result = compute(fiber.seed, pause, registers);
  pause();
}

int main() {
  constexpr size_t stackBytes = 1 << 16;
  Stacks stacks;
  EXPECT(stacks.reserve(stackBytes) == KILN_OK);
  Fiber host{.seed = 7}, other{.next = &host, .seed = 1000};
  host.next = &other;
  other.stack = makeFiber(stacks.data() + stackBytes, [](void *argument) {
    EXPECT(reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) % 16 == 0);
    takeTurns(*static_cast<Fiber *>(argument));
  });
  takeTurns(host);
  for (const Fiber &fiber : {host, other})
    EXPECT(fiber.result == compute(fiber.seed, [] {}, registers));
}
