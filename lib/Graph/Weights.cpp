// Rounds weights to few bits, and centres those that are rounded already.
//
// Rounding takes a panel of channels at a time. Its loops run across the
// channels, which all do the same, so the C++ compiler vectorises them.

#include "Weights.h"

#include "mlir/IR/Threading.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

namespace kiln {

WeightMatrix::WeightMatrix(ConstantData data, bool isByChannel)
    : data(std::move(data)), isByChannel(isByChannel) {
  ArrayRef<int64_t> shape = this->data.type.getShape();
  channels = isByChannel ? shape.front() : shape.back();
  depth =
      llvm::product_of(isByChannel ? shape.drop_front() : shape.drop_back());
}

//===----------------------------------------------------------------------===//
// Panels
//===----------------------------------------------------------------------===//

constexpr int64_t kLanes = 64;
/// One number for each channel of a panel.
using Lanes = std::array<float, kLanes>;

/// Calls `visit(row, lane, index)` for the elements of the panel that starts at
/// channel `first`, in an order that suits the cache.
template <typename Visit>
static void visitPanel(const WeightMatrix &weight, bool isByChannel,
                       int64_t first, Visit visit) {
  constexpr int64_t kBlockRows = 32;
  int64_t depth = weight.depth, channels = weight.channels;
  int64_t lanes = std::min(kLanes, channels - first);
  if (!isByChannel) {
    for (int64_t row = 0; row < depth; ++row)
      for (int64_t lane = 0; lane < lanes; ++lane)
        visit(row, lane, row * channels + first + lane);
    return;
  }
  for (int64_t start = 0; start < depth; start += kBlockRows)
    for (int64_t lane = 0; lane < lanes; ++lane)
      for (int64_t row = start; row < std::min(start + kBlockRows, depth);
           ++row)
        visit(row, lane, (first + lane) * depth + row);
}

static float decodeHalf(uint16_t bits) {
  uint32_t magnitude = bits & 0x7fff;
  float value = magnitude >= 0x7c00
                    ? INFINITY
                    : std::bit_cast<float>(magnitude << 13) * 0x1p112F;
  return bits & 0x8000 ? -value : value;
}

static std::vector<Lanes> loadPanel(const WeightMatrix &weight, int64_t first) {
  std::vector<Lanes> panel(weight.depth);
  auto load = [&, rows = panel.data()](auto read) {
    visitPanel(weight, weight.isByChannel, first,
               [=](int64_t row, int64_t lane, int64_t index) {
                 rows[row][lane] = read(index);
               });
  };
  const ConstantData &data = weight.data;
  Type type = data.type.getElementType();
  if (type.isF32())
    load([&](int64_t i) { return data.load<float>(i); });
  else if (type.isF16())
    load([&](int64_t i) { return decodeHalf(data.load<uint16_t>(i)); });
  else
    load([&](int64_t i) {
      return std::bit_cast<float>(uint32_t{data.load<uint16_t>(i)} << 16);
    });
  for (auto [row, gain] : llvm::zip(panel, weight.gains))
    for (float &value : row)
      value *= gain;
  return panel;
}

//===----------------------------------------------------------------------===//
// Levels
//===----------------------------------------------------------------------===//

/// Beside `unit * 1.5 * 2^23` a float has no room for less than `unit`.
static float roundTo(float x, float unit) {
  float shift = unit * 0x1.8p23F;
  return x + shift - shift;
}

namespace {
/// Each of these gives the nearest level of a scheme, and the byte for a level.
struct Integers {
  float least, greatest;
  float round(float x) const {
    return roundTo(std::min(std::max(x, least), greatest), 1);
  }
  static char encode(float level) {
    return static_cast<char>(static_cast<int32_t>(level));
  }
};

struct Signs {
  static float round(float x) { return x >= 0 ? 1 : -1; }
  static char encode(float level) { return Integers::encode(level); }
};

/// f8E4M3FN, whose exponent has a bias of 7 and whose fraction has 3 bits.
struct SmallFloats {
  static float round(float x) {
    auto power = std::bit_cast<float>(std::bit_cast<uint32_t>(x) & 0x7f800000);
    return roundTo(x, std::max(power, 0x1p-6F) / 8);
  }
  static char encode(float level) {
    float size = std::abs(level);
    uint32_t bits = size < 0x1p-6F
                        ? static_cast<uint32_t>(size * 0x1p9F)
                        : (std::bit_cast<uint32_t>(size) >> 20) - (120 << 3);
    return static_cast<char>(bits | (level < 0 ? 0x80 : 0));
  }
};

/// A way to round a group whose peak is 1.
struct Fit {
  /// A weight's level is nearest to its product with this.
  Lanes gain;
  Lanes scale, squaredError;
};

struct Squares {
  double error = 0, weight = 0;
};
} // namespace

/// Rounds by `gain`, and corrects `guess` to the scale of least squares. A
/// guess that is exact stays so, however many weights there are.
template <typename Levels>
static Fit fit(ArrayRef<Lanes> group, Levels levels, const Lanes &gain,
               float guess) {
  Lanes cross{}, squares{}, errors{};
  for (const Lanes &row : group)
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      float level = levels.round(row[lane] * gain[lane]);
      float error = row[lane] - level * guess;
      cross[lane] += error * level;
      squares[lane] += level * level;
      errors[lane] += error * error;
    }
  Fit result{gain, {}, {}};
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    float correction = cross[lane] / std::max(squares[lane], 1.0F);
    result.scale[lane] = guess + correction;
    result.squaredError[lane] = errors[lane] - correction * cross[lane];
  }
  return result;
}

