// Chooses the ranges of activations, and the layers that an error budget keeps
// at a higher precision. Both compile the model anew for this machine and run
// it. Layers are numbered after the float passes, alike for every target.

#include "Calibration.h"
#include "Compilation.h"
#include "Histogram.h"
#include "kiln/Compiler/Dtypes.h"
#include "kiln/Compiler/Errors.h"
#include "kiln/Graph/Quantization.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <unistd.h>

namespace kiln {

using llvm::Error;
using llvm::Expected;

//===----------------------------------------------------------------------===//
// Running
//===----------------------------------------------------------------------===//

static size_t countElements(const kiln_tensor &tensor) {
  return llvm::product_of(ArrayRef(tensor.dims, tensor.rank));
}

/// Integers keep only their low bits, which is enough to tell them apart.
static std::vector<float> readValues(const kiln_tensor &tensor) {
  constexpr uint64_t kExactBits = (1 << 24) - 1;
  std::vector<float> values(countElements(tensor));
  for (auto [index, value] : llvm::enumerate(values))
    value = static_cast<float>(
        isFloat(tensor.dtype)
            ? loadElement(tensor.dtype, tensor.data, index)
            : static_cast<double>(
                  loadBits(tensor.dtype, tensor.data, index).getZExtValue() &
                  kExactBits));
  return values;
}

using OutputVisitor = function_ref<void(const kiln_tensor &)>;

namespace {
/// The model under one plan, ready to run.
class Trial {
public:
  static Expected<Trial> compile(const ModelSource &source,
                                 const CompileOptions &options);
  kiln_status run(const CalibrationSample &sample, OutputVisitor visit);

private:
  const std::atomic<bool> *cancelled = nullptr;
  std::unique_ptr<kiln_model, void (*)(kiln_model *)> model{nullptr,
                                                            kiln_model_destroy};
  std::unique_ptr<kiln_context, void (*)(kiln_context *)> context{
      nullptr, kiln_context_destroy};
};
} // namespace

Expected<Trial> Trial::compile(const ModelSource &source,
                               const CompileOptions &options) {
  Expected<int> fd = compileToMemoryFile(source, options);
  if (!fd)
    return fd.takeError();
  Trial trial;
  trial.cancelled = options.cancelled;
  kiln_model *model = nullptr;
  kiln_context *context = nullptr;
  auto target = llvm::cantFail(options.getTargets().create(options.target));
  kiln_status status =
      kiln_model_load_fd_on(*fd, target->info.hostDevice.c_str(), &model);
  close(*fd);
  trial.model.reset(model);
  if (status == KILN_OK)
    status = kiln_context_create(model, nullptr, &context);
  trial.context.reset(context);
  if (status != KILN_OK)
    return errorIn(source.path,
                   Twine("cannot calibrate: ") + kiln_last_error());
  if (kiln_model_get_info(model)->entry_count != 1)
    return errorIn(source.path,
                   "calibration needs a model with one entry point");
  return trial;
}

kiln_status Trial::run(const CalibrationSample &sample, OutputVisitor visit) {
  auto poll = [](void *running) {
    auto &trial = *static_cast<Trial *>(running);
    if (trial.cancelled && *trial.cancelled)
      kiln_context_cancel(trial.context.get());
  };
  kiln_context_set_poll_hook(context.get(), poll, this);
  const kiln_entry_info &entry = *kiln_model_get_entry(model.get(), 0);
  kiln_status status = kiln_context_set_inputs(
      context.get(), 0, sample.inputs.data(), sample.inputs.size());
  std::vector<std::vector<uint64_t>> storage(entry.output_count);
  std::vector<kiln_buffer> buffers(entry.output_count);
  kiln_tensor output{};
  for (size_t i = 0; status == KILN_OK && i < entry.output_count; ++i) {
    if (!entry.outputs[i].data_dependent)
      status =
          kiln_context_get_output(context.get(), i, &output, &buffers[i].bytes);
    storage[i].resize(buffers[i].bytes / sizeof(uint64_t) + 1);
    buffers[i].data = storage[i].data();
  }
  if (status == KILN_OK)
    status = kiln_context_run(context.get(), buffers.data(), buffers.size());
  for (size_t i = 0; status == KILN_OK && i < entry.output_count; ++i) {
    status = kiln_context_get_output(context.get(), i, &output, nullptr);
    output.name = entry.outputs[i].name;
    if (!entry.outputs[i].data_dependent)
      output.data = buffers[i].data;
    if (status == KILN_OK)
      visit(output);
  }
  return status;
}

//===----------------------------------------------------------------------===//
// Planning
//===----------------------------------------------------------------------===//

namespace {
/// Raises the precision of one layer.
struct Promotion {
  size_t layer;
  Scheme scheme;
  /// The layer's error before and after.
  double from, to;
};

class Planner {
public:
  Planner(const ModelSource &source, const CompileOptions &options)
      : source(source), options(options), wanted(options.quantization),
        samples(wanted.calibration ? ArrayRef(*wanted.calibration)
                                   : ArrayRef<CalibrationSample>()) {}

