// Finds the ops that compute a tile within a loop, and repeats them before it:
//
//   for i in lower..upper:       if lower < upper:
//     use(load(Q) * scale)   ->    load(Q) * scale
//                                for i in lower..upper: ...

#include "Hoisting.h"
#include "Tiles.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"

namespace kiln::gpu {

bool collectRepeatable(Value value, function_ref<bool(Value)> isKnown,
                       llvm::SetVector<Operation *> &ops) {
  if (isKnown(value))
    return true;
  Operation *op = value.getDefiningOp();
  if (!op || !(tile::isElementwise(op) || isa<tensor::ExtractOp>(op)))
    return false;
  if (ops.contains(op))
    return true;
  auto isRepeatable = [&](Value operand) {
    return op->isAncestor(operand.getParentBlock()->getParentOp()) ||
           collectRepeatable(operand, isKnown, ops);
  };
  WalkResult walk = op->walk([&](Operation *nested) {
    Value buffer = getAccessedBuffer(nested);
    return (!buffer || isReadOnly(buffer)) &&
                   llvm::all_of(nested->getOperands(), isRepeatable)
               ? WalkResult::advance()
               : WalkResult::interrupt();
  });
  return !walk.wasInterrupted() && ops.insert(op);
}

static bool collectBefore(Value tile, Operation *op,
                          llvm::SetVector<Operation *> &ops) {
  DominanceInfo dominance;
  auto isKnown = [&](Value value) {
    return !tile::isTile(value) && dominance.properlyDominates(value, op);
  };
  return collectRepeatable(tile, isKnown, ops) &&
         llvm::none_of(ops, llvm::IsaPred<scf::ForOp>);
}

bool canRepeatBefore(Value tile, Operation *op) {
  llvm::SetVector<Operation *> ops;
  return collectBefore(tile, op, ops);
}

Value repeat(OpBuilder &b, Value tile) {
  llvm::SetVector<Operation *> ops;
  collectBefore(tile, &*b.getInsertionPoint(), ops);
  IRMapping mapping;
  for (Operation *op : ops)
    b.clone(*op, mapping);
  // The first tiles are left to the scalars that are extracted from them.
  if (llvm::any_of(ops, llvm::IsaPred<tensor::ExtractOp>))
    for (Operation *op : ops)
      if (tile::isTile(op->getResult(0)))
        b.clone(*op, mapping);
  return mapping.lookup(tile);
}

static bool collectInvariant(Value value, scf::ForOp loop,
                             llvm::SetVector<Operation *> &ops) {
  return collectRepeatable(
      value, [&](Value part) { return loop.isDefinedOutsideOfLoop(part); },
      ops);
}

bool canHoist(Value tile, Operation *op) {
  auto loop = dyn_cast<scf::ForOp>(op->getParentOp());
  llvm::SetVector<Operation *> ops;
  return loop && collectInvariant(tile, loop, ops);
}

Value hoist(ImplicitLocOpBuilder &b, Value tile) {
  // From the innermost.
  SmallVector<scf::ForOp> loops;
  for (Operation *op = b.getBlock()->getParentOp(); isa<scf::ForOp>(op);
       op = op->getParentOp()) {
    llvm::SetVector<Operation *> ops;
    auto isInvariant = [&](Value value) {
      return collectInvariant(value, cast<scf::ForOp>(op), ops);
    };
    if (!isInvariant(tile) || !llvm::all_of(loops, [&](scf::ForOp inner) {
          return isInvariant(inner.getLowerBound()) &&
                 isInvariant(inner.getUpperBound());
        }))
      break;
    loops.push_back(cast<scf::ForOp>(op));
  }
  if (loops.empty())
    return tile;

  b.setInsertionPoint(loops.back());
  IRMapping mapping;
  llvm::SetVector<Operation *> ops;
  auto compute = [&](Value value) {
    size_t done = ops.size();
    collectInvariant(value, loops.back(), ops);
    for (Operation *op : llvm::drop_begin(ops, done))
      b.clone(*op, mapping);
    return mapping.lookupOrDefault(value);
  };
  for (scf::ForOp loop : llvm::reverse(loops)) {
    Value lower = compute(loop.getLowerBound());
    Value upper = compute(loop.getUpperBound());
    Value runs =
        b.createOrFold<arith::CmpIOp>(arith::CmpIPredicate::slt, lower, upper);
    if (!matchPattern(runs, m_One()))
      b.setInsertionPointToStart(scf::IfOp::create(b, runs).thenBlock());
  }
  return compute(tile);
}

} // namespace kiln::gpu
