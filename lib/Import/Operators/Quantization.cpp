// Imports the quantisation operators, and the quantised ones that ONNX
// Runtime's tools write, as conversions around ordinary ops.

#include "Operators.h"
#include "kiln/Composite/Narrow.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Evaluate.h"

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

static void checkLevels(Tensor levels) {
  if (!isa<Float8E4M3FNType>(levels.getElementType()))
    holdsIntegers(levels.getBuilder(), levels.getElementType());
}

Tensor dequantize(const Quantized &x) {
  checkLevels(x.data);
  return convert<DequantizeOp>(x);
}

/// `x` minus any zero point, in 32 bits.
static Tensor centre(Tensor x, Tensor zeroPoint) {
  GraphBuilder &b = x.getBuilder();
  return dequantize({x, b.getScalar(b.ops.getI32Type(), 1), zeroPoint});
}

Tensor dequantizeGroups(const Quantized &x, int64_t axis, int64_t size) {
  checkLevels(x.data);
  return x.data.apply<DequantizeGroupsOp>(x.scale, x.zeroPoint.getValue(), axis,
                                          size);
}

static Type getUInt8(GraphBuilder &b) {
  return b.ops.getIntegerType(8, /*isSigned=*/false);
}

/// Shapes a scale or zero point of `x` by the node's axis and blocks.
static Tensor spread(Node &node, Tensor parameter, Tensor x) {
  GraphBuilder &b = x.getBuilder();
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

/// The zero point in input `index`, or null if it is a float known to be 0.
static Tensor readZeroPoint(Node &node, size_t index) {
  Tensor zeroPoint = node.getOptional(index);
  if (!zeroPoint || !node.getType(index).isFloat())
    return zeroPoint;
  std::optional<ConstantData> data = getConstantData(zeroPoint.getValue());
  return data && getMagnitude(*data) == 0 ? Tensor(zeroPoint.getBuilder())
                                          : zeroPoint;
}

static Tensor readScale(Node &node, size_t index) {
  return node.getType(index).isFloat() ? node.getNumbers(index)
                                       : node.getFloatInput(index);
}

static bool isNarrowFloat(Type type) {
  return isNarrow(type) && type.isFloat();
}

/// Quantises to any type, narrow or not.
static Tensor quantizeAs(Type type, const Quantized &real, bool saturates) {
  auto [x, scale, zeroPoint] = real;
  if (isa<Float8E4M3FNType>(type) && saturates && !zeroPoint)
    return convert<QuantizeOp>(real, type);
  if (isNarrowFloat(type)) {
    x = x / scale;
    if (zeroPoint)
      x = x + decode(zeroPoint, type).cast(x.getElementType());
    return encode(x, type, {saturates});
  }
  auto convert = isKnownNumber({x, scale, zeroPoint}) &&
                         holdsIntegers(x.getBuilder(), type)
                     ? quantizeNumber
                     : quantize;
  Tensor levels = convert(x, scale, zeroPoint, getContainer(type));
  if (!isNarrow(type))
    return levels;
  double count = 1U << type.getIntOrFloatBitWidth();
  double least = type.isUnsignedInteger() ? 0 : -count / 2;
  return clamp(levels, least, least + count - 1);
}

static void importQuantize(Node &node, GraphBuilder &b) {
  Tensor x = node.getNumbers(0), scale = spread(node, node.getNumbers(1), x),
         zeroPoint = spread(node, readZeroPoint(node, 2), x);
  bool hasZeroPoint = static_cast<bool>(node.getOptional(2));
  Type type = node.getAnyType("output_dtype",
                              hasZeroPoint ? node.getType(2) : getUInt8(b));
  b.require(!hasZeroPoint || node.getType(2) == type,
            "output_dtype must be the type of the zero point");
  Type precision =
      node.getElementType("precision", scale.isFloat() ? scale.getElementType()
                                                       : b.ops.getF32Type());
  node.setOutputAs(
      quantizeAs(type, {x.cast(precision), scale.cast(precision), zeroPoint},
                 node.getFlag("saturate", true)),
      type);
}

/// Where all values of the float `type` are small multiples of its least, turns
/// the codes into those integers, which the quantised kernels take.
static bool convertToLevels(Quantized &x, Type type) {
  const llvm::fltSemantics &semantics =
      cast<FloatType>(type).getFloatSemantics();
  double unit = APFloat::getSmallest(semantics).convertToDouble();
  if (APFloat::getLargest(semantics).convertToDouble() / unit > INT8_MAX)
    return false;
  unsigned bits = type.getIntOrFloatBitWidth();
  auto levels = llvm::map_to_vector(llvm::seq(1U << bits), [&](unsigned code) {
    return static_cast<int8_t>(
        APFloat(semantics, APInt(bits, code)).convertToDouble() / unit);
  });
  x = {lookUp(levels, x.data), x.scale.widen() * unit,
       lookUp(levels, x.zeroPoint)};
  return true;
}

/// For the floats that no `kiln.dequantize` takes.
static Tensor dequantizeFloats(const Quantized &x, Type type) {
  Type i32 = x.data.getBuilder().ops.getI32Type();
  Tensor real =
      decode(x.data.isFloat() ? x.data : atRunTime(x.data.cast(i32)), type);
  if (x.zeroPoint)
    real = real - decode(x.zeroPoint, type);
  Tensor scale = x.scale.widen();
  return real.cast(scale.getElementType()) * scale;
}

static void importDequantize(Node &node, GraphBuilder &b) {
  Quantized x{node.getInput(0), readScale(node, 1), readZeroPoint(node, 2)};
  Type from = node.getType(0);
  Type type = node.getElementType("output_dtype", x.scale.getElementType());
  if (!b.require(!x.zeroPoint || node.getType(2) == from,
                 "the zero point must have the type of the data"))
    return;
  if (x.scale.getElementType() != type)
    x.scale = x.scale.widen();
  bool isNative = !isNarrowFloat(from) || convertToLevels(x, from) ||
                  (isa<Float8E4M3FNType>(from) && !x.zeroPoint);
  int64_t block = node.getInt("block_size", 0);
  if (isNative && block > 0 && !isSingle(x.scale))
    return node.setOutput(
        dequantizeGroups(x, node.getAxis(1, x.data.getRank()), block)
            .cast(type));
  x.scale = spread(node, x.scale, x.data);
  x.zeroPoint = spread(node, x.zeroPoint, x.data);
  bool isNumber =
      !x.data.isFloat() && isKnownNumber({x.data, x.scale, x.zeroPoint});
  Tensor real = !isNative  ? dequantizeFloats(x, from)
                : isNumber ? dequantizeNumber(x)
                           : dequantize(x);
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

/// QLinearMatMul where any of the three matrices holds narrow floats.
static void multiplyNarrowFloats(Node &node) {
  auto read = [&](size_t index) {
    auto shape = [&](Tensor parameter) {
      return index == 0 ? perRow(parameter) : parameter;
    };
    Quantized x{node.getInput(index),
                shape(node.getFloatInput(index + 1).widen()),
                shape(readZeroPoint(node, index + 2))};
    Type type = node.getType(index);
    bool isNative = !isNarrowFloat(type) || (x.data.isFloat() && !x.zeroPoint);
    return isNative ? dequantize(x) : dequantizeFloats(x, type);
  };
  Tensor lhs = read(0), product = matmul(lhs, read(3));
  Tensor zeroPoint = readZeroPoint(node, 7);
  Quantized result{product, node.getFloatInput(6).widen().reshape({}),
                   zeroPoint.reshape({})};
  node.setOutputAs(quantizeAs(node.getType(7), result, /*saturates=*/true),
                   node.getType(7));
}

static void importQLinearMatMul(Node &node, GraphBuilder &) {
  if (isNarrow(node.getType(0)) || isNarrow(node.getType(3)) ||
      isNarrow(node.getType(7)))
    return multiplyNarrowFloats(node);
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
