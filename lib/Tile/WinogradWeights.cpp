// Recognises 3x3 convolutions, and transforms their weights at compile time.

#include "kiln/Linalg/Packing.h"
#include "kiln/Tile/Winograd.h"

#include "mlir/IR/TypeUtilities.h"

namespace kiln::codegen {

std::optional<Convolution3x3> match3x3(const Contraction &c) {
  Type sums = c.getAccumulatorType();
  Type lhs = c.a.getNumberType(), rhs = c.b.getNumberType();
  bool isInteger = sums.isInteger(32) && lhs && lhs.isInteger(8) && rhs &&
                   rhs.isSignlessInteger(8) &&
                   rhs == getElementTypeOrSelf(c.b.memory.buffer);
  if (!(isInteger || (sums.isF32() && lhs == sums && rhs == sums)) ||
      !c.hasPlainFactors() || !c.batch.empty() || c.isDepthwise() ||
      c.panelWidth || c.wholeK.size() != 3 || c.wholeRows.size() < 2 ||
      !getTensorType(c.b.memory.buffer).hasStaticShape() || !c.startsAtZero)
    return std::nullopt;
  Convolution3x3 conv{Loops(ArrayRef(c.wholeRows).drop_back(2)),
                      c.wholeRows.end()[-2],
                      c.wholeRows.back(),
                      c.wholeK[0],
                      c.wholeK[1],
                      c.wholeK[2]};
  auto stride = [&](const Loop &loop) {
    return c.a.memory.strides[loop.position];
  };
  if (conv.windowRow.size != 3 || conv.windowColumn.size != 3 ||
      stride(conv.windowRow) != stride(conv.height) ||
      stride(conv.windowColumn) != stride(conv.width) ||
      stride(conv.channels) != 1 || !conv.channels.size.isConstant() ||
      !c.columns.size.isConstant() ||
      (isInteger && conv.channels.size.getStaticSize() % 2 != 0))
    return std::nullopt;
  return conv;
}

Winograd Winograd::get(int64_t outputs, bool isInteger) {
  if (outputs == 2)
    return {{1}, isInteger};
  if (isInteger)
    return {{1, 2}, isInteger};
  // Points on both sides of 1 give half the error of the usual 1 and 2.
  // These have few enough bits for all their products to be exact in f32.
  return {{0.625, 1.5}};
}

Loops Winograd::getBlocks(const Convolution3x3 &conv) const {
  Loops blocks = conv.images;
  for (const Loop &side : {conv.height, conv.width})
    blocks.push_back({side.position, Dim::ceilDiv(side.size, getOutputs())});
  return blocks;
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
       getPoints(), getPoints(), c.wholeK.back().size.getStaticSize(),
       panelWidth},
      isInteger ? IntegerType::get(c.op->getContext(), 16)
                : c.getAccumulatorType());
}

bool Winograd::isExact(const Contraction &c,
                       ArrayRef<LaunchOp> launches) const {
  // The odd factor of the gain has an inverse, but each factor 2 costs a bit.
  int64_t room = int64_t(1)
                 << (31 - 2 * llvm::countr_zero<uint64_t>(getGain()));
  for (LaunchOp launch : launches) {
    ConstantOperand weights(c, c.b, c.wholeK, launch);
    for (int64_t column : llvm::seq(weights.columns)) {
      int64_t total = 0;
      for (int64_t k : llvm::seq(std::ssize(weights.terms)))
        total +=
            std::abs(weights.data.load<int8_t>(weights.locate(0, k, column)));
      if (255 * total >= room)
        return false;
    }
  }
  return true;
}

ElementsAttr Winograd::transformWeights(const Contraction &c,
                                        const ConstantData &weights,
                                        int64_t panelWidth) const {
  using Taps = std::array<double, 3>;
  SmallVector<Taps> filter(getPoints(),
                           {0, 0, 1.0 * getGain() / getGainAtInfinity()});
  for (int64_t point : llvm::seq(getPoints() - 1)) {
    double p = getPoint(point), value = 0;
    SmallVector<double> polynomial = getPolynomial(point);
    for (double coefficient : llvm::reverse(polynomial))
      value = value * p + coefficient;
    double factor = getGain() / value;
    filter[point] = {factor, p * factor, p * p * factor};
  }
  // Each list holds one number for every column of a panel.
  using Lists = std::array<SmallVector<double, 0>, 3>;
  auto dot = [&](const Taps &taps, const Lists &lists, auto *to, int64_t step) {
    for (int64_t lane = 0; lane < panelWidth; ++lane)
      to[lane * step] = taps[0] * lists[0][lane] + taps[1] * lists[1][lane] +
                        taps[2] * lists[2][lane];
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

  Lists row;
  row.fill(SmallVector<double, 0>(panelWidth));
  std::array<Lists, 3> byColumn{row, row, row};
  // Writes the points of one channel of a panel, `pointSize` apart.
  auto transform = [&]<typename T>(int64_t window, int64_t lanes, T *points) {
    using Weight = std::conditional_t<std::is_integral_v<T>, int8_t, float>;
    for (int64_t lane = 0; lane < panelWidth; ++lane, window += nextColumn)
      for (int64_t j = 0; j < 3; ++j)
        for (int64_t i = 0; i < 3; ++i)
          byColumn[j][i][lane] =
              lane < lanes ? weights.load<Weight>(window + i * down + j * right)
                           : 0;
    for (const Taps &vertical : filter) {
      for (int64_t j = 0; j < 3; ++j)
        dot(vertical, byColumn[j], row[j].data(), 1);
      for (const Taps &horizontal : filter) {
        dot(horizontal, row, points, std::is_integral_v<T> ? 2 : 1);
        points += pointSize;
      }
    }
  };
  auto fill = [&]<typename T>(T *panel) {
    constexpr int64_t kTogether = std::is_integral_v<T> ? 2 : 1;
    for (int64_t first = 0; first < columns; first += panelWidth) {
      for (int64_t channel = 0; channel < channels; ++channel)
        transform(offset + channel * nextChannel + first * nextColumn,
                  columns - first,
                  panel + channel / kTogether * panelWidth * kTogether +
                      channel % kTogether);
      panel += getPoints() * getPoints() * pointSize;
    }
  };
  return getConstantAttr(getWeightType(c, panelWidth),
                         [&](MutableArrayRef<char> bytes) {
                           if (isInteger)
                             fill(reinterpret_cast<int16_t *>(bytes.data()));
                           else
                             fill(reinterpret_cast<float *>(bytes.data()));
                         });
}

} // namespace kiln::codegen
