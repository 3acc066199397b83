// Decides whether Strassen's algorithm pays, and sizes its tasks.

#include "CostModel.h"

#include "kiln/Dialect/Constants.h"

namespace kiln::cpu {

static int64_t countWeightBytes(Operation *model) {
  int64_t bytes = 0;
  model->walk([&](ConstantOp op) {
    bytes += op.getValue().getNumElements() * getByteWidth(op.getType());
  });
  return bytes;
}

std::optional<Schedule> chooseStrassen(const Contraction &c,
                                       const Schedule &direct,
                                       ArrayRef<LaunchOp> launches,
                                       const CpuTarget &target) {
  // The weights take twice the memory, which a large model may not have.
  constexpr int64_t kLargeModel = 512 << 20;
  constexpr int64_t kRun = 8, kLongestStep = 1024;
  int64_t fewestRows = 2 * target.vectorBytes;
  int64_t shortestSide = 12 * target.vectorBytes;
  auto [height, panel] = direct.tile;
  if (launches.empty() || !Strassen::suits(c, kRun) ||
      getLeast(getTripCount(c.rows)) < fewestRows ||
      std::min(c.k[0].size.getStaticSize(), c.columns.size.getStaticSize()) <
          shortestSide ||
      !isMultiple(Dim::ceilDiv(c.columns.size, panel), 2) ||
      countWeightBytes(launches[0]->getParentOfType<ModuleOp>()) > kLargeModel)
    return {};
  Schedule choice{.strategy = Strategy::Strassen, .tile = direct.tile};
  // Each half of a task's rows must hide the stream of the weights.
  constexpr int64_t kTaskRows = 64;
  choice.task.rows =
      2 * height *
      cutRowsForThreads(
          ceilDiv(std::max(direct.task.rows, kTaskRows), 2 * height),
          getTripCount(c.rows), 2 * height,
          ceilDiv(c.columns.size.getStaticSize(), 2 * panel),
          ceilDiv(kTaskRows, 2 * height));
  choice.task.columns = 2 * panel;
  choice.blockK = c.k[0].size.isAtMost(kLongestStep) ? 0 : kLongestStep;
  choice.unroll = kRun;
  choice.pack = choice.prefetch = true;
  Strassen strassen = *getStrassen(c, choice);
  if (llvm::none_of(launches,
                    std::bind_front(&Strassen::hasEvenWeights, &strassen)))
    return {};
  return choice;
}

} // namespace kiln::cpu
