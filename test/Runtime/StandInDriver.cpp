// A libcuda.so.1 for tests. It is written against NVIDIA's cuda.h, checks the
// rules stated there, and runs kernels on the emulator.
//
// STAND_IN_GPUS lists compute capabilities (default "90,80"), STAND_IN_MEMORY
// is the bytes of each GPU, and STAND_IN_VERSION the driver's version.
// STAND_IN_FAULT and STAND_IN_HANG give part of the name of a kernel that
// faults, or that never ends.

// First, since cuda.h renames some of its functions.
#include "../../lib/Runtime/CUDA/CudaDriver.h"

#include "StandInDriver.h"

#include <cstring>
#include <string_view>
#include <type_traits>
#include <utility>

using namespace standin;

//===----------------------------------------------------------------------===//
// Kiln's declarations against NVIDIA's
//===----------------------------------------------------------------------===//

template <typename A, typename B>
static constexpr bool isPassedAlike() {
  if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>)
    return isPassedAlike<std::remove_pointer_t<A>, std::remove_pointer_t<B>>();
  else if constexpr (requires { sizeof(A) + sizeof(B); })
    return sizeof(A) == sizeof(B) && alignof(A) >= alignof(B) &&
           std::is_pointer_v<A> == std::is_pointer_v<B> &&
           std::is_floating_point_v<A> == std::is_floating_point_v<B>;
  else
    return std::is_void_v<A> == std::is_void_v<B>;
}

template <typename... Ours, typename... Theirs>
static constexpr bool isCalledAlike(int (*)(Ours...), CUresult (*)(Theirs...)) {
  return (isPassedAlike<Ours, Theirs>() && ...);
}

namespace kiln::runtime::cuda {
#define CHECK_SIGNATURE(name, suffix, ...)                                     \
  static_assert(isCalledAlike(static_cast<int (*)(__VA_ARGS__)>(nullptr),      \
                              static_cast<decltype(&::name)>(nullptr)));
KILN_CUDA_FUNCTIONS(CHECK_SIGNATURE)
} // namespace kiln::runtime::cuda

