// Builds the index arithmetic, loops and branches of a kernel.
//
// Indices are Dims, whose symbols are loop variables and the sizes of the
// kernel that is being lowered. Whatever is known at compile time therefore
// folds before it becomes IR, and the same code serves static and dynamic
// shapes.

#pragma once

#include "kiln/Linalg/Analysis.h"

#include "mlir/IR/ImplicitLocOpBuilder.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln::codegen {

/// An index value as a constant or a symbol.
Dim toDim(Value index);

inline Dim roundUp(const Dim &size, int64_t multiple) {
  return Dim::ceilDiv(size, multiple) * multiple;
}

using Values = SmallVector<Value>;

class LoopBuilder : public ImplicitLocOpBuilder {
public:
  /// Builds at the start of `target`, whose first arguments stand for those of
  /// the kernel that `analysis` describes, as far as `operands` go.
  LoopBuilder(KernelAnalysis &analysis, func::FuncOp target, size_t operands);

  /// Says what a dynamic size of one of the kernel's arguments is.
  void defineSize(Value argument, int64_t axis, Value size) {
    sizes[{argument, axis}] = size;
  }

  template <typename Op, typename... Args>
  Value make(Args &&...args) {
    return createOrFold<Op>(std::forward<Args>(args)...);
  }
  /// Casts a scalar, a vector or a tile, unless it has `elementType` already.
  template <typename Op>
  Value convert(Value value, Type elementType) {
    if (getElementTypeOrSelf(value) == elementType)
      return value;
    auto shaped = dyn_cast<ShapedType>(value.getType());
    return make<Op>(shaped ? shaped.clone(elementType) : elementType, value);
  }

  Value materialize(const Dim &index);
  /// Computes `index` here, once, and returns it as a symbol.
  Dim pin(const Dim &index);
  /// Pins the addresses that a loop is about to advance, so that it keeps one
  /// register for each, or one for all that lie a constant apart.
  SmallVector<Dim, 8> pinAll(ArrayRef<Dim> addresses);
  /// The quotient and remainder of two indices that are not negative.
  std::pair<Dim, Dim> divide(const Dim &index, const Dim &divisor);
  /// The digits of `index`, where each counts to its one of `sizes`. The first
  /// has no limit.
  Shape delinearize(Dim index, ArrayRef<Dim> sizes);
  Value isLess(const Dim &lhs, const Dim &rhs);
  Dim select(Value condition, const Dim &onTrue, const Dim &onFalse);

  /// Runs `body` for `begin`, `begin + step`, ... below `end`, and threads
  /// `carried` through it.
  Values loop(const Dim &begin, const Dim &end, int64_t step,
              ValueRange carried,
              function_ref<Values(const Dim &, ValueRange)> body);
  void loop(const Dim &begin, const Dim &end,
            function_ref<void(const Dim &)> body);
  void loopBy(const Dim &begin, const Dim &end, int64_t step,
              function_ref<void(const Dim &)> body);
  /// Runs `body` for 0 to `count - 1`, with `unroll` copies of it in a row. It
  /// also gets which of the copies it is.
  Values
  unrolledLoop(const Dim &count, int64_t unroll, ValueRange carried,
               function_ref<Values(const Dim &, int64_t, ValueRange)> body);

  /// Runs `body` on what `test` hands on, for as long as the condition that it
  /// returns first holds. Returns what it hands on the last time.
  Values loopWhile(ValueRange carried, function_ref<Values(ValueRange)> test,
                   function_ref<Values(ValueRange)> body);

  /// Emits only one side if `condition` is a constant.
  Values branch(Value condition, function_ref<Values()> onTrue,
                function_ref<Values()> onFalse);
  void when(Value condition, function_ref<void()> onTrue,
            function_ref<void()> onFalse = nullptr);

  KernelAnalysis &analysis;

protected:
  /// Whether loops are `affine.for` where their bounds allow it.
  bool prefersAffine = false;

private:
  /// The value of each size of the kernel that is being lowered.
  DenseMap<std::pair<Value, int64_t>, Value> sizes;
};

} // namespace kiln::codegen
