// The kernel builder's arithmetic on lanes, which stay scalars or linear
// indices for as long as they can.

#include "kiln/Backends/Common/KernelBuilder.h"
#include "kiln/Dialect/Constants.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln::codegen {

bool isIntegerDivision(Operation *op) {
  return isa<arith::DivSIOp, arith::DivUIOp, arith::RemSIOp, arith::RemUIOp,
             arith::FloorDivSIOp, arith::CeilDivSIOp, arith::CeilDivUIOp>(op);
}

int64_t KernelBuilder::getVectorWidth(Type elementType) const {
  return vectorBytes / getByteWidth(elementType);
}

Value KernelBuilder::toValue(const Lanes &lanes, int64_t width) {
  if (!lanes.isLinear())
    return lanes.value;
  if (lanes.isUniform())
    return materialize(lanes.base);
  Value steps = make<vector::StepOp>(VectorType::get(width, getIndexType()));
  return make<arith::AddIOp>(
      toVector(lanes.base, width),
      make<arith::MulIOp>(steps, toVector(lanes.step, width)));
}

Value KernelBuilder::toVector(const Lanes &lanes, int64_t width) {
  Value value = toValue(lanes, width);
  if (isa<VectorType>(value.getType()))
    return value;
  return make<vector::BroadcastOp>(VectorType::get(width, value.getType()),
                                   value);
}

Value KernelBuilder::resize(Value vector, int64_t width) {
  auto type = cast<VectorType>(vector.getType());
  int64_t from = type.getNumElements();
  if (from == width)
    return vector;
  auto picks = llvm::map_to_vector(
      llvm::seq(width), [&](int64_t lane) { return std::min(lane, from); });
  return make<vector::ShuffleOp>(
      vector, make<arith::ConstantOp>(getZeroAttr(type)), picks);
}

/// Each round swaps the off-diagonal blocks of every square of twice its size.
Values KernelBuilder::transpose(Values rows) {
  int64_t side = std::ssize(rows);
  for (int64_t block = side / 2; block > 0; block /= 2) {
    auto pick = [&](int64_t offset) {
      return llvm::map_to_vector(llvm::seq(side), [&](int64_t lane) {
        return offset + (lane & block ? side + lane - block : lane);
      });
    };
    for (int64_t i : llvm::seq(side)) {
      if (i & block)
        continue;
      Value upper = rows[i], lower = rows[i + block];
      rows[i] = make<vector::ShuffleOp>(upper, lower, pick(0));
      rows[i + block] = make<vector::ShuffleOp>(upper, lower, pick(block));
    }
  }
  return rows;
}

Value KernelBuilder::reduceLanes(Value vector,
                                 function_ref<Value(Value, Value)> combiner) {
  int64_t width = cast<VectorType>(vector.getType()).getNumElements();
  for (int64_t half = width / 2; half > 0; half /= 2) {
    auto swapped = llvm::map_to_vector(
        llvm::seq(width), [&](int64_t lane) { return lane ^ half; });
    vector = combiner(vector, make<vector::ShuffleOp>(vector, vector, swapped));
  }
  return vector;
}

Value KernelBuilder::createSplat(Type elementType, double value,
                                 int64_t width) {
  return make<arith::ConstantOp>(
      DenseElementsAttr::get(VectorType::get(width, elementType),
                             Attribute(getScalarAttr(elementType, value))));
}

Lanes KernelBuilder::add(const Lanes &lhs, const Lanes &rhs, LaneSet lanes) {
  if (lhs.isLinear() && rhs.isLinear())
    return {lhs.base + rhs.base, lhs.step + rhs.step};
  return combine<arith::AddIOp>(lhs, rhs, lanes);
}

Lanes KernelBuilder::multiply(const Lanes &index, const Dim &factor,
                              LaneSet lanes) {
  if (index.isLinear())
    return {index.base * factor, index.step * factor};
  return combine<arith::MulIOp>(index, factor, lanes);
}

/// Whether a vector of consecutive indices is sure to lie all on one side of a
/// bound, as at the seams of most concatenations.
static bool lanesAgree(arith::CmpIOp compare, const Lanes &index,
                       const Lanes &bound, int64_t width) {
  using enum arith::CmpIPredicate;
  if (!llvm::is_contained({slt, sge}, compare.getPredicate()) ||
      !index.isLinear() || index.step != 1 || !bound.isLinear() ||
      !bound.isUniform())
    return false;
  return isMultiple(bound.base - index.base, width);
}

SmallVector<Lanes, 1> KernelBuilder::vectorize(Operation *op,
                                               ArrayRef<Lanes> operands,
                                               LaneSet lanes) {
  // Unsigned values are signless from the moment they are loaded.
  if (isa<UnrealizedConversionCastOp>(op))
    return {operands[0]};
  if (getElementTypeOrSelf(op->getResult(0)).isIndex()) {
    if (isa<arith::AddIOp>(op))
      return {add(operands[0], operands[1], lanes)};
    if (isa<arith::SubIOp>(op))
      return {add(operands[0], multiply(operands[1], -1, lanes), lanes)};
    if (isa<arith::MulIOp>(op) && operands[1].isUniform())
      return {multiply(operands[0], operands[1].base, lanes)};
    if (isa<arith::MulIOp>(op) && operands[0].isUniform())
      return {multiply(operands[1], operands[0].base, lanes)};
  }

  if (auto compare = dyn_cast<arith::CmpIOp>(op);
      compare && lanesAgree(compare, operands[0], operands[1], lanes.width))
    return vectorize(op, {operands[0].base, operands[1].base}, lanes);

  bool isScalar = isUniform(operands);
  Values values = llvm::map_to_vector(operands, [&](const Lanes &operand) {
    return isScalar ? toValue(operand, 1) : toVector(operand, lanes.width);
  });
  // A lane that is off must not divide by the zero that it holds.
  if (!isScalar && lanes.mask && isIntegerDivision(op)) {
    Value one = make<arith::ConstantOp>(
        getIntegerAttr(getElementTypeOrSelf(values[1]), 1));
    values[1] = make<arith::SelectOp>(lanes.mask, values[1],
                                      toVector(one, lanes.width));
  }
  Operation *copy = cloneWithoutRegions(*op);
  copy->setOperands(values);
  for (Value result : copy->getResults()) {
    Type type = getElementTypeOrSelf(result);
    result.setType(isScalar ? type : VectorType::get(lanes.width, type));
  }
  return llvm::map_to_vector<1>(copy->getResults(),
                                [](Value result) { return Lanes(result); });
}

Value KernelBuilder::extend(Value vector, Type from, Type to) {
  Type type = cast<VectorType>(vector.getType()).clone(to);
  if (type == vector.getType())
    return vector;
  return from.isUnsignedInteger() ? make<arith::ExtUIOp>(type, vector)
                                  : make<arith::ExtSIOp>(type, vector);
}

Value KernelBuilder::decode(const Reading &reading, Value elements,
                            LaneSet lanes) {
  for (Operation *step : reading.decode)
    elements = vectorize(step, Lanes(elements), lanes)[0].value;
  return elements;
}

} // namespace kiln::codegen
