// Follows positions through tensors, and emits the bodies of linalg ops on
// tiles.

#include "TileEmitter.h"

#include "kiln/Linalg/KernelSignature.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln::codegen {

//===----------------------------------------------------------------------===//
// Indices
//===----------------------------------------------------------------------===//

Element::Element(Value value) {
  if (value.getType().isIndex())
    base = toDim(value);
  else
    this->value = value;
}

bool Element::variesAlong(int64_t axis) const {
  return value ? tile::isTile(value) && tile::getShape(value)[axis] > 1
               : !steps[axis].empty();
}

TileShape TileEmitter::getShape(ArrayRef<Element> elements) const {
  TileShape shape(2, 1);
  for (const Element &element : elements)
    for (int64_t axis : {0, 1})
      if (element.variesAlong(axis))
        shape[axis] = sweeps[axis].size;
  return shape;
}

Value TileEmitter::getCoordinate(int64_t axis, size_t loop) {
  const Sweep &sweep = sweeps[axis];
  Value index = b.iota(axis, sweep.size, sweep.span.first);
  if (Dim inner = getTripCount(ArrayRef(sweep.loops).drop_front(loop + 1));
      inner != 1)
    index = b.map<arith::DivUIOp>(index, b.materialize(inner));
  if (loop == 0)
    return index;
  return b.map<arith::RemUIOp>(index, b.materialize(sweep.loops[loop].size));
}

Value TileEmitter::toValue(const Element &element) {
  if (!element.isLinear())
    return element.value;
  Value sum;
  auto addTerm = [&](Value term) {
    sum = sum ? b.map<arith::AddIOp>(sum, term) : term;
  };
  for (int64_t axis : {0, 1})
    for (auto [loop, step] : llvm::enumerate(element.steps[axis]))
      if (step == 1)
        addTerm(getCoordinate(axis, loop));
      else if (step != 0)
        addTerm(combine<arith::MulIOp>(getCoordinate(axis, loop), step).value);
  if (!sum || element.base != 0)
    addTerm(b.materialize(element.base));
  return sum;
}

static void dropZeroSteps(Element &index) {
  for (Shape &steps : index.steps)
    if (llvm::count(steps, 0) == std::ssize(steps))
      steps.clear();
}

Element TileEmitter::add(const Element &lhs, const Element &rhs) {
  if (lhs == Element())
    return rhs;
  if (!lhs.isLinear() || !rhs.isLinear())
    return combine<arith::AddIOp>(lhs, rhs);
  Element sum = lhs;
  sum.base = lhs.base + rhs.base;
  for (auto [steps, others] : llvm::zip_equal(sum.steps, rhs.steps)) {
    steps.resize(std::max(steps.size(), others.size()));
    for (auto [step, other] : llvm::zip(steps, others))
      step = step + other;
  }
  dropZeroSteps(sum);
  return sum;
}

Element TileEmitter::multiply(const Element &index, const Dim &factor) {
  if (!index.isLinear())
    return factor == 1 ? index : combine<arith::MulIOp>(index, factor);
  Element product = index;
  product.base = index.base * factor;
  for (Dim &step : llvm::concat<Dim>(product.steps[0], product.steps[1]))
    step = step * factor;
  dropZeroSteps(product);
  return product;
}

Element TileEmitter::apply(AffineExpr index, const Point &loops) {
  if (auto loop = dyn_cast<AffineDimExpr>(index))
    return loops[loop.getPosition()];
  if (auto constant = dyn_cast<AffineConstantExpr>(index))
    return Dim(constant.getValue());

  auto binary = cast<AffineBinaryOpExpr>(index);
  Element lhs = apply(binary.getLHS(), loops),
          rhs = apply(binary.getRHS(), loops);
  switch (index.getKind()) {
  case AffineExprKind::Add:
    return add(lhs, rhs);
  case AffineExprKind::Mul:
    return multiply(lhs, rhs.base);
  case AffineExprKind::FloorDiv:
    // A loop's index is not negative, and lanes within a group stay together.
    if (isa<AffineDimExpr>(binary.getLHS()) && Dim(1).isAtMost(rhs.base))
      return combine<arith::DivUIOp>(lhs, rhs);
    return combine<arith::FloorDivSIOp>(lhs, rhs);
  case AffineExprKind::CeilDiv:
    return combine<arith::CeilDivSIOp>(lhs, rhs);
  default:
    return add(lhs,
               multiply(combine<arith::FloorDivSIOp>(lhs, rhs), -rhs.base));
  }
}

