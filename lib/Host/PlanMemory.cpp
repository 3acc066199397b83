// Rewrites each entry point from tensors to buffers, and gives every buffer its
// memory: the caller's, a part of the arena, or a slot.

#include "Placement.h"
#include "Planner.h"
#include "kiln/Composite/NarrowTypes.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/Ops.h"
#include "kiln/Dialect/TypicalSizes.h"
#include "kiln/Host/Passes.h"
#include "kiln/Runtime/Format.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/MathExtras.h"

#include <algorithm>

namespace kiln {
#define GEN_PASS_DEF_PLANMEMORYPASS
#include "kiln/Host/Passes.h.inc"

using host::Allocation;
using host::Buffer;
using host::Planner;

/// Above any address space, and low enough that no sum of sizes overflows.
constexpr int64_t kMaxBufferBytes = int64_t{1} << 46;

SmallVector<Value> Planner::getDynamicSizes(Value tensor,
                                            const Buffer &buffer) {
  SmallVector<Value> sizes;
  for (auto [axis, size] : llvm::enumerate(buffer.sizes))
    if (getTensorType(tensor).isDynamicDim(axis))
      sizes.push_back(size);
  return sizes;
}

SmallVector<Value> Planner::getAllSizes(Value tensor, ValueRange dynamicSizes) {
  auto next = dynamicSizes.begin();
  return llvm::map_to_vector(
      getTensorType(tensor).getShape(), [&](int64_t size) {
        return ShapedType::isDynamic(size) ? *next++ : program.getIndex(size);
      });
}

/// The bytes of a tensor whose dynamic sizes are all 1; saturates.
static uint64_t getStaticBytes(RankedTensorType type) {
  uint64_t bytes = getByteWidth(type);
  for (int64_t size : type.getShape())
    if (ShapedType::isStatic(size))
      bytes = llvm::SaturatingMultiply<uint64_t>(bytes, size);
  return bytes;
}

Value Planner::getBytes(Value tensor) {
  Value factor = program.getIndex(getStaticBytes(getTensorType(tensor)));
  return program.compute<host::BytesOp>(
      tensor.getLoc(), factor, getDynamicSizes(tensor, buffers.at(tensor)));
}

/// The buffer of `tensor`, which must now live until this step.
Buffer Planner::use(Value tensor) {
  const Buffer &buffer = buffers.at(tensor);
  if (buffer.allocation)
    allocations[*buffer.allocation].last = step;
  return buffer;
}

size_t Planner::addAllocation(bool isHome) {
  allocations.push_back({step, step, isHome});
  return allocations.size() - 1;
}

Value Planner::reserve(Location loc, size_t allocation, Value bytes,
                       bool keep) {
  OpBuilder builder = program.atRun();
  allocations[allocation].last = step;
  return allocations[allocation].slots.emplace_back(
      host::SlotOp::create(builder, loc, /*number=*/0, bytes, keep));
}

bool Planner::needsSlot(const Allocation &allocation) const {
  return allocation.isHome ||
         program.dependsOnData(host::SlotOp(allocation.slots[0]).getBytes());
}

void Planner::require(Location loc, arith::CmpIPredicate predicate, Value lhs,
                      Value rhs, StringRef message) {
  Value holds = program.compute<arith::CmpIOp>(loc, predicate, lhs, rhs);
  if (matchPattern(holds, m_One()))
    return;
  OpBuilder builder = program.after({lhs, rhs});
  host::AssertOp::create(builder, loc, holds, message, ValueRange{lhs, rhs});
}

/// The type that the caller sees, where bytes stand for a `narrow` type.
static RankedTensorType getOuterType(Value tensor, Attribute narrow) {
  RankedTensorType type = getTensorType(tensor);
  return narrow ? type.clone(cast<TypeAttr>(narrow).getValue()) : type;
}

LogicalResult Planner::addInputs() {
  llvm::StringSet<> names;
  llvm::StringMap<Value> symbols;
  for (BlockArgument argument : function.getArguments()) {
    unsigned position = argument.getArgNumber();
    auto given = function.getArgAttrOfType<StringAttr>(position, kNameAttr);
    std::string name = given ? given.str() : "input" + std::to_string(position);
    if (!names.insert(name).second)
      return emitError(function.getLoc(), "two inputs are named '")
             << name << "'";
    if (function.getArgAttr(position, kStateAttr)) {
      if (failed(addState(argument, name)))
        return failure();
      continue;
    }

    RankedTensorType type = getOuterType(
        argument, function.getArgAttr(position, composite::kNarrowAttr));
    auto dimNames =
        llvm::map_to_vector(llvm::seq(type.getRank()), [&](int64_t axis) {
          return getDimName(argument, axis);
        });
    OpBuilder builder = program.atPrepare();
    SmallVector<Type> sizeTypes(type.getNumDynamicDims(),
                                builder.getIndexType());
    auto input = host::InputOp::create(
        builder, argument.getLoc(), builder.getType<host::BufferType>(),
        sizeTypes, name, builder.getStrArrayAttr(dimNames), type);

    SmallVector<Value> sizes = getAllSizes(argument, input.getSizes());
    for (auto [axis, size] : llvm::enumerate(sizes)) {
      if (!type.isDynamicDim(axis))
        continue;
      program.setTypicalValue(
          size,
          getTypicalSize(Dim(DimSymbol{argument, static_cast<int64_t>(axis)})));
      // The runtime has checked that these are equal.
      if (!dimNames[axis].empty())
        size = symbols.try_emplace(dimNames[axis], size).first->second;
    }
    buffers[argument] = {input.getBuffer(), sizes};
  }
  return success();
}

void Planner::convert(ConstantOp op) {
  OpBuilder builder = program.atRun();
  buffers[op] = {host::WeightOp::create(builder, op.getLoc(), op.getValue()),
                 getAllSizes(op, {})};
}

void Planner::convert(ReshapeOp op) {
  Buffer result = buffers.at(op.getInput());
  result.sizes.clear();
  for (OpFoldResult size : op.getMixedSizes())
    result.sizes.push_back(isa<Value>(size)
                               ? lookup(cast<Value>(size))
                               : program.getIndex(*getConstantIntValue(size)));
  buffers[op] = std::move(result);
}

void Planner::convert(tensor::CastOp op) {
  Buffer result = buffers.at(op.getSource());
  for (auto [size, stated] :
       llvm::zip_equal(result.sizes, getTensorType(op).getShape())) {
    if (ShapedType::isDynamic(stated))
      continue;
    require(op.getLoc(), arith::CmpIPredicate::eq, size,
            program.getIndex(stated), "a size is {0} where {1} is needed");
    size = program.getIndex(stated);
  }
  buffers[op] = std::move(result);
}

void Planner::convert(kiln::AssertOp op) {
  SmallVector<Value> operands = lookup(op.getOperands());
  if (matchPattern(operands[0], m_One()))
    return;
  OpBuilder builder = program.after(operands);
  host::AssertOp::create(builder, op.getLoc(), operands[0], op.getMessage(),
                         ArrayRef(operands).drop_front());
}

LogicalResult Planner::convert(tensor::DimOp op) {
  ArrayRef<Value> sizes = buffers.at(op.getSource()).sizes;
  std::optional<int64_t> axis = getConstantIntValue(lookup(op.getIndex()));
  if (!axis || *axis < 0 || *axis >= std::ssize(sizes))
    return emitError(op.getLoc(), "the axis of 'tensor.dim' must be a constant "
                                  "below the rank");
  scalars.map(op.getResult(), sizes[*axis]);
  return success();
}

LogicalResult Planner::convert(tensor::ExtractOp op) {
  Location loc = op.getLoc();
  if (!isa<IntegerType>(op.getType()))
    return emitError(loc, "only integers can be read from a tensor between "
                          "kernels, not ")
           << op.getType();
  Buffer buffer = use(op.getTensor());
  Value element = program.getIndex(0);
  for (auto [index, size] :
       llvm::zip_equal(lookup(op.getIndices()), buffer.sizes)) {
    require(loc, arith::CmpIPredicate::ult, index, size,
            "index {0} is out of range for a dimension of size {1}");
    element = program.compute<arith::MulIOp>(loc, element, size);
    element = program.compute<arith::AddIOp>(loc, element, index);
  }
  // A load would wait for the device.
  if (auto weight = buffer.address.getDefiningOp<host::WeightOp>())
    if (auto splat = dyn_cast<SplatElementsAttr>(weight.getValue());
        splat && op.getType().isSignlessInteger()) {
      scalars.map(op.getResult(),
                  program.getConstant(splat.getSplatValue<IntegerAttr>()));
      return success();
    }
  OpBuilder builder = program.atRun();
  Value value =
      host::LoadOp::create(builder, loc, op.getType(), buffer.address, element);
  program.markDependsOnData(value);
  scalars.map(op.getResult(), value);
  return success();
}

static StringAttr getScheduleText(LaunchOp op) {
  Attribute schedule = op->getAttr("kiln.schedule");
  if (!schedule || isa<StringAttr>(schedule))
    return cast_if_present<StringAttr>(schedule);
  std::string text;
  llvm::raw_string_ostream(text) << schedule;
  return StringAttr::get(op.getContext(), text);
}

Value Planner::placeResult(kiln::LaunchOp op, OpResult result, Value bytes) {
  if (Value first = sharedResults.lookup(result)) {
    Buffer shared = use(first);
    buffers[result].allocation = shared.allocation;
    return shared.address;
  }
  Value old;
  if (op.getUpdates()) {
    OpOperand &operand = op->getOpOperand(result.getResultNumber());
    for (auto [size, kept] : llvm::zip_equal(buffers.at(result).sizes,
                                             buffers.at(operand.get()).sizes))
      require(op.getLoc(), arith::CmpIPredicate::eq, size, kept,
              "a result has the size {0}, but starts as a tensor of {1}");
    if (Value address = takeOver(operand, result))
      return address;
    old = use(operand.get()).address;
  }
  size_t allocation = addAllocation();
  buffers[result].allocation = allocation;
  Value address = reserve(op.getLoc(), allocation, bytes);
  OpBuilder builder = program.atRun();
  if (old)
    host::CopyOp::create(builder, op.getLoc(), old, address, bytes);
  return address;
}

void Planner::convert(kiln::LaunchOp op) {
  Location loc = op.getLoc();
  SmallVector<Value> addresses, sizes;
  for (Value argument : op.getArguments()) {
    if (argument.getType().isIndex()) {
      sizes.push_back(lookup(argument));
      continue;
    }
    Buffer buffer = use(argument);
    addresses.push_back(buffer.address);
    sizes.append(getDynamicSizes(argument, buffer));
  }

  SmallVector<Value> resultSizes = lookup(op.getSizes());
  sizes.append(resultSizes);
  ArrayRef<Value> remaining = resultSizes;
  Value zero = program.getIndex(0), largest = zero;
  for (OpResult result : op.getResults()) {
    buffers[result].sizes = getAllSizes(result, remaining);
    remaining = remaining.drop_front(getTensorType(result).getNumDynamicDims());
    Value bytes = getBytes(result);
    addresses.push_back(placeResult(op, result, bytes));
    buffers[result].address = addresses.back();
    if (Value &operand = addresses[result.getResultNumber()]; !operand)
      operand = addresses.back();
    largest = largest == zero
                  ? bytes
                  : program.compute<arith::MaxSIOp>(loc, largest, bytes);
  }

  // Kernels need not cope with having nothing to write.
  Value isEmpty = program.compute<arith::CmpIOp>(loc, arith::CmpIPredicate::eq,
                                                 largest, zero);
  Value tasks = op.getTasks() ? lookup(op.getTasks()) : program.getIndex(1);
  tasks = program.compute<arith::SelectOp>(loc, isEmpty, zero,
                                           applyGuards(op, tasks));
  OpBuilder builder = program.atRun();
  host::LaunchOp::create(builder, loc, op.getKernel().getLeafReference(),
                         addresses, sizes, tasks,
                         op.getScratch() ? lookup(op.getScratch()) : zero,
                         lookup(op.getWork()), getScheduleText(op));
}

void Planner::addOutput(OpOperand &returned, unsigned position) {
  Value tensor = returned.get();
  Location loc = tensor.getLoc();
  auto given = function.getResultAttrOfType<StringAttr>(
      returned.getOperandNumber(), kNameAttr);
  std::string name = given ? given.str() : "output" + std::to_string(position);
  RankedTensorType type =
      getOuterType(tensor, function.getResultAttr(returned.getOperandNumber(),
                                                  composite::kNarrowAttr));
  Buffer buffer = use(tensor);
  SmallVector<Value> sizes = getDynamicSizes(tensor, buffer);
  bool isInSlot = program.dependsOnData(sizes);

  // A kernel can write the output itself if both need the same kind of memory.
  // The caller only reads slots, so outputs may share one.
  std::optional<size_t> source = buffer.allocation;
  bool isDirect = source && !allocations[*source].callerBuffer &&
                  needsSlot(allocations[*source]) == isInSlot;

  OpBuilder prepare = program.atPrepare(), run = program.atRun();
  Value target = buffer.address;
  if (!isInSlot)
    target = host::OutputOp::create(prepare, loc, position, name, sizes, type);
  else if (!isDirect)
    target = reserve(loc, addAllocation(), getBytes(tensor));

  if (!isDirect)
    host::CopyOp::create(run, loc, buffer.address, target, getBytes(tensor));
  else if (!isInSlot)
    allocations[*source].callerBuffer = target;
  if (isInSlot)
    host::PublishOp::create(run, loc, position, name, target, sizes, type);
}

static LogicalResult checkTensorType(Location loc, Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  if (!tensor || !tensor.getElementType().isIntOrFloat())
    return emitError(loc, "expected a ranked tensor of numbers, not ") << type;
  if (getStaticBytes(tensor) > kMaxBufferBytes)
    return emitError(loc) << type << " is too large for any memory";
  return success();
}

LogicalResult Planner::convert(Operation *op) {
  for (Type type : op->getResultTypes())
    if (isa<ShapedType>(type) && failed(checkTensorType(op->getLoc(), type)))
      return failure();

  return llvm::TypeSwitch<Operation *, LogicalResult>(op)
      .Case<ConstantOp, ReshapeOp, AppendOp, kiln::AssertOp, kiln::LaunchOp,
            tensor::CastOp>([&](auto known) {
        convert(known);
        return success();
      })
      .Case<tensor::DimOp, tensor::EmptyOp, tensor::ExtractOp, scf::IfOp,
            scf::WhileOp, func::ReturnOp>(
          [&](auto known) { return convert(known); })
      .Default([&](Operation *) -> LogicalResult {
        if (auto select = dyn_cast<arith::SelectOp>(op);
            select && isa<RankedTensorType>(select.getType())) {
          Buffer shared = buffers.at(select.getTrueValue());
          buffers[select] = std::move(shared);
          return success();
        }
        if (!isa_and_present<arith::ArithDialect>(op->getDialect()) ||
            op->getNumResults() != 1 ||
            !op->getResult(0).getType().isIntOrIndex())
          return emitError(op->getLoc(), "'")
                 << op->getName() << "' cannot run between kernels";
        Value value = program.add(op->clone(scalars));
        scalars.map(op->getResult(0), value);
        return success();
      });
}

LogicalResult Planner::convert(llvm::iterator_range<Block::iterator> ops) {
  for (Operation &op : ops) {
    if (failed(convert(&op)))
      return failure();
    ++step;
  }
  return success();
}

void Planner::placeInSlots(ArrayRef<Allocation> members) {
  auto lifetimes = llvm::map_to_vector(members, [](const Allocation &member) {
    return host::Lifetime{member.first, member.last, /*bytes=*/1};
  });
  for (auto [member, number] :
       llvm::zip_equal(members, host::assignSlots(lifetimes)))
    for (host::SlotOp slot : member.slots)
      slot.setNumber(number);
}

Value Planner::alignBytes(Location loc, Value bytes) {
  constexpr int64_t alignment = runtime::bufferAlignment;
  if (auto product = bytes.getDefiningOp<host::BytesOp>())
    if (*getConstantIntValue(product.getFirst()) % alignment == 0)
      return bytes;
  Value padded = program.compute<arith::AddIOp>(
      loc, bytes, program.getIndex(alignment - 1));
  return program.compute<arith::AndIOp>(loc, padded,
                                        program.getIndex(-alignment));
}

void Planner::placeInArena(ArrayRef<Allocation> members) {
  SmallVector<Value> sizes;
  SmallVector<host::Lifetime> lifetimes;
  for (const Allocation &member : members) {
    host::SlotOp slot = member.slots[0];
    sizes.push_back(alignBytes(slot.getLoc(), slot.getBytes()));
    int64_t typical = program.getTypicalValue(sizes.back()).value_or(0);
    lifetimes.push_back({member.first, member.last,
                         std::clamp<int64_t>(typical, 1, kMaxBufferBytes)});
  }

  host::ArenaOp arena = program.getArena();
  Value zero = program.getIndex(0), total = zero;
  auto getMax = [&](Value a, Value b) {
    return a == zero ? b
                     : program.compute<arith::MaxSIOp>(arena.getLoc(), a, b);
  };
  SmallVector<Value> ends(members.size());
  for (const host::Stacked &stacked : host::stackBuffers(lifetimes)) {
    host::SlotOp slot = members[stacked.buffer].slots[0];
    Value offset = zero;
    for (unsigned lower : stacked.below)
      offset = getMax(offset, ends[lower]);
    ends[stacked.buffer] = program.compute<arith::AddIOp>(
        slot.getLoc(), offset, sizes[stacked.buffer]);
    if (stacked.isOnTop)
      total = getMax(total, ends[stacked.buffer]);

    OpBuilder builder(slot);
    slot.replaceAllUsesWith(
        host::ViewOp::create(builder, slot.getLoc(), arena, offset)
            .getBuffer());
    slot.erase();
  }
  arena.getBytesMutable().assign(total);
}

LogicalResult Planner::run() {
  if (!function.getBody().hasOneBlock())
    return emitError(function.getLoc(), "an entry point must have one block");
  for (TypeRange types :
       {function.getArgumentTypes(), function.getResultTypes()})
    for (Type type : types)
      if (failed(checkTensorType(function.getLoc(), type)))
        return failure();
  if (failed(addInputs()) || failed(findGuards()) ||
      failed(convert(function.front())))
    return failure();

  SmallVector<Allocation> inSlots, inArena;
  for (Allocation &allocation : allocations) {
    if (allocation.callerBuffer) {
      allocation.slots[0].replaceAllUsesWith(allocation.callerBuffer);
      allocation.slots[0].erase();
    } else {
      (needsSlot(allocation) ? inSlots : inArena).push_back(allocation);
    }
  }
  placeInSlots(inSlots);
  placeInArena(inArena);
  program.finish();
  return success();
}

namespace {
struct PlanMemoryPass : impl::PlanMemoryPassBase<PlanMemoryPass> {
  void runOnOperation() override {
    for (func::FuncOp function : getEntryPoints(getOperation())) {
      OpBuilder builder(function);
      auto entry =
          host::EntryOp::create(builder, function.getLoc(), function.getName());
      if (failed(Planner(function, entry).run())) {
        entry.erase();
        return signalPassFailure();
      }
      function.erase();
    }
  }
};
} // namespace

} // namespace kiln
