// What evaluating some elements of a kernel touches, and so which of its loops
// can become one.

#pragma once

#include "kiln/Linalg/Analysis.h"

#include "llvm/ADT/SmallBitVector.h"

namespace kiln::codegen {

/// Dimension `numLoops` of an index stands for the innermost loop of whichever
/// reduction is being evaluated, and the one after it for the reduction's other
/// loops.
class Footprint {
public:
  /// The element of `given` is at hand, and needs no evaluation.
  Footprint(KernelAnalysis &analysis, unsigned numLoops, Value given = {})
      : numLoops(numLoops), feedsReduction(numLoops), analysis(analysis),
        given(given), indexed(numLoops) {}

  /// Adds all that it takes to evaluate an element.
  void trace(const Access &viewed);
  /// The same for the kernel's result `index`.
  void traceResult(const Access &result, unsigned index);

  /// Drops the loops of one iteration, and joins each to the next if it can.
  Loops merge(ArrayRef<Loop> loops) const;

  const unsigned numLoops;
  SmallVector<StridedAccess, 0> memory;
  llvm::SmallBitVector feedsReduction;
  /// The elements of computed tensors, each after those that it needs.
  SmallVector<Access> computed;

private:
  void markLoops(ArrayRef<AffineExpr> indices,
                 llvm::SmallBitVector &loops) const;

  KernelAnalysis &analysis;
  Value given;
  /// Loops whose value matters for more than a linear address.
  llvm::SmallBitVector indexed;
};

} // namespace kiln::codegen
