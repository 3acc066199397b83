// The part of the CUDA driver API that Kiln calls. It is declared here and
// loaded at run time, so neither building nor CPU models need CUDA.
// test/Runtime/StandInDriver.cpp holds these declarations to NVIDIA's cuda.h.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kiln::runtime::cuda {

/// A CUresult.
using Result = int;
constexpr Result success = 0;
constexpr Result errorOutOfMemory = 2;
constexpr Result errorNotInitialized = 3;
constexpr Result errorUnsupportedPtxVersion = 222;
constexpr Result errorNotReady = 600;
/// Kiln's own, for each call in the child of a fork.
constexpr Result errorForked = -1;
/// Faults of a kernel or of the hardware, which every later call returns too.
constexpr std::array stickyErrors = {214, 220, 226, 700, 702, 710,
                                     714, 715, 716, 717, 718, 719};

/// CUDA 12.0, as cuDriverGetVersion gives it.
constexpr int oldestDriver = 12000;

constexpr int deviceCapabilityMajor = 75;
constexpr int deviceCapabilityMinor = 76;
constexpr int deviceMaxSharedBytesOptIn = 97;
constexpr int functionMaxThreads = 0;
constexpr int functionMaxDynamicSharedBytes = 8;
constexpr int jitErrorLog = 5;
constexpr int jitErrorLogBytes = 6;
constexpr int pointerMemoryType = 2;
constexpr int pointerDeviceOrdinal = 9;
constexpr unsigned memoryTypeDevice = 2;
constexpr unsigned streamNonBlocking = 1;
constexpr unsigned eventDisableTiming = 2;
constexpr int captureModeThreadLocal = 1;
constexpr int l2Promotion128Bytes = 2;

using Address = unsigned long long;
using Context = struct OpaqueContext *;
using Event = struct OpaqueEvent *;
using Function = struct OpaqueFunction *;
using Graph = struct OpaqueGraph *;
using GraphExec = struct OpaqueGraphExec *;
using Module = struct OpaqueModule *;
using Stream = struct OpaqueStream *;

struct alignas(128) EncodedTensorMap {
  std::array<uint64_t, 16> opaque = {};
};

/// Calls X(name, suffix of its symbol, parameters...) for each function. All of
/// these symbols are in every driver since CUDA 12.0.
#define KILN_CUDA_FUNCTIONS(X)                                                 \
  X(cuInit, , unsigned)                                                        \
  X(cuDriverGetVersion, , int *)                                               \
  X(cuGetErrorString, , Result, const char **)                                 \
  X(cuDeviceGetCount, , int *)                                                 \
  X(cuDeviceGet, , int *, int)                                                 \
  X(cuDeviceGetName, , char *, int, int)                                       \
  X(cuDeviceGetAttribute, , int *, int, int)                                   \
  X(cuDevicePrimaryCtxRetain, , Context *, int)                                \
  X(cuDevicePrimaryCtxRelease, _v2, int)                                       \
  X(cuCtxPushCurrent, _v2, Context)                                            \
  X(cuCtxPopCurrent, _v2, Context *)                                           \
  X(cuModuleLoadDataEx, , Module *, const void *, unsigned, int *, void **)    \
  X(cuModuleUnload, , Module)                                                  \
  X(cuModuleGetFunction, , Function *, Module, const char *)                   \
  X(cuFuncGetAttribute, , int *, int, Function)                                \
  X(cuFuncSetAttribute, , Function, int, int)                                  \
  X(cuMemAlloc, _v2, Address *, size_t)                                        \
  X(cuMemFree, _v2, Address)                                                   \
  X(cuMemGetInfo, _v2, size_t *, size_t *)                                     \
  X(cuPointerGetAttributes, , unsigned, int *, void **, Address)               \
  X(cuMemcpyHtoDAsync, _v2, Address, const void *, size_t, Stream)             \
  X(cuMemcpyDtoHAsync, _v2, void *, Address, size_t, Stream)                   \
  X(cuMemcpyDtoDAsync, _v2, Address, Address, size_t, Stream)                  \
  X(cuStreamCreate, , Stream *, unsigned)                                      \
  X(cuStreamDestroy, _v2, Stream)                                              \
  X(cuStreamGetCtx, , Stream, Context *)                                       \
  X(cuStreamWaitEvent, , Stream, Event, unsigned)                              \
  X(cuStreamIsCapturing, , Stream, int *)                                      \
  X(cuStreamBeginCapture, _v2, Stream, int)                                    \
  X(cuStreamEndCapture, , Stream, Graph *)                                     \
  X(cuEventCreate, , Event *, unsigned)                                        \
  X(cuEventDestroy, _v2, Event)                                                \
  X(cuEventRecord, , Event, Stream)                                            \
  X(cuEventQuery, , Event)                                                     \
  X(cuEventSynchronize, , Event)                                               \
  X(cuEventElapsedTime, , float *, Event, Event)                               \
  X(cuGraphDestroy, , Graph)                                                   \
  X(cuGraphInstantiateWithFlags, , GraphExec *, Graph, unsigned long long)     \
  X(cuGraphLaunch, , GraphExec, Stream)                                        \
  X(cuGraphExecDestroy, , GraphExec)                                           \
  X(cuLaunchKernel, , Function, unsigned, unsigned, unsigned, unsigned,        \
    unsigned, unsigned, unsigned, Stream, void **, void **)                    \
  X(cuTensorMapEncodeTiled, , EncodedTensorMap *, int, uint32_t, void *,       \
    const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *,    \
    int, int, int, int)

/// Whether this process was forked from one in which Kiln had started the
/// driver. The driver's threads are gone then, and its locks may be held.
bool isForked();

template <typename... Parameters>
struct DriverFunction {
  Result operator()(Parameters... arguments) const {
    return isForked() ? errorForked : address(arguments...);
  }

  Result (*address)(Parameters...) = nullptr;
};

struct Driver {
#define KILN_DECLARE(name, suffix, ...) DriverFunction<__VA_ARGS__> name;
  KILN_CUDA_FUNCTIONS(KILN_DECLARE)
#undef KILN_DECLARE
};

} // namespace kiln::runtime::cuda
