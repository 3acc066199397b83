// Turns each condition that an op needs, and its shapes leave open, into a
// check that the host program makes before the op runs.

#include "IndexBounds.h"
#include "kiln/Dialect/Constants.h"
#include "kiln/Graph/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln {
#define GEN_PASS_DEF_CHECKSHAPESPASS
#include "kiln/Graph/Passes.h.inc"

constexpr llvm::StringLiteral kOutOfRange =
    "index {0} is out of range for a dimension of size {1}";

static void assertInRange(OpBuilder &builder, Location loc, Value index,
                          const Dim &size, Value vacuous = {}) {
  auto isAtMost = [&](Value lhs, Value rhs) {
    return builder.createOrFold<arith::CmpIOp>(loc, arith::CmpIPredicate::sle,
                                               lhs, rhs);
  };
  Value holds = builder.createOrFold<arith::AndIOp>(
      loc, isAtMost((-size).materializeValue(builder, loc), index),
      isAtMost(index, (size - 1).materializeValue(builder, loc)));
  if (vacuous)
    holds = arith::OrIOp::create(builder, loc, holds, vacuous);
  AssertOp::create(builder, loc, holds, kOutOfRange,
                   ValueRange{index, size.materializeValue(builder, loc)});
}

/// The index that lies furthest from the valid range, or nearest to its ends.
static Value findWorstIndex(OpBuilder &builder, Location loc, Value indices) {
  RankedTensorType type = getTensorType(indices);
  auto axes = llvm::to_vector(llvm::seq(type.getRank()));
  SmallVector<Value> origin(type.getRank(),
                            arith::ConstantIndexOp::create(builder, loc, 0));
  auto reduce = [&](ReduceKind kind) -> Value {
    Value extreme = ReduceOp::create(builder, loc, kind, indices, axes);
    Value element = tensor::ExtractOp::create(builder, loc, extreme, origin);
    return arith::IndexCastOp::create(builder, loc, builder.getIndexType(),
                                      element);
  };
  Value greatest = reduce(ReduceKind::Max), least = reduce(ReduceKind::Min);
  // Index -1 - i is as far from the middle of the range as index i.
  Value mirrored = arith::SubIOp::create(
      builder, loc, arith::ConstantIndexOp::create(builder, loc, -1), least);
  Value leastIsWorse = arith::CmpIOp::create(
      builder, loc, arith::CmpIPredicate::sgt, mirrored, greatest);
  return arith::SelectOp::create(builder, loc, leastIsWorse, least, greatest);
}

template <typename Op>
static void checkIndices(OpBuilder &builder, Op op, ShapeAnalysis &shapes) {
  Location loc = op.getLoc();
  Dim size = shapes.getDim(op.getInput(), op.getAxis());
  auto [least, greatest] = findIndexBounds(op.getIndices(), shapes);
  auto isHighEnough = [&](const Dim &index) {
    return Dim(0).isAtMost(index) || (-1 - index).isAtMost(size - 1);
  };
  auto isLowEnough = [&](const Dim &index) {
    return index.isAtMost(-1) || index.isAtMost(size - 1);
  };
  if (least && greatest && isHighEnough(*least) && isLowEnough(*greatest))
    return;
  if (op.getIndices().template getDefiningOp<ConstantOp>()) {
    for (const std::optional<Dim> &index : {greatest, least})
      if (index && !(isHighEnough(*index) && isLowEnough(*index)))
        assertInRange(builder, loc, index->materializeValue(builder, loc),
                      size);
    return;
  }
  Dim count = Dim::product(shapes.getShape(op.getIndices()));
  Value isEmpty = builder.createOrFold<arith::CmpIOp>(
      loc, arith::CmpIPredicate::eq, count.materializeValue(builder, loc),
      arith::ConstantIndexOp::create(builder, loc, 0));
  assertInRange(builder, loc, findWorstIndex(builder, loc, op.getIndices()),
                size, isEmpty);
}

namespace {
struct CheckShapesPass : impl::CheckShapesPassBase<CheckShapesPass> {
  void runOnOperation() override {
    ShapeAnalysis shapes;
    // Layer after layer needs the same few conditions.
    constexpr size_t kRemembered = 128;
    DenseMap<Block *, SmallVector<ShapeConstraint, 0>> checked;
    getOperation().walk([&](ShapedOpInterface op) {
      OpBuilder builder(op);
      ShapeContext context(shapes);
      (void)op.inferType(context);
      auto &known = checked[op->getBlock()];
      for (const ShapeConstraint &constraint : context.getConstraints()) {
        auto recent = ArrayRef(known).take_back(kRemembered);
        if (llvm::any_of(recent, [&](const ShapeConstraint &other) {
              return other.relation == constraint.relation &&
                     other.lhs == constraint.lhs && other.rhs == constraint.rhs;
            }))
          continue;
        emitCheck(builder, op.getLoc(), constraint);
        known.push_back(constraint);
      }
      if (auto gather = dyn_cast<GatherOp>(op.getOperation()))
        checkIndices(builder, gather, shapes);
      if (auto scatter = dyn_cast<ScatterOp>(op.getOperation()))
        checkIndices(builder, scatter, shapes);
    });
  }
};
} // namespace

} // namespace kiln