  Error checkOptions() const;
  Error calibrate();
  Error meetBudget();

  QuantizationPlan plan;

private:
  CompileOptions getOptions(QuantizationPlan trial) const;
  Error run(Trial &trial, StringRef purpose, OutputVisitor visit) const;
  Expected<std::vector<QuantizedLayer>> study(QuantizationPlan trial) const;
  Expected<std::vector<Promotion>> rankPromotions();
  Expected<double> measure(QuantizationPlan trial) const;

  const ModelSource &source;
  const CompileOptions &options;
  const QuantizationOptions &wanted;
  ArrayRef<CalibrationSample> samples;
  /// Each output of the float model, for each sample.
  std::vector<std::vector<float>> reference;
};
} // namespace

Error Planner::checkOptions() const {
  auto refuse = [&](const Twine &why) { return errorIn(source.path, why); };
  if (!llvm::is_contained({"mse", "percentile", "minmax"}, wanted.method))
    return refuse("unknown calibration method '" + wanted.method +
                  "'; the methods are mse, percentile and minmax");
  if (wanted.maxError && !(*wanted.maxError >= 0))
    return refuse("the error budget must be a number, and not negative");
  if (wanted.calibration && samples.empty())
    return refuse("the calibration data is empty");
  for (const CalibrationSample &sample : samples)
    for (const kiln_tensor &input : sample.inputs) {
      std::vector<float> values = readValues(input);
      std::string name = llvm::formatv("calibration sample {0}: input '{1}'",
                                       sample.name, input.name);
      if (values.empty())
        return refuse(name + " is empty");
      if (!llvm::all_of(values, [](float x) { return std::isfinite(x); }))
        return refuse(name + " is not finite: it holds a NaN or an infinity");
    }
  return Error::success();
}

static bool canTryFp8(const TargetInfo &target) {
  return target.properties.multipliesFp8 && !target.hostDevice.empty();
}

CompileOptions Planner::getOptions(QuantizationPlan trial) const {
  CompileOptions changed = options;
  changed.target = "native";
  // No CPU has fp8, so that is tried on an emulator.
  if (parseScheme(wanted.scheme) == Scheme::Fp8 && !trial.observes)
    changed.target = options.getTargets().listNames(canTryFp8).front();
  changed.optimize = true;
  changed.emit = "kiln";
  changed.stopAfter.clear();
  changed.trial.reset();
  changed.progress = nullptr;
  changed.tuning = CompileOptions::kNoTuning;
  changed.useCache &= trial.observes;
  if (trial.observes)
    changed.precision.clear();
  changed.quantization = {};
  changed.quantization.scheme = wanted.scheme;
  changed.quantization.plan = std::move(trial);
  return changed;
}

/// Shows `visit` each output of each sample, in order.
Error Planner::run(Trial &trial, StringRef purpose, OutputVisitor visit) const {
  for (auto [index, sample] : llvm::enumerate(samples)) {
    options.reportProgress(llvm::formatv("{0}, sample {1} of {2}", purpose,
                                         index + 1, samples.size()));
    if (options.isCancelled())
      return errorIn(source.path, "the compile was cancelled");
    if (trial.run(sample, visit) != KILN_OK)
      return errorIn(source.path, "calibration sample " + sample.name + ": " +
                                      kiln_last_error());
  }
  return Error::success();
}

/// Two passes over the samples: for the extremes, and then for histograms.
Error Planner::calibrate() {
  if (samples.empty())
    return Error::success();
  options.reportProgress("calibrating: compiling the float model");
  Expected<Trial> trial = Trial::compile(source, getOptions({{}, {}, true}));
  if (!trial)
    return trial.takeError();
  std::map<size_t, Histogram> histograms;
  auto find = [&](StringRef name) -> Histogram * {
    size_t index = 0;
    return name.consume_front(kObservedPrefix) && llvm::to_integer(name, index)
               ? &histograms[index]
               : nullptr;
  };
  if (Error error =
          run(*trial, "calibrating: ranges", [&](const kiln_tensor &output) {
            if (Histogram *histogram = find(output.name))
              histogram->widen(readValues(output));
            else if (wanted.maxError)
              reference.push_back(readValues(output));
          }))
    return error;
  if (parseScheme(wanted.scheme) != Scheme::Int8) {
    if (!wanted.maxError && options.warn)
      options.warn(source.path + ": warning: " + wanted.scheme +
                   " uses calibration data only for an error budget");
    return Error::success();
  }
  if (Error error = run(*trial, "calibrating: histograms",
                        [&](const kiln_tensor &output) {
                          if (Histogram *histogram = find(output.name))
                            histogram->add(readValues(output));
                        }))
    return error;
  for (const Histogram &histogram : llvm::make_second_range(histograms)) {
    Histogram::Range range = wanted.method == "minmax" ? histogram.whole
                             : wanted.method == "percentile"
                                 ? histogram.getPercentiles()
                                 : histogram.minimizeError();
    llvm::append_values(plan.ranges, range.low, range.high,
                        static_cast<float>(histogram.getError(range)));
  }
  return Error::success();
}

/// The report that `trial` leads to, for which no code is needed.
Expected<std::vector<QuantizedLayer>>
Planner::study(QuantizationPlan trial) const {
  std::vector<QuantizedLayer> layers;
  CompileOptions changed = getOptions(std::move(trial));
  changed.quantization.report = [&](ArrayRef<QuantizedLayer> found) {
    layers = found;
  };
  if (Error error =
          Compilation::create(source, changed, changed.target)->optimizeGraph())
    return error;
  return layers;
}

/// The steps from the scheme over `w8` to floats, the greatest errors first.
Expected<std::vector<Promotion>> Planner::rankPromotions() {
  std::vector<QuantizedLayer> narrow, bytes;
  if (Error error = study(plan).moveInto(narrow))
    return error;
  StringRef w8 = getSchemeName(Scheme::W8);
  if (Error error = study({{narrow.size(), w8.str()}, {}}).moveInto(bytes))
    return error;
  plan.schemes.resize(narrow.size());
  std::vector<Promotion> steps;
  for (auto [index, layer, wider] : llvm::enumerate(narrow, bytes)) {
    if (parseScheme(layer.scheme) == Scheme::Float)
      continue;
    double error = std::hypot(layer.weightError, layer.inputError);
    double rest = std::min(error, wider.weightError);
    if (layer.scheme != w8)
      steps.push_back({index, Scheme::W8, error, rest});
    steps.push_back({index, Scheme::Float, rest, 0});
  }
  llvm::sort(steps, [](const Promotion &a, const Promotion &b) {
    return std::tie(a.from, a.scheme, a.layer) >
           std::tie(b.from, b.scheme, b.layer);
  });
  return steps;
}

/// The greatest error of any output over all samples: the relative norm of the
/// change for floats, and otherwise the share of elements that change.
Expected<double> Planner::measure(QuantizationPlan trial) const {
  struct Sums {
    double error = 0, total = 0;
    bool isNorm = false;
  };
  Expected<Trial> model = Trial::compile(source, getOptions(std::move(trial)));
  if (!model)
    return model.takeError();
  std::vector<Sums> outputs(reference.size() / samples.size());
  size_t position = 0;
  if (Error error = run(
          *model, "meeting the error budget", [&](const kiln_tensor &output) {
            Sums &sums = outputs[position % outputs.size()];
            ArrayRef<float> expected = reference[position++];
            sums.isNorm = isFloat(output.dtype);
            if (countElements(output) != expected.size())
              sums.error = INFINITY;
            for (auto [x, y] : llvm::zip(readValues(output), expected)) {
              if (!std::isfinite(y))
                continue;
              double change = double{x} - y;
              sums.error += sums.isNorm ? change * change : x != y;
              sums.total += sums.isNorm ? double{y} * y : 1;
            }
          }))
    return error;
  double worst = 0;
  for (const Sums &sums : outputs) {
    double share = sums.error == 0 ? 0 : sums.error / sums.total;
    worst = std::isnan(share)
                ? INFINITY
                : std::max(worst, sums.isNorm ? std::sqrt(share) : share);
  }
  return worst;
}

/// Bisects for the fewest promotions that meet the budget. Without samples, the
/// layers' errors are taken to be independent, so that their squares add up.
Error Planner::meetBudget() {
  if (!wanted.maxError)
    return Error::success();
  options.reportProgress("meeting the error budget");
  std::vector<Promotion> steps;
  if (Error error = rankPromotions().moveInto(steps))
    return error;
  auto promote = [&](size_t count) {
    QuantizationPlan promoted = plan;
    for (const Promotion &step : ArrayRef(steps).take_front(count))
      promoted.schemes[step.layer] = getSchemeName(step.scheme);
    return promoted;
  };
  auto estimate = [&](size_t count) {
    double squares = 0;
    for (const Promotion &step : ArrayRef(steps).drop_front(count))
      squares += step.from * step.from - step.to * step.to;
    return std::sqrt(squares);
  };
  // The budget is often met as it is, so that is tried first.
  size_t enough = steps.size();
  for (size_t fewest = 0, count = 0; fewest < enough;
       count = std::midpoint(fewest, enough)) {
    Expected<double> error =
        samples.empty() ? estimate(count) : measure(promote(count));
    if (!error)
      return error.takeError();
    if (*error <= *wanted.maxError)
      enough = count;
    else
      fewest = count + 1;
  }
  plan = promote(enough);
  return Error::success();
}

Expected<CompileOptions> planQuantization(const ModelSource &source,
                                          const CompileOptions &options) {
  // An unknown scheme is for the compile to refuse.
  if (options.quantization.plan || !parseScheme(options.quantization.scheme))
    return options;
  Planner planner(source, options);
  if (Error error = planner.checkOptions())
    return error;
  if (Error error = planner.calibrate())
    return error;
  if (Error error = planner.meetBudget())
    return error;
  CompileOptions planned = options;
  planned.quantization.plan = std::move(planner.plan);
  return planned;
}

} // namespace kiln
