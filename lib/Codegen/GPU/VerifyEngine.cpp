// Says whether a contraction or an attention can obey a schedule.

#include "Engine.h"

#include "Loops/Launches.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln::gpu {

using llvm::formatv;

/// The longest side of a box of TMA, and of a `wgmma`.
constexpr int64_t kMaxSide = 256;
constexpr int64_t kMaxWarps = 8;

static bool isEngineType(Type type) {
  return type.isF16() || type.isBF16() || type.isF32();
}

bool allowsTF32(Operation *op) {
  for (; op; op = op->getParentOp())
    if (op->hasAttr(kTF32Attr))
      return true;
  return false;
}

bool suitsEngine(const Contraction &c) {
  Type type = getElementTypeOrSelf(c.a.memory.buffer);
  auto isPlain = [&](const Factor &factor) {
    return getElementTypeOrSelf(factor.memory.buffer) == type &&
           llvm::all_of(factor.decode, llvm::IsaPred<arith::ExtFOp>);
  };
  return isEngineType(type) && c.getAccumulatorType().isF32() && isPlain(c.a) &&
         isPlain(c.b) && !c.isDepthwise() && !c.wholeDepth.empty() &&
         getTripCount(c.wholeDepth) != 0;
}

bool suitsEngine(AttentionOp op) {
  auto hasFeatures = [](Value operand) {
    int64_t features = getTensorType(operand).getShape().back();
    return features > 0 && features <= kMaxSide;
  };
  return isEngineType(op.getType().getElementType()) &&
         hasFeatures(op.getKey()) && hasFeatures(op.getValue()) &&
         !llvm::is_contained(getTensorType(op.getKey()).getShape(), 0);
}

static Obstacle checkInstruction(ScheduleAttr schedule, Type type,
                                 Operation *op, const GpuTarget &target) {
  Instruction instruction = schedule.getInstruction();
  if (instruction > Instruction::Wgmma)
    return "a GPU's instructions are `fma`, `mma` and `wgmma`";
  if (instruction == Instruction::Fma && !type.isF32())
    return "tiles of 16-bit floats need the instruction `mma` or `wgmma`";
  if (instruction == Instruction::Mma && type.isF32() && !allowsTF32(op))
    return "`mma` rounds f32 to TF32; allow that with --precision tf32";
  if (instruction == Instruction::Wgmma && !target.hasWgmma)
    return formatv("{0} has no `wgmma`", target.name).str();
  if (instruction == Instruction::Wgmma && type.isF32())
    return "`wgmma` needs f16 or bf16";
  if (instruction != Instruction::Wgmma && schedule.getTma())
    return "`tma` needs the instruction `wgmma`";
  return std::nullopt;
}

static bool isSide(int64_t size, int64_t least) {
  return size >= least && size <= kMaxSide && llvm::isPowerOf2_64(size);
}

static Obstacle checkTiles(ScheduleAttr schedule, Type type,
                           int64_t leastStages) {
  Granule least = getGranule(schedule.getInstruction(), getByteWidth(type));
  if (!isSide(schedule.getTileRows(), least.rows) ||
      !isSide(schedule.getTileColumns(), least.columns))
    return formatv("the tile must be powers of two from [{0}, {1}] to {2}",
                   least.rows, least.columns, kMaxSide)
        .str();
  constexpr int64_t kLeastTask = 16;
  if (!isSide(schedule.getTaskRows(),
              std::max(schedule.getTileRows(), kLeastTask)) ||
      !isSide(schedule.getTaskColumns(),
              std::max(schedule.getTileColumns(), kLeastTask)))
    return formatv("the task must be powers of two from {0} to {1}, and hold "
                   "the tile",
                   kLeastTask, kMaxSide)
        .str();
  if (schedule.getStages() < leastStages)
    return formatv("the pipeline needs at least {0} stages", leastStages).str();
  return std::nullopt;
}

static Obstacle checkResources(const Resources &needs, ScheduleAttr schedule,
                               const GpuTarget &target) {
  constexpr int64_t kMaxRegisters = 255, kAddressRegisters = 40;
  // Each quarter of a multiprocessor has its own warps and registers.
  constexpr int64_t kQuarters = 4, kQuarterRegisters = 16384;
  if (needs.warps > kMaxWarps)
    return formatv("a task takes {0} warps, but may take only {1}", needs.warps,
                   kMaxWarps)
        .str();
  if (needs.sharedBytes > target.sharedBytes)
    return formatv("a task needs {0} bytes of shared memory, but {1} has {2}",
                   needs.sharedBytes, target.name, target.sharedBytes)
        .str();
  int64_t warps = needs.warps + (schedule.getTma() ? 1 : 0);
  int64_t limit =
      std::min(kMaxRegisters, kQuarterRegisters / kWarpLanes /
                                  llvm::divideCeilSigned(warps, kQuarters));
  if (needs.registers + kAddressRegisters > limit)
    return formatv("a thread needs about {0} registers, but can have only {1}",
                   needs.registers + kAddressRegisters, limit)
        .str();
  return std::nullopt;
}

static Obstacle checkTma(const Matrix &matrix, const TileShape &tile) {
  if (matrix.getTensorMapExtents(tile))
    return std::nullopt;
  return "`tma` needs operands whose tiles are boxes, with rows that are sure "
         "to be aligned to 16 bytes";
}

