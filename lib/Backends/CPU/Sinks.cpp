// The loops that visit the elements of a sink.

#include "Dot.h"
#include "Lowering.h"

#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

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

Dim Lowering::countLanes(const Dim &extent, int64_t width) {
  Dim count = b.pin(translate(extent));
  return isWholeRuns(extent, width) ? b.divide(count, width).first * width
                                    : count;
}

void Lowering::forEachRun(const Dim &extent, int64_t width, int64_t unroll,
                          function_ref<void(const Dim &, LaneSet)> body) {
  b.forEachVector(countLanes(extent, width), width, unroll, body);
}

/// Narrow types are mostly computed in 32 bits.
int64_t Lowering::getLaneCount(Value tile) const {
  Type type = getElementTypeOrSelf(tile);
  return b.getVectorWidth(!type.isIndex() && getByteWidth(type) <= 4
                              ? b.getI32Type()
                              : b.getI64Type());
}

int64_t Lowering::chooseWidth(const Sink &sink, size_t axis) {
  int64_t width = getLaneCount(sink.tiles[0]);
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

static bool isIndexOrMask(Type type) {
  return type.isIndex() || type.isInteger(1);
}

tile::TransposeOp Lowering::findTranspose(const Sink &sink) {
  llvm::SmallSetVector<tile::TransposeOp, 1> found;
  walk(sink, [&](Operation *op, Value) {
    // Vectors, indices and masks read as well either way.
    if (auto transpose = dyn_cast<tile::TransposeOp>(op);
        transpose && !llvm::is_contained(tile::getShape(transpose), 1) &&
        !isIndexOrMask(getElementTypeOrSelf(transpose)))
      found.insert(transpose);
  });
  if (found.size() != 1 || llvm::is_contained(sink.getShape(), 1))
    return nullptr;
  tile::TransposeOp op = found.front();
  bool isOwn = plan.isLazy(op) || op.getTile() == sink.tiles[0];
  return isOwn && tile::getShape(op) == sink.getShape() ? op : nullptr;
}

/// Into the first cache, since the row is needed so soon.
static void fetchColumns(KernelBuilder &b, const Upcoming &row,
                         const Dim &first, int64_t count) {
  constexpr unsigned kIntoFirstLevel = 3;
  for (int64_t i = 0; i < count; i += row.buffer.getLineLength())
    memref::PrefetchOp::create(b, row.buffer.memref,
                               b.materialize(row.first + first + i),
                               /*isWrite=*/false, kIntoFirstLevel,
                               /*isDataCache=*/true);
}

void Lowering::fill(const Sink &sink) {
  if (llvm::is_contained(sink.extents, 0))
    return;
  if (sink.dot)
    return lowerDot(*this, sink);
  if (tile::TransposeOp transpose = findTranspose(sink))
    return fillTransposed(sink, transpose);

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
      for (const Upcoming &row : sink.nextRows)
        fetchColumns(b, row, first, lanes.width);
      emit(sink, Place{at, lanes});
    };
    if (size <= width)
      return visit(0, b.getFirstLanes(translate(extent), width));
    forEachRun(extent, width, width > getLaneCount(sink.tiles[0]) ? 1 : 2,
               visit);
  });
}

/// Reads small squares by the rows of the source, as many as fill a vector side
/// by side, and turns them in registers. No shuffle then crosses 16 bytes.
void Lowering::fillTransposed(const Sink &sink, tile::TransposeOp transpose) {
  Value source = transpose.getSource();
  int64_t width = getLaneCount(source);
  int64_t side = std::min(width, 16 / getByteWidth(source.getType()));
  Sink turned{{source}, {}, {}, {sink.extents[1], sink.extents[0]}};
  auto visit = [&](const Dim &row, LaneSet rows, const Dim &column,
                   LaneSet columns) {
    Values pieces;
    for (int64_t i : llvm::seq(columns.width)) {
      Dim index = column + i;
      if (columns.mask)
        index = b.pin(Dim::min(index, translate(sink.extents[1]) - 1));
      Place place{{index, Lanes(row, 1)}, rows};
      Lanes elements = getEvaluator(turned, place).read(source, place.at);
      pieces.push_back(b.resize(b.toVector(elements, rows.width), side));
    }
    pieces.resize(width, pieces.front());
    Values squares =
        b.transpose(llvm::map_to_vector(llvm::seq(side), [&](int64_t i) {
          return b.concatenate(
              llvm::map_to_vector(llvm::seq(width / side), [&](int64_t square) {
                return pieces[square * side + i];
              }));
        }));
    for (int64_t i : llvm::seq(rows.width))
      b.when(rows.mask ? b.isLess(row + i, translate(sink.extents[0]))
                       : b.isLess(0, 1),
             [&] {
               emit(sink, Place{{row + i, Lanes(column, 1)},
                                columns,
                                transpose,
                                b.resize(squares[i], columns.width)});
             });
  };
  forEachRun(
      sink.extents[1], width, 1, [&](const Dim &column, LaneSet columns) {
        forEachRun(sink.extents[0], side, 1, [&](const Dim &row, LaneSet rows) {
          visit(row, rows, column, columns);
        });
      });
}

/// An element at a time. A mask is read as the bits of an integer, so elements
/// that it turns off cost nearly nothing.
void Lowering::scatter(tile::ScatterOp op) {
  Sink sink{{op.getTile()}, {}, {}, getExtents(op, b.analysis)};
  forEachLine(sink.extents, sink.extents.size() - 1, [&](Position at) {
    auto writeAt = [&](const Dim &index) {
      at.back() = index;
      Evaluator evaluator = getEvaluator(sink, {at, {}});
      if (op.getMask())
        evaluator.define(op.getMask(), b.isLess(0, 1));
      evaluator.scatter(op, at);
    };
    auto writeRun = [&](const Dim &first, LaneSet lanes) {
      at.back() = {first, 1};
      Value isOn = b.toVector(
          getEvaluator(sink, {at, lanes}).read(op.getMask(), at), lanes.width);
      if (lanes.mask)
        isOn = b.make<arith::AndIOp>(isOn, lanes.mask);
      Type word = b.getIntegerType(kMaxLanes);
      Value bits = b.make<vector::ExtractOp>(
          b.make<vector::BitCastOp>(VectorType::get(1, word),
                                    b.resize(isOn, kMaxLanes)),
          0);
      auto toIndex = [&](Value number) {
        return toDim(b.make<arith::IndexCastOp>(b.getIndexType(), number));
      };
      Value one = b.make<arith::ConstantOp>(b.getIntegerAttr(word, 1));
      b.loop(0, toIndex(b.make<math::CtPopOp>(bits)), 1, bits,
             [&](const Dim &, ValueRange left) {
               writeAt(first +
                       toIndex(b.make<math::CountTrailingZerosOp>(left[0])));
               return Values{b.make<arith::AndIOp>(
                   left[0], b.make<arith::SubIOp>(left[0], one))};
             });
    };
    if (op.getMask())
      forEachRun(sink.extents.back(), kMaxLanes, 1, writeRun);
    else
      b.loop(0, translate(sink.extents.back()), writeAt);
  });
}

} // namespace kiln::cpu
