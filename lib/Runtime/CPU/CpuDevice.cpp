// The CPU as a device: it runs a kernel's tasks on a pool of threads.

#include "../Drivers.h"

#include "kiln/Runtime/Support.h"
#include "kiln/Runtime/ThreadPool.h"

#include <vector>

namespace kiln::runtime {
namespace {

class CpuQueue final : public HostQueue {
public:
  CpuQueue(std::span<const Kernel> kernels, int threads)
      : kernels(kernels), pool(threads) {}

  kiln_status launch(const KernelCall &call) override {
    if (call.scratchBytes > scratchStride)
      if (kiln_status status = growScratch(call.scratchBytes))
        return status;
    return pool.run({kernels[call.launch.kernel], call.buffers.data(),
                     call.sizes.data(), scratch.data(),
                     call.scratchBytes == 0 ? 0 : scratchStride,
                     call.cancellation},
                    call.tasks);
  }

  void setParallelLoop(kiln_parallel_loop loop, void *userData) override {
    pool.setParallelLoop(loop, userData);
  }

private:
  kiln_status growScratch(size_t bytes) {
    // Whole pages keep one core's prefetcher out of its neighbour's scratch.
    size_t stride = alignUp(bytes, 4096);
    size_t total = 0;
    scratchStride = 0;
    if (__builtin_mul_overflow(stride, pool.getThreadCount(), &total))
      return fail(KILN_INVALID_ARGUMENT, "a size overflows 64 bits");
    if (kiln_status status = scratch.reserve(total, "scratch memory"))
      return status;
    scratchStride = stride;
    return KILN_OK;
  }

  std::span<const Kernel> kernels;
  ThreadPool pool;
  Memory scratch;
  /// Never shrinks, so each thread keeps the scratch that its cache holds.
  size_t scratchStride = 0;
};

class CpuDevice final : public HostDevice {
public:
  CpuDevice() : HostDevice({.usesHostMemory = true}) {}

  kiln_status load(std::span<const char> code,
                   std::span<const KernelInfo> table) override {
    std::vector<void *> symbols;
    kiln_status status = loadKernels(code, table, symbols);
    for (void *symbol : symbols)
      kernels.push_back(reinterpret_cast<Kernel>(symbol));
    return status;
  }

  kiln_status createQueue(const QueueOptions &options,
                          std::unique_ptr<Queue> &queue) override {
    queue = std::make_unique<CpuQueue>(kernels, options.threads);
    return KILN_OK;
  }

private:
  std::vector<Kernel> kernels;
};

} // namespace

static kiln_status openCpu(int, std::unique_ptr<Device> &device) {
  device = std::make_unique<CpuDevice>();
  return KILN_OK;
}

constinit const Driver cpuDriver = {.name = "cpu",
                                    .codeKind = cpuCodeKind,
                                    .exampleTarget = "native",
                                    .open = openCpu};

} // namespace kiln::runtime
