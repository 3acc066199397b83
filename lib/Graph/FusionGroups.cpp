// Decides which ops share a kernel.
//
// A kernel has at most one anchor: a contraction, a pooling or a reduction,
// whose loops the kernel runs. Around it go the pointwise ops that consume its
// result, and the producers that can be evaluated where they are read. Groups
// grow from their root towards the inputs. An op that several groups read can
// join only the first of them, as one more result, so they never form a cycle.

#include "Fusion.h"

#include "kiln/Dialect/LongSums.h"

#include "kiln/Dialect/Rounding.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln {

/// An epilogue is emitted once for each register of a tile, so a longer chain
/// costs more compile time than it saves in memory traffic.
constexpr size_t kMaxComputedOps = 32;
/// An op is emitted once for each position at which its kernel reads it, and
/// those multiply along a chain of shifts or rotations.
constexpr size_t kMaxReads = 16;
/// Each result is one more stream of stores for every row of a register tile.
constexpr size_t kMaxResults = 4;

/// Reads each operand element many times, so its operands must be in memory.
static bool rereadsOperands(Operation *op) {
  return isa<MatmulOp, ConvOp, QuantizedMatmulOp, QuantizedConvOp,
             GroupedMatmulOp, PoolOp, AttentionOp, MergeAttentionOp>(op);
}

bool isAnchor(Operation *op) {
  return rereadsOperands(op) ||
         isa<ReduceOp, SoftmaxOp, LayerNormOp, RmsNormOp>(op);
}

bool isPointwise(Operation *op) {
  return op->hasTrait<Pointwise>() || isa<BatchNormOp>(op);
}

/// Only changes how an index maps to an address, and linearly so.
static bool isStridedView(Operation *op) {
  if (auto slice = dyn_cast<SliceOp>(op))
    return slice.getOffsets().empty();
  if (auto broadcast = dyn_cast<BroadcastOp>(op))
    return broadcast.getInput().getType().hasStaticShape();
  return isa<TransposeOp>(op);
}

static bool isInit(Operation *op) {
  return isa<tensor::EmptyOp, linalg::FillOp>(op);
}

/// Costs less to repeat in each kernel that reads it than to store.
static bool isFree(Operation *op) {
  return isInit(op) ||
         isa<TransposeOp, SliceOp, BroadcastOp, IotaOp, SizesOp>(op);
}

/// A look-up of whole rows costs one index for each, so a resize or a mirrored
/// border need not store its first axis before it takes the second.
static bool gathersRows(Operation *op) {
  auto gather = dyn_cast<GatherOp>(op);
  return gather && llvm::all_of(op->getUsers(), llvm::IsaPred<GatherOp>) &&
         gather.getAxis() + 1 < gather.getInput().getType().getShape().size();
}

/// Bytes are quicker to convert again than floats are to store.
static bool dequantizesForBroadcast(Operation *op) {
  return isa<DequantizeOp>(op) &&
         llvm::all_of(op->getUsers(), llvm::IsaPred<BroadcastOp>);
}

bool isUpdatedByLaunch(OpOperand &use) {
  auto launch = dyn_cast<LaunchOp>(use.getOwner());
  return launch && launch.getUpdates() &&
         use.getOperandNumber() < launch.getNumResults();
}

static bool needsKernel(Operation *op) {
  if (isa<tensor::EmptyOp>(op) &&
      llvm::all_of(op->getUses(), isUpdatedByLaunch))
    return false;
  return isInit(op) || isa<linalg::LinalgOp>(op) ||
         (isa<ShapedOpInterface>(op) && !isa<ReshapeOp, AppendOp>(op));
}

/// Whether the user reads some element of this operand for several results.
static bool isRepeated(OpOperand &use) {
  Operation *user = use.getOwner();
  if (auto gather = dyn_cast<GatherOp>(user))
    return use.getOperandNumber() == 0 ||
           gather.getInput().getType().getRank() > 1;
  if (isa<BroadcastOp, DequantizeGroupsOp>(user))
    return true;
  if (!isPointwise(user))
    return false;
  RankedTensorType from = getTensorType(use.get());
  ArrayRef<int64_t> to = getTensorType(user->getResult(0)).getShape();
  return from.getRank() != std::ssize(to) ||
         llvm::count(from.getShape(), 1) != llvm::count(to, 1);
}

/// Whether `root` only decides where each row of its input is stored.
static bool placesRows(Operation *root) {
  if (auto transpose = dyn_cast<TransposeOp>(root)) {
    ArrayRef<int64_t> permutation = transpose.getPermutation();
    return !permutation.empty() &&
           permutation.back() == std::ssize(permutation) - 1;
  }
  return isa<PadOp>(root) && root->hasAttr(kInPlaceAttr);
}

