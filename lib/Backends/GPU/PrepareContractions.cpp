// Obeys the parts of a contraction's schedule that change what is launched:
// `slices`, `pack`, `bits` and `sparse`.

#include "Engine.h"
#include "kiln/Linalg/FirstKernels.h"

#include "kiln/Backends/Common/Choice.h"
#include "kiln/Linalg/Launches.h"
#include "kiln/Linalg/Packing.h"

#include "kiln/Backends/GPU/Passes.h"
#include "kiln/Dialect/Program.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln {
#define GEN_PASS_DEF_GPUPREPARECONTRACTIONSPASS
#include "kiln/Backends/GPU/Passes.h.inc"

using namespace kiln::gpu;

/// The shape of the partial sums: the slices, then the contraction's own.
static Shape getPartialShape(KernelAnalysis &analysis, const Contraction &c,
                             int64_t slices) {
  Shape shape = analysis.getShape(c.op->getResult(0));
  shape.insert(shape.begin(), slices);
  return shape;
}

/// Has `kernel` return the sums of each slice in place of its result. The
/// slices are one more batch loop, so the engine need not know of them.
static void returnPartialSums(func::FuncOp kernel) {
  ScheduleAttr schedule = getSchedule(kernel);
  KernelAnalysis analysis(kernel);
  Contraction c = *analysis.matchContraction();
  linalg::GenericOp op = c.op;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  const Loop &sliced = getSlicedLoop(c);
  int64_t length = sliced.size.getStaticSize() / schedule.getSlices();

  unsigned count = op.getNumLoops() + 1;
  Indices loops = getLoopIndices(b.getContext(), count);
  AffineExpr slice = loops.pop_back_val(), within = loops[sliced.position];
  loops[sliced.position] = slice * length + within;
  auto indices =
      llvm::map_to_vector(op.getIndexingMapsArray(),
                          [&](AffineMap map) { return apply(map, loops); });
  indices.back().insert(indices.back().begin(), slice);
  indices.insert(std::prev(indices.end()), {within});
  auto maps = llvm::map_to_vector(indices, [&](ArrayRef<AffineExpr> results) {
    return AffineMap::get(count, 0, results, b.getContext());
  });

  Type type = c.getAccumulatorType();
  Values inputs = op.getDpsInputs();
  // Never read: it only bounds the loop within a slice.
  inputs.push_back(tensor::EmptyOp::create(b, ArrayRef(length), type));
  Value empty = tensor::EmptyOp::create(
      b,
      materialize(b, b.getLoc(),
                  getPartialShape(analysis, c, schedule.getSlices())),
      type);
  Value zero = arith::ConstantOp::create(b, b.getZeroAttr(type));
  Value zeros = linalg::FillOp::create(b, zero, empty).getResult(0);
  SmallVector<utils::IteratorType> iterators = op.getIteratorTypesArray();
  iterators.push_back(utils::IteratorType::parallel);
  auto partial = linalg::GenericOp::create(b, zeros.getType(), inputs, zeros,
                                           maps, iterators);
  IRMapping mapping;
  op.getRegion().cloneInto(&partial.getRegion(), mapping);
  partial.getBody()->insertArgument(op.getNumDpsInputs(), type, b.getLoc());

  kernel.front().getTerminator()->setOperands(partial.getResults());
  kernel.setType(b.getFunctionType(kernel.getArgumentTypes(), zeros.getType()));
  Choice whole = Choice::of(schedule);
  whole.slices = 1;
  kernel->setAttr(ScheduleAttr::kName, whole.get(b.getContext()));
  eraseDeadOps(kernel);
}

/// Replaces `op` by the sum of `partial` over its first dimension.
static void addUpSlices(linalg::GenericOp op, Value partial) {
  ImplicitLocOpBuilder b(op.getLoc(), op);
  int64_t rank = getTensorType(partial).getRank();
  AffineMap all = b.getMultiDimIdentityMap(rank);
  SmallVector<utils::IteratorType> iterators(rank,
                                             utils::IteratorType::parallel);
  iterators.front() = utils::IteratorType::reduction;
  auto total = linalg::GenericOp::create(
      b, op.getResultTypes(), partial, op.getDpsInits(),
      {all, all.dropResult(0)}, iterators,
      [](OpBuilder &nested, Location loc, ValueRange terms) {
        Value sum =
            isa<FloatType>(terms[0].getType())
                ? Value(arith::AddFOp::create(nested, loc, terms[1], terms[0]))
                : arith::AddIOp::create(nested, loc, terms[1], terms[0]);
        linalg::YieldOp::create(nested, loc, sum);
      });
  op.replaceAllUsesWith(total);
  op.erase();
}

/// epilogue(sum(a * b))  ->  epilogue(sum over slices of partial), with a new
/// kernel for `partial`, which is returned. No atomics are involved, so the
/// order of the additions is the same in every run.
static func::FuncOp split(func::FuncOp kernel, SmallVector<LaunchOp> &launches,
                          const GpuTarget &target) {
  func::FuncOp first = cloneKernel(kernel, "slices_");
  returnPartialSums(first);

  KernelAnalysis analysis(kernel);
  Contraction c = *analysis.matchContraction();
  Shape shape = getPartialShape(analysis, c, getSchedule(kernel).getSlices());
  for (LaunchOp &launch : launches)
    launch = launchFirst(first, shape, launch);
  addUpSlices(c.op, appendArgument(kernel, first.getResultTypes().front()));
  eraseDeadOps(kernel);
  KernelAnalysis rest(kernel);
  kernel->setAttr(ScheduleAttr::kName,
                  selectMapSchedule(rest, *rest.matchMap(), target));
  return first;
}

/// Each block's tiles of B become one run of memory.
static void pack(func::FuncOp kernel, ArrayRef<LaunchOp> launches) {
  Contraction c = *KernelAnalysis(kernel).matchContraction();
  if (c.panelWidth)
    return;
  Packing packing(c, getSchedule(kernel).getTaskColumns());
  for (LaunchOp launch : launches)
    packing.passConstant(launch);
  packing.readIn(kernel);
}

static LogicalResult prepare(func::FuncOp kernel,
                             SmallVector<LaunchOp> launches,
                             const GpuTarget &target) {
  ScheduleAttr schedule = getSchedule(kernel);
  if (!schedule || schedule.getStrategy() != Strategy::Contraction)
    return success();
  if (failed(verifySchedule(kernel, launches, target)))
    return failure();
  if (schedule.getSlices() > 1)
    kernel = split(kernel, launches, target);
  if (schedule.getPack())
    pack(kernel, launches);
  schedule = getSchedule(kernel);
  if (isEncoded(schedule) && !findWords(kernel, schedule))
    encodeWeights(kernel, schedule, launches);
  return success();
}

namespace {
struct GpuPrepareContractionsPass
    : impl::GpuPrepareContractionsPassBase<GpuPrepareContractionsPass> {
  void runOnOperation() override {
    if (failed(forEachKernel(getOperation(), getGpuTarget(getOperation()),
                             prepare)))
      signalPassFailure();
  }
};
} // namespace

} // namespace kiln
