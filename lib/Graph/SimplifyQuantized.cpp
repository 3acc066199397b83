// Moves conversions so that tensors stay narrow for as long as they can:
// `kiln.quantize` towards the inputs, and `kiln.dequantize` away from them.

#include "Quantized.h"
#include "Simplify.h"
#include "kiln/Dialect/Evaluate.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"

#include <cmath>

namespace kiln {

/// The value of a constant that is finite, positive and the same throughout.
static std::optional<double> getPositiveScale(Value scale) {
  std::optional<double> value = getSplatValue(scale);
  return value > 0 && std::isnormal(static_cast<float>(*value)) ? value
                                                                : std::nullopt;
}

/// The zero point, if it is one known number.
static std::optional<double> getZero(Value zero) {
  return zero ? getSplatValue(zero) : 0;
}

//===----------------------------------------------------------------------===//
// Constants
//===----------------------------------------------------------------------===//

static Value emitQuantized(GraphRewriter &rewriter, QuantizeOp op) {
  Location loc = op.getLoc();
  Value x = rewriter.emit<DivOp>(loc, op.getInput(), op.getScale());
  if (op.getTo().isInteger())
    x = rewriter.emit<MathOp>(loc, MathKind::Round, x);
  if (Value zero = op.getZero()) {
    Type wide = rewriter.getF64Type();
    x = rewriter.emit<AddOp>(loc, rewriter.emit<CastOp>(loc, x, wide),
                             rewriter.emit<CastOp>(loc, zero, wide));
  }
  return rewriter.emit<CastOp>(loc, x, op.getTo());
}

static Value emitDequantized(GraphRewriter &rewriter, Operation *op) {
  Location loc = op->getLoc();
  auto read = [&](unsigned index, Type type) {
    Value operand = rewriter.emit<CastOp>(loc, op->getOperand(index), type);
    auto groups = dyn_cast<DequantizeGroupsOp>(op);
    if (!groups || index == 0)
      return operand;
    SmallVector<int64_t> owners(groups.getType().getDimSize(groups.getAxis()));
    for (auto [position, owner] : llvm::enumerate(owners))
      owner = static_cast<int64_t>(position / groups.getSize());
    Value indices = ConstantOp::create(
        rewriter, loc, cast<ElementsAttr>(rewriter.getI64TensorAttr(owners)));
    return rewriter.emit<GatherOp>(loc, operand, indices, groups.getAxis());
  };
  Type to = getElementTypeOrSelf(op->getResult(0));
  Type wide = to.getIntOrFloatBitWidth() < 32 ? rewriter.getF32Type() : to;
  bool isWhole = getElementTypeOrSelf(op->getOperand(0)).isInteger();
  Value x = read(0, isWhole ? rewriter.getI32Type() : wide);
  if (op->getNumOperands() > 2)
    x = rewriter.emit<SubOp>(loc, x, read(2, rewriter.getI32Type()));
  x = rewriter.emit<CastOp>(loc, x, wide);
  return rewriter.emit<CastOp>(loc, rewriter.emit<MulOp>(loc, x, read(1, wide)),
                               to);
}

static bool isReadAsWeight(Operation *op) {
  return llvm::any_of(op->getUsers(), [](Operation *user) {
    return isa<MatmulOp, ConvOp, GatherOp, ReshapeOp, TransposeOp, SliceOp>(
               user) ||
           (isa<CastOp>(user) && isReadAsWeight(user));
  });
}

/// Whether `op` dequantises what may be a weight or a table.
static bool mayBeWeight(Operation *op) {
  return isa<DequantizeOp, DequantizeGroupsOp>(op) &&
         !isUniform(op->getResult(0)) &&
         getByteWidth(op->getOperand(0).getType()) == 1 && isReadAsWeight(op);
}

LogicalResult foldConversion(GraphRewriter &rewriter, Operation *op) {
  if (!isa<QuantizeOp, DequantizeOp, DequantizeGroupsOp>(op) ||
      !llvm::all_of(op->getOperands(), isConstantTensor))
    return rewriter.notifyMatchFailure(op, "not a conversion of constants");
  auto quantize = dyn_cast<QuantizeOp>(op);
  if (mayBeWeight(op) && !getElementTypeOrSelf(op->getOperand(0)).isInteger())
    return rewriter.notifyMatchFailure(op, "8-bit float weights stay narrow");
  if (quantize && quantize.getTo().isInteger() &&
      !std::isfinite(getMagnitude(*getConstantData(quantize.getInput()))))
    return rewriter.notifyMatchFailure(op, "a cast treats NaN differently");
  return rewriter.replace(op, quantize ? emitQuantized(rewriter, quantize)
                                       : emitDequantized(rewriter, op));
}

/// Folds the conversions of constants that cannot be weights or tables, so that
/// the other rewrites see biases and the numbers of formulas.
static LogicalResult foldUnlessWeight(GraphRewriter &rewriter, Operation *op) {
  if (mayBeWeight(op))
    return rewriter.notifyMatchFailure(op, "may be a weight or a table");
  return foldConversion(rewriter, op);
}

//===----------------------------------------------------------------------===//
// Moving conversions
//===----------------------------------------------------------------------===//

/// Whether each window of a max-pool holds an element, so that its padding
/// never shows.
static bool picksElements(PoolOp pool) {
  ArrayRef<int64_t> window = pool.getWindow();
  return pool.getKind() == ReduceKind::Max &&
         llvm::all_of(llvm::enumerate(pool.getPads()), [&](auto pad) {
           size_t axis = pad.index() % window.size();
           return pad.value() == 0 || (pad.value() < window[axis] &&
                                       pool.getDilations()[axis] == 1);
         });
}

/// Whether `op` only picks among the values of its inputs, and zero, so that it
/// can as well work on their levels by one scale and zero point.
static bool worksOnLevels(Operation *op, Value scale, Value zero, Type type) {
  if (!isUniform(scale) || !isUniform(zero) || !type.isInteger() ||
      !getPositiveScale(scale) || !getZero(zero))
    return false;
  if (auto pool = dyn_cast<PoolOp>(op))
    return picksElements(pool);
  // A window takes its padding over.
  if (auto pad = dyn_cast<PadOp>(op))
    return pad.getValue() == getScalarAttr(pad.getValue().getType(), 0) &&
           llvm::none_of(op->getUsers(), llvm::IsaPred<ConvOp, PoolOp>);
  return isa<ConcatOp>(op);
}

/// `op` on the levels of its inputs.
static Value rebuildOnLevels(GraphRewriter &rewriter, Operation *op,
                             ValueRange levels, Value zero) {
  Operation *copy = op->clone();
  copy->setOperands(0, levels.size(), levels);
  if (auto pad = dyn_cast<PadOp>(copy))
    pad.setValueAttr(
        getScalarAttr(getElementTypeOrSelf(levels.front()), *getZero(zero)));
  return rewriter.finish(rewriter.insert(copy));
}

/// pool(dequantize(x))  ->  dequantize(pool(x)), and so for a pad or concat.
static LogicalResult pickLevels(GraphRewriter &rewriter, Operation *op) {
  auto first = isa<PoolOp, PadOp, ConcatOp>(op)
                   ? op->getOperand(0).getDefiningOp<DequantizeOp>()
                   : nullptr;
  if (!first || !isa<FloatType>(first.getType().getElementType()) ||
      !worksOnLevels(op, first.getScale(), first.getZero(),
                     getElementTypeOrSelf(first.getInput())))
    return rewriter.notifyMatchFailure(op, "does not pick among levels");
  SmallVector<Value> levels;
  for (Value input : op->getOperands().take_front(
           isa<ConcatOp>(op) ? op->getNumOperands() : 1)) {
    auto other = input.getDefiningOp<DequantizeOp>();
    if (!other ||
        other.getInput().getType() !=
            other.getType().clone(getElementTypeOrSelf(first.getInput())) ||
        getSplatValue(other.getScale()) != getSplatValue(first.getScale()) ||
        getZero(other.getZero()) != getZero(first.getZero()))
      return rewriter.notifyMatchFailure(op, "the inputs' levels differ");
    levels.push_back(other.getInput());
  }
  SmallVector<Value> operands = first->getOperands();
  operands[0] = rebuildOnLevels(rewriter, op, levels, first.getZero());
  return rewriter.replace(op, rewriter.rebuild(first, operands));
}

/// Does to a scale or zero point what `view` does to the levels.
static Value moveParameter(GraphRewriter &rewriter, Operation *view,
                           Value parameter) {
  Location loc = view->getLoc();
  if (isUniform(parameter))
    return rewriter.reshape(loc, parameter, {});
  Shape from = rewriter.shapes.getShape(view->getOperand(0));
  Shape to = rewriter.shapes.getShape(view->getResult(0));
  parameter = rewriter.expand(loc, parameter, std::ssize(from));
  Shape shape = rewriter.shapes.getShape(parameter);
  SmallVector<Value> operands = view->getOperands();
  operands[0] = parameter;
  if (isa<ReshapeOp>(view))
    return rewriter.reshape(loc, parameter, *getShapeBefore(shape, to, from));
  if (auto gather = dyn_cast<GatherOp>(view);
      gather && shape[gather.getAxis()] == 1) {
    auto *axis = shape.erase(shape.begin() + gather.getAxis());
    shape.insert(axis, to.size() - shape.size(), 1);
    return rewriter.reshape(loc, parameter, shape);
  }
  auto slice = dyn_cast<SliceOp>(view);
  if (!slice)
    return rewriter.rebuild(view, operands);
  SmallVector<OpFoldResult> offsets = slice.getMixedOffsets();
  SmallVector<OpFoldResult> sizes = slice.getMixedSizes();
  for (auto [axis, size] : llvm::enumerate(shape))
    if (size == 1) {
      offsets[axis] = rewriter.getIndexAttr(0);
      sizes[axis] = rewriter.getIndexAttr(1);
    }
  return rewriter.emit<SliceOp>(loc, parameter, offsets, sizes,
                                slice.getStrides());
}

/// view(dequantize(x))  ->  dequantize(view(x)), for a reshape, transpose,
/// slice or gather. This is what keeps an embedding table narrow.
static LogicalResult viewLevels(GraphRewriter &rewriter, Operation *op) {
  auto source = isa<ReshapeOp, TransposeOp, SliceOp, GatherOp>(op)
                    ? op->getOperand(0).getDefiningOp<DequantizeOp>()
                    : nullptr;
  if (!source ||
      source.getInput().getType().getShape() != source.getType().getShape())
    return rewriter.notifyMatchFailure(op, "not a view of dequantised levels");
  ShapeAnalysis &shapes = rewriter.shapes;
  for (Value parameter : source->getOperands().drop_front())
    if (isa<ReshapeOp>(op) && !getShapeBefore(shapes.getShape(parameter),
                                              shapes.getShape(op->getResult(0)),
                                              shapes.getShape(source)))
      return rewriter.notifyMatchFailure(op, "merges channels with other axes");
  SmallVector<Value> operands{
      rebuildOnLevels(rewriter, op, source.getInput(), {})};
  for (Value parameter : source->getOperands().drop_front())
    operands.push_back(moveParameter(rewriter, op, parameter));
  return rewriter.replace(op, rewriter.rebuild(source, operands));
}

/// The same for groups, and a transpose or a gather across them.
static LogicalResult viewGroups(GraphRewriter &rewriter, Operation *op) {
  auto source = isa<TransposeOp, GatherOp>(op)
                    ? op->getOperand(0).getDefiningOp<DequantizeGroupsOp>()
                    : nullptr;
  auto gather = dyn_cast<GatherOp>(op);
  if (!source || (gather && gather.getAxis() == source.getAxis()))
    return rewriter.notifyMatchFailure(op, "does not keep groups whole");
  auto axis = static_cast<int64_t>(source.getAxis());
  if (!gather)
    axis =
        invertPermutationVector(cast<TransposeOp>(op).getPermutation())[axis];
  else if (gather.getAxis() < source.getAxis())
    axis += gather.getIndices().getType().getRank() - 1;
  auto moved = cast<DequantizeGroupsOp>(source->clone());
  for (OpOperand &operand : moved->getOpOperands())
    operand.set(rebuildOnLevels(rewriter, op, operand.get(), {}));
  moved.setAxis(axis);
  return rewriter.replace(op, rewriter.finish(rewriter.insert(moved)));
}

/// quantize(op(x))  ->  op(quantize(x)), for a transpose, max-pool, pad or
/// concat. The conversion can then join the kernel of `x`.
static LogicalResult quantizeEarlier(GraphRewriter &rewriter, QuantizeOp op) {
  Operation *producer = op.getInput().getDefiningOp();
  if (!producer || !producer->hasOneUse() ||
      llvm::any_of(op->getOperands().drop_front(),
                   [](Value v) { return getTensorType(v).getRank() != 0; }) ||
      !(isa<TransposeOp>(producer) ||
        worksOnLevels(producer, op.getScale(), op.getZero(), op.getTo())))
    return rewriter.notifyMatchFailure(op, "input does not only move elements");
  SmallVector<Value> levels, operands = op->getOperands();
  for (Value input : producer->getOperands().take_front(
           isa<ConcatOp>(producer) ? producer->getNumOperands() : 1)) {
    operands[0] = input;
    levels.push_back(rewriter.rebuild(op, operands));
  }
  return rewriter.replace(
      op, rebuildOnLevels(rewriter, producer, levels, op.getZero()));
}

//===----------------------------------------------------------------------===//
// Arithmetic
//===----------------------------------------------------------------------===//

/// quantize(dequantize(x))  ->  x, for the same scale and zero point.
static LogicalResult dropRoundTrip(GraphRewriter &rewriter, QuantizeOp op) {
  auto source = op.getInput().getDefiningOp<DequantizeOp>();
  if (!source || source.getInput().getType() != op.getType() ||
      getByteWidth(op.getType()) * 2 > getByteWidth(source.getType()) ||
      source.getType().getElementType().isBF16())
    return rewriter.notifyMatchFailure(op, "input is not these levels exactly");
  std::optional<double> scale = getPositiveScale(op.getScale());
  std::optional<double> zero = getZero(op.getZero());
  if (!scale || !zero || scale != getSplatValue(source.getScale()) ||
      zero != getZero(source.getZero()))
    return rewriter.notifyMatchFailure(op, "the parameters may differ");
  return rewriter.replace(op, source.getInput());
}

/// quantize(relu(x))  ->  quantize(x), where zero is the least level.
static LogicalResult dropRelu(GraphRewriter &rewriter, QuantizeOp op) {
  auto relu = op.getInput().getDefiningOp<ReluOp>();
  std::optional<double> zero = getZero(op.getZero());
  if (!relu || !relu->hasOneUse() || !zero || !op.getTo().isInteger() ||
      !getPositiveScale(op.getScale()) ||
      getScalarAttr(op.getTo(), *zero) !=
          getIdentity(ReduceKind::Max, op.getTo()))
    return rewriter.notifyMatchFailure(op, "does not rectify as well");
  SmallVector<Value> operands = op->getOperands();
  operands[0] = relu.getInput();
  Value result = rewriter.rebuild(op, operands);
  result.setLoc(fuseLocations(relu, op));
  return rewriter.replace(op, result);
}

/// cast(matmul(x - zx, w - zw)) * (sx * sw)  ->  matmul of the dequantised
/// operands, which is how every other quantised product is spelled.
static LogicalResult scaleOperands(GraphRewriter &rewriter, MulOp op) {
  auto cast = op.getLhs().getDefiningOp<CastOp>();
  auto matmul = cast ? cast.getInput().getDefiningOp<MatmulOp>() : nullptr;
  auto scales = op.getRhs().getDefiningOp<MulOp>();
  if (!matmul || !scales || !matmul->hasOneUse() || !cast->hasOneUse() ||
      !cast.getTo().isF32() || op.getType() != cast.getType())
    return rewriter.notifyMatchFailure(op, "does not scale integer sums");
  auto x = matmul.getLhs().getDefiningOp<DequantizeOp>();
  std::optional<NarrowWeight> weight = matchNarrowWeight(matmul);
  Value xScale = scales.getLhs(), weightScale = scales.getRhs();
  if (!x || !weight || weight->groupSize || getSplatValue(x.getScale()) != 1 ||
      getSplatValue(weight->scale) != 1 || !isUniform(xScale) ||
      !isConstantTensor(weightScale) ||
      getTensorType(weightScale).getRank() > 1)
    return rewriter.notifyMatchFailure(op, "not a scale for each operand");
  Value lhs = rewriter.emit<DequantizeOp>(
      x.getLoc(), x.getInput(), rewriter.reshape(x.getLoc(), xScale, {}),
      x.getZero());
  Value rhs = rewriter.emit<DequantizeOp>(x.getLoc(), weight->levels,
                                          weightScale, weight->zero);
  return rewriter.replace(
      op, rewriter.emit<MatmulOp>(fuseLocations(matmul, op), lhs, rhs));
}

void addQuantizedTransforms(TransformSet &set) {
  set.add(foldUnlessWeight, pickLevels, viewLevels, viewGroups, quantizeEarlier,
          dropRoundTrip, dropRelu, scaleOperands);
}

/// Whether a division of `value` can be left to constants.
static bool absorbsDivision(Value value, int depth = 6) {
  Operation *op = value.getDefiningOp();
  if (!op || depth == 0)
    return false;
  if (isa<ConstantOp, DequantizeOp>(op))
    return isa<ConstantOp>(op) || isConstantTensor(op->getOperand(1));
  if (!value.hasOneUse())
    return false;
  if (auto mul = dyn_cast<MulOp>(op)) {
    auto sums = mul.getLhs().getDefiningOp<CastOp>();
    return sums && getElementTypeOrSelf(sums.getInput()).isInteger() &&
           isConstantTensor(mul.getRhs());
  }
  return isa<AddOp, ReluOp, MaxOp, MinOp>(op) &&
         llvm::all_of(op->getOperands(), [&](Value operand) {
           return absorbsDivision(operand, depth - 1);
         });
}

/// Each new op takes the place of the old, so fusion sees the same order.
static Value divide(GraphRewriter &rewriter, Value value, double divisor) {
  Operation *op = value.getDefiningOp();
  SmallVector<Value> operands = op->getOperands();
  for (Value &operand : MutableArrayRef(operands).slice(
           isa<MulOp, DequantizeOp>(op) ? 1 : 0,
           isa<MulOp, DequantizeOp>(op) ? 1 : operands.size()))
    operand = divide(rewriter, operand, divisor);
  rewriter.setInsertionPointAfter(op);
  if (!isa<ConstantOp>(op))
    return rewriter.rebuild(op, operands);
  Location loc = op->getLoc();
  return rewriter.emit<DivOp>(
      loc, value, createScalar(rewriter, loc, rewriter.getF32Type(), divisor));
}

LogicalResult foldRequantization(GraphRewriter &rewriter, QuantizeOp op) {
  Type type = op.getInput().getType().getElementType();
  std::optional<double> scale = getPositiveScale(op.getScale());
  std::optional<double> zero = getZero(op.getZero());
  if (!type.isF32() || !scale || !zero ||
      op.getInput().getDefiningOp<DequantizeOp>() ||
      !absorbsDivision(op.getInput()))
    return rewriter.notifyMatchFailure(op, "no constant can take the scale");
  Location loc = op.getLoc();
  Value scaled = divide(rewriter, op.getInput(), *scale);
  Value one = createScalar(rewriter, loc, type, 1);
  Value offset =
      zero == 0 ? Value() : createScalar(rewriter, loc, op.getTo(), *zero);
  Value levels =
      rewriter.emit<QuantizeOp>(loc, scaled, one, offset, op.getTo());
  rewriter.setInsertionPoint(op);
  return rewriter.replace(op, levels);
}

} // namespace kiln
