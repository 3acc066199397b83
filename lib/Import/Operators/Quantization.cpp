// Imports the quantisation operators, and the quantised ones that ONNX
// Runtime's tools write, as conversions around ordinary ops.

#include "kiln/Dialect/Quantization.h"
#include "Operators.h"
#include "kiln/Dialect/Constants.h"

namespace kiln::onnx {

//===----------------------------------------------------------------------===//
// Conversions
//===----------------------------------------------------------------------===//

static bool isSingle(Tensor parameter) {
  return Dim::product(parameter.getShape()) == 1;
}

/// Shapes a scale or zero point, one for all or one along `axis`, to broadcast.
static Tensor alongAxis(Tensor parameter, int64_t axis, int64_t rank) {
  if (!parameter || isSingle(parameter))
    return parameter ? parameter.reshape({}) : parameter;
  return parameter.flatten().alignTo(
      normalizeAxis(parameter.getBuilder(), axis, rank), rank);
}

template <typename Op, typename... Args>
static Tensor convert(const Quantized &operands, const Args &...args) {
  Tensor all[] = {operands.data, operands.scale, operands.zeroPoint};
  GraphBuilder &b = operands.data.getBuilder();
  b.prepareBroadcast(MutableArrayRef(all).drop_back(all[2] ? 0 : 1));
  return b.create<Op>(all[0], all[1], all[2].getValue(), args...);
}

static bool holdsIntegers(GraphBuilder &b, Type type) {
  return b.require(type.isInteger(), "quantised data must hold integers");
}

static Tensor quantize(Tensor x, Tensor scale, Tensor zeroPoint, Type type) {
  holdsIntegers(x.getBuilder(), type);
  return convert<QuantizeOp>({x, scale, zeroPoint}, type);
}

Tensor dequantize(const Quantized &x) {
  holdsIntegers(x.data.getBuilder(), x.data.getElementType());
  return convert<DequantizeOp>(x);
}

/// `x` minus any zero point, in 32 bits.
static Tensor centre(Tensor x, Tensor zeroPoint) {
  GraphBuilder &b = x.getBuilder();
  return dequantize({x, b.getScalar(b.ops.getI32Type(), 1), zeroPoint});
}

static Tensor dequantizeGroups(const Quantized &x, int64_t axis, int64_t size) {
  holdsIntegers(x.data.getBuilder(), x.data.getElementType());
  return x.data.apply<DequantizeGroupsOp>(x.scale, x.zeroPoint.getValue(), axis,
                                          size);
}

static Type getUInt8(GraphBuilder &b) {
  return b.ops.getIntegerType(8, /*isSigned=*/false);
}

/// Input `index`, a scale or zero point of `x`, by the node's axis and blocks.
static Tensor readParameter(Node &node, size_t index, Tensor x) {
  GraphBuilder &b = x.getBuilder();
  Tensor parameter = node.getOptional(index);
  int64_t axis = node.getInt("axis", 1), block = node.getInt("block_size", 0);
  if (!parameter || block <= 0 || isSingle(parameter))
    return alongAxis(parameter, axis, x.getRank());
  axis = normalizeAxis(b, axis, x.getRank());
  return parameter.gather(b.getIota(x.getDim(axis)) / Dim(block), axis);
}

/// A single number is converted at once, as the next node may need to know it.
static bool isKnownNumber(ArrayRef<Tensor> operands) {
  return llvm::all_of(operands, [](Tensor x) {
    return !x || (isSingle(x) && getConstantData(x.getValue()));
  });
}

static Tensor quantizeNumber(Tensor x, Tensor scale, Tensor zeroPoint,
                             Type type) {
  Type wide = x.getBuilder().ops.getF64Type();
  Tensor level = math(MathKind::Round, x / scale).cast(wide);
  return (zeroPoint ? level + zeroPoint.cast(wide) : level).cast(type);
}

static Tensor dequantizeNumber(const Quantized &x) {
  Type wide = x.data.getBuilder().ops.getF64Type();
  Tensor level = x.data.cast(wide);
  return (x.zeroPoint ? level - x.zeroPoint.cast(wide) : level) *
         x.scale.cast(wide);
}

static void importQuantize(Node &node, GraphBuilder &b) {
  node.ignore({"saturate"});
  Tensor x = node.getInput(0), scale = readParameter(node, 1, x),
         zeroPoint = readParameter(node, 2, x);
  Type type =
      getNibbleStorage(node.getInt("output_dtype", 0), b.ops.getContext());
  bool holdsNibbles = type || node.holdsNibbles(2);
  if (!type)
    type = node.getElementType(
        "output_dtype", zeroPoint ? zeroPoint.getElementType() : getUInt8(b));
  Type precision =
      node.getElementType("precision", scale.isFloat() ? scale.getElementType()
                                                       : b.ops.getF32Type());
  auto convert = isKnownNumber({x, scale, zeroPoint}) && holdsIntegers(b, type)
                     ? quantizeNumber
                     : quantize;
  Tensor levels =
      convert(x.cast(precision), scale.cast(precision), zeroPoint, type);
  double least = type.isUnsignedInteger() ? 0 : -8;
  if (holdsNibbles)
    return node.setNibbleOutput(clamp(levels, least, least + 15));
  node.setOutput(levels);
}

static void importDequantize(Node &node, GraphBuilder &) {
  Tensor x = node.getInput(0), scale = node.getFloatInput(1);
  Type type = node.getElementType("output_dtype", scale.getElementType());
  auto widen = [&](Tensor parameter) {
    return parameter.getElementType() == type ? parameter : parameter.widen();
  };
  int64_t block = node.getInt("block_size", 0);
  if (block > 0 && !isSingle(scale))
    return node.setOutput(
        dequantizeGroups({x, widen(scale), node.getOptional(2)},
                         node.getAxis(1, x.getRank()), block)
            .cast(type));
  Quantized given{x, widen(readParameter(node, 1, x)),
                  readParameter(node, 2, x)};
  bool isNumber =
      !x.isFloat() && isKnownNumber({x, given.scale, given.zeroPoint});
  Tensor real = isNumber ? dequantizeNumber(given) : dequantize(given);
  node.setOutput(real.cast(type));
}

Quantized quantizeDynamically(Tensor x) {
  Type type = getUInt8(x.getBuilder());
  Tensor low = minimum(x.reduce(ReduceKind::Min), 0);
  Tensor high = maximum(x.reduce(ReduceKind::Max), 0);
  Tensor scale = where(isEqual(low, high), 1, (high - low) / 255);
  Tensor zeroPoint = quantize(-low, scale, {x.getBuilder()}, type);
  return {quantize(x, scale, zeroPoint, type), scale, zeroPoint};
}

static void importDynamicQuantize(Node &node, GraphBuilder &) {
  auto [data, scale, zeroPoint] = quantizeDynamically(node.getFloatInput(0));
  node.setOutput(data);
  node.setOutput(scale, 1);
  node.setOutput(zeroPoint, 2);
}

//===----------------------------------------------------------------------===//
// Integer products
//===----------------------------------------------------------------------===//

/// A parameter of a left operand, of which a vector has one entry for each row.
static Tensor perRow(Tensor parameter) {
  return parameter.getRank() == 1 ? alongAxis(parameter, 0, 2) : parameter;
}

Tensor multiplyQuantized(Tensor lhs, Tensor lhsZero, Tensor rhs,
                         Tensor rhsZero) {
  if (rhsZero && isSingle(rhsZero))
    rhsZero = rhsZero.reshape({});
  return matmul(centre(lhs, perRow(lhsZero)), centre(rhs, rhsZero));
}

static void importMatMulInteger(Node &node, GraphBuilder &) {
  node.setOutput(multiplyQuantized(node.getInput(0), node.getOptional(2),
                                   node.getInput(1), node.getOptional(3)));
}

/// Brings sums in units of `scale` to the scale of input `index`, and the zero
/// point after it.
static Tensor requantize(Node &node, size_t index, Tensor sums, Tensor scale) {
  Tensor zeroPoint = node.getInput(index + 1).reshape({});
  Tensor factor = scale / node.getFloatInput(index).widen().reshape({});
  Type real = factor.getElementType();
  return quantize(sums.cast(real) * factor,
                  sums.getBuilder().getScalar(real, 1), zeroPoint,
                  zeroPoint.getElementType());
}

static void importQLinearMatMul(Node &node, GraphBuilder &) {
  Tensor sums = multiplyQuantized(node.getInput(0), node.getInput(2),
                                  node.getInput(3), node.getInput(5));
  Tensor scale = perRow(node.getInput(1).widen()) * node.getInput(4).widen();
  node.setOutput(requantize(node, 6, sums, scale));
}

static void importQGemm(Node &node, GraphBuilder &b) {
  auto read = [&](size_t index, StringRef flag) {
    Tensor x = node.getInput(index);
    b.require(x.getRank() == 2, "A and B must be matrices");
    return node.getFlag(flag) ? x.transpose({1, 0}) : x;
  };
  Tensor lhs = read(0, "transA"), rhs = read(3, "transB");
  Tensor sums = multiplyQuantized(lhs, node.getInput(2), rhs, node.getInput(5));
  if (Tensor bias = node.getOptional(6))
    sums = sums + bias;
  Tensor scale = node.getFloatInput(1).reshape({}) * node.getFloat("alpha", 1) *
                 alongAxis(node.getInput(4), 1, 2);
  node.setOutput(node.getOptional(7)
                     ? requantize(node, 7, sums, scale)
                     : sums.cast(scale.getElementType()) * scale);
}

static Tensor convolveQuantized(Node &node, Tensor x, Tensor xZero,
                                Tensor weight, Tensor weightZero, Tensor bias) {
  return convolve(node, centre(x, alongAxis(xZero, 1, x.getRank())),
                  centre(weight, alongAxis(weightZero, 0, weight.getRank())),
                  bias);
}

static void importConvInteger(Node &node, GraphBuilder &b) {
  node.setOutput(convolveQuantized(node, node.getInput(0), node.getOptional(2),
                                   node.getInput(1), node.getOptional(3), {b}));
}

static void importQLinearConv(Node &node, GraphBuilder &) {
  Tensor sums = convolveQuantized(node, node.getInput(0), node.getInput(2),
                                  node.getInput(3), node.getInput(5),
                                  node.getOptional(8));
  Tensor scale = node.getInput(1).reshape({}) *
                 alongAxis(node.getInput(4), 1, sums.getRank());
  node.setOutput(requantize(node, 6, sums, scale));
}

//===----------------------------------------------------------------------===//
// Float operators between conversions
//===----------------------------------------------------------------------===//

static Tensor readSingle(Node &node, size_t index) {
  return alongAxis(node.getOptional(index), 0, 1);
}

/// Input `index`, dequantised by the two after it.
static Tensor readReal(Node &node, size_t index) {
  return dequantize({node.getInput(index), readSingle(node, index + 1),
                     readSingle(node, index + 2)});
}

/// Gives `x` the scale of input `index`, the zero point after it, and the type
/// of input `like`.
static void setLevels(Node &node, Tensor x, size_t index, size_t like = 0) {
  node.setOutput(quantize(x, readSingle(node, index),
                          readSingle(node, index + 1),
                          node.getInput(like).getElementType()));
}

static void importQLinearAdd(Node &node, GraphBuilder &) {
  Tensor lhs = readReal(node, 0);
  setLevels(node, lhs + readReal(node, 3), 6);
}

static void importQLinearMul(Node &node, GraphBuilder &) {
  Tensor lhs = readReal(node, 0);
  setLevels(node, lhs * readReal(node, 3), 6);
}

static void importQLinearWhere(Node &node, GraphBuilder &) {
  Tensor onTrue = readReal(node, 1);
  setLevels(node, where(node.getInput(0), onTrue, readReal(node, 4)), 7, 1);
}

static void importQLinearSigmoid(Node &node, GraphBuilder &) {
  setLevels(node, readReal(node, 0).apply<SigmoidOp>(), 3);
}

static void importQLinearLeakyRelu(Node &node, GraphBuilder &) {
  Tensor x = readReal(node, 0);
  setLevels(node, where(isLess(x, 0), x * node.getFloat("alpha", 0.01F), x), 3);
}

static void importQLinearSoftmax(Node &node, GraphBuilder &) {
  constexpr int64_t kFirstAlongOneAxis = 13;
  Tensor x = readReal(node, 0), rows = x;
  int64_t axis = node.getAxis(-1, x.getRank());
  if (node.getInt("opset") < kFirstAlongOneAxis)
    rows = x.merge(axis, x.getRank() - axis);
  setLevels(node, rows.apply<SoftmaxOp>(axis).reshape(x.getShape()), 3);
}

template <bool IsGlobal>
static void importQLinearPool(Node &node, GraphBuilder &) {
  Tensor x = readReal(node, 0);
  int64_t rank = x.getRank();
  int64_t channels = node.getFlag("channels_last") ? rank - 1 : 1;
  x = x.moveAxis(channels, 1);
  x = IsGlobal ? x.reduce(ReduceKind::Mean, getRange(2, rank))
               : poolAverage(node, x);
  setLevels(node, x.moveAxis(1, channels), 3);
}

static void importQLinearConcat(Node &node, GraphBuilder &) {
  SmallVector<Tensor> parts{readReal(node, 2)};
  for (size_t index = 5; index < node.getNumInputs(); index += 3)
    parts.push_back(readReal(node, index));
  setLevels(node, concat(parts, node.getAxis({}, parts[0].getRank())), 0, 2);
}

//===----------------------------------------------------------------------===//
// Packed weights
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
  if (!node.holdsNibbles(0)) {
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

Family getQuantizationOperators() {
  static constexpr Operator operators[] = {
      {"ConvInteger", 10, importConvInteger},
      {"DequantizeLinear", 10, importDequantize},
      {"DynamicQuantizeLinear", 11, importDynamicQuantize},
      {"MatMulInteger", 10, importMatMulInteger},
      {"QLinearConv", 10, importQLinearConv},
      {"QLinearMatMul", 10, importQLinearMatMul},
      {"QuantizeLinear", 10, importQuantize},
      {"com.microsoft.DequantizeLinear", 1, importDequantize},
      {"com.microsoft.GatherBlockQuantized", 1, importGatherBlockQuantized},
      {"com.microsoft.MatMulNBits", 1, importMatMulNBits,
       "No `g_idx`. With float zero points, the weights are not kept narrow."},
      {"com.microsoft.QGemm", 1, importQGemm},
      {"com.microsoft.QLinearAdd", 1, importQLinearAdd},
      {"com.microsoft.QLinearAveragePool", 1, importQLinearPool<false>},
      {"com.microsoft.QLinearConcat", 1, importQLinearConcat},
      {"com.microsoft.QLinearGlobalAveragePool", 1, importQLinearPool<true>},
      {"com.microsoft.QLinearLeakyRelu", 1, importQLinearLeakyRelu},
      {"com.microsoft.QLinearMul", 1, importQLinearMul},
      {"com.microsoft.QLinearSigmoid", 1, importQLinearSigmoid},
      {"com.microsoft.QLinearSoftmax", 1, importQLinearSoftmax},
      {"com.microsoft.QLinearWhere", 1, importQLinearWhere},
      {"com.microsoft.QuantizeLinear", 1, importQuantize},
  };
  return {"Quantisation", operators};
}

} // namespace kiln::onnx
