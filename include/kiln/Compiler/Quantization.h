// The options of Kiln's own quantiser, and its report.

#pragma once

#include "kiln/Runtime/kiln.h"

#include "llvm/ADT/ArrayRef.h"

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace kiln {

/// One set of a model's inputs. What they point to must outlive the compile.
struct CalibrationSample {
  /// What messages call it.
  std::string name;
  std::vector<kiln_tensor> inputs;
};

struct QuantizedLayer {
  /// The first node that uses the weight.
  std::string name;
  /// "float" if it stays as it was.
  std::string scheme;
  int64_t weights, floatBytes, bytes;
  /// The norm of each change over that of the tensor. An input's is known only
  /// where calibration has fixed its range, and is otherwise 0.
  double weightError, inputError;
};

/// What calibration and the error budget decide.
struct QuantizationPlan {
  /// The values of `kiln.layer_schemes` and `kiln.ranges`; either may be empty.
  std::vector<std::string> schemes;
  std::vector<float> ranges;
  /// Gives the layers' inputs as further outputs, and quantises nothing.
  bool observes = false;
};

struct QuantizationOptions {
  /// "int8", "fp8", "w8", "w4", "ternary" or "binary"; empty for none.
  std::string scheme;
  std::optional<std::vector<CalibrationSample>> calibration;
  /// How ranges are chosen: "mse", "percentile" or "minmax".
  std::string method = "mse";
  /// The relative error that the outputs may have.
  std::optional<double> maxError;
  /// In place of the three above.
  std::optional<QuantizationPlan> plan;
  /// Is called once for each target, on the thread that compiles.
  std::function<void(llvm::ArrayRef<QuantizedLayer>)> report;
};

} // namespace kiln
