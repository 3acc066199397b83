// Builds and replaces ops for the graph passes, and decides which to fold.

#include "GraphRewriter.h"
#include "kiln/Composite/NarrowTypes.h"
#include "kiln/Dialect/Evaluate.h"
#include "kiln/Dialect/Program.h"
#include "kiln/Dialect/Rounding.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "llvm/ADT/SetVector.h"

namespace kiln {

/// Looking for dead weights walks the module, so it waits for this much new
/// data.
constexpr int64_t kReleaseInterval = 16 << 20;
/// No op is folded that inflates its operands beyond this many elements.
constexpr int64_t kHugeConstant = 1 << 24;
/// A long chain that collapses keeps only this many of its nodes' names.
constexpr size_t kMaxFusedLocations = 8;

Value GraphRewriter::evaluateToConstant(Operation *op) {
  if (op->hasAttr(composite::kAtRunTimeAttr))
    return {};
  if (bytesSinceRelease >= kReleaseInterval) {
    releaseDeadBlobs(module);
    bytesSinceRelease = 0;
  }
  FailureOr<ElementsAttr> value = evaluate(op);
  if (failed(value))
    return {};
  InsertionGuard guard(*this);
  setInsertionPoint(op);
  Value constant = ConstantOp::create(*this, op->getLoc(), *value);
  bytesSinceRelease +=
      countStoredElements(constant) * getByteWidth(constant.getType());
  return constant;
}

Value GraphRewriter::finish(Operation *op) {
  ShapeContext context(op->getLoc());
  Value result = op->getResult(0);
  result.setType(
      cast<ShapedOpInterface>(op).inferType(context)->getStaticType());
  Value constant = isWorthFolding(op) ? evaluateToConstant(op) : Value();
  if (!constant)
    return result;
  eraseOp(op);
  return constant;
}

Value GraphRewriter::rebuild(Operation *op, ValueRange operands) {
  Operation *copy = op->clone();
  copy->setOperands(operands);
  return finish(insert(copy));
}

Value GraphRewriter::reshape(Location loc, Value tensor, ArrayRef<Dim> shape) {
  if (llvm::equal(shapes.getShape(tensor), shape))
    return tensor;
  return emit<ReshapeOp>(loc, tensor, materialize(*this, loc, shape));
}

Value GraphRewriter::transpose(Location loc, Value tensor,
                               ArrayRef<int64_t> permutation) {
  if (isIdentityPermutation(permutation))
    return tensor;
  return emit<TransposeOp>(loc, tensor, permutation);
}

Value GraphRewriter::narrow(Location loc, Value tensor, Type type) {
  if (getElementTypeOrSelf(tensor) == type)
    return tensor;
  return makeOptional(emit<CastOp>(loc, tensor, type));
}

Value GraphRewriter::expand(Location loc, Value tensor, int64_t rank) {
  Shape shape = shapes.getShape(tensor);
  shape.insert(shape.begin(), rank - shape.size(), 1);
  return reshape(loc, tensor, shape);
}

Value GraphRewriter::fitTo(Value value, Value model) {
  RankedTensorType from = getTensorType(value), to = getTensorType(model);
  if (from == to)
    return value;
  Location loc = model.getLoc();
  SmallVector<OpFoldResult> sizes;
  for (auto [stated, size] :
       llvm::zip_equal(to.getShape(), shapes.getShape(model)))
    sizes.push_back(ShapedType::isDynamic(stated)
                        ? size.materializeValue(*this, loc)
                        : OpFoldResult(getIndexAttr(stated)));
  auto countAxes = [&](Value tensor) {
    return llvm::count_if(shapes.getShape(tensor),
                          [](const Dim &size) { return size != 1; });
  };
  if (countAxes(value) == countAxes(model))
    return emit<ReshapeOp>(loc, value, sizes);
  return emit<BroadcastOp>(loc, value, sizes);
}

void GraphRewriter::eraseWithProducers(Operation *op) {
  llvm::SmallSetVector<Operation *, 8> pending;
  pending.insert(op);
  while (!pending.empty()) {
    Operation *next = pending.pop_back_val();
    if (!next->use_empty())
      continue;
    for (Value operand : next->getOperands())
      if (isa_and_present<ShapedOpInterface, ConstantOp>(
              operand.getDefiningOp()))
        pending.insert(operand.getDefiningOp());
    eraseOp(next);
  }
}

LogicalResult GraphRewriter::replace(Operation *op, Value value) {
  replaceAllOpUsesWith(op, fitTo(value, op->getResult(0)));
  eraseWithProducers(op);
  return success();
}

static bool isSplat(Value constant) {
  auto dense = dyn_cast<DenseElementsAttr>(
      constant.getDefiningOp<ConstantOp>().getValue());
  return dense && dense.isSplat();
}

int64_t countStoredElements(Value constant) {
  return isSplat(constant) ? 1 : getTensorType(constant).getNumElements();
}

bool isTransposedWeight(Operation *op) {
  return isa<TransposeOp>(op) && isConstantTensor(op->getOperand(0)) &&
         countStoredElements(op->getOperand(0)) > kSmallConstant &&
         !op->use_empty() && llvm::all_of(op->getUses(), [&](OpOperand &use) {
           return isa<MatmulOp>(use.getOwner()) &&
                  use.getOperandNumber() == 1 &&
                  use.getOwner()->getBlock() == op->getBlock();
         });
}

bool isWorthFolding(Operation *op) {
  if (!isa<ShapedOpInterface>(op) ||
      !llvm::all_of(op->getOperands(), isConstantTensor) ||
      isTransposedWeight(op))
    return false;
  bool keepsSplats = op->hasTrait<Pointwise>() ||
                     isa<ReshapeOp, BroadcastOp, TransposeOp, SliceOp>(op);
  if (keepsSplats && llvm::all_of(op->getOperands(), isSplat))
    return true;

  // The other ops spell a splat out, if only for a moment.
  int64_t stored = 0,
          largest = getTensorType(op->getResult(0)).getNumElements();
  for (Value operand : op->getOperands()) {
    stored += countStoredElements(operand);
    if (!keepsSplats)
      largest = std::max(largest, getTensorType(operand).getNumElements());
  }
  bool repeats = isa<BroadcastOp, IotaOp, PadOp>(op);
  return largest <=
         std::max(2 * stored, repeats ? kSmallConstant : kHugeConstant);
}

bool isImplicit(BroadcastOp op, ShapeAnalysis &shapes) {
  RankedTensorType type = op.getInput().getType();
  Shape from = shapes.getShape(op.getInput()), to = shapes.getShape(op);
  return llvm::all_of(llvm::seq(type.getRank()), [&](int64_t axis) {
    return type.getDimSize(axis) == 1 ||
           from[axis] == to[axis + to.size() - from.size()];
  });
}

static SmallVector<int64_t> getNonUnitAxes(ArrayRef<Dim> shape) {
  return llvm::filter_to_vector(llvm::seq(std::ssize(shape)),
                                [&](int64_t axis) { return shape[axis] != 1; });
}

std::optional<SmallVector<AxisGroup>> groupAxes(ArrayRef<Dim> from,
                                                ArrayRef<Dim> to) {
  if (llvm::is_contained(from, 0))
    return std::nullopt;
  SmallVector<int64_t> targets = getNonUnitAxes(to);
  ArrayRef<int64_t> remaining = targets;
  SmallVector<AxisGroup> groups;
  AxisGroup open;
  Dim merged = 1;
  for (int64_t axis : getNonUnitAxes(from)) {
    open.from.push_back(axis);
    merged = merged * from[axis];
    Dim split = 1;
    for (size_t count = 0; count < remaining.size() && split != merged;
         ++count) {
      split = split * to[remaining[count]];
      open.to.push_back(remaining[count]);
    }
    if (split != merged) {
      open.to.clear();
      continue;
    }
    remaining = remaining.drop_front(open.to.size());
    groups.push_back(std::exchange(open, {}));
    merged = 1;
  }
  if (!open.from.empty() || !remaining.empty())
    return std::nullopt;
  return groups;
}

Location fuseLocations(Operation *first, Operation *second) {
  SmallVector<Location> parts;
  for (Location loc : {first->getLoc(), second->getLoc()}) {
    auto fused = dyn_cast<FusedLoc>(loc);
    llvm::append_range(parts, fused ? fused.getLocations() : ArrayRef(loc));
  }
  if (parts.size() > kMaxFusedLocations)
    parts.erase(parts.begin() + kMaxFusedLocations - 1, parts.end() - 1);
  return FusedLoc::get(first->getContext(), parts);
}

void cleanUp(func::FuncOp function) {
  SmallVector<Block *> blocks = getProgramBlocks(function);
  for (Block *block : llvm::reverse(blocks))
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*block)))
      if (isOpTriviallyDead(&op))
        op.erase();
  IRRewriter rewriter(function.getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, function);
}

} // namespace kiln
