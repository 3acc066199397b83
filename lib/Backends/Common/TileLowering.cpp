// Walks a tile kernel, and rebuilds its scalars, loops and branches.

#include "kiln/Backends/Common/TileLowering.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln::codegen {

BufferKernel createLoweredKernel(func::FuncOp kernel) {
  OpBuilder builder(kernel);
  func::FuncOp function = builder.cloneWithoutRegions(kernel);
  function->removeAttr(tile::kKernelAttr);
  function.removeArgAttrsAttr();
  builder.setInsertionPointToEnd(function.addEntryBlock());
  for (BlockArgument argument : function.getArguments())
    argument.setLoc(kernel.getArgument(argument.getArgNumber()).getLoc());
  func::ReturnOp::create(builder, kernel.getLoc());
  unsigned count = kernel.getNumArguments() - 1;
  (void)function.insertArgument(
      count, MemRefType::get(ShapedType::kDynamic, builder.getI8Type()), {},
      kernel.getLoc());
  ValueRange arguments = function.getArguments();
  return {function,
          arguments.take_front(count),
          {},
          arguments[count],
          arguments.back()};
}

TileLowering::TileLowering(KernelBuilder &b, TilePlan::Options options)
    : b(b), plan(b.analysis, options) {
  for (Value argument : b.analysis.kernel.getArguments())
    if (argument.getType().isIndex())
      scalars[argument] = Dim(DimSymbol{argument});
  scalars[b.analysis.kernel.getArguments().back()] = b.task;
}

LogicalResult TileLowering::run() {
  lowerBlock(b.analysis.kernel.front());
  return failure(hasFailed);
}

InFlightDiagnostic TileLowering::refuse(Operation *op) {
  hasFailed = true;
  return emitError(op->getLoc());
}

Buffer TileLowering::getBuffer(Operation *access) const {
  Value tile = access->getNumResults() > 0 ? access->getResult(0)
                                           : access->getOperand(0);
  return getBuffer(getAccessedBuffer(access), getElementTypeOrSelf(tile));
}

Buffer TileLowering::getBuffer(Value buffer, Type elementType) const {
  buffer = getMemory(buffer);
  Value memref = isa<BlockArgument>(buffer) ? b.getArgument(buffer).memref
                                            : allocations.at(buffer);
  Type stored = getStorageType(elementType);
  if (getElementTypeOrSelf(memref) != stored)
    memref = tile::ReinterpretOp::create(
        b, cast<MemRefType>(memref.getType()).clone(stored), memref);
  return {memref, elementType};
}

std::optional<Lanes> TileLowering::findScalar(Value scalar) const {
  auto found = scalars.find(scalar);
  return found == scalars.end() ? std::nullopt : std::optional(found->second);
}

void TileLowering::lowerBlock(Block &block) {
  for (Operation &op : block)
    if (!hasFailed && !op.hasTrait<OpTrait::IsTerminator>() &&
        !plan.isLazy(&op) && !isa<tile::ViewOp, tile::ReinterpretOp>(op)) {
      b.setLoc(op.getLoc());
      lower(&op);
    }
}

