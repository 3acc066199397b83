// One level of Strassen's algorithm, in Winograd's form: a product of 2x2
// blocks from seven products of blocks in place of eight. The halves are upper
// and lower rows, the two halves of a step along K, and two neighbouring panels
// of columns. Quarters are numbered by rows:
//
//   0 1
//   2 3
//
// It adds quarters up before it multiplies them, so its rounding follows the
// largest numbers of all four. To stay within ordinary rounding of the direct
// form:
//
//   - each row of A is scaled to a norm of about 1, by a power of two;
//   - a row must be finite, and have no few terms that drown out the rest;
//   - the weights must be even, which is checked when they are summed.
//
// A block of rows that fails takes the eight products instead.

#pragma once

#include "kiln/Linalg/Packing.h"

#include <array>

namespace kiln::codegen {

class Strassen {
public:
  /// The sign of each quarter in a sum.
  using Sum = std::array<int8_t, 4>;
  /// The last is for the eight products alone.
  static constexpr Sum kSumsOfB[] = {
      {1, 0, 0, 0},  {0, 0, 1, 0},  {0, 0, 0, 1},  {1, -1, -1, 1},
      {-1, 1, 0, 0}, {1, -1, 0, 1}, {0, -1, 0, 1}, {0, 1, 0, 0}};
  /// A row must spread its weight over at least so many terms.
  static constexpr int64_t kFewestTerms = 16;

  /// Whether `contraction` is one product of f32 matrices, with a static K
  /// whose halves are whole runs of `run` terms.
  static bool suits(const Contraction &contraction, int64_t run);

  /// Whether the constant B at `launch` has partners of like strength in its
  /// sums, and no column that is blind to many terms.
  bool hasEvenWeights(LaunchOp launch) const;
  /// The sums of B, as [pair of panels][step][sum][term][column].
  ElementsAttr sumWeights(LaunchOp launch) const;
  RankedTensorType getWeightType() const;

  const Contraction &c;
  int64_t panelWidth, step;
};

} // namespace kiln::codegen
