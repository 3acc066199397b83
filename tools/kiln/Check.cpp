// Compares a model's outputs with those of -O0 or of a file, and searches for
// the first node that differs by compiling ever longer parts of the model.

#include "Check.h"
#include "Json.h"
#include "Tensor.h"
#include "TensorFiles.h"
#include "Text.h"
#include "Tolerance.h"

#include "kiln/Compiler/Compiler.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/Format.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/raw_ostream.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

using namespace llvm;

namespace kiln::cli {
namespace {

using Tensors = std::vector<Tensor>;
constexpr double infinity = std::numeric_limits<double>::infinity();

const Tensor *findTensor(ArrayRef<Tensor> tensors, StringRef name) {
  const Tensor *found =
      find_if(tensors, [&](const Tensor &each) { return each.name == name; });
  return found == tensors.end() ? nullptr : found;
}

//===----------------------------------------------------------------------===//
// Comparing two tensors
//===----------------------------------------------------------------------===//

struct Comparison {
  std::string tensor;
  bool matches;
  double largestError;
  /// What was found, to follow the tensor's name.
  std::string text;
  /// Whether a wider tolerance, as nudged runs may give, could make it match.
  bool isOpen = false;
};

std::string formatPosition(size_t index, ArrayRef<int64_t> dims) {
  SmallVector<size_t> position;
  for (int64_t dim : reverse(dims)) {
    position.insert(position.begin(), index % dim);
    index /= dim;
  }
  return formatv("[{0}]", make_range(position.begin(), position.end()));
}

Comparison compare(const Tensor &actual, const Tensor &expected,
                   const Tolerance &tolerance) {
  if (actual.dims != expected.dims ||
      isFloat(actual.dtype) != isFloat(expected.dtype))
    return {actual.name, false, infinity,
            describe(actual) + " should be " + describe(expected)};
  bool isOpen = true;
  size_t wrong = 0, worst = 0;
  double largest = 0, largestWrong = 0;
  for (size_t index = 0, size = actual.size(); index < size; ++index) {
    double error = getError(actual, expected, index);
    largest = std::max(largest, error);
    if (tolerance.allows(index, expected.get(index), error))
      continue;
    isOpen &= tolerance.mayAllow(expected.get(index), error);
    ++wrong;
    if (error > largestWrong) {
      largestWrong = error;
      worst = index;
    }
  }
  std::string text;
  raw_string_ostream os(text);
  os << describe(actual);
  if (wrong)
    os << " differs in " << wrong << " of " << actual.size() << " values; at "
       << formatPosition(worst, actual.dims) << " it is "
       << actual.format(worst) << ", not " << expected.format(worst)
       << format(" (off by %.3g)", largestWrong);
  else
    os << format(" matches (off by at most %.3g)", largest);
  return {actual.name, !wrong, largest, text, wrong && isOpen};
}

Expected<Tensors> runOn(Session &session, ArrayRef<Tensor> inputs) {
  if (Error error = session.prepare(inputs))
    return std::move(error);
  if (Error error = session.run())
    return std::move(error);
  return session.takeOutputs();
}

//===----------------------------------------------------------------------===//
// Finding the node
//===----------------------------------------------------------------------===//

struct Culprit {
  std::string node;
  Comparison comparison;
};

class Checker {
public:
  Checker(Session &session, const Options &options)
      : session(session), options(options) {}

  Error run();

private:
  /// The options that compile the model again, or a part of it.
  Options vary(bool optimize, std::optional<Probe> probe) const {
    Options changed = options;
    changed.compile.optimize = optimize;
    changed.compile.probe = std::move(probe);
    // The reference is the model as it was written, on this machine's CPU.
    if (!optimize) {
      changed.compile.precision.clear();
      changed.compile.quantization = {};
      if (session.getDevice() != "cpu") {
        changed.compile.target = "native";
        changed.device = "cpu";
      }
    }
    return changed;
  }

  Expected<Tensors> runPlain(std::optional<Probe> probe) const {
    Options changed = vary(/*optimize=*/false, std::move(probe));
    Expected<Session> plain = Session::open(changed);
    if (!plain)
      return plain.takeError();
    return runOn(*plain, session.getInputs());
  }

