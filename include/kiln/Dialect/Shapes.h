// Shape inference over symbolic dimensions. Each op has one shape function,
// which sees its operands through a ShapeContext: from their types alone when
// the op is built or verified, and through a ShapeAnalysis in passes.

#pragma once

#include "kiln/Dialect/Dim.h"

#include "mlir/IR/PatternMatch.h"

namespace kiln {

/// The most dimensions that a tensor may have, as in NumPy.
constexpr int64_t kMaxRank = 64;

/// A tensor type whose dynamic dimensions are expressions.
struct SymbolicType {
  Shape shape;
  Type elementType;

  RankedTensorType getStaticType() const {
    return RankedTensorType::get(getStaticShape(shape), elementType);
  }
};

/// A condition that an op needs and that only the run can decide.
struct ShapeConstraint {
  enum Relation : uint8_t { Equal, AtMost, EqualOrOne };
  Relation relation;
  Dim lhs, rhs;
  /// Says what is wrong; `{0}` and `{1}` stand for the two sides.
  std::string message;
};

/// The symbolic shape of any tensor, and value of any index, in a function.
/// Answers are cached. While rewriting, install the analysis as the rewriter's
/// listener, so that it forgets erased values.
class ShapeAnalysis : public RewriterBase::Listener {
public:
  Shape getShape(Value tensor);
  Dim getDim(Value tensor, int64_t axis) { return getShape(tensor)[axis]; }
  Dim getIndex(OpFoldResult index);

  void notifyOperationErased(Operation *op) override;

private:
  const Shape &lookup(Value value);
  Shape compute(Value value);
  Shape computeArgument(BlockArgument argument);
  Dim computeIndex(Value index);

  /// An index value is stored as a shape of rank 1.
  DenseMap<Value, Shape> cache;
  /// The values that cached answers use as symbols.
  DenseSet<Value> symbols;
};

class ShapeContext {
public:
  /// Reads shapes from types, and reports errors at `loc` if it is given.
  explicit ShapeContext(std::optional<Location> loc, StringRef opName = "")
      : loc(loc), opName(opName) {}
  explicit ShapeContext(ShapeAnalysis &analysis) : analysis(&analysis) {}

  Shape getShape(Value tensor);
  /// The sizes of a list that mixes constants and index operands.
  Shape getSizes(ArrayRef<int64_t> constants, ValueRange operands);

  /// Reports why the op is invalid.
  LogicalResult fail(const Twine &message);

  /// Fails if the relation cannot hold, and records it if it may not.
  LogicalResult require(const Dim &lhs, ShapeConstraint::Relation relation,
                        const Dim &rhs, const Twine &message);
  /// Requires two sizes to be equal and returns the simpler.
  FailureOr<Dim> unify(const Dim &lhs, const Dim &rhs, const Twine &message);
  /// The shape that `tensors` broadcast to, without their last `ignored`
  /// dimensions. Only sizes that a type states to be 1 stretch.
  FailureOr<Shape> broadcast(ValueRange tensors, int64_t ignored = 0);

  ArrayRef<ShapeConstraint> getConstraints() const { return constraints; }

private:
  std::optional<Location> loc;
  StringRef opName;
  ShapeAnalysis *analysis = nullptr;
  SmallVector<ShapeConstraint, 0> constraints;
};

/// Has the host program check `constraint` at the insertion point.
void emitCheck(OpBuilder &builder, Location loc,
               const ShapeConstraint &constraint);

} // namespace kiln
