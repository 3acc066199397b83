// Emits the bodies of linalg ops on vectors, and their reductions as loops.

#include "ElementEmitter.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/SaveAndRestore.h"

namespace kiln::loops {

/// Independent chains of a reduction, enough to hide an addition's latency.
constexpr int64_t kPartialResults = 4;
/// A window up to this wide is written out in full.
constexpr int64_t kMaxUnrolledWindow = 3;
/// The most terms that one lane adds up in f32.
constexpr int64_t kSumBlock = 256;

static bool isUniform(ArrayRef<Lanes> position) {
  return llvm::all_of(position, std::mem_fn(&Lanes::isUniform));
}

static Type getSignlessType(Type type) {
  return type.isInteger(1) || type.isIndex() ? type : getStorageType(type);
}

/// Whether `op` may add up more than `block` terms of f32.
static bool isLongSum(linalg::GenericOp op, ArrayRef<Loop> reduced,
                      int64_t block) {
  auto sum = dyn_cast_if_present<arith::AddFOp>(getCombiner(op));
  return sum && sum.getType().isF32() && !getTripCount(reduced).isAtMost(block);
}

ElementEmitter ElementEmitter::on(LaneSet others) const {
  ElementEmitter copy = *this;
  copy.lanes = others;
  copy.team = nullptr;
  return copy;
}

//===----------------------------------------------------------------------===//
// Positions
//===----------------------------------------------------------------------===//

Lanes ElementEmitter::apply(AffineExpr index, const Position &loops) {
  if (auto loop = dyn_cast<AffineDimExpr>(index))
    return loops[loop.getPosition()];
  if (auto constant = dyn_cast<AffineConstantExpr>(index))
    return Dim(constant.getValue());
  auto binary = cast<AffineBinaryOpExpr>(index);
  Lanes lhs = apply(binary.getLHS(), loops),
        rhs = apply(binary.getRHS(), loops);
  switch (index.getKind()) {
  case AffineExprKind::Add:
    return b.add(lhs, rhs, lanes);
  case AffineExprKind::Mul:
    return b.multiply(lhs, rhs.base, lanes);
  case AffineExprKind::FloorDiv:
    return b.combine<arith::FloorDivSIOp>(lhs, rhs, lanes);
  case AffineExprKind::CeilDiv:
    return b.combine<arith::CeilDivSIOp>(lhs, rhs, lanes);
  default:
    Lanes quotient = b.combine<arith::FloorDivSIOp>(lhs, rhs, lanes);
    return b.add(lhs, b.multiply(quotient, -rhs.base, lanes), lanes);
  }
}

Position ElementEmitter::apply(ArrayRef<AffineExpr> indices,
                               const Position &loops) {
  return llvm::map_to_vector<4>(
      indices, [&](AffineExpr index) { return apply(index, loops); });
}

Lanes ElementEmitter::getAddress(Value tensor, const Position &position) {
  Lanes address;
  for (auto [index, stride] :
       llvm::zip_equal(position, b.analysis.getStrides(tensor)))
    address = b.add(address, b.multiply(index, stride, lanes), lanes);
  return address;
}

//===----------------------------------------------------------------------===//
// Tensors
//===----------------------------------------------------------------------===//

Lanes ElementEmitter::read(const Access &access, const Position &loops) {
  return read(access.tensor, apply(access.indices, loops));
}

Lanes ElementEmitter::readTogether(const Access &access, const Position &loops,
                                   const Team &members) {
  llvm::SaveAndRestore together(team, &members);
  return read(access, loops);
}

Lanes ElementEmitter::read(Value tensor, const Position &position) {
  if (defined && defined->first == tensor)
    return defined->second;
  LaneSet readers = isUniform(position) ? LaneSet() : lanes;
  for (const Known &entry : llvm::reverse(known))
    if (entry.tensor == tensor && entry.lanes == readers &&
        entry.position == position)
      return entry.element;

  Operation *op = tensor.getDefiningOp();
  if (!op)
    return b.load(b.getArgument(tensor), getAddress(tensor, position), lanes);
  if (isa<tensor::EmptyOp>(op))
    return b.make<arith::ConstantOp>(
        b.getZeroAttr(getSignlessType(getElementTypeOrSelf(tensor))));
  if (auto fill = dyn_cast<linalg::FillOp>(op)) {
    Frame outside;
    return getScalar(fill.value(), outside);
  }
  if (isa<tensor::CollapseShapeOp>(op))
    return readCollapsed(op, position);

  auto generic = cast<linalg::GenericOp>(op);
  auto result = cast<OpResult>(tensor);
  Results elements = evaluate(generic, result, position);
  AffineMap map = generic.getIndexingMapMatchingResult(result);
  for (auto [sibling, element] : llvm::zip_equal(op->getResults(), elements))
    if (generic.getIndexingMapMatchingResult(sibling) == map)
      known.push_back({sibling, position, readers, element});
  return elements[result.getResultNumber()];
}

Lanes ElementEmitter::readCollapsed(Operation *op, const Position &position) {
  auto collapse = cast<tensor::CollapseShapeOp>(op);
  Shape sizes = b.analysis.getShape(collapse.getSrc());
  Position source(sizes.size());
  for (auto [group, flat] :
       llvm::zip_equal(collapse.getReassociationIndices(), position)) {
    Lanes rest = flat;
    for (int64_t axis : llvm::reverse(ArrayRef(group).drop_front())) {
      if (sizes[axis] == 1)
        continue;
      source[axis] = b.combine<arith::RemUIOp>(rest, sizes[axis], lanes);
      rest = b.combine<arith::DivUIOp>(rest, sizes[axis], lanes);
    }
    source[group.front()] = rest;
  }
  return read(collapse.getSrc(), source);
}

void ElementEmitter::write(unsigned index, const Access &access,
                           const Position &loops) {
  store(b.toValue(read(access, loops), lanes.width), index, access, loops);
}

void ElementEmitter::store(Value element, unsigned index, const Access &access,
                           const Position &loops) {
  Position position = apply(access.indices, loops);
  Value result = b.analysis.kernel.front().getTerminator()->getOperand(index);
  if (auto pad = result.getDefiningOp<tensor::PadOp>())
    for (auto [at, low] : llvm::zip_equal(position, pad.getStaticLow()))
      at.base = at.base + low;
  b.store(element, b.getResult(index), getAddress(result, position), lanes);
}

ElementEmitter::Results ElementEmitter::evaluate(linalg::GenericOp op,
                                                 OpResult result,
                                                 const Position &position) {
  AffineMap map = op.getIndexingMapMatchingResult(result);
  Position loops(op.getNumLoops());
  for (auto [index, at] : llvm::zip_equal(map.getResults(), position))
    if (auto loop = dyn_cast<AffineDimExpr>(index))
      loops[loop.getPosition()] = at;
  Loops reduced;
  if (map.getNumDims() > 0 && !map.isPermutation())
    for (auto [loop, size] : llvm::enumerate(b.analysis.getLoopSizes(op)))
      if (!map.isFunctionOfDim(loop) && size != 1)
        reduced.push_back({static_cast<unsigned>(loop), size});

  Results inits;
  for (OpOperand &init : op.getDpsInitsMutable())
    inits.push_back(
        reduced.empty() && !op.payloadUsesValueFromOperand(&init)
            ? Lanes()
            : read(
                  init.get(),
                  apply(op.getMatchingIndexingMap(&init).getResults(), loops)));
  if (reduced.empty())
    return evaluateBody(op, loops, inits);
  if (team && getCombiner(op))
    return {reduceInTeam(op, loops, reduced, inits[0])};
  if (isUniform(position) && getCombiner(op))
    return {reduceInParallel(op, loops, reduced, inits[0])};

  Values accumulators = llvm::map_to_vector(inits, [&](const Lanes &init) {
    return isUniform(position) ? init.value : b.toVector(init, lanes.width);
  });
  if (!isLongSum(op, reduced, kSumBlock))
    return Results(ArrayRef(reduceInOrder(op, loops, reduced, accumulators)));
  Value zero = b.createSplat(b.getF32Type(), -0.0, lanes.width);
  return {sumAccurately(loops, reduced, kSumBlock, accumulators[0],
                        [&](const Position &first, ArrayRef<Loop> block) {
                          return reduceInOrder(op, first, block, zero)[0];
                        })};
}

//===----------------------------------------------------------------------===//
// Scalars
//===----------------------------------------------------------------------===//

ElementEmitter::Results
ElementEmitter::evaluateBody(linalg::GenericOp op, const Position &loops,
                             ArrayRef<Lanes> accumulators) {
  Frame frame;
  frame.loops = loops;
  for (OpOperand *input : op.getDpsInputOperands()) {
    if (!op.payloadUsesValueFromOperand(input))
      continue;
    Lanes element =
        isa<ShapedType>(input->get().getType())
            ? read(input->get(),
                   apply(op.getMatchingIndexingMap(input).getResults(), loops))
            : getScalar(input->get(), frame);
    frame.scalars[op.getMatchingBlockArgument(input)] = element;
  }
  for (auto [argument, accumulator] :
       llvm::zip_equal(op.getRegionOutputArgs(), accumulators))
    frame.scalars[argument] = accumulator;
  return evaluateBlock(*op.getBody(), frame);
}

ElementEmitter::Results ElementEmitter::evaluateBlock(Block &block,
                                                      Frame &frame) {
  for (Operation &op : block.without_terminator())
    for (auto [result, value] :
         llvm::zip_equal(op.getResults(), evaluateOp(&op, frame)))
      frame.scalars[result] = value;
  return llvm::map_to_vector<1>(
      block.getTerminator()->getOperands(),
      [&](Value yielded) { return getScalar(yielded, frame); });
}

/// A scalar of the body, or one that it takes from the kernel around it.
Lanes ElementEmitter::getScalar(Value scalar, Frame &frame) {
  if (auto found = frame.scalars.find(scalar); found != frame.scalars.end())
    return found->second;
  if (scalar.getType().isIndex())
    return b.analysis.getIndex(scalar);
  auto result = cast<OpResult>(scalar);
  return evaluateOp(result.getOwner(), frame)[result.getResultNumber()];
}

ElementEmitter::Results ElementEmitter::evaluateOp(Operation *op,
                                                   Frame &frame) {
  auto getScalars = [&](ValueRange values) {
    return llvm::map_to_vector<4>(
        values, [&](Value value) { return getScalar(value, frame); });
  };
  if (auto index = dyn_cast<linalg::IndexOp>(op))
    return {frame.loops[index.getDim()]};
  if (auto dim = dyn_cast<tensor::DimOp>(op))
    return {b.analysis.getIndex(dim.getResult())};
  if (auto extract = dyn_cast<tensor::ExtractOp>(op))
    return {read(extract.getTensor(), getScalars(extract.getIndices()))};
  if (auto branch = dyn_cast<scf::IfOp>(op))
    return evaluateIf(branch, frame);
  return b.vectorize(op, getScalars(op->getOperands()), lanes);
}

/// Where lanes disagree, each side runs for its own, if it has any, and the
/// results are blended.
ElementEmitter::Results ElementEmitter::evaluateIf(scf::IfOp op, Frame &frame) {
  if (op.getNumResults() == 0)
    return {};
  Lanes condition = getScalar(op.getCondition(), frame);
  auto toValues = [&](ArrayRef<Lanes> results) {
    return llvm::map_to_vector(results, [&](const Lanes &result) {
      return isUniform(frame.loops) ? b.toValue(result, 1)
                                    : b.toVector(result, lanes.width);
    });
  };
  auto evaluateSide = [&](Block *side, LaneSet active) {
    return toValues(on(active).evaluateBlock(*side, frame));
  };
  if (condition.isUniform())
    return Results(ArrayRef(b.branch(
        condition.value, [&] { return evaluateSide(op.thenBlock(), lanes); },
        [&] { return evaluateSide(op.elseBlock(), lanes); })));

  auto evaluateWhere = [&](Block *side, Value mask) {
    if (lanes.mask)
      mask = b.make<arith::AndIOp>(mask, lanes.mask);
    if (llvm::all_of(side->without_terminator(),
                     llvm::IsaPred<arith::ConstantOp>))
      return evaluateSide(side, lanes);
    return b.branch(
        b.make<vector::ReductionOp>(vector::CombiningKind::OR, mask),
        [&] { return evaluateSide(side, {lanes.width, mask}); },
        [&] {
          return llvm::map_to_vector(op.getResultTypes(), [&](Type type) {
            return b.make<arith::ConstantOp>(b.getZeroAttr(
                VectorType::get(lanes.width, getSignlessType(type))));
          });
        });
  };
  Value allOn = b.createSplat(b.getI1Type(), 1, lanes.width);
  Values onTrue = evaluateWhere(op.thenBlock(), condition.value);
  Values onFalse = evaluateWhere(op.elseBlock(),
                                 b.make<arith::XOrIOp>(condition.value, allOn));
  Results blended;
  for (auto [first, second] : llvm::zip_equal(onTrue, onFalse))
    blended.push_back(b.make<arith::SelectOp>(condition.value, first, second));
  return blended;
}

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

/// Cuts the reduced loops into blocks of at most `block` iterations, and adds
/// the sum of each to `totals`, a vector of f64.
Value ElementEmitter::sumInBlocks(Position loops, ArrayRef<Loop> reduced,
                                  int64_t block, Value totals,
                                  Reducer sumBlock) {
  const Loop &loop = reduced.front();
  int64_t inside =
      getTripCount(reduced.drop_front()).getConstant().value_or(block + 1);
  int64_t step = std::max<int64_t>(block / std::max<int64_t>(inside, 1), 1);
  return b.loop(0, loop.size, step, totals, [&](const Dim &i, ValueRange in) {
    loops[loop.position] = i;
    if (inside > block)
      return Values{
          sumInBlocks(loops, reduced.drop_front(), block, in[0], sumBlock)};
    Loops part(reduced);
    part.front().size = Dim::floorDiv(loop.size, step) * step == loop.size
                            ? step
                            : b.pin(Dim::min(loop.size - i, step));
    Value sum = b.make<arith::ExtFOp>(totals.getType(), sumBlock(loops, part));
    return Values{b.make<arith::AddFOp>(in[0], sum)};
  })[0];
}

/// A sum of f32 whose error does not grow with its length.
Value ElementEmitter::sumAccurately(const Position &loops,
                                    ArrayRef<Loop> reduced, int64_t block,
                                    Value init, Reducer sumBlock) {
  auto type = cast<VectorType>(init.getType());
  Value totals = b.make<arith::ExtFOp>(type.clone(b.getF64Type()), init);
  return b.make<arith::TruncFOp>(
      type, sumInBlocks(loops, reduced, block, totals, sumBlock));
}

/// Each lane reduces its own elements, one after another.
Values ElementEmitter::reduceInOrder(linalg::GenericOp op, Position loops,
                                     ArrayRef<Loop> reduced,
                                     ValueRange accumulators) {
  if (reduced.empty()) {
    Results next = on(lanes).evaluateBody(
        op, loops, llvm::map_to_vector<1>(accumulators, [](Value value) {
          return Lanes(value);
        }));
    return llvm::map_to_vector(next, [&](const Lanes &value) {
      return isUniform(loops) ? value.value : b.toVector(value, lanes.width);
    });
  }
  const Loop &loop = reduced.front();
  Dim start = loops[loop.position].base;
  bool isShort = loop.size.isAtMost(kMaxUnrolledWindow) && reduced.size() <= 2;
  return b.unrolledLoop(
      loop.size, isShort ? kMaxUnrolledWindow : 1, accumulators,
      [&](const Dim &i, int64_t, ValueRange carried) {
        loops[loop.position] = start + i;
        return reduceInOrder(op, loops, reduced.drop_front(), carried);
      });
}

/// Spreads the innermost reduced loop over the lanes of several accumulators.
Values ElementEmitter::reduceAlongLanes(linalg::GenericOp op, Position loops,
                                        ArrayRef<Loop> reduced,
                                        ValueRange accumulators) {
  const Loop &loop = reduced.front();
  Dim start = loops[loop.position].base;
  if (reduced.size() > 1)
    return b.loop(
        0, loop.size, 1, accumulators, [&](const Dim &i, ValueRange carried) {
          loops[loop.position] = start + i;
          return reduceAlongLanes(op, loops, reduced.drop_front(), carried);
        });

  int64_t width = cast<VectorType>(accumulators[0].getType()).getNumElements();
  auto accumulate = [&](const Dim &first, LaneSet active, Value accumulator) {
    loops[loop.position] = Lanes(start + first, 1);
    return b.toVector(on(active).evaluateBody(op, loops, Lanes(accumulator))[0],
                      width);
  };
  auto [vectors, left] = b.divide(loop.size, width);
  Values partial =
      b.unrolledLoop(vectors, std::ssize(accumulators), accumulators,
                     [&](const Dim &i, int64_t copy, ValueRange carried) {
                       Values next(carried);
                       next[copy] =
                           accumulate(i * width, {width}, carried[copy]);
                       return next;
                     });
  partial[0] = b.branch(
      b.isLess(0, left),
      [&] {
        Value mask = b.make<vector::CreateMaskOp>(
            VectorType::get(width, b.getI1Type()), b.materialize(left));
        Value last = accumulate(vectors * width, {width, mask}, partial[0]);
        return Values{b.make<arith::SelectOp>(mask, last, partial[0])};
      },
      [&] { return Values{partial[0]}; })[0];
  return partial;
}

/// All lanes work on one reduction, whose terms may come in any order.
Lanes ElementEmitter::reduceInParallel(linalg::GenericOp op,
                                       const Position &loops,
                                       ArrayRef<Loop> reduced,
                                       const Lanes &init) {
  Operation *combiner = getCombiner(op);
  TypedAttr identity = *arith::getNeutralElement(combiner);
  int64_t width = b.getVectorWidth(identity.getType());
  Value start = b.toVector(b.make<arith::ConstantOp>(identity), width);
  auto combine = [&](const Lanes &lhs, const Lanes &rhs) {
    return b.vectorize(combiner, {lhs, rhs}, {width})[0].value;
  };
  auto reduceToVector = [&](const Position &first, ArrayRef<Loop> block) {
    bool isShort = block.back().size.isAtMost(kPartialResults * width);
    Values partial = reduceAlongLanes(
        op, first, block, Values(isShort ? 1 : kPartialResults, start));
    for (size_t i = 0; i + 1 < partial.size(); i += 2)
      partial.push_back(combine(partial[i], partial[i + 1]));
    return partial.back();
  };
  Value total = isLongSum(op, reduced, kSumBlock * width)
                    ? sumAccurately(loops, reduced, kSumBlock * width, start,
                                    reduceToVector)
                    : reduceToVector(loops, reduced);
  total = b.reduceLanes(total, combine);
  return combine(init, b.make<vector::ExtractOp>(total, 0));
}

/// The members take the terms in turn. Where the lanes have no positions of
/// their own, they take neighbouring terms of the innermost loop.
Lanes ElementEmitter::reduceInTeam(linalg::GenericOp op, Position loops,
                                   ArrayRef<Loop> reduced, const Lanes &init) {
  Operation *combiner = getCombiner(op);
  bool spreadsTerms = isUniform(loops);
  LaneSet all = spreadsTerms ? LaneSet{team->width} : lanes;
  Value start =
      b.toVector(b.make<arith::ConstantOp>(*arith::getNeutralElement(combiner)),
                 all.width);
  const Loop &inner = reduced.back();
  Loops steps(reduced);
  if (spreadsTerms)
    steps.back().size = Dim::ceilDiv(inner.size, all.width);

  auto accumulate = [&](const Dim &step, Value accumulator) {
    Position term = loops;
    b.delinearize(step, steps, term);
    LaneSet active = all;
    if (Lanes &at = term[inner.position]; spreadsTerms) {
      at = {at.base * all.width, 1};
      if (steps.back().size * all.width != inner.size)
        active.mask = b.make<vector::CreateMaskOp>(
            VectorType::get(all.width, b.getI1Type()),
            b.materialize(inner.size - at.base));
    }
    Value next = b.toVector(
        on(active).evaluateBody(op, term, Lanes(accumulator))[0], all.width);
    return active.mask ? b.make<arith::SelectOp>(active.mask, next, accumulator)
                       : next;
  };
  Dim count = getTripCount(steps);
  auto [rounds, left] = b.divide(count, team->size);
  auto reduceRounds = [&](const Position &first, ArrayRef<Loop> block) {
    return b.unrolledLoop(
        block[0].size, team->unroll, start,
        [&](const Dim &i, int64_t, ValueRange in) {
          Dim round = first[0].base + i;
          return Values{accumulate(round * team->size + team->member, in[0])};
        })[0];
  };
  Loop round{0, rounds};
  Value total =
      isLongSum(op, round, kSumBlock)
          ? sumAccurately(Position(1), round, kSumBlock, start, reduceRounds)
          : reduceRounds(Position(1), round);
  if (left != 0)
    total = b.branch(
        b.isLess(team->member, left),
        [&] { return Values{accumulate(count - left + team->member, total)}; },
        [&] { return Values{total}; })[0];

  auto combine = [&](const Lanes &lhs, const Lanes &rhs) {
    return b.vectorize(combiner, {lhs, rhs}, {all.width})[0].value;
  };
  if (spreadsTerms)
    total = b.make<vector::ExtractOp>(b.reduceLanes(total, combine), 0);
  return combine(init, team->reduce(total, combine));
}

} // namespace kiln::loops
