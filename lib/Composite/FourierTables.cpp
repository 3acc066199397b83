// Cooley and Tukey's mixed-radix transform, with each stage as one matmul.
//
// Write w(n) for the n-th root of unity. Once the radices so far multiply to
// `span`, the state holds the transforms of that length of all interleaved
// subsequences. With `rest = length / span`:
//
//   state[k][j] = sum over t of x[j + rest * t] * w(span)^(t * k)
//
// A stage of radix `r` joins `r` of them, for `q` and `s` below `r`:
//
//   next[k + span * q][j] = sum over s of state[k][j + rest / r * s]
//                                         * w(span * r)^(s * (k + span * q))
//
// That is one small matrix for each `k`, twiddle factors included, and complex
// numbers make it a real matrix of twice the size. The frequencies are stored
// as `[k][q]`, so that no stage moves an element, and one gather at the end
// sorts them. The spectrum of a real signal is symmetric, so its first stage
// keeps only half of its frequencies, and the gather mirrors them.

#include "FourierTables.h"
#include "kiln/Composite/ControlFlow.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Rounding.h"

#include <cmath>
#include <complex>
#include <numbers>

namespace kiln::composite {

/// Beyond this prime, Bluestein's convolution is the less work.
constexpr int64_t kMaxRadix = 127;
/// The radix at which a stage's arithmetic costs more than one more stage.
constexpr double kLargeRadix = 48;
/// The last radix is the width of the rows in the stage before it.
constexpr int64_t kLastRadix = 16;

//===----------------------------------------------------------------------===//
// Radices
//===----------------------------------------------------------------------===//

bool isProductOf(int64_t length, int64_t maxRadix) {
  for (int64_t factor : getRange(2, maxRadix + 1))
    while (length % factor == 0)
      length /= factor;
  return length == 1;
}

bool hasTables(const Dim &length) {
  int64_t known = length.getConstant().value_or(0);
  return known >= 1 && known <= kMaxTabulatedLength &&
         isProductOf(known, kMaxRadix);
}

/// The radix that divides `length` and is nearest to `wanted`.
static int64_t findRadix(int64_t length, double wanted) {
  auto radices =
      llvm::filter_to_vector(getRange(2, kMaxRadix + 1), [&](int64_t radix) {
        return length % radix == 0;
      });
  return *std::ranges::min_element(radices, {}, [&](int64_t radix) {
    return std::abs(std::log(static_cast<double>(radix) / wanted));
  });
}

static Ints chooseRadices(int64_t length) {
  if (length <= kMaxDirectLength)
    return {length};
  Ints radices{findRadix(length, kLastRadix)};
  for (int64_t rest = length / radices[0]; rest > 1; rest /= radices[0]) {
    double stages = std::ceil(std::log(rest) / std::log(kLargeRadix));
    radices.insert(radices.begin(),
                   findRadix(rest, std::pow(rest, 1 / stages)));
  }
  // Odd radices go first, which leaves whole vectors to the later stages.
  std::partition(radices.begin(), radices.end() - 1,
                 [](int64_t radix) { return radix % 2 != 0; });
  return radices;
}

//===----------------------------------------------------------------------===//
// Tables
//===----------------------------------------------------------------------===//

/// e^(2πi * k / n). Whole quarter turns are taken out in integers, so they give
/// exact zeros and ones, and no angle exceeds π/4.
static std::complex<double> getRoot(int64_t k, int64_t n) {
  constexpr std::complex<double> kQuarters[] = {1, {0, 1}, -1, {0, -1}};
  k = llvm::mod(k, n);
  int64_t quarters = (8 * k + n) / (2 * n);
  double rest =
      static_cast<double>(4 * k - quarters * n) / static_cast<double>(n);
  return kQuarters[quarters % 4] * std::polar(1.0, rest * std::numbers::pi / 2);
}

template <typename T>
static Tensor getTable(GraphBuilder &b, Type type, ArrayRef<int64_t> shape,
                       const SmallVector<T> &elements) {
  return b.getConstant(getConstantAttr(
      RankedTensorType::get(shape, type), [&](MutableArrayRef<char> bytes) {
        std::memcpy(bytes.data(), elements.data(), bytes.size());
      }));
}

/// A constant with the element type of `model`.
static Tensor getTable(Tensor model, ArrayRef<int64_t> shape,
                       const SmallVector<double> &elements) {
  GraphBuilder &b = model.getBuilder();
  Type type = model.getElementType();
  return type.isF64()
             ? getTable(b, type, shape, elements)
             : getTable(b, type, shape, llvm::to_vector_of<float>(elements));
}

Tensor multiplyInFull(Tensor lhs, Tensor rhs) {
  Tensor product = lhs.apply<MatmulOp>(rhs);
  // The builder may have folded the op, or reshaped its result.
  Operation *op = product ? product.getValue().getDefiningOp() : nullptr;
  if (auto reshape = dyn_cast_if_present<ReshapeOp>(op))
    op = reshape.getInput().getDefiningOp();
  if (isa_and_present<MatmulOp>(op))
    op->setAttr(kFullPrecisionAttr, UnitAttr::get(op->getContext()));
  return product;
}

Tensor rotate(Tensor z, Complex factors) {
  GraphBuilder &b = z.getBuilder();
  Tensor signs = b.getFloats({-1, 1}).cast(z.getElementType()).unsqueeze(1);
  return z * factors.real +
         reverse(z, z.getRank() - 2) * signs * factors.imaginary;
}

Tensor synthesizeByTable(Complex spectrum, int64_t length) {
  int64_t bins = length / 2 + 1, last = spectrum.real.getRank() - 1;
  SmallVector<double> table;
  for (bool isImaginary : {false, true})
    for (int64_t k : llvm::seq(bins))
      for (int64_t j : llvm::seq(length)) {
        // A bin stands for its mirror image too, unless it is its own.
        auto term = getRoot(j * k, length) * (2 * k % length == 0 ? 1.0 : 2.0);
        table.push_back(isImaginary ? -term.imag() : term.real());
      }
  Tensor parts = concat({spectrum.real, spectrum.imaginary}, last);
  return multiplyInFull(parts.merge(0, last),
                        getTable(parts, {2 * bins, length}, table))
      .reshape(0, 1, ArrayRef(parts.getShape()).drop_back());
}

//===----------------------------------------------------------------------===//
// Stages
//===----------------------------------------------------------------------===//

namespace {
class Stages {
public:
  Stages(Complex x, Direction direction)
      : state(x.imaginary ? concat({x.real, x.imaginary}, x.real.getRank() - 1)
                          : x.real),
        sign(static_cast<int64_t>(direction)),
        length(x.real.getDim(-1).getStaticSize()), parts(x.imaginary ? 2 : 1) {
    state = state.merge(0, state.getRank() - 1);
  }