void TileLowering::lower(Operation *op) {
  bool hasTiles = llvm::any_of(op->getResults(), tile::isTile);
  if (auto loop = dyn_cast<scf::ForOp>(op))
    return lowerLoop(loop);
  if (auto loop = dyn_cast<scf::WhileOp>(op))
    return lowerWhile(loop);
  if (auto branch = dyn_cast<scf::IfOp>(op);
      branch && !(hasTiles && tile::isElementwise(op)))
    return lowerBranch(branch);
  if (hasTiles)
    return keep(op);

  if (auto last = dyn_cast<tile::StoreOp>(op)) {
    if (ArrayRef<tile::StoreOp> group = plan.getGroup(last); !group.empty())
      store(group);
  } else if (auto write = dyn_cast<tile::ScatterOp>(op)) {
    scatter(write);
  } else if (isa<tile::ExitOp>(op)) {
    b.clone(*op);
  } else if (auto cached = dyn_cast<tile::CachedOp>(op)) {
    lowerBlock(*cached.getBody());
  } else if (auto alloc = dyn_cast<tile::AllocOp>(op)) {
    allocations[alloc] =
        b.allocateScratch(getElementTypeOrSelf(alloc),
                          translate(b.analysis.getIndex(alloc.getCount())))
            .memref;
  } else if (auto extract = dyn_cast<tensor::ExtractOp>(op)) {
    Evaluator evaluator(*this);
    Position at =
        llvm::map_to_vector<4>(extract.getIndices(), [&](Value index) {
          return evaluator.get(index);
        });
    scalars[extract] = evaluator.read(extract.getTensor(), at);
  } else {
    Evaluator evaluator(*this);
    for (Value result : op->getResults()) {
      Lanes value = evaluator.get(result);
      scalars[result] = value;
    }
  }
}

//===----------------------------------------------------------------------===//
// Control flow
//===----------------------------------------------------------------------===//

static Values getTiles(ValueRange values) {
  return llvm::filter_to_vector(values, tile::isTile);
}

/// The scalars come first.
Values TileLowering::carryAll(ValueRange values, ValueRange results) {
  Values yielded;
  for (Value value : values)
    if (!tile::isTile(value))
      yielded.push_back(b.toValue(scalars.at(value), 1));
  yielded.append(carry(getTiles(values), getTiles(results)));
  return yielded;
}

void TileLowering::receiveAll(ValueRange values, ValueRange results,
                              ValueRange yielded) {
  size_t count = 0;
  for (Value value : values)
    if (!tile::isTile(value))
      scalars[value] = yielded[count++];
  receive(getTiles(values), getTiles(results), yielded.drop_front(count));
}

Values TileLowering::lowerRegion(Region &region) {
  if (region.empty())
    return {};
  lowerBlock(region.front());
  if (hasFailed)
    return {};
  return carryAll(region.front().getTerminator()->getOperands(),
                  region.getParentOp()->getResults());
}

void TileLowering::lowerLoop(scf::ForOp loop) {
  ValueRange results = loop.getResults();
  reserve(getTiles(results));
  auto step = [&](const Dim &index, ValueRange carried) {
    scalars[loop.getInductionVar()] = index;
    receiveAll(loop.getRegionIterArgs(), results, carried);
    return lowerRegion(loop.getRegion());
  };
  Values inits = carryAll(loop.getInitArgs(), results);
  Values yielded = b.loop(scalars.at(loop.getLowerBound()).base,
                          scalars.at(loop.getUpperBound()).base,
                          *getConstantIntValue(loop.getStep()), inits, step);
  if (!hasFailed)
    receiveAll(results, results, yielded);
}

void TileLowering::lowerWhile(scf::WhileOp loop) {
  auto enter = [&](Region &region, ValueRange values) {
    receiveAll(region.getArguments(), {}, values);
    lowerBlock(region.front());
    // After a failure, any values serve.
    return hasFailed
               ? Values{b.isLess(0, 0)}
               : carryAll(region.front().getTerminator()->getOperands(), {});
  };
  Values results = b.loopWhile(
      carryAll(loop.getInits(), {}),
      [&](ValueRange values) { return enter(loop.getBefore(), values); },
      [&](ValueRange values) {
        return hasFailed ? Values() : enter(loop.getAfter(), values);
      });
  if (!hasFailed)
    receiveAll(loop.getResults(), {}, results);
}

void TileLowering::lowerBranch(scf::IfOp branch) {
  reserve(getTiles(branch.getResults()));
  Values yielded = b.branch(
      scalars.at(branch.getCondition()).value,
      [&] { return lowerRegion(branch.getThenRegion()); },
      [&] { return lowerRegion(branch.getElseRegion()); });
  if (!hasFailed)
    receiveAll(branch.getResults(), branch.getResults(), yielded);
}

} // namespace kiln::codegen
