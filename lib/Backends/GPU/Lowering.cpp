// Keeps tiles in registers, and visits the elements of sinks.

#include "Lowering.h"
#include "KernelAttributes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <map>

namespace kiln::gpu {

using enum Axis;

ThreadLowering::ThreadLowering(BlockBuilder &block)
    : TileLowering(block, kPlanOptions),
      t(block, findCount(b.analysis.kernel, kWarpsAttr).value_or(0),
        !b.analysis.kernel.getOps<block::SpecializeOp>().empty(),
        findCount(b.analysis.kernel, kSharedBytesAttr).value_or(0)) {
  b.analysis.kernel.walk([&](block::DotOp dot) {
    multiplies = true;
    usesWgmma |= dot.getSchedule().instruction == Instruction::Wgmma;
  });
}

void ThreadLowering::lower(Operation *op) {
  if (isa<tile::ExitOp>(op) && multiplies)
    refuse(op) << "on a GPU, a kernel with a tile.dot cannot exit early";
  if (!lowerEffect(op) && !isa<tile::PrefetchOp>(op))
    TileLowering::lower(op);
}

Layout ThreadLowering::getLayout(Operation *op, size_t index) {
  SmallVector<Layout, 1> layouts = getLayouts(op);
  if (index < layouts.size())
    return layouts[index];
  refuse(op) << op->getName() << " has no layout";
  return {};
}

Layout ThreadLowering::getLayout(Value result) {
  Operation *op = result.getDefiningOp();
  return getLayout(op,
                   llvm::count_if(op->getResults().take_front(
                                      cast<OpResult>(result).getResultNumber()),
                                  tile::isTile));
}

//===----------------------------------------------------------------------===//
// Positions
//===----------------------------------------------------------------------===//

/// The part of `layout` that gives a thread its coordinate along `side`.
static Layout getThreadPart(const Layout &layout, Axis side) {
  return layout.project(side, Row).with(Register, {});
}

std::optional<Dim> ThreadLowering::findCoordinate(const Layout &layout,
                                                  Axis side) const {
  Layout part = getThreadPart(layout, side);
  if (part.getOutputSize(Row) == 1)
    return Dim(0);
  for (const auto &[other, coordinate] : coordinates)
    if (other == part)
      return coordinate;
  return std::nullopt;
}

void ThreadLowering::enter(ArrayRef<Layout> layouts) {
  coordinates.clear();
  for (const Layout &layout : layouts)
    for (Axis side : {Row, Column})
      if (!findCoordinate(layout, side))
        coordinates.emplace_back(getThreadPart(layout, side),
                                 t.getCoordinate(layout, side));
}

static Position makePosition(Value tile, const Dim &row, const Dim &column,
                             int64_t width) {
  Lanes columns(column, width > 1 ? 1 : 0);
  return tile::getShape(tile).size() == 1 ? Position{columns}
                                          : Position{Lanes(row), columns};
}

Position ThreadLowering::getPosition(Value tile, const Layout &layout,
                                     int64_t slot, int64_t width) const {
  Point offset = layout({Register, slot});
  return makePosition(tile, *findCoordinate(layout, Row) + offset[Row],
                      *findCoordinate(layout, Column) + offset[Column], width);
}

static int64_t getWidth(const Layout &layout) {
  return std::min(layout.getRun(Register, Column), kChunkBytes);
}

//===----------------------------------------------------------------------===//
// Kept tiles
//===----------------------------------------------------------------------===//

Lanes ThreadLowering::readKept(Value tile, const Position &at, LaneSet lanes) {
  return shared.contains(tile) ? readShared(tile, at, lanes)
                               : readRegisters(tile, at, lanes);
}

Lanes ThreadLowering::readRegisters(Value tile, const Position &at,
                                    LaneSet lanes) {
  const auto &[layout, registers] = held.at(tile);
  Values elements;
  for (int64_t lane : llvm::seq(isUniform(at) ? 1 : lanes.width)) {
    Point offset;
    for (auto [axis, index] : llvm::enumerate(at)) {
      Axis side = getSide(tile, axis);
      std::optional<Dim> own = findCoordinate(layout, side);
      if (tile::getShape(tile)[axis] > 1)
        offset[side] = own ? (index.base + index.step * lane - *own)
                                 .getConstant()
                                 .value_or(-1)
                           : -1;
    }
    std::optional<int64_t> slot = layout.find(Register, offset);
    if (!slot) {
      refuse(tile.getParentBlock()->getParentOp())
          << "a thread needs an element of " << tile.getType()
          << " that its layout gives to another";
      return registers.front();
    }
    elements.push_back(registers[*slot]);
  }
  if (llvm::all_equal(elements))
    return elements.front();
  return b.make<vector::FromElementsOp>(
      VectorType::get(lanes.width, elements.front().getType()), elements);
}

Values ThreadLowering::evaluate(Evaluator &evaluator, Value tile,
                                const Layout &layout) {
  if (auto found = held.find(tile);
      found != held.end() && found->second.layout == layout)
    return found->second.registers;

  // One branch serves all registers. What it takes from outside comes first.
  if (auto branch = tile.getDefiningOp<scf::IfOp>(); branch && !isKept(tile)) {
    auto evaluateSide = [&](Region &side) {
      Evaluator nested = evaluator.nest();
      return evaluate(nested, getYielded(tile, side), layout);
    };
    for (Region &side : branch->getRegions())
      if (!side.isAncestor(getYielded(tile, side).getParentRegion()))
        evaluate(evaluator, getYielded(tile, side), layout);
    return b.branch(
        evaluator.get(branch.getCondition()).value,
        [&] { return evaluateSide(branch.getThenRegion()); },
        [&] { return evaluateSide(branch.getElseRegion()); });
  }

  int64_t width = evaluator.lanes.width;
  Values registers;
  for (int64_t slot = 0; slot < layout.getInputSize(Register); slot += width) {
    Value run =
        evaluator.readValue(tile, getPosition(tile, layout, slot, width));
    for (int64_t lane : llvm::seq(width))
      registers.push_back(isa<VectorType>(run.getType())
                              ? b.make<vector::ExtractOp>(run, lane)
                              : run);
  }
  return registers;
}

/// What follows from a product is computed on scalars: the runs in its layout
/// are too short to make up for checks of their alignment.
SmallVector<Values, 1> ThreadLowering::evaluate(ValueRange tiles,
                                                ArrayRef<Layout> layouts) {
  enter(layouts);
  std::map<int64_t, Evaluator> evaluators;
  SmallVector<Values, 1> all;
  for (auto [tile, layout] : llvm::zip_equal(tiles, layouts)) {
    bool isScalar =
        multiplies && (isa_and_present<scf::IfOp>(tile.getDefiningOp()) ||
                       !Inputs(plan, tile).registers.empty());
    int64_t width = isScalar ? 1 : getWidth(layout);
    all.push_back(evaluate(
        evaluators.try_emplace(width, *this, LaneSet{width}).first->second,
        tile, layout));
  }
  return all;
}

ThreadLowering::Held ThreadLowering::fold(block::FoldOp op) {
  Layout layout = getLayout(op.getOperation());
  Axis side = getSide(op, op.getAxis());
  auto bits = static_cast<int64_t>(op.getBits());
  auto findBits = [&](Axis from) {
    int64_t mask = 0;
    for (auto [bit, image] : llvm::enumerate(layout.getImages(from)))
      mask |= image[side] & bits ? int64_t{1} << bit : 0;
    return mask;
  };
  if (findBits(Warp) != 0)
    refuse(op) << "block.fold cannot combine the elements of several warps";
  auto combine = [&](Value lhs, Value rhs) {
    return vector::makeArithReduction(b, b.getLoc(), op.getKind(), lhs, rhs);
  };

  // The registers that are left keep their order.
  std::map<int64_t, Value> totals;
  Values terms = evaluate(op.getSource(), layout)[0];
  int64_t folded = findBits(Register);
  for (int64_t slot : llvm::seq(std::ssize(terms))) {
    Value &total = totals[slot & ~folded];
    total = total ? combine(total, terms[slot]) : terms[slot];
  }
  Held result{getFoldedLayout(op, layout), {}};
  for (Value total : llvm::make_second_range(totals))
    result.registers.push_back(
        t.b.reduceThreads(total, findBits(Lane), combine));
  return result;
}

/// Each bit of a column, from the lowest, joins runs in pairs: the upper one
/// takes on the total of the lower, and both learn the total of the two.
void ThreadLowering::scan(tile::ScanOp op) {
  Layout layout = getLayout(op.getOperation());
  if (layout.getMask(Warp, Column) != 0) {
    refuse(op) << "tile.scan cannot combine the elements of several warps";
    return;
  }
  auto combine = [&](Value lhs, Value rhs) {
    return vector::makeArithReduction(b, b.getLoc(), op.getKind(), lhs, rhs);
  };
  Values scanned = evaluate(op.getSource(), layout)[0], totals = scanned;
  for (int64_t bit = 1; bit < layout.getOutputSize(Column); bit *= 2) {
    if (std::optional<int64_t> upper = layout.find(Register, {Column, bit})) {
      DenseMap<std::pair<Value, Value>, Value> joined;
      for (int64_t slot : llvm::seq(std::ssize(totals)))
        if (Value &lower = totals[slot & ~*upper]; slot & *upper) {
          scanned[slot] = combine(lower, scanned[slot]);
          Value &both = joined[{lower, totals[slot]}];
          if (!both)
            both = combine(lower, totals[slot]);
          totals[slot] = lower = both;
        }
      continue;
    }
    int64_t mask = layout.find(Lane, {Column, bit}).value_or(0);
    Value isLower = t.isEqual(b.make<arith::AndIOp>(t.lane, t.getInt(mask)), 0);
    DenseMap<Value, Value> others;
    for (auto [element, total] : llvm::zip_equal(scanned, totals)) {
      Value &other = others[total];
      if (!other)
        other = t.b.shuffle(total, mask);
      element =
          b.make<arith::SelectOp>(isLower, element, combine(other, element));
      total = combine(other, total);
    }
  }
  Held last{layout.fold(Column, -1), {}};
  for (auto [slot, total] : llvm::enumerate(totals))
    if ((slot & layout.getMask(Register, Column)) == 0)
      last.registers.push_back(total);
  held[op.getTile()] = {layout, scanned};
  held[op.getTotal()] = last;
}

/// Of the threads that hold an element, only the first learns its old value.
Values ThreadLowering::update(tile::AtomicOp op, const Layout &layout) {
  enter(layout);
  int64_t count = layout.getInputSize(Register);
  auto run = [&] {
    return llvm::map_to_vector(llvm::seq(count), [&](int64_t slot) {
      return Evaluator(*this).update(op, getPosition(op, layout, slot, 1));
    });
  };
  Value isFirst = t.isFirstHolder(layout);
  return b.branch(isFirst ? isFirst : b.isLess(0, 1), run, [&] {
    return Values(count, b.make<arith::ConstantOp>(
                             b.getZeroAttr(getElementTypeOrSelf(op))));
  });
}

void ThreadLowering::keep(Operation *op) {
  Value tile = op->getResult(0);
  if (auto load = dyn_cast<block::LoadOp>(op)) {
    shared.try_emplace(tile, getSharedTile(load.getBuffer(), load.getStep()));
    return;
  }
  if (auto running = dyn_cast<tile::ScanOp>(op))
    return scan(running);
  if (auto folding = dyn_cast<block::FoldOp>(op)) {
    held.try_emplace(tile, fold(folding));
    return;
  }

  auto layouts = llvm::map_to_vector<1>(
      op->getResults(), [&](Value result) { return getLayout(result); });
  SmallVector<Values, 1> all;
  if (auto dot = dyn_cast<block::DotOp>(op)) {
    all.push_back(multiply(dot, evaluate(dot.getAccumulator(), layouts)[0]));
  } else if (auto await = dyn_cast<block::AwaitOp>(op)) {
    Values sums = evaluate(await.getSource(), layouts)[0];
    // Nothing is running before the first product.
    if (isKept(await.getSource()))
      t.waitForWgmma(0);
    all.push_back(t.fenceOperands(sums));
  } else if (auto kept = dyn_cast<block::KeepOp>(op)) {
    all = evaluate(kept.getSource(), layouts);
  } else if (auto atomic = dyn_cast<tile::AtomicOp>(op)) {
    all.push_back(update(atomic, layouts[0]));
  } else if (isElementwiseTile(op)) {
    all = evaluate(op->getResults(), layouts);
  } else {
    refuse(op) << op->getName() << " was left for kiln-gpu-lower-tiles";
  }
  for (auto [result, layout, registers] :
       llvm::zip(op->getResults(), layouts, all))
    held[result] = {layout, registers};
}

Values ThreadLowering::carry(ValueRange tiles, ValueRange results) {
  auto layouts = llvm::map_to_vector<1>(
      results, [&](Value result) { return getLayout(result); });
  Values yielded;
  for (const Values &registers : evaluate(tiles, layouts))
    yielded.append(registers);
  return yielded;
}

void ThreadLowering::receive(ValueRange tiles, ValueRange results,
                             ValueRange yielded) {
  for (auto [tile, result] : llvm::zip_equal(tiles, results)) {
    Layout layout = getLayout(result);
    int64_t count = layout.getInputSize(Register);
    held[tile] = {layout, yielded.take_front(count)};
    yielded = yielded.drop_front(count);
  }
}

//===----------------------------------------------------------------------===//
// Stores
//===----------------------------------------------------------------------===//

void ThreadLowering::storeRun(ArrayRef<tile::StoreOp> group,
                              const Layout &layout, const Position &at,
                              int64_t width) {
  const Slice &slice = plan.getSlice(group.back());
  Value exists = t.isFirstHolder(layout);
  for (auto [index, extent, size] :
       llvm::zip_equal(at, slice.extents, slice.shape))
    if (extent != size)
      exists = t.both(exists, b.isLess(index.base, translate(extent)));
  t.when(exists, [&] {
    const Dim &columns = slice.extents.back();
    Evaluator evaluator(
        *this,
        isWholeRuns(columns, width)
            ? LaneSet{width}
            : b.getFirstLanes(translate(columns) - at.back().base, width));
    for (auto [index, extent] : llvm::zip_equal(at, slice.extents))
      evaluator.assumeWithin(index, extent);
    Values elements = llvm::map_to_vector(group, [&](tile::StoreOp op) {
      return evaluator.readValue(op.getTile(), at);
    });
    for (auto [op, run] : llvm::zip_equal(group, elements))
      evaluator.store(op, run, at);
  });
}

/// A store that reads no registers is a loop over this thread's runs.
void ThreadLowering::store(ArrayRef<tile::StoreOp> group) {
  tile::StoreOp last = group.back();
  Layout layout = getLayout(last.getOperation());
  int64_t width = getWidth(layout);
  if (!Inputs(plan, getTileUses(plan, last)).registers.empty()) {
    enter(layout);
    for (int64_t slot = 0; slot < layout.getInputSize(Register); slot += width)
      storeRun(group, layout, getPosition(last.getTile(), layout, slot, width),
               width);
    return;
  }
  Layout runs =
      layout.with(Register, {})
          .with(Step,
                layout.getImages(Register).drop_front(llvm::Log2_64(width)));
  b.loop(0, runs.getInputSize(Step), [&](const Dim &index) {
    Value step = t.toInt(index);
    Dim row = t.getCoordinate(runs, Row, step);
    Dim column = t.getCoordinate(runs, Column, step);
    storeRun(group, layout, makePosition(last.getTile(), row, column, width),
             width);
  });
}

void ThreadLowering::scatter(tile::ScatterOp op) {
  Layout layout = getLayout(op.getOperation());
  enter(layout);
  t.when(t.isFirstHolder(layout), [&] {
    for (int64_t slot : llvm::seq(layout.getInputSize(Register)))
      Evaluator(*this).scatter(op, getPosition(op.getTile(), layout, slot, 1));
  });
}

} // namespace kiln::gpu