static Obstacle checkGemv(ScheduleAttr schedule) {
  constexpr int64_t kMaxDepth = 4096;
  if (schedule.getInstruction() != Instruction::Fma || schedule.getTma() ||
      schedule.getTile() != schedule.getTask())
    return "with no stages, the instruction must be `fma`, the tile must be "
           "the task, and there is no `tma`";
  if (!isSide(schedule.getTaskRows(), 1) ||
      !isSide(schedule.getTaskColumns(), 1) ||
      !llvm::isPowerOf2_64(schedule.getDepth()) ||
      schedule.getDepth() > kMaxDepth)
    return formatv("the task must be powers of two up to {0}, and the depth "
                   "one up to {1}",
                   kMaxSide, kMaxDepth)
        .str();
  return std::nullopt;
}

static Obstacle checkTiled(const Contraction &c, ScheduleAttr schedule,
                           const GpuTarget &target) {
  constexpr int64_t kLeastDepth = 16;
  Type type = getElementTypeOrSelf(c.a.memory.buffer);
  bool isWgmma = schedule.getInstruction() == Instruction::Wgmma;
  if (Obstacle obstacle = checkInstruction(schedule, type, c.op, target))
    return obstacle;
  if (isWgmma && schedule.getTileColumns() != schedule.getTaskColumns())
    return "a tile of `wgmma` must have all the task's columns";
  if (!isSide(schedule.getDepth(), kLeastDepth))
    return formatv("the depth must be a power of two from {0} to {1}",
                   kLeastDepth, kMaxSide)
        .str();
  return checkTiles(schedule, type, isWgmma ? 3 : 2);
}

bool canPack(const Contraction &c, ArrayRef<LaunchOp> launches) {
  return cast<ShapedType>(c.b.memory.buffer.getType()).hasStaticShape() &&
         c.columns.size.isConstant() && getTripCount(c.batch).isConstant() &&
         getTripCount(c.wholeDepth).isConstant() && hasConstantB(c, launches);
}

Obstacle findObstacle(const Contraction &c, ScheduleAttr schedule,
                      ArrayRef<LaunchOp> launches, const GpuTarget &target) {
  if (Obstacle obstacle = isGemv(schedule) ? checkGemv(schedule)
                                           : checkTiled(c, schedule, target))
    return obstacle;
  if (schedule.getPack() && !canPack(c, launches))
    return "`pack` needs constant weights";
  const Dim &sliced = getSlicedLoop(c).size;
  if (schedule.getSlices() > 1 &&
      (c.panelWidth || !sliced.isConstant() ||
       !isMultiple(sliced, schedule.getSlices() * schedule.getDepth())))
    return "`slices` times `depth` must divide the longest loop of a static "
           "depth";
  ContractionPlan plan(c, schedule);
  if (schedule.getTma()) {
    if (Obstacle obstacle = checkTma(plan.lhs, plan.lhsTile))
      return obstacle;
    if (Obstacle obstacle = checkTma(plan.rhs, plan.rhsTile))
      return obstacle;
  }
  return checkResources(plan.getResources(), schedule, target);
}

Obstacle findObstacle(KernelAnalysis &analysis, const Attention &attention,
                      ScheduleAttr schedule, const GpuTarget &target) {
  Type type = getElementTypeOrSelf(attention.query.buffer);
  if (Obstacle obstacle =
          checkInstruction(schedule, type, attention.op, target))
    return obstacle;
  if (Obstacle obstacle = checkTiles(schedule, type, 2))
    return obstacle;
  if (schedule.getTileColumns() != schedule.getTaskColumns() ||
      schedule.getDepth() != 0 || schedule.getSlices() != 1 ||
      schedule.getPack())
    return "attention takes a tile with all the task's columns, and no "
           "`depth`, `slices` or `pack`";
  AttentionPlan plan(analysis, attention, schedule);
  if (schedule.getTma()) {
    if (Obstacle obstacle = checkTma(plan.keys, plan.keyTile))
      return obstacle;
    if (Obstacle obstacle = checkTma(plan.values, plan.valueTile))
      return obstacle;
  }
  return checkResources(plan.getResources(), schedule, target);
}

LogicalResult verifyEngineSchedule(KernelAnalysis &analysis,
                                   ScheduleAttr schedule,
                                   ArrayRef<LaunchOp> launches,
                                   const GpuTarget &target, Refusal refuse) {
  Obstacle obstacle;
  if (schedule.getStrategy() == Strategy::Attention) {
    std::optional<Attention> attention = analysis.matchAttention();
    if (!attention || !suitsEngine(attention->op))
      return refuse() << "the kernel is no attention of f32, f16 or bf16 with "
                         "a static head size of at most "
                      << kMaxSide;
    obstacle = findObstacle(analysis, *attention, schedule, target);
  } else {
    std::optional<Contraction> contraction = analysis.matchContraction();
    if (!contraction || !suitsEngine(*contraction))
      return refuse() << "the kernel is no matmul or dense convolution of f32, "
                         "f16 or bf16";
    obstacle = findObstacle(*contraction, schedule, launches, target);
  }
  return obstacle ? refuse() << *obstacle : success();
}

} // namespace kiln::gpu
