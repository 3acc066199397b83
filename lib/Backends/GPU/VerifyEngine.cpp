// Says whether a contraction or an attention can obey a schedule.

#include "Engine.h"

#include "kiln/Linalg/Launches.h"
#include "kiln/Linalg/Packing.h"

#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Rounding.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln::gpu {

using llvm::formatv;

/// The longest side of a box of TMA, and of a `wgmma`.
constexpr int64_t kMaxSide = 256;
constexpr int64_t kMaxWarps = 8, kMaxGemvK = 4096;

static bool isEngineType(Type type) {
  return type.isF16() || type.isBF16() || type.isF32();
}

bool allowsTF32(Operation *op) {
  for (; op && !op->hasAttr(kFullPrecisionAttr); op = op->getParentOp())
    if (op->hasAttr(kTF32Attr))
      return true;
  return false;
}

/// Floats by 8-bit weights, which may have a scale and a zero point.
static bool isWeightOnly(const Product &c) {
  Type rhs = getNumberType(c.b);
  Type scale = c.b.scale ? c.b.scale->getNumberType() : getNumberType(c.a);
  return isEngineType(getNumberType(c.a)) && rhs.isInteger(8) && !c.a.scale &&
         !c.a.zero && scale && isEngineType(scale) &&
         (!c.b.zero || c.b.zero->getNumberType() == rhs);
}

/// The zeros that pad two tiles of booleans would multiply to 1.
bool needsBits(const Product &c) {
  return isWeightOnly(c) || (c.a.isSign && c.b.isSign);
}

bool hasEngineTypes(const Product &c) {
  Type lhs = getNumberType(c.a), rhs = getNumberType(c.b);
  Type sums = c.getAccumulatorType();
  if (!lhs || !rhs)
    return false;
  if (sums.isF32() && isWeightOnly(c))
    return true;
  if (c.hasParameters())
    return false;
  if (lhs.isInteger() && rhs.isInteger())
    return sums.isSignlessInteger(32) && getByteWidth(lhs) == 1 &&
           getByteWidth(rhs) == 1;
  return sums.isF32() && lhs == rhs &&
         (isEngineType(lhs) || isa<Float8E4M3FNType>(lhs));
}

