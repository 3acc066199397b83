// Cancels and combines the ops that move elements, and moves those that remain
// to where they cost least.

#include "Simplify.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln {

static bool isZero(int64_t value) { return value == 0; }
static bool isOne(int64_t value) { return value == 1; }

static bool keepsShape(Operation *op, ShapeAnalysis &shapes) {
  return shapes.getShape(op->getOperand(0)) ==
         shapes.getShape(op->getResult(0));
}

static bool isNoOp(Operation *op, ShapeAnalysis &shapes) {
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case<ReshapeOp, BroadcastOp, ReduceOp>(
          [&](auto) { return keepsShape(op, shapes); })
      .Case([&](SliceOp slice) {
        return llvm::all_of(slice.getStrides(), isOne) &&
               llvm::all_of(slice.getStaticOffsets(), isZero) &&
               keepsShape(op, shapes);
      })
      .Case([](TransposeOp transpose) {
        return isIdentityPermutation(transpose.getPermutation());
      })
      .Case([](PadOp pad) {
        return llvm::all_of(pad.getStaticLow(), isZero) &&
               llvm::all_of(pad.getStaticHigh(), isZero);
      })
      .Case([](ConcatOp concat) { return concat.getInputs().size() == 1; })
      .Default(false);
}

/// op(x)  ->  x, where every element stays in its place.
static LogicalResult dropNoOp(GraphRewriter &rewriter, Operation *op) {
  if (!isNoOp(op, rewriter.shapes) ||
      op->getOperand(0).getType() != op->getResult(0).getType())
    return rewriter.notifyMatchFailure(op, "changes its input");
  return rewriter.replace(op, op->getOperand(0));
}

/// concat(a, empty, b)  ->  concat(a, b)
static LogicalResult dropEmptyInputs(GraphRewriter &rewriter, ConcatOp op) {
  auto inputs = llvm::filter_to_vector(op.getInputs(), [&](Value input) {
    return getTensorType(input).getDimSize(op.getAxis()) != 0;
  });
  if (inputs.empty() || inputs.size() == op.getInputs().size())
    return rewriter.notifyMatchFailure(op, "no input, or every one, is empty");
  return rewriter.replace(op, rewriter.rebuild(op, inputs));
}

/// Has `op` read the input of `inner`, its own input, in place of that.
static LogicalResult bypass(GraphRewriter &rewriter, Operation *op,
                            Operation *inner) {
  rewriter.modifyOpInPlace(op, [&] {
    op->setOperand(0, inner->getOperand(0));
    op->setLoc(fuseLocations(inner, op));
  });
  if (inner->use_empty())
    rewriter.eraseOp(inner);
  return success();
}

/// reshape(reshape(x))  ->  reshape(x)
static LogicalResult composeReshapes(GraphRewriter &rewriter, ReshapeOp op) {
  auto inner = op.getInput().getDefiningOp<ReshapeOp>();
  if (!inner)
    return rewriter.notifyMatchFailure(op, "input is not a reshape");
  RankedTensorType from = inner.getInput().getType(), to = op.getType();
  if (from.hasStaticShape() && to.hasStaticShape() &&
      from.getNumElements() != to.getNumElements())
    return rewriter.notifyMatchFailure(op, "the run will report the sizes");
  return bypass(rewriter, op, inner);
}

/// broadcast(broadcast(x))  ->  broadcast(x)
static LogicalResult composeBroadcasts(GraphRewriter &rewriter,
                                       BroadcastOp op) {
  auto inner = op.getInput().getDefiningOp<BroadcastOp>();
  if (!inner || !isImplicit(inner, rewriter.shapes))
    return rewriter.notifyMatchFailure(op, "input is not a plain broadcast");
  return bypass(rewriter, op, inner);
}

LogicalResult composeTransposes(GraphRewriter &rewriter, TransposeOp op) {
  auto inner = op.getInput().getDefiningOp<TransposeOp>();
  if (!inner)
    return rewriter.notifyMatchFailure(op, "input is not a transpose");
  return rewriter.replace(
      op, rewriter.transpose(
              fuseLocations(inner, op), inner.getInput(),
              applyPermutation(inner.getPermutation(), op.getPermutation())));
}

