// Builds the loops, loads and stores of a kernel on buffers.
//
// Indices and addresses are Dims, whose symbols are loop variables and the
// sizes of the kernel on tensors. Whatever is known at compile time therefore
// folds before it becomes IR, and the same code serves static and dynamic
// shapes.

#pragma once

#include "kiln/Linalg/Analysis.h"

#include "kiln/Linalg/KernelSignature.h"

#include "mlir/IR/ImplicitLocOpBuilder.h"
#include "mlir/IR/TypeUtilities.h"

namespace kiln::codegen {

constexpr int64_t kCacheLineBytes = 64;

/// An index value as a constant or a symbol.
Dim toDim(Value index);

inline Dim roundUp(const Dim &size, int64_t multiple) {
  return Dim::ceilDiv(size, multiple) * multiple;
}

/// The lanes that an operation works on: the first `width`, less those that
/// `mask` turns off.
struct LaneSet {
  int64_t width = 1;
  Value mask = nullptr;
  bool operator==(const LaneSet &) const = default;
};

/// A value for each lane. It is a vector, a scalar that all lanes share, or,
/// when `value` is null, the index `base + step * lane`.
struct Lanes {
  Lanes(Value value);
  Lanes(Dim base = 0, Dim step = 0)
      : base(std::move(base)), step(std::move(step)) {}

  bool isLinear() const { return !value; }
  bool isUniform() const {
    return value ? !isa<VectorType>(value.getType()) : step == 0;
  }
  bool operator==(const Lanes &) const = default;

  Value value;
  Dim base, step;
};

/// An index for each dimension of a tensor, or for each loop of a nest.
using Position = SmallVector<Lanes, 4>;

inline bool isUniform(ArrayRef<Lanes> position) {
  return llvm::all_of(position, std::mem_fn(&Lanes::isUniform));
}

/// A kernel's argument or scratch, as one row of elements.
struct Buffer {
  /// The elements in a cache line.
  int64_t getLineLength() const;

  Value memref;
  Type elementType;
};

using Values = SmallVector<Value>;

class KernelBuilder : public ImplicitLocOpBuilder {
public:
  KernelBuilder(KernelAnalysis &analysis, const BufferKernel &target,
                int64_t vectorBytes);
  virtual ~KernelBuilder() = default;

  template <typename Op, typename... Args>
  Value make(Args &&...args) {
    return createOrFold<Op>(std::forward<Args>(args)...);
  }

  Value materialize(const Dim &index);
  /// Computes `index` here, once, and returns it as a symbol.
  Dim pin(const Dim &index);
  /// Pins the addresses that a loop is about to advance, so that it keeps one
  /// register for each, or one for all that lie a constant apart.
  SmallVector<Dim, 8> pinAll(ArrayRef<Dim> addresses);
  /// The quotient and remainder of two indices that are not negative.
  std::pair<Dim, Dim> divide(const Dim &index, const Dim &divisor);
  /// Splits a flat index among `loops`, and stores each part by position.
  void delinearize(Dim index, ArrayRef<Loop> loops,
                   MutableArrayRef<Lanes> positions);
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
  /// Covers `count` elements with vectors, the last of which may be partial.
  void forEachVector(const Dim &count, int64_t width, int64_t unroll,
                     function_ref<void(const Dim &, LaneSet)> body);
  Values
  forEachVector(const Dim &count, int64_t width, int64_t unroll,
                ValueRange carried,
                function_ref<Values(const Dim &, LaneSet, ValueRange)> body);
  /// The first `count` of `width` lanes; all of them if `count` is more.
  LaneSet getFirstLanes(const Dim &count, int64_t width);

  /// Emits only one side if `condition` is a constant.
  Values branch(Value condition, function_ref<Values()> onTrue,
                function_ref<Values()> onFalse);
  void when(Value condition, function_ref<void()> onTrue,
            function_ref<void()> onFalse = nullptr);

  Buffer getArgument(Value tensor);
  Buffer getResult(unsigned index);
  /// Reserves the next `count` elements of scratch, which belongs to a thread
  /// on a CPU and to the whole launch on a GPU.
  Buffer allocateScratch(Type elementType, const Dim &count);
  /// A part of scratch, as elements of another type.
  Buffer viewAs(Buffer scratch, Type elementType);

  /// A scalar if the address is uniform. Lanes that are off read as zero.
  virtual Value load(Buffer buffer, const Lanes &address, LaneSet lanes);
  virtual void store(Value value, Buffer buffer, const Lanes &address,
                     LaneSet lanes);
  /// An integer element, as an index.
  Dim loadIndex(Buffer buffer, const Dim &address);
  /// Fetches `count` elements ahead of time, a cache line at a time.
  void prefetch(Buffer buffer, const Dim &start, int64_t count = 1);

  // Arithmetic on lanes, in Lanes.cpp.

  /// A scalar if `lanes` is uniform, and otherwise a vector.
  Value toValue(const Lanes &lanes, int64_t width);
  Value toVector(const Lanes &lanes, int64_t width);
  /// Drops the last lanes of a vector, or appends zeros.
  Value resize(Value vector, int64_t width);
  /// The columns of a square, whose side is a power of two.
  Values transpose(Values rows);
  /// Combines all lanes, a power of two of them, and gives each the result.
  Value reduceLanes(Value vector, function_ref<Value(Value, Value)> combiner);
  Value createSplat(Type elementType, double value, int64_t width);
  /// A binary op, on scalars if both operands are uniform.
  template <typename Op>
  Lanes combine(const Lanes &lhs, const Lanes &rhs, LaneSet lanes) {
    if (lhs.isUniform() && rhs.isUniform())
      return make<Op>(toValue(lhs, 1), toValue(rhs, 1));
    return make<Op>(toVector(lhs, lanes.width), toVector(rhs, lanes.width));
  }
  /// Arithmetic on indices that keeps linear ones linear.
  Lanes add(const Lanes &lhs, const Lanes &rhs, LaneSet lanes);
  Lanes multiply(const Lanes &index, const Dim &factor, LaneSet lanes);
  /// Applies an op on scalars to lanes, as a vector op if any operand varies.
  SmallVector<Lanes, 1> vectorize(Operation *op, ArrayRef<Lanes> operands,
                                  LaneSet lanes);

  /// Casts a scalar or a vector with `Op`, unless it has `elementType` already.
  template <typename Op>
  Value convert(Value value, Type elementType) {
    if (getElementTypeOrSelf(value) == elementType)
      return value;
    auto vector = dyn_cast<VectorType>(value.getType());
    return make<Op>(vector ? vector.clone(elementType) : elementType, value);
  }
  /// Widens a vector of integers that hold the type `from`, if `to` is wider.
  Value extend(Value vector, Type from, Type to);
  /// Applies the conversions of `reading` to elements that were loaded.
  Value decode(const Reading &reading, Value elements, LaneSet lanes);

  int64_t getVectorWidth(Type elementType) const;

  KernelAnalysis &analysis;
  Dim task;
  /// The bytes reserved so far, in the sizes of the kernel on tensors.
  Dim scratchBytes;

protected:
  BufferKernel target;

private:
  Buffer flatten(Value memref, Value tensor);

  int64_t vectorBytes;
  DenseMap<Value, Buffer> buffers;
  /// The value of each symbol of the kernel on tensors.
  DenseMap<std::pair<Value, int64_t>, Value> sizes;
};

} // namespace kiln::codegen
