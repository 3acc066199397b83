// Splits the group and instance norms beside convolutions into reductions and a
// pointwise step. As one op, such a norm needs each group's elements together
// in memory; its parts work just as well with channels innermost.

#include "GraphRewriter.h"
#include "kiln/Graph/Passes.h"

#include "llvm/ADT/SetVector.h"

namespace kiln {
#define GEN_PASS_DEF_SPLITIMAGENORMSPASS
#include "kiln/Graph/Passes.h.inc"

/// The search for a convolution looks at no more tensors than this.
constexpr size_t kMaxSearched = 32;

/// Whether a convolution takes or gives `tensor` as `[N, C, spatial...]`, or
/// does so for a tensor nearby with the same axes.
static bool isImage(Value tensor) {
  llvm::SmallSetVector<Value, 8> found;
  found.insert(tensor);
  auto visit = [&](Operation *op) {
    if (!op || !(op->hasTrait<Pointwise>() ||
                 isa<PadOp, ConcatOp, SliceOp, GatherOp, LayerNormOp>(op)))
      return;
    for (Value value : llvm::concat<Value>(op->getResults(), op->getOperands()))
      if (auto type = dyn_cast<RankedTensorType>(value.getType());
          type && type.getRank() == getTensorType(tensor).getRank() &&
          !value.getDefiningOp<ConstantOp>())
        found.insert(value);
  };
  for (size_t i = 0; i < std::min(found.size(), kMaxSearched); ++i) {
    Value next = found[i];
    if (auto conv = next.getDefiningOp<ConvOp>())
      return !conv.getChannelsLast();
    visit(next.getDefiningOp());
    for (Operation *user : next.getUsers()) {
      if (auto conv = dyn_cast<ConvOp>(user); conv && conv.getInput() == next)
        return !conv.getChannelsLast();
      visit(user);
    }
  }
  return false;
}

namespace {
/// A `kiln.layer_norm` of each `[n, g]` of a tensor `[N, G, ...]`, where that
/// is an image's channels in groups.
struct GroupNorm {
  LayerNormOp norm;
  /// The scale and the shift that follow with a constant for each group.
  SmallVector<Operation *, 2> steps;
  /// The op to replace.
  Operation *last;
  Shape image;
  int64_t groups;
};
} // namespace

static Operation *getOnlyUser(Operation *op) {
  return op->hasOneUse() && op->user_begin()->getBlock() == op->getBlock()
             ? *op->user_begin()
             : nullptr;
}

static bool isStepPerGroup(Operation *op, const GroupNorm &match) {
  if (!isa_and_present<MulOp, AddOp>(op) ||
      !op->getOperand(1).getDefiningOp<ConstantOp>() ||
      op->getOperand(0).getType() != op->getResult(0).getType())
    return false;
  RankedTensorType type = getTensorType(op->getOperand(1));
  int64_t axis = 1 + type.getRank() - getTensorType(op->getResult(0)).getRank();
  return axis >= 0 && type.getDimSize(axis) == match.groups &&
         type.getNumElements() == match.groups;
}

static std::optional<GroupNorm> matchGroupNorm(LayerNormOp norm,
                                               ShapeAnalysis &shapes) {
  // Narrower floats would round the statistics between the kernels.
  RankedTensorType type = norm.getType();
  if (!isa<Float32Type, Float64Type>(type.getElementType()) ||
      type.getRank() < 3 || type.getDimSize(1) <= 0 ||
      !llvm::equal(norm.getAxes(), llvm::seq<int64_t>(2, type.getRank())) ||
      !norm->getDiscardableAttrs().empty())
    return std::nullopt;
  GroupNorm match{norm, {}, norm, {}, type.getDimSize(1)};
  while (isStepPerGroup(getOnlyUser(match.last), match)) {
    match.last = getOnlyUser(match.last);
    match.steps.push_back(match.last);
  }

  auto adopt = [&](Value tensor) {
    RankedTensorType image = getTensorType(tensor);
    match.image = shapes.getShape(tensor);
    return image.getRank() >= 3 && image.getDimSize(1) > 1 &&
           image.getDimSize(1) % match.groups == 0 &&
           match.image[0] == shapes.getDim(norm, 0) && isImage(tensor);
  };
  auto before = norm.getInput().getDefiningOp<ReshapeOp>();
  if (adopt(norm) || (before && adopt(before.getInput())))
    return match;
  match.last = getOnlyUser(match.last);
  if (isa_and_present<ReshapeOp>(match.last) && adopt(match.last->getResult(0)))
    return match;
  return std::nullopt;
}

/// layer_norm(x in groups)  ->  (x - mean) * (1 / sqrt(variance + epsilon)),
/// with the statistics repeated for each channel.
static void split(GraphRewriter &rewriter, GroupNorm match) {
  Location loc = match.norm.getLoc();
  int64_t rank = std::ssize(match.image);
  Dim members = Dim::floorDiv(match.image[1], match.groups);

  // Each line of pixels is reduced on its own: it is one run of memory, and
  // threads can share the lines out.
  auto average = [&](Value tensor) {
    auto mean = [&](ArrayRef<int64_t> axes) {
      tensor = rewriter.emit<ReduceOp>(loc, ReduceKind::Mean, tensor, axes);
    };
    mean(rank - 1);
    if (rank > 3)
      mean(llvm::to_vector(llvm::seq<int64_t>(2, rank - 1)));
    tensor =
        rewriter.reshape(loc, tensor, {match.image[0], match.groups, members});
    mean(2);
    return tensor;
  };
  auto perChannel = [&](Value perGroup) {
    Shape shape(rank, 1);
    shape[0] = rewriter.shapes.getDim(perGroup, 0);
    shape[1] = match.image[1];
    Value repeated = rewriter.emit<BroadcastOp>(
        loc, perGroup,
        materialize(rewriter, loc, {shape[0], match.groups, members}));
    return rewriter.reshape(loc, repeated, shape);
  };
  auto scalar = [&](double value) {
    return createScalar(rewriter, loc, match.norm.getType().getElementType(),
                        value);
  };

  Value x = rewriter.reshape(loc, match.norm.getInput(), match.image);
  Value mean = perChannel(average(x));
  // Not `x - mean`, which two kernels would share by way of memory.
  Value distance = rewriter.emit<SubOp>(loc, mean, x);
  Value variance = average(rewriter.emit<MulOp>(loc, distance, distance));
  variance = rewriter.emit<AddOp>(
      loc, variance, scalar(match.norm.getEpsilon().convertToDouble()));
  Value deviation = rewriter.emit<SqrtOp>(loc, variance);
  Value factor = perChannel(rewriter.emit<DivOp>(loc, scalar(1), deviation));
  Value y =
      rewriter.emit<MulOp>(loc, rewriter.emit<SubOp>(loc, x, mean), factor);
  for (Operation *step : match.steps)
    y = rewriter.rebuild(
        step, {y, perChannel(rewriter.reshape(loc, step->getOperand(1),
                                              {1, match.groups, 1}))});
  Shape result = rewriter.shapes.getShape(match.last->getResult(0));
  (void)rewriter.replace(match.last, rewriter.reshape(loc, y, result));
}

namespace {
struct SplitImageNormsPass
    : impl::SplitImageNormsPassBase<SplitImageNormsPass> {
  void runOnOperation() override {
    GraphRewriter rewriter(getOperation());
    SmallVector<LayerNormOp> norms;
    getOperation().walk([&](LayerNormOp norm) { norms.push_back(norm); });
    for (LayerNormOp norm : norms)
      if (auto match = matchGroupNorm(norm, rewriter.shapes)) {
        rewriter.setInsertionPoint(match->last);
        split(rewriter, *match);
      }
  }
};
} // namespace

} // namespace kiln
