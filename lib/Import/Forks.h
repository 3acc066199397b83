// An If whose branches differ in rank, as exporters write for `squeeze`.
//
// A tensor's rank is fixed, so the nodes that follow such an If move into both
// of its branches, up to where the ranks agree again. If those nodes suit only
// one rank, or a graph's output declares it, the If becomes that branch and a
// check that the run takes it.

#pragma once

#include "kiln/Composite/Tensor.h"

namespace kiln::onnx {

/// The condition of such an If.
struct Fork {
  Value tensor;
  Dim condition;
  Location loc;
};

struct Forks {
  /// `fork`'s condition, as a constant if the nodes being imported are on one
  /// side of a fork with the same.
  Dim resolve(const Fork &fork) const;

  /// Set by an If that has just failed for its ranks.
  std::optional<Fork> found;
  /// The forks on the way to the nodes being imported, and the side of each.
  SmallVector<std::pair<Fork, bool>, 0> taken;
  /// How many times over those nodes are imported.
  int64_t copies = 1;
};

/// A name that is read after a list of nodes, and any rank that it declares.
struct Export {
  StringRef name;
  std::optional<int64_t> rank = {};
};

} // namespace kiln::onnx
