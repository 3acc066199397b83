// `kiln._compiler`: the compiler for Python. It is a module of its own so that
// only a process that compiles loads LLVM.

#include "Builder.h"
#include "Commands.h"
#include "Error.h"

#include "kiln/Compiler/Compiler.h"
#include "kiln/Compiler/PassDriver.h"

#include "llvm/Support/Error.h"
#include "llvm/Support/ErrorHandling.h"
#include "llvm/Support/xxhash.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

namespace nb = nanobind;
using namespace kiln;

namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig>;

/// An input's name, the code of its element type, and its elements.
using Input = std::tuple<std::string, int, nb::ndarray<nb::ro, nb::c_contig>>;
using Samples = std::optional<std::vector<std::vector<Input>>>;
/// The scheme, the samples, the calibration method and the error budget.
using Quantization =
    std::tuple<std::string, Samples, std::string, std::optional<double>>;

std::tuple<uint64_t, uint64_t> hashBytes(const Bytes &bytes) {
  nb::gil_scoped_release release;
  auto [low, high] = llvm::xxh3_128bits({bytes.data(), bytes.size()});
  return {low, high};
}

/// Lets another thread stop a compile.
struct Cancellation {
  std::atomic<bool> isRequested = false;
};

/// The result points into `given`.
QuantizationOptions readQuantization(const Quantization &given) {
  QuantizationOptions options;
  std::tie(options.scheme, std::ignore, options.method, options.maxError) =
      given;
  const auto &samples = std::get<Samples>(given);
  if (!samples)
    return options;
  auto &views = options.calibration.emplace();
  for (const std::vector<Input> &sample : *samples) {
    views.push_back({std::to_string(views.size()), {}});
    for (const auto &[name, code, array] : sample)
      views.back().inputs.push_back(
          {name.c_str(), static_cast<kiln_dtype>(code), array.ndim(),
           array.shape_ptr(), array.data()});
  }
  return options;
}

using Weights = std::map<std::string, Bytes>;
/// A name, any contents as ONNX or as MLIR, and the weights of the latter.
using Contents = std::tuple<nb::bytes, std::optional<nb::bytes>,
                            std::optional<std::string_view>, Weights>;

/// The result points into `given`.
template <typename Source>
Source readContents(const nb::bytes &name, const std::optional<nb::bytes> &onnx,
                    std::optional<std::string_view> mlir,
                    const Weights &weights) {
  Source source{std::string(name.c_str(), name.size())};
  if (onnx)
    source.onnxBytes = llvm::StringRef(onnx->c_str(), onnx->size());
  source.mlirText = mlir;
  for (const auto &[key, bytes] : weights)
    source.weights[key] = {reinterpret_cast<const char *>(bytes.data()),
                           bytes.size()};
  return source;
}

/// Returns the descriptor of an anonymous file that holds the artifact, any
/// warnings, and the quantiser's report.
std::tuple<int, nb::list, nb::list> compileModel(
    const nb::bytes &name, const std::optional<nb::bytes> &onnx,
    const std::optional<std::string_view> &mlir, const Weights &weights,
    const std::map<std::string, Contents> &operators, std::string target,
    decltype(CompileOptions::shapes) shapes, bool optimize, bool winograd,
    std::string precision, const nb::bytes &tuning,
    const Quantization &quantization, const Cancellation &cancellation) {
  auto source = readContents<ModelSource>(name, onnx, mlir, weights);
  for (const auto &[key, contents] : operators)
    source.operators[key] = std::apply(readContents<OperatorSource>, contents);
  CompileOptions options;
  options.target = std::move(target);
  options.shapes = std::move(shapes);
  options.optimize = optimize;
  options.winograd = winograd;
  options.precision = std::move(precision);
  options.tuning.assign(tuning.c_str(), tuning.size());
  options.quantization = readQuantization(quantization);
  std::vector<QuantizedLayer> layers;
  options.quantization.report = [&](llvm::ArrayRef<QuantizedLayer> found) {
    layers = found;
  };
  std::set<std::string> warnings;
  options.warn = [&](const std::string &message) { warnings.insert(message); };
  options.cancelled = &cancellation.isRequested;

  llvm::Expected<int> fd = [&] {
    nb::gil_scoped_release release;
    return compileToMemoryFile(source, options);
  }();
  if (!fd)
    python::raiseError(llvm::toString(fd.takeError()).c_str());
  nb::list messages;
  for (const std::string &warning : warnings)
    messages.append(nb::bytes(warning.data(), warning.size()));
  nb::list report;
  for (const QuantizedLayer &layer : layers)
    report.append(
        nb::make_tuple(nb::bytes(layer.name.data(), layer.name.size()),
                       layer.scheme, layer.weights, layer.floatBytes,
                       layer.bytes, layer.weightError, layer.inputError));
  return {*fd, messages, report};
}

nb::list listFiles(const nb::bytes &path) {
  nb::list files;
  for (const std::string &file :
       listSourceFiles({std::string(path.c_str(), path.size())}))
    files.append(nb::bytes(file.data(), file.size()));
  return files;
}

template <int (*Main)(int, char **)>
int runTool(const std::vector<nb::bytes> &words) {
  std::vector<char *> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i)
    argv[i] = const_cast<char *>(words[i].c_str());
  int status = Main(static_cast<int>(words.size()), argv.data());
  llvm::outs().flush();
  return status;
}

} // namespace

NB_MODULE(_compiler, module) {
  python::defineBuilder(module);
  module.def("hash", hashBytes);
  module.def("abort_when_out_of_memory",
             llvm::install_out_of_memory_new_handler);
  nb::class_<Cancellation>(module, "Cancellation")
      .def(nb::init<>())
      .def("request", [](Cancellation &self) { self.isRequested = true; });
  module.def("run_kiln", runTool<cli::runCommand>);
  module.def("run_kiln_opt", runTool<runPassDriver>);
  module.def("list_source_files", listFiles);
  module.def("compile", compileModel, nb::arg("name"), nb::arg("onnx").none(),
             nb::arg("mlir").none(), nb::arg("weights"), nb::kw_only(),
             nb::arg("operators"), nb::arg("target"), nb::arg("shapes"),
             nb::arg("optimize"), nb::arg("winograd"), nb::arg("precision"),
             nb::arg("tuning"), nb::arg("quantization"),
             nb::arg("cancellation"));
}
