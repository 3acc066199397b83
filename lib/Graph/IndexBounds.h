// What the ops that compute a tensor of indices say about its range.

#pragma once

#include "kiln/Dialect/Shapes.h"

namespace kiln {

/// No element is below `least` or above `greatest`, where these are known.
struct IndexBounds {
  std::optional<Dim> least, greatest;
};

/// Those of a constant are its extremes.
IndexBounds findIndexBounds(Value tensor, ShapeAnalysis &shapes);

} // namespace kiln
