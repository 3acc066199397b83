// Builds the kiln ops behind each step on tensors.

#include "kiln/Composite/Tensor.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/LongSums.h"
#include "kiln/Dialect/Rounding.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/SaveAndRestore.h"

#include <utility>

namespace kiln::composite {

Ints getRange(int64_t begin, int64_t end) {
  return llvm::to_vector(llvm::seq(begin, std::max(begin, end)));
}

//===----------------------------------------------------------------------===//
// GraphBuilder
//===----------------------------------------------------------------------===//

GraphBuilder::GraphBuilder(MLIRContext *context)
    : ops(context), loc(ops.getUnknownLoc()),
      diagnostics(context, [this](Diagnostic &diagnostic) {
        // The user knows the node, not the kiln op that was built for it.
        std::string message = diagnostic.str();
        StringRef reason = StringRef(message).split("' op ").second;
        fail(reason.empty() ? message : reason);
      }) {}

void GraphBuilder::fail(const Twine &reason) {
  if (!failure)
    failure = reason.str();
}

bool GraphBuilder::require(bool condition, const Twine &reason) {
  if (!condition)
    fail(reason);
  return !failed();
}

std::optional<std::string> GraphBuilder::takeFailure() {
  return std::exchange(failure, std::nullopt);
}

void GraphBuilder::check(const Dim &lhs, ShapeConstraint::Relation relation,
                         const Dim &rhs, const Twine &message) {
  ShapeContext context(loc);
  if (failed() || mlir::failed(context.require(lhs, relation, rhs, message)))
    return;
  for (const ShapeConstraint &constraint : context.getConstraints())
    emitCheck(ops, loc, constraint);
}

void GraphBuilder::checkIfReached(const Dim &lhs,
                                  ShapeConstraint::Relation relation,
                                  const Dim &rhs, const Twine &message) {
  if (isa_and_present<func::FuncOp>(ops.getInsertionBlock()->getParentOp()))
    check(lhs, relation, rhs, message);
  else if (!failed())
    emitCheck(ops, loc, {relation, lhs, rhs, message.str()});
}

void GraphBuilder::buildIn(Block *block, function_ref<void()> build) {
  OpBuilder::InsertionGuard guard(ops);
  // What holds where the block runs need not hold after it.
  llvm::SaveAndRestore known(dimensions);
  ops.setInsertionPointToEnd(block);
  build();
}

void GraphBuilder::discard(Operation *op) {
  op->dropAllReferences();
  op->remove();
  discarded.emplace_back(op);
}

Value GraphBuilder::unwrap(Tensor tensor) {
  require(static_cast<bool>(tensor), "a required input is missing");
  return tensor.getValue();
}

Tensor GraphBuilder::simplify(FailureOr<Value> created) {
  if (mlir::failed(created))
    return {*this};
  RankedTensorType type = getTensorType(*created);
  if (!require(type.getRank() <= kMaxRank, "a rank is too large"))
    return {*this};
  if (Value folded = foldSizes(created->getDefiningOp()))
    return {*this, folded};
  // The type says `?` wherever an operand's does, even if the symbols cancel.
  Shape shape = getShape(*created);
  if (isa<ReshapeOp>(created->getDefiningOp()) ||
      llvm::equal(getStaticShape(shape), type.getShape()))
    return {*this, *created};
  SizeList sizes = split(shape);
  return create<ReshapeOp>(*created, sizes.values, sizes.constants);
}

Tensor GraphBuilder::getConstant(ElementsAttr value) {
  return {*this, value ? ConstantOp::create(ops, loc, value) : Value()};
}

Tensor GraphBuilder::getScalar(TypedAttr value) {
  return {*this, createScalar(ops, loc, value)};
}

Tensor GraphBuilder::getScalar(Type elementType, double value) {
  if (!isa<FloatType>(elementType) &&
      !require(std::abs(value) < 0x1p63, "a constant does not fit an integer"))
    return {*this};
  return getScalar(getScalarAttr(elementType, value));
}

Tensor GraphBuilder::getFloats(ArrayRef<float> values) {
  auto type = RankedTensorType::get(std::ssize(values), ops.getF32Type());
  return getConstant(DenseElementsAttr::get(type, values));
}

Tensor GraphBuilder::getIota(const Dim &size) {
  SizeList sizes = split(size);
  return create<IotaOp>(sizes.values, sizes.constants);
}

SizeList GraphBuilder::split(ArrayRef<Dim> sizes) {
  SizeList list;
  for (const Dim &size : sizes) {
    // The least integer spells `?`, so it too must be an operand.
    list.constants.push_back(size.getStaticSize());
    if (ShapedType::isDynamic(list.constants.back()))
      list.values.push_back(size.materializeValue(ops, loc));
  }
  return list;
}

void GraphBuilder::prepareBroadcast(MutableArrayRef<Tensor> tensors,
                                    int64_t ignored) {
  if (failed())
    return;
  Shape common;
  for (Tensor tensor : tensors)
    common =
        broadcastShapes(common, ArrayRef(tensor.getShape()).drop_back(ignored));
  for (Tensor &tensor : tensors)
    tensor = tensor.stretchTo(common, ignored);
}

//===----------------------------------------------------------------------===//
// Tensor
//===----------------------------------------------------------------------===//

Type Tensor::getElementType() const {
  return value ? getElementTypeOrSelf(value) : builder->ops.getF32Type();
}

int64_t Tensor::getRank() const {
  return value ? getTensorType(value).getRank() : 0;
}

Shape Tensor::getShape() const {
  return value ? builder->getShape(value) : Shape();
}

/// Requires `tensor` to have `count` dimensions from `axis` on.
static bool hasAxes(Tensor tensor, int64_t axis, int64_t count = 1) {
  return tensor.getBuilder().require(axis >= 0 && count >= 0 &&
                                         axis + count <= tensor.getRank(),
                                     "an input has too few dimensions");
}

Dim Tensor::getDim(int64_t axis) const {
  axis += axis < 0 ? getRank() : 0;
  return hasAxes(*this, axis) ? getShape()[axis] : 1;
}

Tensor Tensor::cast(Type elementType) const {
  if (elementType == getElementType())
    return *this;
  Tensor result = apply<CastOp>(elementType);
  return result ? Tensor(*builder, makeOptional(result.value)) : result;
}

Tensor Tensor::bitcast(Type elementType) const {
  return elementType == getElementType() ? *this
                                         : apply<BitcastOp>(elementType);
}

Tensor Tensor::widen() const {
  return isa<Float16Type, BFloat16Type>(getElementType())
             ? cast(builder->ops.getF32Type())
             : *this;
}

Tensor Tensor::reshape(ArrayRef<Dim> shape) const {
  if (llvm::equal(shape, getShape()))
    return *this;
  SizeList sizes = builder->split(shape);
  return apply<ReshapeOp>(sizes.values, sizes.constants);
}

Tensor Tensor::reshape(int64_t axis, int64_t count, ArrayRef<Dim> sizes) const {
  if (!hasAxes(*this, axis, count))
    return {*builder};
  Shape shape = getShape();
  shape.insert(shape.erase(shape.begin() + axis, shape.begin() + axis + count),
               sizes.begin(), sizes.end());
  return reshape(shape);
}

Tensor Tensor::squeeze(ArrayRef<int64_t> axes) const {
  Shape shape;
  for (auto [axis, size] : llvm::enumerate(getShape()))
    if (!llvm::is_contained(axes, static_cast<int64_t>(axis)))
      shape.push_back(size);
  return reshape(shape);
}

Tensor Tensor::merge(int64_t axis, int64_t count) const {
  if (!hasAxes(*this, axis, count))
    return {*builder};
  return reshape(axis, count,
                 Dim::product(ArrayRef(getShape()).slice(axis, count)));
}

Tensor Tensor::alignTo(int64_t axis, int64_t rank) const {
  Shape shape = getShape();
  shape.append(std::max<int64_t>(rank - axis - getRank(), 0), 1);
  return reshape(shape);
}

Tensor Tensor::broadcast(ArrayRef<Dim> shape) const {
  if (llvm::equal(shape, getShape()))
    return *this;
  SizeList sizes = builder->split(shape);
  return apply<BroadcastOp>(sizes.values, sizes.constants);
}

Tensor Tensor::stretchTo(ArrayRef<Dim> shape, int64_t ignored) const {
  Shape stretched = getShape();
  for (auto [size, target] :
       llvm::zip(llvm::reverse(MutableArrayRef(stretched).drop_back(ignored)),
                 llvm::reverse(shape)))
    if (!size.isConstant() && mayStretch(size, target))
      size = target;
  return broadcast(stretched);
}

Tensor Tensor::transpose(ArrayRef<int64_t> permutation) const {
  if (llvm::equal(permutation, llvm::seq(getRank())))
    return *this;
  return apply<TransposeOp>(permutation);
}

Tensor Tensor::moveAxis(int64_t from, int64_t to) const {
  if (!hasAxes(*this, from) || !hasAxes(*this, to))
    return {*builder};
  Ints permutation = getRange(0, getRank());
  permutation.erase(permutation.begin() + from);
  permutation.insert(permutation.begin() + to, from);
  return transpose(permutation);
}

Tensor Tensor::slice(ArrayRef<Dim> offsets, ArrayRef<Dim> sizes,
                     ArrayRef<int64_t> strides) const {
  if (llvm::equal(sizes, getShape()) &&
      llvm::equal(offsets, Shape(sizes.size())) &&
      llvm::equal(strides, Ints(sizes.size(), 1)))
    return *this;
  SizeList from = builder->split(offsets), count = builder->split(sizes);
  return apply<SliceOp>(from.values, from.constants, count.values,
                        count.constants, strides);
}

Tensor Tensor::slice(int64_t axis, const Dim &offset, const Dim &size,
                     int64_t stride) const {
  if (!hasAxes(*this, axis))
    return {*builder};
  Shape offsets(getRank()), sizes = getShape();
  Ints strides(getRank(), 1);
  offsets[axis] = offset;
  sizes[axis] = size;
  strides[axis] = stride;
  return slice(offsets, sizes, strides);
}

Tensor Tensor::at(int64_t axis, const Dim &index) const {
  return slice(axis, index, 1).squeeze(axis);
}

Tensor Tensor::pad(ArrayRef<Dim> low, ArrayRef<Dim> high,
                   TypedAttr fill) const {
  int64_t rank = getRank(), first = rank - std::ssize(low);
  if (!hasAxes(*this, first, 0))
    return {*builder};
  Shape before(rank), after(rank), offsets(rank), sizes = getShape();
  auto positivePart = [&](const Dim &amount) {
    return builder->isAtMost(0, amount) ? amount : Dim::max(amount, 0);
  };
  for (int64_t axis : llvm::seq(first, rank)) {
    before[axis] = positivePart(low[axis - first]);
    after[axis] = positivePart(high[axis - first]);
    offsets[axis] = before[axis] - low[axis - first];
    sizes[axis] = sizes[axis] + low[axis - first] + high[axis - first];
  }
  Tensor padded = *this;
  if (before != Shape(rank) || after != Shape(rank)) {
    SizeList a = builder->split(before), b = builder->split(after);
    padded = apply<PadOp>(a.values, a.constants, b.values, b.constants,
                          fill ? fill : getScalarAttr(getElementType(), 0));
  }
  return padded.slice(offsets, sizes, Ints(rank, 1));
}

Tensor Tensor::gather(Tensor indices, int64_t axis) const {
  return apply<GatherOp>(indices, axis);
}

Tensor Tensor::reduce(ReduceKind kind, ArrayRef<int64_t> axes) const {
  return axes.empty() ? *this : builder->create<ReduceOp>(kind, *this, axes);
}

Tensor Tensor::reduce(ReduceKind kind) const {
  return reduce(kind, getRange(0, getRank())).reshape({});
}

//===----------------------------------------------------------------------===//
// Steps on several tensors
//===----------------------------------------------------------------------===//

std::pair<Tensor, Tensor> Operand::unify(const Operand &a, const Operand &b) {
  Tensor model = std::get<Tensor>(
      std::holds_alternative<Tensor>(a.content) ? a.content : b.content);
  auto toTensor = [&](const Operand &operand) {
    GraphBuilder &builder = model.getBuilder();
    if (const auto *number = std::get_if<double>(&operand.content))
      return builder.getScalar(model.getElementType(), *number);
    if (const auto *size = std::get_if<Dim>(&operand.content))
      return builder.getSizes(*size).reshape({}).cast(model.getElementType());
    return std::get<Tensor>(operand.content);
  };
  return {toTensor(a), toTensor(b)};
}

template <typename Op, typename... Kind>
static Tensor binary(const Operand &lhs, const Operand &rhs, Kind... kind) {
  auto [a, b] = Operand::unify(lhs, rhs);
  Tensor operands[] = {a, b};
  a.getBuilder().prepareBroadcast(operands);
  return a.getBuilder().create<Op>(kind..., operands[0], operands[1]);
}

Tensor operator+(const Operand &lhs, const Operand &rhs) {
  return binary<AddOp>(lhs, rhs);
}

Tensor operator-(const Operand &lhs, const Operand &rhs) {
  return binary<SubOp>(lhs, rhs);
}

Tensor operator*(const Operand &lhs, const Operand &rhs) {
  return binary<MulOp>(lhs, rhs);
}

Tensor operator/(const Operand &lhs, const Operand &rhs) {
  return binary<DivOp>(lhs, rhs);
}

Tensor operator%(const Operand &lhs, const Operand &rhs) {
  return binary<RemOp>(lhs, rhs);
}

Tensor operator&(const Operand &lhs, const Operand &rhs) {
  return bitwise(BitwiseKind::And, lhs, rhs);
}

Tensor operator|(const Operand &lhs, const Operand &rhs) {
  return bitwise(BitwiseKind::Or, lhs, rhs);
}

Tensor operator-(Tensor x) { return x.apply<NegOp>(); }

Tensor pow(const Operand &base, const Operand &exponent) {
  return binary<PowOp>(base, exponent);
}

Tensor maximum(const Operand &lhs, const Operand &rhs) {
  return binary<MaxOp>(lhs, rhs);
}

Tensor minimum(const Operand &lhs, const Operand &rhs) {
  return binary<MinOp>(lhs, rhs);
}

Tensor clamp(Tensor x, const Operand &low, const Operand &high) {
  return minimum(maximum(x, low), high);
}

Tensor bitwise(BitwiseKind kind, const Operand &lhs, const Operand &rhs) {
  return binary<BitwiseOp>(lhs, rhs, kind);
}

Tensor compare(CompareKind kind, const Operand &lhs, const Operand &rhs) {
  return binary<CompareOp>(lhs, rhs, kind);
}

Tensor isEqual(const Operand &lhs, const Operand &rhs) {
  return compare(CompareKind::Eq, lhs, rhs);
}

Tensor isLess(const Operand &lhs, const Operand &rhs) {
  return compare(CompareKind::Lt, lhs, rhs);
}

Tensor isAtMost(const Operand &lhs, const Operand &rhs) {
  return compare(CompareKind::Le, lhs, rhs);
}

Tensor where(Tensor condition, const Operand &onTrue, const Operand &onFalse) {
  auto [a, b] = Operand::unify(onTrue, onFalse);
  Tensor operands[] = {condition, a, b};
  a.getBuilder().prepareBroadcast(operands);
  return operands[0].apply<SelectOp>(operands[1], operands[2]);
}

Tensor math(MathKind kind, Tensor x) {
  return x.getBuilder().create<MathOp>(kind, x);
}

Tensor matmul(Tensor lhs, Tensor rhs) {
  GraphBuilder &builder = lhs.getBuilder();
  if (!hasAxes(lhs, 0) || !hasAxes(rhs, 0))
    return {builder};
  Tensor operands[] = {lhs.getRank() == 1 ? lhs.unsqueeze(0) : lhs,
                       rhs.getRank() == 1 ? rhs.unsqueeze(1) : rhs};
  builder.prepareBroadcast(operands, /*ignored=*/2);
  Tensor product = operands[0].apply<MatmulOp>(operands[1]);
  Ints added;
  if (lhs.getRank() == 1)
    added.push_back(product.getRank() - 2);
  if (rhs.getRank() == 1)
    added.push_back(product.getRank() - 1);
  return product.squeeze(added);
}

Tensor concat(ArrayRef<Tensor> tensors, int64_t axis) {
  GraphBuilder &builder = tensors.front().getBuilder();
  if (tensors.size() == 1)
    return tensors.front();
  auto values = llvm::map_to_vector(tensors, std::mem_fn(&Tensor::getValue));
  builder.require(!llvm::is_contained(values, Value()),
                  "a required input is missing");
  Tensor whole = builder.create<ConcatOp>(values, axis);
  auto op = whole ? whole.getValue().getDefiningOp<ConcatOp>() : nullptr;
  if (!op)
    return whole;
  Value tree = createConcatTree(
      builder.ops, op, [&](Value part) { return builder.getShape(part); });
  if (!tree)
    return whole;
  builder.discard(op);
  return {builder, tree};
}

} // namespace kiln::composite
