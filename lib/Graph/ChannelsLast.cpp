// Gives convolutions their channels innermost.
//
// Many ops around them work in either layout. A tensor is transposed once if
// its producer and its users do not all agree, so the choice that transposes
// the fewest elements is a minimum cut between the ops that must have their
// channels last and those that must stay as they are.

#include "Simplify.h"
#include "kiln/Dialect/TypicalSizes.h"
#include "kiln/Graph/Passes.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>

namespace kiln {
#define GEN_PASS_DEF_CHANNELSLASTPASS
#include "kiln/Graph/Passes.h.inc"

namespace {
/// Splits a network's nodes between a source and a sink at the least cost. Of
/// equal cuts it finds the one closest to the source.
class MinimumCut {
public:
  static constexpr size_t kSource = 0, kSink = 1;

  size_t addNode() {
    nodes.emplace_back();
    return nodes.size() - 1;
  }

  /// Charges `cost` if `from` ends with the source and `to` with the sink.
  void addEdge(size_t from, size_t to, double cost = INFINITY) {
    // Edge e ^ 1 is the reverse of edge e.
    nodes[from].edges.push_back(edges.size());
    edges.push_back({to, cost});
    nodes[to].edges.push_back(edges.size());
    edges.push_back({from, 0});
  }

  /// A search that succeeds is short, as a convolution is never far away, and
  /// one that fails settles every node that it saw.
  void solve() {
    nodes[kSource].isWithSource = true;
    for (size_t first : nodes[kSource].edges)
      while (edges[first].capacity > 0 && augment(first))
        continue;
  }

  bool isWithSource(size_t node) const { return nodes[node].isWithSource; }

private:
  struct Edge {
    size_t to;
    double capacity;
  };
  struct Node {
    SmallVector<size_t, 4> edges;
    bool isWithSource = false;
  };

  /// Sends flow along a shortest path that starts with edge `first`.
  bool augment(size_t first) {
    DenseMap<size_t, size_t> reachedBy;
    SmallVector<size_t> queue;
    auto follow = [&](size_t edge) {
      auto [to, capacity] = edges[edge];
      if (capacity > 0 && !nodes[to].isWithSource &&
          reachedBy.insert({to, edge}).second)
        queue.push_back(to);
    };
    follow(first);
    for (size_t i = 0; i < queue.size() && !reachedBy.contains(kSink); ++i)
      llvm::for_each(nodes[queue[i]].edges, follow);
    if (!reachedBy.contains(kSink)) {
      for (size_t node : queue)
        nodes[node].isWithSource = true;
      return false;
    }

    SmallVector<size_t> path;
    double flow = INFINITY;
    for (size_t node = kSink; node != kSource;
         node = edges[path.back() ^ 1].to) {
      path.push_back(reachedBy[node]);
      flow = std::min(flow, edges[path.back()].capacity);
    }
    for (size_t edge : path) {
      edges[edge].capacity -= flow;
      edges[edge ^ 1].capacity += flow;
    }
    return true;
  }

