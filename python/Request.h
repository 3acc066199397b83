// A model and the options of its compile, as Python gives them.

#pragma once

#include "Error.h"

#include "kiln/Compiler/Compiler.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <set>

namespace kiln::python {

using Bytes =
    nanobind::ndarray<const uint8_t, nanobind::ndim<1>, nanobind::c_contig>;
/// A tensor's name, the code of its element type, and its elements.
using Array = std::tuple<std::string, int,
                         nanobind::ndarray<nanobind::ro, nanobind::c_contig>>;

/// Points into `array`.
kiln_tensor getView(const Array &array);

/// Lets another thread stop a compile or a run.
struct Cancellation {
  std::atomic<bool> isRequested = false;
};

/// Reads the dict of `Options.request`, which must outlive it.
class Request {
public:
  Request(const nanobind::dict &given, const Cancellation &cancellation);
  Request(const Request &) = delete;

  /// Calls `work` without the GIL, and raises its error.
  template <typename Work>
  static auto run(Work work) {
    auto result = [&] {
      nanobind::gil_scoped_release release;
      return work();
    }();
    if (!result)
      raiseError(llvm::toString(result.takeError()).c_str());
    return std::move(*result);
  }

  nanobind::list listWarnings() const;

  ModelSource source;
  CompileOptions options;

private:
  std::optional<std::vector<std::vector<Array>>> samples;
  std::set<std::string> warnings;
};

/// Names and paths may be any bytes.
inline nanobind::bytes toBytes(llvm::StringRef text) {
  return nanobind::bytes(text.data(), text.size());
}

} // namespace kiln::python
