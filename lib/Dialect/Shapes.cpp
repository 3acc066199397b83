// Propagates symbolic shapes through a function, and keeps the books for the
// ops' shape functions.

#include "kiln/Dialect/Shapes.h"
#include "kiln/Dialect/EntryPoint.h"
#include "kiln/Dialect/LongSums.h"
#include "kiln/Dialect/Ops.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Interfaces/DestinationStyleOpInterface.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

namespace kiln {

/// The shape that the type gives, with `dynamic` filling in each `?`.
static Shape shapeFromType(Value tensor, function_ref<Dim(int64_t)> dynamic) {
  Shape shape;
  for (auto [axis, size] :
       llvm::enumerate(cast<ShapedType>(tensor.getType()).getShape()))
    shape.push_back(ShapedType::isDynamic(size) ? dynamic(axis) : Dim(size));
  return shape;
}

Shape ShapeAnalysis::getShape(Value tensor) { return lookup(tensor); }

Dim ShapeAnalysis::getIndex(OpFoldResult index) {
  if (std::optional<int64_t> constant = getConstantIntValue(index))
    return *constant;
  return lookup(cast<Value>(index)).front();
}

void ShapeAnalysis::notifyOperationErased(Operation *op) {
  // A loop's arguments are symbols too.
  bool definesSymbol = isa<scf::WhileOp>(op);
  for (Value result : op->getResults()) {
    cache.erase(result);
    definesSymbol |= symbols.contains(result);
  }
  if (definesSymbol) {
    cache.clear();
    symbols.clear();
  }
}

static bool hasDynamicSizes(Type type) {
  auto shaped = dyn_cast<ShapedType>(type);
  return shaped ? !shaped.hasStaticShape() : type.isIndex();
}

const Shape &ShapeAnalysis::lookup(Value value) {
  // Operands come first, from a stack, as a model is deeper than a call stack.
  SmallVector<Value> pending{value};
  while (!pending.empty()) {
    Value top = pending.back();
    if (cache.contains(top)) {
      pending.pop_back();
      continue;
    }
    Operation *op = top.getDefiningOp();
    if (op && hasDynamicSizes(top.getType()))
      for (Value operand : op->getOperands())
        if (hasDynamicSizes(operand.getType()) && !cache.contains(operand))
          pending.push_back(operand);
    if (pending.back() == top) {
      Shape shape = compute(top);
      cache[top] = std::move(shape);
    }
  }
  return cache.find(value)->second;
}

/// Equal `kiln.dims` names are one symbol: the first dimension of that name.
/// One sweep settles all the arguments of the block.
Shape ShapeAnalysis::computeArgument(BlockArgument argument) {
  llvm::StringMap<Dim> named;
  for (BlockArgument other : argument.getOwner()->getArguments()) {
    if (!isa<ShapedType>(other.getType()))
      continue;
    cache[other] = shapeFromType(other, [&](int64_t axis) {
      Dim own(DimSymbol{other, axis});
      StringRef name = getDimName(other, axis);
      return name.empty() ? own : named.try_emplace(name, own).first->second;
    });
  }
  return cache.at(argument);
}

Shape ShapeAnalysis::compute(Value value) {
  if (value.getType().isIndex())
    return {computeIndex(value)};
  if (auto argument = dyn_cast<BlockArgument>(value))
    return computeArgument(argument);

  auto result = cast<OpResult>(value);
  Operation *op = result.getOwner();
  auto shaped = dyn_cast<ShapedOpInterface>(op);
  if (shaped && hasDynamicSizes(value.getType())) {
    ShapeContext context(*this);
    if (FailureOr<SymbolicType> type = shaped.inferType(context);
        succeeded(type))
      return type->shape;
  }
  return shapeFromType(value, [&](int64_t axis) -> Dim {
    if (auto launch = dyn_cast<LaunchOp>(op))
      return getIndex(launch.getResultSize(result.getResultNumber(), axis));
    if (auto empty = dyn_cast<tensor::EmptyOp>(op))
      return getIndex(empty.getDynamicSize(axis));
    if (auto cast = dyn_cast<tensor::CastOp>(op))
      return getDim(cast.getSource(), axis);
    if (auto select = dyn_cast<arith::SelectOp>(op))
      if (Dim size = getDim(select.getTrueValue(), axis);
          size == getDim(select.getFalseValue(), axis))
        return size;
    if (auto pad = dyn_cast<tensor::PadOp>(op))
      return getDim(pad.getSource(), axis) +
             getIndex(pad.getMixedLowPad()[axis]) +
             getIndex(pad.getMixedHighPad()[axis]);
    if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op)) {
      ReassociationIndices group = collapse.getReassociationIndices()[axis];
      return Dim::product(ArrayRef(getShape(collapse.getSrc()))
                              .slice(group.front(), group.size()));
    }
    if (auto destination = dyn_cast<DestinationStyleOpInterface>(op))
      return getDim(destination.getTiedOpOperand(result)->get(), axis);
    symbols.insert(value);
    return Dim(DimSymbol{value, axis});
  });
}