  SmallVector<Node, 0> nodes{2};
  SmallVector<Edge, 0> edges;
};
} // namespace

/// The permutation from `[N, C, spatial...]` to `[N, spatial..., C]`.
static SmallVector<int64_t> getToLast(int64_t rank) {
  SmallVector<int64_t> permutation = llvm::to_vector(llvm::seq(rank));
  std::rotate(permutation.begin() + 1, permutation.begin() + 2,
              permutation.end());
  return permutation;
}

static SmallVector<int64_t> getToFirst(int64_t rank) {
  return invertPermutationVector(getToLast(rank));
}

static int64_t getRank(Value tensor) { return getTensorType(tensor).getRank(); }

static bool mustMove(Operation *op) {
  auto conv = dyn_cast<ConvOp>(op);
  return conv && !conv.getChannelsLast();
}

static bool canMove(Operation *op) {
  if (auto gather = dyn_cast<GatherOp>(op))
    return getRank(gather.getIndices()) == 1;
  if (auto pool = dyn_cast<PoolOp>(op))
    return !pool.getChannelsLast();
  return op->hasTrait<Pointwise>() ||
         isa<PadOp, ConcatOp, SliceOp, BroadcastOp, ReduceOp, SoftmaxOp,
             LayerNormOp, RmsNormOp>(op);
}

/// The operands that follow an op's layout.
static MutableArrayRef<OpOperand> getImages(Operation *op) {
  bool isEveryOperand = op->hasTrait<Pointwise>() || isa<ConcatOp>(op);
  return op->getOpOperands().take_front(isEveryOperand ? op->getNumOperands()
                                                       : 1);
}

/// Whether the user may take this operand, as it is, in its own layout.
static bool followsUser(OpOperand &use) {
  Operation *user = use.getOwner();
  return (mustMove(user) || canMove(user)) &&
         use.getOperandNumber() < getImages(user).size() &&
         getRank(use.get()) == getRank(user->getResult(0));
}

/// The elements that it takes to transpose `tensor`, as an image of `rank`.
static double getCost(Value tensor, int64_t rank, ShapeAnalysis &shapes) {
  if (tensor.getDefiningOp<ConstantOp>())
    return 0;
  SmallVector<double> sizes(rank - getRank(tensor), 1);
  for (const Dim &size : shapes.getShape(tensor))
    sizes.push_back(static_cast<double>(getTypicalSize(size)));
  double pixels = llvm::product_of(ArrayRef(sizes).drop_front(2));
  // With one channel or one pixel, the transpose is a reshape.
  return sizes[1] == 1 || pixels == 1 ? 0 : sizes[0] * sizes[1] * pixels;
}

namespace {
/// Chooses the ops that get their channels last. The source of the cut is the
/// layout as it is, so that a tie moves an op and keeps an epilogue whole.
class LayoutPlan {
public:
  explicit LayoutPlan(func::FuncOp function) {
    function.walk([&](Operation *op) {
      if (mustMove(op) || isa<PoolOp>(op))
        getNode(op);
    });
    while (!pending.empty())
      connect(pending.pop_back_val());
    cut.solve();
  }

  bool moves(Operation *op) const {
    auto found = nodes.find(op);
    return found != nodes.end() && !cut.isWithSource(found->second);
  }

private:
  static constexpr size_t kFirst = MinimumCut::kSource,
                          kLast = MinimumCut::kSink;

  size_t getNode(Operation *op) {
    if (!op || !(mustMove(op) || canMove(op)))
      return kFirst;
    auto [entry, isNew] = nodes.try_emplace(op, kLast);
    if (isNew) {
      entry->second = mustMove(op) ? kLast : cut.addNode();
      pending.push_back(op);
    }
    return entry->second;
  }

  void connect(Operation *op) {
    int64_t rank = getRank(op->getResult(0));
    connect(op->getResult(0));
    for (OpOperand &image : getImages(op)) {
      if (followsUser(image))
        connect(image.get());
      else
        cut.addEdge(kFirst, getNode(op), getCost(image.get(), rank, shapes));
    }
  }

  /// Charges for one transpose, unless all that touch `tensor` agree.
  void connect(Value tensor) {
    if (tensor.getDefiningOp<ConstantOp>() || !connected.insert(tensor).second)
      return;
    int64_t rank = getRank(tensor);
    size_t in = cut.addNode(), out = cut.addNode();
    cut.addEdge(in, out, getCost(tensor, rank, shapes));
    auto attach = [&](size_t node) {
      if (node != kLast)
        cut.addEdge(node, in);
      if (node != kFirst)
        cut.addEdge(out, node);
    };
    // A transpose that is there already either cancels, or serves both layouts.
    // A shuffle gives either layout for the same one copy.
    if (auto transpose = tensor.getDefiningOp<TransposeOp>()) {
      if (llvm::equal(transpose.getPermutation(), getToFirst(rank)))
        attach(kLast);
    } else if (auto shuffle = matchShuffle(tensor, shapes);
               !shuffle || rank < 3 || !shuffle->hasLongRows(/*axis=*/1)) {
      attach(getNode(tensor.getDefiningOp()));
    }
    for (OpOperand &use : tensor.getUses()) {
      auto transpose = dyn_cast<TransposeOp>(use.getOwner());
      if (!transpose)
        attach(followsUser(use) ? getNode(use.getOwner()) : kFirst);
      else if (llvm::equal(transpose.getPermutation(), getToLast(rank)))
        attach(kLast);
    }
  }