bool suitsEngine(const Contraction &c) {
  return hasEngineTypes(c) && !c.isDepthwise() && !c.wholeK.empty() &&
         getTripCount(c.wholeK) != 0;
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

static ErrorMessage checkInstruction(const Schedule &schedule, Type type,
                                     Operation *op, const GpuTarget &target) {
  Instruction instruction = schedule.instruction;
  if (getByteWidth(type) == 1 && instruction != Instruction::Mma)
    return "8-bit operands need the instruction `mma`";
  if (isa<Float8E4M3FNType>(type) && !target.hasFP8)
    return formatv("{0} cannot multiply 8-bit floats", target.name).str();
  if (instruction == Instruction::Fma && !type.isF32())
    return "tiles of 16-bit floats need the instruction `mma` or `wgmma`";
  if (instruction == Instruction::Mma && type.isF32() && !allowsTF32(op))
    return "`mma` rounds f32 to TF32; allow that with --precision tf32";
  if (instruction == Instruction::Wgmma && !target.hasWgmma)
    return formatv("{0} has no `wgmma`", target.name).str();
  if (instruction == Instruction::Wgmma && type.isF32())
    return "`wgmma` needs f16 or bf16";
  if (instruction != Instruction::Wgmma && schedule.tma)
    return "`tma` needs the instruction `wgmma`";
  return std::nullopt;
}

static bool isSide(int64_t size, int64_t least, int64_t most = kMaxSide) {
  return size >= least && size <= most && llvm::isPowerOf2_64(size);
}

static ErrorMessage checkTiles(const Schedule &schedule, Type type,
                               int64_t leastStages) {
  InstructionShape least =
      getInstructionShape(schedule.instruction, getByteWidth(type));
  if (!isSide(schedule.tile.rows, least.rows) ||
      !isSide(schedule.tile.columns, least.columns))
    return formatv("the tile must be powers of two from [{0}, {1}] to {2}",
                   least.rows, least.columns, kMaxSide)
        .str();
  constexpr int64_t kLeastTask = 16;
  if (!isSide(schedule.task.rows, std::max(schedule.tile.rows, kLeastTask)) ||
      !isSide(schedule.task.columns,
              std::max(schedule.tile.columns, kLeastTask)))
    return formatv("the task must be powers of two from {0} to {1}, and hold "
                   "the tile",
                   kLeastTask, kMaxSide)
        .str();
  if (schedule.stages < leastStages)
    return formatv("the pipeline needs at least {0} stages", leastStages).str();
  return std::nullopt;
}

static ErrorMessage checkResources(const Resources &needs,
                                   const Schedule &schedule,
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
  int64_t warps = needs.warps + (schedule.tma ? 1 : 0);
  int64_t limit =
      std::min(kMaxRegisters, kQuarterRegisters / target.warpLanes /
                                  llvm::divideCeilSigned(warps, kQuarters));
  if (needs.registers + kAddressRegisters > limit)
    return formatv("a thread needs about {0} registers, but can have only {1}",
                   needs.registers + kAddressRegisters, limit)
        .str();
  return std::nullopt;
}

static ErrorMessage checkTma(const Matrix &matrix, const MatrixShape &tile) {
  if (matrix.getTensorMapAxes(tile))
    return std::nullopt;
  return "`tma` needs operands whose tiles are boxes, with rows that are sure "
         "to be aligned to 16 bytes and not to overlap";
}

static ErrorMessage checkGemv(const Contraction &c, const Schedule &schedule) {
  if (!isEngineType(getNumberType(c.a)))
    return "8-bit operands need the strategy `contraction`, with the "
           "instruction `mma`";
  if (!isSide(schedule.task.rows, 1) || !isSide(schedule.task.columns, 1) ||
      !llvm::isPowerOf2_64(schedule.blockK) || schedule.blockK > kMaxGemvK)
    return formatv("the task must be powers of two up to {0}, and the depth "
                   "one up to {1}",
                   kMaxSide, kMaxGemvK)
        .str();
  return std::nullopt;
}

static ErrorMessage checkTiled(const Contraction &c, const Schedule &schedule,
                               const GpuTarget &target) {
  Type type = getNumberType(c.a);
  int64_t leastK = getByteWidth(type) == 1 ? 32 : 16;
  bool isWgmma = schedule.instruction == Instruction::Wgmma;
  if (ErrorMessage error = checkInstruction(schedule, type, c.op, target))
    return error;
  if (isWgmma && schedule.tile.columns != schedule.task.columns)
    return "a tile of `wgmma` must have all the task's columns";
  if (!isSide(schedule.blockK, leastK))
    return formatv("the depth must be a power of two from {0} to {1}", leastK,
                   kMaxSide)
        .str();
  return checkTiles(schedule, type, isWgmma ? 3 : 2);
}

bool canPack(const Contraction &c, ArrayRef<LaunchOp> launches) {
  return cast<ShapedType>(c.b.memory.buffer.getType()).hasStaticShape() &&
         c.columns.size.isConstant() && getTripCount(c.batch).isConstant() &&
         getTripCount(c.wholeK).isConstant() && hasConstantB(c, launches);
}

static bool canEncode(const Contraction &c, ArrayRef<LaunchOp> launches) {
  return canPack(c, launches) && !c.panelWidth;
}

int64_t findLeastBits(const Contraction &c, ArrayRef<LaunchOp> launches) {
  constexpr int64_t kLeastBits = 2;
  if (getByteWidth(getNumberType(c.b)) != 1 || !canEncode(c, launches))
    return 0;
  if (!getNumberType(c.b).isInteger())
    return 8;
  int64_t bits = countWeightBits(c, launches);
  return bits == 0 ? 0 : std::max(bits, kLeastBits);
}

bool canBeSparse(const Contraction &c, ArrayRef<LaunchOp> launches) {
  return getByteWidth(getNumberType(c.b)) == 2 && canEncode(c, launches) &&
         isTwoOfFour(c, launches);
}

static ErrorMessage checkEncoding(const Contraction &c,
                                  const Schedule &schedule,
                                  ArrayRef<LaunchOp> launches) {
  Instruction instruction = schedule.instruction;
  int64_t bits = schedule.bits, k = schedule.blockK;
  bool isSparse = schedule.sparse != 0;
  if (bits == 0 && needsBits(c))
    return "these weights must be constants, with `bits` to say how to store "
           "them";
  if (!isEncoded(schedule))
    return std::nullopt;
  if (!canEncode(c, launches) || schedule.pack ||
      instruction == Instruction::Wgmma)
    return "`bits` and `sparse` need constant weights, and go with neither "
           "`pack` nor `wgmma`";
  if (isSparse && (schedule.sparse != kSparseGroup || bits != 0 ||
                   instruction != Instruction::Mma))
    return "`sparse` must be 4, with the instruction `mma` and no `bits`";
  if (!isSparse && !llvm::is_contained({2, 4, 8}, bits))
    return "`bits` must be 2, 4 or 8";
  if (int64_t least = getLeastK(instruction, bits, isSparse); k < least)
    return formatv("these weights need a depth of at least {0}", least).str();
  int64_t step =
      getInstructionShape(instruction, getByteWidth(getNumberType(c.a))).k;
  if (instruction == Instruction::Mma && getUniformK(c, k) < step)
    return formatv("`mma` needs groups that are a multiple of {0}", step).str();
  return std::nullopt;
}

static ErrorMessage checkWeights(const Contraction &c, const Schedule &schedule,
                                 ArrayRef<LaunchOp> launches) {
  if (schedule.sparse != 0 && !canBeSparse(c, launches))
    return "`sparse` needs weights of f16 or bf16 with two zeros in every four "
           "along the depth";
  if (schedule.bits == 0)
    return std::nullopt;
  int64_t least = findLeastBits(c, launches);
  if (least == 0)
    return "`bits` needs constant weights of 8 bits, with constant scales";
  if (schedule.bits < least)
    return formatv("the weights need {0} bits", least).str();
  return std::nullopt;
}

ErrorMessage checkLegality(const Contraction &c, const Schedule &schedule,
                           ArrayRef<LaunchOp> launches,
                           const GpuTarget &target) {
  if (ErrorMessage error = schedule.isGemv() ? checkGemv(c, schedule)
                                             : checkTiled(c, schedule, target))
    return error;
  if (schedule.pack && !canPack(c, launches))
    return "`pack` needs constant weights";
  if (ErrorMessage error = checkEncoding(c, schedule, launches))
    return error;
  if (schedule.splitK > 1 && !canSplitK(c, schedule.splitK, schedule.blockK))
    return "`slices` times `depth` must divide the longest loop of a static "
           "depth";
  ContractionPlan plan(c, schedule);
  if (schedule.tma) {
    if (ErrorMessage error = checkTma(plan.lhs, plan.lhsTile))
      return error;
    if (ErrorMessage error = checkTma(plan.rhs, plan.rhsTile))
      return error;
  }
  return checkResources(plan.getResources(), schedule, target);
}

ErrorMessage checkLegality(KernelAnalysis &analysis, const Attention &attention,
                           const Schedule &schedule, const GpuTarget &target) {
  Type type = getElementTypeOrSelf(attention.query.buffer);
  if (ErrorMessage error =
          checkInstruction(schedule, type, attention.op, target))
    return error;
  if (ErrorMessage error = checkTiles(schedule, type, 2))
    return error;
  if (schedule.tile.columns != schedule.task.columns)
    return "attention takes a tile with all the task's columns";
  AttentionPlan plan(analysis, attention, schedule);
  if (schedule.tma) {
    if (ErrorMessage error = checkTma(plan.keys, plan.keyTile))
      return error;
    if (ErrorMessage error = checkTma(plan.values, plan.valueTile))
      return error;
  }
  return checkResources(plan.getResources(), schedule, target);
}

ErrorMessage checkLegality(tile::DotOp dot, Type type,
                           const std::optional<Schedule> &schedule,
                           const GpuTarget &target) {
  constexpr int64_t kLeastSide = 16;
  int64_t m = dot.getType().getDimSize(0), n = dot.getType().getDimSize(1);
  int64_t k = tile::getShape(dot.getLhs())[1], bytes = getByteWidth(type);
  if (!schedule) {
    if (!llvm::all_of(ArrayRef({m, n, k}), llvm::isPowerOf2_64))
      return "the M, N and K of a tile.dot must be powers of two";
    return std::nullopt;
  }
  if (schedule->isGemv()) {
    if (!isEngineType(type) || !isSide(m, 1) || !isSide(n, 1) ||
        !isSide(k, 1, kMaxGemvK))
      return "a `gemv` multiplies small tiles of f32, f16 or bf16";
    return std::nullopt;
  }
  int64_t leastK = bytes == 1 ? 2 * kLeastSide : kLeastSide;
  if (!isSide(m, kLeastSide) || !isSide(n, kLeastSide) || !isSide(k, leastK))
    return formatv("the M, N and K of this tile.dot must be powers of two from "
                   "{0}, {0} and {1} to {2}",
                   kLeastSide, leastK, kMaxSide)
        .str();
  if (schedule->strategy == Strategy::Map)
    return "a tile.dot cannot be a `map`";
  if (ErrorMessage error = checkInstruction(*schedule, type, dot, target))
    return error;
  Instruction instruction = schedule->instruction;
  InstructionShape least = getInstructionShape(instruction, bytes);
  int64_t rows = schedule->tile.rows;
  int64_t columns =
      schedule->strategy == Strategy::Attention ? n : schedule->tile.columns;
  bool isWgmma = instruction == Instruction::Wgmma;
  if (!isSide(rows, least.rows, m) ||
      !isSide(columns, isWgmma ? n : least.columns, n) ||
      m / rows * n / columns * (isWgmma ? kWarpsInGroup : 1) > kMaxWarps)
    return formatv("the schedule's tile must cut this tile.dot into whole "
                   "instructions for at most {0} warps",
                   kMaxWarps)
        .str();
  return std::nullopt;
}

LogicalResult verifyEngineSchedule(KernelAnalysis &analysis,
                                   const Schedule &schedule,
                                   ArrayRef<LaunchOp> launches,
                                   const GpuTarget &target) {
  auto refuse = [&] { return refuseSchedule(analysis.kernel); };
  ErrorMessage error;
  if (schedule.strategy == Strategy::Attention) {
    std::optional<Attention> attention = analysis.matchAttention();
    if (!attention || !suitsEngine(attention->op))
      return refuse() << "the kernel is no attention of f32, f16 or bf16 with "
                         "a static head size of at most "
                      << kMaxSide;
    error = checkLegality(analysis, *attention, schedule, target);
  } else {
    std::optional<Contraction> contraction = analysis.matchContraction();
    if (!contraction || !suitsEngine(*contraction))
      return refuse() << "the kernel is no matmul or dense convolution of f32, "
                         "f16, bf16 or 8-bit numbers";
    error = checkLegality(*contraction, schedule, launches, target);
    if (!error)
      error = checkWeights(*contraction, schedule, launches);
  }
  return error ? refuse() << *error : success();
}

} // namespace kiln::gpu
