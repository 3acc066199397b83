// Greedy choice, and sampling with a temperature, top-k and top-p.

#include "Sampler.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace kiln::runtime {

/// The greatest of `values`, or NaN if one of them is. Each of its independent
/// chains becomes a vector lane.
static float findMaximum(std::span<const float> values) {
  constexpr size_t lanes = 16;
  std::array<float, lanes> maxima = {};
  std::array<int32_t, lanes> nans = {};
  maxima.fill(-INFINITY);
  auto visit = [&](size_t lane, float value) {
    maxima[lane] = std::max(maxima[lane], value);
    nans[lane] |= std::isnan(value) ? -1 : 0;
  };
  for (; values.size() >= lanes; values = values.subspan(lanes))
    for (size_t lane = 0; lane < lanes; ++lane)
      visit(lane, values[lane]);
  for (float value : values)
    visit(0, value);
  return std::ranges::min(nans) != 0 ? NAN : std::ranges::max(maxima);
}

std::optional<size_t> findLikeliest(std::span<const float> logits) {
  // Only the best run is searched for a position, which no vector can do.
  constexpr size_t runLength = 2048;
  std::span<const float> best;
  float greatest = -INFINITY;
  for (size_t start = 0; start < logits.size(); start += runLength) {
    auto run =
        logits.subspan(start, std::min(runLength, logits.size() - start));
    float maximum = findMaximum(run);
    if (std::isnan(maximum))
      return std::nullopt;
    if (maximum > greatest) {
      best = run;
      greatest = maximum;
    }
  }
  if (!std::isfinite(greatest))
    return std::nullopt;
  return &*std::ranges::find(best, greatest) - logits.data();
}

double getLogProbability(std::span<const float> logits, size_t likeliest,
                         size_t token) {
  double total = 0;
  for (float logit : logits)
    total += std::exp(logit - logits[likeliest]);
  return double{logits[token]} - logits[likeliest] - std::log(total);
}

/// SplitMix64, whose numbers are unrelated even for neighbouring seeds.
static double drawUniform(uint64_t &state) {
  uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return static_cast<double>((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

double Sampler::getTotalWeight() const {
  double total = 0;
  for (const Candidate &candidate : candidates)
    total += candidate.weight;
  return total;
}

/// Keeps the fewest candidates that have `share` of the weight.
void Sampler::keepNucleus(double share) {
  double total = getTotalWeight();
  // Those below this add up to less than is cut, so they need no sorting.
  double floor = total * (1 - share) / static_cast<double>(candidates.size());
  std::erase_if(candidates,
                [&](const Candidate &other) { return other.weight < floor; });
  std::sort(candidates.begin(), candidates.end());
  size_t kept = 0;
  for (double sum = 0; sum < total * share && kept < candidates.size();)
    sum += candidates[kept++].weight;
  candidates.resize(kept);
}

size_t Sampler::sample(std::span<const float> logits, size_t likeliest,
                       Sampling &sampling) {
  if (sampling.temperature == 0)
    return likeliest;
  candidates.resize(logits.size());
  for (uint32_t token = 0; token < logits.size(); ++token)
    candidates[token] = {logits[token], token};
  if (sampling.topK != 0 && sampling.topK < candidates.size()) {
    auto end = candidates.begin() + static_cast<ptrdiff_t>(sampling.topK);
    std::partial_sort(candidates.begin(), end, candidates.end());
    candidates.erase(end, candidates.end());
  }
  for (Candidate &candidate : candidates)
    candidate.weight = std::exp(static_cast<float>(
        (candidate.weight - logits[likeliest]) / sampling.temperature));
  if (sampling.topP > 0 && sampling.topP < 1)
    keepNucleus(sampling.topP);

  double left = drawUniform(sampling.randomState) * getTotalWeight();
  for (const Candidate &candidate : candidates) {
    left -= candidate.weight;
    if (left < 0)
      return candidate.token;
  }
  return likeliest;
}

} // namespace kiln::runtime
