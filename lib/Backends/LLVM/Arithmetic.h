// Short spellings for the bit tricks and polynomials that stand in for scalar
// or vector ops.

#pragma once

#include "kiln/Target/Properties.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/IR/Builders.h"

namespace kiln {
using namespace mlir;

/// Builds ops before `op`, on as many lanes as its result has.
class LaneBuilder : public OpBuilder {
public:
  explicit LaneBuilder(Operation *op)
      : OpBuilder(op), loc(op->getLoc()),
        lanes(dyn_cast<VectorType>(op->getResult(0).getType())) {}

  template <typename Op, typename... Args>
  Value make(Args &&...args) {
    return Op::create(*this, loc, std::forward<Args>(args)...);
  }

  /// A cast, such as `arith.bitcast`, of each lane to `elementType`.
  template <typename Op>
  Value convert(Value value, Type elementType) {
    return make<Op>(getLanesOf(elementType), value);
  }

  Value real(float value) {
    return createScalarOrSplatConstant(*this, loc, getLanesOf(getF32Type()),
                                       APFloat(value));
  }

  Value word(uint32_t value) {
    return createScalarOrSplatConstant(*this, loc, getLanesOf(getI32Type()),
                                       APInt(32, value));
  }

  Value toWord(Value real) {
    return convert<arith::BitcastOp>(real, getI32Type());
  }
  Value toReal(Value word) {
    return convert<arith::BitcastOp>(word, getF32Type());
  }

private:
  Type getLanesOf(Type elementType) {
    return lanes ? lanes.clone(elementType) : elementType;
  }

  Location loc;
  VectorType lanes;
};

/// Rewrites the arithmetic in `kernel` that LLVM would lower slowly, or through
/// the compiler's support library, which a kernel is not linked with.
void legalizeArithmetic(Operation *kernel, const TargetProperties &target);

} // namespace kiln
