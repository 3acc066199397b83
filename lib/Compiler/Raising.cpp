// generic(x, y) { mulf(a, exp(b)) }  ->  kiln.mul(x, kiln.exp(y))

#include "Raising.h"
#include "kiln/Composite/Tensor.h"
#include "kiln/Dialect/EntryPoint.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln {

using composite::GraphBuilder;
using composite::Tensor;

/// The comparisons that treat NaN as `kiln.compare` does.
static std::optional<CompareKind> getKind(arith::CmpFPredicate predicate) {
  using enum arith::CmpFPredicate;
  using enum CompareKind;
  for (auto [scalar, kind] : {std::pair{OEQ, Eq},
                              {UNE, Ne},
                              {OLT, Lt},
                              {OLE, Le},
                              {OGT, Gt},
                              {OGE, Ge}})
    if (scalar == predicate)
      return kind;
  return std::nullopt;
}

/// The kiln op for a scalar op on floats, or null.
static Tensor raise(GraphBuilder &b, Operation *op, ArrayRef<Tensor> x) {
  if (auto comparison = dyn_cast<arith::CmpFOp>(op)) {
    std::optional<CompareKind> kind = getKind(comparison.getPredicate());
    return kind ? b.create<CompareOp>(*kind, x[0], x[1]) : Tensor(b);
  }
  if (auto kind = symbolizeMathKind(op->getName().stripDialect()))
    // `math.round` takes ties away from zero, and Kiln's to even.
    return isa<math::RoundOp>(op) ? Tensor(b) : composite::math(*kind, x[0]);
  return llvm::TypeSwitch<Operation *, Tensor>(op)
      .Case([&](arith::AddFOp) { return x[0].apply<AddOp>(x[1]); })
      .Case([&](arith::SubFOp) { return x[0].apply<SubOp>(x[1]); })
      .Case([&](arith::MulFOp) { return x[0].apply<MulOp>(x[1]); })
      .Case([&](arith::DivFOp) { return x[0].apply<DivOp>(x[1]); })
      .Case([&](arith::MaximumFOp) { return x[0].apply<MaxOp>(x[1]); })
      .Case([&](arith::MinimumFOp) { return x[0].apply<MinOp>(x[1]); })
      .Case([&](arith::NegFOp) { return -x[0]; })
      .Case([&](arith::SelectOp) { return x[0].apply<SelectOp>(x[1], x[2]); })
      .Case([&](math::AbsFOp) { return x[0].apply<AbsOp>(); })
      .Case([&](math::ErfOp) { return x[0].apply<ErfOp>(); })
      .Case([&](math::ExpOp) { return x[0].apply<ExpOp>(); })
      .Case([&](math::LogOp) { return x[0].apply<LogOp>(); })
      .Case([&](math::PowFOp) { return x[0].apply<PowOp>(x[1]); })
      .Case([&](math::RsqrtOp) { return 1 / x[0].apply<SqrtOp>(); })
      .Case([&](math::SqrtOp) { return x[0].apply<SqrtOp>(); })
      .Case([&](math::TanhOp) { return x[0].apply<TanhOp>(); })
      .Default([&](Operation *) { return Tensor(b); });
}

/// On failure, this leaves only unused ops behind.
static void raise(linalg::GenericOp generic) {
  if (!llvm::all_of(generic.getIndexingMapsArray(),
                    std::mem_fn(&AffineMap::isIdentity)) ||
      generic.getNumReductionLoops() > 0 || generic.getNumResults() != 1 ||
      generic->hasAttr("kiln.schedule"))
    return;
  GraphBuilder b(generic.getContext());
  b.ops.setInsertionPoint(generic);
  b.loc = generic.getLoc();
  IRMapping tensors;
  tensors.map(generic.getBody()->getArguments(), generic->getOperands());
  auto lookUp = [&](Value scalar) {
    if (FloatAttr number; matchPattern(scalar, m_Constant(&number)))
      return b.getScalar(number);
    return Tensor(b, tensors.lookupOrNull(scalar));
  };
  for (Operation &op : generic.getBody()->without_terminator()) {
    if (isa<arith::ConstantOp>(op))
      continue;
    Tensor result =
        raise(b, &op, llvm::map_to_vector(op.getOperands(), lookUp));
    if (!result)
      return;
    tensors.map(op.getResult(0), result.getValue());
  }
  Value result =
      lookUp(generic.getBody()->getTerminator()->getOperand(0)).getValue();
  if (result && result.getType() == generic.getResult(0).getType())
    generic.getResult(0).replaceAllUsesWith(result);
}

void raiseElementwiseOps(func::FuncOp function) {
  function.walk([](linalg::GenericOp generic) { raise(generic); });
  eraseDeadOps(function);
}

} // namespace kiln
