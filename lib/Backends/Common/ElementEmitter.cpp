// Follows positions through tensors, and emits the bodies of linalg ops on
// vectors.

#include "kiln/Backends/Common/ElementEmitter.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/SaveAndRestore.h"

namespace kiln::codegen {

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

Lanes ElementEmitter::readBroadcast(Value tensor, const Position &position) {
  ArrayRef<int64_t> shape = getTensorType(tensor).getShape();
  Position own(ArrayRef(position).take_back(shape.size()));
  for (auto [index, size] : llvm::zip_equal(own, shape))
    if (size == 1)
      index = Lanes();
  return read(tensor, own);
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

void ElementEmitter::defineSums(const Contraction &c, const Position &loops,
                                Value sums) {
  if (!c.startsAtZero)
    sums = b.vectorize(getCombiner(c.op), {read(c.getInit(), loops), sums},
                       lanes)[0]
               .value;
  define(c.op->getResult(0), sums);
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
  return reduce(op, loops, reduced, inits);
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

} // namespace kiln::codegen