Point TileEmitter::apply(ArrayRef<AffineExpr> indices, const Point &loops) {
  return llvm::map_to_vector<4>(
      indices, [&](AffineExpr index) { return apply(index, loops); });
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

Element TileEmitter::getAddress(Value tensor, const Point &point) {
  Element address;
  for (auto [index, stride] :
       llvm::zip_equal(point, b.analysis.getStrides(tensor)))
    address = add(address, multiply(index, stride));
  return address;
}

Value TileEmitter::getPaddingMask(ArrayRef<int64_t> shape) {
  Value mask;
  for (auto [axis, sweep] : llvm::enumerate(sweeps)) {
    if (shape[axis] == 1 || !sweep.unpadded)
      continue;
    Value index = getCoordinate(axis, sweep.loops.size() - 1);
    Value exists = b.map<arith::CmpIOp>(arith::CmpIPredicate::slt, index,
                                        b.materialize(*sweep.unpadded));
    mask = mask ? b.map<arith::AndIOp>(mask, exists) : exists;
  }
  return mask;
}

Slice TileEmitter::getSlice(Value buffer, Type elementType,
                            const Element &address) {
  Slice slice{{buffer, elementType, address.base, {{}, {}}},
              {0, 0},
              getShape(address),
              {1, 1}};
  for (auto [axis, sweep] : llvm::enumerate(sweeps)) {
    if (!address.variesAlong(axis))
      continue;
    for (auto [loop, step] : llvm::zip_equal(sweep.loops, address.steps[axis]))
      slice.view.axes[axis].push_back({loop.size, step});
    slice.origin[axis] = sweep.span.first;
    slice.extents[axis] = sweep.span.count;
  }
  slice.mask = getPaddingMask(slice.shape);
  return slice;
}

static bool liesByColumns(const Slice &slice) {
  auto isContiguous = [](const Modes &axis) { return axis.back().stride == 1; };
  return !slice.mask && !llvm::is_contained(slice.shape, 1) &&
         isContiguous(slice.view.axes[0]) && !isContiguous(slice.view.axes[1]);
}

Value TileEmitter::load(Value argument, const Element &address) {
  Value buffer = b.getArgument(argument);
  Type type = getSignlessType(getElementTypeOrSelf(argument));
  if (address.isLinear()) {
    Slice slice = getSlice(buffer, type, address);
    // A task that loops has no threads to lay out, and loads along memory.
    if (!spreading.tiling || !spreading.tiling->task || !liesByColumns(slice))
      return b.load(slice);
    std::swap(slice.view.axes[0], slice.view.axes[1]);
    std::swap(slice.origin[0], slice.origin[1]);
    std::swap(slice.shape[0], slice.shape[1]);
    std::swap(slice.extents[0], slice.extents[1]);
    return b.transpose(b.load(slice));
  }
  Shape extents(2, 1);
  for (int64_t axis : {0, 1})
    if (address.variesAlong(axis))
      extents[axis] = sweeps[axis].span.count;
  return b.gather(buffer, type, address.value, extents,
                  getPaddingMask(tile::getShape(address.value)));
}

void TileEmitter::store(Value value, Value buffer, const Element &address) {
  assert(address.isLinear() && "results are stored at affine positions");
  Slice slice = getSlice(buffer, getElementTypeOrSelf(value), address);
  // A tile may have more rows than the one that a sweep over no loops has.
  TileBuilder::join(slice.shape, value);
  b.store(value, slice);
}

void TileEmitter::write(ArrayRef<Access> results, const Point &loops) {
  Values values = llvm::map_to_vector(results, [&](const Access &result) {
    return toValue(read(result, loops));
  });
  for (auto [index, access] : llvm::enumerate(results)) {
    Point point = apply(access.indices, loops);
    Value result = b.analysis.kernel.front().getTerminator()->getOperand(index);
    if (auto pad = result.getDefiningOp<tensor::PadOp>())
      for (auto [at, low] : llvm::zip_equal(point, pad.getStaticLow()))
        at.base = at.base + low;
    store(values[index], b.getResult(index), getAddress(result, point));
  }
}

//===----------------------------------------------------------------------===//
// Tensors
//===----------------------------------------------------------------------===//

Element TileEmitter::read(const Access &access, const Point &point) {
  return read(access.tensor, apply(access.indices, point));
}

Element TileEmitter::readBroadcast(Value tensor, const Point &point) {
  ArrayRef<int64_t> shape = getTensorType(tensor).getShape();
  Point own(ArrayRef(point).take_back(shape.size()));
  for (auto [index, size] : llvm::zip_equal(own, shape))
    if (size == 1)
      index = {};
  return read(tensor, own);
}

Element TileEmitter::read(Value tensor, const Point &point) {
  if (defined && defined->first == tensor)
    return defined->second;
  if (kept && kept->first == tensor)
    return b.load(
        getSlice(kept->second, getElementTypeOrSelf(tensor), point.back()));
  for (const Known &entry : llvm::reverse(known))
    if (entry.tensor == tensor && entry.point == point)
      return entry.element;

  Operation *op = tensor.getDefiningOp();
  if (!op)
    return load(tensor, getAddress(tensor, point));
  if (isa<tensor::EmptyOp>(op))
    return b.make<arith::ConstantOp>(
        b.getZeroAttr(getSignlessType(getElementTypeOrSelf(tensor))));
  if (auto fill = dyn_cast<linalg::FillOp>(op)) {
    Frame outside;
    return getScalar(fill.value(), outside);
  }
  if (isa<tensor::CollapseShapeOp>(op))
    return readCollapsed(op, point);

  auto generic = cast<linalg::GenericOp>(op);
  auto result = cast<OpResult>(tensor);
  Elements elements = evaluate(generic, result, point);
  AffineMap map = generic.getIndexingMapMatchingResult(result);
  for (auto [sibling, element] : llvm::zip_equal(op->getResults(), elements))
    if (generic.getIndexingMapMatchingResult(sibling) == map)
      known.push_back({sibling, point, element});
  return elements[result.getResultNumber()];
}

Element TileEmitter::readCollapsed(Operation *op, const Point &point) {
  auto collapse = cast<tensor::CollapseShapeOp>(op);
  Shape sizes = b.analysis.getShape(collapse.getSrc());
  Point source(sizes.size());
  for (auto [group, flat] :
       llvm::zip_equal(collapse.getReassociationIndices(), point)) {
    Element rest = flat;
    for (int64_t axis : llvm::reverse(ArrayRef(group).drop_front())) {
      if (sizes[axis] == 1)
        continue;
      source[axis] = combine<arith::RemUIOp>(rest, sizes[axis]);
      rest = combine<arith::DivUIOp>(rest, sizes[axis]);
    }
    source[group.front()] = rest;
  }
  return read(collapse.getSrc(), source);
}

TileEmitter::Elements TileEmitter::evaluate(linalg::GenericOp op,
                                            OpResult result,
                                            const Point &point) {
  AffineMap map = op.getIndexingMapMatchingResult(result);
  Point loops(op.getNumLoops());
  for (auto [index, at] : llvm::zip_equal(map.getResults(), point))
    if (auto loop = dyn_cast<AffineDimExpr>(index))
      loops[loop.getPosition()] = at;

  Loops reduced;
  if (map.getNumDims() > 0 && !map.isPermutation())
    for (auto [loop, size] : llvm::enumerate(b.analysis.getLoopSizes(op)))
      if (!map.isFunctionOfDim(loop) && size != 1)
        reduced.push_back({static_cast<unsigned>(loop), size});

  Elements inits;
  for (OpOperand &init : op.getDpsInitsMutable())
    inits.push_back(
        reduced.empty() && !op.payloadUsesValueFromOperand(&init)
            ? Element()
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

TileEmitter::Elements
TileEmitter::evaluateBody(linalg::GenericOp op, const Point &loops,
                          ArrayRef<Element> accumulators) {
  Frame frame;
  frame.loops = loops;
  for (OpOperand *input : op.getDpsInputOperands()) {
    if (!op.payloadUsesValueFromOperand(input))
      continue;
    Element element =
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

TileEmitter::Elements TileEmitter::evaluateBlock(Block &block, Frame &frame) {
  for (Operation &op : block.without_terminator())
    for (auto [result, value] :
         llvm::zip_equal(op.getResults(), evaluateOp(&op, frame)))
      frame.scalars[result] = value;
  return llvm::map_to_vector<1>(
      block.getTerminator()->getOperands(),
      [&](Value yielded) { return getScalar(yielded, frame); });
}

/// A scalar of the body, or one that it takes from the kernel around it.
Element TileEmitter::getScalar(Value scalar, Frame &frame) {
  if (auto found = frame.scalars.find(scalar); found != frame.scalars.end())
    return found->second;
  if (scalar.getType().isIndex())
    return b.analysis.getIndex(scalar);
  auto result = cast<OpResult>(scalar);
  return evaluateOp(result.getOwner(), frame)[result.getResultNumber()];
}

TileEmitter::Elements TileEmitter::evaluateOp(Operation *op, Frame &frame) {
  if (auto index = dyn_cast<linalg::IndexOp>(op))
    return {frame.loops[index.getDim()]};
  if (auto dim = dyn_cast<tensor::DimOp>(op))
    return {b.analysis.getIndex(dim.getResult())};
  if (auto branch = dyn_cast<scf::IfOp>(op))
    return evaluateIf(branch, frame);

  auto extract = dyn_cast<tensor::ExtractOp>(op);
  Point operands = llvm::map_to_vector<4>(
      extract ? extract.getIndices() : op->getOperands(),
      [&](Value operand) { return getScalar(operand, frame); });
  if (extract)
    return {read(extract.getTensor(), operands)};
  // Unsigned values are signless from the moment they are loaded.
  if (isa<UnrealizedConversionCastOp>(op))
    return {operands[0]};
  if (op->getResult(0).getType().isIndex()) {
    if (isa<arith::AddIOp>(op))
      return {add(operands[0], operands[1])};
    if (isa<arith::SubIOp>(op))
      return {add(operands[0], multiply(operands[1], -1))};
    if (isa<arith::MulIOp>(op) && operands[1] == operands[1].base)
      return {multiply(operands[0], operands[1].base)};
  }
  return Elements(ArrayRef(
      b.map(op, llvm::map_to_vector(operands, [&](const Element &operand) {
              return toValue(operand);
            }))));
}

TileEmitter::Elements TileEmitter::evaluateIf(scf::IfOp op, Frame &frame) {
  if (op.getNumResults() == 0)
    return {};
  Value condition = toValue(getScalar(op.getCondition(), frame));
  TileShape shape(2, 1);
  TileBuilder::join(shape, condition);
  // Only once both sides are built is the shape of the results known.
  std::array<Region, 2> sides;
  std::array<Values, 2> yielded;
  for (auto [source, side, values] :
       llvm::zip_equal(op->getRegions(), sides, yielded)) {
    OpBuilder::InsertionGuard guard(b);
    b.createBlock(&side);
    TileEmitter nested = *this;
    nested.spreading = {};
    for (const Element &element : nested.evaluateBlock(source.front(), frame))
      TileBuilder::join(shape, values.emplace_back(nested.toValue(element)));
  }
  for (auto [side, values] : llvm::zip_equal(sides, yielded)) {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToEnd(&side.front());
    for (Value &value : values)
      value = b.broadcast(value, shape);
    tile::YieldOp::create(b, values);
  }
  auto where = tile::WhereOp::create(b, ValueRange(yielded[0]).getTypes(),
                                     b.broadcast(condition, shape));
  where.getThenRegion().takeBody(sides[0]);
  where.getElseRegion().takeBody(sides[1]);
  return Elements(ArrayRef(Values(where.getResults())));
}

} // namespace kiln::codegen
