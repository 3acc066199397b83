// Turns a language model's logits into a token.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace kiln::runtime {

/// The position of the first greatest logit. There is none if that is not
/// finite, or if any logit is NaN.
std::optional<size_t> findLikeliest(std::span<const float> logits);

double getLogProbability(std::span<const float> logits, size_t likeliest,
                         size_t token);

/// One sequence's options, as kiln_request explains them, and its own numbers.
struct Sampling {
  double temperature = 0;
  size_t topK = 0;
  double topP = 0;
  /// Starts as the seed.
  uint64_t randomState = 0;
};

/// Keeps its memory from one token to the next.
class Sampler {
public:
  size_t sample(std::span<const float> logits, size_t likeliest,
                Sampling &sampling);

private:
  struct Candidate {
    /// A logit at first, and then a probability times a constant.
    float weight;
    uint32_t token;

    /// Likelier comes first, and no two are equal.
    bool operator<(const Candidate &other) const {
      return weight != other.weight ? weight > other.weight
                                    : token < other.token;
    }
  };

  double getTotalWeight() const;
  void keepNucleus(double share);

  std::vector<Candidate> candidates;
};

} // namespace kiln::runtime
