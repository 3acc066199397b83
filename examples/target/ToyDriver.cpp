// The devices `toy:0` and `toy:1`. Like an accelerator, each has memory of its
// own, to which the runtime copies weights and tensors. It runs one task at a
// time.

#include "ToyCode.h"
#include "kiln/Runtime/Cancellation.h"
#include "kiln/Runtime/Driver.h"
#include "kiln/Runtime/Support.h"
#include "kiln/Runtime/ThreadPool.h"

#include <cstring>

using namespace kiln::runtime;

namespace {

class ToyQueue final : public HostQueue {
public:
  explicit ToyQueue(std::span<void *const> kernels) : kernels(kernels) {}

  kiln_status launch(const KernelCall &call) override {
    // The kernel ABI promises that the scratch starts with 8 bytes of zeros.
    constexpr size_t zeroBytes = 8;
    if (kiln_status status =
            scratch.reserve(call.scratchBytes + zeroBytes, "scratch memory"))
      return status;
    std::memset(scratch.data(), 0, zeroBytes);
    auto kernel = reinterpret_cast<Kernel>(kernels[call.launch.kernel]);
    for (int64_t task = 0; task < call.tasks; ++task) {
      if (call.cancellation && call.cancellation->poll())
        return call.cancellation->getStatus();
      kernel(call.buffers.data(), call.sizes.data(), scratch.data(), task);
    }
    return KILN_OK;
  }

private:
  std::span<void *const> kernels;
  Memory scratch;
};

class ToyDevice final : public HostDevice {
public:
  ToyDevice() : HostDevice(DeviceTraits{}) {}

  kiln_status load(std::span<const char> code,
                   std::span<const KernelInfo> table) override {
    if (!std::string_view(code.begin(), code.end())
             .starts_with(toy::kSignature))
      return fail(KILN_BAD_ARTIFACT, "the toy code has no signature");
    return loadKernels(code.subspan(toy::kSignature.size()), table, kernels);
  }

  kiln_status createQueue(const QueueOptions &,
                          std::unique_ptr<Queue> &queue) override {
    queue = std::make_unique<ToyQueue>(kernels);
    return KILN_OK;
  }

private:
  std::vector<void *> kernels;
};

kiln_status openToy(int ordinal, std::unique_ptr<Device> &device) {
  if (ordinal > 1)
    return fail(KILN_UNSUPPORTED, "there is no toy:", ordinal);
  device = std::make_unique<ToyDevice>();
  return KILN_OK;
}

} // namespace

extern "C" const Driver kilnDriverPlugin = {.name = "toy",
                                            .isNumbered = true,
                                            .codeKind = toy::kCodeKind,
                                            .exampleTarget = "toy",
                                            .open = openToy};
