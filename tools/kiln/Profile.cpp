// Times a model's launches, and measures the machine's roofline with kernels
// that Kiln compiles for the purpose.

#include "Profile.h"

#include "Json.h"
#include "Tensor.h"

#include "kiln/Compiler/Files.h"
#include "kiln/Target/CpuTarget.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>
#include <cstring>
#include <utility>

using namespace llvm;

namespace kiln::cli {
namespace {

//===----------------------------------------------------------------------===//
// The roofline
//===----------------------------------------------------------------------===//

/// A row of a probe's input is a page: 16 by 64 floats.
constexpr int64_t rowElements = 1024;
constexpr int64_t rowBytes = rowElements * sizeof(float);
constexpr int64_t multiplyAddsPerElement = 1536;

/// One probe only reads, and one writes as much as it reads. Which of the two
/// moves more bytes depends on the level of the cache.
constexpr StringLiteral memoryProbes = R"(
!rows = tensor<?x16x64xf32>
func.func @read(%x: !rows) -> tensor<?x1x64xf32> {
  %y = kiln.reduce sum %x axes [1] : (!rows) -> tensor<?x1x64xf32>
  return %y : tensor<?x1x64xf32>
}
func.func @write(%x: !rows) -> !rows {
  %y = kiln.relu %x : !rows
  return %y : !rows
}
)";

/// Independent chains of multiply-adds, as many as the registers hold.
std::string writeComputeProbe(const CpuTarget &target) {
  int64_t chains = target.vectorRegisters - 4;
  std::string text;
  raw_string_ostream os(text);
  // More than one vector at a time would not fit the registers.
  os << formatv("#schedule = #kiln.schedule<map, tile = [1, {0}], "
                "task = [1, {1}]>",
                target.vectorBytes / sizeof(float), rowElements)
     << R"(
#same = affine_map<(i, j, k) -> (i, j, k)>
func.func @compute(%x: !rows) -> !rows {
  %y = linalg.generic {indexing_maps = [#same],
                       iterator_types = ["parallel", "parallel", "parallel"]}
      outs(%x : !rows) attrs = {kiln.schedule = #schedule} {
  ^bb0(%v0: f32):
)";
  for (int64_t i : seq<int64_t>(1, chains))
    os << formatv("%v{0} = arith.addf %v{1}, %v0 : f32\n", i, i - 1);
  int64_t end = chains + multiplyAddsPerElement;
  for (int64_t i : seq(chains, end))
    os << formatv(target.hasFma ? "%v{0} = math.fma %v0, %v0, %v{1} : f32\n"
                                : "%p{0} = arith.mulf %v{1}, %v0 : f32\n"
                                  "%v{0} = arith.addf %p{0}, %v0 : f32\n",
                  i, i - chains);
  for (int64_t i : seq(end, end + chains - 1))
    os << formatv("%v{0} = arith.addf %v{1}, %v{2} : f32\n", i, i - 1,
                  i - chains);
  os << formatv("linalg.yield %v{0} : f32\n", end + chains - 2)
     << "} -> !rows\nreturn %y : !rows\n}\n";
  return text;
}

/// The fastest launch of a probe on `rows` rows. Other work on the machine can
/// only slow one down, so the fastest is the nearest to its limit.
Expected<LaunchEvent> runProbe(Session &probe, int64_t rows, double seconds) {
  Expected<Tensor> input = Tensor::allocate(probe.getInfo().inputs[0].name,
                                            KILN_F32, {rows, 16, 64});
  if (!input)
    return input.takeError();
  // About 0.75. Untouched pages would all be the same one.
  std::memset(input->data(), 0x3f, input->bytes());
  if (Error error = probe.prepare(*input))
    return std::move(error);
  constexpr int minRuns = 4;
  LaunchEvent fastest{0, 0, INFINITY, {}};
  for (int runs = 0; runs < minRuns || seconds > 0; ++runs) {
    Expected<double> time = probe.run([&](const LaunchEvent &event) {
      if (event.seconds < fastest.seconds)
        fastest = event;
    });
    if (!time)
      return time.takeError();
    seconds -= *time;
  }
  return fastest;
}

/// The powers of two up to `largest`, and the size of the model's weights.
std::map<int64_t, double> listWorkingSets(int64_t largest, int64_t weights) {
  constexpr int64_t smallest = 32 << 10, limit = 256 << 20;
  // Less than this for each thread would only measure the start of a launch.
  constexpr int64_t enough = 1 << 20;
  std::map<int64_t, double> sets{{std::clamp(weights, smallest, limit), 0}};
  for (int64_t bytes = smallest; bytes <= std::clamp(largest, enough, limit);
       bytes *= 2)
    sets[bytes] = 0;
  return sets;
}

Expected<Roofline> measureRoofline(int threads, int64_t largestWorkingSet,
                                   int64_t weightBytes) {
  Options options;
  options.model = "the roofline's probes";
  options.threads = threads;
  options.compile.tuning = CompileOptions::kNoTuning;
  std::string text = memoryProbes.str() +
                     writeComputeProbe(cantFail(lookupCpuTarget("native")));
  options.entry = "compute";
  Expected<Session> probes =
      Session::open(options, {.path = options.model, .mlirText = text});
  if (!probes)
    return probes.takeError();

  constexpr double computeSeconds = 0.4, memorySeconds = 0.01;
  int64_t rows = 16 * threads;
  Expected<LaunchEvent> peak = runProbe(*probes, rows, computeSeconds);
  if (!peak)
    return peak.takeError();
  Roofline roofline{
      2.0 * multiplyAddsPerElement * rowElements * rows / peak->seconds,
      listWorkingSets(std::max(largestWorkingSet, weightBytes), weightBytes)};

  for (auto [name, bytesPerRow] : {std::pair("read", rowBytes * 17 / 16),
                                   std::pair("write", 2 * rowBytes)}) {
    if (Error error = probes->selectEntry(name))
      return std::move(error);
    // What holds a large set holds a smaller one too.
    double best = 0;
    for (auto &[bytes, bandwidth] : reverse(roofline.bandwidths)) {
      rows = bytes / bytesPerRow;
      Expected<LaunchEvent> event = runProbe(*probes, rows, memorySeconds);
      if (!event)
        return event.takeError();
      best = std::max(best, rows * bytesPerRow / event->seconds);
      bandwidth = std::max(bandwidth, best);
    }
  }
  return roofline;
}

//===----------------------------------------------------------------------===//
// The model
//===----------------------------------------------------------------------===//

int64_t getBytes(const kiln_launch_state &state) {
  return state.weight_bytes + state.input_bytes + state.result_bytes;
}

/// Fills in the runs of `profile`, and returns the median seconds that each
/// launch takes in a run.
Expected<std::vector<double>> timeLaunches(Session &session, Profile &profile) {
  constexpr double warmUpSeconds = 0.1, totalSeconds = 1;
  constexpr size_t minRuns = 5, maxRuns = 1000;
  std::vector<LaunchEvent> events;
  auto runOnce = [&] {
    events.clear();
    return session.run(
        [&](const LaunchEvent &event) { events.push_back(event); });
  };
  for (double spent = 0; spent < warmUpSeconds;) {
    Expected<double> time = runOnce();
    if (!time)
      return time.takeError();
    spent += *time;
  }

  std::vector<std::vector<double>> samples(session.getInfo().launch_count);
  std::vector<double> times;
  double keptSeconds = INFINITY;
  for (double spent = 0; times.size() < minRuns ||
                         (spent < totalSeconds && times.size() < maxRuns);) {
    Expected<double> time = runOnce();
    if (!time)
      return time.takeError();
    spent += times.emplace_back(*time);
    for (std::vector<double> &sample : samples)
      sample.push_back(0);
    for (const LaunchEvent &event : events)
      samples[event.launch].back() += event.seconds;
    profile.runSeconds = takeMedian(times);
    if (std::abs(*time - profile.runSeconds) <
        std::abs(keptSeconds - profile.runSeconds)) {
      keptSeconds = *time;
      std::swap(events, profile.typicalRun);
    }
  }
  profile.runs = times.size();
  std::vector<double> medians;
  medians.reserve(samples.size());
  for (std::vector<double> &sample : samples)
    medians.push_back(takeMedian(sample));
  return medians;
}

/// The weights that a run reads. Those of a loop count once.
int64_t countWeightBytes(const Session &session, ArrayRef<LaunchEvent> run) {
  std::vector<int64_t> bytes(session.getInfo().launch_count);
  for (const LaunchEvent &event : run)
    bytes[event.launch] = event.state.weight_bytes;
  return std::min<int64_t>(
      sum_of(bytes), kiln_model_get_info(&session.getModel())->weight_bytes);
}

/// A kernel's data may all be in the smallest cache that holds it, left there
/// by the kernel before. But since it last read its weights, all those in
/// `weightsBetween` have gone through the caches.
Usage getUsage(const kiln_launch_state &state, const Roofline &roofline,
               int64_t weightsBetween) {
  Usage usage;
  usage.calls = 1;
  usage.flops = state.flops;
  usage.nominalFlops = state.nominal_flops;
  usage.bytes = getBytes(state);
  usage.computeSeconds = usage.flops / roofline.flopsPerSecond;
  usage.memorySeconds =
      std::max(usage.bytes / roofline.getBytesPerSecond(getBytes(state)),
               state.weight_bytes / roofline.getBytesPerSecond(weightsBetween));
  usage.leastSeconds = std::max(usage.computeSeconds, usage.memorySeconds);
  return usage;
}

void groupByKernel(ArrayRef<Usage> launches, Profile &profile) {
  MapVector<StringRef, KernelProfile> kernels;
  for (auto [index, usage] : enumerate(launches)) {
    if (usage.calls == 0)
      continue;
    const kiln_launch_info &info = profile.entry->launches[index];
    KernelProfile &kernel = kernels[info.kernel];
    kernel.launches.push_back({&info, usage});
    kernel.usage += usage;
    profile.total += usage;
  }
  for (auto &[name, kernel] : kernels)
    profile.kernels.push_back(std::move(kernel));
  sort(profile.kernels, [](const auto &lhs, const auto &rhs) {
    return lhs.usage.seconds > rhs.usage.seconds;
  });
}

Expected<Profile> measure(Session &session, const Options &options) {
  Profile profile;
  profile.model = options.model;
  profile.entry = &session.getInfo();
  profile.threads = session.getThreads();
  Expected<std::vector<double>> seconds = timeLaunches(session, profile);
  if (!seconds)
    return seconds.takeError();

  int64_t largest = 0, weights = countWeightBytes(session, profile.typicalRun);
  for (const LaunchEvent &event : profile.typicalRun)
    largest = std::max(largest, getBytes(event.state));
  if (Error error = measureRoofline(profile.threads, largest, weights)
                        .moveInto(profile.roofline))
    return std::move(error);

  std::vector<Usage> launches(seconds->size());
  for (const LaunchEvent &event : profile.typicalRun) {
    Usage &usage = launches[event.launch];
    // After its first step, a loop may find its weights where it left them.
    usage += getUsage(event.state, profile.roofline, usage.calls ? 0 : weights);
    usage.seconds = (*seconds)[event.launch];
  }
  groupByKernel(launches, profile);
  return profile;
}

} // namespace

double Roofline::getBytesPerSecond(int64_t workingSet) const {
  auto above = bandwidths.upper_bound(workingSet);
  return (above == bandwidths.begin() ? above : std::prev(above))->second;
}

Usage &Usage::operator+=(const Usage &other) {
  calls += other.calls;
  for (double Usage::*sum :
       {&Usage::seconds, &Usage::flops, &Usage::nominalFlops, &Usage::bytes,
        &Usage::computeSeconds, &Usage::memorySeconds, &Usage::leastSeconds})
    this->*sum += other.*sum;
  return *this;
}

Error profile(Session &session, const Options &options) {
  if (session.getDevice() == "emulator")
    return profileOnEmulator(session, options);
  Expected<Profile> result = measure(session, options);
  if (!result)
    return result.takeError();
  auto write = [&](StringRef path, decltype(printPage) print) -> Error {
    if (path.empty())
      return Error::success();
    return writeFileAtomically(path, [&](raw_ostream &os) {
      print(*result, os);
      return Error::success();
    });
  };
  if (Error error = write(options.html, printPage))
    return error;
  if (Error error = write(options.trace, printTrace))
    return error;
  if (options.json)
    printJson(getJson(*result));
  else
    printTable(*result, outs());
  return Error::success();
}

} // namespace kiln::cli
