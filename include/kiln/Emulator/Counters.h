// What the emulator counts while it runs kernels.

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

namespace kiln::runtime {
class Queue;
} // namespace kiln::runtime

namespace kiln::emulator {

/// A request is one instruction of one warp.
struct Counters {
  Counters &operator+=(const Counters &other);

  int64_t blocks = 0;
  /// Outside the tensor cores, and in them. A multiply-add counts as two.
  int64_t scalarFlops = 0, tensorFlops = 0;

  /// In whole sectors of 32 bytes, as if there were no cache.
  int64_t globalReadBytes = 0, globalWriteBytes = 0;
  int64_t globalRequests = 0;
  /// Those that touch more sectors than their bytes would if side by side.
  int64_t uncoalescedRequests = 0;

  int64_t sharedRequests = 0;
  /// The extra passes through the banks that they take.
  int64_t bankConflicts = 0;

  /// Tensor-core instructions, of a warp and of a warpgroup.
  int64_t mmas = 0, wgmmas = 0;
  /// Those that started while their block had a cp.async or a TMA copy that
  /// nobody had yet waited for.
  int64_t multipliesDuringCopies = 0;
};

/// The name of each counter in JSON.
constexpr std::pair<const char *, int64_t Counters::*> counterFields[] = {
    {"blocks", &Counters::blocks},
    {"scalar_flops", &Counters::scalarFlops},
    {"tensor_flops", &Counters::tensorFlops},
    {"global_read_bytes", &Counters::globalReadBytes},
    {"global_write_bytes", &Counters::globalWriteBytes},
    {"global_requests", &Counters::globalRequests},
    {"uncoalesced_requests", &Counters::uncoalescedRequests},
    {"shared_requests", &Counters::sharedRequests},
    {"bank_conflicts", &Counters::bankConflicts},
    {"mmas", &Counters::mmas},
    {"wgmmas", &Counters::wgmmas},
    {"multiplies_during_copies", &Counters::multipliesDuringCopies}};

/// Each later launch on `queue` adds to `counters`, and is slower for it. Null
/// stops the counting. Returns false if the queue is not the emulator's.
bool countInto(runtime::Queue &queue, Counters *counters);

/// Only the counts of memory accesses, for each "file:line" of a kernel from
/// Python.
using LineCounters = std::map<std::string, Counters>;
bool countLinesInto(runtime::Queue &queue, LineCounters *counters);

} // namespace kiln::emulator
