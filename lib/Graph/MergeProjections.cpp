// Computes the projections of one tensor into heads, such as attention's query,
// key and value, with a single matrix product.

#include "Quantized.h"
#include "kiln/Dialect/Program.h"
#include "kiln/Graph/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_MERGEPROJECTIONSPASS
#include "kiln/Graph/Passes.h.inc"

namespace {
/// reshape(matmul(x, weight) + bias), which splits the columns into heads. Its
/// result is in memory as it is, so the merge costs no epilogue its place.
struct Projection {
  MatmulOp matmul;
  /// The matmul, or the sum with the bias.
  Operation *last;
  /// The bias may be null.
  Value weight, bias;
  bool isTransposed;
  int64_t headSize;
  /// If the weight is quantised, of which `weight` then holds the levels.
  std::optional<NarrowWeight> narrow = std::nullopt;

  int64_t getColumns() { return matmul.getType().getShape().back(); }
};
} // namespace

static std::optional<Projection> matchProjection(MatmulOp matmul) {
  Projection match{matmul, matmul, matmul.getRhs(), {}, false, 0};
  if (auto transpose = match.weight.getDefiningOp<TransposeOp>();
      transpose && transpose->hasOneUse() &&
      transpose.getPermutation().front() == 1) {
    match.weight = transpose.getInput();
    match.isTransposed = true;
  }
  match.narrow = matchNarrowWeight(matmul);
  if (match.narrow && match.narrow->op == match.weight.getDefiningOp() &&
      match.weight.hasOneUse())
    match.weight = match.narrow->levels;
  // A shared weight would be stored twice, and a schedule is for its own op.
  if (!match.weight.getDefiningOp<ConstantOp>() || !match.weight.hasOneUse() ||
      getTensorType(match.weight).getRank() != 2 || !matmul->hasOneUse() ||
      !matmul->getDiscardableAttrs().empty())
    return std::nullopt;

  if (auto add = dyn_cast<AddOp>(*matmul->user_begin())) {
    match.last = add;
    match.bias = add.getLhs() == matmul ? add.getRhs() : add.getLhs();
    RankedTensorType type = getTensorType(match.bias);
    if (!match.bias.getDefiningOp<ConstantOp>() || !add->hasOneUse() ||
        add.getType() != matmul.getType() || type.getRank() == 0 ||
        type.getShape().back() != match.getColumns() ||
        type.getNumElements() != match.getColumns())
      return std::nullopt;
  }
  auto heads = dyn_cast<ReshapeOp>(*match.last->user_begin());
  if (!heads || heads.getType().getRank() < 3)
    return std::nullopt;
  SmallVector<int64_t> split(heads.getType().getShape().take_back(2));
  // A sequence of one token may stand between the heads and their features.
  if (split[0] == 1 && split[1] != match.getColumns())
    split[0] = heads.getType().getShape().end()[-3];
  match.headSize = split[1];
  if (split[0] <= 0 || split[1] <= 0 ||
      split[0] * split[1] != match.getColumns() ||
      !llvm::all_of(heads->getUsers(), llvm::IsaPred<ShapedOpInterface>))
    return std::nullopt;
  return match;
}

static Value concatenate(GraphRewriter &rewriter, Location loc,
                         ValueRange constants, int64_t axis) {
  auto concat = ConcatOp::create(rewriter, loc, constants, axis);
  Value joined = rewriter.evaluateToConstant(concat);
  rewriter.eraseOp(concat);
  return joined;
}

/// Dequantises the merged `levels`, each column as its own part did.
static Value dequantize(GraphRewriter &rewriter, Location loc, Value levels,
                        MutableArrayRef<Projection> parts) {
  const NarrowWeight &first = *parts.front().narrow;
  SmallVector<Value> operands{levels};
  for (unsigned index : llvm::seq(1U, first.op->getNumOperands())) {
    auto columns = llvm::map_to_vector(parts, [&](Projection &part) {
      Value parameter = part.narrow->op->getOperand(index);
      if (first.groupSize)
        return parameter;
      return rewriter.evaluateToConstant(BroadcastOp::create(
          rewriter, loc, parameter,
          materialize(rewriter, loc, {1, part.getColumns()})));
    });
    operands.push_back(concatenate(rewriter, loc, columns, 1));
  }
  return rewriter.rebuild(first.op, operands);
}

