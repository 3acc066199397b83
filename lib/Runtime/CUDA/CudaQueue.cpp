// Puts a context's work on a CUDA stream, and replays work that repeats as a
// CUDA graph.
//
// Launches and copies within the device are collected into a batch, which ends
// when the run does or when the host needs a value. A batch that equals an
// earlier one, down to every argument, is captured and from then on launched as
// one graph. So a replay cannot be stale, whatever shapes, buffers or branches
// the runs have.

#include "CudaDevice.h"
#include "CudaWatchdog.h"

#include "kiln/Runtime/Support.h"

#include <algorithm>
#include <array>
#include <bit>
#include <list>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

namespace kiln::runtime::cuda {
namespace {

/// Enough for a few shapes, each with a few sets of buffers.
constexpr size_t batchesKept = 16;
/// Keeps the GPU busy during a long loop in the host program.
constexpr size_t maxBatchLength = 4096;

struct LaunchCommand {
  const KernelInfo *kernel = nullptr;
  const Launch *launch = nullptr;
  Function function = nullptr;
  unsigned blocks = 0;
  /// The buffers, the sizes and the scratch.
  std::vector<uint64_t> arguments;
  std::vector<TensorMap> tensorMaps;

  bool operator==(const LaunchCommand &) const = default;
};

struct CopyCommand {
  Address to = 0, from = 0;
  size_t bytes = 0;

  bool operator==(const CopyCommand &) const = default;
};

using Batch = std::vector<std::variant<LaunchCommand, CopyCommand>>;

struct PastBatch {
  Batch batch;
  /// Null until the batch has come twice.
  GraphExec graph = nullptr;
};

class CudaQueue final : public Queue {
public:
  CudaQueue(const CudaDevice &device, bool useGraphs)
      : device(device), driver(device.getDriver()), useGraphs(useGraphs) {}
  CudaQueue(const CudaQueue &) = delete;
  CudaQueue &operator=(const CudaQueue &) = delete;
  ~CudaQueue() override;

  kiln_status open();

  kiln_status launch(const KernelCall &call) override;
  kiln_status copy(Direction direction, void *to, const void *from,
                   size_t bytes) override;
  kiln_status flush() override;
  kiln_status synchronize() override;
  kiln_status startTimer() override;
  kiln_status stopTimer(int64_t &nanoseconds) override;
  kiln_status setStream(void *handle) override;

private:
  kiln_status collect(Batch::value_type command);
  kiln_status submit();
  kiln_status findGraph(const Batch &batch, GraphExec &graph);
  kiln_status capture(const Batch &batch, GraphExec &graph);
  kiln_status issue(const Batch &batch, Stream target) const;
  kiln_status issue(const LaunchCommand &launch, Stream target) const;
  kiln_status issue(const CopyCommand &copy, Stream target) const;
  kiln_status issueWatched(const Batch &batch) const;
  kiln_status refuseCapture(Stream target) const;
  Result encode(const TensorMap &map, EncodedTensorMap &encoded) const;

