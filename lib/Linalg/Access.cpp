// Follows indices through indexing maps, and values through generics' bodies.

#include "kiln/Linalg/Access.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln::codegen {

Value skipSignCasts(Value value) {
  while (auto cast = value.getDefiningOp<UnrealizedConversionCastOp>())
    value = cast.getOperand(0);
  return value;
}

static Value getYielded(linalg::GenericOp op) {
  return skipSignCasts(op.getBody()->getTerminator()->getOperand(0));
}

Operation *getCombiner(linalg::GenericOp op) {
  if (op.getNumResults() != 1)
    return nullptr;
  Value accumulator = op.getRegionOutputArgs().front();
  while (accumulator.hasOneUse() &&
         isa<UnrealizedConversionCastOp>(*accumulator.user_begin()))
    accumulator = accumulator.user_begin()->getResult(0);
  Operation *combiner = getYielded(op).getDefiningOp();
  if (!accumulator.hasOneUse() || *accumulator.user_begin() != combiner ||
      !isa<arith::AddFOp, arith::MulFOp, arith::MaximumFOp, arith::MinimumFOp,
           arith::AddIOp, arith::MulIOp, arith::MaxSIOp, arith::MinSIOp,
           arith::MaxUIOp, arith::MinUIOp, arith::AndIOp, arith::OrIOp>(
          combiner))
    return nullptr;
  return combiner;
}

Indices getLoopIndices(MLIRContext *context, unsigned count) {
  return Indices(
      AffineMap::getMultiDimIdentityMap(count, context).getResults());
}

Indices apply(AffineMap map, ArrayRef<AffineExpr> loops) {
  return llvm::map_to_vector(map.getResults(), [&](AffineExpr index) {
    return index.replaceDims(loops);
  });
}

Indices solve(AffineMap map, ArrayRef<AffineExpr> indices, AffineExpr open) {
  Indices loops(map.getNumDims(), open);
  for (auto [result, index] : llvm::zip_equal(map.getResults(), indices))
    if (auto loop = dyn_cast<AffineDimExpr>(result))
      loops[loop.getPosition()] = index;
  return loops;
}

bool dependsOn(ArrayRef<AffineExpr> indices, unsigned loop) {
  return llvm::any_of(
      indices, [&](AffineExpr index) { return index.isFunctionOfDim(loop); });
}

/// An index computed in a generic's body, as an expression of its loops.
static AffineExpr getAffineIndex(Value index) {
  MLIRContext *context = index.getContext();
  if (std::optional<int64_t> constant = getConstantIntValue(index))
    return getAffineConstantExpr(*constant, context);
  Operation *op = index.getDefiningOp();
  if (auto loop = dyn_cast_if_present<linalg::IndexOp>(op))
    return getAffineDimExpr(loop.getDim(), context);
  if (!isa_and_present<arith::AddIOp, arith::MulIOp>(op) ||
      !getConstantIntValue(op->getOperand(1)))
    return {};
  AffineExpr lhs = getAffineIndex(op->getOperand(0));
  AffineExpr rhs = getAffineIndex(op->getOperand(1));
  return !lhs ? lhs : isa<arith::AddIOp>(op) ? lhs + rhs : lhs * rhs;
}

/// If `access` is to a mere copy of another tensor's elements, the access to
/// that tensor.
static std::optional<Access> lookThroughView(const Access &access) {
  auto op = access.tensor.getDefiningOp<linalg::GenericOp>();
  if (!op || op.getNumResults() != 1 ||
      !op.getIndexingMapsArray().back().isIdentity())
    return std::nullopt;
  Value yielded = getYielded(op);
  if (auto element = dyn_cast<BlockArgument>(yielded);
      element && element.getOwner() == op.getBody()) {
    OpOperand *source = op.getMatchingOpOperand(element);
    return Access{source->get(),
                  apply(op.getMatchingIndexingMap(source), access.indices)};
  }
  auto extract = yielded.getDefiningOp<tensor::ExtractOp>();
  if (!extract)
    return std::nullopt;
  Access source{extract.getTensor(), {}};
  for (Value index : extract.getIndices()) {
    AffineExpr expr = getAffineIndex(index);
    if (!expr)
      return std::nullopt;
    source.indices.push_back(expr.replaceDims(access.indices));
  }
  return source;
}

Access skipViews(Access access) {
  while (std::optional<Access> source = lookThroughView(access))
    access = std::move(*source);
  return access;
}

bool accumulate(AffineExpr index, const Dim &scale, StridedAccess &address) {
  if (auto constant = dyn_cast<AffineConstantExpr>(index)) {
    address.offset = address.offset + scale * constant.getValue();
    return true;
  }
  if (auto loop = dyn_cast<AffineDimExpr>(index)) {
    Dim &stride = address.strides[loop.getPosition()];
    stride = stride + scale;
    return true;
  }
  auto binary = dyn_cast<AffineBinaryOpExpr>(index);
  if (index.getKind() == AffineExprKind::Add)
    return accumulate(binary.getLHS(), scale, address) &&
           accumulate(binary.getRHS(), scale, address);
  if (index.getKind() != AffineExprKind::Mul)
    return false;
  auto factor = dyn_cast<AffineConstantExpr>(binary.getRHS());
  return factor &&
         accumulate(binary.getLHS(), scale * factor.getValue(), address);
}

} // namespace kiln::codegen
