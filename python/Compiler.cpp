// `kiln._compiler`: the compiler for Python. It is a module of its own so that
// only a process that compiles loads LLVM.

#include "Error.h"

#include "kiln/Compiler/Compiler.h"

#include "llvm/Support/Error.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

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

/// Returns the descriptor of an anonymous file that holds the artifact, and any
/// warnings.
std::pair<int, nb::list>
compileModel(const nb::bytes &name, const std::optional<nb::bytes> &onnx,
             const std::optional<std::string_view> &mlir,
             const std::map<std::string, Bytes> &weights, std::string target,
             decltype(CompileOptions::shapes) shapes, bool optimize,
             bool winograd, std::string precision, const nb::bytes &tuning) {
  ModelSource source{std::string(name.c_str(), name.size())};
  if (onnx)
    source.onnxBytes = llvm::StringRef(onnx->c_str(), onnx->size());
  source.mlirText = mlir;
  for (const auto &[key, bytes] : weights)
    source.weights[key] = {reinterpret_cast<const char *>(bytes.data()),
                           bytes.size()};
  CompileOptions options;
  options.target = std::move(target);
  options.shapes = std::move(shapes);
  options.optimize = optimize;
  options.winograd = winograd;
  options.precision = std::move(precision);
  options.tuning.assign(tuning.c_str(), tuning.size());
  std::set<std::string> warnings;
  options.warn = [&](const std::string &message) { warnings.insert(message); };

  llvm::Expected<int> fd = [&] {
    nb::gil_scoped_release release;
    return compileToMemoryFile(source, options);
  }();
  if (!fd)
    python::raiseError(llvm::toString(fd.takeError()).c_str());
  nb::list messages;
  for (const std::string &warning : warnings)
    messages.append(nb::bytes(warning.data(), warning.size()));
  return {*fd, messages};
}

} // namespace

NB_MODULE(_compiler, module) {
  module.def("compile", compileModel, nb::arg("name"), nb::arg("onnx").none(),
             nb::arg("mlir").none(), nb::arg("weights"), nb::kw_only(),
             nb::arg("target"), nb::arg("shapes"), nb::arg("optimize"),
             nb::arg("winograd"), nb::arg("precision"), nb::arg("tuning"));
}
