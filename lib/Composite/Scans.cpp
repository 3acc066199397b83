// Scans by doubling: after step `k`, each element has combined the 2^k that end
// with it.

#include "kiln/Composite/Scans.h"
#include "kiln/Composite/ControlFlow.h"

#include <cmath>

namespace kiln::composite {

static Tensor logAddExp(Tensor a, Tensor b) {
  // Equal infinities have no difference.
  Tensor gap = where(isEqual(a, b), 0, (a - b).apply<AbsOp>());
  return maximum(a, b) + math(MathKind::Log1p, (-gap).apply<ExpOp>());
}

Tensor logCumSumExp(Tensor x, int64_t axis) {
  GraphBuilder &b = x.getBuilder();
  if (!b.require(axis >= 0 && axis < x.getRank(), "the axis is out of range"))
    return {b};
  Dim length = x.getDim(axis);
  auto step = [&](const Dim &, ArrayRef<Tensor> states) -> Iteration {
    Tensor sums = states[0], distance = states[1];
    Tensor sources = b.getIota(length) - distance;
    Tensor earlier = where(isLess(sources, 0).alignTo(axis, x.getRank()),
                           -INFINITY, sums.gather(maximum(sources, 0), axis));
    return {.states = {logAddExp(earlier, sums), distance * 2},
            .goesOn = b.readSize(isLess(distance * 2, length), "the distance")};
  };
  SmallVector<Tensor> states = buildLoop(
      b, INT64_MAX, {x.widen(), b.getScalar(b.ops.getI64Type(), 1)}, step);
  return states.empty() ? Tensor(b) : states[0].cast(x.getElementType());
}

} // namespace kiln::composite
