// The border of a padded result.

#pragma once

#include "kiln/Backends/Common/KernelBuilder.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace kiln::codegen {

/// In memory, each dimension's border is a run before and a run after the
/// interior, for every interior position of the dimensions outside it.
struct Border {
  Border(KernelBuilder &b, tensor::PadOp pad)
      : interior(b.analysis.getShape(pad.getSource())),
        strides(b.analysis.getStrides(pad)), low(pad.getStaticLow()),
        high(pad.getStaticHigh()),
        value(
            b.clone(
                 *skipSignCasts(pad.getConstantPaddingValue()).getDefiningOp())
                ->getResult(0)) {}

  Shape interior, strides;
  ArrayRef<int64_t> low, high;
  /// What it is filled with.
  Value value;
};

} // namespace kiln::codegen
