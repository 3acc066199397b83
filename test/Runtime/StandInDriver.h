// The state of the stand-in driver, and the objects behind its handles.

#pragma once

#include "StandIn.h"

#include <cuda.h>
#include <unistd.h>

#include <array>
#include <mutex>
#include <optional>
#include <set>
#include <sstream>

// cuda.h now maps this to a symbol that drivers before 12.8 lack.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *, CUevent, CUevent);

// NOLINTBEGIN(readability-identifier-naming): cuda.h names these.
struct CUctx_st : standin::Gpu {
  standin::Stream *defaultStream = nullptr;
};
struct CUfunc_st {
  std::weak_ptr<standin::Program> program;
  std::vector<size_t> parameters;
  kiln::runtime::Launch launch;
  unsigned maxSharedBytes = 48 << 10;
};
struct CUmod_st {
  std::shared_ptr<standin::Program> program;
  std::deque<CUfunc_st> functions;
};
struct CUevent_st {
  standin::Gpu *gpu;
  bool isTimed;
  standin::Mark mark = {};
  /// Set when the stream reaches the event.
  std::shared_ptr<std::optional<float>> time = nullptr;
};
struct CUgraph_st {
  std::vector<standin::Work> works;
};
struct CUgraphExec_st {
  standin::Gpu *gpu;
  std::vector<standin::Work> works;
};

// NOLINTEND(readability-identifier-naming)

namespace standin {

struct EncodedMap {
  TensorMapRecipe recipe;
  TensorMap map;
  uint64_t address = 0;
};

struct DriverState {
  std::mutex mutex;
  /// The process that called cuInit.
  pid_t owner = 0;
  Machine machine;
  std::array<CUctx_st, 4> gpus;
  std::set<const void *> handles;
  std::deque<EncodedMap> maps;
  std::map<std::string, long> calls;
  /// Each kernel takes a microsecond.
  float milliseconds = 0;
};

/// Never destroyed, as models may outlive this library's destructors.
inline DriverState &state = *new DriverState;
inline thread_local std::vector<CUctx_st *> contextStack;

inline std::string getSetting(const char *name, const char *otherwise) {
  const char *value = std::getenv(name);
  return value ? value : otherwise;
}

inline std::vector<int> getCapabilities() {
  std::istringstream list(getSetting("STAND_IN_GPUS", "90,80"));
  std::vector<int> capabilities;
  for (std::string item; std::getline(list, item, ',');)
    capabilities.push_back(std::stoi(item));
  return capabilities;
}

inline int getCapability(const Gpu *gpu) {
  return getCapabilities().at(static_cast<const CUctx_st *>(gpu) -
                              state.gpus.data());
}

inline int getMaxSharedBytes(int capability) {
  return (capability == 90 ? 227 : capability == 80 ? 163 : 99) << 10;
}

inline size_t getTotalBytes() {
  return std::stoull(getSetting("STAND_IN_MEMORY", "4000000000"));
}

inline CUctx_st &getContext() {
  REQUIRE(!contextStack.empty(), "no context is current");
  REQUIRE(contextStack.back()->retained > 0, "the context has been released");
  return *contextStack.back();
}

template <typename T>
T *track(T *handle) {
  state.handles.insert(handle);
  return handle;
}

template <typename T>
T &use(T *handle) {
  REQUIRE(state.handles.contains(handle), "the handle is not alive");
  if constexpr (requires { handle->gpu; })
    REQUIRE(handle->gpu == &getContext(), "the handle has another context");
  return *handle;
}

template <typename T>
CUresult destroy(T *handle) {
  state.handles.erase(&use(handle));
  delete handle;
  return CUDA_SUCCESS;
}

inline Stream &getStream(CUstream handle) {
  return handle ? use(reinterpret_cast<Stream *>(handle))
                : *getContext().defaultStream;
}

inline CUresult enqueue(CUstream stream, Work work) {
  state.machine.enqueue(getStream(stream), std::move(work));
  return getContext().hasFaulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

inline char *translate(const Gpu *gpu, uint64_t address, size_t bytes) {
  return state.machine.translate(*gpu, address, bytes);
}

} // namespace standin

#define ENTER()                                                                \
  std::unique_lock lock(state.mutex);                                          \
  ++state.calls[__func__];                                                     \
  REQUIRE(state.owner == getpid(), "this process has not called cuInit")

/// For a function that fails once a kernel has faulted.
#define ENTER_CONTEXT()                                                        \
  ENTER();                                                                     \
  if (getContext().hasFaulted)                                                 \
  return CUDA_ERROR_ILLEGAL_ADDRESS
