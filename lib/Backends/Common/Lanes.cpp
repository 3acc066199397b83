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

/// Each round interleaves the first half of the rows with the second, within
/// each square. That is one instruction if a square's rows have 16 bytes.
Values KernelBuilder::transpose(Values rows) {
  int64_t side = std::ssize(rows);
  int64_t width = cast<VectorType>(rows[0].getType()).getNumElements();
  for (int64_t round = 1; round < side; round *= 2)
    rows = llvm::map_to_vector(llvm::seq(side), [&](int64_t i) {
      auto picks = llvm::map_to_vector(llvm::seq(width), [&](int64_t lane) {
        int64_t within = lane % side;
        return lane - within + (i % 2 * side + within) / 2 + within % 2 * width;
      });
      return make<vector::ShuffleOp>(rows[i / 2], rows[(i + side) / 2], picks);
    });
  return rows;
}

Value KernelBuilder::concatenate(Values vectors) {
  for (size_t i = 0; i + 1 < vectors.size(); i += 2) {
    int64_t width = cast<VectorType>(vectors[i].getType()).getNumElements();
    vectors.push_back(make<vector::ShuffleOp>(
        vectors[i], vectors[i + 1], llvm::to_vector(llvm::seq(2 * width))));
  }
  return vectors.back();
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

/// Whether `compare` tells the consecutive indices below a bound from the rest.
static bool splitsLanes(Operation *op, ArrayRef<Lanes> operands) {
  using enum arith::CmpIPredicate;
  auto compare = dyn_cast<arith::CmpIOp>(op);
  return compare && llvm::is_contained({slt, sge}, compare.getPredicate()) &&
         operands[0].isLinear() && operands[0].step == 1 &&
         operands[1].isLinear() && operands[1].isUniform();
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

  if (splitsLanes(op, operands)) {
    Dim below = operands[1].base - operands[0].base;
    // At the seams of most concatenations, all lanes lie on one side.
    if (isMultiple(below, lanes.width))
      return vectorize(op, {operands[0].base, operands[1].base}, lanes);
    // A mask of the first lanes needs no vector of 64-bit indices.
    Value mask = make<vector::CreateMaskOp>(
        VectorType::get(lanes.width, getI1Type()),
        materialize(Dim::min(Dim::max(below, 0), lanes.width)));
    if (cast<arith::CmpIOp>(op).getPredicate() == arith::CmpIPredicate::slt)
      return {mask};
    return {
        make<arith::XOrIOp>(mask, createSplat(getI1Type(), 1, lanes.width))};
  }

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
