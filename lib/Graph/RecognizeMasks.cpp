// Simplifies the operands of `kiln.attention`: finds masks that are causal or
// hide nothing, and key and value heads that are only repeated.

#include "Recognize.h"

#include "kiln/Dialect/CausalMask.h"
#include "kiln/Dialect/Constants.h"

#include "mlir/IR/TypeUtilities.h"

#include <cmath>

namespace kiln {

namespace {
/// Integers that equal `rowStep * row + columnStep * column + offset`.
struct Position {
  int64_t rowStep = 0, columnStep = 0;
  Dim offset;
};

/// Evaluates the ops that compute a mask, on both sides of the diagonal.
class MaskEvaluator {
public:
  MaskEvaluator(Dim rows, Dim columns, ShapeAnalysis &shapes)
      : rows(std::move(rows)), columns(std::move(columns)), shapes(shapes) {}

  std::optional<Triangle> evaluate(Value mask);

private:
  std::optional<Triangle> scan(const ConstantData &data);
  std::optional<Triangle> evaluateSlice(SliceOp slice);
  std::optional<Triangle> evaluatePointwise(Operation *op);
  std::optional<Triangle> comparePositions(CompareOp compare);
  std::optional<Position> getPosition(Value integers);
  std::optional<Position> getRange(Value integers);

