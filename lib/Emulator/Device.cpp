// The emulator as a driver of the runtime: it loads recompiled kernels, and
// spreads each launch's blocks over the host's threads.

#include "Block.h"
#include "kiln/Runtime/Cancellation.h"
#include "kiln/Runtime/Driver.h"
#include "kiln/Runtime/ThreadPool.h"

#include <atomic>

#include <cstring>
#include <deque>
#include <utility>

using namespace kiln::runtime;

namespace kiln::emulator {
namespace {

/// What one of the host's threads keeps.
struct Worker {
  Block block;
  kiln_status status = KILN_OK;
  /// Of the lowest block that had a fault here.
  std::string report;
  int64_t faultyBlock = INT64_MAX;
};

/// A thread's scratch memory, as the pool sees it.
struct alignas(64) WorkerSlot {
  /// The pool zeroes this before a thread's first task.
  uint64_t hasStarted = 0;
  Worker *worker = nullptr;
};

struct Run {
  Grid grid;
  /// Blocks below this still run, so the same fault is reported every time.
  std::atomic<int64_t> faultyBlock = INT64_MAX;
};

void runBlock(void *const *buffers, const int64_t *, void *scratch,
              int64_t task) {
  Run &run = *static_cast<Run *>(buffers[0]);
  auto &[hasStarted, worker] = *static_cast<WorkerSlot *>(scratch);
  if (!std::exchange(hasStarted, 1))
    worker->status = worker->block.prepare(run.grid);
  if (worker->status != KILN_OK || task > run.faultyBlock)
    return;
  std::string report = worker->block.run(task);
  if (report.empty())
    return;
  worker->report = std::move(report);
  worker->faultyBlock = task;
  for (int64_t lowest = run.faultyBlock;
       task < lowest && !run.faultyBlock.compare_exchange_weak(lowest, task);)
    ;
}

/// "kernel 'a' (node 'b'): ".
std::string describe(const KernelCall &call) {
  constexpr size_t maxNodes = 4;
  const std::vector<std::string> &nodes = call.launch.nodes;
  std::string text = concat("kernel '", call.kernel.name, "'");
  for (size_t i = 0; i < std::min(nodes.size(), maxNodes); ++i)
    text += concat(i != 0              ? ", '"
                   : nodes.size() == 1 ? " (node '"
                                       : " (nodes '",
                   nodes[i], "'");
  if (nodes.size() > maxNodes)
    text += concat(" and ", nodes.size() - maxNodes, " more");
  return text + (nodes.empty() ? ": " : "): ");
}

void bindParameters(Grid &grid) {
  const KernelCall &call = grid.call;
  auto addPointer = [&](const void *pointer, uint64_t bytes) {
    grid.parameters.push_back(reinterpret_cast<uint64_t>(pointer));
    grid.regions.push_back({grid.parameters.back(), bytes});
  };
  for (size_t i = 0; i < call.buffers.size(); ++i)
    addPointer(call.buffers[i], call.bufferBytes[i]);
  for (size_t i = 0; i < call.kernel.bufferBytes.size(); ++i)
    grid.regions[i].elementBytes =
        std::max<int64_t>(call.kernel.bufferBytes[i].factor, 1);
  grid.parameters.insert(grid.parameters.end(), call.sizes.begin(),
                         call.sizes.end());
  grid.regions.resize(grid.parameters.size());
  addPointer(call.scratch, call.scratchBytes);
  // A tensor map is opaque, so no load may read it.
  for (const TensorMap &map : call.tensorMaps)
    addPointer(&map, 0);
}

class EmulatorQueue final : public HostQueue {
public:
  EmulatorQueue(const std::deque<Program> &programs, int threads)
      : programs(programs), pool(threads), workers(threads) {
    for (Worker &worker : workers)
      slots.push_back({0, &worker});
  }

  kiln_status launch(const KernelCall &call) override {
    const Program &program = programs[call.launch.kernel];
    if (!program.unknown.empty())
      return fail(KILN_UNSUPPORTED, describe(call),
                  "the emulator does not know the instruction '",
                  program.unknown, "'");
    if (call.bufferBytes.size() != call.buffers.size())
      return fail(KILN_UNSUPPORTED, describe(call),
                  "the emulator needs the size of each buffer");
    Run run{{.program = program, .call = call, .isCounted = counters || lines}};
    bindParameters(run.grid);
    if (run.grid.parameters.size() != program.image.parameterCount)
      return fail(KILN_BAD_ARTIFACT, describe(call), "it takes ",
                  program.image.parameterCount, " parameters, but is given ",
                  run.grid.parameters.size());

    for (Worker &worker : workers) {
      worker.block.counters = {};
      worker.block.traffic.lines.clear();
      worker.status = KILN_OK;
      worker.faultyBlock = INT64_MAX;
    }
    bool isFromPython = program.lines.size() > 1;
    if (kiln_status status = isFromPython ? runInOrder(run) : runOnPool(run))
      return status;
    return finish(run);
  }