/// Whether `op` reads each element of its input where it writes one.
static bool keepsPositions(Operation *op) {
  return isPointwise(op) || isa<SoftmaxOp, LayerNormOp, RmsNormOp>(op) ||
         (isa<PadOp>(op) && op->hasAttr(kInPlaceAttr));
}

/// Whether `use` is a table of pixels that a transpose has made channels-last.
/// Each row is looked up many times, so it pays to store it in one piece.
static bool isSampledTable(OpOperand &use) {
  auto gather = dyn_cast<GatherOp>(use.getOwner());
  auto table = use.get().getDefiningOp<TransposeOp>();
  return gather && table && use.get() == gather.getInput() &&
         gather.getAxis() == 0 && table.getType().getRank() == 2 &&
         gather.getIndices().getType().getRank() > 2;
}

/// Whether `use` is a transpose that moves the last axis, for an op that reads
/// each row along that axis several times, in vectors.
static bool isTurnedForRows(OpOperand &use) {
  auto transpose = use.get().getDefiningOp<TransposeOp>();
  if (!transpose || placesRows(transpose) || use.getOperandNumber() != 0)
    return false;
  int64_t last = transpose.getType().getRank() - 1;
  return llvm::TypeSwitch<Operation *, bool>(use.getOwner())
      .Case<ConvOp, QuantizedConvOp>([](auto conv) {
        return conv.getChannelsLast() && conv.getGroups() > 1;
      })
      .Case<LayerNormOp, RmsNormOp>(
          [&](auto norm) { return norm.getAxes() == ArrayRef(last); })
      .Default(false);
}

namespace {
/// What may stand in for an operand inside a group, from most to least.
enum class Admits : uint8_t {
  /// Any op: each element is needed once, for the root's element at its index.
  Anchor,
  /// Any op but an anchor.
  Computation,
  /// An op that is free.
  Indexing,
  StridedView,
  Init,
};

/// For each use that changes the position at which an op is read, how many
/// positions come of it. Null stands for the root's own position.
using Reads = llvm::SmallDenseMap<OpOperand *, size_t>;

struct Group {
  Reads findReads(Operation *op) const {
    Reads found;
    for (OpOperand &use : op->getUses()) {
      auto user = reads.find(use.getOwner());
      if (user == reads.end())
        continue;
      if (isPointwise(user->first))
        found.insert_range(user->second);
      else
        found[&use] = count(user->second);
    }
    return members.empty() ? Reads{{nullptr, 1}} : found;
  }

  static size_t count(const Reads &reads) {
    return llvm::sum_of(llvm::make_second_range(reads));
  }

  Operation *getRoot() const { return members.front().first; }

  /// Whether the group needs the elements of `op` at the root's positions, and
  /// at no others.
  bool isAligned(Operation *op) const {
    return llvm::all_of(op->getUses(), [&](OpOperand &use) {
      Operation *user = use.getOwner();
      return !members.contains(user) ||
             (aligned.contains(user) && keepsPositions(user) &&
              (isa<PadOp>(user) ||
               getTensorType(use.get()).getShape() ==
                   getTensorType(user->getResult(0)).getShape()));
    });
  }

  /// From the root backwards, with what each op's own place admits.
  llvm::MapVector<Operation *, Admits> members;
  DenseMap<Operation *, Reads> reads;
  DenseSet<Operation *> aligned;
  SmallVector<Value, 1> results;
  size_t computedOps = 0;
  bool hasAnchor = false;
};

class Grouper {
public:
  explicit Grouper(bool fuse) : fuse(fuse) {}

  SmallVector<FusionGroup> run(Block &block) {
    for (Operation &op : block)
      if (isPointwise(&op) &&
          llvm::any_of(op.getOpOperands(), [&](OpOperand &use) {
            Operation *producer = use.get().getDefiningOp();
            return producer && !isRepeated(use) && endsInOneChain(producer) &&
                   (isAnchor(producer) || epilogues.contains(producer));
          }))
        epilogues.insert(&op);

    for (Operation &op : llvm::reverse(block))
      if (needsKernel(&op) && !op.use_empty() && !joinUsers(&op) &&
          !joinFirstUser(&op)) {
        llvm::append_range(groups.emplace_back().results, op.getResults());
        add(&op, groups.size() - 1, Admits::Anchor);
      }

    return llvm::map_to_vector(llvm::reverse(groups), [](const Group &group) {
      return FusionGroup{llvm::to_vector(llvm::reverse(group.members.keys())),
                         group.results};
    });
  }

private:
  static bool endsInOneChain(Operation *op) {
    return llvm::all_of(op->getUsers(), isPointwise);
  }

