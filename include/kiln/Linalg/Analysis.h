// What a kernel's linalg ops amount to: which loops it has, and how each loop
// moves through memory. Schedules are chosen, checked and obeyed in these
// terms.

#pragma once

#include "kiln/Linalg/Factor.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kiln::codegen {

/// Loop `position` of a nest. It may also stand for the loops just outside it:
/// where these continue every access, they stay at 0 and it runs on past its
/// own dimension's end, which reaches the same addresses.
struct Loop {
  unsigned position;
  Dim size;
};
using Loops = SmallVector<Loop, 4>;

/// The independent vectors that hide the latency of a chain of operations.
constexpr int64_t kChains = 4;

Dim getTripCount(ArrayRef<Loop> loops);

/// Whether `factor` provably divides `size`.
inline bool isMultiple(const Dim &size, int64_t factor) {
  return Dim::floorDiv(size, factor) * factor == size;
}

/// A kernel that evaluates each element of its results on its own.
struct MapNest {
  unsigned numLoops = 0;
  SmallVector<Access, 1> results;
  /// The loops that tasks share out. Every reduction stays the same across the
  /// `inner` loops, so those are kept within a task.
  Loops rows, inner;
  /// The loop that runs along the vector lanes. There is none when the kernel's
  /// reductions have better use for them.
  std::optional<Loop> columns;
  bool columnsAreInner = false;
  /// Whether each lane works through a reduction of its own.
  bool reducesInLanes = false;
  /// Whether some operand is contiguous along a row loop, and not the columns.
  bool transposes = false;
  /// What to evaluate before the inner loops, in order.
  SmallVector<Access> hoisted;
  /// About how many scalar operations one element of the results costs.
  int64_t work = 1;
};

/// sums[batch, rows, columns] = sum over K of a * b, where `b` is the same
/// for every row. Matmuls and all convolutions have this form.
struct Product {
  Loops batch, rows, k;
  Loop columns;

  /// `a` has a column stride of 0, or of 1 as in a depthwise convolution. If
  /// `b` is packed, its column stride only holds from panel to panel.
  Factor a, b;
  /// The columns in each panel of `b`, or 0 if it is not packed.
  int64_t panelWidth = 0;
  /// So many neighbouring columns read the `a` of the first of them, as in a
  /// convolution of narrow groups. Otherwise that is like a depthwise one.
  int64_t groupWidth = 1;
  Type accumulator;

  Type getAccumulatorType() const { return accumulator; }
  /// Whether a factor has a scale or a zero point. Only a product with 8-bit
  /// integers for `b` may.
  bool hasParameters() const { return a.scale || a.zero || b.scale || b.zero; }
  /// Whether `decode` is all there is to each factor.
  bool hasPlainFactors() const {
    return !hasParameters() && !a.isSign && !b.isSign;
  }
  /// The first loops of K, along which those parameters change.
  ArrayRef<Loop> getGroups() const;
  bool isDepthwise() const { return a.memory.strides[columns.position] != 0; }
};

/// A kernel whose results are the epilogue of a product.
struct Contraction : Product {
  linalg::GenericOp op;
  SmallVector<Access, 1> results;
  /// The loops before any were merged. Only the rows omit those of size 1.
  Loops wholeRows, wholeK;
  unsigned operandOfB = 0;
  bool startsAtZero = false;

  /// What the sums start from.
  Access getInit() const;
  /// The row loops that no tile spans: for a depthwise convolution, all but the
  /// last.
  ArrayRef<Loop> getLines() const {
    return ArrayRef(rows).take_front(
        isDepthwise() && !rows.empty() ? rows.size() - 1 : 0);
  }
  /// Whether `a` can be copied in runs of `length` along its last loop over K.
  bool canStage(int64_t length) const;
};

/// A `kiln.attention`, over the loops (batch, head, position, feature).
struct Attention {
  AttentionOp op;
  SmallVector<Access, 1> results;
  StridedAccess query, key, value;

  Type getAccumulatorType() const;
};

/// Whether `op` is a function such as exp: a chain so long that only several
/// vectors side by side keep a CPU busy.
bool isLongChain(Operation *op);

class KernelAnalysis : public ShapeAnalysis {
public:
  explicit KernelAnalysis(func::FuncOp kernel) : kernel(kernel) {}

  std::optional<Contraction> matchContraction();
  std::optional<Attention> matchAttention();
  /// Any kernel without attention is a map; emits an error if this one has an
  /// op that cannot be evaluated.
  FailureOr<MapNest> matchMap();

  /// The distance between neighbours along each dimension of a dense tensor.
  Shape getStrides(Value tensor);
  Shape getLoopSizes(linalg::GenericOp op);
  /// None unless the address is linear in the loops.
  std::optional<StridedAccess> getStrided(const Access &access,
                                          unsigned numLoops);

  /// The kernel's results, without the `tensor.pad` that may surround one.
  SmallVector<Value> getComputedResults();

  /// Whether the kernel has an op that `isLongChain` holds for.
  bool hasLongChain();

  func::FuncOp kernel;

private:
  /// The element of each result of the kernel that goes with an element of
  /// `anchor`, if the ops between them keep elements one to one.
  std::optional<SmallVector<Access, 1>> followEpilogue(const Access &anchor);
};

} // namespace kiln::codegen
