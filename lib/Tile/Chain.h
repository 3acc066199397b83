// What Chains.cpp finds, and ChainTask.cpp builds.

#pragma once

#include "kiln/Tile/TileBuilder.h"
#include "kiln/Tile/Tiling.h"

namespace kiln::codegen {

/// How a convolution goes down its input: each line of its result reads `span`
/// lines, and begins `stride` lines after the one before.
struct Window {
  int64_t stride, span;
};

/// One kernel of a chain. Its sizes are over the arguments of that kernel.
struct Link {
  explicit Link(func::FuncOp kernel) : analysis(kernel) {}

  KernelAnalysis analysis;
  Tiling tiling;
  /// None for a map.
  std::optional<Contraction> contraction;
  /// Its result as a matrix, and the rows that must be computed together.
  Dim rows, columns, lineRows = 1;
  /// Whether it has one result, with those rows and columns in order.
  bool writesRows = false;
  std::optional<Window> window;
  int64_t weightBytes = 0;
};

/// Each link but the first reads the result of the one before as its A: row for
/// row, or for the second link perhaps through its window.
struct Chain {
  SmallVector<Link *, 3> links;
  bool usesWindow = false;
  /// The lines of a task.
  int64_t band = 1;
  /// The bands for which scratch holds the lines under the window.
  int64_t heldBands = 1;

  /// The link whose lines the tasks count.
  size_t getLead() const { return usesWindow ? 1 : 0; }
  bool isInner(size_t link, unsigned argument) const {
    return link > 0 && links[link]->analysis.kernel.getArgument(argument) ==
                           links[link]->contraction->a.memory.buffer;
  }
};

/// Fills `function`, which takes the arguments of each link, but only the
/// dynamic sizes of those that are inner, then the last link's results and the
/// task. Returns the number of tasks, in the sizes of the lead.
Dim buildChain(const Chain &chain, func::FuncOp function);

} // namespace kiln::codegen
