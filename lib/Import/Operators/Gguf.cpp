// Takes GGUF's blocks apart into integer levels and the scales of their groups,
// so that constant weights reach the quantised kernels.

#include "Gguf.h"
#include "Operators.h"
#include "kiln/Composite/Narrow.h"

#include "llvm/Support/FormatVariadic.h"

namespace kiln::onnx {

static Tensor shiftLeft(Tensor x, const Operand &count) {
  return bitwise(BitwiseKind::Shl, x, count);
}

static Tensor shiftRight(Tensor x, const Operand &count) {
  return bitwise(BitwiseKind::Shr, x, count);
}

namespace {
/// Reads the same field of every block. Each result has a row for each block.
struct Blocks {
  Tensor getBytes(int64_t offset, int64_t count) const {
    return all.slice(1, offset, count);
  }

  /// The fields of `bits` in `count` bytes. Each run of bytes gives all of its
  /// lowest fields, then all of the next, and so on.
  Tensor getFields(int64_t offset, int64_t count, int64_t bits,
                   int64_t run) const {
    Tensor shifts =
        (all.getBuilder().getIota(8 / bits) * bits).cast(all.getElementType());
    Tensor runs = getBytes(offset, count).reshape(1, 1, {count / run, 1, run});
    return (shiftRight(runs, shifts.unsqueeze(1)) & ((1 << bits) - 1))
        .merge(1, 3);
  }

  /// The f16, or with a `width` of 4 the f32, at `offset`.
  Tensor getFloat(int64_t offset, unsigned width = 2) const {
    OpBuilder &ops = all.getBuilder().ops;
    Type word = ops.getIntegerType(8 * width);
    Tensor bits = getBytes(offset, 1).cast(word);
    for (unsigned byte = 1; byte < width; ++byte)
      bits = bits | shiftLeft(getBytes(offset + byte, 1).cast(word), 8 * byte);
    return bits.bitcast(width == 2 ? ops.getF16Type() : ops.getF32Type())
        .widen();
  }

  /// Each byte is a fraction of 256, whose first `digits` in base 3 count.
  Tensor getTrits(int64_t offset, int64_t count, int64_t digits) const {
    GraphBuilder &b = all.getBuilder();
    Tensor powers = b.getSizes({1, 3, 9, 27, 81})
                        .slice(0, 0, digits)
                        .cast(all.getElementType());
    Tensor fractions =
        getBytes(offset, count).unsqueeze(1) * powers.unsqueeze(1);
    return shiftRight(fractions.cast(b.ops.getI16Type()) * 3, 8).merge(1, 2);
  }

