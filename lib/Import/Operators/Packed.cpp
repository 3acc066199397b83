// Imports the operators whose bytes each hold several elements.

#include "Gguf.h"
#include "Operators.h"
#include "kiln/Composite/ControlFlow.h"
#include "kiln/Composite/Narrow.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Quantization.h"

#include <numeric>

namespace kiln::onnx {

using enum ShapeConstraint::Relation;

//===----------------------------------------------------------------------===//
// ONNX Runtime's weights
//===----------------------------------------------------------------------===//

/// Splits each byte into its fields along the last axis, the lowest first. With
/// `centres`, the middle of their range becomes the zero of signed bytes.
static Tensor unpackBits(Tensor bytes, int64_t bits, bool centres = false) {
  GraphBuilder &b = bytes.getBuilder();
  Shape shape = bytes.getShape();
  if (!b.require(bytes.getElementType().isUnsignedInteger(8) && !shape.empty(),
                 "packed data must be a tensor of uint8"))
    return {b};
  shape.back() = shape.back() * (8 / bits);
  Type type = centres ? b.ops.getI8Type() : bytes.getElementType();
  int middle = centres ? 1 << (bits - 1) : 0;
  if (std::optional<ConstantData> data = getConstantData(bytes.getValue()))
    return b.getConstant(
        unpackFields(RankedTensorType::get(getStaticShape(shape), type), *data,
                     bits, /*flipped=*/0, middle));
  Tensor shifts = (b.getIota(8 / bits) * bits).cast(bytes.getElementType());
  Tensor fields =
      bitwise(BitwiseKind::Shr, bytes.unsqueeze(bytes.getRank()), shifts);
  return ((fields & ((1 << bits) - 1)) - middle).cast(type).reshape(shape);
}

static int64_t readBits(Node &node, GraphBuilder &b) {
  int64_t bits = node.getInt("bits", 4);
  return b.require(bits == 2 || bits == 4 || bits == 8,
                   "bits must be 2, 4 or 8")
             ? bits
             : 8;
}

static void importMatMulNBits(Node &node, GraphBuilder &b) {
  constexpr int64_t kAllowsBytes = 4;
  int64_t rows = node.getInt("N"), depth = node.getInt("K"),
          bits = readBits(node, b), block = node.getInt("block_size");
  if (!b.require(rows > 0 && depth > 0 && block > 0,
                 "N, K and block_size must be positive"))
    return;
  Shape groups{rows, llvm::divideCeilSigned(depth, block)};
  Tensor x = node.getFloatInput(0), zeros = node.getOptional(3);
  Tensor scales = node.getInput(2).reshape(groups);
  auto inRows = [&](Tensor fields, const Dim &length) {
    return fields
        .reshape({rows, Dim::floorDiv(Dim::product(fields.getShape()), rows)})
        .slice(1, 0, length);
  };
  Tensor levels = inRows(unpackBits(node.getInput(1), bits, !zeros), depth);
  bool isInteger = zeros && !zeros.isFloat();
  Tensor weight = dequantizeGroups(
      {levels, scales,
       isInteger ? inRows(unpackBits(zeros, bits), groups[1]) : Tensor(b)},
      1, block);
  if (node.getInt("accuracy_level", 0) == kAllowsBytes && weight)
    weight.getValue().getDefiningOp()->setAttr(
        kActivationsAttr, b.ops.getStringAttr(kBytesByGroup));
  if (zeros && !isInteger)
    weight = weight - (zeros.reshape(groups) * scales)
                          .gather(b.getIota(depth) / Dim(block), 1);
  Tensor product = matmul(x, weight.transpose({1, 0}));
  Tensor bias = node.getOptional(5);
  node.setOutput(bias ? product + bias : product);
}

static void importGatherBlockQuantized(Node &node, GraphBuilder &b) {
  Tensor table = node.getInput(0), scales = node.getFloatInput(2),
         zeros = node.getOptional(3);
  int64_t rank = table.getRank(), bits = readBits(node, b);
  int64_t axis = normalizeAxis(b, node.getInt("quantize_axis", 1), rank);
  b.require(node.getType(0).isInteger() &&
                (!zeros || node.getType(3) == node.getType(0)),
            "the data and any zero points must be integers of one type");
  if (!isNarrow(node.getType(0))) {
    b.require(axis == rank - 1, "uint8 is quantised along the last axis");
    table = unpackBits(table, bits, !zeros);
    if (zeros)
      zeros = unpackBits(zeros, bits).slice(axis, 0, scales.getDim(axis));
  }
  node.setOutput(
      dequantizeGroups({table, scales, zeros}, axis,
                       node.getInt("block_size", 128))
          .gather(node.getInput(1),
                  normalizeAxis(b, node.getInt("gather_axis", 0), rank)));
}

/// What the codes of bitsandbytes stand for, in units of a block's magnitude.
constexpr float kFp4[] = {
    0,     1 / 192.0F,  2 / 3.0F,  1,  1 / 3.0F,  0.5F,  1 / 6.0F,  0.25F,
    -0.0F, -1 / 192.0F, -2 / 3.0F, -1, -1 / 3.0F, -0.5F, -1 / 6.0F, -0.25F};
constexpr float kNf4[] = {
    -1,           -0.6961928F,  -0.52507305F,  -0.3949175F,
    -0.28444138F, -0.18477343F, -0.091050036F, 0,
    0.0795803F,   0.1609302F,   0.2461123F,    0.33791524F,
    0.44070983F,  0.562617F,    0.72295684F,   1};

/// `table[codes]` as a tree of choices, each by one bit. Unlike a gather, that
/// takes whole vectors.
static Tensor choose(ArrayRef<float> table, ArrayRef<Tensor> bits) {
  GraphBuilder &b = bits.front().getBuilder();
  auto entries = llvm::map_to_vector(table, [&](float entry) {
    return b.getScalar(b.ops.getF32Type(), entry);
  });
  for (Tensor bit : bits) {
    for (size_t i = 0; i < entries.size() / 2; ++i)
      entries[i] = where(bit, entries[2 * i + 1], entries[2 * i]);
    entries.truncate(entries.size() / 2);
  }
  return entries.front();
}

/// No quantised kernel takes these uneven levels. So the weights stay packed,
/// in the order of the product's right operand, and each run decodes them.
static void importMatMulBnb4(Node &node, GraphBuilder &b) {
  node.ignore({"training_mode"});
  b.require(node.getFlag("transB", true),
            "transB = 0, which only training uses, is not supported");
  int64_t rows = node.getInt("N"), depth = node.getInt("K"),
          block = node.getInt("block_size"), kind = node.getInt("quant_type");
  if (!b.require(rows > 0 && depth > 0 && block > 0,
                 "N, K and block_size must be positive") ||
      !b.require(!llvm::errorToBool(checkShape({rows, depth})),
                 "N and K are too large") ||
      !b.require(kind == 0 || kind == 1,
                 "quant_type must be 0 for FP4 or 1 for NF4"))
    return;
  Tensor x = node.getFloatInput(0), packed = node.getInput(1).flatten(),
         magnitudes = node.getFloatInput(2).flatten();
  b.check(packed.getDim(0), Equal, llvm::divideCeilSigned(rows * depth, 2),
          "B has {0} bytes, but N and K need {1}");
  b.check(magnitudes.getDim(0), Equal,
          llvm::divideCeilSigned(rows * depth, block),
          "absmax has {0} entries, but there are {1} blocks");

  // A block may span rows. A run is the longest part of one that never does.
  int64_t run = std::gcd(depth, block), runs = depth / run;
  Tensor scales = magnitudes;
  if (run != block)
    scales = scales.gather(b.getIota(rows * runs) / Dim(block / run), 0);
  scales = scales.reshape({rows, runs, 1, 1}).moveAxis(0, 3);
  // The file has the first code of a byte in its high half. Here a byte pairs a
  // code in the first half of a run with one in the second.
  int64_t perByte = run % 2 == 0 ? 2 : 1;
  Tensor codes = reverse(unpackBits(packed.unsqueeze(1), 4), 1)
                     .flatten()
                     .slice(0, 0, rows * depth)
                     .reshape({rows, runs, perByte, run / perByte});
  if (perByte == 2)
    codes = codes.slice(2, 0, 1) |
            bitwise(BitwiseKind::Shl, codes.slice(2, 1, 1), 4);
  Tensor shifts = (b.getIota(perByte) * 4).cast(codes.getElementType());
  codes = bitwise(BitwiseKind::Shr, codes.moveAxis(0, 3), shifts.alignTo(1, 4));
  codes = atRunTime(codes).cast(b.ops.getI32Type());
  auto bits = llvm::map_to_vector(llvm::seq(4), [&](int bit) {
    return isLess(bitwise(BitwiseKind::Shl, codes, 31 - bit), 0);
  });
  Tensor weight = (choose(kind == 0 ? kFp4 : kNf4, bits) * scales.widen())
                      .cast(x.getElementType())
                      .reshape({depth, rows});
  node.setOutput(matmul(x, weight));
}

//===----------------------------------------------------------------------===//
// Streams of bits
//===----------------------------------------------------------------------===//

namespace {
/// A group of codes is the digits of one number, which takes `bits`.
struct Packing {
  int64_t radix = 2, groupSize = 1, bits = 1;

