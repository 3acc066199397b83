// Turns layouts into addresses, and emits the instructions that move and
// multiply tiles.

#pragma once

#include "BlockBuilder.h"
#include "Matrix.h"

namespace kiln::gpu {

/// A swizzle is a function of the address, so swizzled tiles start at a
/// multiple of its period.
constexpr int64_t kTileAlignment = BlockBuilder::kSharedAlignment;

inline int64_t getAlignedBytes(const MatrixShape &shape) {
  return static_cast<int64_t>(llvm::alignTo(shape.getBytes(), kTileAlignment));
}

struct SharedTile {
  /// The same memory, with its rows as columns.
  SharedTile transpose() const {
    return {shape.transpose(),
            layout.with(Axis::Row, layout.getImages(Axis::Column))
                .with(Axis::Column, layout.getImages(Axis::Row)),
            type, start};
  }

  MatrixShape shape;
  Layout layout;
  Type type;
  /// Its first byte in the block's shared memory, as an i32.
  Value start;
};

/// The registers, as i32, of an operand of tensor-core instructions.
struct Fragment {
  Type type;
  Values words;
};

class WarpBuilder {
public:
  /// The first `warps` warps of the block compute. One more may copy for them.
  WarpBuilder(BlockBuilder &b, int64_t warps, bool hasProducer,
              int64_t sharedBytes);

  Value getInt(int64_t value);
  Value getFloat(double value);
  Value toInt(const Dim &index);
  Dim toIndex(Value integer);
  Value isEqual(Value integer, int64_t constant);
  /// Whether `index` is a multiple of `run`, which is a power of two.
  Value isAligned(const Dim &index, int64_t run);
  /// The conjunction of two conditions, either of which may be null for true.
  Value both(Value first, Value second);
  /// Runs `body` if `condition` is null or true.
  void when(Value condition, function_ref<void()> body);

  /// This thread's coordinate along `to`, for register 0, as an i32.
  Value apply(const Layout &layout, Axis to, Value step = nullptr);
  /// The same as an index, whose form shows what it is a multiple of.
  Dim getCoordinate(const Layout &layout, Axis to, Value step = nullptr);
  /// Whether this thread is the first of those that hold the same elements;
  /// null if none do.
  Value isFirstHolder(const Layout &fragment);
  Value isFirstThread();

  /// Where each of this thread's registers of a fragment is in a tile.
  class Locator {
  public:
    Locator(WarpBuilder &t, const SharedTile &tile, const Layout &fragment,
            Value step = nullptr);
    /// For a `run` of registers that starts at a multiple of its size.
    Locator(WarpBuilder &t, const SharedTile &tile, const Layout &run,
            const Dim &row, const Dim &column);
    Value operator()(int64_t slot) const;
    /// The registers that one access can move.
    int64_t getRun() const;
    Values load() const;

  private:
    WarpBuilder &t;
    const SharedTile &tile;
    Layout offsets;
    /// This thread's part of the offset, and the bits that it may have.
    Value base;
    int64_t baseBits = 0;
  };

  /// An element for each register of `fragment`.
  Values load(const SharedTile &tile, const Layout &fragment,
              Value step = nullptr) {
    return Locator(*this, tile, fragment, step).load();
  }
  void store(ValueRange elements, const SharedTile &tile,
             const Layout &fragment);

  /// Pointers to a byte of shared memory, and an element of an argument.
  Value getShared(Value bytes);
  Value getGlobal(Value buffer, const Dim &address);
  /// The same for the panel of `tile` that starts `first` along its inner side.
  Value getPanel(const SharedTile &tile, int64_t first);
  /// Moves neighbouring elements in one aligned access. Any byte is an i8.
  Values load(Value pointer, Type type, int64_t count);
  void store(ValueRange elements, Value pointer);

  /// Loaded elements of `type`, as f32.
  Values widen(ValueRange elements, Type type);
  /// A vector of 32 bits, as an i32.
  Value toWord(Value vector);
  /// Two f32 as a register of the 16-bit float `type`.
  Value roundPair(Value low, Value high, Type type);
  /// `x * y + z` on such registers.
  Value fmaPairs(Type type, Value x, Value y, Value z);

  /// A barrier among the warps that compute.
  void synchronize();
  /// Lets `wgmma` see what this thread has written to shared memory.
  void fenceAsyncProxy();

  /// Writes zeros unless `isValid` is null or true.
  void copyAsync(Value shared, Value global, int64_t bytes, Value isValid);
  void commitCopies();
  void waitForCopies(int64_t pendingGroups);

  void initBarrier(Value barrier, int64_t arrivals);
  void publishBarriers();
  void arrive(Value barrier);
  void arriveExpecting(Value barrier, int64_t bytes);
  void waitForPhase(Value barrier, Value parity);
  Value addTensorMap(const Matrix &matrix, const MatrixShape &tile);
  void copyBox(Value shared, Value tensorMap, ValueRange coordinates,
               Value barrier);

  /// Four registers, as i32.
  Values loadMatrices(Value pointer, bool transposes);
  Value roundToTF32(Value value);
  /// One `mma.sync`.
  Values mma(const Fragment &lhs, const Fragment &rhs, ValueRange sums);
  /// One `mma.sp` on 16-bit floats. Of every four lanes, the pair number
  /// `selector` has the positions of the elements of `lhs`.
  Values sparseMma(Type type, ValueRange lhs, ValueRange rhs, ValueRange sums,
                   Value positions, int64_t selector);

  /// A descriptor, or four registers.
  struct WgmmaOperand {
    Values values;
    bool isTransposed = false;
  };
  Values wgmma(Type type, const WgmmaOperand &lhs, const WgmmaOperand &rhs,
               ValueRange sums);
  Value getSharedAddress(Value bytes);
  void fenceWgmma();
  void commitWgmma();
  void waitForWgmma(int64_t pendingGroups);
  /// Keeps what computes or uses `registers` on its own side of this point.
  /// LLVM does not know that a `wgmma` goes on using them.
  Values fenceOperands(ValueRange registers);

  BlockBuilder &b;
  const int64_t warps;
  const bool hasProducer;
  Value lane, warp;

private:
  Value apply(const Layout &layout, Axis to,
              ArrayRef<std::pair<Axis, Value>> inputs);
  Values unpack(Value aggregate);
  Value callAssembly(Type result, StringRef text, StringRef constraints,
                     ValueRange operands);
  Values wgmmaFromRegisters(Type type, ValueRange lhs, const WgmmaOperand &rhs,
                            ValueRange sums);

  Value shared;
};

} // namespace kiln::gpu