  /// A stage that keeps `kept` of each `radix` frequencies. Its vectors run
  /// along `j`, so the state is the right operand.
  void join(int64_t radix, int64_t kept) {
    Tensor matrices = getMatrices(frequencies, span, radix, kept);
    Shape shape{state.getDim(0), std::ssize(frequencies), parts * radix,
                length / span / radix};
    state = multiplyInFull(matrices, state.reshape(shape));
    advance(radix, kept);
  }

  /// The last stage has only one `j`, so its vectors run along `q`. A matrix
  /// for each `k` would take more memory than the signal, so it multiplies by
  /// the twiddle factors first, and then needs only one.
  void joinLast(int64_t radix, int64_t kept) {
    Dim rows = state.getDim(0), count = std::ssize(frequencies);
    if (span > 1)
      state = rotate(state.reshape({rows, count, 2, radix}),
                     getTwiddleFactors(radix));
    state = multiplyInFull(
        state.reshape({rows * count, parts * radix}),
        getMatrices(0, 1, radix, kept).squeeze(0).transpose({1, 0}));
    advance(radix, kept);
  }

  /// The first `bins` frequencies in order, for signals of the shape `batch`.
  Tensor sort(ArrayRef<Dim> batch, int64_t bins) const {
    Tensor all =
        state.reshape({Dim::product(batch), 2 * std::ssize(frequencies)})
            .reshape(0, 1, batch);
    if (llvm::equal(frequencies, llvm::seq(bins)))
      return all;
    SmallVector<int32_t> places(length, -1), indices;
    for (auto [place, k] : llvm::enumerate(frequencies))
      places[k] = static_cast<int32_t>(2 * place);
    SmallVector<double> signs;
    for (int64_t k : llvm::seq(bins)) {
      bool isMirrored = places[k] < 0;
      int32_t place = places[isMirrored ? length - k : k];
      indices.append({place, place + 1});
      signs.append({1, isMirrored ? -1.0 : 1.0});
    }
    GraphBuilder &b = all.getBuilder();
    Tensor sorted = all.gather(
        getTable(b, b.ops.getI32Type(), 2 * bins, indices), std::ssize(batch));
    return llvm::is_contained(signs, -1)
               ? sorted * getTable(all, 2 * bins, signs)
               : sorted;
  }

private:
  /// `[k][q, part][part, s]`, for the frequencies `known` of `period`.
  Tensor getMatrices(ArrayRef<int64_t> known, int64_t period, int64_t radix,
                     int64_t kept) const {
    int64_t width = parts * radix;
    SmallVector<double> table(known.size() * 2 * kept * width);
    double *real = table.data();
    for (int64_t k : known)
      for (int64_t q : llvm::seq(kept)) {
        double *imaginary = real + width;
        for (int64_t s : llvm::seq(radix)) {
          auto root = getRoot(sign * s * (k + period * q), period * radix);
          real[s] = root.real();
          imaginary[s] = root.imag();
          if (parts == 2) {
            real[radix + s] = -root.imag();
            imaginary[radix + s] = root.real();
          }
        }
        real += 2 * width;
      }
    return getTable(state, {std::ssize(known), 2 * kept, width}, table);
  }

