// The stand-in driver's streams, events, graphs and launches.

#include "StandInDriver.h"

#include <algorithm>
#include <cstring>

using namespace standin;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

//===----------------------------------------------------------------------===//
// Streams, events and graphs
//===----------------------------------------------------------------------===//

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  ENTER();
  REQUIRE(flags == CU_STREAM_NON_BLOCKING,
          "a blocking stream would wait for the default one");
  *stream = reinterpret_cast<CUstream>(
      track(&state.machine.createStream(getContext())));
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  ENTER();
  REQUIRE(stream && !getStream(stream).captured,
          "this stream cannot be destroyed");
  state.handles.erase(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  ENTER();
  REQUIRE(!stream || state.handles.contains(stream), "the handle is not alive");
  *context =
      stream ? static_cast<CUcontext>(reinterpret_cast<Stream *>(stream)->gpu)
             : &getContext();
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER();
  state.machine.reach({&getStream(stream), UINT64_MAX});
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  ENTER();
  REQUIRE(flags == 0 && !getStream(stream).captured,
          "a capture cannot wait for other work");
  return enqueue(stream, {0, {}, {}, [mark = use(event).mark] {
                            state.machine.reach(mark);
                          }});
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  ENTER();
  *status = getStream(stream).captured ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                       : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  ENTER();
  REQUIRE(stream && !getStream(stream).captured,
          "this stream cannot be captured");
  REQUIRE(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
          "other threads would be disturbed");
  getStream(stream).captured = std::make_unique<std::vector<Work>>();
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  ENTER();
  auto works = std::move(getStream(stream).captured);
  REQUIRE(works, "the stream is not being captured");
  *graph = track(new CUgraph_st{std::move(*works)});
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  ENTER();
  REQUIRE((flags & ~CU_EVENT_DISABLE_TIMING) == 0, "unexpected flags");
  *event = track(new CUevent_st{&getContext(), flags == 0});
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  ENTER();
  return destroy(event);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER();
  REQUIRE(!getStream(stream).captured, "a captured event cannot be waited for");
  auto time = use(event).time = std::make_shared<std::optional<float>>();
  event->mark = state.machine.enqueue(getStream(stream),
                                      {0, {}, {}, [time, gpu = event->gpu] {
                                         if (!gpu->isHung)
                                           *time = state.milliseconds;
                                       }});
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  ENTER();
  state.machine.reach(use(event).mark);
  if (getContext().hasFaulted)
    return CUDA_ERROR_ILLEGAL_ADDRESS;
  return !event->time || *event->time ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER();
  state.machine.reach(use(event).mark);
  if (event->time && !*event->time) {
    lock.unlock();
    while (true)
      pause();
  }
  return getContext().hasFaulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  ENTER();
  for (CUevent event : {start, end})
    REQUIRE(use(event).isTimed && event->time && *event->time,
            "an event has no time");
  *milliseconds = end->time->value_or(0) - start->time->value_or(0);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  ENTER();
  return destroy(graph);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *instance, CUgraph graph,
                                     unsigned long long flags) {
  ENTER();
  REQUIRE(flags == 0, "unexpected flags");
  *instance = track(new CUgraphExec_st{&getContext(), use(graph).works});
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  ENTER();
  for (const Work &work : use(instance).works)
    enqueue(stream, work);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
  ENTER();
  return destroy(instance);
}

//===----------------------------------------------------------------------===//
// Launches
//===----------------------------------------------------------------------===//

CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
    const cuuint64_t *dims, const cuuint64_t *strides, const cuuint32_t *box,
    const cuuint32_t *steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
    CUtensorMapFloatOOBfill fill) {
  ENTER();
  const std::map<int, kiln_dtype> types = {
      {CU_TENSOR_MAP_DATA_TYPE_UINT8, KILN_U8},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT16, KILN_F16},
      {CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, KILN_BF16},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, KILN_F32}};
  const std::map<int, uint32_t> spans = {{CU_TENSOR_MAP_SWIZZLE_NONE, 0},
                                         {CU_TENSOR_MAP_SWIZZLE_32B, 32},
                                         {CU_TENSOR_MAP_SWIZZLE_64B, 64},
                                         {CU_TENSOR_MAP_SWIZZLE_128B, 128}};
  REQUIRE(getCapability(&getContext()) >= 90, "this GPU has no TMA");
  REQUIRE(types.contains(type) && spans.contains(swizzle) &&
              interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
              promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B &&
              fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
          "unexpected type or mode");
  EncodedMap &encoded = state.maps.emplace_back();
  encoded.address = reinterpret_cast<uintptr_t>(address);
  REQUIRE(reinterpret_cast<uintptr_t>(map) % 64 == 0 &&
              encoded.address % 16 == 0,
          "misaligned");
  REQUIRE(rank >= 1 && rank <= 5, "the rank must be 1 to 5");
  for (uint32_t i = 0; i < rank; ++i) {
    REQUIRE(dims[i] >= 1 && dims[i] <= 1ULL << 32,
            "a dimension is out of range");
    REQUIRE(box[i] >= 1 && box[i] <= 256 && steps[i] >= 1 && steps[i] <= 8,
            "a box or step is out of range");
    REQUIRE(i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ULL << 40),
            "a stride is invalid");
  }
  for (uint64_t i = 1, step = kiln_dtype_size(types.at(type)); i < rank; ++i) {
    REQUIRE(strides[i - 1] >= step * dims[i - 1] && strides[i - 1] % step == 0,
            "a dimension does not include the one before it");
    step = strides[i - 1];
  }
  size_t rowBytes = box[0] * kiln_dtype_size(types.at(type));
  REQUIRE(rowBytes % 16 == 0 &&
              (spans.at(swizzle) == 0 || rowBytes <= spans.at(swizzle)),
          "a box's row is invalid");
  encoded.recipe = {.dtype = types.at(type),
                    .dims = std::vector<SizeProduct>(rank),
                    .strides = std::vector<SizeProduct>(rank - 1),
                    .box = {box, box + rank},
                    .steps = {steps, steps + rank},
                    .swizzleBytes = spans.at(swizzle)};
  encoded.map.recipe = &encoded.recipe;
  std::copy_n(dims, rank, encoded.map.dims.begin());
  std::copy_n(strides, rank - 1, encoded.map.strides.begin());
  map->opaque[0] = state.maps.size();
  return CUDA_SUCCESS;
}