/// Tells apart the weights that cannot be stored as one.
static Attribute describeStorage(const Projection &part) {
  Builder builder(part.weight.getContext());
  SmallVector<Attribute> traits{builder.getBoolAttr(part.isTransposed)};
  if (part.narrow) {
    traits.push_back(part.narrow->op->getAttrDictionary());
    for (Value operand : part.narrow->op->getOperands())
      traits.push_back(TypeAttr::get(getTensorType(operand).getElementType()));
  }
  return builder.getArrayAttr(traits);
}

/// matmul(x, a), matmul(x, b)  ->  slices of matmul(x, concat(a, b))
static void merge(GraphRewriter &rewriter, MutableArrayRef<Projection> parts) {
  Projection &first = parts.front();
  rewriter.setInsertionPoint(first.matmul);
  SmallVector<Location> locs;
  for (Projection &part : parts)
    locs.append({part.matmul.getLoc(), part.last->getLoc()});
  Location loc = rewriter.getFusedLoc(locs);
  Value weight =
      concatenate(rewriter, loc,
                  llvm::map_to_vector(parts, std::mem_fn(&Projection::weight)),
                  first.isTransposed ? 0 : 1);
  if (first.narrow)
    weight = dequantize(rewriter, loc, weight, parts);
  if (first.isTransposed)
    weight =
        TransposeOp::create(rewriter, loc, weight, ArrayRef<int64_t>{1, 0});
  Value merged = MatmulOp::create(rewriter, loc, first.matmul.getLhs(), weight);
  if (llvm::any_of(parts, [](Projection &part) { return bool(part.bias); })) {
    auto biases = llvm::map_to_vector(parts, [&](Projection &part) -> Value {
      if (part.bias)
        return rewriter.reshape(loc, part.bias, {part.getColumns()});
      // Adding -0 changes no value, not even the sign of a zero.
      Type type = part.matmul.getType().getElementType();
      return rewriter.emit<BroadcastOp>(
          loc, createScalar(rewriter, loc, type, -0.0),
          materialize(rewriter, loc, {part.getColumns()}));
    });
    merged = rewriter.emit<AddOp>(loc, merged,
                                  concatenate(rewriter, loc, biases, 0));
  }

  Shape sizes = rewriter.shapes.getShape(merged), offsets(sizes.size(), 0);
  for (Projection &part : parts) {
    rewriter.setInsertionPoint(part.last);
    Location own = part.last->getLoc();
    sizes.back() = part.getColumns();
    SmallVector<OpFoldResult> starts = materialize(rewriter, own, offsets);
    Value slice = rewriter.emit<SliceOp>(own, merged, starts,
                                         materialize(rewriter, own, sizes),
                                         SmallVector<int64_t>(sizes.size(), 1));
    offsets.back() = offsets.back() + sizes.back();
    (void)rewriter.replace(part.last, slice);
  }
}

/// A set ends at the next attention. Later layers may project the same tensor,
/// but their results would have left the cache by the time they are read.
static SmallVector<SmallVector<Projection, 3>, 0> findSets(Block &block) {
  SmallVector<SmallVector<Projection, 3>, 0> sets;
  DenseMap<std::tuple<Value, int64_t, Attribute>, size_t> open;
  for (Operation &op : block) {
    if (isa<AttentionOp, PagedAttentionOp, SoftmaxOp>(op))
      open.clear();
    auto matmul = dyn_cast<MatmulOp>(op);
    std::optional<Projection> part =
        matmul ? matchProjection(matmul) : std::nullopt;
    if (!part)
      continue;
    auto [entry, isNew] = open.try_emplace(
        {matmul.getLhs(), part->headSize, describeStorage(*part)}, sets.size());
    if (isNew)
      sets.emplace_back();
    sets[entry->second].push_back(*part);
  }
  return sets;
}

namespace {
struct MergeProjectionsPass
    : impl::MergeProjectionsPassBase<MergeProjectionsPass> {
  void runOnOperation() override {
    GraphRewriter rewriter(getOperation());
    for (func::FuncOp function : getOperation().getOps<func::FuncOp>())
      for (Block *block : getProgramBlocks(function))
        for (MutableArrayRef<Projection> parts : findSets(*block))
          if (parts.size() > 1)
            merge(rewriter, parts);
    releaseDeadBlobs(getOperation());
  }
};
} // namespace

} // namespace kiln