  Tensor all;
};

/// `levels * scales + offsets`, where a block has several equal groups. The
/// levels are any integers, whose lowest 8 bits count as a signed byte.
struct Parts {
  Tensor levels, scales, offsets = {levels.getBuilder()};
};

struct Format {
  StringRef name;
  int64_t elements, bytes;
  Parts (*split)(const Blocks &);
};
} // namespace

/// The levels of IQ4, and those of a 4-bit float in units of a half.
constexpr int8_t kUneven[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                              1,    13,   25,  38,  53,  69,  89,  113};
constexpr int8_t kHalves[] = {0, 1,  2,  3,  4,  6,  8,  12,
                              0, -1, -2, -3, -4, -6, -8, -12};

/// Bytes as signed numbers, in f32.
static Tensor toSignedReal(Tensor bytes) {
  OpBuilder &ops = bytes.getBuilder().ops;
  return bytes.cast(ops.getI8Type()).cast(ops.getF32Type());
}

/// `low` with the bits of `high` above its four.
static Tensor join(Tensor low, Tensor high) { return low | shiftLeft(high, 4); }

static Tensor getFiveBits(const Blocks &x, int64_t offset) {
  return join(x.getFields(offset + 4, 16, 4, 16), x.getFields(offset, 4, 1, 1));
}

static Parts splitQ2K(const Blocks &x) {
  Tensor pairs = x.getBytes(0, 16);
  return {x.getFields(16, 64, 2, 32), x.getFloat(80) * toSignedReal(pairs & 15),
          -x.getFloat(82) * toSignedReal(shiftRight(pairs, 4))};
}

static Parts splitQ3K(const Blocks &x) {
  Tensor scales = join(x.getFields(96, 8, 4, 8), x.getFields(104, 4, 2, 4));
  return {x.getFields(32, 64, 2, 32) + x.getFields(0, 32, 1, 32) * 4 - 4,
          x.getFloat(108) * toSignedReal(scales - 32)};
}

/// Q4_K and Q5_K keep eight scales and eight minima of 6 bits in 12 bytes.
static Parts addSixBitScales(const Blocks &x, Tensor levels) {
  auto read = [&](int64_t offset, Tensor low) {
    Tensor first = x.getBytes(offset, 4);
    return toSignedReal(
        concat({first & 63, join(low, shiftRight(first, 6))}, 1));
  };
  Tensor rest = x.getBytes(12, 4);
  return {levels, x.getFloat(0) * read(4, rest & 15),
          -x.getFloat(2) * read(8, shiftRight(rest, 4))};
}

static Parts splitQ5K(const Blocks &x) {
  return addSixBitScales(
      x, join(x.getFields(48, 128, 4, 32), x.getFields(16, 32, 1, 32)));
}

static Parts splitQ6K(const Blocks &x) {
  return {join(x.getFields(0, 128, 4, 64), x.getFields(128, 64, 2, 32)) - 32,
          x.getFloat(208) * toSignedReal(x.getBytes(192, 16))};
}

static Parts splitIq4Xs(const Blocks &x) {
  Tensor scales = join(x.getFields(4, 4, 4, 1), x.getFields(2, 2, 2, 1));
  return {lookUp(kUneven, x.getFields(8, 128, 4, 16)),
          x.getFloat(0) * toSignedReal(scales - 32)};
}

static Parts splitTq1(const Blocks &x) {
  return {concat({x.getTrits(0, 32, 5), x.getTrits(32, 16, 5),
                  x.getTrits(48, 4, 4)},
                 1) -
              1,
          x.getFloat(52)};
}

/// The scale is 2^(e - 128), which for the two least is subnormal.
static Parts splitMxfp4(const Blocks &x) {
  OpBuilder &ops = x.all.getBuilder().ops;
  Tensor e = x.getBytes(0, 1).cast(ops.getI32Type());
  Tensor bits = where(isLess(e, 2), shiftLeft(e + 1, 21), shiftLeft(e - 1, 23));
  return {lookUp(kHalves, x.getFields(1, 16, 4, 16)),
          bits.bitcast(ops.getF32Type())};
}

/// The scales are E4M3 without a sign, and their NaN counts as 0.
static Parts splitNvfp4(const Blocks &x) {
  OpBuilder &ops = x.all.getBuilder().ops;
  Tensor codes = x.getBytes(0, 4).cast(ops.getI32Type());
  Tensor exponent = shiftRight(codes, 3) & 15, fraction = codes & 7;
  Tensor steps = where(isEqual(exponent, 0), fraction * 2,
                       shiftLeft(fraction + 8, exponent));
  return {lookUp(kHalves, x.getFields(4, 32, 4, 8)),
          where(isEqual(codes, 127), 0, steps).cast(ops.getF32Type()) *
              0x1p-11};
}

constexpr Format kFormats[] = {
    {"gguf:q1_0", 128, 18,
     [](const Blocks &x) {
       return Parts{x.getFields(2, 16, 1, 1) * 2 - 1, x.getFloat(0)};
     }},
    {"gguf:q2_0", 64, 18,
     [](const Blocks &x) {
       return Parts{x.getFields(2, 16, 2, 1) - 1, x.getFloat(0)};
     }},
    {"gguf:q4_0", 32, 18,
     [](const Blocks &x) {
       return Parts{x.getFields(2, 16, 4, 16) - 8, x.getFloat(0)};
     }},
    {"gguf:q4_1", 32, 20,
     [](const Blocks &x) {
       return Parts{x.getFields(4, 16, 4, 16), x.getFloat(0), x.getFloat(2)};
     }},
    {"gguf:q5_0", 32, 22,
     [](const Blocks &x) {
       return Parts{getFiveBits(x, 2) - 16, x.getFloat(0)};
     }},
    {"gguf:q5_1", 32, 24,
     [](const Blocks &x) {
       return Parts{getFiveBits(x, 4), x.getFloat(0), x.getFloat(2)};
     }},
    {"gguf:q8_0", 32, 34,
     [](const Blocks &x) { return Parts{x.getBytes(2, 32), x.getFloat(0)}; }},
    {"gguf:q8_1", 32, 36,
     [](const Blocks &x) { return Parts{x.getBytes(4, 32), x.getFloat(0)}; }},
    {"gguf:q2_k", 256, 84, splitQ2K},
    {"gguf:q3_k", 256, 110, splitQ3K},
    {"gguf:q4_k", 256, 144,
     [](const Blocks &x) {
       return addSixBitScales(x, x.getFields(16, 128, 4, 32));
     }},
    {"gguf:q5_k", 256, 176, splitQ5K},
    {"gguf:q6_k", 256, 210, splitQ6K},
    {"gguf:q8_k", 256, 292,
     [](const Blocks &x) {
       return Parts{x.getBytes(4, 256), x.getFloat(0, 4)};
     }},
    {"gguf:iq4_nl", 32, 18,
     [](const Blocks &x) {
       return Parts{lookUp(kUneven, x.getFields(2, 16, 4, 16)), x.getFloat(0)};
     }},
    {"gguf:iq4_xs", 256, 136, splitIq4Xs},
    {"gguf:tq1_0", 256, 54, splitTq1},
    {"gguf:tq2_0", 256, 66,
     [](const Blocks &x) {
       return Parts{x.getFields(0, 64, 2, 32) - 1, x.getFloat(64)};
     }},
    {"gguf:mxfp4", 32, 17, splitMxfp4},
    {"gguf:nvfp4", 64, 36, splitNvfp4},
};

SmallVector<StringRef> getGgufFormats() {
  return llvm::map_to_vector(kFormats, std::mem_fn(&Format::name));
}

Tensor decodeGguf(Tensor bytes, StringRef name, ArrayRef<int64_t> shape) {
  GraphBuilder &b = bytes.getBuilder();
  const Format &format = *llvm::find_if(
      kFormats, [&](const Format &known) { return known.name == name; });
  if (!b.require(shape.back() % format.elements == 0,
                 llvm::formatv("the last size must be a multiple of {0}",
                               format.elements)))
    return {b};
  int64_t count = llvm::product_of(shape) / format.elements;
  b.check(bytes.getDim(0), ShapeConstraint::Relation::Equal,
          count * format.bytes,
          "the input has {0} bytes, but the shape needs {1}");
  auto [levels, scales, offsets] =
      format.split({bytes.reshape({count, format.bytes})});
  if (b.failed())
    return {b};

  int64_t group = format.elements / *scales.getDim(1).getConstant();
  int64_t axis = std::ssize(shape) - 1;
  Shape whole(shape.begin(), shape.end()), groups = whole;
  groups.back() = shape.back() / group;
  Tensor result =
      dequantizeGroups({levels.cast(b.ops.getI8Type()).reshape(whole),
                        scales.reshape(groups),
                        {b}},
                       axis, group);
  if (!offsets)
    return result;
  return result + offsets.reshape(groups).gather(
                      b.getIota(shape.back()) / Dim(group), axis);
}

} // namespace kiln::onnx
