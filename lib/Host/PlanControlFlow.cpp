// Plans the buffers that cross the edge of a branch or a loop.
//
// The host program keeps `scf.if` and `scf.while`, with an address and its
// dynamic sizes in the place of each tensor. Each result of a branch, and each
// tensor that a loop carries, has a slot of its own into which it is copied, so
// every other buffer keeps one lifetime and one place.

#include "Planner.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln::host {

static bool isTensor(Value value) {
  return isa<RankedTensorType>(value.getType());
}

/// The types of the host values that stand for `values`.
static SmallVector<Type> getHostTypes(ValueRange values) {
  SmallVector<Type> types;
  for (Value value : values) {
    Builder builder(value.getContext());
    types.push_back(isTensor(value) ? builder.getType<BufferType>()
                                    : value.getType());
    if (isTensor(value))
      types.append(getTensorType(value).getNumDynamicDims(),
                   builder.getIndexType());
  }
  return types;
}

static Block *addBlock(Region &region, TypeRange types, Location loc) {
  return OpBuilder(loc.getContext())
      .createBlock(&region, {}, types,
                   SmallVector<Location>(types.size(), loc));
}

/// The one use that reads the elements of `tensor`, or null.
static OpOperand *getOnlyRead(Value tensor) {
  auto reads = llvm::make_filter_range(tensor.getUses(), [](OpOperand &use) {
    return !isa<tensor::DimOp>(use.getOwner());
  });
  return llvm::hasSingleElement(reads) ? &*reads.begin() : nullptr;
}

/// Whether the stack is carried by the loop around `op` for `op` alone.
static bool canGrowInPlace(AppendOp op) {
  auto loop = dyn_cast<scf::WhileOp>(op->getParentOp());
  auto stack = dyn_cast<BlockArgument>(op.getStack());
  if (!loop || !stack || stack.getOwner() != loop.getAfterBody() ||
      !getOnlyRead(stack))
    return false;
  auto carried = dyn_cast<BlockArgument>(
      loop.getConditionOp().getArgs()[stack.getArgNumber()]);
  return carried && carried.getOwner() == loop.getBeforeBody() &&
         getOnlyRead(carried);
}

void Planner::convert(AppendOp op) {
  Location loc = op.getLoc();
  Buffer stack = use(op.getStack()), item = use(op.getItem());
  Buffer result = item;
  if (item.sizes.size() < stack.sizes.size())
    result.sizes.insert(result.sizes.begin(), program.getIndex(1));
  result.sizes[0] =
      program.compute<arith::AddIOp>(loc, stack.sizes[0], result.sizes[0]);
  buffers[op] = result;
  Value held = getBytes(op.getStack()), added = getBytes(op.getItem());
  Value bytes = program.compute<arith::AddIOp>(loc, held, added);

  OpBuilder builder = program.atRun();
  if (canGrowInPlace(op)) {
    result.allocation = stack.allocation;
    result.address = reserve(loc, *stack.allocation, bytes, /*keep=*/true);
  } else {
    result.allocation = addAllocation();
    result.address = reserve(loc, *result.allocation, bytes);
    CopyOp::create(builder, loc, stack.address, result.address, held);
  }
  CopyOp::create(builder, loc, item.address,
                 ViewOp::create(builder, loc, result.address, held), added);
  buffers[op] = result;
}

Planner::Homes Planner::addHomes(ValueRange values) {
  return llvm::map_to_vector(values, [&](Value value) {
    return isTensor(value) ? std::optional(addAllocation(/*isHome=*/true))
                           : std::nullopt;
  });
}

Buffer Planner::copyInto(size_t allocation, Value tensor, Buffer buffer) {
  if (buffer.allocation == allocation)
    return buffer;
  Value bytes = getBytes(tensor);
  Value target = reserve(tensor.getLoc(), allocation, bytes);
  OpBuilder builder = program.atRun();
  CopyOp::create(builder, tensor.getLoc(), buffer.address, target, bytes);
  return {target, buffer.sizes, allocation};
}

