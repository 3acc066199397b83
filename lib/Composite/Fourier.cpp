// Fourier transforms of any length, in O(n log n).
//
// A static length with small factors has tables (FourierTables.cpp), and any
// other length with small factors finds its radices in a loop. A length with a
// large prime factor becomes a convolution, of a length that has none.

#include "FourierTables.h"
#include "kiln/Composite/ControlFlow.h"

#include <numbers>

namespace kiln::composite {

using enum ShapeConstraint::Relation;

/// Squares of positions must fit 64 bits.
constexpr int64_t kMaxLength = INT32_MAX;
constexpr int64_t kMaxLoopRadix = 32;
constexpr int64_t kLoopPrimes[] = {2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31};

//===----------------------------------------------------------------------===//
// Complex numbers
//===----------------------------------------------------------------------===//

static int64_t getLastAxis(Tensor x) { return x.getRank() - 1; }

static Tensor getImaginary(Complex z) {
  GraphBuilder &b = z.real.getBuilder();
  return z.imaginary ? z.imaginary
                     : b.getScalar(z.real.getElementType(), 0)
                           .broadcast(z.real.getShape());
}

/// Only `lhs` may be real.
static Complex operator*(Complex lhs, Complex rhs) {
  if (!lhs.imaginary)
    return {lhs.real * rhs.real, lhs.real * rhs.imaginary};
  return {lhs.real * rhs.real - lhs.imaginary * rhs.imaginary,
          lhs.real * rhs.imaginary + lhs.imaginary * rhs.real};
}

/// Cuts the last axis to `length`, or pads it with zeros.
static Complex fit(Complex z, const Dim &length) {
  return z.map([&](Tensor part) {
    return part.pad({0}, length - part.getDim(-1))
        .reshape(getLastAxis(part), 1, length);
  });
}

/// `[..., 2 * n]`, with each real part before its imaginary part.
static Tensor interleave(Complex z) {
  Shape shape = z.real.getShape();
  shape.insert(shape.begin(), 1);
  int64_t rank = z.real.getRank();
  return concat({z.real.broadcast(shape), z.imaginary.broadcast(shape)}, 0)
      .moveAxis(0, rank)
      .merge(rank - 1, 2);
}

static Complex deinterleave(Tensor pairs, const Dim &length) {
  return {pairs.slice(getLastAxis(pairs), 0, length, /*stride=*/2),
          pairs.slice(getLastAxis(pairs), 1, length, /*stride=*/2)};
}

/// e^(±2πi * k / n) for each `k` of `exponents`, in `type`. Whole quarter turns
/// are taken out in integers, as the error of an angle grows with it.
static Complex getRoots(Tensor exponents, const Dim &n, Direction direction,
                        Type type) {
  Tensor k = exponents % n, quarters = (8 * k + n) / (2 * n);
  Tensor rest =
      (4 * k - quarters * n).cast(Float64Type::get(type.getContext()));
  Tensor angles = rest / n * (std::numbers::pi / 2);
  Tensor cos = math(MathKind::Cos, angles).cast(type),
         sin = math(MathKind::Sin, angles).cast(type);
  Tensor isOdd = isEqual(quarters & 1, 1);
  Tensor sign = (1 - (quarters & 2)).cast(type);
  return {where(isOdd, -sin, cos) * sign,
          where(isOdd, cos, sin) * sign * static_cast<int>(direction)};
}

static Complex lookUp(Complex table, Tensor positions) {
  return table.map([&](Tensor part) { return part.gather(positions, 0); });
}

//===----------------------------------------------------------------------===//
// Radices that are found when the model runs
//===----------------------------------------------------------------------===//

/// Whether `length` is a product of `kLoopPrimes`.
static Dim hasLoopRadices(GraphBuilder &b, const Dim &length) {
  if (std::optional<int64_t> known = length.getConstant())
    return isProductOf(*known, kMaxLoopRadix) ? 1 : 0;
  Shape powers, primes;
  for (int64_t prime : kLoopPrimes)
    for (int64_t power = prime; power <= kMaxLength; power *= prime) {
      powers.push_back(power);
      primes.push_back(prime);
    }
  Tensor factors =
      where(isEqual(length % b.getSizes(powers), 0), b.getSizes(primes), 1);
  return b.readSize(isEqual(factors.reduce(ReduceKind::Prod), length),
                    "the length");
}

/// One stage of Stockham's transform, which sorts as it goes. `z` is
/// `[signal][part][j][k]`, for the `done` frequencies `k` that are settled.
static Tensor splitOff(Tensor z, Complex roots, const Dim &radix,
                       const Dim &done) {
  GraphBuilder &b = z.getBuilder();
  Shape shape = z.getShape();
  Dim length = shape[2], stride = Dim::floorDiv(length, radix);
  Dim rest = Dim::floorDiv(stride, done);
  b.noteDimensions({radix, done, stride, rest});

  Tensor digits = b.getIota(radix);
  Complex w = lookUp(roots, digits.unsqueeze(1) * digits % radix * stride);
  Tensor matrix = concat(
      {concat({w.real, -w.imaginary}, 1), concat({w.imaginary, w.real}, 1)}, 0);
  z = multiplyInFull(matrix, z.reshape({shape[0], 2 * radix, stride}));

  // [q][j][k] becomes [j][q][k].
  Tensor order =
      b.getIota(length).reshape({radix, rest, done}).transpose({1, 0, 2});
  Tensor exponents = b.getIota(rest).alignTo(0, 3) * digits.unsqueeze(1) * done;
  return rotate(
      z.reshape(shape).gather(order.reshape(length), 2),
      lookUp(roots, exponents.broadcast({rest, radix, done}).reshape(length)));
}

static Complex transformInLoop(Complex x, Direction direction) {
  GraphBuilder &b = x.real.getBuilder();
  Shape shape = x.real.getShape();
  Dim length = shape.back(), rows = Dim::product(ArrayRef(shape).drop_back());
  Complex roots =
      getRoots(b.getIota(length), length, direction, x.real.getElementType());
  auto step = [&](const Dim &, ArrayRef<Tensor> states) -> Iteration {
    Tensor done = states[1], radices = b.getSizes(llvm::to_vector_of<Dim>(
                                 getRange(1, kMaxLoopRadix + 1)));
    Tensor radix = where(isEqual(length % (done * radices), 0), radices, 1)
                       .reduce(ReduceKind::Max);
    Dim chosen = b.readSize(radix, "the radix");
    Dim settled = b.readSize(done, "the radices so far");
    return {
        .states = {splitOff(states[0], roots, chosen, settled), done * radix},
        .goesOn = b.ifLess(settled * chosen, length, 1, 0)};
  };
  Tensor z = concat({x.real, getImaginary(x)}, getLastAxis(x.real));
  SmallVector<Tensor> states = buildLoop(
      b, INT64_MAX,
      {z.reshape({rows, 2, length}), b.getScalar(b.ops.getI64Type(), 1)}, step);
  if (states.empty())
    return {b, b};
  z = states[0].reshape(z.getShape());
  return {z.slice(getLastAxis(z), 0, length),
          z.slice(getLastAxis(z), length, length)};
}

/// For a length that has only small factors.
static Complex transformByRadices(Complex x, Direction direction) {
  Dim length = x.real.getDim(-1);
  if (!hasTables(length))
    return transformInLoop(x, direction);
  return deinterleave(transformByTables(x, direction, length.getStaticSize()),
                      length);
}

//===----------------------------------------------------------------------===//
// Large prime factors
//===----------------------------------------------------------------------===//

/// `length`, rounded up to at most 16 times a power of two.
static Dim roundUpToRadices(GraphBuilder &b, const Dim &length) {
  Tensor size = b.getSizes(length).cast(b.ops.getF64Type());
  Tensor bits = math(MathKind::Ceil, size.apply<LogOp>() / std::numbers::ln2);
  Tensor unit = bitwise(BitwiseKind::Shl, 1,
                        maximum(bits - 4, 0).cast(b.ops.getI64Type()));
  Tensor units = math(MathKind::Ceil, size / unit.cast(size.getElementType()));
  // Going through floats makes the product one symbol.
  Dim rounded = b.readSize(
      (units * unit.cast(size.getElementType())).cast(b.ops.getI64Type()),
      "the padded length");
  b.noteDimensions(rounded);
  return rounded;
}

/// Bluestein's algorithm. As 2jk = j² + k² - (k - j)², the transform is a
/// convolution with a chirp, between two multiplications by its conjugate.
static Complex transformByChirp(Complex x, Direction direction) {
  GraphBuilder &b = x.real.getBuilder();
  Dim length = x.real.getDim(-1), padded = roundUpToRadices(b, 2 * length - 1);
  Tensor positions = b.getIota(length);
  Complex chirp = getRoots(positions * positions, 2 * length, direction,
                           x.real.getElementType());
  Tensor taps = b.getIota(padded), distances = minimum(taps, padded - taps);
  Complex filter =
      lookUp({chirp.real, -chirp.imaginary}, minimum(distances, length - 1))
          .map([&](Tensor part) {
            return where(isLess(distances, length), part / padded, 0);
          });
  Complex product =
      transformByRadices(fit(x * chirp, padded), Direction::Forward) *
      transformByRadices(filter, Direction::Forward);
  return fit(transformByRadices(product, Direction::Inverse), length) * chirp;
}

static Complex transform(Complex x, Direction direction) {
  GraphBuilder &b = x.real.getBuilder();
  Dim length = x.real.getDim(-1);
  if (hasTables(length))
    return transformByRadices(x, direction);
  if (length.isAtMost(kMaxTabulatedLength) && length.isConstant())
    return transformByChirp(x, direction);
  SmallVector<Tensor> parts =
      buildIf(b, hasLoopRadices(b, length), [&](bool hasRadices) {
        Complex y = hasRadices ? transformInLoop(x, direction)
                               : transformByChirp(x, direction);
        return SmallVector<Tensor>{y.real, y.imaginary};
      });
  return parts.empty() ? Complex{b, b} : Complex{parts[0], parts[1]};
}

//===----------------------------------------------------------------------===//
// The transforms
//===----------------------------------------------------------------------===//

static bool checkSignal(Complex x, const Dim &length) {
  GraphBuilder &b = x.real.getBuilder();
  b.require(x.real.getRank() > 0, "the signal needs at least one dimension");
  b.require(!x.imaginary ||
                (x.imaginary.getElementType() == x.real.getElementType() &&
                 x.imaginary.getRank() == x.real.getRank()),
            "the real and imaginary parts differ in type or rank");
  if (x.imaginary)
    for (auto [size, other] :
         llvm::zip(x.real.getShape(), x.imaginary.getShape()))
      b.check(size, Equal, other,
              "the real and imaginary parts have the sizes {0} and {1}");
  b.check(1, AtMost, length, "a transform's length must be positive, not {1}");
  b.check(length, AtMost, kMaxLength,
          "a transform's length must be at most {1}, not {0}");
  b.noteDimensions(length);
  return !b.failed();
}

static Complex prepare(Complex x, const Dim &size) {
  Shape shape = x.real.getShape();
  return fit(x.map([&](Tensor part) { return part.reshape(shape).widen(); }),
             size);
}

/// Whether each bin is its own mirror image, and so real for a real signal.
static Tensor isOwnMirror(Tensor bins, const Dim &length) {
  return isEqual(bins, 0) | isEqual(bins * 2, length);
}

static Tensor normalize(Tensor sums, const Dim &length, double norm) {
  GraphBuilder &b = sums.getBuilder();
  if (norm == 0)
    return sums;
  Tensor count = b.getSizes(length).cast(b.ops.getF64Type());
  return sums / pow(count, norm).cast(sums.getElementType());
}

Tensor dft(Complex x, const Dim &length, Direction direction, bool isOneSided,
           double norm) {
  GraphBuilder &b = x.real.getBuilder();
  b.require(!isOneSided || !x.imaginary,
            "a one-sided transform needs a real signal");
  if (!checkSignal(x, length))
    return {b};
  Type type = x.real.getElementType();
  Dim bins = isOneSided ? Dim::floorDiv(length, 2) + 1 : length;
  x = prepare(x, length);
  if (b.failed())
    return {b};
  Tensor pairs = hasTables(length)
                     ? transformByTables(x, direction, bins.getStaticSize())
                     : interleave(fit(transform(x, direction), bins));
  if (!x.imaginary) {
    // Noise in these zeros would flip a phase between π and -π.
    Tensor slots = b.getIota(2 * bins);
    pairs = where(isEqual(slots & 1, 1) &
                      isOwnMirror(bitwise(BitwiseKind::Shr, slots, 1), length),
                  0, pairs);
  }
  return normalize(pairs, length, norm)
      .cast(type)
      .reshape(getLastAxis(pairs), 1, {bins, 2});
}

/// The Hartley transform of a real signal is `real - imaginary` of its
/// spectrum, and is its own inverse. So the way back is a forward transform of
/// real numbers, with half the work of a complex one.
static Tensor synthesizeByHartley(Complex spectrum, const Dim &length) {
  GraphBuilder &b = spectrum.real.getBuilder();
  int64_t last = getLastAxis(spectrum.real);
  Dim bins = spectrum.real.getDim(last), mirrored = length - bins;
  Tensor imaginary =
      where(isOwnMirror(b.getIota(bins), length), 0, spectrum.imaginary);
  auto mirror = [&](Tensor part) {
    return part.slice(last, mirrored, mirrored, /*stride=*/-1);
  };
  Tensor hartley = concat({spectrum.real - imaginary,
                           mirror(spectrum.real) + mirror(spectrum.imaginary)},
                          last);
  if (b.failed())
    return {b};
  Complex sums = transform({hartley, b}, Direction::Forward);
  return sums.real - sums.imaginary;
}

Tensor inverseRealDft(Complex x, const Dim &length, double norm) {
  GraphBuilder &b = x.real.getBuilder();
  if (!checkSignal(x, length))
    return {b};
  Complex spectrum =
      prepare({x.real, getImaginary(x)}, Dim::floorDiv(length, 2) + 1);
  if (b.failed())
    return {b};
  Tensor sums = length.isConstant() && length.isAtMost(kMaxDirectLength)
                    ? synthesizeByTable(spectrum, length.getStaticSize())
                    : synthesizeByHartley(spectrum, length);
  return normalize(sums, length, norm).cast(x.real.getElementType());
}

} // namespace kiln::composite
