// Imports the quantisation operators as plain arithmetic on wider types.

#include "Operators.h"

namespace kiln::onnx {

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

/// Rounds ties to even, adds any zero point, and saturates.
static Tensor quantize(Tensor scaled, Tensor zeroPoint, Type type) {
  Tensor rounded = math(MathKind::Round, scaled).widen();
  if (zeroPoint)
    rounded = rounded + zeroPoint.cast(rounded.getElementType());
  return rounded.cast(type);
}

/// `x` minus any zero point, in 32 bits.
static Tensor centre(Tensor x, Tensor zeroPoint) {
  GraphBuilder &b = x.getBuilder();
  b.require(!x.isFloat(), "quantised data must hold integers");
  x = x.cast(b.ops.getI32Type());
  return zeroPoint ? x - zeroPoint.cast(b.ops.getI32Type()) : x;
}

static Type getUInt8(GraphBuilder &b) {
  return b.ops.getIntegerType(8, /*isSigned=*/false);
}

static void importQuantize(Node &node, GraphBuilder &b) {
  node.ignore({"saturate"});
  Tensor x = node.getInput(0), scale = readParameter(node, 1, x),
         zeroPoint = readParameter(node, 2, x);
  Type type = node.getElementType(
      "output_dtype", zeroPoint ? zeroPoint.getElementType() : getUInt8(b));
  b.require(type.isInteger(), "quantised data must hold integers");
  Type precision =
      node.getElementType("precision", scale.isFloat() ? scale.getElementType()
                                                       : b.ops.getF32Type());
  node.setOutput(
      quantize(x.cast(precision) / scale.cast(precision), zeroPoint, type));
}

static void importDequantize(Node &node, GraphBuilder &) {
  Tensor x = node.getInput(0), scale = readParameter(node, 1, x);
  Tensor real =
      centre(x, readParameter(node, 2, x)).cast(scale.widen().getElementType());
  node.setOutput(
      (real * scale.widen())
          .cast(node.getElementType("output_dtype", scale.getElementType())));
}

Quantized quantizeDynamically(Tensor x) {
  Type type = getUInt8(x.getBuilder());
  Tensor low = minimum(x.reduce(ReduceKind::Min), 0);
  Tensor high = maximum(x.reduce(ReduceKind::Max), 0);
  Tensor scale = where(isEqual(low, high), 1, (high - low) / 255);
  Tensor zeroPoint = quantize(-low / scale, {x.getBuilder()}, type);
  return {quantize(x / scale, zeroPoint, type), scale, zeroPoint};
}

static void importDynamicQuantize(Node &node, GraphBuilder &) {
  auto [data, scale, zeroPoint] = quantizeDynamically(node.getFloatInput(0));
  node.setOutput(data);
  node.setOutput(scale, 1);
  node.setOutput(zeroPoint, 2);
}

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

/// Brings sums in units of `scale` to the scale and zero point of inputs 6
/// and 7.
static Tensor requantize(Node &node, Tensor sums, Tensor scale) {
  Tensor zeroPoint = node.getInput(7).reshape({});
  Tensor factor = scale / node.getFloatInput(6).widen().reshape({});
  return quantize(sums.cast(factor.getElementType()) * factor, zeroPoint,
                  zeroPoint.getElementType());
}

static void importQLinearMatMul(Node &node, GraphBuilder &) {
  Tensor sums = multiplyQuantized(node.getInput(0), node.getInput(2),
                                  node.getInput(3), node.getInput(5));
  node.setOutput(requantize(
      node, sums, perRow(node.getInput(1).widen()) * node.getInput(4).widen()));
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
  node.setOutput(requantize(node, sums, scale));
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
  };
  return {"Quantisation", operators};
}

} // namespace kiln::onnx