/// slice(slice(x))  ->  slice(x)
static LogicalResult composeSlices(GraphRewriter &rewriter, SliceOp op) {
  auto inner = op.getInput().getDefiningOp<SliceOp>();
  // An empty slice may start anywhere, and so outside `x`.
  if (!inner || !op.getOffsets().empty() || !inner.getOffsets().empty() ||
      !op.getSizes().empty() || !inner.getSizes().empty() ||
      op.getType().getNumElements() == 0)
    return rewriter.notifyMatchFailure(op, "not two static slices");
  SmallVector<int64_t> offsets(inner.getStaticOffsets()), strides;
  for (auto [axis, stride] : llvm::enumerate(inner.getStrides())) {
    offsets[axis] += op.getStaticOffsets()[axis] * stride;
    bool steps = op.getType().getDimSize(axis) > 1;
    strides.push_back(steps ? op.getStrides()[axis] * stride : 1);
  }
  return rewriter.replace(
      op,
      rewriter.emit<SliceOp>(fuseLocations(inner, op), inner.getInput(),
                             getAsIndexOpFoldResult(op.getContext(), offsets),
                             op.getMixedSizes(), strides));
}

/// transpose(x)  ->  reshape(x), where only dimensions of size 1 move.
static LogicalResult transposeByReshape(GraphRewriter &rewriter,
                                        TransposeOp op) {
  auto moved = llvm::filter_to_vector(op.getPermutation(), [&](int64_t axis) {
    return op.getInput().getType().getDimSize(axis) != 1;
  });
  if (!llvm::is_sorted(moved))
    return rewriter.notifyMatchFailure(op, "reorders elements");
  return rewriter.replace(op, rewriter.reshape(op.getLoc(), op.getInput(),
                                               rewriter.shapes.getShape(op)));
}

/// Whether `axes` ascends with only dimensions of size 1 in between.
static bool areAdjacent(ArrayRef<int64_t> axes, ArrayRef<Dim> shape) {
  return llvm::adjacent_find(axes, [&](int64_t a, int64_t b) {
           return b < a || Dim::product(shape.slice(a + 1, b - a - 1)) != 1;
         }) == axes.end();
}

/// Whether a transpose before `op` would cancel, or be read in place.
static bool readsAnyOrder(Operation *op) {
  return isa<TransposeOp, MatmulOp, AttentionOp>(op) ||
         (isa<SliceOp>(op) && llvm::all_of(op->getUsers(), readsAnyOrder));
}

/// reshape(transpose(x))  ->  transpose(reshape(x)), where the reshape merges
/// only dimensions that are adjacent in `x`. A reshape needs its input in
/// memory, but a transpose can cancel, or be read in place.
static LogicalResult reshapeBeforeTranspose(GraphRewriter &rewriter,
                                            ReshapeOp op) {
  auto transpose = op.getInput().getDefiningOp<TransposeOp>();
  if (!transpose)
    return rewriter.notifyMatchFailure(op, "input is not a transpose");
  Value x = transpose.getInput();
  if (!isInMemory(x) && !llvm::all_of(op->getUsers(), readsAnyOrder))
    return rewriter.notifyMatchFailure(op, "the producer can transpose");
  Shape source = rewriter.shapes.getShape(x),
        target = rewriter.shapes.getShape(op);
  auto groups = groupAxes(rewriter.shapes.getShape(transpose), target);
  if (!groups)
    return rewriter.notifyMatchFailure(op, "sizes do not match up");
  for (AxisGroup &group : *groups) {
    for (int64_t &axis : group.from)
      axis = transpose.getPermutation()[axis];
    if (!areAdjacent(group.from, source))
      return rewriter.notifyMatchFailure(op, "merges reordered dimensions");
  }

  llvm::sort(*groups, [](const AxisGroup &a, const AxisGroup &b) {
    return a.from.front() < b.from.front();
  });
  SmallVector<int64_t> order;
  for (const AxisGroup &group : *groups)
    order.append(group.to);
  for (int64_t axis : llvm::seq(std::ssize(target)))
    if (target[axis] == 1)
      order.insert(order.begin() + axis, axis);
  Value reshaped =
      rewriter.reshape(op.getLoc(), x, applyPermutation(target, order));
  return rewriter.replace(op,
                          rewriter.transpose(transpose.getLoc(), reshaped,
                                             invertPermutationVector(order)));
}

//===----------------------------------------------------------------------===//
// Broadcasts
//===----------------------------------------------------------------------===//

/// One element of a splat constant.
static Value shrinkSplat(GraphRewriter &rewriter, Value splat) {
  auto value =
      cast<DenseElementsAttr>(splat.getDefiningOp<ConstantOp>().getValue());
  return ConstantOp::create(rewriter, splat.getLoc(),
                            value.resizeSplat(getTensorType(splat).clone(
                                {}, value.getElementType())));
}

