// Doubles, halves or flips one decision of a GPU schedule at a time. The
// verifier alone says which of the results are legal.

#include "Engine.h"
#include "kiln/Backends/Common/Choice.h"
#include "kiln/Backends/GPU/Target.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Linalg/Variants.h"

#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Dialect/Program.h"

#include "mlir/Pass/PassManager.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln {
using codegen::Choice;

namespace {

class GpuSearchSpace final : public SearchSpace {
public:
  GpuSearchSpace(func::FuncOp kernel, ArrayRef<LaunchOp> launches,
                 ScheduleAttr initial, const GpuTarget &target)
      : SearchSpace(kernel, launches, initial), target(target) {}

private:
  std::string describeTarget() const override { return target.name.str(); }

  std::string describeWeights() const override {
    auto c = codegen::KernelAnalysis(getKernel()).matchContraction();
    if (!c || !gpu::suitsEngine(*c))
      return "";
    return llvm::formatv("{0} {1}", gpu::findLeastBits(*c, getLaunches()),
                         gpu::canBeSparse(*c, getLaunches()));
  }

  LogicalResult verify(ScheduleAttr) const override {
    return gpu::verifySchedule(getKernel(), getLaunches(), target);
  }

  SmallVector<ScheduleAttr> listMoves(ScheduleAttr schedule) const override;

  GpuTarget target;
};

} // namespace

SmallVector<ScheduleAttr>
GpuSearchSpace::listMoves(ScheduleAttr schedule) const {
  llvm::SetVector<ScheduleAttr> moves;
  auto move = [&](auto change) {
    auto choice = Choice::of(schedule);
    change(choice);
    ScheduleAttr moved = choice.get(schedule.getContext());
    // A variant shares its weights with the general kernel.
    if (moved && moved != schedule &&
        (!codegen::getMaxRows(getKernel()) ||
         gpu::haveSameWeights(moved, schedule)))
      moves.insert(moved);
  };
  bool isMap = schedule.getStrategy() == Strategy::Map;
  for (bool grows : {true, false}) {
    auto scale = [&](auto &...sizes) {
      ((sizes = grows ? sizes * 2 : sizes / 2), ...);
    };
    for (size_t side : {0, 1}) {
      move([&](Choice &c) { scale(c.task[side], c.tile[side]); });
      move([&](Choice &c) { scale(c.task[side]); });
      move([&](Choice &c) { scale(c.tile[side]); });
    }
    move([&](Choice &c) { scale(isMap ? c.unroll : c.depth); });
    if (isMap)
      continue;
    move([&](Choice &c) { c.stages += grows ? 1 : -1; });
    move([&](Choice &c) { scale(c.slices); });
  }
  if (!isMap) {
    move([](Choice &c) { c.tma = !c.tma; });
    move([](Choice &c) { c.pack = !c.pack; });
  }
  return llvm::to_vector(moves);
}

SearchSpaces listSearchSpaces(ModuleOp module, const GpuTarget &target) {
  // Choosing may rewrite a kernel, so it is done on a copy. Its errors are for
  // the real run of the pass to report.
  ErrorTrap trap(module.getContext());
  OwningOpRef<ModuleOp> scheduled = module.clone();
  PassManager manager(module.getContext());
  manager.enableVerifier(false);
  manager.addPass(createGpuSelectSchedulePass());
  if (failed(manager.run(*scheduled)))
    return {};

  auto launches = codegen::findLaunches(module);
  SearchSpaces spaces;
  auto copies = scheduled->lookupSymbol<ModuleOp>(kKernelsModule);
  for (func::FuncOp original : getLinalgKernels(module)) {
    auto initial = copies.lookupSymbol(original.getNameAttr())
                       ->getAttrOfType<ScheduleAttr>(ScheduleAttr::kName);
    // Attention that has to become a map is no longer the same kernel.
    if (original->hasAttr(ScheduleAttr::kName) ||
        (initial.getStrategy() == Strategy::Map &&
         !original.getOps<AttentionOp>().empty()))
      continue;
    spaces.push_back(std::make_shared<GpuSearchSpace>(
        original, launches[original.getNameAttr()], initial, target));
  }
  return spaces;
}

} // namespace kiln