  /// What each digit of a group counts.
  Tensor getPowers(GraphBuilder &b) const {
    Shape powers{1};
    while (std::ssize(powers) < groupSize)
      powers.push_back(powers.back() * radix);
    return b.getSizes(powers);
  }
};
} // namespace

static Packing readPacking(Node &node, GraphBuilder &b) {
  Packing packing;
  if (node.has("bits")) {
    int64_t bits = node.getInt("bits");
    return b.require(bits >= 1 && bits <= 8, "bits must be 1 to 8")
               ? Packing{1 << bits, 1, bits}
               : packing;
  }
  int64_t radix = node.getInt("radix"), groupSize = node.getInt("group_size");
  if (!b.require(radix >= 2 && radix <= 256 && groupSize > 0,
                 "radix must be 2 to 256, and group_size positive"))
    return packing;
  int64_t count = 1;
  for (int64_t digit = 0; digit < groupSize; ++digit)
    if (!b.require(!llvm::MulOverflow(count, radix, count),
                   "a group must have fewer than 2^63 values"))
      return packing;
  return {radix, groupSize, llvm::Log2_64_Ceil(count)};
}

/// Reads the last axis as a stream of fields of `from` bits, the lowest bit
/// first, and cuts that into `count` fields of `to` bits.
static Tensor recut(Tensor fields, int64_t from, int64_t to, const Dim &count) {
  GraphBuilder &b = fields.getBuilder();
  int64_t axis = fields.getRank() - 1;
  // The most old fields that a new one can overlap.
  int64_t overlap =
      llvm::divideCeilSigned(from - std::gcd(from, to) + to, from);
  Tensor starts = b.getIota(count) * Dim(to);
  Tensor sources = starts / Dim(from) + b.getIota(overlap).unsqueeze(1);
  Tensor shifts = sources * Dim(from) - starts;
  Tensor parts = fields.pad(Dim(0), Dim(overlap)).gather(sources, axis);
  parts = where(isLess(shifts, 0), bitwise(BitwiseKind::Shr, parts, -shifts),
                bitwise(BitwiseKind::Shl, parts, shifts));
  Tensor mask = b.getSizes(Dim(INT64_MAX >> (63 - to))).reshape({});
  return (parts & mask).reduce(ReduceKind::Sum, axis).squeeze(axis);
}

static bool isWord(Type type) {
  return type.isUnsignedInteger(8) || type.isUnsignedInteger(32);
}

static void importPack(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Packing packing = readPacking(node, b);
  Type word = node.getElementType("output_type", x.getElementType());
  int64_t axis = node.getAxis(-1, x.getRank()), last = x.getRank() - 1;
  if (!b.require(x.getElementType().isUnsignedInteger(8) && isWord(word),
                 "the codes must be uint8, and the output uint8 or uint32"))
    return;
  Dim length = x.getDim(axis), groups = Dim::ceilDiv(length, packing.groupSize);
  Tensor digits = x.moveAxis(axis, last)
                      .cast(b.ops.getI64Type())
                      .pad(Dim(0), groups * packing.groupSize - length)
                      .reshape(last, 1, {groups, packing.groupSize});
  Tensor numbers = (digits * packing.getPowers(b))
                       .reduce(ReduceKind::Sum, last + 1)
                       .squeeze(last + 1);
  int64_t bits = word.getIntOrFloatBitWidth();
  node.setOutput(recut(numbers, packing.bits, bits,
                       Dim::ceilDiv(groups * packing.bits, bits))
                     .cast(word)
                     .moveAxis(last, axis));
}

static void importUnpack(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Packing packing = readPacking(node, b);
  Dim count = b.readSize(node.getInput(1), "count");
  int64_t axis = node.getAxis(-1, x.getRank()), last = x.getRank() - 1;
  if (!b.require(isWord(x.getElementType()),
                 "the input must be uint8 or uint32"))
    return;
  int64_t bits = x.getElementType().getIntOrFloatBitWidth();
  b.check(0, AtMost, count, "count is {1}, which is negative");
  b.check(count, AtMost, x.getDim(axis) * bits,
          "count is {0}, but the input has only {1} bits");
  Dim groups = Dim::ceilDiv(count, packing.groupSize);
  b.check(x.getDim(axis), Equal, Dim::ceilDiv(groups * packing.bits, bits),
          "the input has {0} words, but count needs {1}");
  Tensor numbers = recut(x.moveAxis(axis, last).cast(b.ops.getI64Type()), bits,
                         packing.bits, groups);
  if (packing.groupSize > 1)
    numbers = (numbers.unsqueeze(last + 1) / packing.getPowers(b) %
               Dim(packing.radix))
                  .merge(last, 2)
                  .slice(last, 0, count);
  node.setOutput(numbers.cast(b.ops.getIntegerType(8, /*isSigned=*/false))
                     .moveAxis(last, axis));
}

static void importDequantizePacked(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Ints shape = node.getInts("shape");
  Type type = node.getElementType("output_dtype", b.ops.getF32Type());
  StringRef format = node.getChoice("format", getGgufFormats());
  b.require(node.has("format"), "attribute 'format' is missing");
  b.require(type.isFloat(), "output_dtype must be a float");
  b.require(x.getElementType().isUnsignedInteger(8) && x.getRank() == 1,
            "the input must be a list of uint8");
  if (b.require(!shape.empty() && !llvm::errorToBool(checkShape(shape)),
                "shape is missing, negative or too large"))
    node.setOutput(decodeGguf(x, format, shape).cast(type));
}

Family getPackedOperators() {
  static constexpr Operator operators[] = {
      {"DequantizePacked", 29, importDequantizePacked,
       "No IQ1, IQ2 or IQ3 format."},
      {"Pack", 29, importPack},
      {"Unpack", 29, importUnpack},
      {"com.microsoft.GatherBlockQuantized", 1, importGatherBlockQuantized},
      {"com.microsoft.MatMulBnb4", 1, importMatMulBnb4,
       "The weights stay in 4 bits, and each run decodes them. No `transB` of "
       "0."},
      {"com.microsoft.MatMulNBits", 1, importMatMulNBits,
       "No `g_idx`. With float zero points, the weights are not kept narrow."},
  };
  return {"Packed weights", operators};
}

} // namespace kiln::onnx
