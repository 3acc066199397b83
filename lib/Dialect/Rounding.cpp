// Tells apart the ops whose float results need rounding.

#include "kiln/Dialect/Rounding.h"

#include "llvm/ADT/TypeSwitch.h"

namespace kiln {

Value makeOptional(Value result) {
  if (auto cast = result.getDefiningOp<CastOp>();
      cast && has16BitFloats(result) &&
      getElementTypeOrSelf(cast.getInput()).isF32())
    cast->setAttr(kOptionalAttr, UnitAttr::get(result.getContext()));
  return result;
}

static bool accumulates(std::optional<ReduceKind> kind) {
  return kind && kind != ReduceKind::Max && kind != ReduceKind::Min;
}

bool accumulatesInF32(Operation *op) {
  return isa<MatmulOp, ConvOp, PoolOp>(op) && makesNumbers(op) &&
         has16BitFloats(op->getResult(0));
}

bool makesNumbers(Operation *op) {
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case<AddOp, SubOp, MulOp, DivOp, RemOp, PowOp, ExpOp, LogOp, SqrtOp,
            ErfOp, TanhOp, SigmoidOp, GeluOp, MathOp, MatmulOp, ConvOp,
            SoftmaxOp, LayerNormOp, RmsNormOp, BatchNormOp>(
          [](auto) { return true; })
      .Case<ReduceOp, PoolOp, ScanOp>(
          [](auto reduction) { return accumulates(reduction.getKind()); })
      .Case([](ScatterOp scatter) { return accumulates(scatter.getCombine()); })
      .Default(false);
}

} // namespace kiln
