// Chooses the instruction of a `tile.dot` that has no schedule, and how its
// block's warps share it.

#include "Engine.h"
#include "Tiles.h"

#include "kiln/Dialect/Constants.h"

namespace kiln::gpu {

bool fitsTensorCores(tile::DotOp dot, Type type) {
  InstructionShape least =
      getInstructionShape(Instruction::Mma, getByteWidth(type));
  return dot.getType().getDimSize(0) >= least.rows &&
         dot.getType().getDimSize(1) >= least.columns &&
         tile::getShape(dot.getLhs())[1] >= least.k;
}

/// Those that the kernel asks for, or more if the sums of the products in one
/// step would not fit their registers.
static int64_t chooseWarps(func::FuncOp kernel) {
  constexpr int64_t kLargeTile = 128 * 128, kMaxSums = 160, kUsualWarps = 4,
                    kManyWarps = 8;
  DenseMap<Block *, int64_t> ofSteps;
  int64_t largest = 0, most = 0;
  kernel.walk([&](tile::DotOp dot) {
    int64_t sums = dot.getType().getNumElements();
    largest = std::max(largest, sums);
    if (!dot.getAccumulator().getDefiningOp<tile::DotOp>())
      most = std::max(most, ofSteps[dot->getBlock()] += sums);
  });
  int64_t warps = findCount(kernel, kWarpsAttr).value_or(0);
  if (!llvm::isPowerOf2_64(warps))
    return largest >= kLargeTile ? kManyWarps : kUsualWarps;
  while (warps < kManyWarps && most > warps * kMmaLanes * kMaxSums)
    warps *= 2;
  return warps;
}

/// Whether a warp is better off with whole rows: to reduce them, or to feed
/// them to another product from its registers.
static bool wantsWholeRows(func::FuncOp kernel) {
  DenseSet<Value> sums;
  WalkResult walk = kernel.walk([&](Operation *op) {
    auto isSums = [&](Value tile) { return sums.contains(tile); };
    auto dot = dyn_cast<tile::DotOp>(op);
    if (isa<tile::ReduceOp>(op) || (dot && isSums(dot.getLhs())))
      return WalkResult::interrupt();
    if (dot || llvm::any_of(op->getOperands(), isSums))
      sums.insert_range(op->getResults());
    return WalkResult::advance();
  });
  return walk.wasInterrupted();
}

DotScheduler::DotScheduler(func::FuncOp kernel, const GpuTarget &target)
    : target(target), warps(chooseWarps(kernel)),
      hasWholeRows(wantsWholeRows(kernel)),
      stages(findCount(kernel, tile::kStagesAttr)) {}

/// Halves `task` until each of `takers` has a part, or the parts are `least`.
static TileSize cutUp(TileSize task, TileSize least, int64_t takers,
                      bool hasWholeRows) {
  for (; takers > 1; takers /= 2) {
    bool isWide = task.columns > least.columns;
    if (task.rows > least.rows &&
        (hasWholeRows || !isWide || task.rows >= task.columns))
      task.rows /= 2;
    else if (isWide)
      task.columns /= 2;
  }
  return task;
}

Schedule DotScheduler::choose(tile::DotOp dot, Type type) const {
  // Groups side by side each take whole panels of the right operand.
  constexpr int64_t kPanel = 64, kMaxColumns = 256, kUsualStages = 3;
  int64_t m = dot.getType().getDimSize(0), n = dot.getType().getDimSize(1);
  int64_t k = tile::getShape(dot.getLhs())[1], bytes = getByteWidth(type);
  Schedule schedule{
      .task = {m, n},
      .blockK = k,
      .stages = stages ? std::clamp<int64_t>(*stages, 1, Schedule::kMaxStages)
                       : std::clamp<int64_t>(target.sharedBytes / 2 /
                                                 ((m + n) * k * bytes),
                                             1, kUsualStages)};

  InstructionShape least = getInstructionShape(Instruction::Wgmma, bytes);
  if (target.hasWgmma && bytes == 2 && m >= least.rows &&
      warps >= kWarpsInGroup) {
    schedule.tile = cutUp({m, n}, {least.rows, hasWholeRows ? n : kPanel},
                          warps / kWarpsInGroup, /*hasWholeRows=*/true);
    if (schedule.tile.columns <= kMaxColumns) {
      schedule.instruction = Instruction::Wgmma;
      schedule.tma = true;
      return schedule;
    }
  }
  bool isTF32 =
      type.isF32() && dot->hasAttr(kTF32Attr) && fitsTensorCores(dot, type);
  schedule.instruction =
      bytes <= 2 || isTF32 ? Instruction::Mma : Instruction::Fma;
  least = getInstructionShape(schedule.instruction, bytes);
  schedule.tile =
      cutUp({m, n}, {least.rows, least.columns}, warps, hasWholeRows);
  return schedule;
}

} // namespace kiln::gpu
