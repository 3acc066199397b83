// Finds the scale of each value's rounding errors.

#include "kiln/Session/Tolerance.h"

#include "llvm/ADT/STLExtras.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace kiln::tools {
using namespace llvm;

constexpr double infinity = std::numeric_limits<double>::infinity();

/// Relative. It is wide enough to move a bf16, and most 8-bit activations.
constexpr double nudge = 1.0 / 64;
/// For normal values, this many times the lower quartile of their magnitudes is
/// about the largest in a million. Outliers do not change it.
constexpr double quartilesToUsual = 16;
/// From a sum's movement to its scale: from one standard deviation of normal
/// values to about their largest.
constexpr double movementToScale = 4;
/// Where most values move further than this, relative to themselves, it is
/// because most of them cancel, as in the edges of a smooth image.
constexpr double maxGain = 16 * nudge;
/// Rounded weights also disturb what the inputs hardly move. So only a value
/// that moves this many times less than usual is held to its own scale.
constexpr double clearlySmaller = 32;
/// The least of N sums that cancel is about 1 / N of the usual one. A value
/// that is this many times smaller again is no such sum.
constexpr double rarelySmaller = 256;
/// Functions that saturate, such as GELU and sigmoid, round as values near 1 do
/// however small their result. This share of the tolerance allows for that.
constexpr double saturationShare = 0.01;

/// A lone float is more often a setting, such as a loop's bound, than data.
/// No nudge would move a float of one byte.
static bool isNudged(const Tensor &input) {
  return isFloat(input.dtype) && input.size() > 1 &&
         kiln_dtype_size(input.dtype) > 1;
}

bool Nudger::hasEffect() const { return any_of(inputs, isNudged); }

Expected<std::vector<Tensor>> Nudger::next() {
  std::vector<Tensor> copies;
  for (const Tensor &input : inputs) {
    Expected<Tensor> copy = Tensor::copy(input.getView());
    if (!copy)
      return copy.takeError();
    if (isNudged(input))
      for (size_t index = 0, size = input.size(); index < size; ++index)
        copy->set(index,
                  input.get(index) * (random() & 1 ? 1 + nudge : 1 - nudge));
    copies.push_back(std::move(*copy));
  }
  return copies;
}

double getError(const Tensor &actual, const Tensor &expected, size_t index) {
  double a = actual.get(index), b = expected.get(index);
  // A double cannot tell large integers apart.
  if (!isFloat(actual.dtype) && a == b)
    return actual.format(index) == expected.format(index) ? 0 : 1;
  if (a == b || (std::isnan(a) && std::isnan(b)))
    return 0;
  return std::isfinite(a) && std::isfinite(b) ? std::abs(a - b) : infinity;
}

static double getDefaultRtol(kiln_dtype dtype, const CompileOptions &options) {
  StringRef precision = options.precision;
  if (dtype == KILN_BF16 || precision == "bf16" ||
      !options.quantization.scheme.empty())
    return 5e-2;
  if (!precision.empty())
    return 2e-2;
  return dtype == KILN_F16 ? 1e-2 : 1e-4;
}

/// Those of `get(0)` to `get(size - 1)` that are finite and not 0.
static std::vector<double>
getMagnitudes(size_t size, llvm::function_ref<double(size_t)> get) {
  std::vector<double> magnitudes;
  for (size_t index = 0; index < size; ++index)
    if (double value = std::abs(get(index)); value > 0 && value < infinity)
      magnitudes.push_back(value);
  return magnitudes;
}

/// Rounds its position down. `values` is not empty, and is reordered.
static double getQuantile(std::vector<double> &values, double share) {
  auto at =
      values.begin() + static_cast<ptrdiff_t>(share * (values.size() - 1));
  std::ranges::nth_element(values, at);
  return *at;
}

Tolerance::Tolerance(const Tensor &expected, kiln_dtype dtype,
                     const ToleranceOptions &options,
                     const CompileOptions &compile) {
  if (!isFloat(dtype))
    return;
  rtol = options.rtol.value_or(getDefaultRtol(dtype, compile));
  if (options.atol) {
    atol = *options.atol;
    return;
  }
  std::vector<double> magnitudes = getMagnitudes(
      expected.size(), [&](size_t index) { return expected.get(index); });
  if (magnitudes.empty())
    return;
  largest = *max_element(magnitudes);
  atol = saturationShare * rtol * std::min(largest, 1.0);
  if (magnitudes.size() > 1)
    usual = std::min(largest, quartilesToUsual * getQuantile(magnitudes, 0.25));
}

void Tolerance::observe(const Tensor &result, const Tensor &nudged) {
  size_t size = result.size();
  std::vector<double> movements(size);
  if (nudged.size() == size)
    for (auto [index, movement] : enumerate(movements))
      movement = getError(nudged, result, index);
  // A model may damp a nudge, so movements count relative to the median one.
  std::vector<double> gains = getMagnitudes(
      size, [&](size_t index) { return movements[index] / result.get(index); });
  double gain =
      gains.empty() ? maxGain : std::min(getQuantile(gains, 0.5), maxGain);

  scales.resize(size);
  for (auto [scale, movement] : zip_equal(scales, movements)) {
    double measured = movementToScale * movement / gain;
    if (!std::isfinite(measured))
      measured = usual;
    else if (measured * clearlySmaller >= usual)
      measured = std::max(measured, usual);
    scale = std::max(scale, measured);
  }
}

bool Tolerance::allows(size_t index, double expected, double error) const {
  if (scales.empty() || scales[index] != 0)
    return allowsAt(scales.empty() ? 0 : scales[index], expected, error);
  double plausible = rarelySmaller * scales.size() * std::abs(expected);
  return allowsAt(expected == 0 ? usual : std::min(usual, plausible), expected,
                  error);
}

bool Tolerance::allowsAt(double scale, double expected, double error) const {
  double allowed = std::max(atol, rtol * std::min(scale, largest)) +
                   rtol * std::abs(expected);
  return error == 0 || (error < infinity && error <= allowed);
}

} // namespace kiln::tools
