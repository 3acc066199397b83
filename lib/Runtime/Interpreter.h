// Executes host programs on the CPU.

#pragma once

#include "Model.h"
#include "kiln/Runtime/Format.h"
#include "kiln/Runtime/Support.h"
#include "kiln/Runtime/ThreadPool.h"
#include "kiln/Runtime/kiln.h"

#include <cstdint>
#include <span>
#include <vector>

namespace kiln::runtime {

inline int64_t toRegister(const void *address) {
  return reinterpret_cast<intptr_t>(address);
}

inline void *toAddress(int64_t value) {
  return reinterpret_cast<void *>(value);
}

/// What a context keeps for one entry point between runs.
struct Frame {
  explicit Frame(const Entry &entry)
      : entry(entry), registers(entry.registers), slots(entry.slotCount) {}

  const Entry &entry;
  std::vector<int64_t> registers;
  std::vector<Memory> slots;
};

class Interpreter {
public:
  Interpreter(const Model &model, int threads);

  /// Runs `section`, one of the two in the frame's entry point.
  kiln_status execute(Frame &frame, std::span<const Instruction> section);

  int getThreadCount() const { return pool.getThreadCount(); }

  void setParallelLoop(kiln_parallel_loop loop, void *userData) {
    pool.setParallelLoop(loop, userData);
  }

  void setLaunchHook(kiln_launch_hook newHook, void *userData) {
    hook = newHook;
    hookData = userData;
  }

  /// Null except while the hook runs.
  const kiln_launch_state *getLaunchState() const { return launchState; }

private:
  kiln_status launch(const Frame &frame, size_t index);
  kiln_status reserveScratch(int64_t bytes);

  const Model &model;
  ThreadPool pool;
  Memory scratch;
  /// Never shrinks, so each thread keeps the scratch that its cache holds.
  size_t scratchStride = 0;
  /// The arguments of the current launch, with room for any launch's.
  std::vector<void *> buffers;
  std::vector<int64_t> sizes;
  kiln_launch_hook hook = nullptr;
  void *hookData = nullptr;
  const kiln_launch_state *launchState = nullptr;
};

} // namespace kiln::runtime