/// `words` has each parameter's first 8 bytes.
static void emulate(const CUfunc_st &function, unsigned blocks,
                    const std::vector<uint64_t> &words) {
  std::shared_ptr<Program> program = function.program.lock();
  REQUIRE(program, "the module was unloaded before its kernel ran");
  const KernelInfo &kernel = program->variant.kernels[function.launch.kernel];
  auto isNamedBy = [&](const char *setting) {
    const char *part = std::getenv(setting);
    return part && kernel.name.find(part) != std::string::npos;
  };
  program->gpu->hasFaulted |= isNamedBy("STAND_IN_FAULT");
  program->gpu->isHung |= isNamedBy("STAND_IN_HANG");
  auto place = [&](uint64_t address) {
    return address ? translate(program->gpu, address, 0) : nullptr;
  };
  auto getRoom = [&](uint64_t address) {
    uint64_t start = state.machine.findBlock(address);
    return start ? start + state.machine.blocks[start].bytes - address : 0;
  };
  auto word = words.begin();
  std::vector<void *> buffers;
  std::vector<int64_t> room;
  for (; buffers.size() < function.launch.buffers.size(); ++word) {
    REQUIRE(*word % 16 == 0, "a buffer is misaligned");
    buffers.push_back(place(*word));
    room.push_back(getRoom(*word));
  }
  std::vector<int64_t> sizes(word, word + function.launch.sizes.size());
  uint64_t scratch = word[sizes.size()];
  std::vector<TensorMap> maps;
  for (word += sizes.size() + 1; word != words.end(); ++word) {
    const TensorMapRecipe &planned = kernel.tensorMaps[maps.size()];
    TensorMap &map = maps.emplace_back(TensorMap{&planned});
    if (*word == 0)
      continue;
    EncodedMap &encoded = state.maps.at(*word - 1);
    // The emulator holds each copy to the bounds of this buffer.
    encoded.recipe.buffer = planned.buffer;
    map = encoded.map;
    map.address = place(encoded.address);
  }
  state.milliseconds += 1e-3;
  if (program->queue->launch({function.launch, kernel, blocks, buffers, sizes,
                              getRoom(scratch), place(scratch), room, maps}) ||
      program->queue->synchronize()) {
    std::fprintf(stderr, "stand-in driver: %s\n", kiln_last_error());
    program->gpu->hasFaulted = true;
  }
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned gridY,
                        unsigned gridZ, unsigned threads, unsigned blockY,
                        unsigned blockZ, unsigned sharedBytes, CUstream stream,
                        void **parameters, void **extra) {
  ENTER();
  std::shared_ptr<Program> program = function->program.lock();
  REQUIRE(program->gpu == &getContext(), "the kernel has another context");
  const Launch &launch = function->launch;
  const KernelInfo &kernel = program->variant.kernels[launch.kernel];
  REQUIRE(blocks >= 1 && blocks <= INT32_MAX && gridY == 1 && gridZ == 1,
          "the grid is invalid");
  REQUIRE(threads == kernel.threads && threads <= 1024 && blockY == 1 &&
              blockZ == 1,
          "the block is invalid");
  REQUIRE(sharedBytes == kernel.sharedBytes &&
              sharedBytes <= function->maxSharedBytes,
          "the shared memory is invalid");
  std::vector<size_t> expected(launch.buffers.size() + launch.sizes.size() + 1,
                               8);
  size_t scratch = expected.size() - 1;
  expected.resize(expected.size() + kernel.tensorMaps.size(), 128);
  REQUIRE(function->parameters == expected && !extra,
          "the PTX takes other parameters");

  std::vector<uint64_t> words(expected.size());
  for (size_t i = 0; i < words.size(); ++i)
    std::memcpy(&words[i], parameters[i], sizeof(uint64_t));
  return enqueue(stream,
                 {0,
                  {words.begin(), words.begin() + launch.buffers.size()},
                  {words[launch.buffers.size() - 1], words[scratch]},
                  [function = *function, blocks, words] {
                    emulate(function, blocks, words);
                  }});
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