  ShapeAnalysis shapes;
  MinimumCut cut;
  DenseMap<Operation *, size_t> nodes;
  DenseSet<Value> connected;
  SmallVector<Operation *> pending;
};
} // namespace

static Value transposeToLast(GraphRewriter &rewriter, Location loc,
                             Value tensor, int64_t rank) {
  if (getRank(tensor) == 0)
    return tensor;
  SmallVector<int64_t> permutation = getToLast(rank);
  tensor = rewriter.expand(loc, tensor, rank);
  if (auto inner = tensor.getDefiningOp<TransposeOp>())
    return rewriter.transpose(
        loc, inner.getInput(),
        applyPermutation(inner.getPermutation(), permutation));
  return rewriter.transpose(loc, tensor, permutation);
}

/// Rewrites the axes and the lists of `op` for operands with channels last.
static void permuteAttributes(Operation *op, int64_t rank) {
  SmallVector<int64_t> toLast = getToLast(rank), newAxis = getToFirst(rank);
  auto permute = [&](const SmallVector<OpFoldResult> &list,
                     MutableOperandRange operands) {
    auto [constants, values] =
        decomposeMixedValues(applyPermutation(list, toLast));
    operands.assign(values);
    return constants;
  };
  auto permuteSizes = [&](auto sized) {
    sized.setStaticSizes(
        permute(sized.getMixedSizes(), sized.getSizesMutable()));
  };
  llvm::TypeSwitch<Operation *>(op)
      .Case<ConvOp, PoolOp>([](auto window) { window.setChannelsLast(true); })
      .Case<ConcatOp, GatherOp, SoftmaxOp>(
          [&](auto along) { along.setAxis(newAxis[along.getAxis()]); })
      .Case<ReduceOp, LayerNormOp, RmsNormOp>([&](auto along) {
        auto axes = llvm::map_to_vector(
            along.getAxes(), [&](int64_t axis) { return newAxis[axis]; });
        llvm::sort(axes);
        along.setAxes(axes);
      })
      .Case<BroadcastOp>(permuteSizes)
      .Case([&](SliceOp slice) {
        permuteSizes(slice);
        slice.setStaticOffsets(
            permute(slice.getMixedOffsets(), slice.getOffsetsMutable()));
        slice.setStrides(applyPermutation(slice.getStrides(), toLast));
      })
      .Case([&](PadOp pad) {
        pad.setStaticLow(permute(pad.getMixedLow(), pad.getLowMutable()));
        pad.setStaticHigh(permute(pad.getMixedHigh(), pad.getHighMutable()));
      });
}

/// op(x)  ->  transpose(op'(transpose(x))), where the inner transpose cancels
/// that of a producer which has moved already.
static void moveChannelsLast(GraphRewriter &rewriter, Operation *op) {
  Location loc = op->getLoc();
  int64_t rank = getRank(op->getResult(0));
  Operation *moved = op->clone();
  for (OpOperand &image : getImages(moved))
    image.set(transposeToLast(rewriter, loc, image.get(), rank));
  permuteAttributes(moved, rank);
  Value result = rewriter.finish(rewriter.insert(moved));
  (void)rewriter.replace(op, rewriter.transpose(loc, result, getToFirst(rank)));
}

namespace {
struct ChannelsLastPass : impl::ChannelsLastPassBase<ChannelsLastPass> {
  void runOnOperation() override {
    for (func::FuncOp function : getOperation().getOps<func::FuncOp>()) {
      cleanUp(function);
      LayoutPlan plan(function);
      GraphRewriter rewriter(getOperation());
      SmallVector<Operation *> ops;
      function.walk([&](Operation *op) {
        if (plan.moves(op) || isa<TransposeOp>(op))
          ops.push_back(op);
      });
      for (Operation *op : ops) {
        rewriter.setInsertionPoint(op);
        if (auto transpose = dyn_cast<TransposeOp>(op))
          (void)composeTransposes(rewriter, transpose);
        else
          moveChannelsLast(rewriter, op);
      }
      cleanUp(function);
    }
    releaseDeadBlobs(getOperation());
  }
};
} // namespace

} // namespace kiln
