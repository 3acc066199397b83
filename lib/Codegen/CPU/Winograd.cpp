// Recognises 3x3 convolutions, and transforms their weights at compile time.

#include "Winograd.h"

#include "mlir/IR/TypeUtilities.h"

namespace kiln::cpu {

std::optional<Convolution3x3> match3x3(const Contraction &c) {
  if (!c.getAccumulatorType().isF32() || !c.a.decode.empty() ||
      !c.b.decode.empty() || !c.hasPlainFactors() || !c.batch.empty() ||
      c.isDepthwise() || c.panelWidth || c.wholeDepth.size() != 3 ||
      c.wholeRows.size() < 2 ||
      !getTensorType(c.b.memory.buffer).hasStaticShape() || !c.startsAtZero)
    return std::nullopt;
  Convolution3x3 conv{Loops(ArrayRef(c.wholeRows).drop_back(2)),
                      c.wholeRows.end()[-2],
                      c.wholeRows.back(),
                      c.wholeDepth[0],
                      c.wholeDepth[1],
                      c.wholeDepth[2]};
  auto stride = [&](const Loop &loop) {
    return c.a.memory.strides[loop.position];
  };
  if (conv.windowRow.size != 3 || conv.windowColumn.size != 3 ||
      stride(conv.windowRow) != stride(conv.height) ||
      stride(conv.windowColumn) != stride(conv.width) ||
      stride(conv.channels) != 1 || !conv.channels.size.isConstant() ||
      !c.columns.size.isConstant())
    return std::nullopt;
  return conv;
}

std::optional<Winograd> Winograd::get(Strategy strategy) {
  if (strategy == Strategy::Winograd2)
    return Winograd{{1}};
  // Points on both sides of 1 give half the error of the usual 1 and 2.
  // These have few enough bits for all their products to be exact in f32.
  if (strategy == Strategy::Winograd4)
    return Winograd{{0.625, 1.5}};
  return std::nullopt;
}

double Winograd::getPoint(int64_t point) const {
  return point == 0 ? 0 : pairs[(point - 1) / 2] * (point % 2 ? 1 : -1);
}

SmallVector<double> Winograd::getPolynomial(int64_t point) const {
  SmallVector<double> coefficients{1};
  for (int64_t other : llvm::seq(getPoints() - 1)) {
    if (other == point)
      continue;
    coefficients.insert(coefficients.begin(), 0);
    for (size_t i = 0; i + 1 < coefficients.size(); ++i)
      coefficients[i] -= getPoint(other) * coefficients[i + 1];
  }
  return coefficients;
}

RankedTensorType Winograd::getWeightType(const Contraction &c,
                                         int64_t panelWidth) const {
  return RankedTensorType::get(
      {llvm::divideCeilSigned(c.columns.size.getStaticSize(), panelWidth),
       getPoints(), getPoints(), c.wholeDepth.back().size.getStaticSize(),
       panelWidth},
      c.getAccumulatorType());
}

ElementsAttr Winograd::transformWeights(const Contraction &c,
                                        const ConstantData &weights,
                                        int64_t panelWidth) const {
  using Taps = std::array<double, 3>;
  SmallVector<Taps> filter(getPoints(), {0, 0, 1});
  for (int64_t point : llvm::seq(getPoints() - 1)) {
    double p = getPoint(point), value = 0;
    for (double coefficient : llvm::reverse(getPolynomial(point)))
      value = value * p + coefficient;
    filter[point] = {1 / value, p / value, p * p / value};
  }
  auto dot = [](const Taps &a, const Taps &b) {
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
  };

  Convolution3x3 conv = *match3x3(c);
  auto stride = [&](const Loop &loop) {
    return c.b.memory.strides[loop.position].getStaticSize();
  };
  int64_t offset = c.b.memory.offset.getStaticSize();
  int64_t down = stride(conv.windowRow), right = stride(conv.windowColumn);
  int64_t nextChannel = stride(conv.channels), nextColumn = stride(c.columns);
  int64_t channels = conv.channels.size.getStaticSize();
  int64_t columns = c.columns.size.getStaticSize();
  int64_t pointSize = channels * panelWidth;

  // Writes the points of one window, `pointSize` apart.
  auto transform = [&](int64_t window, float *points) {
    std::array<Taps, 3> byColumn;
    for (int64_t j = 0; j < 3; ++j)
      for (int64_t i = 0; i < 3; ++i)
        byColumn[j][i] = weights.load<float>(window + i * down + j * right);
    for (const Taps &vertical : filter) {
      Taps row{dot(vertical, byColumn[0]), dot(vertical, byColumn[1]),
               dot(vertical, byColumn[2])};
      for (const Taps &horizontal : filter) {
        *points = static_cast<float>(dot(horizontal, row));
        points += pointSize;
      }
    }
  };
  return getConstantAttr(
      getWeightType(c, panelWidth), [&](MutableArrayRef<char> bytes) {
        llvm::fill(bytes, 0);
        auto *panel = reinterpret_cast<float *>(bytes.data());
        for (int64_t first = 0; first < columns; first += panelWidth) {
          int64_t lanes = std::min(panelWidth, columns - first);
          for (int64_t channel = 0; channel < channels; ++channel)
            for (int64_t lane = 0; lane < lanes; ++lane)
              transform(offset + channel * nextChannel +
                            (first + lane) * nextColumn,
                        panel + channel * panelWidth + lane);
          panel += getPoints() * getPoints() * pointSize;
        }
      });
}

} // namespace kiln::cpu
