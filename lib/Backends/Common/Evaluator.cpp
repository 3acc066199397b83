// Follows positions through lazy tiles, and emits their ops on vectors.

#include "kiln/Backends/Common/Evaluator.h"

#include "kiln/Backends/Common/TileLowering.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/ScopeExit.h"

namespace kiln::codegen {

Evaluator::Evaluator(TileLowering &lowering, LaneSet lanes)
    : lanes(lanes), lowering(lowering), b(lowering.b) {}

Evaluator Evaluator::nest(LaneSet others) const {
  Evaluator nested(lowering, others);
  nested.outer = this;
  nested.bounds = bounds;
  return nested;
}

Dim Evaluator::translate(const Dim &index) {
  if (index.isConstant())
    return index;
  return index.substitute([&](DimSymbol symbol) {
    return symbol.value.getType().isIndex() ? get(symbol.value).base
                                            : Dim(symbol);
  });
}

//===----------------------------------------------------------------------===//
// Values
//===----------------------------------------------------------------------===//

std::optional<Lanes> Evaluator::recall(Value value, const Position &at) const {
  LaneSet readers = isUniform(at) ? LaneSet() : lanes;
  for (const Evaluator *scope = this; scope; scope = scope->outer) {
    if (auto found = scope->given.find(value); found != scope->given.end())
      return found->second;
    if (auto found = scope->known.find(value); found != scope->known.end())
      for (const Known &entry : found->second)
        if (entry.lanes == readers && entry.at == at)
          return entry.elements;
  }
  return lowering.findScalar(value);
}

Lanes Evaluator::read(Value tile, const Position &at) {
  if (!tile::isTile(tile) && !at.empty())
    return get(tile);
  if (std::optional<Lanes> elements = recall(tile, at))
    return *elements;
  if (lowering.isKept(tile))
    return lowering.readKept(tile, at, lanes);

  auto result = cast<OpResult>(tile);
  Results results = evaluate(result.getOwner(), at);
  for (auto [sibling, elements] :
       llvm::zip_equal(result.getOwner()->getResults(), results))
    known[sibling].push_back({at, isUniform(at) ? LaneSet() : lanes, elements});
  return results[result.getResultNumber()];
}

Evaluator::Results Evaluator::evaluate(Operation *op, const Position &at) {
  llvm::scope_exit restore([&, user = b.getLoc()] { b.setLoc(user); });
  b.setLoc(op->getLoc());
  return llvm::TypeSwitch<Operation *, Results>(op)
      .Case([&](arith::ConstantOp constant) -> Results {
        auto splat = dyn_cast<SplatElementsAttr>(constant.getValue());
        TypedAttr number =
            splat ? splat.getSplatValue<TypedAttr>() : constant.getValue();
        if (number.getType().isIndex())
          return {Dim(cast<IntegerAttr>(number).getInt())};
        return {b.make<arith::ConstantOp>(number)};
      })
      .Case([&](memref::DimOp dim) -> Results {
        return {translate(b.analysis.getIndex(dim.getResult()))};
      })
      .Case([&](tile::IotaOp iota) -> Results { return {at[iota.getAxis()]}; })
      .Case([&](tile::BroadcastOp broadcast) -> Results {
        Position from = at;
        for (auto [index, size] :
             llvm::zip(from, tile::getShape(broadcast.getSource())))
          if (size == 1)
            index = {};
        return {read(broadcast.getSource(), from)};
      })
      .Case([&](tile::TransposeOp transpose) -> Results {
        return {read(transpose.getSource(), {at[1], at[0]})};
      })
      .Case([&](tile::LoadOp access) -> Results {
        const Slice &slice = lowering.plan.getSlice(op);
        Guard guard = getGuard(access, slice.extents, slice.mask, at);
        return {load(lowering.getBuffer(op), locate(op, at), guard)};
      })
      .Case([&](tile::GatherOp gather) -> Results {
        Guard guard =
            getGuard(gather, getExtents(op, b.analysis), gather.getMask(), at);
        return {
            load(lowering.getBuffer(op), read(gather.getIndices(), at), guard)};
      })
      .Case<scf::IfOp, tile::WhereOp>(
          [&](auto) { return evaluateBranch(op, at); })
      .Case([&](arith::CmpIOp mask) -> Results {
        std::optional<Prefix> prefix = matchPrefix(mask, b.analysis);
        if (prefix && isWithin(at[prefix->axis], prefix->length,
                               tile::getShape(mask)[prefix->axis]))
          return {b.isLess(0, 1)};
        return evaluateArithmetic(op, at);
      })
      .Case([&](arith::SelectOp) {
        std::optional<Lanes> elements = lowering.readSelect(*this, op, at);
        return elements ? Results{*elements} : evaluateArithmetic(op, at);
      })
      .Case([&](scf::ForOp loop) { return evaluateLoop(loop, at); })
      .Default([&](Operation *) { return evaluateArithmetic(op, at); });
}

Evaluator::Results Evaluator::evaluateArithmetic(Operation *op,
                                                 const Position &at) {
  Position operands = llvm::map_to_vector<4>(
      op->getOperands(), [&](Value operand) { return read(operand, at); });
  if (!isIntegerDivision(op))
    return b.vectorize(op, operands, lanes);

  Lanes &divisor = operands[1];
  if (divisor.isLinear() && divisor.isUniform()) {
    if (isa<arith::DivUIOp, arith::RemUIOp>(op) && !operands[0].isUniform()) {
      auto [quotient, rest] = b.divide(operands[0], divisor.base, lanes);
      return {isa<arith::DivUIOp>(op) ? quotient : rest};
    }
  } else if (Value value = b.toValue(divisor, lanes.width);
             !matchPattern(value, m_Constant())) {
    // Beyond its extent, a divisor that was loaded is 0.
    Value isZero = b.make<arith::CmpIOp>(
        arith::CmpIPredicate::eq, value,
        b.make<arith::ConstantOp>(b.getZeroAttr(value.getType())));
    divisor = b.make<arith::SelectOp>(
        isZero, b.make<arith::ConstantOp>(b.getOneAttr(value.getType())),
        value);
  }
  return b.vectorize(op, operands, lanes);
}

/// Scalars if the position is uniform, and otherwise vectors.
Values Evaluator::evaluateYields(Region &region, const Position &at) {
  return llvm::map_to_vector(
      region.front().getTerminator()->getOperands(), [&](Value yielded) {
        return isUniform(at) ? readValue(yielded, at)
                             : b.toVector(read(yielded, at), lanes.width);
      });
}

/// A scalar that is true only if all lanes of `mask` are on, or all are off.
static Value findAllAre(KernelBuilder &b, Value mask, bool areOn) {
  int64_t width = cast<VectorType>(mask.getType()).getNumElements();
  Value yes = b.isLess(0, 1), no = b.isLess(1, 0);
  if (matchPattern(mask, m_One()) || matchPattern(mask, m_Zero()))
    return matchPattern(mask, m_One()) == areOn ? yes : no;
  if (auto first = mask.getDefiningOp<vector::CreateMaskOp>()) {
    Dim count = toDim(first.getOperand(0));
    return areOn ? b.isLess(width - 1, count) : b.isLess(count, 1);
  }
  if (auto same = mask.getDefiningOp<vector::BroadcastOp>())
    return b.make<arith::XOrIOp>(same.getSource(), areOn ? no : yes);
  if (auto flipped = mask.getDefiningOp<arith::XOrIOp>();
      flipped && matchPattern(flipped.getRhs(), m_One()))
    return findAllAre(b, flipped.getLhs(), !areOn);
  auto both = mask.getDefiningOp<arith::AndIOp>();
  if (!both)
    return no;
  Value lhs = findAllAre(b, both.getLhs(), areOn);
  Value rhs = findAllAre(b, both.getRhs(), areOn);
  return areOn ? b.make<arith::AndIOp>(lhs, rhs)
               : b.make<arith::OrIOp>(lhs, rhs);
}

/// Each level of nested branches that bypasses masks repeats all within it.
static bool hasFewBranches(Operation *op) {
  constexpr int kMaxBranches = 7;
  int count = 0;
  op->walk([&](tile::WhereOp) { ++count; });
  return count <= kMaxBranches;
}

Evaluator::Results Evaluator::evaluateBranch(Operation *op,
                                             const Position &at) {
  Lanes condition = read(op->getOperand(0), at);
  auto evaluateSide = [&](unsigned side) {
    return nest().evaluateYields(op->getRegion(side), at);
  };
  auto choose = [&](Value holds, function_ref<Values()> otherwise) {
    return Results(
        ArrayRef(b.branch(holds, [&] { return evaluateSide(0); }, otherwise)));
  };
  if (condition.isUniform())
    return choose(condition.value, [&] { return evaluateSide(1); });
  auto blend = [&] { return blendSides(op, at, condition.value); };
  if (!lowering.bypassesMasks || lanes.mask || !hasFewBranches(op))
    return Results(ArrayRef(blend()));
  return choose(findAllAre(b, condition.value, true), [&] {
    return b.branch(
        findAllAre(b, condition.value, false), [&] { return evaluateSide(1); },
        blend);
  });
}

/// Where lanes disagree, each side runs for its own, if it has any.
Values Evaluator::blendSides(Operation *op, const Position &at,
                             Value condition) {
  auto evaluateSide = [&](unsigned side, LaneSet active) {
    return nest(active).evaluateYields(op->getRegion(side), at);
  };
  auto evaluateWhere = [&](unsigned side, Value mask) {
    if (llvm::all_of(
            op->getRegion(side).front().getTerminator()->getOperands(),
            [](Value tile) { return matchPattern(tile, m_Constant()); }))
      return evaluateSide(side, lanes);
    if (lanes.mask)
      mask = b.make<arith::AndIOp>(mask, lanes.mask);
    return b.branch(
        b.make<vector::ReductionOp>(vector::CombiningKind::OR, mask),
        [&] { return evaluateSide(side, {lanes.width, mask}); },
        [&] {
          return llvm::map_to_vector(op->getResults(), [&](Value result) {
            return b.make<arith::ConstantOp>(b.getZeroAttr(
                VectorType::get(lanes.width, getElementTypeOrSelf(result))));
          });
        });
  };
  Value allOn = b.createSplat(b.getI1Type(), 1, lanes.width);
  Values onTrue = evaluateWhere(0, condition);
  Values onFalse = evaluateWhere(1, b.make<arith::XOrIOp>(condition, allOn));

  Values blended;
  for (auto [first, second] : llvm::zip_equal(onTrue, onFalse))
    blended.push_back(b.make<arith::SelectOp>(condition, first, second));
  return blended;
}

Evaluator::Results Evaluator::evaluateLoop(scf::ForOp loop,
                                           const Position &at) {
  Values inits = llvm::map_to_vector(loop.getInitArgs(), [&](Value init) {
    return isUniform(at) ? readValue(init, at)
                         : b.toVector(read(init, at), lanes.width);
  });
  auto step = [&](const Dim &index, ValueRange carried) {
    Evaluator body = nest();
    body.define(loop.getInductionVar(), index);
    for (auto [argument, value] :
         llvm::zip_equal(loop.getRegionIterArgs(), carried))
      body.define(argument, value);
    return body.evaluateYields(loop.getRegion(), at);
  };
  return Results(ArrayRef(
      b.loop(get(loop.getLowerBound()).base, get(loop.getUpperBound()).base,
             *getConstantIntValue(loop.getStep()), inits, step)));
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

Shape Evaluator::getOrigin(Operation *access) {
  return llvm::map_to_vector<4>(
      codegen::getOrigin(access), [&](OpFoldResult index) {
        std::optional<int64_t> constant = getConstantIntValue(index);
        return constant ? Dim(*constant) : get(cast<Value>(index)).base;
      });
}

Lanes Evaluator::locate(ArrayRef<Mode> modes, Lanes index) {
  Lanes address;
  for (const Mode &mode : llvm::reverse(modes)) {
    Lanes digit = index;
    if (&mode != modes.begin())
      std::tie(index, digit) = b.divide(index, translate(mode.size), lanes);
    if (mode.stride != 0)
      address = b.add(address, b.multiply(digit, translate(mode.stride), lanes),
                      lanes);
  }
  return address;
}

Lanes Evaluator::locate(Operation *access, const Position &at) {
  const View &view = lowering.plan.getSlice(access).view;
  Position indices(view.axes.size() - at.size());
  indices.append(at);
  Lanes address = translate(view.offset);
  for (auto [modes, first, index] :
       llvm::zip_equal(view.axes, getOrigin(access), indices))
    address = b.add(address, locate(modes, b.add(first, index, lanes)), lanes);
  return address;
}

bool Evaluator::isWithin(const Lanes &index, const Dim &extent,
                         int64_t size) const {
  if (extent == size ||
      (index.base + index.step * (lanes.width - 1) + 1).isAtMost(extent))
    return true;
  return llvm::any_of(bounds, [&](const std::pair<Lanes, Dim> &bound) {
    return bound.first == index && bound.second.isAtMost(extent);
  });
}

Evaluator::Guard Evaluator::getGuard(Value tile, ArrayRef<Dim> extents,
                                     Value mask, const Position &at) {
  Guard guard{nullptr, lanes};
  auto require = [&](Value holds) {
    Value &all =
        isa<VectorType>(holds.getType()) ? guard.lanes.mask : guard.condition;
    all = all ? b.make<arith::AndIOp>(all, holds) : holds;
  };
  for (auto [index, extent, size] :
       llvm::zip_equal(at, extents, tile::getShape(tile))) {
    if (isWithin(index, extent, size))
      continue;
    Dim left = translate(extent) - index.base;
    if (index.isUniform() || (isMultiple(index.base, lanes.width) &&
                              isWholeRuns(extent, lanes.width)))
      require(b.isLess(0, left));
    else
      require(b.make<vector::CreateMaskOp>(
          VectorType::get(lanes.width, b.getI1Type()), b.materialize(left)));
  }
  if (mask)
    require(readValue(mask, at));
  return guard;
}

Value Evaluator::load(Buffer buffer, Lanes address, const Guard &guard) {
  // Lanes that share an address still differ in whether they are zero.
  if (address.isUniform() && guard.lanes != lanes)
    address = b.toVector(address, lanes.width);
  if (!guard.condition)
    return b.load(buffer, address, guard.lanes);
  Type type = buffer.elementType;
  if (!address.isUniform())
    type = VectorType::get(lanes.width, type);
  return b.branch(
      guard.condition,
      [&] { return Values{b.load(buffer, address, guard.lanes)}; },
      [&] {
        return Values{b.make<arith::ConstantOp>(b.getZeroAttr(type))};
      })[0];
}

void Evaluator::store(Value elements, Buffer buffer, Lanes address,
                      const Position &at, const Guard &guard) {
  if (address.isUniform() && !isUniform(at))
    address = b.toVector(address, lanes.width);
  b.when(guard.condition ? guard.condition : b.isLess(0, 1),
         [&] { b.store(elements, buffer, address, guard.lanes); });
}

void Evaluator::store(tile::StoreOp op, Value elements, const Position &at) {
  const Slice &slice = lowering.plan.getSlice(op);
  Guard guard = getGuard(op.getTile(), slice.extents, slice.mask, at);
  b.setLoc(op.getLoc());
  store(elements, lowering.getBuffer(op), locate(op, at), at, guard);
}

void Evaluator::scatter(tile::ScatterOp op, const Position &at) {
  Guard guard =
      getGuard(op.getTile(), getExtents(op, b.analysis), op.getMask(), at);
  Value elements = readValue(op.getTile(), at);
  store(elements, lowering.getBuffer(op), read(op.getIndices(), at), at, guard);
}

/// Has `change` give the next value at `index` from the old one, until no other
/// thread comes between. Returns the old one.
static Value updateInLoop(KernelBuilder &b, Value buffer, Value index,
                          function_ref<Value(Value)> change) {
  auto loop = memref::GenericAtomicRMWOp::create(b, buffer, index);
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(&loop.getAtomicBody().front());
  memref::AtomicYieldOp::create(b, change(loop.getCurrentValue()));
  return loop;
}

/// Not every target can add these, or exchange them as floats.
static Value addNarrowFloat(KernelBuilder &b, Value bits, Value index,
                            Value term) {
  Type type = term.getType();
  Value wide = b.convert<arith::ExtFOp>(term, b.getF32Type());
  Value old = updateInLoop(b, bits, index, [&](Value before) {
    Value sum = b.make<arith::AddFOp>(
        wide, b.convert<arith::ExtFOp>(
                  b.convert<arith::BitcastOp>(before, type), b.getF32Type()));
    return b.convert<arith::BitcastOp>(b.convert<arith::TruncFOp>(sum, type),
                                       before.getType());
  });
  return b.convert<arith::BitcastOp>(old, type);
}

Value Evaluator::update(tile::AtomicOp op, const Position &at) {
  auto run = [&]() -> Values {
    Evaluator nested = nest();
    Value element = nested.readValue(op.getTile(), at);
    Value index = nested.readValue(op.getIndices(), at);
    if (element.getType().isF16() || element.getType().isBF16())
      return {addNarrowFloat(
          b, lowering.getBuffer(op.getBuffer(), b.getI16Type()).memref, index,
          element)};
    Value buffer = lowering.getBuffer(op).memref;
    if (!op.getExpected())
      return {
          memref::AtomicRMWOp::create(b, op.getKind(), element, buffer, index)};
    Value expected = nested.readValue(op.getExpected(), at);
    return {updateInLoop(b, buffer, index, [&](Value old) {
      Value matches =
          b.make<arith::CmpIOp>(arith::CmpIPredicate::eq, old, expected);
      return b.make<arith::SelectOp>(matches, element, old);
    })};
  };
  return b.branch(op.getMask() ? readValue(op.getMask(), at) : b.isLess(0, 1),
                  run, [&] {
                    return Values{b.make<arith::ConstantOp>(
                        b.getZeroAttr(getElementTypeOrSelf(op.getTile())))};
                  })[0];
}

} // namespace kiln::codegen
