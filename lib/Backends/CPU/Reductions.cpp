// The loops of `tile.reduce` and `tile.scan`.

#include "Lowering.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <bit>

namespace kiln::cpu {

/// `total` is never NaN where NaNs are ignored, so one comparison is enough.
static Value combine(KernelBuilder &b, vector::CombiningKind kind, Value term,
                     Value total) {
  using enum vector::CombiningKind;
  if (kind != MAXNUMF && kind != MINNUMF)
    return vector::makeArithReduction(b, b.getLoc(), kind, total, term);
  Value wins = b.make<arith::CmpFOp>(
      kind == MAXNUMF ? arith::CmpFPredicate::OGT : arith::CmpFPredicate::OLT,
      term, total);
  return b.make<arith::SelectOp>(wins, term, total);
}

Value Lowering::reduceLine(tile::ReduceOp op, const Sink &source, Position at) {
  size_t axis = op.getAxis();
  int64_t size = source.getShape()[axis];
  int64_t width = isOneVector(source.getShape())
                      ? static_cast<int64_t>(std::bit_ceil<uint64_t>(size))
                      : getLaneCount(op);
  Value identity =
      b.toVector(b.make<arith::ConstantOp>(op.getIdentity()), width);
  auto merge = [&](Value term, Value total) {
    return combine(b, op.getKind(), term, total);
  };
  auto readTerms = [&](const Dim &first, LaneSet lanes) {
    at[axis] = {first, 1};
    Value terms =
        b.toVector(getEvaluator(source, {at, lanes}).read(op.getSource(), at),
                   lanes.width);
    if (!source.spills.empty())
      write(source.spills[0], terms, at, lanes);
    return terms;
  };
  // As one value, the steps of a function such as exp go side by side.
  auto addToAll = [&](const Dim &index, ValueRange before) {
    Value terms = readTerms(index * kChains * width, {kChains * width});
    return llvm::map_to_vector(llvm::seq(kChains), [&](int64_t i) {
      return merge(b.make<vector::ShuffleOp>(
                       terms, terms,
                       llvm::to_vector(llvm::seq(i * width, (i + 1) * width))),
                   before[i]);
    });
  };
  // The chains take turns.
  auto addRun = [&](const Dim &first, LaneSet lanes, ValueRange before) {
    Value terms = readTerms(first, lanes);
    Value exists = lanes.mask;
    if (lanes.width < width)
      exists = b.resize(b.createSplat(b.getI1Type(), 1, lanes.width), width);
    if (exists)
      terms = b.make<arith::SelectOp>(exists, b.resize(terms, width), identity);
    Values after(before.drop_front());
    after.push_back(merge(terms, before.front()));
    return after;
  };
  const Dim &extent = source.extents[axis];
  Values chains(size > kChains * width ? kChains : 1, identity);
  if (chains.size() > 1 && hasLongChain(source)) {
    Dim count = countLanes(extent, width);
    Dim rounds = b.divide(count, kChains * width).first;
    Dim done = rounds * kChains * width;
    chains = b.forEachVector(
        count - done, width, 1, b.loop(0, rounds, 1, chains, addToAll),
        [&](const Dim &first, LaneSet lanes, ValueRange before) {
          return addRun(done + first, lanes, before);
        });
  } else if (size > width) {
    chains = b.forEachVector(countLanes(extent, width), width,
                             std::ssize(chains), chains, addRun);
  } else if (extent != 0) {
    chains = addRun(0, b.getFirstLanes(translate(extent), width), chains);
  }
  for (size_t i = 0; i + 1 < chains.size(); i += 2)
    chains.push_back(merge(chains[i], chains[i + 1]));
  return b.make<vector::ExtractOp>(b.reduceLanes(chains.back(), merge), 0);
}

Sink Lowering::getTerms(tile::ReduceOp op) {
  Sink terms{{op.getSource()}, {}, {}, plan.getDemand(op)};
  terms.extents[op.getAxis()] = op.getLength()
                                    ? b.analysis.getIndex(op.getLength())
                                    : terms.getShape()[op.getAxis()];
  return terms;
}

tile::ReduceOp Lowering::findRowReduction(const Sink &sink) {
  Value tile = sink.tiles[0];
  if (sink.dot || sink.tiles.size() > 1 || sink.getShape().back() == 1 ||
      findTranspose(sink))
    return nullptr;
  for (Operation *user : tile.getUsers())
    if (auto op = dyn_cast<tile::ReduceOp>(user);
        op && op->getBlock() == tile.getParentBlock() &&
        op.getAxis() + 1 == sink.extents.size() &&
        getTerms(op).extents == sink.extents)
      return op;
  return nullptr;
}

void Lowering::reduce(tile::ReduceOp op, Sink source) {
  size_t axis = op.getAxis();
  Shape extents = plan.getDemand(op);
  size_t laneAxis = getLaneAxis(source.getShape());
  // A single result exists whatever is demanded of it.
  if (llvm::product_of(tile::getShape(op)) == 1) {
    for (auto [index, extent] : llvm::enumerate(source.extents))
      if (index != axis)
        extent = 1;
    registers[op] = reduceLine(op, source, Position(extents.size()));
    return;
  }

  Spilled to = allocate(op);
  if (axis == laneAxis) {
    forEachLine(extents, axis, [&](const Position &at) {
      write(to, reduceLine(op, source, at), at, {});
    });
  } else {
    // Each lane has its own result.
    forEachLine(extents, laneAxis, [&](Position at) {
      auto visit = [&](const Dim &first, LaneSet lanes) {
        at[laneAxis] = {first, 1};
        auto addTerm = [&](const Dim &index, ValueRange total) {
          Place place{at, lanes};
          place.at[axis] = index;
          Lanes term =
              getEvaluator(source, place).read(op.getSource(), place.at);
          return Values{combine(b, op.getKind(), b.toVector(term, lanes.width),
                                total[0])};
        };
        Value identity = b.make<arith::ConstantOp>(op.getIdentity());
        write(to,
              b.loop(0, translate(source.extents[axis]), 1,
                     b.toVector(identity, lanes.width), addTerm)[0],
              at, lanes);
      };
      forEachRun(extents[laneAxis],
                 isOneVector(source.getShape()) ? source.getShape()[laneAxis]
                                                : getLaneCount(op),
                 1, visit);
    });
  }
  spilled[op] = to;
}

/// Each vector is scanned by doubling, and takes on the total before it.
void Lowering::scan(tile::ScanOp op) {
  Sink source{{op.getSource()}, {}, {}, Shape(tile::getShape(op.getSource()))};
  Spilled scanned = allocate(op.getTile()), totals = allocate(op.getTotal());
  Value identity = b.make<arith::ConstantOp>(
      tile::getIdentity(op.getKind(), getElementTypeOrSelf(op.getSource())));
  forEachLine(source.extents, source.extents.size() - 1, [&](Position at) {
    auto addRun = [&](const Dim &first, LaneSet lanes, ValueRange before) {
      int64_t width = lanes.width;
      at.back() = {first, 1};
      Value run = b.toVector(
          getEvaluator(source, {at, lanes}).read(op.getSource(), at), width);
      for (int64_t gap = 1; gap < width; gap *= 2) {
        Value earlier = b.make<vector::ShuffleOp>(
            b.toVector(identity, width), run,
            llvm::to_vector(llvm::seq(width - gap, 2 * width - gap)));
        run = combine(b, op.getKind(), run, earlier);
      }
      run = combine(b, op.getKind(), run, b.toVector(before[0], width));
      write(scanned, run, at, lanes);
      return Values{b.make<vector::ExtractOp>(run, width - 1)};
    };
    Value total =
        b.forEachVector(source.extents.back(), getLaneCount(op.getSource()), 1,
                        identity, addRun)[0];
    at.back() = {};
    write(totals, total, at, {});
  });
  spilled[op.getTile()] = scanned;
  spilled[op.getTotal()] = totals;
}

} // namespace kiln::cpu
