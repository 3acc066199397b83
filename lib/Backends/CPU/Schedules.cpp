// The passes that choose a schedule for each kernel and check it.

#include "Schedules.h"
#include "AmxTile.h"
#include "CostModel.h"
#include "Encoding.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Linalg/Packing.h"
#include "kiln/Tile/Winograd.h"

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace kiln {
#define GEN_PASS_DEF_ADDVARIANTSPASS
#define GEN_PASS_DEF_SELECTSCHEDULEPASS
#define GEN_PASS_DEF_SEPARATESPARSEPASS
#define GEN_PASS_DEF_VERIFYSCHEDULEPASS
#include "kiln/Backends/CPU/Passes.h.inc"

using namespace cpu;

std::optional<Winograd> cpu::getWinograd(const Schedule &schedule) {
  if (schedule.strategy != Strategy::Winograd2 &&
      schedule.strategy != Strategy::Winograd4)
    return std::nullopt;
  return Winograd::get(schedule.strategy == Strategy::Winograd2 ? 2 : 4,
                       schedule.instruction == Instruction::Dot2);
}

static LogicalResult verifyTile(const Schedule &schedule, Type accumulator,
                                const CpuTarget &target,
                                function_ref<InFlightDiagnostic()> refuse,
                                const Encoding *encoding = nullptr) {
  int64_t width = target.vectorBytes / getByteWidth(accumulator);
  int64_t rows = schedule.tile.rows, columns = schedule.tile.columns;
  if (columns % width != 0)
    return refuse() << "the tile's " << columns
                    << " columns are not a multiple of the " << width
                    << " lanes of a vector on " << target.name;
  if (isAmx(schedule.instruction)) {
    if (rows % AmxTile::kSide != 0 ||
        AmxTile{rows, columns / width}.countRegisters() > AmxTile::kRegisters)
      return refuse() << "the tile of `amx` must be [16, 16], [16, 32], "
                         "[16, 48], [32, 16], [32, 32] or [48, 16]";
  } else if (int64_t needed =
                 encoding ? encoding->countRegisters(rows, columns / width)
                          : countRegisters(rows, columns / width);
             needed > target.vectorRegisters)
    return refuse() << "the tile needs " << needed << " vector registers, but "
                    << target.name << " has " << target.vectorRegisters;
  if (schedule.task.rows % rows != 0)
    return refuse() << "a task's rows are not a multiple of the tile's";
  if (schedule.task.columns % columns != 0)
    return refuse() << "a task's columns are not a multiple of the tile's";
  return success();
}

static LogicalResult verifyEncoding(const Schedule &schedule,
                                    const Contraction &c,
                                    ArrayRef<LaunchOp> launches,
                                    const CpuTarget &target,
                                    function_ref<InFlightDiagnostic()> refuse) {
  llvm::Expected<Encoding> encoding = Encoding::get(c, schedule, target);
  if (!encoding)
    return refuse() << llvm::toString(encoding.takeError());
  int64_t bits = countEncodedBits(c, launches);
  if (bits == 0 || !schedule.pack)
    return refuse() << "encoded weights and their scales must be constants, "
                       "with `pack = true`";
  if (bits > encoding->bits)
    return refuse() << "the weights need " << bits << " bits";
  return verifyTile(schedule, c.getAccumulatorType(), target, refuse,
                    &*encoding);
}

/// For operands that are not encoded, and are `bf16` or not.
static LogicalResult verifyPairs(const Schedule &schedule, bool areBf16,
                                 const CpuTarget &target,
                                 function_ref<InFlightDiagnostic()> refuse) {
  if (!takesBf16(schedule.instruction))
    return success();
  if (llvm::Error error = checkSupport(schedule.instruction, target))
    return refuse() << llvm::toString(std::move(error));
  if (!areBf16)
    return refuse() << "`bfdot` and `amx_bf16` need two operands of bf16";
  return success();
}

static LogicalResult verifyWinograd(const Schedule &schedule,
                                    const Contraction &c,
                                    ArrayRef<LaunchOp> launches,
                                    function_ref<InFlightDiagnostic()> refuse) {
  if (!match3x3(c) || !hasConstantB(c, launches) || !schedule.pack)
    return refuse() << "Winograd needs a dense 3x3 convolution of f32 or 8-bit "
                       "integers with stride 1 and constant weights, and "
                       "`pack = true`";
  bool isInteger = c.getAccumulatorType().isInteger();
  if (schedule.instruction !=
      (isInteger ? Instruction::Dot2 : Instruction::Fma))
    return refuse()
           << "Winograd needs `dot2` for integers and `fma` for floats";
  if (isInteger && !getWinograd(schedule)->isExact(c, launches))
    return refuse() << "these weights could overflow Winograd's sums";
  return success();
}

static LogicalResult verifyStrassen(const Schedule &schedule,
                                    const Contraction &c,
                                    ArrayRef<LaunchOp> launches,
                                    function_ref<InFlightDiagnostic()> refuse) {
  if (!Strassen::suits(c, schedule.unroll) || !hasConstantB(c, launches) ||
      !schedule.pack)
    return refuse() << "Strassen needs one product of f32 with constant "
                       "weights, a K up to 32768 that is a multiple of twice "
                       "`unroll`, and `pack = true`";
  if (schedule.task.rows % 2 != 0 ||
      schedule.task.columns % (2 * schedule.tile.columns) != 0)
    return refuse() << "a task of Strassen's has an even number of rows, and "
                       "of panels";
  return success();
}

LogicalResult cpu::verifySchedule(func::FuncOp kernel,
                                  ArrayRef<LaunchOp> launches,
                                  const CpuTarget &target) {
  auto refuse = [&] { return refuseSchedule(kernel); };
  FailureOr<Schedule> given = Schedule::read(kernel);
  if (failed(given))
    return failure();
  const Schedule &schedule = *given;
  KernelAnalysis analysis(kernel);
  if (schedule.strategy == Strategy::Attention) {
    std::optional<Attention> attention = analysis.matchAttention();
    if (!attention)
      return refuse() << "the kernel is no attention";
    if (schedule.blockK == 0 || schedule.blockK % schedule.tile.columns)
      return refuse() << "depth, the keys in a block, must be a positive "
                         "multiple of the tile's columns";
    if (failed(verifyPairs(
            schedule, getElementTypeOrSelf(attention->op.getType()).isBF16(),
            target, refuse)))
      return failure();
    return verifyTile(schedule, attention->getAccumulatorType(), target,
                      refuse);
  }
  if (analysis.matchAttention())
    return refuse() << "attention needs the strategy `attention`";
  FailureOr<MapNest> nest = analysis.matchMap();
  if (failed(nest))
    return failure();
  if (schedule.strategy == Strategy::Map) {
    if (schedule.tile.columns > target.vectorBytes)
      return refuse() << "a map's tile has at most " << target.vectorBytes
                      << " lanes";
    if (schedule.tile.rows != 1 &&
        (!turnsSquares(*nest) || schedule.blockK != 0))
      return refuse() << "a map's tile is one row, unless the map transposes, "
                         "with no reduction and no strips";
    return success();
  }
  std::optional<Contraction> contraction = analysis.matchContraction();
  if (!contraction)
    return refuse() << "the kernel is no sum of products of two operands";
  if (isEncoded(schedule))
    return verifyEncoding(schedule, *contraction, launches, target, refuse);
  if (!contraction->hasPlainFactors())
    return refuse() << "scales and signs need `bits`, and for integers the "
                       "instruction `dot2`, `dot4` or `popcount`";
  if (failed(
          verifyPairs(schedule, multipliesBf16(*contraction), target, refuse)))
    return failure();
  if (getWinograd(schedule) &&
      failed(verifyWinograd(schedule, *contraction, launches, refuse)))
    return failure();
  if (schedule.strategy == Strategy::Strassen &&
      failed(verifyStrassen(schedule, *contraction, launches, refuse)))
    return failure();
  if (schedule.stage && schedule.strategy == Strategy::Contraction &&
      !contraction->canStage(schedule.unroll))
    return refuse() << "`stage` needs a static depth whose last loop is a "
                       "multiple of `unroll`, and no depthwise convolution";
  if (contraction->panelWidth &&
      contraction->panelWidth != schedule.tile.columns)
    return refuse() << "the operand is packed for tiles of "
                    << contraction->panelWidth << " columns";
  return verifyTile(schedule, contraction->getAccumulatorType(), target,
                    refuse);
}

namespace {
struct SeparateSparsePass : impl::SeparateSparsePassBase<SeparateSparsePass> {
  void runOnOperation() override {
    separateSparse(getOperation(), looksSparse);
  }
};

struct AddVariantsPass : impl::AddVariantsPassBase<AddVariantsPass> {
  void runOnOperation() override {
    FailureOr<CpuTarget> target = getCpuTarget(getOperation());
    if (failed(target))
      return signalPassFailure();
    cpu::addVariants(getOperation(), *target);
  }
};

struct SelectSchedulePass : impl::SelectSchedulePassBase<SelectSchedulePass> {
  void runOnOperation() override {
    auto select = [](func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                     const CpuTarget &target) -> LogicalResult {
      // A given schedule that cannot be read is for the verifier to report.
      if (Attribute given = kernel->getAttr(ScheduleAttr::kName)) {
        if (std::optional<Schedule> schedule = Schedule::find(given))
          schedule->attachTo(kernel);
        return success();
      }
      FailureOr<Schedule> schedule = selectSchedule(kernel, launches, target);
      if (succeeded(schedule))
        schedule->attachTo(kernel);
      return schedule;
    };
    if (failed(forEachKernel(getOperation(), getCpuTarget(getOperation()),
                             select)))
      signalPassFailure();
  }
};

struct VerifySchedulePass : impl::VerifySchedulePassBase<VerifySchedulePass> {
  void runOnOperation() override {
    if (failed(forEachKernel(getOperation(), getCpuTarget(getOperation()),
                             verifySchedule)))
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};
} // namespace

} // namespace kiln
