// The CPU as a device, and what all devices share.

#include "Devices.h"

#include "kiln/Runtime/CpuFeatures.h"
#include "kiln/Runtime/Support.h"
#include "kiln/Runtime/ThreadPool.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <vector>

namespace kiln::runtime {

kiln_status Queue::startTimer() {
  timerStart = readClock();
  return KILN_OK;
}

kiln_status Queue::stopTimer(int64_t &nanoseconds) {
  nanoseconds = readClock() - timerStart;
  return KILN_OK;
}

kiln_status Queue::setStream(void *stream) {
  return fail(KILN_INVALID_ARGUMENT, "only a CUDA device has streams");
}

//===----------------------------------------------------------------------===//
// Devices on the host
//===----------------------------------------------------------------------===//

std::string findHostObstacle(const Variant &variant) {
  if (variant.arch != getHostArch())
    return concat("is ", variant.arch, " code, and this machine is ",
                  getHostArch());
  std::string missing;
  for (const std::string &feature : findMissingFeatures(variant.features))
    missing += concat(missing.empty() ? "" : ", ", feature);
  return missing.empty() ? ""
                         : concat("needs ", missing, ", which this CPU lacks");
}

/// dlopen returns a library that is already loaded under the same path, and
/// descriptor numbers are reused. So this spells the file's inode into the
/// path, in steps that lead nowhere.
static std::string getUniquePath(int fd, uint64_t inode) {
  std::string path = "/proc/self/fd/";
  for (; inode != 0; inode >>= 1)
    path += inode & 1 ? "./" : "/";
  return concat(path, fd);
}

static kiln_status openLibrary(std::span<const char> code,
                               std::shared_ptr<void> &library) {
  OwnedFd memory(memfd_create("kiln-kernels", MFD_CLOEXEC));
  struct stat facts = {};
  if (memory.fd < 0 || fstat(memory.fd, &facts) != 0)
    return failSystemCall("cannot load the kernels", errno);
  while (!code.empty()) {
    ssize_t written = write(memory.fd, code.data(), code.size());
    if (written < 0 && errno != EINTR)
      return failSystemCall("cannot load the kernels", errno);
    code = code.subspan(std::max<ssize_t>(written, 0));
  }
  void *handle = dlopen(getUniquePath(memory.fd, facts.st_ino).c_str(),
                        RTLD_NOW | RTLD_LOCAL);
  if (!handle)
    return fail(KILN_SYSTEM_ERROR, "cannot load the kernels: ", dlerror());
  library.reset(handle, dlclose);
  return KILN_OK;
}

kiln_status HostDevice::loadKernels(const Variant &variant,
                                    std::span<const char> code,
                                    std::vector<void *> &symbols) {
  if (variant.kernels.empty())
    return KILN_OK;
  if (kiln_status status = openLibrary(
          code.subspan(variant.codeOffset, variant.codeBytes), library))
    return status;
  for (const KernelInfo &kernel : variant.kernels) {
    void *symbol =
        dlsym(library.get(), concat(kernelSymbolPrefix, kernel.name).c_str());
    if (!symbol)
      return fail(KILN_BAD_ARTIFACT, "the file is damaged: kernel '",
                  kernel.name, "' is missing");
    symbols.push_back(symbol);
  }
  return KILN_OK;
}

kiln_status HostDevice::allocate(size_t bytes, const char *purpose,
                                 Allocation &memory) {
  auto pages = std::make_shared<Memory>();
  if (kiln_status status = pages->reserve(bytes, purpose))
    return status;
  memory = Allocation(pages, pages->data());
  return KILN_OK;
}

kiln_status HostQueue::copy(Direction, void *to, const void *from,
                            size_t bytes) {
  std::memcpy(to, from, bytes);
  return KILN_OK;
}

//===----------------------------------------------------------------------===//
// The CPU
//===----------------------------------------------------------------------===//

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
  Kind getKind() const override { return Kind::Cpu; }

  kiln_status load(const Variant &variant,
                   std::span<const char> code) override {
    std::vector<void *> symbols;
    kiln_status status = loadKernels(variant, code, symbols);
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

//===----------------------------------------------------------------------===//
// Names
//===----------------------------------------------------------------------===//

/// N for "cuda:N", 0 for "cuda", and a negative number for any other name.
static int parseCudaOrdinal(std::string_view name) {
  constexpr std::string_view prefix = "cuda:";
  if (!name.starts_with(prefix))
    return name == "cuda" ? 0 : -1;
  int ordinal = -1;
  const char *end = name.data() + name.size();
  auto parsed = std::from_chars(name.data() + prefix.size(), end, ordinal);
  return parsed.ptr == end ? ordinal : -1;
}

kiln_status openDevice(std::string_view name, std::unique_ptr<Device> &device) {
  if (kiln_status status = kiln_device_check_name(std::string(name).c_str()))
    return status;
  if (name == "cpu") {
    device = std::make_unique<CpuDevice>();
    return KILN_OK;
  }
  if (name != "emulator")
    return openCuda(parseCudaOrdinal(name), device);
#ifdef KILN_HAS_EMULATOR
  return openEmulator(device);
#else
  return fail(KILN_UNSUPPORTED, "this runtime was built without the emulator");
#endif
}

} // namespace kiln::runtime

kiln_status kiln_device_check_name(const char *device) {
  using namespace kiln::runtime;
  std::string_view name = device ? device : "cpu";
  if (name == "cpu" || name == "emulator" || parseCudaOrdinal(name) >= 0)
    return KILN_OK;
  return fail(KILN_INVALID_ARGUMENT, "unknown device '", name,
              "'; the devices are 'cpu', 'cuda', 'cuda:N' and 'emulator'");
}
