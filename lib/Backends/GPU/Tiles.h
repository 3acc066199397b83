// What the passes between a tile kernel and its threads have in common.
//
// A tile that exists as a whole is either in registers, where its layout says
// which thread holds each element, or in shared memory, where any thread can
// read any element. All other tiles are lazy; see TilePlan.h.

#pragma once

#include "Matrix.h"

#include "kiln/Backends/Common/TilePlan.h"
#include "kiln/Backends/GPU/Ops.h"

#include "mlir/IR/ImplicitLocOpBuilder.h"

namespace kiln::gpu {

/// On an op: the layout of each tile that it puts in registers. For a store or
/// a reduction it is that of the operand, and a `block.dot` has a second one if
/// its left operand is in registers.
constexpr llvm::StringLiteral kLayoutAttr = "block.layout";
/// On a kernel: the warps that compute.
constexpr llvm::StringLiteral kWarpsAttr = "block.warps";

constexpr TilePlan::Options kPlanOptions{.keepsLoads = true};

SmallVector<Layout, 1> getLayouts(Operation *op);
void setLayouts(Operation *op, ArrayRef<Layout> layouts);
/// The layout of the result, given that of the operand.
Layout getFoldedLayout(block::FoldOp op, const Layout &source);

/// The side of a matrix that `axis` of `tile` is. A vector is one row.
inline Axis getSide(Value tile, size_t axis) {
  return axis + 1 == tile::getShape(tile).size() ? Axis::Column : Axis::Row;
}
MatrixShape getMatrixShape(Value tile, Axis inner = Axis::Column);
/// That of each slot.
MatrixShape getMatrixShape(block::AllocOp buffer);
/// The bytes from one slot to the next.
int64_t getSlotBytes(block::AllocOp buffer);

/// What `tile` is a transposition of, if anything, and whether the axes have
/// ended up swapped.
std::pair<Value, bool> skipTranspositions(Value tile);
/// The `block.load` that gives `tile`, transposed or not; or null.
block::LoadOp findSharedLoad(Value tile);
/// How such a tile lies in shared memory.
MatrixShape getSharedShape(Value tile);
/// What one side of the `scf.if` that gives `tile` yields for it.
Value getYielded(Value tile, Region &side);
/// Whether a `block.copy` before `op` could bring `tile`. If so, this is the
/// side along which it should lie in shared memory.
std::optional<Axis> findCopiedSide(Value tile, Operation *op);

/// Whether `buffer` is an argument that its kernel never writes.
bool isReadOnly(Value buffer);
inline bool isAsyncStore(Operation *op) {
  auto store = dyn_cast<tile::StoreOp>(op);
  return store && store.getAsync();
}
bool hasDots(func::FuncOp kernel);
/// An attribute such as `kWarpsAttr`, if `op` has it. 0 if it is no integer.
std::optional<int64_t> findCount(Operation *op, StringRef name);
/// The result of the loop around `dot`, if all that the loop does with that
/// tile is to have `dot` add to it.
OpResult getAccumulatedResult(Operation *dot, Value accumulator);

/// Whether `op` computes tiles element by element, with all that it holds.
bool isElementwiseTile(Operation *op);
/// The tiles that `op` reads as one step of its kernel: with those of a whole
/// group of stores, or of all that an elementwise op holds.
SmallVector<OpOperand *> getTileUses(const TilePlan &plan, Operation *op);

/// What computing some tiles reads, at the far end of the lazy ones.
struct Inputs {
  /// `sink` is the op that has `uses`, if that may load or transpose too.
  Inputs(const TilePlan &plan, ArrayRef<OpOperand *> uses,
         Operation *sink = nullptr);
  Inputs(const TilePlan &plan, Value tile);

  /// Each tile in registers, and whether it goes through a transposition.
  llvm::SmallMapVector<Value, bool, 4> registers;
  /// In shared or global memory.
  llvm::SmallSetVector<Value, 4> buffers;

private:
  void follow(const TilePlan &plan, SmallVector<std::pair<Value, bool>> tiles);
  /// Notes what `op` loads, and says whether it transposes.
  bool visit(Operation *op);
};

// These build ops.

/// Moves `b` to after `tile`, and after the waits that end the loop it is from.
void moveAfter(OpBuilder &b, Value tile);
/// A buffer of one slot, at the start of the kernel.
block::AllocOp allocateShared(ImplicitLocOpBuilder &b, Type elementType,
                              const MatrixShape &shape, const Layout &layout,
                              int64_t alignment);
Value loadShared(ImplicitLocOpBuilder &b, block::AllocOp buffer, Type type,
                 Point origin = {});
/// Returns `tile` as it is read back from new shared memory. `threads` may say
/// who writes which element.
Value passThroughShared(ImplicitLocOpBuilder &b, Value tile,
                        const Layout &offsets, ArrayRef<Layout> threads = {});
/// Combines the tiles of `type` that lie side by side along `axis` of `parts`.
Value combineInShared(ImplicitLocOpBuilder &b, vector::CombiningKind kind,
                      Value parts, size_t axis, RankedTensorType type);
/// Replaces `op`, whose operand has `layout`, by folds within warps and
/// whatever combines their results.
void splitReduction(tile::ReduceOp op, const Layout &layout);
/// The first `count` elements of `tile` along `axis`, and `rest` beyond.
Value keepFirst(ImplicitLocOpBuilder &b, Value tile, size_t axis, Value count,
                TypedAttr rest);
Value createSplat(ImplicitLocOpBuilder &b, Type tile, TypedAttr number);

} // namespace kiln::gpu
