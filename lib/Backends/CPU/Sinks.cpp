// The loops that visit the elements of a sink, and those of a reduction.

#include "Dot.h"
#include "Lowering.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <bit>

namespace kiln::cpu {

//===----------------------------------------------------------------------===//
// One place
//===----------------------------------------------------------------------===//

Evaluator Lowering::getEvaluator(const Sink &sink, const Place &place) {
  Evaluator evaluator(*this, place.lanes);
  for (auto [index, extent] : llvm::zip_equal(place.at, sink.extents))
    if (!place.overshoots || index.isUniform())
      evaluator.assumeWithin(index, extent);
  if (place.tile)
    evaluator.define(place.tile, place.elements);
  return evaluator;
}

/// Stores nothing until all is computed: places may repeat, and a load waits
/// for any earlier store that lies a multiple of 4 KiB away, as the rows of
/// many tensors do.
void Lowering::emit(const Sink &sink, ArrayRef<Place> places) {
  auto getConditionOf = [&](size_t index) {
    return sink.stores.empty() ? nullptr : getCondition(sink.stores[index]);
  };
  auto emitWhere = [&](Value condition) {
    auto indices =
        llvm::filter_to_vector(llvm::seq(sink.tiles.size()), [&](size_t index) {
          return getConditionOf(index) == condition;
        });
    SmallVector<Evaluator, 0> evaluators;
    Values elements;
    for (const Place &place : places) {
      Evaluator &evaluator = evaluators.emplace_back(getEvaluator(sink, place));
      if (condition)
        evaluator.define(condition, b.isLess(0, 1));
      for (size_t index : indices)
        elements.push_back(evaluator.readValue(sink.tiles[index], place.at));
    }
    const Value *next = elements.begin();
    for (auto [place, evaluator] : llvm::zip_equal(places, evaluators))
      for (size_t index : indices)
        if (sink.stores.empty())
          write(sink.spills[index], *next++, place.at, place.lanes);
        else
          evaluator.store(sink.stores[index], *next++, place.at);
  };
  llvm::SmallSetVector<Value, 2> conditions;
  for (size_t index : llvm::seq(sink.tiles.size()))
    conditions.insert(getConditionOf(index));
  for (Value condition : conditions)
    b.when(condition ? findScalar(condition)->value : b.isLess(0, 1),
           [&] { emitWhere(condition); });
}

void Lowering::walk(const Sink &sink,
                    function_ref<void(Operation *, Value)> visit) {
  for (auto [index, tile] : llvm::enumerate(sink.tiles)) {
    Value condition;
    if (!sink.stores.empty()) {
      condition = getCondition(sink.stores[index]);
      visit(sink.stores[index], condition);
    }
    if (!isKept(tile))
      plan.walk(tile, [&](Operation *op) { visit(op, condition); });
  }
}

bool Lowering::hasLongChain(const Sink &sink) {
  bool found = false;
  walk(sink, [&](Operation *op, Value) { found |= isLongChain(op); });
  return found;
}

//===----------------------------------------------------------------------===//
// Loops
//===----------------------------------------------------------------------===//

/// The last axis that has more than one element.
static size_t getLaneAxis(ArrayRef<int64_t> shape) {
  size_t axis = shape.size() - 1;
  while (axis > 0 && shape[axis] == 1)
    --axis;
  return axis;
}

void Lowering::forEachLine(ArrayRef<Dim> extents, size_t skipped,
                           function_ref<void(Position)> body) {
  Position at(extents.size());
  auto descend = [&](auto &self, size_t axis) -> void {
    if (axis == extents.size())
      return body(at);
    if (axis == skipped)
      return self(self, axis + 1);
    b.loop(0, translate(extents[axis]), [&](const Dim &index) {
      at[axis] = index;
      self(self, axis + 1);
    });
  };
  descend(descend, 0);
}

/// The count of `extent`, in a form that shows if it is whole vectors.
static Dim countLanes(Lowering &lowering, const Dim &extent, int64_t width) {
  KernelBuilder &b = lowering.b;
  Dim count = b.pin(lowering.translate(extent));
  return isWholeRuns(extent, width) ? b.divide(count, width).first * width
                                    : count;
}

void Lowering::forEachRun(const Dim &extent, int64_t width, int64_t unroll,
                          function_ref<void(const Dim &, LaneSet)> body) {
  b.forEachVector(countLanes(*this, extent, width), width, unroll, body);
}

/// Narrow types are mostly computed in 32 bits.
static int64_t getLaneCount(KernelBuilder &b, Value tile) {
  Type type = getElementTypeOrSelf(tile);
  return b.getVectorWidth(!type.isIndex() && getByteWidth(type) <= 4
                              ? b.getI32Type()
                              : b.getI64Type());
}

int64_t Lowering::chooseWidth(const Sink &sink, size_t axis) {
  int64_t width = getLaneCount(b, sink.tiles[0]);
  // A dynamic remainder is masked, and would cost as much as a whole run.
  if (hasLongChain(sink) && sink.extents[axis].isConstant())
    width *= kChains;
  // Lanes that cross from one step of an outer mode to the next are a gather.
  constexpr int64_t kFewestLanes = 4;
  walk(sink, [&](Operation *op, Value) {
    if (!isa<tile::LoadOp, tile::StoreOp>(op))
      return;
    const Modes &modes = plan.getSlice(op).view.axes.back();
    if (modes.size() > 1 && isMultiple(modes.back().size, kFewestLanes))
      while (!isMultiple(modes.back().size, width) && width > kFewestLanes)
        width /= 2;
  });
  return width;
}

void Lowering::fill(const Sink &sink) {
  if (llvm::is_contained(sink.extents, 0))
    return;
  if (sink.dot)
    return lowerDot(*this, sink);
  if (auto transpose = sink.tiles[0].getDefiningOp<tile::TransposeOp>();
      transpose && sink.tiles.size() == 1 && !isKept(transpose) &&
      !llvm::is_contained(sink.getShape(), 1))
    return fillTransposed(sink, transpose.getSource());

  size_t axis = getLaneAxis(sink.getShape());
  int64_t size = sink.getShape()[axis];
  const Dim &extent = sink.extents[axis];
  if (size == 1)
    return forEachLine(sink.extents, sink.extents.size(),
                       [&](const Position &at) { emit(sink, Place{at, {}}); });
  int64_t width = isOneVector(sink.getShape()) ? size : chooseWidth(sink, axis);
  forEachLine(sink.extents, axis, [&](Position at) {
    auto visit = [&](const Dim &first, LaneSet lanes) {
      at[axis] = {first, 1};
      emit(sink, Place{at, lanes});
    };
    if (size <= width)
      return visit(0, b.getFirstLanes(translate(extent), width));
    forEachRun(extent, width, width > getLaneCount(b, sink.tiles[0]) ? 1 : 2,
               visit);
  });
}

/// Reads squares by the rows of `source`, and turns them in registers.
void Lowering::fillTransposed(const Sink &sink, Value source) {
  int64_t side = getLaneCount(b, source);
  Sink turned{{source}, {}, {}, {sink.extents[1], sink.extents[0]}};
  auto visit = [&](const Dim &row, LaneSet rows, const Dim &column,
                   LaneSet columns) {
    Values square;
    for (int64_t i : llvm::seq(columns.width)) {
      Dim index = column + i;
      if (columns.mask)
        index = b.pin(Dim::min(index, translate(sink.extents[1]) - 1));
      Place place{{index, Lanes(row, 1)}, rows};
      Lanes elements = getEvaluator(turned, place).read(source, place.at);
      square.push_back(b.resize(b.toVector(elements, rows.width), side));
    }
    square.resize(side, square.front());
    square = b.transpose(square);
    for (int64_t i : llvm::seq(rows.width))
      b.when(rows.mask ? b.isLess(row + i, translate(sink.extents[0]))
                       : b.isLess(0, 1),
             [&] {
               emit(sink, Place{{row + i, Lanes(column, 1)},
                                columns,
                                sink.tiles[0],
                                b.resize(square[i], columns.width)});
             });
  };
  forEachRun(sink.extents[1], side, 1, [&](const Dim &column, LaneSet columns) {
    forEachRun(sink.extents[0], side, 1, [&](const Dim &row, LaneSet rows) {
      visit(row, rows, column, columns);
    });
  });
}

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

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
                      : getLaneCount(b, op);
  Value identity =
      b.toVector(b.make<arith::ConstantOp>(op.getIdentity()), width);
  auto merge = [&](Value term, Value total) {
    return combine(b, op.getKind(), term, total);
  };
  // The chains take turns.
  auto addRun = [&](const Dim &first, LaneSet lanes, ValueRange before) {
    at[axis] = {first, 1};
    Value terms =
        b.toVector(getEvaluator(source, {at, lanes}).read(op.getSource(), at),
                   lanes.width);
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
  if (size > width)
    chains = b.forEachVector(countLanes(*this, extent, width), width,
                             std::ssize(chains), chains, addRun);
  else if (extent != 0)
    chains = addRun(0, b.getFirstLanes(translate(extent), width), chains);
  for (size_t i = 0; i + 1 < chains.size(); i += 2)
    chains.push_back(merge(chains[i], chains[i + 1]));
  return b.make<vector::ExtractOp>(b.reduceLanes(chains.back(), merge), 0);
}

void Lowering::reduce(tile::ReduceOp op) {
  size_t axis = op.getAxis();
  Shape extents = plan.getDemand(op);
  Sink source{{op.getSource()}, {}, {}, extents};
  source.extents[axis] = op.getLength() ? b.analysis.getIndex(op.getLength())
                                        : source.getShape()[axis];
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
                                                : getLaneCount(b, op),
                 1, visit);
    });
  }
  spilled[op] = to;
}

} // namespace kiln::cpu
