// Builds the vector loads, stores and arithmetic of a kernel on buffers.

#pragma once

#include "kiln/Linalg/KernelSignature.h"
#include "kiln/Tile/LoopBuilder.h"

namespace kiln::codegen {

constexpr int64_t kCacheLineBytes = 64;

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

/// Whether `op` traps on a divisor of 0.
bool isIntegerDivision(Operation *op);

class KernelBuilder : public LoopBuilder {
public:
  KernelBuilder(KernelAnalysis &analysis, const BufferKernel &target,
                int64_t vectorBytes);
  virtual ~KernelBuilder() = default;

  using LoopBuilder::delinearize;
  using LoopBuilder::divide;
  /// The same for lanes, which stay linear if they are sure to have one
  /// quotient.
  std::pair<Lanes, Lanes> divide(const Lanes &index, const Dim &divisor,
                                 LaneSet lanes);
  /// Splits a flat index among `loops`, and stores each part by position.
  void delinearize(Dim index, ArrayRef<Loop> loops,
                   MutableArrayRef<Lanes> positions);

  /// Covers `count` elements with vectors, the last of which may be partial.
  void forEachVector(const Dim &count, int64_t width, int64_t unroll,
                     function_ref<void(const Dim &, LaneSet)> body);
  Values
  forEachVector(const Dim &count, int64_t width, int64_t unroll,
                ValueRange carried,
                function_ref<Values(const Dim &, LaneSet, ValueRange)> body);
  /// The first `count` of `width` lanes; all of them if `count` is more.
  LaneSet getFirstLanes(const Dim &count, int64_t width);

  Buffer getArgument(Value tensor);
  Buffer getResult(unsigned index);
  /// Reserves `count` elements of scratch, which belongs to a thread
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
  /// Turns each of the squares that lie side by side in `rows`. Their side is a
  /// power of two.
  Values transpose(Values rows);
  /// Joins a power of two of equal vectors.
  Value concatenate(Values vectors);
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

  /// Widens a vector of integers that hold the type `from`, if `to` is wider.
  Value extend(Value vector, Type from, Type to);
  /// Applies the conversions of `reading` to elements that were loaded.
  Value decode(const Reading &reading, Value elements, LaneSet lanes);

  int64_t getVectorWidth(Type elementType) const;

  Dim task;
  /// Whether the word of scratch that the runtime clears has been taken.
  bool usesClearedWord = false;

protected:
  BufferKernel target;

private:
  struct Division {
    Dim index, divisor;
    Block *block;
    std::pair<Dim, Dim> parts;
  };

  /// As `divide`, but finds exact quotients and those that it has just made.
  std::pair<Dim, Dim> split(const Dim &index, const Dim &divisor);
  Buffer flatten(Value memref, Value tensor);

  int64_t vectorBytes;
  SmallVector<Division, 0> divisions;
  DenseMap<Value, Buffer> buffers;
};

} // namespace kiln::codegen