  /// `[k][1][s]`, for the last stage.
  Complex getTwiddleFactors(int64_t radix) const {
    SmallVector<double> real, imaginary;
    for (int64_t k : frequencies)
      for (int64_t s : llvm::seq(radix)) {
        auto root = getRoot(sign * s * k, length);
        real.push_back(root.real());
        imaginary.push_back(root.imag());
      }
    Ints shape{std::ssize(frequencies), 1, radix};
    return {getTable(state, shape, real), getTable(state, shape, imaginary)};
  }

  void advance(int64_t radix, int64_t kept) {
    for (int64_t k : std::exchange(frequencies, {}))
      for (int64_t q : llvm::seq(kept))
        frequencies.push_back(k + span * q);
    span *= radix;
    parts = 2;
  }

  /// `[signal][k][part][j]`, in any shape that has those elements.
  Tensor state;
  int64_t sign, length, parts, span = 1;
  /// Each `k` of the state, in the order in which they are stored.
  Ints frequencies{0};
};
} // namespace

Tensor transformByTables(Complex x, Direction direction, int64_t bins) {
  Ints radices = chooseRadices(x.real.getDim(-1).getStaticSize());
  Stages stages(x, direction);
  for (auto [i, radix] : llvm::enumerate(ArrayRef(radices).drop_back()))
    stages.join(radix, i == 0 && !x.imaginary ? radix / 2 + 1 : radix);
  stages.joinLast(radices.back(), radices.size() == 1 ? bins : radices.back());
  return stages.sort(ArrayRef(x.real.getShape()).drop_back(), bins);
}

} // namespace kiln::composite
