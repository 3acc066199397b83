// Recognises attention: traces a softmax back to `query * key^T` and on to its
// product with the values, then brings the operands to rank 4.

#include "Recognize.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"

#include <cmath>

namespace kiln {

namespace {
/// A tensor that is added to the scores, or that selects among them.
struct Mask {
  Value value;
  /// The result of applying it.
  Value scores;
  /// What an added mask is multiplied by; what a select fills in.
  double number = 1;
  bool selects = false;
  /// For a select, whether true hides a key.
  bool inverted = false;
};

/// What lies between the two matmuls.
struct Chain {
  MatmulOp product, output;
  /// A product with, or quotient by, one number that only the run knows.
  Operation *runtimeScale = nullptr;
  double scale = 1;
  SmallVector<Mask> masks;
  bool causal = false, zeroesNaN = false, reshaped = false;
  Matched ops;
};

/// Builds operands of rank 4 from tensors with any batch dimensions.
struct OperandBuilder {
  Value stretch(Value tensor, ArrayRef<Dim> batch);
  Value untranspose(Value tensor);
  Value buildMask(const Mask &mask, ArrayRef<Dim> batch);
  Value averageHiddenRows(AttentionOp attention);

  RewriterBase &rewriter;
  Location loc;
  ShapeAnalysis &shapes;
};
} // namespace

static Shape getBatch(Value tensor, ShapeAnalysis &shapes) {
  return Shape(ArrayRef<Dim>(shapes.getShape(tensor)).drop_back(2));
}

//===----------------------------------------------------------------------===//
// Matching
//===----------------------------------------------------------------------===//

static bool isUsableScale(double scale) {
  return scale > 0 && std::isnormal(static_cast<float>(scale));
}

/// Whether a pointwise op leaves the rows and columns of `scores` as they are.
static bool keepsScores(Operation *op, Value scores) {
  ArrayRef<int64_t> from = getTensorType(scores).getShape().take_back(2);
  ArrayRef<int64_t> to =
      getTensorType(op->getResult(0)).getShape().take_back(2);
  return (from[0] != 1 || to[0] == 1) && (from[1] != 1 || to[1] == 1);
}

static bool isScalar(Value tensor) {
  return llvm::all_of(getTensorType(tensor).getShape(),
                      [](int64_t size) { return size == 1; });
}

/// Adds `op` to the chain that ends in its operand `index`, if it fits there.
static bool extend(Chain &chain, Operation *op, unsigned index,
                   ShapeAnalysis &shapes) {
  Value scores = op->getOperand(index), result = op->getResult(0);
  if (auto reshape = dyn_cast<ReshapeOp>(op)) {
    chain.reshaped = true;
    return keepsMatrices(reshape, shapes);
  }
  if (!keepsScores(op, scores))
    return false;
  if (isa<SelectOp>(op)) {
    std::optional<double> fill = getSplatValue(op->getOperand(3 - index));
    chain.masks.push_back({op->getOperand(0), result, fill.value_or(0),
                           /*selects=*/true, /*inverted=*/index == 2});
    return fill.has_value();
  }
  Value other = op->getOperand(1 - index);
  if (index == 1 && isa<SubOp, DivOp>(op))
    return false;
  if (isa<AddOp, SubOp>(op)) {
    chain.masks.push_back({other, result, isa<AddOp>(op) ? 1.0 : -1.0});
    return true;
  }
  if (std::optional<Scaled> scaled = matchScaled(result)) {
    chain.scale *= scaled->factor;
    for (Mask &mask : chain.masks)
      mask.number *= scaled->factor;
    return isUsableScale(chain.scale);
  }
  chain.runtimeScale = op;
  return scores == chain.product && isScalar(other) &&
         result.getType() == scores.getType();
}

/// Traces `scores` back to a matmul, through ops that have no other use.
static std::optional<Chain> traceScores(Value scores, ShapeAnalysis &shapes,
                                        int depth = 12) {
  Operation *op = scores.getDefiningOp();
  if (!op || !scores.hasOneUse() || depth == 0)
    return std::nullopt;
  if (auto matmul = dyn_cast<MatmulOp>(op)) {
    Chain chain;
    chain.product = matmul;
    chain.ops = {op};
    return chain;
  }
  if (!isa<AddOp, SubOp, MulOp, DivOp, SelectOp, ReshapeOp>(op))
    return std::nullopt;
  for (OpOperand &operand : op->getOpOperands()) {
    std::optional<Chain> chain = traceScores(operand.get(), shapes, depth - 1);
    if (chain && extend(*chain, op, operand.getOperandNumber(), shapes)) {
      chain->ops.push_back(op);
      return chain;
    }
  }
  return std::nullopt;
}

/// `select(p != p, 0, p)`, if `p` has no other use.
static SelectOp matchNaNGuard(Value p) {
  if (!p.hasNUses(3))
    return {};
  for (Operation *user : p.getUsers()) {
    auto select = dyn_cast<SelectOp>(user);
    if (!select || select.getOnFalse() != p || select.getType() != p.getType())
      continue;
    auto isNaN = select.getCondition().getDefiningOp<CompareOp>();
    if (isNaN && isNaN->hasOneUse() && isNaN.getKind() == CompareKind::Ne &&
        isNaN.getLhs() == p && isNaN.getRhs() == p &&
        getSplatValue(select.getOnTrue()) == 0)
      return select;
  }
  return {};
}

/// Follows the probabilities to the matmul that is their only use.
static MatmulOp traceProbabilities(Value p, Chain &chain,
                                   ShapeAnalysis &shapes) {
  Type elementType = getElementTypeOrSelf(chain.product.getType());
  while (true) {
    Operation *user = getOnlyUser(p);
    if (SelectOp guard = matchNaNGuard(p)) {
      chain.zeroesNaN = true;
      chain.ops.push_back(guard.getCondition().getDefiningOp());
      user = guard;
    } else if (auto reshape = dyn_cast_if_present<ReshapeOp>(user);
               reshape && keepsMatrices(reshape, shapes)) {
      chain.reshaped = true;
    } else if (auto cast = dyn_cast_if_present<CastOp>(user);
               !cast || cast.getTo() != elementType) {
      auto matmul = dyn_cast_if_present<MatmulOp>(user);
      bool weighs = matmul && matmul.getLhs() == p &&
                    getElementTypeOrSelf(p) == elementType;
      return weighs ? matmul : MatmulOp();
    }
    chain.ops.push_back(user);
    p = user->getResult(0);
  }
}

/// Looks through the cast by which a 16-bit model takes its softmax in f32, as
/// `kiln.attention` does anyway.
static Value getUnwidenedScores(SoftmaxOp softmax) {
  auto cast = softmax.getInput().getDefiningOp<CastOp>();
  if (!cast || !cast->hasOneUse() || !cast.getTo().isF32())
    return softmax.getInput();
  bool widens =
      isa<Float16Type, BFloat16Type>(getElementTypeOrSelf(cast.getInput()));
  return widens ? cast.getInput() : softmax.getInput();
}

/// Reduces the masks to what one operand and `causal` can say exactly.
static LogicalResult checkMasks(RewriterBase &rewriter, Chain &chain,
                                ShapeAnalysis &shapes) {
  auto refuse = [&](StringRef reason) {
    return rewriter.notifyMatchFailure(chain.product, reason);
  };
  Shape shape = shapes.getShape(chain.product);
  auto isTriangle = [&](const Mask &mask, double upper) {
    Triangle wanted =
        mask.inverted ? Triangle{0, 1 - upper} : Triangle{1, upper};
    return mask.selects && matchTriangle(mask.value, shape.end()[-2],
                                         shape.back(), shapes) == wanted;
  };
  llvm::erase_if(chain.masks, [&](Mask &mask) { return isTriangle(mask, 1); });
  for (const Mask &mask : chain.masks) {
    if (!mask.selects || mask.number == -INFINITY)
      continue;
    if (!(mask.number <= kHiddenScore))
      return refuse("a select fills in a score that hides nothing");
    if (chain.masks.size() > 1)
      return refuse("another mask can outweigh a select's finite score");
  }
  size_t count = chain.masks.size();
  llvm::erase_if(chain.masks, [&](Mask &mask) { return isTriangle(mask, 0); });
  chain.causal = chain.masks.size() < count;

  for (const Mask &mask : chain.masks) {
    const Mask &first = chain.masks.front();
    // A select discards a hidden score that is NaN; adding -inf does not.
    if (mask.selects != first.selects)
      return refuse("scores are both selected and added to");
    if (chain.reshaped &&
        getBatch(mask.scores, shapes) != getBatch(first.scores, shapes))
      return refuse("masks apply to different groupings of the batch");
  }
  return success();
}

/// The batch dimensions in which to compute: those that the masks broadcast to,
/// or those that the query had before they were flattened.
static Shape chooseBatch(Chain &chain, Value query, ShapeAnalysis &shapes) {
  Shape batch = getBatch(chain.output, shapes);
  if (!chain.masks.empty())
    return chain.reshaped ? getBatch(chain.masks.front().scores, shapes)
                          : batch;
  auto reshape = query.getDefiningOp<ReshapeOp>();
  if (batch.size() != 1 || !reshape || !keepsMatrices(reshape, shapes))
    return batch;
  Shape original = getBatch(reshape.getInput(), shapes);
  return Dim::product(original) == batch.front() ? original : batch;
}

/// Moves the constant factors of `operand` into the scale.
static Value takeScale(Value operand, Chain &chain) {
  while (std::optional<Scaled> scaled = matchScaled(operand)) {
    if (operand.hasNUsesOrMore(2) ||
        !isUsableScale(chain.scale * scaled->factor))
      break;
    chain.scale *= scaled->factor;
    chain.ops.push_back(operand.getDefiningOp());
    operand = scaled->value;
  }
  return operand;
}

//===----------------------------------------------------------------------===//
// Building
//===----------------------------------------------------------------------===//

/// `[batch, heads]` for any number of batch dimensions.
static Shape toBatchAndHeads(ArrayRef<Dim> batch) {
  if (batch.size() < 2)
    return {1, Dim::product(batch)};
  return {batch.front(), Dim::product(batch.drop_front())};
}

/// Spells out the broadcasting of `tensor` to `batch`, where there is any.
Value OperandBuilder::stretch(Value tensor, ArrayRef<Dim> batch) {
  Shape shape = shapes.getShape(tensor);
  SmallVector<int64_t> stated(getTensorType(tensor).getShape());
  size_t missing = batch.size() + 2 - shape.size();
  shape.insert(shape.begin(), missing, 1);
  stated.insert(stated.begin(), missing, 1);
  Shape stretched = shape;
  for (auto [axis, size] : llvm::enumerate(batch))
    if (stated[axis] == 1)
      stretched[axis] = size;
  if (stretched == shape)
    return tensor;
  tensor = reshapeTo(rewriter, loc, tensor, shape, shapes);
  return BroadcastOp::create(rewriter, loc, tensor,
                             materialize(rewriter, loc, stretched));
}

/// Swaps the last two dimensions, by undoing the op that swapped them if any.
Value OperandBuilder::untranspose(Value tensor) {
  if (auto reshape = tensor.getDefiningOp<ReshapeOp>();
      reshape && keepsMatrices(reshape, shapes))
    return regroup(rewriter, loc, untranspose(reshape.getInput()),
                   getBatch(tensor, shapes), shapes);
  auto order = llvm::to_vector(llvm::seq(getTensorType(tensor).getRank()));
  if (auto transpose = tensor.getDefiningOp<TransposeOp>()) {
    order.assign(transpose.getPermutation());
    tensor = transpose.getInput();
  }
  std::swap(order.end()[-2], order.back());
  if (isIdentityPermutation(order))
    return tensor;
  return TransposeOp::create(rewriter, loc, tensor, order);
}

/// A mask to add, or one that is true for visible keys, of rank 4 or less.
Value OperandBuilder::buildMask(const Mask &mask, ArrayRef<Dim> batch) {
  Value value = mask.value;
  Type type = getElementTypeOrSelf(value);
  if (mask.inverted)
    value = BitwiseOp::create(rewriter, loc, BitwiseKind::Xor, value,
                              createScalar(rewriter, loc, type, 1));
  if (!mask.selects && mask.number != 1)
    value = MulOp::create(rewriter, loc, value,
                          createScalar(rewriter, loc, type, mask.number));
  if (batch.size() <= 2 || getTensorType(value).getRank() <= 2)
    return value;

  // The dimensions that merge into heads must all broadcast, or none of them.
  Shape own = getBatch(value, shapes);
  own.insert(own.begin(), batch.size() - own.size(), 1);
  if (toBatchAndHeads(own).back() != 1) {
    llvm::copy(batch.drop_front(), own.begin() + 1);
    value = stretch(value, own);
  }
  return regroup(rewriter, loc, value, toBatchAndHeads(own), shapes);
}

/// A row whose scores are all one finite number weighs every key equally.
Value OperandBuilder::averageHiddenRows(AttentionOp attention) {
  Value visible = attention.getMask();
  if (int64_t rank = getTensorType(visible).getRank()) {
    visible = CastOp::create(rewriter, loc, visible, rewriter.getI32Type());
    visible = ReduceOp::create(rewriter, loc, ReduceKind::Max, visible,
                               ArrayRef<int64_t>{rank - 1});
    visible = CompareOp::create(
        rewriter, loc, CompareKind::Gt, visible,
        createScalar(rewriter, loc, rewriter.getI32Type(), 0));
  }
  Value mean = ReduceOp::create(rewriter, loc, ReduceKind::Mean,
                                attention.getValue(), ArrayRef<int64_t>{2});
  return SelectOp::create(rewriter, loc, visible, attention, mean);
}

/// Gives `value` the shape of `original`, and a `?` wherever its type has one.
static Value reshapeLike(OperandBuilder &build, Value value, Value original) {
  Shape shape = build.shapes.getShape(original);
  if (value.getType() == original.getType() &&
      build.shapes.getShape(value) == shape)
    return value;
  SmallVector<OpFoldResult> sizes;
  for (auto [axis, size] : llvm::enumerate(shape))
    sizes.push_back(getTensorType(original).isDynamicDim(axis)
                        ? size.materializeValue(build.rewriter, build.loc)
                        : size.materialize(build.rewriter, build.loc));
  return ReshapeOp::create(build.rewriter, build.loc, value, sizes);
}

static AttentionOp replaceChain(RewriterBase &rewriter, Chain &chain,
                                ShapeAnalysis &shapes) {
  rewriter.setInsertionPoint(chain.output);
  Value query = takeScale(chain.product.getLhs(), chain);
  Value key = takeScale(chain.product.getRhs(), chain);
  if (Operation *transpose = key.getDefiningOp<TransposeOp>())
    chain.ops.push_back(transpose);
  OperandBuilder build{rewriter, chain.product.getLoc(), shapes};
  key = takeScale(build.untranspose(key), chain);
  Location loc = build.loc = fuseLocations(chain.ops);
  if (Operation *op = chain.runtimeScale) {
    Value factor = op->getOperand(op->getOperand(0) == chain.product ? 1 : 0);
    query = isa<MulOp>(op) ? Value(MulOp::create(rewriter, loc, query, factor))
                           : Value(DivOp::create(rewriter, loc, query, factor));
  }

  Shape batch = chooseBatch(chain, query, shapes);
  auto toRank4 = [&](Value operand, Value matmul) {
    operand = build.stretch(
        operand, getBatch(chain.reshaped ? matmul : chain.output, shapes));
    // Sizes that are only checked to be equal keep their own symbols.
    if (batch.size() == 2 && getTensorType(operand).getRank() == 4 &&
        !chain.reshaped)
      return operand;
    return regroup(rewriter, loc, operand, toBatchAndHeads(batch), shapes);
  };
  query = toRank4(query, chain.product);
  key = toRank4(key, chain.product);
  Value value = toRank4(chain.output.getRhs(), chain.output);
  Value mask;
  for (const Mask &term : chain.masks) {
    Value next = build.buildMask(term, batch);
    mask = !mask          ? next
           : term.selects ? Value(BitwiseOp::create(
                                rewriter, loc, BitwiseKind::And, mask, next))
                          : Value(AddOp::create(rewriter, loc, mask, next));
  }

  auto attention = AttentionOp::create(
      rewriter, loc, query, key, value, mask, APFloat(chain.scale),
      chain.causal, chain.zeroesNaN ? ZeroRows::NaN : ZeroRows::None);
  Value result = attention;
  if (mask && chain.masks[0].selects && std::isfinite(chain.masks[0].number))
    result = build.averageHiddenRows(attention);
  rewriter.replaceOp(chain.output, reshapeLike(build, result, chain.output));
  return attention;
}

/// softmax(q * k^T * scale + mask) * v  ->  attention(q, k, v, mask, scale).
FailureOr<AttentionOp> recognizeAttention(RewriterBase &rewriter,
                                          SoftmaxOp softmax,
                                          ShapeAnalysis &shapes) {
  if (std::cmp_not_equal(softmax.getAxis() + 1, softmax.getType().getRank()))
    return rewriter.notifyMatchFailure(softmax, "not along the last axis");
  if (softmax.getType().getShape().back() == 0)
    return rewriter.notifyMatchFailure(softmax, "there are no keys");
  std::optional<Chain> chain = traceScores(getUnwidenedScores(softmax), shapes);
  if (!chain)
    return rewriter.notifyMatchFailure(
        softmax, "not the only use of a scaled and masked matmul");
  chain->output = traceProbabilities(softmax, *chain, shapes);
  if (!chain->output)
    return rewriter.notifyMatchFailure(
        softmax, "not used only as the left operand of a matmul");
  if (chain->reshaped && Dim::product(getBatch(chain->product, shapes)) !=
                             Dim::product(getBatch(chain->output, shapes)))
    return rewriter.notifyMatchFailure(softmax,
                                       "scores are reshaped and broadcast");
  if (failed(checkMasks(rewriter, *chain, shapes)))
    return failure();
  chain->ops.append({softmax, chain->output});
  return replaceChain(rewriter, *chain, shapes);
}

} // namespace kiln
