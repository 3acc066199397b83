// Checks and sums the weights of Strassen's algorithm.

#include "kiln/Tile/Strassen.h"

#include "mlir/IR/Threading.h"

#include <cmath>

namespace kiln::codegen {

bool Strassen::suits(const Contraction &c, int64_t run) {
  // The steps along K add up in f32.
  constexpr int64_t kLongestK = 1 << 15;
  auto isF32 = [](const Factor &factor) {
    return factor.decode.empty() &&
           getElementTypeOrSelf(factor.memory.buffer).isF32();
  };
  return c.accumulator.isF32() && isF32(c.a) && isF32(c.b) &&
         c.hasPlainFactors() && c.batch.empty() && c.k.size() == 1 &&
         !c.panelWidth && c.columns.size.isConstant() && c.canStage(2 * run) &&
         c.k[0].size.isAtMost(kLongestK);
}

namespace {
/// What one pass over a matrix finds for each of its rows, or each column.
struct Side {
  explicit Side(int64_t size)
      : energies(size), smallCounts(size), tinyCounts(size) {}

  /// Whether each is about as strong as the one `gap` further on in its run of
  /// twice that length.
  bool isEven(int64_t gap) const {
    constexpr float kMostRatio = 128;
    return llvm::all_of(llvm::seq(std::ssize(energies)), [&](int64_t i) {
      int64_t partner = i / gap % 2 ? i - gap : i + gap;
      return partner >= std::ssize(energies) ||
             energies[i] <= kMostRatio * energies[partner];
    });
  }

  std::vector<float> energies;
  /// The weights under 1/32 of the usual size, and those under 1/4096.
  std::vector<int32_t> smallCounts, tinyCounts;
};
} // namespace

static void copyLine(const ConstantData &data, int64_t first, int64_t stride,
                     int64_t count, float *to) {
  if (stride == 1 && !data.isSplat && count > 0)
    std::memcpy(to, &data.bytes[first * sizeof(float)], count * sizeof(float));
  else
    for (int64_t i = 0; i < count; ++i)
      to[i] = data.load<float>(first + i * stride);
}

/// Adds line `index` of a matrix to its own totals, and to those `across` it.
static void addLine(ArrayRef<float> line, float meanSquare, int64_t index,
                    Side &own, Side &across) {
  float energy = 0, small = meanSquare * 0x1p-10F, tiny = meanSquare * 0x1p-24F;
  int32_t smallCount = 0, tinyCount = 0;
  for (size_t i = 0; i < line.size(); ++i) {
#pragma clang fp reassociate(on)
    float square = line[i] * line[i];
    energy += square;
    smallCount += square < small;
    tinyCount += square < tiny;
    across.energies[i] += square;
    across.smallCounts[i] += square < small;
    across.tinyCounts[i] += square < tiny;
  }
  own.energies[index] = energy;
  own.smallCounts[index] = smallCount;
  own.tinyCounts[index] = tinyCount;
}

bool Strassen::hasEvenWeights(LaunchOp launch) const {
  ConstantOperand weights(c, c.b, c.k, launch);
  int64_t k = std::ssize(weights.terms);

  // A large prime falls into step with no pattern.
  constexpr int64_t kSamples = 1024, kStride = 2654435761;
  double meanSquare = 0;
  for (int64_t i : llvm::seq(kSamples)) {
    int64_t at = i * kStride % (k * weights.columns);
    double weight = weights.data.load<float>(weights.locate(0, at % k, at / k));
    meanSquare += weight * weight / kSamples;
  }
  constexpr double kSafeSquare = 1e20;
  if (!(meanSquare > 1 / kSafeSquare && meanSquare < kSafeSquare))
    return false;

  Side terms(k), columns(weights.columns);
  bool liesByTerms = weights.columnStride == 1;
  Side &lines = liesByTerms ? terms : columns;
  Side &across = liesByTerms ? columns : terms;
  int64_t stride =
      liesByTerms ? 1 : c.b.memory.strides[c.k[0].position].getStaticSize();
  std::vector<float> line(across.energies.size());
  for (int64_t index : llvm::seq(std::ssize(lines.energies))) {
    int64_t first =
        liesByTerms ? weights.locate(0, index, 0) : weights.locate(0, 0, index);
    copyLine(weights.data, first, stride, std::ssize(line), line.data());
    addLine(line, static_cast<float>(meanSquare), index, lines, across);
  }

  // A column must not be blind to all the terms that a row may consist of.
  auto seesEveryRow = [](int32_t count) { return count < kFewestTerms / 2; };
  return llvm::all_of(columns.energies,
                      [](float energy) { return std::isfinite(energy); }) &&
         llvm::all_of(columns.tinyCounts, seesEveryRow) &&
         *llvm::max_element(columns.smallCounts) <= k / 4 &&
         columns.isEven(panelWidth) && terms.isEven(step / 2);
}

RankedTensorType Strassen::getWeightType() const {
  return RankedTensorType::get(
      {llvm::divideCeilSigned(c.columns.size.getStaticSize(), 2 * panelWidth),
       c.k[0].size.getStaticSize() / step, std::ssize(kSumsOfB), step / 2,
       panelWidth},
      c.accumulator);
}

ElementsAttr Strassen::sumWeights(LaunchOp launch) const {
  ConstantOperand weights(c, c.b, c.k, launch);
  RankedTensorType type = getWeightType();
  int64_t steps = type.getDimSize(1), size = step / 2 * panelWidth;

  auto readQuarter = [&](int64_t firstTerm, int64_t firstColumn, float *to) {
    int64_t count =
        std::clamp<int64_t>(weights.columns - firstColumn, 0, panelWidth);
    for (int64_t term = 0; term < step / 2; ++term, to += panelWidth) {
      int64_t first = weights.locate(0, firstTerm + term, firstColumn);
      copyLine(weights.data, first, weights.columnStride, count, to);
      std::fill(to + count, to + panelWidth, 0);
    }
  };
  // As kSumsOfB lists them. The quarters themselves are copied, as 0 times an
  // infinity would be NaN.
  auto sumQuarters = [&](float *sums, int64_t term, int64_t column) {
    float *b0 = sums, *b2 = b0 + size, *b3 = b2 + size, *b1 = sums + 7 * size;
    readQuarter(term, column, b0);
    readQuarter(term, column + panelWidth, b1);
    readQuarter(term + step / 2, column, b2);
    readQuarter(term + step / 2, column + panelWidth, b3);
    for (int64_t index : llvm::seq(3, 7)) {
      auto [s0, s1, s2, s3] = kSumsOfB[index];
      for (int64_t i = 0; i < size; ++i)
        sums[index * size + i] =
            s0 * b0[i] + s1 * b1[i] + s2 * b2[i] + s3 * b3[i];
    }
  };
  return getConstantAttr(type, [&](MutableArrayRef<char> bytes) {
    parallelFor(type.getContext(), 0, type.getDimSize(0) * steps,
                [&](int64_t i) {
                  sumQuarters(reinterpret_cast<float *>(bytes.data()) +
                                  i * std::ssize(kSumsOfB) * size,
                              i % steps * step, i / steps * 2 * panelWidth);
                });
  });
}

} // namespace kiln::codegen
