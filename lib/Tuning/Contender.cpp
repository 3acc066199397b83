// Runs builds of a model for their values and for their times.

#include "Contender.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>
#include <utility>

namespace kiln::tools {
using namespace llvm;

Expected<std::unique_ptr<Contender>>
Contender::compile(SessionOptions options, Tuner &tuner,
                   const Tuner::Plan &plan) {
  options.compile = tuner.getOptions(plan);
  Expected<Session> session = Session::open(options);
  if (!session)
    return session.takeError();
  std::unique_ptr<Contender> self(new Contender(std::move(*session)));
  const kiln_entry_info &entry = self->session.getInfo();
  for (size_t launch = 0; launch < entry.launch_count; ++launch) {
    self->stepOf.push_back(self->steps.size());
    StringRef name = entry.launches[launch].kernel;
    if (tuner.isAuxiliary(name) && launch + 1 < entry.launch_count)
      continue;
    std::optional<size_t> kernel = tuner.findKernel(name);
    self->steps.push_back({kernel, launch});
    self->lastResults.push_back(kernel ? tuner.getKernels()[*kernel].lastResult
                                       : TunedKernel::LastResult());
  }
  return self;
}

static Expected<Tensor> copyResult(Session &session,
                                   const kiln_launch_state &state,
                                   TunedKernel::LastResult last) {
  int64_t size = std::llround(state.result_bytes * last.shareOfBytes) /
                 kiln_dtype_size(last.type);
  Expected<Tensor> values =
      Tensor::allocate("a kernel's result", last.type, size);
  if (values)
    if (Error error = session.read(state.result, *values))
      return std::move(error);
  return values;
}

// A loop is judged by its last step, since its first often starts from zeros.
Expected<StepResults> Contender::captureResults() {
  StepResults results;
  Error error = Error::success();
  Expected<double> time = session.run([&](const LaunchEvent &event) {
    size_t step = stepOf[event.launch];
    if (!steps[step].kernel || steps[step].launch != event.launch || error)
      return;
    StepResult &result = results[step];
    ++result.calls;
    error = copyResult(session, event.state, lastResults[step])
                .moveInto(result.values);
  });
  if (Error any = joinErrors(std::move(error), time.takeError()))
    return std::move(any);
  return results;
}

/// A value that a ReLU has cut off moved further than shows. A few nudges may
/// all do that, so its movement counts as unknown.
static void forgetCutOff(const Tensor &values, Tensor &nudged) {
  if (!isFloat(values.dtype) || nudged.size() != values.size())
    return;
  for (size_t index : seq(values.size()))
    if (nudged.get(index) == 0 && values.get(index) != 0)
      nudged.set(index, NAN);
}

Expected<StepResults> Contender::findExpected(ArrayRef<Tensor> inputs) {
  Expected<StepResults> expected = captureResults();
  if (!expected)
    return expected;
  for (StepResult &result : make_second_range(*expected))
    result.tolerance = Tolerance(result.values, result.values.dtype);

  // Schedules differ far less than the tolerance, so a few nudges are enough.
  Nudger nudger(inputs);
  for (int runs = nudger.hasEffect() ? 3 : 1; runs > 0; --runs) {
    Expected<std::vector<Tensor>> nudgedInputs = nudger.next();
    if (!nudgedInputs)
      return nudgedInputs.takeError();
    // A model that refuses the nudged inputs shows no movement.
    StepResults nudged;
    if (!errorToBool(session.prepare(*nudgedInputs)))
      consumeError(captureResults().moveInto(nudged));
    for (auto &[step, result] : *expected) {
      auto found = nudged.find(step);
      StepResult &moved = found == nudged.end() ? result : found->second;
      forgetCutOff(result.values, moved.values);
      result.tolerance.observe(result.values, moved.values);
    }
  }
  if (Error error = session.prepare(inputs))
    return std::move(error);
  return expected;
}

static bool matches(const Tensor &actual, const StepResult &expected) {
  const Tensor &values = expected.values;
  auto isClose = [&](size_t index) {
    return expected.tolerance.allows(index, values.get(index),
                                     getError(actual, values, index));
  };
  return actual.storage->getBuffer() == values.storage->getBuffer() ||
         (actual.dims == values.dims && all_of(seq(values.size()), isClose));
}

Expected<std::vector<size_t>>
Contender::findWrongSteps(ArrayRef<size_t> checked,
                          const StepResults &expected) {
  std::map<size_t, int64_t> callsLeft;
  for (size_t step : checked)
    callsLeft[step] = expected.at(step).calls;
  std::vector<size_t> wrong;
  Error error = Error::success();
  Expected<double> time = session.run([&](const LaunchEvent &event) {
    size_t step = stepOf[event.launch];
    auto left = callsLeft.find(step);
    if (left == callsLeft.end() || steps[step].launch != event.launch ||
        --left->second != 0 || error)
      return;
    Expected<Tensor> values =
        copyResult(session, event.state, lastResults[step]);
    if (!values)
      error = values.takeError();
    else if (!matches(*values, expected.at(step)))
      wrong.push_back(step);
  });
  if (Error any = joinErrors(std::move(error), time.takeError()))
    return std::move(any);
  for (auto [step, left] : callsLeft)
    if (left != 0 && !is_contained(wrong, step))
      wrong.push_back(step);
  return wrong;
}

Error Contender::relocate(ArrayRef<Tensor> inputs) {
  if (Error error = session.reload())
    return error;
  if (Error error = session.prepare(inputs))
    return error;
  return session.run();
}

Expected<Lap> Contender::runLap() {
  Lap lap;
  auto runOnce = [&] {
    lap.assign(steps.size(), 0);
    return session
        .run([&](const LaunchEvent &event) {
          lap[stepOf[event.launch]] += event.seconds;
        })
        .moveInto(runSeconds);
  };
  // The other build's workers spin for a while, and its data fills the caches.
  // A long run would flush them at its start anyway.
  constexpr double longRunSeconds = 30e-3;
  auto settled =
      std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
  if (runSeconds > longRunSeconds)
    std::this_thread::sleep_until(settled);
  while (std::chrono::steady_clock::now() < settled)
    if (Error error = runOnce())
      return std::move(error);
  if (Error error = runOnce())
    return std::move(error);
  return lap;
}

Error Race::startHeat(Contender &incumbent, Contender &challenger,
                      ArrayRef<Tensor> inputs) {
  ++heats;
  if (Error error = incumbent.relocate(inputs))
    return error;
  return challenger.relocate(inputs);
}

Error Race::runPair(Contender &incumbent, Contender &challenger) {
  heatOf.push_back(heats - 1);
  if (Error error = incumbent.runLap().moveInto(before.emplace_back()))
    return error;
  return challenger.runLap().moveInto(after.emplace_back());
}

static std::vector<double> sumSteps(ArrayRef<Lap> laps,
                                    ArrayRef<size_t> steps) {
  std::vector<double> sums;
  for (const Lap &lap : laps)
    sums.push_back(sum_of(map_range(steps, [&](size_t i) { return lap[i]; })));
  return sums;
}

static double getQuantile(std::vector<double> values, double share) {
  sort(values);
  return values[static_cast<size_t>(share * values.size())];
}

double Race::getRatio(ArrayRef<size_t> steps) const {
  std::vector<double> old = sumSteps(before, steps);
  std::vector<double> changed = sumSteps(after, steps), ratios;
  // A coarse clock can show no time at all.
  if (is_contained(old, 0))
    return 1;
  for (auto [from, to] : zip_equal(old, changed))
    ratios.push_back(to / from);
  return std::max(getQuantile(ratios, 0.5),
                  getQuantile(changed, 0.25) / getQuantile(old, 0.25));
}

bool Race::isDecisive(ArrayRef<size_t> steps) const {
  std::vector<int> leads(heats);
  for (auto [heat, from, to] :
       zip_equal(heatOf, sumSteps(before, steps), sumSteps(after, steps)))
    leads[heat] += to < from ? 1 : -1;
  // A sign test, which equal builds pass about once in a hundred times.
  constexpr double deviations = 2.3;
  return *min_element(leads) > 0 &&
         sum_of(leads) >= deviations * std::sqrt(getPairs());
}

} // namespace kiln::tools