/// reshape, transpose or slice of broadcast(splat)  ->  broadcast(splat)
static LogicalResult rebroadcastSplat(GraphRewriter &rewriter, Operation *op) {
  if (!isa<ReshapeOp, TransposeOp, SliceOp>(op))
    return rewriter.notifyMatchFailure(op, "does more than move elements");
  Value input = op->getOperand(0);
  if (auto broadcast = input.getDefiningOp<BroadcastOp>())
    input = broadcast.getInput();
  if (!getSplatValue(input))
    return rewriter.notifyMatchFailure(op, "elements may differ");
  return rewriter.replace(op, shrinkSplat(rewriter, input));
}

/// The least tensor that implicit broadcasting would turn into `tensor`.
static Value dropRepeats(GraphRewriter &rewriter, Value tensor) {
  auto broadcast = tensor.getDefiningOp<BroadcastOp>();
  if (broadcast && isImplicit(broadcast, rewriter.shapes))
    return broadcast.getInput();
  if (getSplatValue(tensor) && getTensorType(tensor).getNumElements() > 1)
    return shrinkSplat(rewriter, tensor);
  return tensor;
}

/// pointwise(broadcast(x), y)  ->  broadcast(pointwise(x, y)), without the
/// broadcast if `y` already has the full shape.
static LogicalResult sinkBroadcasts(GraphRewriter &rewriter, Operation *op) {
  if (!op->hasTrait<Pointwise>())
    return rewriter.notifyMatchFailure(op, "not pointwise");
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    return dropRepeats(rewriter, operand);
  });
  if (llvm::equal(operands, op->getOperands()))
    return rewriter.notifyMatchFailure(op, "no operand repeats");
  return rewriter.replace(op, rewriter.rebuild(op, operands));
}

/// attention(mask broadcast(m))  ->  attention(mask m), and no mask at all if
/// it hides nothing.
static LogicalResult shrinkMask(GraphRewriter &rewriter, AttentionOp op) {
  Value mask = op.getMask();
  if (!mask)
    return rewriter.notifyMatchFailure(op, "has no mask");
  SmallVector<Value> operands = op->getOperands().drop_back();
  bool isBoolean = getTensorType(mask).getElementType().isInteger(1);
  if (getSplatValue(mask) != (isBoolean ? 1 : 0))
    operands.push_back(dropRepeats(rewriter, mask));
  if (llvm::equal(operands, op->getOperands()))
    return rewriter.notifyMatchFailure(op, "mask does not repeat");
  return rewriter.replace(op, rewriter.rebuild(op, operands));
}

/// matmul(broadcast(a), b)  ->  matmul(a, b), where only the batch repeats.
static LogicalResult dropBatchBroadcast(GraphRewriter &rewriter, MatmulOp op) {
  for (OpOperand &operand : op->getOpOperands()) {
    auto broadcast = operand.get().getDefiningOp<BroadcastOp>();
    if (!broadcast || !isImplicit(broadcast, rewriter.shapes))
      continue;
    Shape from = rewriter.shapes.getShape(broadcast.getInput());
    Shape to = rewriter.shapes.getShape(broadcast);
    if (ArrayRef(from).take_back(2) != ArrayRef(to).take_back(2))
      continue;
    SmallVector<Value> operands = op->getOperands();
    operands[operand.getOperandNumber()] = broadcast.getInput();
    return rewriter.replace(op, rewriter.rebuild(op, operands));
  }
  return rewriter.notifyMatchFailure(op, "no operand repeats along the batch");
}

void addShapeTransforms(TransformSet &set) {
  set.add(dropNoOp, dropEmptyInputs, composeReshapes, composeBroadcasts,
          composeTransposes, composeSlices, transposeByReshape,
          reshapeBeforeTranspose, rebroadcastSplat, sinkBroadcasts, shrinkMask,
          dropBatchBroadcast);
}

//===----------------------------------------------------------------------===//
// Reshapes between ops that could share a kernel
//===----------------------------------------------------------------------===//

namespace {
/// What a pointwise op gains from reading a value directly, from least to most.
enum class Producer : uint8_t { Memory, Pointwise, Layer };
} // namespace

/// Looks at no more than `budget` ops, which keeps the pass linear.
static Producer classify(Value value, int &budget) {
  Operation *op = value.getDefiningOp();
  if (!op || --budget < 0 || !llvm::all_equal(value.getUsers()))
    return Producer::Memory;
  if (isa<MatmulOp, ConvOp, PoolOp, ReduceOp, SoftmaxOp, LayerNormOp,
          RmsNormOp>(op))
    return Producer::Layer;
  if (!op->hasTrait<Pointwise>())
    return Producer::Memory;
  Producer best = Producer::Pointwise;
  for (Value operand : op->getOperands())
    if (getTensorType(operand).getShape() == getTensorType(value).getShape())
      best = std::max(best, classify(operand, budget));
  return best;
}

