// The ways to choose a range, and the error that each leads to.

#include "Histogram.h"

#include "llvm/ADT/STLExtras.h"

#include <tuple>

namespace kiln {

/// The relative error of clipping to `range` and rounding to 8 bits.
double Histogram::getError(Range range) const {
  double step = (double{range.high} - range.low) / UINT8_MAX;
  double error = 0, total = 0;
  for (int bin = 0; bin < kBins; ++bin) {
    double x = getEdge(bin + 0.5), count = static_cast<double>(counts[bin]);
    double clipped = x - std::clamp<double>(x, range.low, range.high);
    error += count * (clipped * clipped + std::min(step * step / 12, x * x));
    total += count * x * x;
  }
  return total == 0 ? 0 : std::sqrt(error / total);
}

Histogram::Range Histogram::getPercentiles() const {
  constexpr int64_t kValuesPerOutlier = 10'000;
  int64_t outliers = llvm::sum_of(counts) / kValuesPerOutlier;
  int first = 0, last = kBins - 1;
  for (int64_t seen = counts[first]; seen <= outliers && first < last;)
    seen += counts[++first];
  for (int64_t seen = counts[last]; seen <= outliers && first < last;)
    seen += counts[--last];
  return {std::min(static_cast<float>(getEdge(first)), 0.0F),
          std::max(static_cast<float>(getEdge(last + 1)), 0.0F)};
}

/// Moves each end in turn, in steps of a few per cent.
Histogram::Range Histogram::minimizeError() const {
  constexpr int kSteps = 100;
  constexpr float kShrink = 0.96F;
  Range best = whole;
  double least = getError(best);
  for (float Range::*end : {&Range::high, &Range::low, &Range::high}) {
    Range next = best;
    next.*end = whole.*end;
    for (int i = 0; i < kSteps && next.*end != 0; ++i, next.*end *= kShrink)
      if (double error = getError(next); error < least)
        std::tie(best, least) = std::tie(next, error);
  }
  return best;
}

} // namespace kiln
