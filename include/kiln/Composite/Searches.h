// Sorts, and the searches that build on them.

#pragma once

#include "kiln/Composite/Tensor.h"

namespace kiln::composite {

/// The positions of the first `count` elements along `axis`, once sorted.
Tensor argsort(Tensor x, int64_t axis, const Dim &count,
               bool isDescending = false);

/// The positions at which a list of booleans is true.
Tensor findTrue(Tensor mask);

/// How many elements of `sorted` are less than each of `values`, or with
/// `countsEqual` at most that. A list serves all the values; otherwise the two
/// differ only in their last dimension, along which the search runs.
Tensor searchSorted(Tensor sorted, Tensor values, bool countsEqual);

struct UniqueOptions {
  /// Merges only neighbours, and does not sort.
  bool isConsecutive = false;
  /// Orders the results by their first appearance, not by value.
  bool keepsOrder = false;
  /// NaNs count as one value, as in NumPy. Otherwise each is distinct.
  bool mergesNans = false;
};

/// The distinct slices of `x` along `axis`, the first position of each, which
/// of them each slice of `x` is, and how often each occurs.
SmallVector<Tensor> findUnique(Tensor x, int64_t axis, UniqueOptions options);

} // namespace kiln::composite