  Counters *counters = nullptr;
  LineCounters *lines = nullptr;

private:
  kiln_status runOnPool(Run &run) {
    void *argument = &run;
    return pool.run({runBlock, &argument, nullptr,
                     reinterpret_cast<char *>(slots.data()), sizeof(WorkerSlot),
                     run.grid.call.cancellation},
                    run.grid.call.tasks);
  }

  /// Also finds the races between blocks.
  kiln_status runInOrder(Run &run) {
    GlobalMemory global;
    if (kiln_status status = global.prepare(run.grid))
      return status;
    run.grid.global = &global;
    const KernelCall &call = run.grid.call;
    void *argument = &run;
    WorkerSlot slot{0, &workers.front()};
    for (int64_t task = 0;
         task < std::min<int64_t>(call.tasks, run.faultyBlock); ++task) {
      if (call.cancellation && call.cancellation->poll())
        return call.cancellation->getStatus();
      runBlock(&argument, nullptr, &slot, task);
    }
    return KILN_OK;
  }

  kiln_status finish(const Run &run) {
    for (const Worker &worker : workers) {
      if (worker.status != KILN_OK)
        return fail(worker.status, describe(run.grid.call),
                    "the emulator has no memory for its threads' stacks");
      if (worker.faultyBlock == run.faultyBlock && run.faultyBlock != INT64_MAX)
        return fail(KILN_DEVICE_ERROR, describe(run.grid.call), worker.report);
      if (counters)
        *counters += worker.block.counters;
      const std::vector<Counters> &traffic = worker.block.traffic.lines;
      for (size_t line = 0; line < traffic.size(); ++line) {
        if (counters)
          *counters += traffic[line];
        if (lines && line != 0)
          (*lines)[std::string(run.grid.program.lines[line])] += traffic[line];
      }
    }
    return KILN_OK;
  }

  const std::deque<Program> &programs;
  ThreadPool pool;
  std::deque<Worker> workers;
  std::vector<WorkerSlot> slots;
};

class EmulatorDevice final : public HostDevice {
public:
  EmulatorDevice() : HostDevice({.launchesGrids = true, .isEmulated = true}) {}

  kiln_status load(std::span<const char> code,
                   std::span<const KernelInfo> table) override {
    std::vector<void *> symbols;
    kiln_status status = loadKernels(code, table, symbols);
    for (void *symbol : symbols) {
      const auto *image = static_cast<const Image *>(symbol);
      Block::fillServices(*image->services);
      programs.emplace_back(*image);
    }
    return status;
  }

  kiln_status allocate(size_t bytes, const char *purpose,
                       Allocation &memory) override {
    if (kiln_status status = HostDevice::allocate(bytes, purpose, memory))
      return status;
    // A GPU's memory is not zeroed either. This is a NaN in every float type.
    std::memset(memory.get(), 0xff, bytes);
    return KILN_OK;
  }

  kiln_status createQueue(const QueueOptions &options,
                          std::unique_ptr<Queue> &queue) override {
    queue = std::make_unique<EmulatorQueue>(programs, options.threads);
    return KILN_OK;
  }

private:
  std::deque<Program> programs;
};

} // namespace

bool countInto(Queue &queue, Counters *counters) {
  auto *own = dynamic_cast<EmulatorQueue *>(&queue);
  if (own)
    own->counters = counters;
  return own;
}

bool countLinesInto(Queue &queue, LineCounters *counters) {
  auto *own = dynamic_cast<EmulatorQueue *>(&queue);
  if (own)
    own->lines = counters;
  return own;
}

static kiln_status openEmulator(int, std::unique_ptr<Device> &device) {
  device = std::make_unique<EmulatorDevice>();
  return KILN_OK;
}

constexpr Driver emulatorDriver = {.name = "emulator",
                                   .codeKind = emulatorCodeKind,
                                   .exampleTarget = "sm_80",
                                   .open = openEmulator};

/// Linking the library asks for this symbol, which nothing else refers to.
extern "C" const kiln_status kilnEmulatorRegistration =
    registerDriver(emulatorDriver);

} // namespace kiln::emulator
