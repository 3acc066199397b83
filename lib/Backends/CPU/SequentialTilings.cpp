// A CPU's tiles for the kernels that have no schedule.

#include "kiln/Backends/CPU/Passes.h"
#include "kiln/Backends/Common/KernelBuilder.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Program.h"
#include "kiln/Dialect/TypicalSizes.h"
#include "kiln/Tile/Tiling.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <numeric>

namespace kiln {
#define GEN_PASS_DEF_CPUTILESEQUENTIALPASS
#include "kiln/Backends/CPU/Passes.h.inc"

using namespace codegen;

/// Many tokens convert each block to f32 once, and one reads it where it lies.
static PagedTiling getPagedTiling(PagedAttentionOp op) {
  constexpr int64_t kQueries = 96, kMaxKeys = 128;
  ArrayRef<int64_t> cache = op.getCache().getType().getShape();
  ArrayRef<int64_t> query = op.getQuery().getType().getShape();
  auto getTiling = [&](int64_t queries, bool widens) {
    return AttentionTiling{.queries = {queries, queries},
                           .keys = std::gcd(cache[3], kMaxKeys),
                           .keyFeatures = query[2],
                           .valueFeatures = cache[2] - query[2],
                           .widens = widens};
  };
  return {getTiling(kQueries, true), getTiling(query[1] / cache[1], false)};
}

/// The elements of a row that a tile takes.
static int64_t getRowLength(Operation *op, ShapeAnalysis &shapes) {
  constexpr int64_t kLongRow = 4096, kSearchedRun = 64, kMaxTotals = 32;
  std::optional<AxisShape> shape = AxisShape::of(op, shapes);
  if (isa<ArgsortOp>(op))
    return kSearchedRun;
  if (!shape)
    return kLongRow;
  // A scan across long rows reads runs that the hardware fetches ahead.
  constexpr int64_t kScannedRun = 512;
  if (isa<ScanOp>(op) && shape->inner != 1 &&
      getTypicalSize(shape->inner) >= kScannedRun)
    return kScannedRun;
  // Otherwise its totals stay in registers, and its tasks share no cache line.
  int64_t most =
      isa<ScanOp>(op)
          ? std::min(kCacheLineBytes / getByteWidth(op->getResult(0).getType()),
                     kMaxTotals)
          : kLongRow;
  return std::clamp<int64_t>(shape->inner.getConstant().value_or(most), 1,
                             most);
}

static std::optional<Tiling> getSequentialTiling(KernelAnalysis &analysis) {
  // A task with fewer elements costs more to hand out than it saves.
  constexpr int64_t kTaskElements = 1 << 14;
  Operation *op = getSequentialOp(analysis.kernel);
  if (auto attention = dyn_cast<PagedAttentionOp>(op))
    return Tiling{getPagedTiling(attention)};
  return Tiling{SequentialTiling{.rows = 1,
                                 .columns = getRowLength(op, analysis),
                                 .taskElements = kTaskElements}};
}

namespace {
struct CpuTileSequentialPass
    : impl::CpuTileSequentialPassBase<CpuTileSequentialPass> {
  void runOnOperation() override {
    tileSequentialKernels(getOperation(), getSequentialTiling);
  }
};
} // namespace

} // namespace kiln
