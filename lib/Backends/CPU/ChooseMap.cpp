// The default schedule of a map: its lanes, its tasks and its unrolling.

#include "CostModel.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace kiln::cpu {

/// Whether one op takes about a hundred steps, as the rounds of a random
/// generator do. Running vectors side by side then outweighs a masked
/// remainder.
static bool hasLongBody(func::FuncOp kernel) {
  constexpr unsigned kLongBody = 96;
  return llvm::any_of(kernel.getOps<linalg::GenericOp>(), [](auto op) {
    return llvm::hasNItemsOrMore(*op.getBody(), kLongBody);
  });
}

/// Whether the kernel has no number wider than a byte, and no branch.
static bool computesOnBytes(func::FuncOp kernel) {
  // Indices may only say where to read.
  auto isByte = [](Type type) {
    type = getElementTypeOrSelf(type);
    return type.isInteger(1) || type.isInteger(8) || type.isIndex();
  };
  return llvm::all_of(kernel.getOps<linalg::GenericOp>(), [&](auto op) {
    return op.getNumReductionLoops() == 0 &&
           llvm::all_of(*op.getBody(), [&](Operation &step) {
             return !isa<arith::IndexCastOp>(step) &&
                    step.getNumRegions() == 0 &&
                    llvm::all_of(step.getOperandTypes(), isByte) &&
                    llvm::all_of(step.getResultTypes(), isByte);
           });
  });
}

Schedule chooseMap(const MapNest &nest, KernelAnalysis &analysis,
                   const CpuTarget &target) {
  // Narrow types are mostly computed in 32 bits.
  int64_t elementBytes = 4;
  for (const Access &result : nest.results)
    elementBytes =
        std::max(elementBytes, getByteWidth(result.tensor.getType()));
  int64_t columns = nest.columns ? estimate(nest.columns->size) : 1;
  if (columns >= target.vectorBytes && !nest.transposes &&
      computesOnBytes(analysis.kernel))
    elementBytes = 1;
  int64_t width = target.vectorBytes / elementBytes;

  // A dynamic remainder is masked, and would cost as much as a whole tile.
  constexpr int64_t kLongReduction = 64;
  int64_t chains = 1;
  if (hasLongBody(analysis.kernel) ||
      (nest.columns && nest.columns->size.isConstant() &&
       ((nest.reducesInLanes && nest.work > kLongReduction) ||
        analysis.hasLongChain())))
    chains = std::clamp<int64_t>(columns / width, 1, kChains);
  int64_t vectors = ceilDiv(columns, width);
  int64_t vectorWork = nest.columnsAreInner ? ceilDiv(nest.work, columns) + 8
                       : nest.columns       ? nest.work
                                            : ceilDiv(nest.work, width);
  vectorWork *= estimate(getTripCount(nest.inner));
  int64_t rows = estimate(getTripCount(nest.rows));

  Schedule choice{.strategy = Strategy::Map, .tile = {1, chains * width}};
  choice.task = {
      getItemsPerTask(rows, vectors * vectorWork),
      getItemsPerTask(ceilDiv(vectors, chains), chains * vectorWork, rows) *
          chains * width};
  // A transpose reads a cache line for each lane, and the next rows need the
  // rest of those lines.
  constexpr int64_t kTransposedColumns = 128;
  if (nest.transposes && !nest.columnsAreInner && columns > kTransposedColumns)
    choice.task = {getItemsPerTask(rows,
                                   kTransposedColumns / width * vectorWork,
                                   columns / kTransposedColumns),
                   kTransposedColumns};
  constexpr int64_t kShortBody = 16;
  choice.unroll =
      chains == 1 && (nest.work <= kShortBody || nest.columnsAreInner) ? 2 : 1;
  // The rows of a tile take a few cache lines from each column.
  constexpr int64_t kTransposedRows = 64;
  if (turnsSquares(nest) && chains == 1 && columns >= width / 2 &&
      estimate(nest.rows.back().size) >= width / 2) {
    choice.tile.rows = kTransposedRows;
    choice.unroll = 1;
  }
  return choice;
}

Schedule selectPackSchedule(func::FuncOp kernel, const Contraction &c,
                            const CpuTarget &target) {
  KernelAnalysis analysis(kernel);
  Schedule choice = chooseMap(*analysis.matchMap(), analysis, target);
  // Panel by panel, each of B's rows would be read a cache line at a time.
  constexpr int64_t kStrip = 8;
  if (c.wholeK.size() == 1 && c.b.memory.strides[c.columns.position] == 1)
    choice.blockK = choice.tile.rows == 1 ? kStrip : 0;
  return choice;
}

} // namespace kiln::cpu