  Admits getAdmitted(OpOperand &use, const Group &group) const {
    Operation *user = use.getOwner();
    if (!fuse || !isa<ShapedOpInterface>(user))
      return Admits::Init;
    Admits admits = Admits::Computation;
    if (rereadsOperands(user))
      admits = Admits::StridedView;
    else if (isRepeated(use))
      admits = Admits::Indexing;
    else if (isPointwise(user) || (user == group.getRoot() && placesRows(user)))
      admits = Admits::Anchor;
    return std::max(admits, group.members.lookup(user));
  }

  bool fits(Operation *op, const Group &group, Admits admits) const {
    if (isInit(op) || admits == Admits::Init || isa<linalg::LinalgOp>(op))
      return isInit(op) && admits == Admits::Init;
    if (admits == Admits::StridedView)
      return isStridedView(op);
    if (isFree(op))
      return true;
    if (op->hasAttr(kInPlaceAttr) ||
        (isa<ConcatOp>(op) && op->getNumOperands() >= kMaxConcatInputs))
      return false;
    if (isAnchor(op))
      return admits == Admits::Anchor && !group.hasAnchor;
    if (group.computedOps >= kMaxComputedOps ||
        Group::count(group.findReads(op)) > kMaxReads)
      return false;
    // An epilogue waits for a kernel that still has room for its anchor.
    // A dequantisation does not, as its input is the smaller to store.
    if (epilogues.contains(op) && !isa<DequantizeOp>(op))
      return admits == Admits::Anchor && !group.hasAnchor;
    return admits <= Admits::Computation || gathersRows(op) || isWidening(op) ||
           dequantizesForBroadcast(op);
  }

  /// Adds `op` to the groups of its users, if they all take it.
  bool joinUsers(Operation *op) {
    if (op->hasTrait<Sequential>())
      return false;
    llvm::SmallMapVector<size_t, Admits, 2> readers;
    for (OpOperand &use : op->getUses()) {
      auto owners = groupsOf.find(use.getOwner());
      if (owners == groupsOf.end() || use.getOwner()->hasTrait<Sequential>() ||
          isSampledTable(use) || isTurnedForRows(use))
        return false;
      for (size_t index : owners->second)
        readers[index] =
            std::max(readers[index], getAdmitted(use, groups[index]));
    }
    if (readers.size() > 1 && !isFree(op))
      return false;
    for (auto [index, admits] : readers)
      if (!fits(op, groups[index], admits))
        return false;
    for (auto [index, admits] : readers)
      add(op, index, admits);
    return true;
  }

  /// Adds `op` to the group that reads it first, which stores it for the other
  /// users.
  bool joinFirstUser(Operation *op) {
    if (!isPointwise(op) && !isAnchor(op) && !isa<GatherOp>(op))
      return false;
    // Groups are numbered from the end of the block.
    std::optional<size_t> first;
    for (Operation *user : op->getUsers())
      for (size_t index : groupsOf.lookup(user))
        first = std::max(first.value_or(0), index);
    if (!first)
      return false;

    Group &group = groups[*first];
    Admits admits = Admits::Anchor;
    for (OpOperand &use : op->getUses()) {
      Operation *user = op->getBlock()->findAncestorOpInBlock(*use.getOwner());
      if (group.members.contains(user))
        admits = std::max(admits, getAdmitted(use, group));
      else if (!groupsOf.contains(user) &&
               !group.getRoot()->isBeforeInBlock(user))
        return false;
    }
    if (group.results.size() >= kMaxResults || !group.isAligned(op) ||
        !fits(op, group, admits))
      return false;
    add(op, *first, admits);
    group.results.push_back(op->getResult(0));
    return true;
  }

  void add(Operation *op, size_t index, Admits admits) {
    Group &group = groups[index];
    if (group.isAligned(op))
      group.aligned.insert(op);
    group.reads.insert({op, group.findReads(op)});
    group.members.insert({op, admits});
    group.computedOps += !isFree(op);
    group.hasAnchor |= isAnchor(op);
    groupsOf[op].push_back(index);
  }

  bool fuse;
  /// Pointwise ops that are best computed on an anchor's registers.
  DenseSet<Operation *> epilogues;
  SmallVector<Group, 0> groups;
  DenseMap<Operation *, SmallVector<size_t, 1>> groupsOf;
};
} // namespace

SmallVector<FusionGroup> findFusionGroups(Block &block, bool fuse) {
  return Grouper(fuse).run(block);
}

} // namespace kiln
