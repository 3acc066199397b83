// Runs a check, a profile, a count of costs or a search for Python, which gets
// each report in all the forms that the command can print.

#include "Tools.h"
#include "Request.h"

#include "kiln/Check/Check.h"
#include "kiln/Compiler/Costs.h"
#include "kiln/Profile/EmulatorProfile.h"
#include "kiln/Profile/Profile.h"
#include "kiln/Session/Text.h"
#include "kiln/Tuning/Tune.h"

#include "llvm/Support/FormatVariadic.h"

namespace kiln::python {
namespace {
namespace nb = nanobind;
using namespace tools;
using llvm::Expected;

using Arrays = std::optional<std::vector<Array>>;
/// The texts of a report, by the name of their form.
using Texts = std::map<std::string, std::string>;

Expected<std::vector<Tensor>> copyArrays(llvm::ArrayRef<Array> arrays) {
  std::vector<Tensor> tensors;
  for (const Array &array : arrays)
    if (llvm::Error error =
            Tensor::copy(getView(array)).moveInto(tensors.emplace_back()))
      return error;
  return tensors;
}

/// A request whose dict also says how to run the model.
class RunRequest {
public:
  RunRequest(const nb::dict &given, const Cancellation &cancellation)
      : request(given, cancellation),
        inputs(nb::cast<Arrays>(given["inputs"])) {
    options.source = request.source;
    options.compile = request.options;
    options.compile.seed = nb::cast<std::optional<uint64_t>>(given["seed"]);
    options.isArtifact = nb::cast<bool>(given["is_artifact"]);
    if (!given["artifact"].is_none()) {
      auto bytes = nb::cast<nb::bytes>(given["artifact"]);
      options.artifactBytes.emplace(bytes.c_str(), bytes.size());
    }
    options.entry = nb::cast<std::string>(given["entry"]);
    options.device = nb::cast<std::string>(given["device"]);
    for (nb::handle path : given["drivers"])
      if (kiln_driver_load(nb::cast<nb::bytes>(path).c_str()) != KILN_OK)
        raiseError(kiln_last_error());
    options.threads = nb::cast<int>(given["threads"]);
    options.readInputs = [this](const kiln_entry_info &entry) {
      return readInputs(entry);
    };
  }

  /// Has a compile choose its schedules for the sizes of the inputs.
  RunRequest &takeInputsAsTypical() {
    for (size_t position = 0; inputs && position < inputs->size(); ++position) {
      kiln_tensor view = getView((*inputs)[position]);
      options.compile
          .exampleShapes[*view.name ? view.name
                                    : "#" + std::to_string(position)]
          .assign(view.dims, view.dims + view.rank);
    }
    return *this;
  }

  /// Replies as `compile` does, but with no artifact.
  nb::tuple
  reply(llvm::function_ref<Expected<Texts>(const SessionOptions &)> work) {
    nb::dict forms;
    for (const auto &[form, text] : Request::run([&] { return work(options); }))
      forms[form.c_str()] = toBytes(text);
    return nb::make_tuple(nb::none(), request.listWarnings(), forms);
  }

private:
  /// Those with no name are given by position.
  Expected<std::vector<Tensor>> readInputs(const kiln_entry_info &entry) const {
    if (!inputs)
      return makeRandomInputs(entry, options);
    Expected<std::vector<Tensor>> tensors = copyArrays(*inputs);
    if (!tensors)
      return errorIn(options.source.path, tensors.takeError());
    for (auto [position, tensor] : llvm::enumerate(*tensors)) {
      if (!tensor.name.empty())
        continue;
      if (position >= entry.input_count)
        return errorIn(options.source.path,
                       llvm::formatv("got {0} inputs, but the model takes {1}",
                                     tensors->size(), entry.input_count));
      tensor.name = entry.inputs[position].name;
    }
    return tensors;
  }

  Request request;
  Arrays inputs;
  SessionOptions options;
};

template <typename Report>
Expected<Texts> printForms(Expected<Report> report) {
  if (!report)
    return report.takeError();
  Texts forms;
  using Stream = llvm::raw_string_ostream;
  Stream(forms["json"]) << llvm::json::Value(report->getJson());
  Stream text(forms["text"]);
  report->print(text);
  if constexpr (std::is_same_v<Report, CheckReport>) {
    printMessage(text, report->mismatch);
  } else if constexpr (std::is_same_v<Report, Profile>) {
    Stream page(forms["html"]), trace(forms["trace"]);
    report->printPage(page);
    report->printTrace(trace);
  }
  return forms;
}

/// `expected` holds a `Reference`'s members.
nb::tuple checkModel(
    const nb::dict &given,
    const std::optional<std::tuple<std::string, std::vector<Array>, bool>>
        &expected,
    std::optional<double> rtol, std::optional<double> atol,
    const Cancellation &cancellation) {
  return RunRequest(given, cancellation)
      .reply([&](const SessionOptions &options) -> Expected<Texts> {
        std::optional<Reference> reference;
        if (expected) {
          const auto &[name, arrays, canBeExtended] = *expected;
          reference = {name, {}, canBeExtended};
          if (llvm::Error error =
                  copyArrays(arrays).moveInto(reference->tensors))
            return errorIn(name, std::move(error));
        }
        return printForms(
            tools::check(options, std::move(reference), {rtol, atol}));
      });
}

nb::tuple profileModel(const nb::dict &given,
                       const Cancellation &cancellation) {
  return RunRequest(given, cancellation)
      .takeInputsAsTypical()
      .reply([](const SessionOptions &options) -> Expected<Texts> {
        Expected<Session> session = Session::open(options);
        if (!session)
          return session.takeError();
        if (llvm::Error error = session->prepare(options))
          return error;
        return session->getTraits().isEmulated
                   ? printForms(profileOnEmulator(*session))
                   : printForms(profile(*session));
      });
}

nb::tuple countCosts(const nb::dict &given, const Cancellation &cancellation) {
  return RunRequest(given, cancellation)
      .reply([](const SessionOptions &options) -> Expected<Texts> {
        Expected<llvm::json::Object> costs =
            listCosts(options.source, options.compile, options.entry);
        if (!costs)
          return costs.takeError();
        return Texts{{"json", llvm::formatv("{0}", llvm::json::Value(
                                                       std::move(*costs)))}};
      });
}

nb::tuple tuneModel(const nb::dict &given, double budget,
                    const Cancellation &cancellation) {
  return RunRequest(given, cancellation)
      .takeInputsAsTypical()
      .reply([&](const SessionOptions &options) {
        return printForms(tune(options, {budget, /*progress=*/nullptr}));
      });
}

} // namespace

void defineTools(nb::module_ &module) {
  module.def("check", checkModel, nb::arg(), nb::arg().none(), nb::arg().none(),
             nb::arg().none(), nb::arg());
  module.def("profile", profileModel);
  module.def("estimate", countCosts);
  module.def("tune", tuneModel);
}

} // namespace kiln::python
