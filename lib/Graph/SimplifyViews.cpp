// Saves copies around reshapes. A kernel reads a slice or a transpose in place,
// but the input of a reshape must be in memory.

#include "Simplify.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

namespace kiln {

/// The axis that `slice` takes a run of, if it leaves all others whole.
static std::optional<int64_t> getSlicedAxis(SliceOp slice,
                                            ShapeAnalysis &shapes) {
  Shape from = shapes.getShape(slice.getInput()), to = shapes.getShape(slice);
  auto cut =
      llvm::filter_to_vector(llvm::seq(std::ssize(from)), [&](int64_t axis) {
        return from[axis] != to[axis] || slice.getStaticOffsets()[axis] != 0;
      });
  if (cut.size() != 1 || !slice.getOffsets().empty() ||
      llvm::count(slice.getStrides(), 1) != std::ssize(from) ||
      llvm::is_contained(to, 0))
    return std::nullopt;
  return cut.front();
}

/// `dividend / divisor`, if that is a known whole number.
static std::optional<int64_t> divideExactly(const Dim &dividend,
                                            const Dim &divisor) {
  Dim quotient = Dim::floorDiv(dividend, divisor);
  return quotient * divisor == dividend ? quotient.getConstant() : std::nullopt;
}

/// Whether `tensor` is stored whole, even if a slice of it is all that is read.
static bool isStoredAnyway(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  return isInMemory(tensor) || isa<MatmulOp, ConvOp>(op) ||
         (op->hasTrait<Pointwise>() && !tensor.hasOneUse());
}

/// reshape(slice(x))  ->  slice(reshape(x)), as for the heads of one part of a
/// merged projection.
static LogicalResult reshapeBeforeSlice(GraphRewriter &rewriter, ReshapeOp op) {
  auto slice = op.getInput().getDefiningOp<SliceOp>();
  auto axis = slice ? getSlicedAxis(slice, rewriter.shapes) : std::nullopt;
  if (!axis || !isStoredAnyway(slice.getInput()))
    return rewriter.notifyMatchFailure(op, "input is no run of a stored axis");
  Shape from = rewriter.shapes.getShape(slice.getInput());
  Shape to = rewriter.shapes.getShape(op);
  if (llvm::is_contained(to, 0) ||
      Dim::product(to) != Dim::product(rewriter.shapes.getShape(slice)))
    return rewriter.notifyMatchFailure(op, "sizes do not match up");
  Dim outer = Dim::product(ArrayRef(from).take_front(*axis));
  Dim step = Dim::product(ArrayRef(from).drop_front(*axis + 1));

  for (size_t target : llvm::reverse(llvm::seq(to.size()))) {
    Dim newStep = Dim::product(ArrayRef(to).drop_front(target + 1));
    if (Dim::product(ArrayRef(to).take_front(target)) != outer)
      continue;
    auto size = divideExactly(from[*axis] * step, newStep);
    auto offset =
        divideExactly(step * slice.getStaticOffsets()[*axis], newStep);
    if (!size || !offset)
      continue;
    Shape whole = to, offsets(to.size(), 0);
    whole[target] = *size;
    offsets[target] = *offset;
    Location loc = slice.getLoc();
    Value reshaped = rewriter.reshape(op.getLoc(), slice.getInput(), whole);
    return rewriter.replace(
        op, rewriter.emit<SliceOp>(
                loc, reshaped, materialize(rewriter, loc, offsets),
                op.getMixedSizes(), SmallVector<int64_t>(to.size(), 1)));
  }
  return rewriter.notifyMatchFailure(op, "the run is not one of the new axes");
}

/// squeeze(slice(transpose(x)))  ->  transpose(squeeze(slice(x))), for a slice
/// of one position, which `reshapeBeforeSlice` can then take further.
static LogicalResult selectBeforeTranspose(GraphRewriter &rewriter,
                                           ReshapeOp op) {
  auto slice = op.getInput().getDefiningOp<SliceOp>();
  auto transpose =
      slice ? slice.getInput().getDefiningOp<TransposeOp>() : nullptr;
  auto axis = transpose ? getSlicedAxis(slice, rewriter.shapes) : std::nullopt;
  if (!axis || !isInMemory(transpose.getInput()))
    return rewriter.notifyMatchFailure(op, "input is no run of a transpose");
  SmallVector<int64_t> order(transpose.getPermutation());
  SmallVector<int64_t> inverse = invertPermutationVector(order);
  int64_t source = order[*axis];
  Shape squeezed = rewriter.shapes.getShape(slice);
  squeezed.erase(squeezed.begin() + *axis);
  if (slice.getType().getDimSize(*axis) != 1 ||
      squeezed != rewriter.shapes.getShape(op) ||
      source == std::ssize(squeezed))
    return rewriter.notifyMatchFailure(op, "does not drop an outer axis");

  order.erase(order.begin() + *axis);
  for (int64_t &entry : order)
    entry -= entry > source;
  Value part = rewriter.emit<SliceOp>(
      slice.getLoc(), transpose.getInput(),
      applyPermutation(slice.getMixedOffsets(), inverse),
      applyPermutation(slice.getMixedSizes(), inverse), slice.getStrides());
  part = rewriter.reshape(
      op.getLoc(), part,
      applyPermutation(squeezed, invertPermutationVector(order)));
  return rewriter.replace(op,
                          rewriter.transpose(transpose.getLoc(), part, order));
}

bool Shuffle::hasLongRows(int64_t axis) {
  constexpr int64_t kShortRow = 8;
  if (sources[axis].size() <= 1)
    return true;
  int64_t row = transpose.getInput().getType().getDimSize(sources[axis].back());
  return ShapedType::isDynamic(row) || row >= kShortRow;
}

std::optional<Shuffle> matchShuffle(Value tensor, ShapeAnalysis &shapes) {
  auto merge = tensor.getDefiningOp<ReshapeOp>();
  auto transpose =
      merge ? merge.getInput().getDefiningOp<TransposeOp>() : nullptr;
  if (!transpose || !transpose->hasOneUse() ||
      !isInMemory(transpose.getInput()))
    return std::nullopt;
  auto groups = groupAxes(shapes.getShape(transpose), shapes.getShape(merge));
  if (!groups || llvm::any_of(*groups, [](const AxisGroup &group) {
        return group.to.size() != 1;
      }))
    return std::nullopt;
  Shuffle shuffle{transpose, {}};
  shuffle.sources.resize(merge.getType().getRank());
  for (const AxisGroup &group : *groups)
    for (int64_t axis : group.from)
      shuffle.sources[group.to.front()].push_back(
          transpose.getPermutation()[axis]);
  return shuffle;
}

/// transpose(shuffle(x))  ->  shuffle(x) in another order: one copy, not two.
static LogicalResult transposeInShuffle(GraphRewriter &rewriter,
                                        TransposeOp op) {
  std::optional<Shuffle> shuffle = matchShuffle(op.getInput(), rewriter.shapes);
  if (!shuffle || !op.getInput().hasOneUse())
    return rewriter.notifyMatchFailure(op, "not the only user of a shuffle");
  ArrayRef<int64_t> permutation = op.getPermutation();
  if (permutation.empty() ||
      permutation.back() == std::ssize(permutation) - 1 ||
      llvm::all_of(op->getUsers(), llvm::IsaPred<MatmulOp, AttentionOp>))
    return rewriter.notifyMatchFailure(op, "is as well read in place");
  if (!shuffle->hasLongRows(permutation.back()))
    return rewriter.notifyMatchFailure(op, "the copy would have short rows");

  Value x = shuffle->transpose.getInput();
  SmallVector<int64_t> order;
  for (auto [axis, size] : llvm::enumerate(rewriter.shapes.getShape(x)))
    if (size == 1)
      order.push_back(static_cast<int64_t>(axis));
  for (int64_t axis : permutation)
    order.append(shuffle->sources[axis]);
  Location loc = shuffle->transpose.getLoc();
  return rewriter.replace(
      op, rewriter.reshape(loc, rewriter.transpose(loc, x, order),
                           rewriter.shapes.getShape(op)));
}

/// Finds the dense convolution with constant weights that `tensor` comes from,
/// and the pointwise `steps` with constants in between, last first.
static ConvOp traceToFilters(Value tensor,
                             SmallVectorImpl<Operation *> &steps) {
  while (tensor.hasOneUse() && tensor.getDefiningOp()) {
    Operation *op = tensor.getDefiningOp();
    if (auto conv = dyn_cast<ConvOp>(op))
      return conv.getChannelsLast() && conv.getGroups() == 1 &&
                     isConstantTensor(conv.getWeight())
                 ? conv
                 : nullptr;
    if (!op->hasTrait<Pointwise>() ||
        !llvm::all_of(op->getOperands().drop_front(), isConstantTensor) ||
        getTensorType(op->getOperand(0)).getShape() !=
            getTensorType(tensor).getShape())
      break;
    steps.push_back(op);
    tensor = op->getOperand(0);
  }
  return nullptr;
}

/// transpose(split(conv(x, w)))  ->  transpose'(split'(conv(x, w'))), with the
/// filters in the order in which the transpose reads them. A pixel shuffle then
/// copies whole pixels.
static LogicalResult reorderFilters(GraphRewriter &rewriter, TransposeOp op) {
  auto split = op.getInput().getDefiningOp<ReshapeOp>();
  SmallVector<Operation *> steps;
  ConvOp conv = split && split->hasOneUse()
                    ? traceToFilters(split.getInput(), steps)
                    : nullptr;
  if (!conv)
    return rewriter.notifyMatchFailure(op, "input is not a convolution's own");

  // The filters are split into the axes from `first` on.
  Shape shape = rewriter.shapes.getShape(split);
  int64_t filters = conv.getType().getShape().back(), rank = std::ssize(shape);
  int64_t first = rank;
  while (first >= 0 &&
         Dim::product(ArrayRef(shape).drop_front(first)) != filters)
    --first;
  SmallVector<int64_t> permutation(op.getPermutation());
  if (first < 0 || filters <= 1 || permutation.back() < first ||
      permutation.back() == rank - 1 || shape[permutation.back()] == 1)
    return rewriter.notifyMatchFailure(op, "filters are read in order");

  SmallVector<int64_t> order;
  for (int64_t &axis : permutation)
    if (axis >= first) {
      order.push_back(axis - first);
      axis = first + std::ssize(order) - 1;
    }
  Location loc = op.getLoc();
  Shape parts(ArrayRef(shape).drop_front(first));
  Value indices = rewriter.evaluateToConstant(
      IotaOp::create(rewriter, loc, materialize(rewriter, loc, parts)));
  indices =
      rewriter.reshape(loc, rewriter.transpose(loc, indices, order), {filters});
  auto reorder = [&](Value constant, int64_t axis) {
    if (axis < 0 || getTensorType(constant).getDimSize(axis) == 1)
      return constant;
    return rewriter.emit<GatherOp>(loc, constant, indices, axis);
  };

  Value result =
      rewriter.rebuild(conv, {conv.getInput(), reorder(conv.getWeight(), 0)});
  for (Operation *step : llvm::reverse(steps)) {
    SmallVector<Value> operands{result};
    for (Value constant : step->getOperands().drop_front())
      operands.push_back(
          reorder(constant, getTensorType(constant).getRank() - 1));
    result = rewriter.rebuild(step, operands);
  }
  llvm::copy(applyPermutation(parts, order), shape.begin() + first);
  result = rewriter.reshape(split.getLoc(), result, shape);
  return rewriter.replace(op, rewriter.transpose(loc, result, permutation));
}

void addViewTransforms(TransformSet &set) {
  set.add(reshapeBeforeSlice, selectBeforeTranspose, transposeInShuffle,
          reorderFilters);
}

} // namespace kiln