  /// Compares those `results` of `model` that `reference` has.
  Expected<std::vector<Comparison>>
  compareAll(Session &model, ArrayRef<Tensor> results,
             ArrayRef<Tensor> reference) const;

  Probe getProbe(size_t output, std::optional<size_t> last = {}) const {
    return {session.getInfo().name, output, last};
  }

  /// A tensor that differs when the model is cut after tensor `last`.
  Expected<std::optional<Comparison>>
  findDifference(size_t output, size_t last, ArrayRef<Tensor> reference) const {
    Options changed = vary(options.compile.optimize, getProbe(output, last));
    Expected<Session> part = Session::open(changed);
    if (!part)
      return part.takeError();
    Expected<Tensors> crossing = runOn(*part, session.getInputs());
    if (!crossing)
      return crossing.takeError();
    auto comparisons = compareAll(*part, *crossing, reference);
    if (!comparisons)
      return comparisons.takeError();
    for (const Comparison &found : reverse(*comparisons))
      if (!found.matches)
        return found;
    return std::nullopt;
  }

  /// Looks for the shortest part of the model that shows a difference. It tries
  /// short ones first: they compile fastest, and a difference may fade later.
  Expected<std::optional<Culprit>> search(size_t output,
                                          ArrayRef<NodeTensor> tensors,
                                          ArrayRef<Tensor> reference) const {
    SmallVector<size_t> cuts;
    for (auto [index, names] : enumerate(tensors))
      if (findTensor(reference, names.tensor))
        cuts.push_back(index);
    std::optional<Culprit> culprit;
    // The cuts before `low` agree, and the one at `high` does not.
    for (size_t low = 0, high = cuts.size(); low < high;) {
      size_t at = culprit ? (low + high) / 2 : std::min(2 * low, high - 1);
      auto found = findDifference(output, cuts[at], reference);
      if (!found)
        return found.takeError();
      if (const std::optional<Comparison> &difference = *found) {
        culprit = {tensors[cuts[at]].node, *difference};
        high = at;
      } else {
        low = at + 1;
      }
    }
    return culprit;
  }

  /// Says, as the end of the error message, why `output` differs.
  Expected<std::string> explain(size_t output, ArrayRef<Tensor> reference);
  Expected<Tensors> getReference(ArrayRef<Tensor> outputs) const;
  void print(ArrayRef<Comparison> comparisons) const;

