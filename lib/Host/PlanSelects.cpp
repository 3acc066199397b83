// Plans an `arith.select` between the results of launches, as chooses among the
// variants of a kernel. The launches share one buffer, and each but the
// selected one gets no tasks. So does a launch that only feeds such a one.

#include "Planner.h"

namespace kiln::host {

/// The launches among which `tensor` is chosen, or none if it is anything else
/// or has another use.
static SmallVector<kiln::LaunchOp> findChoices(Value tensor, Block *block) {
  if (!tensor.hasOneUse() || tensor.getParentBlock() != block)
    return {};
  if (auto launch = tensor.getDefiningOp<kiln::LaunchOp>())
    return launch.getNumResults() == 1 && !launch.getUpdates()
               ? SmallVector<kiln::LaunchOp>{launch}
               : SmallVector<kiln::LaunchOp>();
  auto select = tensor.getDefiningOp<arith::SelectOp>();
  if (!select)
    return {};
  auto first = findChoices(select.getTrueValue(), block);
  auto second = findChoices(select.getFalseValue(), block);
  if (first.empty() || second.empty())
    return {};
  first.append(second);
  return first;
}

/// Whether `value` is there by the time of `op`, whose block can see it.
static bool isComputedBefore(Value value, Operation *op) {
  Operation *source = value.getDefiningOp();
  return !source || source->getBlock() != op->getBlock() ||
         source->isBeforeInBlock(op);
}

void Planner::runOnlyIf(kiln::LaunchOp launch, Guard guard) {
  guards[launch].push_back(guard);
  for (Value argument : launch.getArguments())
    if (auto feeder = argument.getDefiningOp<kiln::LaunchOp>();
        feeder && feeder->hasOneUse() && !feeder.getUpdates() &&
        feeder->getBlock() == launch->getBlock() &&
        isComputedBefore(guard.condition, feeder))
      runOnlyIf(feeder, guard);
}

LogicalResult Planner::findGuards() {
  // An outer select comes after those that it holds, and has the last word.
  WalkResult walk = function.walk([&](arith::SelectOp select) -> WalkResult {
    if (!isa<RankedTensorType>(select.getType()))
      return WalkResult::advance();
    Value condition = select.getCondition();
    auto taken = findChoices(select.getTrueValue(), select->getBlock());
    auto others = findChoices(select.getFalseValue(), select->getBlock());
    auto all = llvm::to_vector(llvm::concat<kiln::LaunchOp>(taken, others));
    auto fits = [&](kiln::LaunchOp launch) {
      return llvm::equal(launch.getSizes(), all.front().getSizes()) &&
             isComputedBefore(condition, launch);
    };
    if (taken.empty() || others.empty() || !condition.getType().isInteger(1) ||
        !llvm::all_of(all, fits))
      return emitError(select.getLoc(),
                       "between kernels, a select of tensors must be the only "
                       "use of launches that have the same sizes and follow "
                       "its condition");
    kiln::LaunchOp first = *llvm::min_element(
        all, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
    for (kiln::LaunchOp launch : all) {
      runOnlyIf(launch, {condition, llvm::is_contained(taken, launch)});
      if (launch != first)
        sharedResults[launch.getResult(0)] = first.getResult(0);
    }
    return WalkResult::advance();
  });
  return failure(walk.wasInterrupted());
}

Value Planner::applyGuards(kiln::LaunchOp launch, Value tasks) {
  Value none = program.getIndex(0);
  for (auto [condition, holds] : guards.lookup(launch))
    tasks = program.compute<arith::SelectOp>(launch.getLoc(), lookup(condition),
                                             holds ? tasks : none,
                                             holds ? none : tasks);
  return tasks;
}

} // namespace kiln::host
