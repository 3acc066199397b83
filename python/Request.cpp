// Converts Python's description of a compile, without copying the model.

#include "Request.h"

namespace kiln::python {
namespace nb = nanobind;

kiln_tensor getView(const Array &array) {
  const auto &[name, code, elements] = array;
  return {name.c_str(), static_cast<kiln_dtype>(code), elements.ndim(),
          elements.shape_ptr(), elements.data()};
}

static llvm::StringRef viewBytes(nb::handle given) {
  auto bytes = nb::cast<nb::bytes>(given);
  return {bytes.c_str(), bytes.size()};
}

/// From a name, any contents as ONNX or as MLIR, and the weights of the latter.
template <typename Source>
static Source readContents(nb::handle given) {
  Source source{viewBytes(given[0]).str()};
  if (!given[1].is_none())
    source.onnxBytes = viewBytes(given[1]);
  if (!given[2].is_none())
    source.mlirText = nb::cast<std::string_view>(given[2]);
  for (auto [key, value] : nb::cast<nb::dict>(given[3])) {
    auto bytes = nb::cast<Bytes>(value, /*convert=*/false);
    source.weights[nb::cast<std::string>(key)] = {
        reinterpret_cast<const char *>(bytes.data()), bytes.size()};
  }
  return source;
}

Request::Request(const nb::dict &given, const Cancellation &cancellation)
    : source(readContents<ModelSource>(given["source"])) {
  auto read = [&]<typename T>(const char *key, T &field) {
    field = nb::cast<T>(given[key]);
  };
  for (auto [name, contents] : nb::cast<nb::dict>(given["operators"]))
    source.operators[nb::cast<std::string>(name)] =
        readContents<OperatorSource>(contents);
  read("target", options.target);
  std::vector<std::string> plugins;
  for (nb::handle path : given["target_plugins"])
    plugins.push_back(viewBytes(path).str());
  if (llvm::Error error = loadTargets(plugins).moveInto(options.targets))
    raiseError(llvm::toString(std::move(error)).c_str());
  read("shapes", options.shapes);
  read("optimize", options.optimize);
  read("winograd", options.winograd);
  read("precision", options.precision);
  options.tuning = viewBytes(given["tuning"]);
  options.warn = [this](const std::string &text) { warnings.insert(text); };
  options.cancelled = &cancellation.isRequested;

  QuantizationOptions &quantization = options.quantization;
  read("quantize", quantization.scheme);
  read("calibration_method", quantization.method);
  read("max_error", quantization.maxError);
  read("calibration", samples);
  if (!samples)
    return;
  auto &views = quantization.calibration.emplace();
  for (const std::vector<Array> &sample : *samples) {
    views.push_back({std::to_string(views.size()), {}});
    for (const Array &input : sample)
      views.back().inputs.push_back(getView(input));
  }
}

nb::list Request::listWarnings() const {
  nb::list messages;
  for (const std::string &warning : warnings)
    messages.append(toBytes(warning));
  return messages;
}

} // namespace kiln::python
