// Executes host programs: sizes on the host, and everything else on a device.

#pragma once

#include "Model.h"
#include "kiln/Runtime/Cancellation.h"
#include "kiln/Runtime/Device.h"
#include "kiln/Runtime/Format.h"
#include "kiln/Runtime/Support.h"
#include "kiln/Runtime/kiln.h"

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace kiln::runtime {

inline int64_t toRegister(const void *address) {
  return reinterpret_cast<intptr_t>(address);
}

inline void *toAddress(int64_t value) {
  return reinterpret_cast<void *>(value);
}

/// Memory of the device that grows on demand, and is kept between runs.
struct Region {
  char *data() const { return memory.get(); }

  Allocation memory;
  size_t capacity = 0;
};

/// What a context keeps for one entry point between runs.
struct Frame {
  explicit Frame(const Entry &entry)
      : entry(entry), registers(entry.registers), slots(entry.slotCount) {}

  const Entry &entry;
  std::vector<int64_t> registers;
  std::vector<Region> slots;
};

class Interpreter {
public:
  Interpreter(const Model &model, std::unique_ptr<Queue> queue);

  /// Runs `section`, one of the two in the frame's entry point. The device may
  /// not have finished, or even started, when this returns.
  kiln_status execute(Frame &frame, std::span<const Instruction> section);

  /// Makes room for `bytes`. Growing loses the contents. `purpose` names the
  /// memory in an error.
  kiln_status reserve(Region &region, size_t bytes, const char *purpose) {
    return bytes <= region.capacity ? KILN_OK : grow(region, bytes, purpose);
  }

  kiln_status copy(Direction direction, void *to, const void *from,
                   size_t bytes) {
    return bytes == 0 ? KILN_OK : queue->copy(direction, to, from, bytes);
  }

  /// Takes the model's next draw, and tells the frame's program where it is.
  kiln_status beginDraw(Frame &frame);

  const Device &getDevice() const { return device; }
  Queue &getQueue() const { return *queue; }
  Cancellation &getCancellation() { return cancellation; }

  void setLaunchHook(kiln_launch_hook newHook, void *userData) {
    hook = newHook;
    hookData = userData;
  }
  bool hasLaunchHook() const { return hook != nullptr; }

  /// Null except while the hook runs.
  const kiln_launch_state *getLaunchState() const { return launchState; }

private:
  kiln_status grow(Region &region, size_t bytes, const char *purpose);
  kiln_status extend(Region &region, size_t bytes, const char *purpose);
  kiln_status loadInteger(int64_t buffer, int64_t index, kiln_dtype dtype,
                          int64_t &value);
  kiln_status launch(const Frame &frame, size_t index);
  kiln_status addGridArguments(KernelCall &call);

  Cancellation cancellation;
  const Model &model;
  Device &device;
  /// A GPU's. The CPU's queue keeps scratch for each of its threads.
  Region scratch;
  /// The latest draw on the device, and those that it may not have copied yet.
  Region draw;
  std::vector<Draw> sentDraws;
  std::unique_ptr<Queue> queue;
  /// The arguments of the current launch, with room for any launch's.
  std::vector<void *> buffers;
  std::vector<int64_t> sizes;
  std::vector<int64_t> bufferBytes;
  std::vector<TensorMap> tensorMaps;
  kiln_launch_hook hook = nullptr;
  void *hookData = nullptr;
  const kiln_launch_state *launchState = nullptr;
};

} // namespace kiln::runtime