  Dim rows, columns;
  ShapeAnalysis &shapes;
  /// Bounds the search; a mask takes a dozen ops or so.
  int budget = 100;
};
} // namespace

static bool holds(CompareKind kind, double lhs, double rhs) {
  switch (kind) {
  case CompareKind::Eq:
    return lhs == rhs;
  case CompareKind::Ne:
    return lhs != rhs;
  case CompareKind::Lt:
    return lhs < rhs;
  case CompareKind::Le:
    return lhs <= rhs;
  case CompareKind::Gt:
    return lhs > rhs;
  case CompareKind::Ge:
    return lhs >= rhs;
  }
  llvm_unreachable("unknown comparison");
}

/// One element of a pointwise op that masks are built with.
static std::optional<double> evaluateElement(Operation *op,
                                             ArrayRef<double> in) {
  Type type = getElementTypeOrSelf(op->getResult(0));
  if (isa<SelectOp>(op))
    return in[0] != 0 ? in[1] : in[2];
  if (auto compare = dyn_cast<CompareOp>(op))
    return holds(compare.getKind(), in[0], in[1]);
  if (isa<CastOp>(op) && type.isInteger(1))
    return in[0] != 0;
  if (auto logic = dyn_cast<BitwiseOp>(op); logic && type.isInteger(1)) {
    if (logic.getKind() == BitwiseKind::And)
      return in[0] * in[1];
    if (logic.getKind() == BitwiseKind::Xor)
      return in[0] != in[1];
  }
  if (!isa<FloatType>(type) || !isa<CastOp, AddOp, SubOp, MulOp>(op))
    return std::nullopt;
  double exact = isa<AddOp>(op)   ? in[0] + in[1]
                 : isa<SubOp>(op) ? in[0] - in[1]
                 : isa<MulOp>(op) ? in[0] * in[1]
                                  : in[0];
  return FloatAttr::get(type, exact).getValueAsDouble();
}

std::optional<Triangle> MaskEvaluator::scan(const ConstantData &data) {
  int64_t count = data.type.getNumElements();
  if (count == 0)
    return std::nullopt;
  if (data.isSplat)
    return Triangle{data.getDouble(0), data.getDouble(0)};
  ArrayRef<int64_t> shape = data.type.getShape();
  if (shape.size() < 2 || rows != shape.end()[-2] || columns != shape.back())
    return std::nullopt;
  int64_t height = shape.end()[-2], width = shape.back();
  Triangle triangle{data.getDouble(0), data.getDouble(width - 1)};
  for (int64_t i : llvm::seq(count)) {
    bool isLower = i % width <= i / width % height;
    if (data.getDouble(i) != (isLower ? triangle.lower : triangle.upper))
      return std::nullopt;
  }
  return triangle;
}

/// A corner of a larger mask, cut on its diagonal.
std::optional<Triangle> MaskEvaluator::evaluateSlice(SliceOp slice) {
  Shape shape = shapes.getShape(slice);
  SmallVector<OpFoldResult> offsets = slice.getMixedOffsets();
  if (shape.size() < 2 || shape.end()[-2] != rows || shape.back() != columns ||
      slice.getStrides().take_back(2) != ArrayRef<int64_t>{1, 1} ||
      shapes.getIndex(offsets.end()[-2]) != shapes.getIndex(offsets.back()))
    return std::nullopt;
  Shape whole = shapes.getShape(slice.getInput());
  return matchTriangle(slice.getInput(), whole.end()[-2], whole.back(), shapes);
}

std::optional<Triangle> MaskEvaluator::evaluatePointwise(Operation *op) {
  SmallVector<double, 3> lowers, uppers;
  for (Value operand : op->getOperands()) {
    std::optional<Triangle> triangle = evaluate(operand);
    if (!triangle)
      return std::nullopt;
    lowers.push_back(triangle->lower);
    uppers.push_back(triangle->upper);
  }
  std::optional<double> lower = evaluateElement(op, lowers);
  if (!lower)
    return std::nullopt;
  return Triangle{*lower, *evaluateElement(op, uppers)};
}

/// 0, 1, 2, ... in row-major order, if that runs down the rows or along them.
std::optional<Position> MaskEvaluator::getRange(Value integers) {
  Shape shape = shapes.getShape(integers);
  while (auto reshape = integers.getDefiningOp<ReshapeOp>())
    integers = reshape.getInput();
  if (!integers.getDefiningOp<IotaOp>() || shape.empty())
    return std::nullopt;
  Dim count = Dim::product(shape);
  if (count == columns && shape.back() == columns)
    return Position{0, 1, 0};
  if (count == rows && shape.size() > 1 && shape.end()[-2] == rows)
    return Position{1, 0, 0};
  return std::nullopt;
}

std::optional<Position> MaskEvaluator::getPosition(Value integers) {
  Operation *op = integers.getDefiningOp();
  if (!op || --budget < 0 ||
      !getElementTypeOrSelf(integers).isSignlessInteger(64))
    return std::nullopt;
  // Small enough that no sum of them wraps.
  if (auto constant = getSplatValue(integers);
      constant && std::abs(*constant) < INT32_MAX)
    return Position{0, 0, static_cast<int64_t>(*constant)};
  if (std::optional<Position> range = getRange(integers))
    return range;
  if (auto reshape = dyn_cast<ReshapeOp>(op);
      isa<BroadcastOp>(op) || (reshape && keepsMatrices(reshape, shapes)))
    return getPosition(op->getOperand(0));
  if (!isa<AddOp, SubOp>(op))
    return std::nullopt;
  std::optional<Position> lhs = getPosition(op->getOperand(0)),
                          rhs = getPosition(op->getOperand(1));
  if (!lhs || !rhs)
    return std::nullopt;
  int64_t sign = isa<AddOp>(op) ? 1 : -1;
  return Position{lhs->rowStep + sign * rhs->rowStep,
                  lhs->columnStep + sign * rhs->columnStep,
                  lhs->offset + rhs->offset * sign};
}

std::optional<Triangle> MaskEvaluator::comparePositions(CompareOp compare) {
  CompareKind kind = compare.getKind();
  std::optional<Position> lhs = getPosition(compare.getLhs()),
                          rhs = getPosition(compare.getRhs());
  if (!lhs || !rhs || kind == CompareKind::Eq || kind == CompareKind::Ne)
    return std::nullopt;
  int64_t step = lhs->columnStep - rhs->columnStep;
  std::optional<int64_t> offset = (lhs->offset - rhs->offset).getConstant();
  if (!offset || lhs->rowStep - rhs->rowStep != -step)
    return std::nullopt;
  // `lhs - rhs` is monotonic in `column - row`, so the answer changes at most
  // once: it has to be between 0 and 1.
  Triangle triangle{
      static_cast<double>(holds(kind, static_cast<double>(*offset), 0)),
      static_cast<double>(holds(kind, static_cast<double>(*offset + step), 0))};
  if (triangle.lower == triangle.upper)
    return std::nullopt;
  return triangle;
}

std::optional<Triangle> MaskEvaluator::evaluate(Value mask) {
  Operation *op = mask.getDefiningOp();
  if (!op || --budget < 0)
    return std::nullopt;
  if (std::optional<ConstantData> data = getConstantData(mask))
    return scan(*data);
  if (auto reshape = dyn_cast<ReshapeOp>(op);
      isa<BroadcastOp>(op) || (reshape && keepsMatrices(reshape, shapes)))
    return evaluate(op->getOperand(0));
  if (auto slice = dyn_cast<SliceOp>(op))
    return evaluateSlice(slice);
  if (auto compare = dyn_cast<CompareOp>(op))
    if (std::optional<Triangle> triangle = comparePositions(compare))
      return triangle;
  return op->hasTrait<Pointwise>() ? evaluatePointwise(op) : std::nullopt;
}

std::optional<Triangle> matchTriangle(Value mask, const Dim &rows,
                                      const Dim &columns,
                                      ShapeAnalysis &shapes) {
  return MaskEvaluator(rows, columns, shapes).evaluate(mask);
}

/// attention(mask = causal + rest)  ->  attention(mask = rest, causal), and
/// likewise for `and`. A mask or a term that hides nothing is dropped.
LogicalResult simplifyMask(RewriterBase &rewriter, AttentionOp attention,
                           ShapeAnalysis &shapes) {
  Value mask = attention.getMask();
  if (!mask)
    return rewriter.notifyMatchFailure(attention, "has no mask");
  bool isBoolean = getElementTypeOrSelf(mask).isInteger(1);
  SmallVector<std::pair<Value, Value>, 3> splits = {{mask, {}}};
  Operation *op = mask.getDefiningOp();
  if (auto logic = dyn_cast_if_present<BitwiseOp>(op);
      isa_and_present<AddOp>(op) ||
      (logic && logic.getKind() == BitwiseKind::And))
    for (unsigned i : {0, 1})
      splits.emplace_back(op->getOperand(i), op->getOperand(1 - i));

  for (auto [term, rest] : splits) {
    std::optional<Triangle> triangle =
        matchTriangle(term, shapes.getDim(attention.getQuery(), 2),
                      shapes.getDim(attention.getKey(), 2), shapes);
    if (!triangle || triangle->lower != (isBoolean ? 1 : 0))
      continue;
    // Another term may push every visible key as low as a finite hidden one.
    bool hides = isBoolean ? triangle->upper == 0
                           : triangle->upper == -INFINITY ||
                                 (!rest && triangle->upper <= kHiddenScore);
    if (!hides && triangle->upper != triangle->lower)
      continue;
    rewriter.modifyOpInPlace(attention, [&] {
      attention.getMaskMutable().assign(rest ? ValueRange(rest) : ValueRange());
      if (hides && !isBoolean && !attention.getCausal())
        attention->setAttr(kAddedMaskAttr,
                           rewriter.getF64FloatAttr(triangle->upper));
      attention.setCausal(attention.getCausal() || hides);
    });
    return success();
  }
  return rewriter.notifyMatchFailure(attention,
                                     "mask is neither causal nor empty");
}

/// The `[B, G, 1, K, D]` or `[B, 1, K, D]` tensor whose heads `heads` repeats.
static Value matchRepeatedHeads(Value heads, ShapeAnalysis &shapes) {
  Value repeated = heads;
  auto reshape = heads.getDefiningOp<ReshapeOp>();
  if (reshape && keepsMatrices(reshape, shapes))
    repeated = reshape.getInput();
  auto broadcast = repeated.getDefiningOp<BroadcastOp>();
  if (!broadcast)
    return {};
  Shape shape = shapes.getShape(broadcast);
  if ((shape.size() != 4 && shape.size() != 5) ||
      shape[0] != shapes.getDim(heads, 0) ||
      !llvm::all_of(ArrayRef(shape).drop_front().drop_back(2),
                    [](const Dim &size) { return Dim(1).isAtMost(size); }))
    return {};
  shape.end()[-3] = 1;
  return shapes.getShape(broadcast.getInput()) == shape ? broadcast.getInput()
                                                        : Value();
}

/// attention(q, repeat(k), repeat(v))  ->  attention(q, k, v), where each head
/// is repeated next to itself.
LogicalResult groupHeads(RewriterBase &rewriter, AttentionOp attention,
                         ShapeAnalysis &shapes) {
  Value key = matchRepeatedHeads(attention.getKey(), shapes);
  Value value = matchRepeatedHeads(attention.getValue(), shapes);
  if (!key || !value)
    return rewriter.notifyMatchFailure(attention,
                                       "key and value are not both repeated");
  int64_t heads = getTensorType(attention.getQuery()).getDimSize(1);
  int64_t groups = getTensorType(key).getDimSize(1);
  if (heads < 1 || groups < 1 || heads % groups != 0 ||
      groups != getTensorType(value).getDimSize(1))
    return rewriter.notifyMatchFailure(attention,
                                       "heads are not in equal static groups");

  rewriter.setInsertionPoint(attention);
  key = regroup(rewriter, attention.getLoc(), key,
                {shapes.getDim(key, 0), groups}, shapes);
  value = regroup(rewriter, attention.getLoc(), value,
                  {shapes.getDim(value, 0), groups}, shapes);
  rewriter.modifyOpInPlace(attention, [&] {
    attention.getKeyMutable().assign(key);
    attention.getValueMutable().assign(value);
  });
  return success();
}

} // namespace kiln
