// Builds branches and loops, for the operators that choose or repeat a step.

#pragma once

#include "kiln/Composite/Tensor.h"

namespace kiln::composite {

/// Builds the results for a condition that holds, or for one that does not.
using Branch = function_ref<SmallVector<Tensor>(bool holds)>;

/// The results of `branch`, for whether `condition` is other than 0. Their
/// ranks must agree; `onOtherRanks` may give a better reason where they do not.
SmallVector<Tensor> buildIf(GraphBuilder &b, const Dim &condition,
                            Branch branch,
                            function_ref<void()> onOtherRanks = {});

/// What one iteration leaves behind.
struct Iteration {
  /// The states of the next iteration, whose sizes may differ.
  SmallVector<Tensor> states;
  /// Tensors to collect from every iteration.
  SmallVector<Tensor> items = {};
  /// The loop ends if this is 0.
  Dim goesOn = 1;
};

/// Builds the iteration with a given number. It may be called more than once,
/// until the sizes that stay the same are known.
using LoopBody = function_ref<Iteration(const Dim &, ArrayRef<Tensor>)>;

/// Runs `body` up to `limit` times, or not at all if `starts` is 0. Returns the
/// last states, then a stack of each item. After a failure it returns nothing.
SmallVector<Tensor> buildLoop(GraphBuilder &b, const Dim &limit,
                              ArrayRef<Tensor> states, LoopBody body,
                              const Dim &starts = 1);

/// `x` with the elements along `axis` in the opposite order.
inline Tensor reverse(Tensor x, int64_t axis) {
  return x.slice(axis, x.getDim(axis) - 1, x.getDim(axis), /*stride=*/-1);
}

} // namespace kiln::composite
