// What the lowerings of kiln ops to linalg share. They build one form, which
// the loop generator can evaluate an element at a time: single-result
// `linalg.generic` ops into a `tensor.empty`, or for reductions into a
// `linalg.fill` of one.

#pragma once

#include "kiln/Dialect/Ops.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Builders.h"

namespace kiln {

/// A tensor's sizes. Those that its type leaves open are values.
using Sizes = SmallVector<OpFoldResult>;
using Indices = SmallVector<AffineExpr>;

/// A tensor, and its element that each iteration reads.
struct Access {
  Value tensor;
  Indices indices;
};

/// f32 for a narrower float, and any other type itself.
Type getComputeType(Type elementType);

class LinalgBuilder : public ImplicitLocOpBuilder {
public:
  /// Computes an element from the accessed ones. Both are signless, and a float
  /// result is rounded to the tensor's type.
  using Body = function_ref<Value(ValueRange)>;

  LinalgBuilder(Operation *op, ShapeAnalysis &shapes, bool widensSums = false)
      : ImplicitLocOpBuilder(op->getLoc(), op), shapes(shapes),
        widensSums(widensSums) {}

  template <typename Op, typename... Args>
  Value make(Args &&...args) {
    return Op::create(*this, getLoc(), std::forward<Args>(args)...);
  }

  Shape getShape(Value tensor) { return shapes.getShape(tensor); }
  Dim getDim(OpFoldResult index) { return shapes.getIndex(index); }
  Value materialize(const Dim &dim) {
    return dim.materializeValue(*this, getLoc());
  }
  Sizes getSizes(Value tensor);
  /// The loops `d0` to `d(count - 1)`.
  Indices getLoops(int64_t count);
  /// Reads `tensor` at the last of `loops`, and at 0 where it is stretched to
  /// `sizes`.
  Access broadcast(Value tensor, ArrayRef<AffineExpr> loops,
                   ArrayRef<OpFoldResult> sizes);

  /// A generic with one parallel loop for each of `sizes`.
  Value createMap(ArrayRef<OpFoldResult> sizes, Type elementType,
                  ArrayRef<Access> inputs, Body body);
  /// The same, over tensors that broadcast to `sizes`.
  Value createElementwise(ArrayRef<OpFoldResult> sizes, Type elementType,
                          ValueRange tensors, Body body);
  /// A generic that combines what `body` gives along those of its `numLoops`
  /// loops that `indices`, the result's, leave out. `Mean` only sums.
  Value createReduction(ReduceKind kind, ArrayRef<OpFoldResult> sizes,
                        Type elementType, int64_t numLoops,
                        ArrayRef<AffineExpr> indices, ArrayRef<Access> inputs,
                        Body body);
  Value createPad(Value input, ArrayRef<Dim> low, ArrayRef<Dim> high,
                  ArrayRef<OpFoldResult> sizes, TypedAttr value);

  // Scalars, for use inside a body.
  Value createConstant(TypedAttr value);
  Value createConstant(Type type, double value);
  SmallVector<Value> createLoopIndices(int64_t count);
  Value createExtract(Value tensor, ValueRange indices);
  Value createIf(Value condition, Type type, function_ref<Value()> onTrue,
                 function_ref<Value()> onFalse);
  /// Extends a narrower float to f32.
  Value widen(Value scalar);
  /// Rounds a float, or gives an integer its sign, to store it in a tensor.
  Value toElement(Value scalar, Type elementType);

private:
  Value createGeneric(Value init, int64_t numLoops,
                      ArrayRef<AffineExpr> indices, ArrayRef<Access> inputs,
                      bool isReduction, Body body);
  Value toSignless(Value scalar);

  ShapeAnalysis &shapes;
  /// Whether sums of f32 accumulate in f64.
  bool widensSums;
};

/// One step of a reduction, on the signless form of `elementType`.
Value combine(LinalgBuilder &b, ReduceKind kind, Type elementType, Value lhs,
              Value rhs);

/// `x`, an element of type `from`, as one of `to`. A float result may be wider
/// than `to`; storing it rounds it.
Value convert(LinalgBuilder &b, Value x, Type from, Type to);

// Each returns the value that replaces `op`, or null if `op` is not its kind.
Value lowerElementwiseOp(LinalgBuilder &b, Operation *op);
Value lowerLayerOp(LinalgBuilder &b, Operation *op);
Value lowerConversionOp(LinalgBuilder &b, Operation *op);

/// Whether `op` is in a kernel, as opposed to an entry point.
bool isInKernel(Operation *op);

} // namespace kiln