/// How often `function` was called; for "live", the handles and allocations.
extern "C" long standInCount(const char *function) {
  std::scoped_lock lock(state.mutex);
  if (std::string_view(function) != "live")
    return state.calls[function];
  size_t live = state.handles.size() + state.machine.blocks.size();
  for (const Gpu &gpu : state.gpus)
    live += gpu.retained;
  return static_cast<long>(live + contextStack.size());
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

//===----------------------------------------------------------------------===//
// Devices and modules
//===----------------------------------------------------------------------===//

CUresult cuInit(unsigned flags) {
  std::scoped_lock lock(state.mutex);
  REQUIRE(flags == 0, "the flags must be 0");
  ++state.calls[__func__];
  if (getCapabilities().empty())
    return CUDA_ERROR_NO_DEVICE;
  if (state.owner == 0)
    state.owner = getpid();
  return state.owner == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int *version) {
  *version = std::stoi(getSetting("STAND_IN_VERSION", "13000"));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_NO_DEVICE         ? "no device"
          : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "illegal address"
                                                : nullptr;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count) {
  ENTER();
  *count = getCapabilities().size();
  return CUDA_SUCCESS;
}

/// A handle is not its ordinal, so that a mix-up shows.
constexpr CUdevice firstDevice = 100;

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  ENTER();
  REQUIRE(ordinal >= 0 && ordinal < std::ssize(getCapabilities()),
          "no such device");
  *device = firstDevice + ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  ENTER();
  std::snprintf(name, length, "Stand-in %d",
                getCapabilities().at(device - firstDevice));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute,
                              CUdevice device) {
  ENTER();
  int capability = getCapabilities().at(device - firstDevice);
  std::map<CUdevice_attribute, int> values = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, capability / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, capability % 10},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
       getMaxSharedBytes(capability)}};
  REQUIRE(values.contains(attribute), "unexpected attribute");
  *value = values[attribute];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  ENTER();
  CUctx_st &gpu = state.gpus.at(device - firstDevice);
  if (gpu.retained++ == 0)
    gpu.defaultStream = &state.machine.createStream(gpu);
  *context = &gpu;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  ENTER();
  Gpu &gpu = state.gpus.at(device - firstDevice);
  REQUIRE(gpu.retained > 0, "the context is not retained");
  if (--gpu.retained == 0)
    gpu.hasFaulted = false;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER();
  REQUIRE(context && context->retained > 0, "the context is not retained");
  contextStack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  ENTER();
  *context = &getContext();
  contextStack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **) {
  ENTER_CONTEXT();
  REQUIRE(count == 2 && options[0] == CU_JIT_ERROR_LOG_BUFFER &&
              options[1] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
          "unexpected options");
  auto program = std::make_shared<Program>();
  program->gpu = &getContext();
  program->ptx = static_cast<const char *>(image);
  // CUDA 12.0 reads PTX 8.0, and each later release one more minor version.
  int driver = 0;
  cuDriverGetVersion(&driver);
  size_t version = program->ptx.find(".version ") + 9;
  if (std::pair(program->ptx[version] - '0', program->ptx[version + 2] - '0') >
      std::pair(driver / 1000 - 4, driver % 1000 / 10))
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  std::string target =
      program->ptx.substr(program->ptx.find(".target sm_") + 11, 3);
  int has = getCapability(program->gpu), needs = std::stoi(target);
  REQUIRE(target.ends_with('a') ? has == needs : has >= needs,
          "the PTX is for another GPU");
  loadEmulatorCode(*program);
  *module = track(new CUmod_st{program, {}});
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER();
  REQUIRE(use(module).program->gpu == &getContext(),
          "the module has another context");
  return destroy(module);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module,
                             const char *name) {
  ENTER();
  const Program &program = *use(module).program;
  for (const Entry &entry : program.variant.entries) {
    for (const Launch &launch : entry.launches) {
      std::vector<size_t> parameters;
      if ("kiln_" + program.variant.kernels[launch.kernel].name == name)
        parameters = readParameters(program.ptx, name);
      if (parameters.empty())
        continue;
      *function = &module->functions.emplace_back(
          CUfunc_st{module->program, parameters, launch});
      return CUDA_SUCCESS;
    }
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute,
                            CUfunction) {
  ENTER();
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
          "unexpected attribute");
  *value = 1024;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute,
                            int value) {
  ENTER();
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
          "unexpected attribute");
  REQUIRE(value <= getMaxSharedBytes(getCapability(&getContext())),
          "too much shared memory");
  function->maxSharedBytes = value;
  return CUDA_SUCCESS;
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  ENTER_CONTEXT();
  REQUIRE(bytes != 0, "the size must not be 0");
  Gpu &gpu = getContext();
  if (bytes > getTotalBytes() || gpu.usedBytes + bytes > getTotalBytes())
    return CUDA_ERROR_OUT_OF_MEMORY;
  *address = state.machine.allocate(gpu, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER();
  state.machine.release(getContext(), address);
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  ENTER();
  *total = getTotalBytes();
  *free = *total - getContext().usedBytes;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes,
                                void **values, CUdeviceptr address) {
  ENTER();
  REQUIRE(count == 2 && attributes[0] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE &&
              attributes[1] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
          "unexpected attributes");
  uint64_t start = state.machine.findBlock(address);
  *static_cast<unsigned *>(values[0]) = start ? CU_MEMORYTYPE_DEVICE : 0;
  *static_cast<int *>(values[1]) =
      start ? static_cast<CUctx_st *>(state.machine.blocks[start].gpu) -
                  state.gpus.data()
            : CU_DEVICE_INVALID;
  return CUDA_SUCCESS;
}

// Host memory is taken to be page-locked, so these touch it as late as they
// may.

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes,
                           CUstream stream) {
  ENTER();
  return enqueue(stream, {0, {}, {to}, [=, gpu = &getContext()] {
                            std::memcpy(translate(gpu, to, bytes), from, bytes);
                          }});
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes,
                           CUstream stream) {
  ENTER();
  return enqueue(stream, {0, {from}, {}, [=, gpu = &getContext()] {
                            std::memcpy(to, translate(gpu, from, bytes), bytes);
                          }});
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes,
                           CUstream stream) {
  ENTER();
  REQUIRE(to + bytes <= from || from + bytes <= to, "the ranges overlap");
  return enqueue(stream, {0, {from}, {to}, [=, gpu = &getContext()] {
                            std::memcpy(translate(gpu, to, bytes),
                                        translate(gpu, from, bytes), bytes);
                          }});
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