  const CudaDevice &device;
  const Driver &driver;
  bool useGraphs;
  /// Captures happen here, since CUDA's default stream allows none.
  Stream ownStream = nullptr;
  Stream stream = nullptr;
  /// Follows all flushed work. Waiting for it, and not for the stream, leaves
  /// the caller free to destroy a stream after a run.
  Event done = nullptr;
  Event timerStart = nullptr, timerStop = nullptr;
  bool hasWorkAfterDone = false, isTimerStarting = false;
  Batch pending;
  /// The latest first.
  std::list<PastBatch> history;
  /// Usually null.
  std::unique_ptr<Watchdog> watchdog;
};

} // namespace

kiln_status CudaQueue::open() {
  ContextScope scope(device);
  Result result = driver.cuStreamCreate(&ownStream, streamNonBlocking);
  stream = ownStream;
  for (Event *event : {&done, &timerStart, &timerStop})
    if (result == success)
      result =
          driver.cuEventCreate(event, event == &done ? eventDisableTiming : 0);
  if (kiln_status status = device.check(result, "create a stream"))
    return status;
  return Watchdog::create(device, watchdog);
}

CudaQueue::~CudaQueue() {
  // A child has no thread to join.
  if (isForked())
    std::ignore = watchdog.release();
  ContextScope scope(device);
  if (done)
    driver.cuEventSynchronize(done);
  for (const PastBatch &past : history)
    if (past.graph)
      driver.cuGraphExecDestroy(past.graph);
  for (Event event : {done, timerStart, timerStop})
    if (event)
      driver.cuEventDestroy(event);
  if (ownStream)
    driver.cuStreamDestroy(ownStream);
}

//===----------------------------------------------------------------------===//
// Commands
//===----------------------------------------------------------------------===//

/// The CUtensorMapDataType of each kiln_dtype. Where there is none, this is the
/// unsigned type of the same size.
static constexpr std::array tensorMapTypes = {8, 7, 6, 9, 0, 0, 1,
                                              3, 5, 0, 1, 2, 4};

Result CudaQueue::encode(const TensorMap &map,
                         EncodedTensorMap &encoded) const {
  if (!map.address)
    return success;
  const TensorMapRecipe &recipe = *map.recipe;
  std::array<uint32_t, maxTensorMapRank> steps = {1, 1, 1, 1, 1};
  std::ranges::copy(recipe.steps, steps.begin());
  // CUtensorMapSwizzle numbers 0, 32, 64 and 128 bytes from 0 to 3.
  int swizzle = std::bit_width(recipe.swizzleBytes / 32);
  return driver.cuTensorMapEncodeTiled(
      &encoded, tensorMapTypes[recipe.dtype], recipe.dims.size(), map.address,
      map.dims.data(), map.strides.data(), recipe.box.data(), steps.data(),
      /*interleave=*/0, swizzle, l2Promotion128Bytes, /*oobFill=*/0);
}

kiln_status CudaQueue::issue(const LaunchCommand &launch, Stream target) const {
  const KernelInfo &kernel = *launch.kernel;
  std::vector<void *> parameters;
  parameters.reserve(launch.arguments.size() + launch.tensorMaps.size());
  for (const uint64_t &argument : launch.arguments)
    parameters.push_back(const_cast<uint64_t *>(&argument));
  std::vector<EncodedTensorMap> maps(launch.tensorMaps.size());
  for (size_t i = 0; i < maps.size(); ++i) {
    if (Result result = encode(launch.tensorMaps[i], maps[i]))
      return device.check(
          result, concat("encode a tensor map of kernel '", kernel.name, "'"));
    parameters.push_back(&maps[i]);
  }
  if (Result result = driver.cuLaunchKernel(
          launch.function, launch.blocks, 1, 1, kernel.threads, 1, 1,
          kernel.sharedBytes, target, parameters.data(), /*extra=*/nullptr))
    return device.check(result, concat("launch kernel '", kernel.name, "'"));
  return KILN_OK;
}

kiln_status CudaQueue::issue(const CopyCommand &copy, Stream target) const {
  return device.check(
      driver.cuMemcpyDtoDAsync(copy.to, copy.from, copy.bytes, target),
      "copy a tensor");
}

kiln_status CudaQueue::issue(const Batch &batch, Stream target) const {
  for (const auto &command : batch)
    if (kiln_status status = std::visit(
            [&](const auto &known) { return issue(known, target); }, command))
      return status;
  return KILN_OK;
}

/// "kernel 'a' (node 'b')", or "a graph of the kernels 'a', 'c'".
static std::string describe(std::span<const Batch::value_type> commands) {
  std::set<std::string_view> seen;
  std::string names, node;
  for (const auto &command : commands) {
    const auto *launch = std::get_if<LaunchCommand>(&command);
    if (!launch || !seen.insert(launch->kernel->name).second)
      continue;
    names += concat(names.empty() ? "'" : ", '", launch->kernel->name, "'");
    if (!launch->launch->nodes.empty())
      node = concat(" (node '", launch->launch->nodes.front(), "')");
  }
  if (seen.empty())
    return "a copy";
  return seen.size() == 1 ? concat("kernel ", names, node)
                          : concat("a graph of the kernels ", names);
}

kiln_status CudaQueue::issueWatched(const Batch &batch) const {
  for (const auto &command : batch) {
    if (kiln_status status = issue(Batch{command}, stream))
      return status;
    if (kiln_status status = watchdog->watch(stream, describe({&command, 1})))
      return status;
  }
  return KILN_OK;
}

kiln_status CudaQueue::collect(Batch::value_type command) {
  pending.push_back(std::move(command));
  return pending.size() < maxBatchLength ? KILN_OK : flush();
}

kiln_status CudaQueue::launch(const KernelCall &call) {
  std::vector<uint64_t> arguments;
  arguments.reserve(call.buffers.size() + call.sizes.size() + 1);
  for (void *buffer : call.buffers)
    arguments.push_back(toDeviceAddress(buffer));
  arguments.insert(arguments.end(), call.sizes.begin(), call.sizes.end());
  arguments.push_back(toDeviceAddress(call.scratch));
  return collect(
      LaunchCommand{&call.kernel,
                    &call.launch,
                    device.getFunction(call.launch.kernel),
                    static_cast<unsigned>(call.tasks),
                    std::move(arguments),
                    {call.tensorMaps.begin(), call.tensorMaps.end()}});
}

kiln_status CudaQueue::copy(Direction direction, void *to, const void *from,
                            size_t bytes) {
  if (direction == Direction::WithinDevice)
    return collect(
        CopyCommand{toDeviceAddress(to), toDeviceAddress(from), bytes});
  ContextScope scope(device);
  if (kiln_status status = submit())
    return status;
  if (direction == Direction::ToDevice)
    return device.check(
        driver.cuMemcpyHtoDAsync(toDeviceAddress(to), from, bytes, stream),
        "copy a tensor to the GPU");
  return device.check(
      driver.cuMemcpyDtoHAsync(to, toDeviceAddress(from), bytes, stream),
      "copy a tensor from the GPU");
}

//===----------------------------------------------------------------------===//
// Graphs
//===----------------------------------------------------------------------===//

kiln_status CudaQueue::capture(const Batch &batch, GraphExec &graph) {
  // The global mode would make other threads' allocations fail meanwhile.
  if (Result result =
          driver.cuStreamBeginCapture(ownStream, captureModeThreadLocal))
    return device.check(result, "capture a graph");
  kiln_status status = issue(batch, ownStream);
  Graph captured = nullptr;
  GraphExec instance = nullptr;
  Result result = driver.cuStreamEndCapture(ownStream, &captured);
  if (status == KILN_OK && result == success)
    result = driver.cuGraphInstantiateWithFlags(&instance, captured, 0);
  if (captured)
    driver.cuGraphDestroy(captured);
  if (result == success)
    graph = instance;
  return status ? status : device.check(result, "capture a graph");
}

/// Leaves `graph` null for a batch that is new.
kiln_status CudaQueue::findGraph(const Batch &batch, GraphExec &graph) {
  auto past = std::ranges::find(history, batch, &PastBatch::batch);
  if (past == history.end()) {
    history.push_front({batch});
    if (history.size() <= batchesKept)
      return KILN_OK;
    // The driver lets a graph that is still running finish.
    if (history.back().graph)
      driver.cuGraphExecDestroy(history.back().graph);
    history.pop_back();
    return KILN_OK;
  }
  history.splice(history.begin(), history, past);
  kiln_status status = past->graph ? KILN_OK : capture(batch, past->graph);
  graph = past->graph;
  return status;
}

//===----------------------------------------------------------------------===//
// Ordering
//===----------------------------------------------------------------------===//

/// A caller's graph would keep addresses in memory that a later run may free.
kiln_status CudaQueue::refuseCapture(Stream target) const {
  int isCapturing = 0;
  if (target == ownStream)
    return KILN_OK;
  if (Result result = driver.cuStreamIsCapturing(target, &isCapturing))
    return device.check(result, "use the stream");
  if (isCapturing)
    return fail(KILN_UNSUPPORTED,
                "the stream is being captured into a CUDA graph; run the model "
                "outside the capture, where it replays graphs of its own");
  return KILN_OK;
}

/// Hands the pending batch to the stream, and readies that for more work.
kiln_status CudaQueue::submit() {
  Batch batch = std::exchange(pending, {});
  bool startsTimer = std::exchange(isTimerStarting, false);
  if (kiln_status status = refuseCapture(stream))
    return status;
  GraphExec graph = nullptr;
  if (useGraphs && batch.size() > 1)
    if (kiln_status status = findGraph(batch, graph))
      return status;
  // Made now, so that a timer does not wait for it.
  std::string name = watchdog && graph ? describe(batch) : "";
  hasWorkAfterDone = true;
  if (startsTimer)
    if (Result result = driver.cuEventRecord(timerStart, stream))
      return device.check(result, "start a timer");
  if (!graph)
    return watchdog ? issueWatched(batch) : issue(batch, stream);
  if (Result result = driver.cuGraphLaunch(graph, stream))
    return device.check(result, "launch a graph");
  return watchdog ? watchdog->watch(stream, std::move(name)) : KILN_OK;
}

kiln_status CudaQueue::flush() {
  if (pending.empty() && !hasWorkAfterDone)
    return KILN_OK;
  ContextScope scope(device);
  kiln_status status = submit();
  // What was issued before a failure must still be waited for.
  Result result = std::exchange(hasWorkAfterDone, false)
                      ? driver.cuEventRecord(done, stream)
                      : success;
  return status ? status : device.check(result, "use the stream");
}

kiln_status CudaQueue::synchronize() {
  kiln_status status = flush();
  ContextScope scope(device);
  Result result = driver.cuEventSynchronize(done);
  return status ? status : device.check(result, "finish the run");
}

kiln_status CudaQueue::setStream(void *handle) {
  if (kiln_status status = flush())
    return status;
  ContextScope scope(device);
  auto *next = static_cast<Stream>(handle);
  Context owner = nullptr;
  if (Result result = driver.cuStreamGetCtx(next, &owner))
    return device.check(result, "use the stream");
  if (owner != device.getContext())
    return fail(KILN_INVALID_ARGUMENT,
                "the stream is not in the primary context of ",
                device.getName());
  if (kiln_status status = refuseCapture(next))
    return status;
  // All runs share the arena, so this stream must follow the last one.
  if (Result result = driver.cuStreamWaitEvent(next, done, 0))
    return device.check(result, "use the stream");
  stream = next;
  return KILN_OK;
}

//===----------------------------------------------------------------------===//
// Timing
//===----------------------------------------------------------------------===//

/// The event waits for the batch, so that collecting that is not timed.
kiln_status CudaQueue::startTimer() {
  kiln_status status = flush();
  isTimerStarting = status == KILN_OK;
  return status;
}

kiln_status CudaQueue::stopTimer(int64_t &nanoseconds) {
  ContextScope scope(device);
  if (kiln_status status = submit())
    return status;
  if (Result result = driver.cuEventRecord(timerStop, stream))
    return device.check(result, "stop a timer");
  if (kiln_status status = synchronize())
    return status;
  float milliseconds = 0;
  Result result =
      driver.cuEventElapsedTime(&milliseconds, timerStart, timerStop);
  nanoseconds = static_cast<int64_t>(milliseconds * 1e6);
  return device.check(result, "read a timer");
}

kiln_status CudaDevice::createQueue(const QueueOptions &options,
                                    std::unique_ptr<Queue> &queue) {
  auto created = std::make_unique<CudaQueue>(*this, options.useGraphs);
  if (kiln_status status = created->open())
    return status;
  queue = std::move(created);
  return KILN_OK;
}

} // namespace kiln::runtime::cuda