Dim ShapeAnalysis::computeIndex(Value index) {
  Operation *op = index.getDefiningOp();
  if (auto dim = dyn_cast_if_present<ShapedDimOpInterface>(op)) {
    std::optional<int64_t> axis = getConstantIntValue(dim.getDimension());
    auto type = cast<ShapedType>(dim.getShapedValue().getType());
    if (axis && *axis >= 0 && *axis < type.getRank())
      return getDim(dim.getShapedValue(), *axis);
  }
  if (isa_and_present<arith::AddIOp, arith::SubIOp, arith::MulIOp,
                      arith::FloorDivSIOp, arith::MinSIOp, arith::MaxSIOp>(
          op)) {
    Dim a = getIndex(op->getOperand(0)), b = getIndex(op->getOperand(1));
    Dim size =
        llvm::TypeSwitch<Operation *, Dim>(op)
            .Case([&](arith::AddIOp) { return a + b; })
            .Case([&](arith::SubIOp) { return a - b; })
            .Case([&](arith::MulIOp) { return a * b; })
            .Case([&](arith::FloorDivSIOp) { return Dim::floorDiv(a, b); })
            .Case([&](arith::MinSIOp) { return Dim::min(a, b); })
            .Default([&](Operation *) { return Dim::max(a, b); });
    // A kernel's sizes must be spelled in those of its arguments.
    auto module = op->getParentOfType<ModuleOp>();
    if (!isa<arith::AddIOp>(op) ||
        (module && module.getName() == kKernelsModule) || !isLongSum(size))
      return size;
  }
  if (std::optional<int64_t> constant = getConstantIntValue(index))
    return *constant;
  symbols.insert(index);
  return Dim(DimSymbol{index});
}

Shape ShapeContext::getShape(Value tensor) {
  if (analysis)
    return analysis->getShape(tensor);
  return shapeFromType(
      tensor, [&](int64_t axis) { return Dim(DimSymbol{tensor, axis}); });
}

Shape ShapeContext::getSizes(ArrayRef<int64_t> constants, ValueRange operands) {
  Shape sizes;
  auto next = operands.begin();
  for (int64_t constant : constants) {
    if (ShapedType::isStatic(constant))
      sizes.push_back(constant);
    else if (Value operand = *next++; analysis)
      sizes.push_back(analysis->getIndex(operand));
    else
      sizes.emplace_back(DimSymbol{operand});
  }
  return sizes;
}

LogicalResult ShapeContext::fail(const Twine &message) {
  if (opName.empty())
    return emitOptionalError(loc, message);
  return emitOptionalError(loc, "'", opName, "' op ", message);
}

LogicalResult ShapeContext::require(const Dim &lhs,
                                    ShapeConstraint::Relation relation,
                                    const Dim &rhs, const Twine &message) {
  if (lhs == rhs ||
      (relation == ShapeConstraint::AtMost && lhs.isAtMost(rhs)) ||
      (relation == ShapeConstraint::EqualOrOne && lhs == 1))
    return success();
  // An op that its types allow stays valid, even if no run can satisfy it.
  if (!analysis && lhs.isConstant() && rhs.isConstant())
    return fail(
        llvm::formatv(false, message.str().c_str(), lhs.str(), rhs.str()));
  constraints.push_back({relation, lhs, rhs, message.str()});
  return success();
}

FailureOr<Dim> ShapeContext::unify(const Dim &lhs, const Dim &rhs,
                                   const Twine &message) {
  if (failed(require(lhs, ShapeConstraint::Equal, rhs, message)))
    return failure();
  bool rhsIsSimpler = rhs.isConstant() || (rhs.isSymbol() && !lhs.isSymbol());
  return rhsIsSimpler && !lhs.isConstant() ? rhs : lhs;
}

FailureOr<Shape> ShapeContext::broadcast(ValueRange tensors, int64_t ignored) {
  // Sizes from the innermost outwards; unset while only ones have been seen.
  SmallVector<std::optional<Dim>> sizes;
  for (Value tensor : tensors) {
    auto type = cast<ShapedType>(tensor.getType());
    Shape shape = getShape(tensor);
    size_t rank = type.getRank() - ignored;
    sizes.resize(std::max(sizes.size(), rank));
    for (size_t axis : llvm::seq(rank)) {
      if (type.getDimSize(axis) == 1)
        continue;
      std::optional<Dim> &size = sizes[rank - 1 - axis];
      size = !size ? shape[axis]
                   : unify(*size, shape[axis],
                           "operands do not broadcast: sizes {0} and {1} meet");
      if (!size)
        return failure();
    }
  }
  return llvm::map_to_vector<4>(
      llvm::reverse(sizes), [](const auto &size) { return size.value_or(1); });
}

void emitCheck(OpBuilder &builder, Location loc,
               const ShapeConstraint &constraint) {
  Value lhs = constraint.lhs.materializeValue(builder, loc);
  Value rhs = constraint.rhs.materializeValue(builder, loc);
  auto predicate = constraint.relation == ShapeConstraint::AtMost
                       ? arith::CmpIPredicate::sle
                       : arith::CmpIPredicate::eq;
  Value holds = arith::CmpIOp::create(builder, loc, predicate, lhs, rhs);
  if (constraint.relation == ShapeConstraint::EqualOrOne) {
    Value one = arith::ConstantIndexOp::create(builder, loc, 1);
    Value isOne = arith::CmpIOp::create(builder, loc, predicate, lhs, one);
    holds = arith::OrIOp::create(builder, loc, holds, isOne);
  }
  AssertOp::create(builder, loc, holds, constraint.message,
                   ValueRange{lhs, rhs});
}

} // namespace kiln
