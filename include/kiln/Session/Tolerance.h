// How far each value of a result may lie from the expected one.
//
// Rounding errors follow the size of the terms behind a value, and not that of
// the value itself. The 0.001 in a row of products such as [2, -1, 0.001] is as
// far off as its neighbours, while the 2.7 in exp([1, 20, 88]) owes nothing to
// them. So each value gets a scale of its own, from how far it moves when the
// model's inputs are nudged: a sum that cancels moves as far as its terms do.

#pragma once

#include "kiln/Compiler/Compiler.h"
#include "kiln/Session/Tensor.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"

#include <optional>
#include <random>
#include <vector>

namespace kiln::tools {

/// Gives copies of a model's inputs in which each float is a little larger or
/// smaller, anew at each call.
class Nudger {
public:
  // NOLINTNEXTLINE(bugprone-random-generator-seed): repeatable.
  explicit Nudger(llvm::ArrayRef<Tensor> inputs) : inputs(inputs) {}

  /// False for a model that takes only integers, such as token ids.
  bool hasEffect() const;
  llvm::Expected<std::vector<Tensor>> next();

private:
  llvm::ArrayRef<Tensor> inputs;
  std::mt19937 random;
};

/// 0 for two NaNs or equal infinities, and infinite for only one of either.
double getError(const Tensor &actual, const Tensor &expected, size_t index);

/// What the user asks for, in place of the defaults.
struct ToleranceOptions {
  std::optional<double> rtol, atol;
};

class Tolerance {
public:
  /// Allows no error.
  Tolerance() = default;
  /// For results of type `dtype`. It starts with no scales, at its narrowest.
  Tolerance(const Tensor &expected, kiln_dtype dtype,
            const ToleranceOptions &options = {},
            const CompileOptions &compile = {});

  /// Widens the scales by what became of `result` for nudged inputs. Values
  /// that never move get the scale that is usual in their tensor, unless they
  /// are too small to belong to it.
  void observe(const Tensor &result, const Tensor &nudged);

  /// Whether the value at `index`, which should be `expected`, may be off by
  /// `error`.
  bool allows(size_t index, double expected, double error) const;
  /// Whether it might after more observations.
  bool mayAllow(double expected, double error) const {
    return allowsAt(largest, expected, error);
  }

private:
  bool allowsAt(double scale, double expected, double error) const;

  double rtol = 0, atol = 0;
  /// No scale is above the first. Both are 0 where `atol` is given.
  double largest = 0, usual = 0;
  std::vector<double> scales;
};

} // namespace kiln::tools