  Session &session;
  const Options &options;
  std::optional<Culprit> culprit;
};

Expected<std::vector<Comparison>>
Checker::compareAll(Session &model, ArrayRef<Tensor> results,
                    ArrayRef<Tensor> reference) const {
  Nudger nudger(session.getInputs());
  // A sum can stay almost still under one nudge by chance, but not under many.
  int maxRuns = nudger.hasEffect() ? 16 : 1;
  std::vector<Tensors> nudgedRuns;
  auto runNudged = [&]() -> Error {
    Expected<Tensors> inputs = nudger.next();
    if (!inputs)
      return inputs.takeError();
    // A model that refuses the nudged inputs shows no movement.
    nudgedRuns.push_back(
        expectedToOptional(runOn(model, *inputs)).value_or(Tensors()));
    return Error::success();
  };

  std::vector<Comparison> comparisons;
  for (const Tensor &actual : results) {
    const Tensor *expected = findTensor(reference, actual.name);
    if (!expected)
      continue;
    Tolerance tolerance(*expected, actual.dtype, options);
    Comparison found = compare(actual, *expected, tolerance);
    // Even a lost case gets one nudge, to tell its wrong values from the rest.
    found.isOpen = !found.matches && actual.dims == expected->dims;
    for (int run = 0; run < maxRuns && found.isOpen; ++run) {
      if (run == std::ssize(nudgedRuns))
        if (Error error = runNudged())
          return std::move(error);
      const Tensor *nudged = findTensor(nudgedRuns[run], actual.name);
      tolerance.observe(actual, nudged ? *nudged : actual);
      found = compare(actual, *expected, tolerance);
    }
    comparisons.push_back(std::move(found));
  }
  return comparisons;
}

Expected<std::string> Checker::explain(size_t output,
                                       ArrayRef<Tensor> reference) {
  if (options.modelIsArtifact())
    return "check the model's source to find the node";
  CompileOptions probing = options.compile;
  probing.probe = getProbe(output);
  Expected<std::vector<NodeTensor>> tensors =
      listTensors(options.getSource(), probing);
  if (!tensors)
    return tensors.takeError();
  if (tensors->empty())
    return "no node computes it";

  ArrayRef declared(session.getInfo().outputs, session.getInfo().output_count);
  auto isGivenIntermediate = [&](const NodeTensor &names) {
    return findTensor(reference, names.tensor) &&
           none_of(declared,
                   [&](const auto &info) { return info.name == names.tensor; });
  };
  bool usesFile = any_of(*tensors, isGivenIntermediate);
  // -O0 fuses nothing, so one run can show all its tensors as they always are.
  Expected<Tensors> plain = usesFile ? Tensors() : runPlain(getProbe(output));
  if (!plain)
    return plain.takeError();
  auto found =
      search(output, *tensors, usesFile ? reference : ArrayRef(*plain));
  if (!found)
    return found.takeError();
  culprit = std::move(*found);
  if (!culprit && (usesFile || options.expect.empty()))
    return "no part of the model differs on its own";
  if (!culprit)
    return "every node agrees with -O0, so add intermediate tensors to " +
           options.expect + " to find the first that differs";
  return formatv("the first node that differs from {0} is '{1}'\n  {2} {3}",
                 usesFile ? options.expect : "-O0", culprit->node,
                 culprit->comparison.tensor, culprit->comparison.text)
      .str();
}

Expected<Tensors> Checker::getReference(ArrayRef<Tensor> outputs) const {
  if (options.expect.empty())
    return runPlain(std::nullopt);
  Expected<Tensors> tensors = readTensorFile(options.expect);
  if (!tensors)
    return errorIn(options.expect, tensors.takeError());
  if (outputs.size() == 1 && tensors->size() == 1 &&
      tensors->front().name.empty())
    tensors->front().name = outputs.front().name;
  for (const Tensor &output : outputs)
    if (!findTensor(*tensors, output.name))
      return errorIn(options.expect,
                     "there is no array for output '" + output.name + "'");
  for (Tensor &expected : *tensors)
    if (const Tensor *output = findTensor(outputs, expected.name))
      expected.adoptType(output->dtype);
  return tensors;
}

void Checker::print(ArrayRef<Comparison> comparisons) const {
  if (!options.json) {
    for (const Comparison &comparison : comparisons)
      outs() << getPrintable(comparison.tensor) << " " << comparison.text
             << "\n";
    outs().flush();
    return;
  }
  auto toJson = [](const Comparison &comparison) -> json::Value {
    return json::Object{{"name", jsonText(comparison.tensor)},
                        {"matches", comparison.matches},
                        {"largest_error", jsonNumber(comparison.largestError)}};
  };
  printJson(json::Object{
      {"outputs", json::Array(map_range(comparisons, toJson))},
      {"first_node", culprit ? jsonText(culprit->node) : nullptr}});
}

Error Checker::run() {
  if (Error error = session.run())
    return error;
  Expected<Tensors> outputs = session.takeOutputs();
  if (!outputs)
    return outputs.takeError();
  Expected<Tensors> reference = getReference(*outputs);
  if (!reference)
    return reference.takeError();

  std::vector<Comparison> comparisons;
  if (Error error =
          compareAll(session, *outputs, *reference).moveInto(comparisons))
    return error;
  auto wrong =
      find_if(comparisons, [](const auto &each) { return !each.matches; });
  if (wrong == comparisons.end()) {
    print(comparisons);
    return Error::success();
  }
  Expected<std::string> reason =
      explain(wrong - comparisons.begin(), *reference);
  print(comparisons);
  return errorIn(options.model,
                 "output '" + wrong->tensor + "' does not match " +
                     (options.expect.empty() ? "-O0" : options.expect) + "; " +
                     (reason ? *reason
                             : "the search for the node failed:\n" +
                                   toString(reason.takeError())));
}

} // namespace

Error check(Session &session, const Options &options) {
  return Checker(session, options).run();
}

} // namespace kiln::cli
