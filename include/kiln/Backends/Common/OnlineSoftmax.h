// The arithmetic of a softmax over scores that come a few at a time, for every
// kind of attention. It takes scalars or vectors.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>

namespace kiln::codegen {

class OnlineSoftmax {
public:
  explicit OnlineSoftmax(KernelBuilder &b) : b(b) {}

  /// `value`, in the type of `like`.
  Value constant(double value, Value like) const {
    if (auto type = dyn_cast<VectorType>(like.getType()))
      return b.createSplat(type.getElementType(), value, type.getNumElements());
    return b.make<arith::ConstantOp>(b.getFloatAttr(like.getType(), value));
  }

  /// Ignores a NaN score, which reaches the result through its weight.
  Value getGreater(Value score, Value maximum) const {
    return b.make<arith::SelectOp>(
        b.make<arith::CmpFOp>(arith::CmpFPredicate::OGT, score, maximum), score,
        maximum);
  }

  /// What to subtract from scores: `maximum`, but 0 while every key is hidden,
  /// as -inf - -inf would make a NaN of nothing.
  Value getShift(Value maximum) const {
    Value isHidden = b.make<arith::CmpFOp>(arith::CmpFPredicate::OEQ, maximum,
                                           constant(-INFINITY, maximum));
    return b.make<arith::SelectOp>(isHidden, constant(0, maximum), maximum);
  }

  /// exp(score - maximum), which is 0 while every key is hidden.
  Value getWeight(Value score, Value maximum) const {
    return b.make<math::ExpOp>(b.make<arith::SubFOp>(score, getShift(maximum)));
  }

  /// 1 / sum, or 0 if there was no key.
  Value getReciprocal(Value sum) const {
    Value zero = constant(0, sum);
    return b.make<arith::SelectOp>(
        b.make<arith::CmpFOp>(arith::CmpFPredicate::OEQ, sum, zero), zero,
        b.make<arith::DivFOp>(constant(1, sum), sum));
  }

  Value getLogSum(Value maximum, Value sum) const {
    return b.make<arith::AddFOp>(maximum, b.make<math::LogOp>(sum));
  }

private:
  KernelBuilder &b;
};

} // namespace kiln::codegen
