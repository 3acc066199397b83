// Imports reductions, the softmax family and the losses built on it.

#include "Operators.h"

#include <limits>

namespace kiln::onnx {

using enum ReduceKind;
using Axes = ArrayRef<int64_t>;

template <ReduceKind Kind>
static Tensor reducePlainly(Tensor x, Axes axes) {
  if (x.isBool())
    x = x.cast(x.getBuilder().ops.getIntegerType(8, /*isSigned=*/false));
  return x.reduce(Kind, axes);
}

static Tensor reduceMean(Tensor x, Axes axes) {
  if (x.isFloat())
    return x.reduce(Mean, axes);
  Dim count = 1;
  for (int64_t axis : axes)
    count = count * x.getDim(axis);
  Tensor sum = x.cast(x.getBuilder().ops.getI64Type()).reduce(Sum, axes);
  return sum / count;
}

static Tensor toReal(Tensor x) {
  return x.isFloat() ? x.widen() : x.cast(x.getBuilder().ops.getF64Type());
}

static Tensor reduceL1(Tensor x, Axes axes) {
  return x.apply<AbsOp>().reduce(Sum, axes);
}

static Tensor reduceSumSquare(Tensor x, Axes axes) {
  x = x.widen();
  return (x * x).reduce(Sum, axes);
}

static Tensor reduceL2(Tensor x, Axes axes) {
  return reduceSumSquare(toReal(x), axes).apply<SqrtOp>();
}

static Tensor reduceLogSum(Tensor x, Axes axes) {
  return toReal(x).reduce(Sum, axes).apply<LogOp>();
}

static Tensor reduceLogSumExp(Tensor x, Axes axes) {
  x = toReal(x);
  // Subtracting an infinite maximum would turn an infinite result into NaN.
  Tensor peak = x.reduce(Max, axes);
  peak = where(
      isEqual(peak.apply<AbsOp>(), std::numeric_limits<double>::infinity()), 0,
      peak);
  return reduceLogSum((x - peak).apply<ExpOp>(), axes) + peak;
}

template <Tensor (*Reduce)(Tensor, Axes)>
static void importReduce(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  Ints axes;
  if (Tensor list =
          node.getList("axes", node.getOpType() == "ReduceSum" ? 13 : 18, 1))
    axes = normalizeAxes(b, b.readInts(list, "axes"), x.getRank());
  if (!node.getFlag("noop_with_empty_axes") && axes.empty())
    axes = getRange(0, x.getRank());
  llvm::sort(axes);
  Tensor result = Reduce(x, axes).cast(x.getElementType());
  node.setOutput(node.getFlag("keepdims", true) ? result
                                                : result.squeeze(axes));
}

/// The first of `positions` at which `x` equals `extreme` along `axes`, or the
/// last. A NaN in `x` counts as the extreme.
static Tensor findExtreme(Tensor x, Tensor extreme, Tensor positions, Axes axes,
                          bool takesLast = false) {
  Tensor isFound = isEqual(x, extreme);
  if (x.isFloat())
    isFound = isFound | compare(CompareKind::Ne, x, x);
  return where(isFound, positions, Dim(takesLast ? -1 : INT64_MAX))
      .reduce(takesLast ? Max : Min, axes);
}

static Tensor getPositions(Tensor x, int64_t axis) {
  return x.getBuilder().getIota(x.getDim(axis)).alignTo(axis, x.getRank());
}

template <ReduceKind Kind>
static void importArgReduce(Node &node, GraphBuilder &b) {
  Tensor x = node.getInput(0);
  int64_t axis = node.getAxis(0, x.getRank());
  b.check(1, ShapeConstraint::AtMost, x.getDim(axis), "the axis is empty");
  Tensor result = findExtreme(x, x.reduce(Kind, axis), getPositions(x, axis),
                              axis, node.getFlag("select_last_index"));
  node.setOutput(node.getFlag("keepdims", true) ? result
                                                : result.squeeze(axis));
}

//===----------------------------------------------------------------------===//
// Softmax
//===----------------------------------------------------------------------===//

static Tensor softmax(Tensor x, int64_t axis) {
  return x.apply<SoftmaxOp>(axis);
}

static Tensor logSoftmax(Tensor x, int64_t axis) {
  Tensor shifted = x.widen() - x.reduce(Max, axis).widen();
  // The maximum's own term, 1, stays out of the sum, where it would round away
  // the small terms that give a near-certain class its log-probability.
  Tensor isPeak = isEqual(shifted, 0);
  Tensor rest = where(isPeak, 0, shifted.apply<ExpOp>()).reduce(Sum, axis) +
                (isPeak.cast(shifted.getElementType()).reduce(Sum, axis) - 1);
  return (shifted - math(MathKind::Log1p, rest)).cast(x.getElementType());
}

static Tensor hardmax(Tensor x, int64_t axis) {
  Tensor positions = getPositions(x, axis);
  return isEqual(positions,
                 findExtreme(x, x.reduce(Max, axis), positions, axis))
      .cast(x.getElementType());
}

/// Before opset 13, these work on `axis` and all later axes as one.
template <Tensor (*Function)(Tensor, int64_t)>
static void importAlongAxis(Node &node, GraphBuilder &) {
  Tensor x = node.getFloatInput(0);
  bool flattens = node.getOpset() < 13;
  int64_t axis = node.getAxis(flattens ? 1 : -1, x.getRank());
  Tensor rows = flattens ? x.merge(axis, x.getRank() - axis) : x;
  node.setOutput(Function(rows, axis).reshape(x.getShape()));
}

//===----------------------------------------------------------------------===//
// Losses
//===----------------------------------------------------------------------===//

static Tensor negativeLogLikelihood(Node &node, Tensor logProbabilities) {
  GraphBuilder &b = logProbabilities.getBuilder();
  Tensor target = node.getInput(1).cast(b.ops.getI64Type());
  Tensor isIgnored =
      node.has("ignore_index")
          ? isEqual(target, Dim(node.getInt("ignore_index")))
          : b.getScalar(b.ops.getI1Type(), 0).broadcast(target.getShape());
  target = where(isIgnored, 0, target);
  Tensor picked = gatherElements(logProbabilities, target.unsqueeze(1), 1)
                      .squeeze(1)
                      .widen();
  Tensor weights = node.getOptional(2);
  weights = where(isIgnored, 0,
                  weights ? weights.gather(target, 0).widen()
                          : b.getScalar(picked.getElementType(), 1));
  Tensor loss = where(isIgnored, 0, -picked * weights);
  StringRef reduction = node.getChoice("reduction", {"mean", "sum", "none"});
  if (reduction != "none")
    loss = loss.reduce(Sum);
  if (reduction == "mean")
    loss = loss / weights.reduce(Sum);
  return loss.cast(logProbabilities.getElementType());
}

static void importLikelihoodLoss(Node &node, GraphBuilder &) {
  node.setOutput(negativeLogLikelihood(node, node.getFloatInput(0)));
}

static void importCrossEntropyLoss(Node &node, GraphBuilder &) {
  Tensor logProbabilities = logSoftmax(node.getFloatInput(0), 1);
  node.setOutput(negativeLogLikelihood(node, logProbabilities));
  node.setOutput(logProbabilities, 1);
}

Family getReductionOperators() {
  static constexpr Operator operators[] = {
      {"ArgMax", 7, importArgReduce<Max>},
      {"ArgMin", 7, importArgReduce<Min>},
      {"Hardmax", 7, importAlongAxis<hardmax>},
      {"LogSoftmax", 7, importAlongAxis<logSoftmax>},
      {"NegativeLogLikelihoodLoss", 12, importLikelihoodLoss},
      {"ReduceL1", 7, importReduce<reduceL1>},
      {"ReduceL2", 7, importReduce<reduceL2>},
      {"ReduceLogSum", 7, importReduce<reduceLogSum>},
      {"ReduceLogSumExp", 7, importReduce<reduceLogSumExp>},
      {"ReduceMax", 7, importReduce<reducePlainly<Max>>},
      {"ReduceMean", 7, importReduce<reduceMean>},
      {"ReduceMin", 7, importReduce<reducePlainly<Min>>},
      {"ReduceProd", 7, importReduce<reducePlainly<Prod>>},
      {"ReduceSum", 7, importReduce<reducePlainly<Sum>>},
      {"ReduceSumSquare", 7, importReduce<reduceSumSquare>},
      {"Softmax", 7, importAlongAxis<softmax>},
      {"SoftmaxCrossEntropyLoss", 12, importCrossEntropyLoss},
  };
  return {"Reductions and losses", operators};
}

} // namespace kiln::onnx
