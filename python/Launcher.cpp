// Runs a kernel on the caller's own memory. kiln/_jit/module.py describes the
// model around such a kernel.

#include "Launcher.h"
#include "Error.h"
#include "OpenMP.h"
#include "Signals.h"

#include "kiln/Emulator/Counters.h"
#include "kiln/Runtime/Device.h"
#include "kiln/Runtime/Saving.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <vector>

namespace kiln::python {
namespace {

class Launcher {
public:
  /// The number of a check that failed, and what it found.
  using Fault = std::pair<int64_t, int64_t>;
  /// In place of that number: a tensor that is written overlaps another.
  static constexpr int64_t kOverlap = -1;
  /// An address, and a number of elements.
  using Span = std::pair<uintptr_t, int64_t>;

  /// For buffers on a GPU: the stream, if that has any, and the address there
  /// of a zeroed status.
  using Resident = std::pair<std::optional<uintptr_t>, uintptr_t>;

  /// `order` lists the buffers that are only read, and then those that are
  /// written.
  Launcher(const nanobind::capsule &handle, std::vector<size_t> order,
           int threads, OpenMP *openMP, bool isResident)
      : model(static_cast<kiln_model *>(handle.data())),
        info(*kiln_model_get_entry(model, 0)), order(std::move(order)),
        threads(threads), openMP(openMP),
        flags(isResident ? KILN_DEVICE_TENSORS | KILN_NO_GRAPHS : 0) {}
  Launcher(const Launcher &) = delete;

  std::optional<Fault> launch(const std::vector<Span> &spans,
                              const std::vector<int64_t> &numbers,
                              std::optional<Resident> resident) {
    size_t written = info.output_count - 1, read = order.size() - written;
    std::vector<kiln_tensor> inputs(info.input_count);
    std::vector<kiln_buffer> buffers(order.size() + 1);
    std::vector<int64_t> sizes;
    sizes.reserve(written + numbers.size() + inputs.size());
    for (size_t i = 0; i < order.size(); ++i) {
      const auto &[address, length] = spans.at(order[i]);
      kiln_dtype dtype =
          i < read ? info.inputs[i].dtype : info.outputs[i - read].dtype;
      buffers[i] = {reinterpret_cast<void *>(address),
                    length * kiln_dtype_size(dtype)};
      if (i < read)
        inputs[i] = {nullptr, dtype, 1, &length, buffers[i].data};
      else if (std::any_of(buffers.data(), &buffers[i], [&](kiln_buffer other) {
                 return overlap(other, buffers[i]);
               }))
        return Fault{kOverlap, 0};
      else
        sizes.push_back(length);
    }
    // The other inputs are empty, and have these as their further sizes.
    sizes.insert(sizes.end(), numbers.begin(), numbers.end());
    auto dims = sizes.begin();
    for (size_t i = read; i < inputs.size(); dims += info.inputs[i++].rank) {
      dims = sizes.insert(dims, 0);
      inputs[i] = {nullptr, info.inputs[i].dtype, info.inputs[i].rank, &*dims,
                   nullptr};
    }
    std::array<int64_t, 2> status{};
    buffers.back() = {status.data(), sizeof(status)};

    Handle context = borrowContext();
    if (resident) {
      if (const auto &stream = resident->first)
        check(kiln_context_set_stream(context.get(),
                                      reinterpret_cast<void *>(*stream)));
      buffers.back().data = reinterpret_cast<void *>(resident->second);
    }
    check(kiln_context_set_inputs(context.get(), 0, inputs.data(),
                                  inputs.size()));
    emulator::LineCounters counted;
    emulator::countLinesInto(runtime::getQueue(*context), &counted);
    runInterruptibly([&] {
      return kiln_context_run(context.get(), &buffers[read], written + 1);
    });
    traffic = std::move(counted);
    idle.push_back(std::move(context));
    return status[0] == 0 ? std::nullopt
                          : std::optional(Fault{status[0], status[1]});
  }

  /// What the emulator has counted on each line in the latest launch.
  nanobind::dict getTraffic() const {
    nanobind::dict lines;
    for (const auto &[line, counts] : traffic)
      lines[nanobind::bytes(line.data(), line.size())] = nanobind::make_tuple(
          counts.globalRequests, counts.uncoalescedRequests,
          counts.sharedRequests, counts.bankConflicts);
    return lines;
  }

private:
  using Handle = std::unique_ptr<kiln_context, void (*)(kiln_context *)>;

  static bool overlap(kiln_buffer a, kiln_buffer b) {
    auto first = reinterpret_cast<uintptr_t>(a.data);
    auto second = reinterpret_cast<uintptr_t>(b.data);
    return std::max(first, second) <
           std::min(first + a.bytes, second + b.bytes);
  }

  /// Each caller has its own. The GIL guards the idle ones.
  Handle borrowContext() {
    if (!idle.empty()) {
      Handle context = std::move(idle.back());
      idle.pop_back();
      return context;
    }
    kiln_context_options options{sizeof(options), threads, flags};
    kiln_context *created = nullptr;
    check(kiln_context_create(model, &options, &created));
    Handle context(created, kiln_context_destroy);
    runtime::updateOutputsInPlace(*created);
    watchSignals(created);
    if (openMP)
      check(kiln_context_set_parallel_loop(created, OpenMP::loop, openMP));
    return context;
  }

  kiln_model *model;
  const kiln_entry_info &info;
  std::vector<size_t> order;
  int threads;
  OpenMP *openMP;
  uint64_t flags;
  std::vector<Handle> idle;
  emulator::LineCounters traffic;
};

} // namespace

void defineLauncher(nanobind::module_ &module) {
  nanobind::class_<Launcher>(module, "Launcher")
      .def(nanobind::init<const nanobind::capsule &, std::vector<size_t>, int,
                          OpenMP *, bool>(),
           nanobind::arg(), nanobind::arg(), nanobind::arg(),
           nanobind::arg().none(), nanobind::arg(),
           nanobind::keep_alive<1, 5>())
      .def("launch", &Launcher::launch, nanobind::arg(), nanobind::arg(),
           nanobind::arg().none())
      .def("traffic", &Launcher::getTraffic);
}

} // namespace kiln::python