/// The best of the fits that take the peak to each of `peakLevels`.
template <typename Levels>
static Fit fitPeak(ArrayRef<Lanes> group, Levels levels,
                   ArrayRef<float> peakLevels) {
  Fit best{};
  best.squaredError.fill(INFINITY);
  for (float peakLevel : peakLevels) {
    Lanes gain;
    gain.fill(peakLevel);
    Fit next = fit(group, levels, gain, 1 / peakLevel);
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      bool wins = next.squaredError[lane] < best.squaredError[lane];
      best.gain[lane] = wins ? peakLevel : best.gain[lane];
      best.scale[lane] = wins ? next.scale[lane] : best.scale[lane];
      best.squaredError[lane] =
          std::min(next.squaredError[lane], best.squaredError[lane]);
    }
  }
  return best;
}

/// Zeroes the weights below 0.7 of the mean magnitude, which is about the best
/// threshold for weights that are normal or uniform.
static Fit fitTernary(ArrayRef<Lanes> group, Integers levels) {
  Lanes gain{};
  for (const Lanes &row : group)
    for (int64_t lane = 0; lane < kLanes; ++lane)
      gain[lane] += std::abs(row[lane]);
  for (float &sum : gain)
    sum = 0.5F / 0.7F * static_cast<float>(group.size()) / std::max(sum, 1.0F);
  return fit(group, levels, gain, 1);
}

/// Divides each channel by its greatest magnitude, which it returns. With
/// `keepsSign` that has the sign of its weight.
static Lanes normalize(MutableArrayRef<Lanes> group, bool keepsSign) {
  Lanes least{}, peak{}, divisor;
  for (const Lanes &row : group)
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      least[lane] = std::min(least[lane], row[lane]);
      peak[lane] = std::max(peak[lane], row[lane]);
    }
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    if (-least[lane] > peak[lane])
      peak[lane] = keepsSign ? least[lane] : -least[lane];
    divisor[lane] = peak[lane] == 0 ? 1 : peak[lane];
  }
  for (Lanes &row : group)
    for (int64_t lane = 0; lane < kLanes; ++lane)
      row[lane] /= divisor[lane];
  return peak;
}

namespace {
/// Rounds one weight. Its panels may be rounded at the same time.
struct Rounder {
  template <typename Levels, typename Choose>
  Squares roundPanel(int64_t first, Levels levels, Choose choose) const;
  Squares roundPanel(int64_t first) const;