static Producer classify(Value value) {
  int budget = 32;
  return classify(value, budget);
}

std::optional<Shape> getShapeBefore(ArrayRef<Dim> operand, ArrayRef<Dim> from,
                                    ArrayRef<Dim> to) {
  Shape padded(to.size() - operand.size(), 1);
  llvm::append_range(padded, operand);
  auto isUnit = [&](int64_t axis) { return padded[axis] == 1; };
  if (llvm::equal(padded, to))
    return Shape(from);
  if (Dim::product(operand) == 1)
    return Shape();
  auto groups = groupAxes(from, to);
  if (!groups)
    return std::nullopt;
  Shape shape(from.size(), 1);
  for (const AxisGroup &group : *groups) {
    if (llvm::all_of(group.to, isUnit))
      continue;
    if (llvm::any_of(group.to, isUnit))
      return std::nullopt;
    for (int64_t axis : group.from)
      shape[axis] = from[axis];
  }
  return shape;
}

static LogicalResult hoistAbove(GraphRewriter &rewriter, Operation *op,
                                ReshapeOp reshape) {
  Shape from = rewriter.shapes.getShape(reshape.getInput());
  Shape to = rewriter.shapes.getShape(op->getResult(0));
  Producer gain = classify(reshape.getInput());
  if (gain == Producer::Memory || !llvm::all_equal(reshape->getUsers()) ||
      to != rewriter.shapes.getShape(reshape))
    return failure();
  SmallVector<Shape, 3> shapes;
  for (Value operand : op->getOperands()) {
    auto shape = getShapeBefore(rewriter.shapes.getShape(operand), from, to);
    // Cutting off an operand that gains as much would only invite the reverse.
    if (!shape || classify(operand) >= gain)
      return failure();
    shapes.push_back(*shape);
  }

  SmallVector<Value> operands;
  for (auto [operand, shape] : llvm::zip_equal(op->getOperands(), shapes))
    operands.push_back(operand == reshape
                           ? reshape.getInput()
                           : rewriter.reshape(op->getLoc(), operand, shape));
  return rewriter.replace(
      op,
      rewriter.reshape(reshape.getLoc(), rewriter.rebuild(op, operands), to));
}

/// pointwise(reshape(x), y)  ->  reshape(pointwise(x, reshape(y))), where that
/// lets the op join the kernel of `x`. A reshape is free, but ends a kernel.
static LogicalResult hoistAboveReshape(GraphRewriter &rewriter, Operation *op) {
  // A dequantisation joins its user instead, so that less is stored.
  if (op->hasTrait<Pointwise>() && !isa<DequantizeOp>(op))
    for (Value operand : op->getOperands())
      if (auto reshape = operand.getDefiningOp<ReshapeOp>();
          reshape && succeeded(hoistAbove(rewriter, op, reshape)))
        return success();
  return rewriter.notifyMatchFailure(op,
                                     "no reshape cuts it off from a producer");
}

/// reduce(reshape(pointwise(x)))  ->  reduce(pointwise(reshape(x))), and so for
/// softmax and norms, where `x` is in memory anyway.
static LogicalResult sinkBelowReshape(GraphRewriter &rewriter, ReshapeOp op) {
  Operation *producer = op.getInput().getDefiningOp();
  if (!op->hasOneUse() ||
      !isa<ReduceOp, SoftmaxOp, LayerNormOp, RmsNormOp>(*op->user_begin()) ||
      classify(op.getInput()) != Producer::Pointwise)
    return rewriter.notifyMatchFailure(op, "cuts no producer off a reduction");
  Shape from = rewriter.shapes.getShape(op.getInput());
  Shape to = rewriter.shapes.getShape(op);
  SmallVector<Shape, 3> shapes;
  for (Value operand : producer->getOperands()) {
    auto shape = getShapeBefore(rewriter.shapes.getShape(operand), to, from);
    if (!shape || classify(operand) != Producer::Memory ||
        operand.getDefiningOp<ReshapeOp>())
      return rewriter.notifyMatchFailure(op, "an operand cannot follow");
    shapes.push_back(*shape);
  }
  SmallVector<Value> operands;
  for (auto [operand, shape] : llvm::zip_equal(producer->getOperands(), shapes))
    operands.push_back(rewriter.reshape(op.getLoc(), operand, shape));
  return rewriter.replace(op, rewriter.rebuild(producer, operands));
}

void addFusionTransforms(TransformSet &set) {
  set.add(hoistAboveReshape, sinkBelowReshape);
}

} // namespace kiln
