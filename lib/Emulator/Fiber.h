// Fibers: stacks that one thread of the host switches between.

#pragma once

#include "kiln/Runtime/kiln.h"

#include <cstddef>

namespace kiln::emulator {

/// Address space for stacks, which use only the top of what they reserve.
class Stacks {
public:
  Stacks() = default;
  Stacks(const Stacks &) = delete;
  Stacks &operator=(const Stacks &) = delete;
  ~Stacks();

  kiln_status reserve(size_t bytes);
  char *data() const { return start; }

private:
  char *start = nullptr;
  size_t capacity = 0;
};

/// Prepares the stack below `top` so that a switch to the result calls `start`,
/// which must not return.
void *makeFiber(char *top, void (*start)(void *argument));

/// Saves the registers that a call preserves on the current stack, stores that
/// stack in `*from`, and returns on `to`. A fiber that starts there gets
/// `argument`. Unlike swapcontext, this makes no system call.
extern "C" void kilnSwitchFiber(void **from, void *to, void *argument);

} // namespace kiln::emulator
