// Winograd's minimal filtering, F(m x m, 3 x 3): a block of m by m outputs of a
// 3x3 convolution from (m + 2)^2 multiplications per channel, in place of 9
// m^2.
//
// Along one dimension, with n = m + 2 points p (zero, pairs +a and -a, and
// infinity), and L_p the monic polynomial that vanishes at all other finite
// points:
//
//   input   V_p = sum of x_i * (coefficient i of L_p)
//   filter  U_p = w(p) / L_p(p)         (at infinity, the last weight)
//   output  y_i = sum of p^i * U_p V_p  (infinity counts only for the last i)

#pragma once

#include "Loops/Analysis.h"

#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Schedule.h"

namespace kiln::cpu {

using namespace loops;

/// A contraction that is a dense 3x3 convolution of f32, with stride 1 and its
/// channels innermost.
struct Convolution3x3 {
  /// Images, then the result's height and width.
  Loops images;
  Loop height, width;
  Loop windowRow, windowColumn, channels;
};

std::optional<Convolution3x3> match3x3(const Contraction &contraction);

class Winograd {
public:
  /// None unless the strategy is one of Winograd's.
  static std::optional<Winograd> get(Strategy strategy);

  /// Outputs and points along one dimension of a block.
  int64_t getOutputs() const { return getPoints() - 2; }
  int64_t getPoints() const { return 2 + 2 * std::ssize(pairs); }

  /// The coefficients of L_p, from the constant upwards. Points are ordered 0,
  /// +a, -a, ..., infinity.
  SmallVector<double> getPolynomial(int64_t point) const;

  /// The transformed weights, as [panel][point][point][channel][column].
  ElementsAttr transformWeights(const Contraction &contraction,
                                const ConstantData &weights,
                                int64_t panelWidth) const;
  RankedTensorType getWeightType(const Contraction &contraction,
                                 int64_t panelWidth) const;

  /// The positive point of each pair.
  SmallVector<double, 2> pairs;

private:
  double getPoint(int64_t point) const;
};

} // namespace kiln::cpu
