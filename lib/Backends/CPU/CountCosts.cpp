// What a scheduled kernel does, in the terms by which schedules are chosen.
//
//   products:    cycles of register tiles, as are depthwise, winograd,
//                encoded and attention
//   sums:        vectors that leave a register tile
//   staged:      vectors of an operand that are copied for one
//   transforms:  vectors into and out of Winograd's products
//   operations:  other arithmetic on vectors, and its loads
//   functions:   vectors that go through exp or the like
//   lanes:       elements that are handled one at a time
//   rows:        the starts of a map's innermost loop

#include "CostModel.h"
#include "Encoding.h"

#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Program.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <cmath>

namespace kiln::cpu {

namespace {
class CostCounter {
public:
  CostCounter(func::FuncOp kernel, const CpuTarget &target)
      : analysis(kernel), target(target),
        width(target.vectorBytes / sizeof(float)) {}

  Costs run() {
    if (Operation *op = getSequentialOp(analysis.kernel)) {
      double elements = count(analysis.getShape(op->getOperand(0)));
      return {{"lanes", isa<ArgsortOp>(op) ? 4 * elements : elements}};
    }
    std::optional<Schedule> found =
        Schedule::find(getSchedule(analysis.kernel));
    if (!found)
      return {};
    schedule = *found;
    Operation *product = nullptr;
    if (schedule.strategy == Strategy::Attention) {
      addAttention(analysis.matchAttention()->op);
    } else if (schedule.strategy == Strategy::Map) {
      addMap(*analysis.matchMap());
    } else {
      Contraction c = *analysis.matchContraction();
      product = c.op;
      if (std::optional<Winograd> winograd = getWinograd(schedule))
        addWinograd(c, *winograd);
      else
        addContraction(c);
    }
    for (auto op : analysis.kernel.getOps<linalg::GenericOp>())
      if (op != product)
        addBody(op);
    return costs;
  }

private:
  static double count(ArrayRef<Dim> sizes) {
    return static_cast<double>(estimate(Dim::product(sizes)));
  }
  static double count(const Dim &size) { return count(ArrayRef(size)); }
  static double count(ArrayRef<Loop> loops) {
    return count(getTripCount(loops));
  }
  int64_t countVectors(const Dim &size) const {
    return ceilDiv(estimate(size), width);
  }
  Tile getTile() const {
    return {schedule.tile.rows, ceilDiv(schedule.tile.columns, width)};
  }
  /// Those of one step along K, over all of `rows` by `columns`.
  double countCycles(const Dim &rows, const Dim &columns,
                     bool isDepthwise = false) const {
    return estimateCycles(getTile(), rows, countVectors(columns), isDepthwise,
                          target);
  }

  void addContraction(const Contraction &c) {
    double batch = count(c.batch), k = count(c.k);
    Dim rows = getTripCount(c.rows);
    int64_t vectors = countVectors(c.columns.size);
    bool hasBlocks = schedule.blockK != 0 && !isEncoded(schedule);
    costs["sums"] = batch * count(rows) * vectors *
                    (hasBlocks ? std::ceil(k / schedule.blockK) : 1);
    if (schedule.strategy == Strategy::Strassen) {
      costs["staged"] = 2 * count(rows) * k / width;
      costs["sums"] *= 2;
      k *= 7.0 / 8;
    }
    if (schedule.stage || isEncoded(schedule))
      costs["staged"] = batch * count(rows) * k / width;
    if (isEncoded(schedule))
      costs["encoded"] =
          batch * cover(getTile(), rows, vectors, [&](Tile tile) {
            return estimateEncodedTile(c, schedule, tile, target);
          });
    else if (c.isDepthwise() && !c.rows.empty())
      costs["depthwise"] =
          batch * count(c.getLines()) * k *
          countCycles(c.rows.back().size, c.columns.size, true);
    else
      costs["products"] = batch * k * countCycles(rows, c.columns.size);
  }

  void addWinograd(const Contraction &c, const Winograd &winograd) {
    Convolution3x3 conv = *match3x3(c);
    Dim blocks = getTripCount(winograd.getBlocks(conv));
    double points = winograd.getPoints() * winograd.getPoints();
    costs[winograd.isInteger ? "encoded" : "winograd"] =
        points * count(conv.channels.size) *
        countCycles(blocks, c.columns.size) / (winograd.isInteger ? 2 : 1);
    costs["transforms"] =
        points * count(blocks) *
        (countVectors(conv.channels.size) + countVectors(c.columns.size));
  }

  void addAttention(AttentionOp op) {
    Shape query = analysis.getShape(op.getQuery());
    Shape value = analysis.getShape(op.getValue());
    double heads = count(query[0] * query[1]);
    double seen = op.getCausal() ? heads / 2 : heads;
    costs["attention"] =
        seen * (count(query[3]) * countCycles(query[2], value[2]) +
                count(value[2]) * countCycles(query[2], value[3]));
    costs["functions"] = seen * count(query[2]) * countVectors(value[2]);
    costs["staged"] = heads * count(value[2] * (query[3] + value[3])) / width;
  }

  void addMap(const MapNest &nest) {
    costs["rows"] = count(nest.rows) * count(nest.inner) / schedule.tile.rows;
    if (nest.transposes && schedule.tile.rows == 1)
      costs["lanes"] = count(analysis.getShape(nest.results[0].tensor));
    // A short row leaves lanes idle.
    if (nest.columns)
      width = std::min(width, estimate(nest.columns->size));
  }

  void addBody(linalg::GenericOp op) {
    double vectors = count(analysis.getLoopSizes(op)) / width;
    op.getBody()->walk([&](Operation *step) {
      if (isLongChain(step))
        costs["functions"] += vectors;
      else if (!isa<arith::ConstantOp, linalg::IndexOp>(step))
        costs["operations"] += vectors;
    });
  }

  KernelAnalysis analysis;
  const CpuTarget &target;
  int64_t width;
  Schedule schedule;
  Costs costs;
};
} // namespace

Costs countCosts(func::FuncOp kernel, const CpuTarget &target) {
  return CostCounter(kernel, target).run();
}

} // namespace kiln::cpu
