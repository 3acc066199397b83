// How the columns of a product are cut into panels.

#pragma once

#include "Lowering.h"

namespace kiln::cpu {

/// Some columns, as one set of lanes for each vector.
struct Panel {
  Dim index;
  SmallVector<LaneSet> vectors;
};

class Panels {
public:
  /// The columns of `sink`, in panels of `size`. With `mayOvershoot`, there is
  /// room for whole panels, so the last needs no code of its own.
  Panels(Lowering &lowering, const Sink &sink, int64_t size, int64_t lanes,
         bool mayOvershoot);

  void forEach(function_ref<void(const Panel &)> body) const;
  /// Runs `body` if the last panel is not whole, with its columns.
  void whenLastIsPartial(function_ref<void(const Dim &)> body) const;

  Dim count, wholeCount;
  /// Whether the last panel is computed whole, though it is not.
  bool overshoots;

private:
  KernelBuilder &b;
  int64_t size, lanes, mostColumns;
  Dim columns;
  /// The columns of a partial panel, if they are known.
  std::optional<int64_t> remainder;
};

} // namespace kiln::cpu