SmallVector<Value> Planner::pass(ValueRange values, const Homes &homes) {
  // A tensor that moves from one home to another waits in between, as the first
  // may be written before the second.
  SmallVector<Buffer> sources;
  for (auto [value, home] : llvm::zip_equal(values, homes)) {
    Buffer source = isTensor(value) ? use(value) : Buffer{lookup(value), {}};
    if (home && source.allocation && source.allocation != home &&
        llvm::is_contained(homes, source.allocation))
      source = copyInto(addAllocation(), value, source);
    sources.push_back(source);
  }
  SmallVector<Value> passed;
  for (auto [value, home, source] : llvm::zip_equal(values, homes, sources)) {
    passed.push_back(home ? copyInto(*home, value, source).address
                          : source.address);
    if (isTensor(value))
      passed.append(getDynamicSizes(value, source));
  }
  return passed;
}

void Planner::receive(ValueRange values, const Homes &homes,
                      ValueRange passed) {
  for (Value value : passed)
    program.markDependsOnData(value);
  for (auto [value, home] : llvm::zip_equal(values, homes)) {
    size_t count = getHostTypes(value).size();
    if (isTensor(value))
      buffers[value] = {passed[0], getAllSizes(value, passed.drop_front()),
                        home};
    else
      scalars.map(value, passed[0]);
    passed = passed.drop_front(count);
  }
}

LogicalResult Planner::convertBody(Block &block, Block *target,
                                   function_ref<void(OpBuilder)> terminate) {
  return program.buildNested(target, [&] {
    ++step;
    if (failed(convert(block.without_terminator())))
      return failure();
    terminate(program.atRun());
    return success();
  });
}

LogicalResult Planner::convert(scf::IfOp op) {
  Homes homes = addHomes(op.getResults());
  OpBuilder builder = program.atRun();
  auto branch =
      scf::IfOp::create(builder, op.getLoc(), getHostTypes(op.getResults()),
                        lookup(op.getCondition()), /*addThenBlock=*/true,
                        /*addElseBlock=*/!op.getElseRegion().empty());
  for (auto [from, to] : llvm::zip(op->getRegions(), branch->getRegions())) {
    if (from.empty())
      continue;
    ValueRange yielded = from.front().getTerminator()->getOperands();
    if (failed(convertBody(from.front(), &to.front(), [&](OpBuilder end) {
          scf::YieldOp::create(end, op.getLoc(), pass(yielded, homes));
        })))
      return failure();
  }
  receive(op.getResults(), homes, branch.getResults());
  return success();
}

LogicalResult Planner::convert(scf::WhileOp op) {
  Location loc = op.getLoc();
  Homes homes = addHomes(op.getInits());
  SmallVector<Value> inits = pass(op.getInits(), homes);
  int64_t start = step;
  OpBuilder builder = program.atRun();
  auto loop =
      scf::WhileOp::create(builder, loc, getHostTypes(op.getResults()), inits);
  Block *before = addBlock(loop.getBefore(), getHostTypes(op.getInits()), loc);
  Block *after = addBlock(loop.getAfter(), loop.getResultTypes(), loc);

  // What the condition hands on stays where it is.
  Homes places;
  receive(op.getBeforeArguments(), homes, before->getArguments());
  if (failed(convertBody(*op.getBeforeBody(), before, [&](OpBuilder end) {
        ValueRange handed = op.getConditionOp().getArgs();
        for (Value value : handed)
          places.push_back(buffers.lookup(value).allocation);
        scf::ConditionOp::create(end, loc,
                                 lookup(op.getConditionOp().getCondition()),
                                 pass(handed, Homes(handed.size())));
      })))
    return failure();
  receive(op.getAfterArguments(), places, after->getArguments());
  if (failed(convertBody(*op.getAfterBody(), after, [&](OpBuilder end) {
        scf::YieldOp::create(end, loc,
                             pass(op.getYieldOp().getOperands(), homes));
      })))
    return failure();
  receive(op.getResults(), places, loop.getResults());

  // The next iteration reads again what this one took from outside.
  for (Allocation &allocation : allocations)
    if (allocation.first <= start && allocation.last > start)
      allocation.last = step;
  return success();
}

} // namespace kiln::host
