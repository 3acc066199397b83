// Converts to and from the narrow types, by integer arithmetic on the bits of
// an f32 or f64.

#include "kiln/Composite/Narrow.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Rounding.h"

#include <cmath>

namespace kiln::composite {

namespace {
/// A float of a sign, an exponent and a fraction.
struct Layout {
  explicit Layout(Type type)
      : semantics(cast<FloatType>(type).getFloatSemantics()),
        fractionBits(
            static_cast<int>(APFloat::semanticsPrecision(semantics) - 1)),
        leastExponent(APFloat::semanticsMinExponent(semantics)),
        sign(std::ldexp(1,
                        static_cast<int>(type.getIntOrFloatBitWidth() - 1))) {}

  static double getCode(const APFloat &value) {
    return value.bitcastToAPInt().roundToDouble();
  }
  double getLargest() const { return getCode(APFloat::getLargest(semantics)); }
  double getNaN() const { return getCode(APFloat::getNaN(semantics)); }
  bool hasNaN() const { return APFloat::semanticsHasNaN(semantics); }
  bool hasInfinity() const { return APFloat::semanticsHasInf(semantics); }
  /// Whether NaN has the code that would otherwise be -0.
  bool hasOneZero() const { return hasNaN() && getNaN() == sign; }
  /// How far apart the subnormals lie.
  double getStep() const { return std::ldexp(1, leastExponent - fractionBits); }
  /// What separates the exponents' biases, in the bits of `wide`.
  double getRebias(const Layout &wide) const {
    return std::ldexp(leastExponent - wide.leastExponent, wide.fractionBits);
  }