  const WeightMatrix &weight;
  Scheme scheme;
  int64_t groupSize;
  bool storesByChannel;
  char *bytes;
  float *scales;
};
} // namespace

template <typename Levels, typename Choose>
Squares Rounder::roundPanel(int64_t first, Levels levels, Choose choose) const {
  std::vector<Lanes> panel = loadPanel(weight, first);
  float *groupScales = scales + first;
  Squares total;
  for (MutableArrayRef<Lanes> rest = panel; !rest.empty();
       groupScales += weight.channels) {
    MutableArrayRef<Lanes> group = rest.take_front(groupSize);
    rest = rest.drop_front(group.size());
    Lanes peak = normalize(group, scheme == Scheme::W4), squares{};
    Fit best = choose(group, levels);
    for (Lanes &row : group)
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        squares[lane] += row[lane] * row[lane];
        row[lane] = levels.round(row[lane] * best.gain[lane]);
      }
    for (int64_t lane : llvm::seq(std::min(kLanes, weight.channels - first))) {
      double unit = static_cast<double>(peak[lane]) * peak[lane];
      groupScales[lane] = peak[lane] * best.scale[lane];
      total.error += unit * std::max(best.squaredError[lane], 0.0F);
      total.weight += unit * squares[lane];
    }
  }
  if (std::isfinite(total.weight))
    visitPanel(weight, storesByChannel, first,
               [to = bytes, rows = panel.data()](int64_t row, int64_t lane,
                                                 int64_t index) {
                 to[index] = Levels::encode(rows[row][lane]);
               });
  return total;
}

Squares Rounder::roundPanel(int64_t first) const {
  auto byPeak = [&](auto levels, ArrayRef<float> peakLevels) {
    return roundPanel(first, levels, [&](ArrayRef<Lanes> group, auto) {
      return fitPeak(group, levels, peakLevels);
    });
  };
  // The peak takes the negative end, which is the longer. The more weights
  // share a scale, the more it pays to clip a few.
  static constexpr float kNibblePeaks[] = {-8,    -7,  -7.5F, -8.5F,
                                           -9.5F, -11, -13,   -16};
  constexpr int64_t kShortGroup = 64;
  switch (scheme) {
  case Scheme::Fp8:
    return byPeak(SmallFloats(), 448.0F);
  case Scheme::W4:
    return byPeak(
        Integers{-8, 7},
        ArrayRef(kNibblePeaks).take_front(groupSize > kShortGroup ? 8 : 4));
  case Scheme::Ternary:
    return roundPanel(first, Integers{-1, 1}, fitTernary);
  case Scheme::Binary:
    return byPeak(Signs(), 1.0F);
  default:
    return byPeak(Integers{-127, 127}, 127.0F);
  }
}

RoundedWeight roundWeight(const WeightMatrix &weight, Scheme scheme,
                          int64_t groupSize, bool keepsLayout) {
  MLIRContext *context = weight.data.type.getContext();
  Builder builder(context);
  Type element = scheme == Scheme::Fp8 ? Type(Float8E4M3FNType::get(context))
                                       : builder.getI8Type();
  RankedTensorType levelType =
      keepsLayout
          ? RankedTensorType::get(weight.data.type.getShape(), element)
          : RankedTensorType::get({weight.depth, weight.channels}, element);
  auto scaleType = RankedTensorType::get(
      {llvm::divideCeilSigned(weight.depth, groupSize), weight.channels},
      builder.getF32Type());

  std::vector<Squares> panels(llvm::divideCeil(weight.channels, kLanes));
  RoundedWeight result{};
  result.levels = getConstantAttr(levelType, [&](MutableArrayRef<char> bytes) {
    result.scales = getConstantAttr(scaleType, [&](MutableArrayRef<char> raw) {
      Rounder rounder{weight,       scheme,
                      groupSize,    keepsLayout && weight.isByChannel,
                      bytes.data(), reinterpret_cast<float *>(raw.data())};
      parallelFor(context, 0, panels.size(), [&](size_t i) {
        panels[i] = rounder.roundPanel(static_cast<int64_t>(i) * kLanes);
      });
    });
  });
  Squares total;
  for (const Squares &panel : panels) {
    total.error += panel.error;
    total.weight += panel.weight;
  }
  result.error = total.weight == 0 ? 0 : std::sqrt(total.error / total.weight);
  return result;
}

