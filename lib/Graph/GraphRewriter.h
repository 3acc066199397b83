// The rewriter of the graph passes. It knows symbolic shapes, and evaluates the
// ops that it is asked to create on constants, so that a rewrite reads the same
// whether or not its operands are known.

#pragma once

#include "kiln/Dialect/Constants.h"
#include "kiln/Dialect/Ops.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/PatternMatch.h"

namespace kiln {

/// Whether `op` only rearranges or repeats its operand's elements.
inline bool isView(Operation *op) {
  return isa<ReshapeOp, TransposeOp, BroadcastOp, SliceOp>(op);
}

class GraphRewriter : public IRRewriter {
public:
  /// `module` must be the only one in its context, as dead weights are freed.
  explicit GraphRewriter(ModuleOp module)
      : IRRewriter(module.getContext(), &shapes), module(module) {}

  ShapeAnalysis shapes;

  /// Creates a tensor op, or the constant that it comes to.
  template <typename Op, typename... Args>
  Value emit(Location loc, Args &&...args) {
    return finish(Op::create(*this, loc, std::forward<Args>(args)...));
  }
  /// A copy of `op` with other operands.
  Value rebuild(Operation *op, ValueRange operands);
  /// Infers the type of a new op that has no users, and folds it if it can.
  Value finish(Operation *op);

  /// These create nothing where they would change nothing.
  Value reshape(Location loc, Value tensor, ArrayRef<Dim> shape);
  Value transpose(Location loc, Value tensor, ArrayRef<int64_t> permutation);
  /// Gives the result of several steps its type, with no duty to round.
  Value narrow(Location loc, Value tensor, Type type);
  /// Adds leading dimensions of size 1.
  Value expand(Location loc, Value tensor, int64_t rank);

  /// Replaces `op` by `value`, broadcast to exactly the same type, and erases
  /// what only `op` used. Always succeeds, so that a rewrite can end with it.
  LogicalResult replace(Operation *op, Value value);

  /// A constant for an op on constants, whatever its size, or null.
  Value evaluateToConstant(Operation *op);

private:
  Value fitTo(Value value, Value model);
  void eraseWithProducers(Operation *op);

  ModuleOp module;
  int64_t bytesSinceRelease = 0;
};

/// Folding an op that inflates a constant pays only up to this many elements.
constexpr int64_t kSmallConstant = 4096;

inline bool isConstantTensor(Value value) {
  return value.getDefiningOp<ConstantOp>();
}

/// The number of elements that a `kiln.constant` keeps in memory.
int64_t countStoredElements(Value constant);

/// Whether `op` has constant operands, and its result is better stored than
/// computed by the kernel that reads it.
bool isWorthFolding(Operation *op);

/// Whether `op` transposes a large constant only for matrix products, whose
/// packing does that without another copy.
bool isTransposedWeight(Operation *op);

/// Whether implicit broadcasting would do what `op` does.
bool isImplicit(BroadcastOp op, ShapeAnalysis &shapes);

/// Axes that a reshape merges and splits into others, without those of size 1.
struct AxisGroup {
  SmallVector<int64_t, 2> from, to;
};
/// The finest such groups, unless the sizes cannot be matched.
std::optional<SmallVector<AxisGroup>> groupAxes(ArrayRef<Dim> from,
                                                ArrayRef<Dim> to);

/// The location of an op that does the work of two.
Location fuseLocations(Operation *first, Operation *second);

/// Erases dead ops and merges equal ones.
void cleanUp(func::FuncOp function);

} // namespace kiln