  const llvm::fltSemantics &semantics;
  int fractionBits, leastExponent;
  double sign;
};
} // namespace

/// The least and greatest power of two in f8E8M0FNU are 2^-127 and 2^127.
constexpr int kPowerBias = 127;
constexpr double kPowerNaN = 255;

static Tensor shiftLeft(Tensor x, int count) {
  return bitwise(BitwiseKind::Shl, x, count);
}

static Tensor shiftRight(Tensor x, int count) {
  return bitwise(BitwiseKind::Shr, x, count);
}

static Tensor getBits(Tensor x) {
  return x.bitcast(x.getBuilder().ops.getIntegerType(
      x.getElementType().getIntOrFloatBitWidth()));
}

static Tensor isNaN(Tensor x) { return compare(CompareKind::Ne, x, x); }

/// `x` in f32, or in f64 if that would round it.
static Tensor toReal(Tensor x) {
  Type type = x.getElementType();
  // A result of 16 bits may have kept more digits until now.
  if (x && has16BitFloats(x.getValue()))
    x = x.apply<CastOp>(type);
  bool fits = type.getIntOrFloatBitWidth() <= (x.isFloat() ? 32 : 16);
  OpBuilder &ops = x.getBuilder().ops;
  return x.cast(fits ? ops.getF32Type() : ops.getF64Type());
}

static Tensor encodeFloat(Tensor x, const Layout &to, bool saturates) {
  Layout from(x.getElementType());
  Tensor magnitude = x.apply<AbsOp>();
  int dropped = from.fractionBits - to.fractionBits;
  Tensor bits = getBits(magnitude) - to.getRebias(from);
  Tensor isOdd = shiftRight(bits, dropped) & 1;
  Tensor normal =
      shiftRight(bits + isOdd + (std::ldexp(1, dropped - 1) - 1), dropped);
  Tensor subnormal = math(MathKind::Round, magnitude * (1 / to.getStep()));
  Tensor code = where(isLess(magnitude, std::ldexp(1, to.leastExponent)),
                      subnormal.cast(normal.getElementType()), normal);

  // The code after the largest is infinity, or failing that NaN.
  code = minimum(code, to.getLargest() + (!saturates && to.hasNaN() ? 1 : 0));
  if (to.hasNaN())
    code = where(isNaN(x), to.getNaN(), code);
  Tensor isNegative = isLess(getBits(x), 0);
  if (to.hasOneZero())
    isNegative = isNegative & isLess(0, code);
  return where(isNegative, code | to.sign, code);
}

/// The sign is ignored.
static Tensor encodePower(Tensor x, const Encoding &encoding) {
  // Every power is a normal f64.
  Tensor magnitude = x.cast(x.getBuilder().ops.getF64Type()).apply<AbsOp>();
  Layout wide(magnitude.getElementType());
  Tensor limited =
      clamp(magnitude, std::ldexp(1, -kPowerBias), std::ldexp(1, kPowerBias));
  double unit = std::ldexp(1, wide.fractionBits);
  double carry = encoding.rounding == Encoding::Rounding::Up        ? unit - 1
                 : encoding.rounding == Encoding::Rounding::Nearest ? unit / 2
                                                                    : 0;
  Tensor code = shiftRight(getBits(limited) + carry, wide.fractionBits) -
                (1 - wide.leastExponent - kPowerBias);
  return where(encoding.saturates
                   ? isNaN(magnitude)
                   : compare(CompareKind::Ne, limited, magnitude),
               kPowerNaN, code);
}

static Tensor encodeInteger(Tensor x, Type type) {
  if (!x.isFloat())
    return fromBits(x.cast(getContainer(type)), type);
  x = toReal(x);
  double count = 1U << type.getIntOrFloatBitWidth();
  double least = type.isUnsignedInteger() ? 0 : -count / 2;
  return where(isLess(least - 1, x) & isLess(x, least + count), x, 0)
      .cast(getContainer(type));
}

Tensor encode(Tensor x, Type type, const Encoding &encoding) {
  if (type.isInteger())
    return encodeInteger(x, type);
  x = toReal(x);
  if (isa<Float8E4M3FNType>(type) && encoding.saturates)
    return x.cast(type);
  Tensor codes = isa<Float8E8M0FNUType>(type)
                     ? encodePower(x, encoding)
                     : encodeFloat(x, Layout(type), encoding.saturates);
  return codes.cast(x.getBuilder().ops.getIntegerType(8, /*isSigned=*/false))
      .bitcast(getContainer(type));
}

static Tensor decodeFloat(Tensor codes, const Layout &from) {
  Type f32 = codes.getBuilder().ops.getF32Type();
  Layout to(f32);
  Tensor rest = codes & (from.sign - 1);
  Tensor normal =
      shiftLeft(rest, to.fractionBits - from.fractionBits) + from.getRebias(to);
  Tensor magnitude =
      where(isLess(rest, std::ldexp(1, from.fractionBits)),
            rest.cast(f32) * from.getStep(), normal.bitcast(f32));
  if (double infinity = from.getLargest() + 1; from.hasInfinity())
    magnitude = where(isLess(infinity, rest), NAN,
                      where(isEqual(rest, infinity), INFINITY, magnitude));
  if (from.hasOneZero())
    magnitude = where(isEqual(codes, from.sign), NAN, magnitude);
  return where(isLess(codes, from.sign), magnitude, -magnitude);
}

static Tensor decodePower(Tensor codes) {
  Type f32 = codes.getBuilder().ops.getF32Type();
  int fractionBits = Layout(f32).fractionBits;
  // The least power is a subnormal f32.
  Tensor bits =
      maximum(shiftLeft(codes, fractionBits), std::ldexp(1, fractionBits - 1));
  return where(isEqual(codes, kPowerNaN), NAN, bits.bitcast(f32));
}

Tensor decode(Tensor codes, Type type) {
  if (!codes || !isNarrow(type) || type.isInteger())
    return codes;
  OpBuilder &ops = codes.getBuilder().ops;
  if (isa<Float8E4M3FNType>(type))
    return codes.cast(ops.getF32Type());
  codes = codes.cast(ops.getI32Type());
  return isa<Float8E8M0FNUType>(type) ? decodePower(codes)
                                      : decodeFloat(codes, Layout(type));
}

Tensor fromBits(Tensor bytes, Type type) {
  bytes = bytes.bitcast(getContainer(type));
  unsigned bits = type.getIntOrFloatBitWidth();
  if (bits >= 8)
    return bytes;
  Tensor field = bytes & ((1 << bits) - 1);
  int sign = 1 << (bits - 1);
  return type.isSignlessInteger()
             ? bitwise(BitwiseKind::Xor, field, sign) - sign
             : field;
}

Tensor toBits(Tensor codes, Type type) {
  if (isNarrow(type) && type.isSignlessInteger())
    return codes & ((1 << type.getIntOrFloatBitWidth()) - 1);
  // `kiln.bitcast` makes this type, but does not take it.
  if (isa<Float8E4M3FNType>(type))
    return encodeFloat(decode(codes, type), Layout(type), /*saturates=*/true)
        .cast(codes.getBuilder().ops.getI8Type());
  return codes;
}

Tensor lookUp(ArrayRef<int8_t> table, Tensor codes) {
  GraphBuilder &b = codes.getBuilder();
  Type i8 = b.ops.getI8Type();
  if (!codes)
    return codes;
  // Folding a gather would first make an index of four bytes for each code.
  if (std::optional<ConstantData> data = getConstantData(codes.getValue()))
    return b.getConstant(
        getConstantAttr(data->type.clone(i8), [&](MutableArrayRef<char> bytes) {
          for (auto [index, byte] : llvm::enumerate(bytes))
            byte = table[data->load<uint8_t>(static_cast<int64_t>(index))];
        }));
  auto type = RankedTensorType::get(std::ssize(table), i8);
  return b.getConstant(DenseElementsAttr::get(type, table))
      .gather(codes.cast(b.ops.getI32Type()), 0);
}

Tensor atRunTime(Tensor wide) {
  constexpr int64_t kWorthKeeping = 4096;
  GraphBuilder &b = wide.getBuilder();
  if (wide && Dim::product(wide.getShape()).getConstant() > kWorthKeeping)
    wide.getValue().getDefiningOp()->setAttr(kAtRunTimeAttr,
                                             b.ops.getUnitAttr());
  return wide;
}

} // namespace kiln::composite