bool looksTernary(const WeightMatrix &weight) {
  // Fewer weights than this could be alike by chance.
  constexpr int64_t kLeastDepth = 8;
  if (weight.data.isSplat || weight.depth < kLeastDepth)
    return false;
  std::vector<Lanes> panel = loadPanel(weight, 0);
  Lanes peak = normalize(panel, /*keepsSign=*/false);
  return peak != Lanes{} && llvm::all_of(panel, [](const Lanes &row) {
           return llvm::all_of(
               row, [](float x) { return x == 0 || std::abs(x) == 1; });
         });
}

//===----------------------------------------------------------------------===//
// Zero points
//===----------------------------------------------------------------------===//

/// Calls `visit(index, channel, level - zero)` for each weight, in order.
template <typename Byte, typename Visit>
static void visitLevels(const WeightMatrix &weight, const int32_t *zeros,
                        Visit visit) {
  const ConstantData data = weight.data;
  int64_t depth = weight.depth, channels = weight.channels;
  auto take = [&](int64_t index, int64_t channel) {
    visit(index, channel, data.load<Byte>(index) - zeros[channel]);
  };
  if (weight.isByChannel)
    for (int64_t channel = 0; channel < channels; ++channel)
      for (int64_t row = 0; row < depth; ++row)
        take(channel * depth + row, channel);
  else
    for (int64_t row = 0; row < depth; ++row)
      for (int64_t channel = 0; channel < channels; ++channel)
        take(row * channels + channel, channel);
}

CentredWeight centreWeight(const WeightMatrix &weight,
                           const std::optional<ConstantData> &zero) {
  SmallVector<int32_t> zeros(weight.channels);
  if (zero)
    for (auto [channel, value] : llvm::enumerate(zeros))
      value = static_cast<int32_t>(
          zero->getInteger(zero->type.getNumElements() == 1 ? 0 : channel));
  RankedTensorType type = weight.data.type;
  bool isUnsigned = type.getElementType().isUnsignedInteger();
  auto visit = [&](auto action) {
    return isUnsigned ? visitLevels<uint8_t>(weight, zeros.data(), action)
                      : visitLevels<int8_t>(weight, zeros.data(), action);
  };

  // Unsigned, so that these wrap as the kernel's sums do.
  SmallVector<uint32_t> sums(weight.channels), gains(weight.channels);
  visit([sum = sums.data(), gain = gains.data()](int64_t, int64_t channel,
                                                 int32_t level) {
    sum[channel] += level;
    gain[channel] += std::abs(level);
  });
  constexpr int64_t kMaxExactDepth = UINT32_MAX / 255;
  CentredWeight result{{},
                       {sums.begin(), sums.end()},
                       weight.depth <= kMaxExactDepth
                           ? *llvm::max_element(gains)
                           : weight.depth * 255};
  if (!isUnsigned && llvm::count(zeros, 0) == weight.channels)
    return result;

  bool fitsByte = true;
  visit([&](int64_t, int64_t, int32_t level) {
    fitsByte &= llvm::isInt<8>(level);
  });
  auto store = [&]<typename Stored>(Stored) {
    Type element = IntegerType::get(type.getContext(), 8 * sizeof(Stored));
    return getConstantAttr(type.clone(element), [&](MutableArrayRef<char> raw) {
      visit([to = reinterpret_cast<Stored *>(raw.data())](
                int64_t index, int64_t, int32_t level) {
        to[index] = static_cast<Stored>(level);
      });
    });
  };
  result.levels = fitsByte ? store(int8_t{}) : store(int16_t{});
  return result;
}

} // namespace kiln
