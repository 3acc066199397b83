// The passes that choose a schedule for each kernel and check it.

#include "Schedules.h"
#include "Loops/Analysis.h"
#include "Loops/Launches.h"
#include "Winograd.h"

#include "kiln/Codegen/CPU/Passes.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Program.h"

namespace kiln {
#define GEN_PASS_DEF_SELECTSCHEDULEPASS
#define GEN_PASS_DEF_VERIFYSCHEDULEPASS
#include "kiln/Codegen/CPU/Passes.h.inc"

using namespace cpu;

static LogicalResult verifyTile(ScheduleAttr schedule, Type accumulator,
                                const CpuTarget &target,
                                function_ref<InFlightDiagnostic()> refuse) {
  int64_t width = target.vectorBytes / getByteWidth(accumulator);
  int64_t rows = schedule.getTileRows(), columns = schedule.getTileColumns();
  if (columns % width != 0)
    return refuse() << "the tile's " << columns
                    << " columns are not a multiple of the " << width
                    << " lanes of a vector on " << target.name;
  if (int64_t needed = countRegisters(rows, columns / width);
      needed > target.vectorRegisters)
    return refuse() << "the tile needs " << needed << " vector registers, but "
                    << target.name << " has " << target.vectorRegisters;
  if (schedule.getTaskRows() % rows != 0)
    return refuse() << "a task's rows are not a multiple of the tile's";
  if (schedule.getTaskColumns() % columns != 0)
    return refuse() << "a task's columns are not a multiple of the tile's";
  return success();
}

LogicalResult cpu::verifySchedule(func::FuncOp kernel,
                                  ArrayRef<LaunchOp> launches,
                                  const CpuTarget &target) {
  auto refuse = [&] {
    return emitError(kernel.getLoc(), "illegal schedule: ");
  };
  auto schedule = kernel->getAttrOfType<ScheduleAttr>(ScheduleAttr::kName);
  if (!schedule)
    return refuse() << ScheduleAttr::kName << " must be a #kiln.schedule";
  KernelAnalysis analysis(kernel);
  if (schedule.getStrategy() == Strategy::Attention) {
    std::optional<Attention> attention = analysis.matchAttention();
    if (!attention)
      return refuse() << "the kernel is no attention";
    if (schedule.getDepth() == 0 ||
        schedule.getDepth() % schedule.getTileColumns())
      return refuse() << "depth, the keys in a block, must be a positive "
                         "multiple of the tile's columns";
    return verifyTile(schedule, attention->getAccumulatorType(), target,
                      refuse);
  }
  if (analysis.matchAttention())
    return refuse() << "attention needs the strategy `attention`";
  if (failed(analysis.matchMap()))
    return failure();
  if (schedule.getStrategy() == Strategy::Map) {
    if (schedule.getTileRows() != 1 ||
        schedule.getTileColumns() > target.vectorBytes)
      return refuse() << "a map's tile is one row of at most "
                      << target.vectorBytes << " lanes";
    return success();
  }
  std::optional<Contraction> contraction = analysis.matchContraction();
  if (!contraction)
    return refuse() << "the kernel is no sum of products of two operands";
  if (Winograd::get(schedule.getStrategy()) &&
      !(match3x3(*contraction) && hasConstantB(*contraction, launches) &&
        schedule.getPack()))
    return refuse() << "Winograd needs a dense 3x3 convolution of f32 with "
                       "stride 1 and constant weights, and `pack = true`";
  if (schedule.getStage() && schedule.getStrategy() == Strategy::Contraction &&
      !contraction->canStage(schedule.getUnroll()))
    return refuse() << "`stage` needs a static depth whose last loop is a "
                       "multiple of `unroll`, and no depthwise convolution";
  if (contraction->panelWidth &&
      contraction->panelWidth != schedule.getTileColumns())
    return refuse() << "the operand is packed for tiles of "
                    << contraction->panelWidth << " columns";
  return verifyTile(schedule, contraction->getAccumulatorType(), target,
                    refuse);
}

namespace {
struct SelectSchedulePass : impl::SelectSchedulePassBase<SelectSchedulePass> {
  void runOnOperation() override {
    FailureOr<CpuTarget> target = getTarget(getOperation());
    if (failed(target))
      return signalPassFailure();
    auto launches = findLaunches(getOperation());
    for (func::FuncOp kernel : getLinalgKernels(getOperation())) {
      if (kernel->hasAttr(ScheduleAttr::kName))
        continue;
      FailureOr<ScheduleAttr> schedule =
          selectSchedule(kernel, launches[kernel.getNameAttr()], *target);
      if (failed(schedule))
        signalPassFailure();
      else
        kernel->setAttr(ScheduleAttr::kName, *schedule);
    }
  }
};

struct VerifySchedulePass : impl::VerifySchedulePassBase<VerifySchedulePass> {
  void runOnOperation() override {
    FailureOr<CpuTarget> target = getTarget(getOperation());
    if (failed(target))
      return signalPassFailure();
    auto launches = findLaunches(getOperation());
    for (func::FuncOp kernel : getLinalgKernels(getOperation()))
      if (failed(
              verifySchedule(kernel, launches[kernel.getNameAttr()], *target)))
        signalPassFailure();
    markAllAnalysesPreserved();
  }
};
} // namespace

} // namespace kiln
