// Collects the values of one activation, and chooses the range that it is
// quantised to.

#pragma once

#include "llvm/ADT/ArrayRef.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace kiln {

/// The finite values of one activation. Zero is always a level, so it is left
/// out.
struct Histogram {
  struct Range {
    float low = 0, high = 0;
  };

  static constexpr int kBins = 4096;

  void widen(llvm::ArrayRef<float> values) {
    for (float value : values)
      if (std::isfinite(value))
        whole = {std::min(whole.low, value), std::max(whole.high, value)};
  }
  void add(llvm::ArrayRef<float> values) {
    double density = 1 / getWidth(), low = whole.low;
    for (float value : values)
      if (value != 0 && value >= whole.low && value <= whole.high)
        ++counts[std::min(static_cast<int>((value - low) * density),
                          kBins - 1)];
  }
  double getWidth() const { return (double{whole.high} - whole.low) / kBins; }
  double getEdge(double bin) const { return whole.low + bin * getWidth(); }

  double getError(Range range) const;
  Range getPercentiles() const;
  Range minimizeError() const;

  Range whole;
  std::array<int64_t, kBins> counts{};
};

} // namespace kiln
